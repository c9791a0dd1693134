"""Kernels for columns in which at most one unit is on: categorical ones, and binary ones among them."""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.blocks import block_bounds
from ...simd.compiler import inline, serial, threaded
from ...simd.lanes import WIDTH, Lanes, bits_less, from_bits, full, load, store, total, where_less
from ...simd.logistic import decay, log
from ...simd.rng import Key, uniform
from .packing import transpose_block
from .sparse import NEVER_ON, Floats, Lists, Projection, Words, compute_fields, empty_lists, list_active

_BLOCK_ROWS = WIDTH  # Whole rows of fields are kept, and `sample` gives each a lane.


class Columns(NamedTuple):
    """Where each column's units are.

    Attributes:
        starts: The first unit of each column, and then the number of units.
        off_fields: The field of a column's state with no unit on: 0 if it is binary, and otherwise `NEVER_ON`.
    """

    starts: NDArray[np.uint64]
    off_fields: Floats


class Tempering(NamedTuple):
    """Row i's fields are moved to base + `beta` (field − base), where base is `bases[components[i]]`.

    `bases` is padded. Neither it nor `components` is read if `beta` is 1.
    """

    bases: Floats
    components: NDArray[np.int64]
    beta: float


UNTEMPERED = Tempering(np.empty((0, 0), np.float32), np.empty(0, np.int64), 1.0)


def columns_of(categories: list[int | None]) -> Columns:
    starts = np.cumsum([0, *(size or 1 for size in categories)]).astype(np.uint64)
    return Columns(starts, np.array([0 if size is None else NEVER_ON for size in categories], np.float32))


@inline
def _turn_on(states: Words, row: int, unit: np.uint64) -> None:
    states[row, unit >> np.uint64(5)] |= np.uint32(1) << np.uint32(unit & np.uint64(WIDTH - 1))


