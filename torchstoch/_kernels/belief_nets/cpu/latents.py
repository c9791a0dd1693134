"""Gibbs sampling of the inputs of a sigmoid layer, one at a time, given its outputs.

Flipping an input moves the outputs' fields by its weights w. With p = σ(field) and q = 1 − p, the sum of their
softplus terms then changes by log Π (q + p eʷ). As eʷ is a table, a trial costs two operations a weight, and
exponentials are needed only after a flip, which is rare.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.compiler import inline, threaded
from ...simd.lanes import WIDTH, bits_less, from_bits, full, load, store, total, where_less
from ...simd.logistic import decay, log, softplus_change, softplus_total
from ...simd.philox import uniform
from .sparse import NEVER_ON, Floats, Panels, Words, empty_lists, list_active, sum_rows

STEEPEST = 15.0  # A larger weight could make up for a probability that was rounded to 0.
_GROUP = 4  # Rows that share one reading of the tables, and whose p and q still fit the first cache.
_ALL_LANES = 2**WIDTH - 1


@inline
def _set_chances(fields: Floats, chances: Floats, member: int) -> None:
    for at in range(0, fields.shape[1], WIDTH):
        field = load(fields, (member, at))
        smaller = decay(field)
        likelier = 1 / (1 + smaller)
        store(chances, (member, 0, at), where_less(field, 0, smaller * likelier, likelier))
        store(chances, (member, 1, at), where_less(field, 0, likelier, smaller * likelier))


@inline
def _cost_of_flip(
    fields: Floats, chances: Floats, member: int, weights: Floats, growth: Floats, unit: int, is_on: int
) -> float:
    """The change in the sum of the softplus terms. For a steep unit, `growth` is NaN."""
    ratio = full(1)
    for at in range(0, fields.shape[1], WIDTH):
        ratio *= load(chances, (member, 1, at)) + load(chances, (member, 0, at)) * load(growth, (unit, is_on, at))
    if bits_less(1e-30, ratio) & bits_less(ratio, 1e30) == _ALL_LANES:
        return total(log(ratio))
    change = 0.0
    for at in range(0, fields.shape[1], WIDTH):
        field = load(fields, (member, at))
        change += softplus_change(field, field + (1 - 2 * is_on) * load(weights, (unit, at)))
    return change


@threaded
def resample(
    threads: int,
    panels: Panels,
    bias: Floats,
    back_panels: Panels,
    weights: Floats,
    growth: Floats,
    priors: Floats,
    inputs: Words,
    outputs: Words,
    known: Words,
    beta: float,
    log_probs: NDArray[np.float64],
    seed: int,
    tick: int,
) -> None:
    """One sweep of `Inference.resample`, in place. `weights` has a row for each input, and `growth` its e^±w.

    `priors` may have one row for all, and `known` none. Outputs that are not known must be off.
    """
    units, width = weights.shape
    for group in prange(-(-len(inputs) // _GROUP)):
        first: Any = np.int64(group) * _GROUP
        count = min(_GROUP, len(inputs) - first)
        fields = np.empty((count, width), np.float32)
        chances = np.empty((count, 2, width), np.float32)
        margins = np.empty((count, inputs.shape[1] * WIDTH), np.float32)
        causes = empty_lists(count, inputs.shape[1])
        effects = empty_lists(count, outputs.shape[1])
        list_active(inputs, first, causes)
        list_active(outputs, first, effects)
        for tile in range(len(panels)):
            for member in range(count):
                field = load(bias, (tile * WIDTH,)) + sum_rows(panels, tile, causes, member)
                if len(known):  # An output that is never on, and is off, says nothing.
                    field = where_less(from_bits(known[first + member, tile]), 1, NEVER_ON, field)
                store(fields, (member, tile * WIDTH), field)
        # An input ends up on if turning it on costs less than this: its other terms, plus logistic noise.
        for tile in range(len(back_panels)):
            for member in range(count):
                noise = uniform(seed, tick, first + member, tile)
                pull = beta * sum_rows(back_panels, tile, effects, member) + log(noise / (1 - noise))
                store(
                    margins, (member, tile * WIDTH), pull + load(priors, ((first + member) % len(priors), tile * WIDTH))
                )
        for member in range(count):
            _set_chances(fields, chances, member)

        for unit in range(units):
            for member in range(count):
                is_on = np.int64(inputs[first + member, unit // WIDTH] >> (unit % WIDTH) & 1)
                sign = 1 - 2 * is_on
                if (
                    beta * _cost_of_flip(fields, chances, member, weights, growth, unit, is_on)
                    < sign * margins[member, unit]
                ):
                    inputs[first + member, unit // WIDTH] ^= np.uint32(1 << (unit % WIDTH))
                    for at in range(0, width, WIDTH):
                        store(fields, (member, at), load(fields, (member, at)) + sign * load(weights, (unit, at)))
                    _set_chances(fields, chances, member)

        for member in range(count):
            for tile in range(len(panels)):
                against = load(fields, (member, tile * WIDTH)) * (1 - 2 * from_bits(outputs[first + member, tile]))
                log_probs[first + member] -= softplus_total(against)
