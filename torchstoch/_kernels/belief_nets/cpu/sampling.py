"""Kernels that draw binary units, score them, and anneal them. Each thread takes whole chains."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.blocks import block_bounds
from ...simd.compiler import inline, serial, threaded
from ...simd.lanes import WIDTH, bits_less, from_bits, load, prefetch, store, total, where_less
from ...simd.logistic import sigmoid, softplus_change, softplus_total
from ...simd.philox import uniform
from .sparse import (
    NEVER_ON,
    Floats,
    Lists,
    Panels,
    Words,
    block_count,
    compute_fields,
    empty_lists,
    list_active,
)

NO_PROBABILITIES = np.empty((0, 0), np.float32)


@threaded
def draw(threads: int, probabilities: Floats, picks: NDArray[np.int64], states: Words, seed: int, tick: int) -> None:
    """Turn each unit of the rows `picks` on with its probability."""
    rows = len(picks)
    units = probabilities.shape[1]
    whole_tiles = units // WIDTH
    blocks = block_count(rows, threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, rows)
        tail = np.zeros(WIDTH, np.float32)
        for row in range(start, stop):
            pick = picks[row]
            next_pick = picks[min(row + 2, rows - 1)]
            for unit in range(units % WIDTH):
                tail[unit] = probabilities[pick, whole_tiles * WIDTH + unit]
            for tile in range(states.shape[1]):
                prefetch(probabilities, (next_pick, tile * WIDTH))
                chance = load(probabilities, (pick, tile * WIDTH)) if tile < whole_tiles else load(tail, (0,))
                states[row, tile] = bits_less(uniform(seed, tick, row, tile), chance)


@threaded
def alternate(
    threads: int,
    panels: Panels,
    bias: Floats,
    back_panels: Panels,
    back_bias: Floats,
    scale: float,
    inputs: Words,
    outputs: Words,
    probabilities: Floats,
    draws: int,
    seed: int,
    tick: int,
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
            matrix, offset, source, target = (
                (back_panels, back_bias, outputs, inputs) if turn % 2 else (panels, bias, inputs, outputs)
            )
            keep = turn == draws - 1 and len(probabilities) > 0
            list_active(source, start, lists)
            for tile in range(len(matrix)):
                compute_fields(matrix, scale, offset, tile, lists, fields)
                for row in range(start, stop):
                    chance = sigmoid(load(fields, (row - start,)))
                    target[row, tile] = bits_less(uniform(seed, tick + turn, row, tile), chance)
                    if keep:
                        store(probabilities, (tile, row * WIDTH), chance)


@serial
def active_lists(states: Words) -> Lists:
    lists = empty_lists(len(states), states.shape[1])
    list_active(states, 0, lists)
    return lists


@threaded
def score(
    threads: int, panels: Floats, bias: Floats, inputs: Words, outputs: Words, result: NDArray[np.float64]
) -> None:
    """Add log p(outputs | inputs) to `result`."""
    blocks = block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        fields = np.empty((stop - start, WIDTH), np.float32)
        lists = empty_lists(stop - start, inputs.shape[1])
        list_active(inputs, start, lists)
        for tile in range(len(panels)):
            compute_fields(panels, 1, bias, tile, lists, fields)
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
    up_panels: Floats,
    hidden_bias: Floats,
    down_panels: Floats,
    visible_bias: Floats,
    visible_base: Floats,
    visible: Words,
    hidden: Words,
    betas: Floats,
    log_weights: NDArray[np.float64],
    seed: int,
    tick: int,
) -> None:
    """For each beta after the first, weigh the move to it from the one before, then sweep once at it."""
    blocks = block_count(len(visible), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(visible))
        fields = np.empty((stop - start, WIDTH), np.float32)
        lists = empty_lists(stop - start, max(visible.shape[1], hidden.shape[1]))
        for step in range(len(betas) - 1):
            before = betas[step]
            beta = betas[step + 1]
            for row in range(start, stop):
                gap = _dot(visible, row, visible_bias) - _dot(visible, row, visible_base)
                log_weights[row] += (np.float64(beta) - before) * gap

            list_active(visible, start, lists)
            for tile in range(len(up_panels)):
                compute_fields(up_panels, 1, hidden_bias, tile, lists, fields)
                # The units that fill up the last tile must stay off even where beta is 0.
                padding = where_less(NEVER_ON, load(hidden_bias, (tile * WIDTH,)), 0, NEVER_ON)
                for row in range(start, stop):
                    noise = uniform(seed, tick + 2 * step, row, tile)
                    field = load(fields, (row - start,))
                    log_weights[row] += softplus_change(padding + before * field, padding + beta * field)
                    hidden[row, tile] = bits_less(noise, sigmoid(padding + beta * field))

            list_active(hidden, start, lists)
            for tile in range(len(down_panels)):
                compute_fields(down_panels, 1, visible_bias, tile, lists, fields)
                base = load(visible_base, (tile * WIDTH,))
                for row in range(start, stop):
                    noise = uniform(seed, tick + 2 * step + 1, row, tile)
                    pull = load(fields, (row - start,)) - base
                    visible[row, tile] = bits_less(noise, sigmoid(base + beta * pull))
