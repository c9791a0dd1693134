"""Gibbs sampling of the inputs of a sigmoid layer, one at a time, given its outputs.

Flipping an input moves the outputs' fields by its weights w. With p = σ(field) and q = 1 − p, the sum of their
softplus terms then changes by log Π (q + p eʷ). As eʷ is a table, a trial costs two operations a weight, and
exponentials are needed only after a flip, which is rare.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.compiler import inline, threaded
from ...simd.lanes import WIDTH, bits_less, from_bits, full, load, store, total, where_less
from ...simd.logistic import decay, log, softplus_change, softplus_total
from ...simd.rng import Key, uniform
from .sparse import NEVER_ON, Floats, Panels, Projection, Words, empty_lists, list_active, sum_rows

STEEPEST = 15.0  # A larger weight could make up for a probability that was rounded to 0.
_GROUP = 4  # Rows that share one reading of the tables, and whose p and q still fit the first cache.
_ALL_LANES = 2**WIDTH - 1


class Tables(NamedTuple):
    """A layer's weights by input: as `panels`, as `weights` with a row for each, and as their `growth`, e^±w."""

    panels: Panels
    weights: Floats
    growth: Floats


class Evidence(NamedTuple):
    """What the inputs are drawn from.

    `priors` are logits and may have one row for all. `known` may have no rows, if all outputs are known. Outputs that
    are not known must be off. The likelihood is raised to the power `beta`.
    """

    priors: Floats
    outputs: Words
    known: Words
    beta: float


@inline
def _set_probabilities(fields: Floats, probabilities: Floats, member: int) -> None:
    for at in range(0, fields.shape[1], WIDTH):
        field = load(fields, (member, at))
        smaller = decay(field)
        likelier = 1 / (1 + smaller)
        store(probabilities, (member, 0, at), where_less(field, 0, smaller * likelier, likelier))
        store(probabilities, (member, 1, at), where_less(field, 0, likelier, smaller * likelier))


@inline
def _cost_of_flip(fields: Floats, probabilities: Floats, member: int, tables: Tables, unit: int, is_on: int) -> float:
    """Return the change in the sum of the softplus terms. For a steep unit, the growth is NaN."""
    ratio = full(1)
    for at in range(0, fields.shape[1], WIDTH):
        growth = load(tables.growth, (unit, is_on, at))
        ratio *= load(probabilities, (member, 1, at)) + load(probabilities, (member, 0, at)) * growth
    if bits_less(1e-30, ratio) & bits_less(ratio, 1e30) == _ALL_LANES:
        return total(log(ratio))
    change = 0.0
    for at in range(0, fields.shape[1], WIDTH):
        field = load(fields, (member, at))
        change += softplus_change(field, field + (1 - 2 * is_on) * load(tables.weights, (unit, at)))
    return change


@threaded
def resample(
    threads: int,
    layer: Projection,
    tables: Tables,
    evidence: Evidence,
    inputs: Words,
    log_probs: NDArray[np.float64],
    key: Key,
) -> None:
    """Make one sweep of `Inference.resample`, in place."""
    units, width = tables.weights.shape
    for group in prange(-(-len(inputs) // _GROUP)):
        first: Any = np.int64(group) * _GROUP
        count = min(_GROUP, len(inputs) - first)
        fields = np.empty((count, width), np.float32)
        probabilities = np.empty((count, 2, width), np.float32)
        margins = np.empty((count, inputs.shape[1] * WIDTH), np.float32)
        active_inputs = empty_lists(count, inputs.shape[1])
        active_outputs = empty_lists(count, evidence.outputs.shape[1])
        list_active(inputs, first, active_inputs)
        list_active(evidence.outputs, first, active_outputs)
        for tile in range(len(layer.panels)):
            for member in range(count):
                field = load(layer.bias, (tile * WIDTH,)) + sum_rows(layer.panels, tile, active_inputs, member)
                if len(evidence.known):  # An output that is never on, and is off, says nothing.
                    field = where_less(from_bits(evidence.known[first + member, tile]), 1, NEVER_ON, field)
                store(fields, (member, tile * WIDTH), field)
        # An input ends up on if turning it on costs less than this: its other terms, plus logistic noise.
        for tile in range(len(tables.panels)):
            for member in range(count):
                noise = uniform(key.seed, key.tick, first + member, tile)
                pull = evidence.beta * sum_rows(tables.panels, tile, active_outputs, member)
                prior = load(evidence.priors, ((first + member) % len(evidence.priors), tile * WIDTH))
                store(margins, (member, tile * WIDTH), pull + log(noise / (1 - noise)) + prior)
        for member in range(count):
            _set_probabilities(fields, probabilities, member)

        for unit in range(units):
            for member in range(count):
                is_on = np.int64(inputs[first + member, unit // WIDTH] >> (unit % WIDTH) & 1)
                sign = 1 - 2 * is_on
                cost = _cost_of_flip(fields, probabilities, member, tables, unit, is_on)
                if evidence.beta * cost < sign * margins[member, unit]:
                    inputs[first + member, unit // WIDTH] ^= np.uint32(1 << (unit % WIDTH))
                    for at in range(0, width, WIDTH):
                        moved = load(fields, (member, at)) + sign * load(tables.weights, (unit, at))
                        store(fields, (member, at), moved)
                    _set_probabilities(fields, probabilities, member)

        for member in range(count):
            for tile in range(len(layer.panels)):
                signs = 1 - 2 * from_bits(evidence.outputs[first + member, tile])
                log_probs[first + member] -= softplus_total(load(fields, (member, tile * WIDTH)) * signs)
