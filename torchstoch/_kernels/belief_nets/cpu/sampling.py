"""Kernels that draw binary units, score them, and anneal them. Each thread takes whole chains."""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.blocks import block_bounds
from ...simd.compiler import inline, serial, threaded
from ...simd.lanes import WIDTH, bits_less, from_bits, load, prefetch, store, total, where_less
from ...simd.logistic import sigmoid, softplus_change, softplus_total
from ...simd.philox import Key, uniform
from .packing import load_up_to
from .sparse import NEVER_ON, Floats, Lists, Projection, Words, block_count, compute_fields, empty_lists, list_active

NO_PROBABILITIES = np.empty((0, 0), np.float32)


class Path(NamedTuple):
    """The inverse temperatures of annealing, the padded visible biases of the models at 0, and each chain's one."""

    betas: Floats
    bases: Floats
    components: NDArray[np.int64]


@threaded
def draw(threads: int, probabilities: Floats, picks: NDArray[np.int64], states: Words, key: Key) -> None:
    """Turn each unit of the rows `picks` on with its probability."""
    rows = len(picks)
    units = probabilities.shape[1]
    blocks = block_count(rows, threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, rows)
        for row in range(start, stop):
            next_pick = picks[min(row + 2, rows - 1)]
            for tile in range(states.shape[1]):
                prefetch(probabilities, (next_pick, tile * WIDTH))
                probability = load_up_to(probabilities, (picks[row], tile * WIDTH), units - tile * WIDTH)
                states[row, tile] = bits_less(uniform(key.seed, key.tick, row, tile), probability)


@threaded
def alternate(
    threads: int,
    forth: Projection,
    back: Projection,
    inputs: Words,
    outputs: Words,
    probabilities: Floats,
    draws: int,
    key: Key,
) -> None:
    """Draw the outputs from the inputs, the inputs from the outputs, and so on, `draws` times in all.

    Unless `probabilities` is empty it receives, as panels, those of the last draw.
    """
    blocks = block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        fields = np.empty((stop - start, WIDTH), np.float32)
        lists = empty_lists(stop - start, max(inputs.shape[1], outputs.shape[1]))
        for turn in range(draws):
            projection, source, target = (back, outputs, inputs) if turn % 2 else (forth, inputs, outputs)
            keeps = turn == draws - 1 and len(probabilities) > 0
            list_active(source, start, lists)
            for tile in range(len(projection.panels)):
                compute_fields(projection, tile, lists, fields)
                for row in range(start, stop):
                    probability = sigmoid(load(fields, (row - start,)))
                    target[row, tile] = bits_less(uniform(key.seed, key.tick + turn, row, tile), probability)
                    if keeps:
                        store(probabilities, (tile, row * WIDTH), probability)


@serial
def active_lists(states: Words) -> Lists:
    lists = empty_lists(len(states), states.shape[1])
    list_active(states, 0, lists)
    return lists


@threaded
def score(threads: int, layer: Projection, inputs: Words, outputs: Words, result: NDArray[np.float64]) -> None:
    """Add log p(outputs | inputs) to `result`."""
    blocks = block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        fields = np.empty((stop - start, WIDTH), np.float32)
        lists = empty_lists(stop - start, inputs.shape[1])
        list_active(inputs, start, lists)
        for tile in range(len(layer.panels)):
            compute_fields(layer, tile, lists, fields)
            for row in range(start, stop):
                against = load(fields, (row - start,)) * (1 - 2 * from_bits(outputs[row, tile]))
                result[row] -= softplus_total(against)


@inline
def _dot(states: Words, row: int, vector: Floats) -> float:
    result = 0.0
    for tile in range(states.shape[1]):
        result += total(from_bits(states[row, tile]) * load(vector, (tile * WIDTH,)))
    return result


@serial
def subtract_dot(states: Words, vector: Floats, result: NDArray[np.float64]) -> None:
    for row in range(len(states)):
        result[row] -= _dot(states, row, vector)


@threaded
def anneal(
    threads: int,
    up: Projection,
    down: Projection,
    path: Path,
    visible: Words,
    hidden: Words,
    log_weights: NDArray[np.float64],
    key: Key,
) -> None:
    """For each beta after the first, weigh the move to it from the one before, then sweep once at it."""
    blocks = block_count(len(visible), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(visible))
        fields = np.empty((stop - start, WIDTH), np.float32)
        lists = empty_lists(stop - start, max(visible.shape[1], hidden.shape[1]))
        for step in range(len(path.betas) - 1):
            before = path.betas[step]
            beta = path.betas[step + 1]
            for row in range(start, stop):
                gap = _dot(visible, row, down.bias) - _dot(visible, row, path.bases[path.components[row]])
                log_weights[row] += (np.float64(beta) - before) * gap

            list_active(visible, start, lists)
            for tile in range(len(up.panels)):
                compute_fields(up, tile, lists, fields)
                # The units that fill up the last tile must stay off even where beta is 0.
                padding = where_less(NEVER_ON, load(up.bias, (tile * WIDTH,)), 0, NEVER_ON)
                for row in range(start, stop):
                    noise = uniform(key.seed, key.tick + 2 * step, row, tile)
                    field = load(fields, (row - start,))
                    log_weights[row] += softplus_change(padding + before * field, padding + beta * field)
                    hidden[row, tile] = bits_less(noise, sigmoid(padding + beta * field))

            list_active(hidden, start, lists)
            for tile in range(len(down.panels)):
                compute_fields(down, tile, lists, fields)
                for row in range(start, stop):
                    base = load(path.bases, (path.components[row], tile * WIDTH))
                    noise = uniform(key.seed, key.tick + 2 * step + 1, row, tile)
                    pull = load(fields, (row - start,)) - base
                    visible[row, tile] = bits_less(noise, sigmoid(base + beta * pull))