@inline
def _block_count(rows: int, threads: int) -> int:
    return min(rows, threads * -(-rows // (threads * _BLOCK_ROWS)))


@inline
def _whole_fields(layer: Projection, lists: Lists, tile_fields: Floats, fields: Floats) -> None:
    for tile in range(len(layer.panels)):
        compute_fields(layer, tile, lists, tile_fields)
        for row in range(len(lists)):
            store(fields, (row, tile * WIDTH), load(tile_fields, (row,)))


@inline
def _exponentiate(columns: Columns, fields: Floats, row: int, off_weights: Floats) -> None:
    """Turn a row's fields into weights of at most 1 in each column, and write those of the states with no unit on."""
    for column in range(len(columns.off_fields)):
        start = columns.starts[column]
        stop = columns.starts[column + 1]
        peak = columns.off_fields[column]
        for unit in range(start, stop):
            peak = max(peak, fields[row, unit])
        for unit in range(start, stop):
            fields[row, unit] -= peak
        off_weights[column] = columns.off_fields[column] - peak
    for at in range(0, fields.shape[1], WIDTH):
        store(fields, (row, at), decay(load(fields, (row, at))))
    for at in range(0, len(off_weights), WIDTH):
        store(off_weights, (at,), decay(load(off_weights, (at,))))


@inline
def _total(columns: Columns, column: int, weights: Floats, row: int, off_weights: Floats) -> float:
    weight = off_weights[column]
    for unit in range(columns.starts[column], columns.starts[column + 1]):
        weight += weights[row, unit]
    return weight


@inline
def _temper(tempering: Tempering, tile: int, start: int, stop: int, fields: Floats) -> None:
    for row in range(stop - start):
        base = load(tempering.bases, (tempering.components[start + row], tile * WIDTH))
        store(fields, (row,), base + tempering.beta * (load(fields, (row,)) - base))


@inline
def _peak(columns: Columns, column: int, by_unit: Floats) -> Lanes:
    peak = full(columns.off_fields[column])
    for unit in range(columns.starts[column], columns.starts[column + 1]):
        field = load(by_unit, (unit,))
        peak = where_less(peak, field, field, peak)
    return peak


@inline
def _log_total(columns: Columns, column: int, by_unit: Floats) -> Lanes:
    """Return the log-sum-exp of a column's fields, in all lanes at once."""
    peak = _peak(columns, column, by_unit)
    weight = decay(full(columns.off_fields[column]) - peak)
    for unit in range(columns.starts[column], columns.starts[column + 1]):
        weight += decay(load(by_unit, (unit,)) - peak)
    return peak + log(weight)


@inline
def _draw_column(columns: Columns, column: int, noise: Lanes, by_unit: Floats) -> None:
    """Replace the fields of a column's units by their indicators, in all lanes at once."""
    first = columns.starts[column]
    last = columns.starts[column + 1] - np.uint64(1)
    peak = _peak(columns, column, by_unit)
    off_weight = decay(full(columns.off_fields[column]) - peak)
    cumulative = off_weight
    for unit in range(first, last + np.uint64(1)):
        cumulative += decay(load(by_unit, (unit,)) - peak)
        store(by_unit, (unit,), cumulative)
    threshold = noise * cumulative
    reaches_unit = where_less(off_weight, threshold, 1, 0)
    for unit in range(first, last):
        passes_unit = where_less(load(by_unit, (unit,)), threshold, 1, 0)
        store(by_unit, (unit,), reaches_unit - passes_unit)
        reaches_unit = passes_unit
    store(by_unit, (last,), reaches_unit)


@threaded
def sample(
    threads: int, layer: Projection, columns: Columns, tempering: Tempering, inputs: Words, outputs: Words, key: Key
) -> None:
    """Draw each column from the softmax of its fields.

    Columns differ in length and do not fill vectors, so each block is transposed, and a lane then holds a row.
    """
    tiles = len(layer.panels)
    blocks = _block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        by_unit = np.empty((tiles * WIDTH, WIDTH), np.float32)
        by_row = np.zeros((WIDTH, WIDTH), np.float32)
        noise = np.empty((WIDTH, WIDTH), np.float32)
        lists = empty_lists(stop - start, inputs.shape[1])
        list_active(inputs, start, lists)
        for tile in range(tiles):
            compute_fields(layer, tile, lists, by_row)
            if tempering.beta != 1:
                _temper(tempering, tile, start, stop, by_row)
            transpose_block(by_row, (0,), by_unit, (tile * WIDTH,))
        for column in range(len(columns.off_fields)):
            if column % WIDTH == 0:
                for row in range(stop - start):
                    store(by_row, (row,), uniform(key.seed, key.tick, start + row, column // WIDTH))
                transpose_block(by_row, (0,), noise, (0,))
            _draw_column(columns, column, load(noise, (column % WIDTH,)), by_unit)
        for tile in range(tiles):
            transpose_block(by_unit, (tile * WIDTH,), by_row, (0,))
            for row in range(stop - start):
                outputs[start + row, tile] = bits_less(0.5, load(by_row, (row,)))


@threaded
def predict(threads: int, layer: Projection, columns: Columns, inputs: Words, probabilities: Floats) -> None:
    """Write the probability of each unit, as panels."""
    count = len(columns.off_fields)
    blocks = _block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        weights = np.empty((stop - start, len(layer.bias)), np.float32)
        off_weights = np.zeros(-(-count // WIDTH) * WIDTH, np.float32)
        lists = empty_lists(stop - start, inputs.shape[1])
        list_active(inputs, start, lists)
        _whole_fields(layer, lists, np.empty((stop - start, WIDTH), np.float32), weights)
        for row in range(stop - start):
            _exponentiate(columns, weights, row, off_weights)
            for column in range(count):
                scale = 1 / _total(columns, column, weights, row, off_weights)
                for unit in range(columns.starts[column], columns.starts[column + 1]):
                    weights[row, unit] *= scale
            for tile in range(len(layer.panels)):
                store(probabilities, (tile, (start + row) * WIDTH), load(weights, (row, tile * WIDTH)))


@threaded
def score(
    threads: int, layer: Projection, columns: Columns, inputs: Words, outputs: Words, result: NDArray[np.float64]
) -> None:
    """Add log p(outputs | inputs) to `result`. As in `sample`, a lane holds a row."""
    tiles = len(layer.panels)
    blocks = _block_count(len(inputs), threads)
    for block in prange(blocks):
        start, stop = block_bounds(block, blocks, len(inputs))
        by_unit = np.empty((tiles * WIDTH, WIDTH), np.float32)
        by_row = np.zeros((WIDTH, WIDTH), np.float32)
        log_totals = np.empty(WIDTH, np.float32)
        lists = empty_lists(stop - start, inputs.shape[1])
        list_active(inputs, start, lists)
        for tile in range(tiles):
            compute_fields(layer, tile, lists, by_row)
            for row in range(stop - start):
                is_on = from_bits(outputs[start + row, tile])
                result[start + row] += total(where_less(0, is_on, load(by_row, (row,)), 0))
            transpose_block(by_row, (0,), by_unit, (tile * WIDTH,))
        for column in range(len(columns.off_fields)):
            store(log_totals, (0,), _log_total(columns, column, by_unit))
            for row in range(stop - start):
                result[start + row] -= log_totals[row]


@serial
def encode(values: Floats, columns: Columns, states: Words, key: Key) -> None:
    """Turn on the unit of each column's code, or that of a binary column with its value as the probability."""
    noise = np.empty(WIDTH, np.float32)
    for row in range(len(values)):
        for column in range(len(columns.off_fields)):
            if column % WIDTH == 0:
                store(noise, (0,), uniform(key.seed, key.tick, row, column // WIDTH))
            first = columns.starts[column]
            if columns.off_fields[column] == 0:
                if noise[column % WIDTH] < values[row, column]:
                    _turn_on(states, row, first)
            elif 0 <= values[row, column] < columns.starts[column + 1] - first:
                _turn_on(states, row, first + np.uint64(values[row, column]))
