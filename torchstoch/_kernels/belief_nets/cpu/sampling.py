"""Kernels that draw binary units, score them, and anneal them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...simd.blocks import block_bounds
from ...simd.compiler import allocating, inline, serial
from ...simd.lanes import WIDTH, Lanes, bits_less, from_bits, full, load, load_up_to, prefetch, store, total, where_less
from ...simd.logistic import decay, log, one_over_sigmoid
from ...simd.rng import Key, uniform
from ...simd.team import Team, share, teamed
from . import dense
from .rounded import is_rounded
from .sparse import (
    NEVER_ON,
    Floats,
    Lists,
    Projection,
    Words,
    block_count,
    compute_fields,
    empty_lists,
    empty_vectors,
    list_active,
    sum_rows,
)

_SCORED_ROWS = 128  # The most in a block. The threads do not change it, since it decides the rounding.
_TINY = 2.0**-126
_ABOVE_ONE = 1 + 2.0**-23
_CACHED_BYTES = 2**19  # Smaller panels stay in each core's own cache, in both directions.
_PAYING_ROWS = 64  # For fewer, a thread would spend longer on fetching all the panels than on using them.
_TILES_IN_A_PRODUCT = 64  # So many factors between ½ and 2 cannot leave the range of float32.

NO_PROBABILITIES = np.empty((0, 0), np.float32)


class Path(NamedTuple):
    """The inverse temperatures of annealing, the padded visible biases of the models at 0, and each chain's one."""

    betas: Floats
    bases: Floats
    components: NDArray[np.int64]


@teamed
def draw(team: Team, probabilities: Floats, picks: NDArray[np.int64], states: Words, faults: Words, key: Key) -> None:
    """Turn each unit of the rows `picks` on with its probability. A row's `faults` is 0 if they all lie in [0, 1]."""
    units = probabilities.shape[1]
    for row in share(team, len(picks)):
        next_pick = picks[min(row + 2, len(picks) - 1)]
        fault = np.uint32(0)
        for tile in range(states.shape[1]):
            prefetch(probabilities, (next_pick, tile * WIDTH))
            probability = load_up_to(probabilities, (picks[row], tile * WIDTH), units - tile * WIDTH)
            word = bits_less(0, probability)
            fault |= ~(bits_less(-_TINY, probability) & bits_less(probability, _ABOVE_ONE))
            if word & bits_less(probability, 1):  # Zeros and ones need no random numbers.
                word = bits_less(uniform(key.seed, key.tick, row, tile), probability)
            states[row, tile] = word
        faults[row] = fault


def alternate(
    forth: Projection, back: Projection, inputs: Words, outputs: Words, probabilities: Floats, draws: int, key: Key
) -> None:
    """Draw the outputs from the inputs, the inputs from the outputs, and so on, `draws` times in all.

    Unless `probabilities` is empty it receives, as panels, those of the last draw.
    """
    if forth.panels.nbytes < _CACHED_BYTES or len(inputs) >= _PAYING_ROWS * torch.get_num_threads():
        _alternate(forth, back, inputs, outputs, probabilities, draws, False, key)
        return
    for turn in range(draws):
        projection, source, target = (back, outputs, inputs) if turn % 2 else (forth, inputs, outputs)
        kept = probabilities if turn == draws - 1 else NO_PROBABILITIES
        _alternate(projection, projection, source, target, kept, 1, True, Key(key.seed, key.tick + turn))


@teamed
def _alternate(
    team: Team,
    forth: Projection,
    back: Projection,
    inputs: Words,
    outputs: Words,
    probabilities: Floats,
    draws: int,
    shares_tiles: bool,
    key: Key,
) -> None:
    """Each thread takes whole chains, or if it `shares_tiles`, some panels for all of them in a single draw."""
    parts = min(team.size, len(forth.panels)) if shares_tiles else 1
    blocks = block_count(len(inputs), team.size // parts)
    for task in share(team, parts * blocks):
        start, stop = block_bounds(task % blocks, blocks, len(inputs))
        most_tiles = max(inputs.shape[1], outputs.shape[1])
        fields = empty_vectors(stop - start)
        table = empty_vectors(dense.TABLE_ROWS)
        lists = empty_lists(stop - start, most_tiles)
        drawn = np.empty((stop - start, most_tiles), np.uint32)  # Threads that wrote to one row would fight over it.
        for turn in range(draws):
            projection, source, target = (back, outputs, inputs) if turn % 2 else (forth, inputs, outputs)
            keeps = turn == draws - 1 and len(probabilities) > 0
            first_tile, end_tile = block_bounds(task // blocks, parts, len(projection.panels))
            list_active(source, start, lists)
            has_dense_rows = not is_rounded(forth.panels) and dense.unlist_rows(source, lists)
            for tile in range(first_tile, end_tile):
                compute_fields(projection, tile, lists, fields)
                if has_dense_rows:
                    dense.add_fields(projection.panels, tile, source, start, lists, table, fields)
                for row in range(stop - start):
                    store(fields, (row,), one_over_sigmoid(load(fields, (row,))))
                for row in range(stop - start):
                    noise = uniform(key.seed, key.tick + turn, start + row, tile)
                    drawn[row, tile] = bits_less(noise * load(fields, (row,)), 1)
                for row in range(start, stop if keeps else start):
                    store(probabilities, (tile, row * WIDTH), 1 / load(fields, (row - start,)))
            for row in range(stop - start):
                for tile in range(first_tile, end_tile):
                    target[start + row, tile] = drawn[row, tile]


@serial
def active_lists(states: Words) -> Lists:
    lists = empty_lists(len(states), states.shape[1])
    list_active(states, 0, lists)
    return lists


@inline
def _gather_terms(terms: Floats, row: int, tile: int, linear: Lanes, factor: Lanes) -> None:
    """Add linear + log(factor) to a row's terms. The factors are multiplied, so that one logarithm serves for all."""
    if tile % _TILES_IN_A_PRODUCT:
        linear += load(terms, (2 * row,))
        factor *= load(terms, (2 * row + 1,))
    store(terms, (2 * row,), linear)
    store(terms, (2 * row + 1,), factor)


@inline
def _add_terms(terms: Floats, tile: int, tiles: int, sign: float, start: int, result: NDArray[np.float64]) -> None:
    """Add each row's terms to `result`, if this is the last tile that they can take."""
    if tile == tiles - 1 or (tile + 1) % _TILES_IN_A_PRODUCT == 0:
        for row in range(len(terms) // 2):
            result[start + row] += sign * total(load(terms, (2 * row,)) + log(load(terms, (2 * row + 1,))))


@allocating
def _list_differences(states: Words, start: int, rows: int, alike: int) -> Lists:
    """List the majority's state in each run of `alike` rows, then what each row adds to it, then what each lacks."""
    runs = -(-rows // alike)
    differences = np.empty((runs + 2 * rows, states.shape[1]), np.uint32)
    for run in range(runs):
        members = range(run * alike, min((run + 1) * alike, rows))
        for tile in range(states.shape[1]):
            votes = full(0)
            for row in members:
                votes += from_bits(states[start + row, tile])
            majority = bits_less((members.stop - members.start) / 2, votes)
            differences[run, tile] = majority
            for row in members:
                differences[runs + row, tile] = states[start + row, tile] & ~majority
                differences[runs + rows + row, tile] = majority & ~states[start + row, tile]
    lists = empty_lists(len(differences), states.shape[1])
    list_active(differences, np.int64(0), lists)
    return lists


@inline
def _add_differences(layer: Projection, tile: int, lists: Lists, alike: int, fields: Floats) -> None:
    """Write the fields of one tile, from the lists of `_list_differences`."""
    rows = len(fields)
    runs = len(lists) - 2 * rows
    bias = load(layer.bias, (tile * WIDTH,))
    for run in range(runs):
        shared = bias + layer.scale * sum_rows(layer.panels, tile, lists, run)
        for row in range(run * alike, min((run + 1) * alike, rows)):
            added = sum_rows(layer.panels, tile, lists, runs + row)
            store(
                fields, (row,), shared + layer.scale * (added - sum_rows(layer.panels, tile, lists, runs + rows + row))
            )


@teamed
def score(
    team: Team,
    layer: Projection,
    inputs: Words,
    alike: int,
    outputs: Words,
    probabilities: Floats,
    draws: bool,
    key: Key,
    result: NDArray[np.float64],
) -> None:
    """Add log p(outputs | inputs) to `result`. If it `draws`, the outputs are drawn first.

    Unless `probabilities` is empty it receives, as panels, those of the outputs.

    Importance sampling scores many draws for one example, which differ in few units. So within each run of `alike`
    rows, only the differences from their majority are summed.
    """
    block_rows = _SCORED_ROWS - _SCORED_ROWS % min(alike, _SCORED_ROWS)
    span = max(alike, block_rows)  # No block crosses the end of one of these.
    blocks_a_span = -(-span // block_rows)
    for block in share(team, -(-len(inputs) // span) * blocks_a_span):
        first = block // blocks_a_span * span
        start = first + block % blocks_a_span * block_rows
        rows = min(block_rows, min(first + span, len(inputs)) - start)
        if rows <= 0:
            continue
        lists = _list_differences(inputs, start, rows, alike)
        fields = empty_vectors(rows)
        terms = empty_vectors(2 * rows)
        for tile in range(len(layer.panels)):
            _add_differences(layer, tile, lists, alike, fields)
            for row in range(rows):
                field = load(fields, (row,))
                smaller = decay(field)
                if len(probabilities):
                    store(
                        probabilities, (tile, (start + row) * WIDTH), where_less(field, 0, smaller, 1) / (1 + smaller)
                    )
                if draws:
                    noise = uniform(key.seed, key.tick, start + row, tile)
                    outputs[start + row, tile] = bits_less(noise * (1 + smaller), where_less(field, 0, smaller, 1))
                linear = where_less(field, 0, 0, field) - field * from_bits(outputs[start + row, tile])
                _gather_terms(terms, row, tile, linear, 1 + smaller)
            _add_terms(terms, tile, len(layer.panels), -1.0, start, result)


@inline
def _dot(states: Words, row: int, vector: Floats) -> float:
    result = full(0)
    for tile in range(states.shape[1]):
        result += from_bits(states[row, tile]) * load(vector, (tile * WIDTH,))
    return total(result)


@serial
def subtract_dot(states: Words, vector: Floats, result: NDArray[np.float64]) -> None:
    for row in range(len(states)):
        result[row] -= _dot(states, row, vector)


@inline
def _weigh_hidden(bias: Lanes, tile: int, move: tuple[float, float], fields: Floats, terms: Floats) -> None:
    """Gather the change in softplus(β field) over a move of β, and replace the fields by 1 / σ(β field) at its end."""
    padding = where_less(NEVER_ON, bias, 0, NEVER_ON)  # The units that fill up a tile stay off even where β is 0.
    for row in range(len(fields)):
        old = padding + move[0] * load(fields, (row,))
        new = padding + move[1] * load(fields, (row,))
        smaller = decay(new)
        linear = where_less(new, 0, 0, new) - where_less(old, 0, 0, old)
        _gather_terms(terms, row, tile, linear, (1 + smaller) / (1 + decay(old)))
        store(fields, (row,), (1 + smaller) / where_less(new, 0, smaller, 1))


@teamed
def anneal(
    team: Team,
    up: Projection,
    down: Projection,
    path: Path,
    visible: Words,
    hidden: Words,
    log_weights: NDArray[np.float64],
    key: Key,
) -> None:
    """For each beta after the first, weigh the move to it from the one before, then sweep once at it."""
    blocks = block_count(len(visible), team.size)
    for block in share(team, blocks):
        start, stop = block_bounds(block, blocks, len(visible))
        fields = empty_vectors(stop - start)
        terms = empty_vectors(2 * (stop - start))
        lists = empty_lists(stop - start, max(visible.shape[1], hidden.shape[1]))
        for turn in range(2 * len(path.betas) - 2):
            before = path.betas[turn // 2]
            beta = path.betas[turn // 2 + 1]
            projection, source, target = (down, hidden, visible) if turn % 2 else (up, visible, hidden)
            list_active(source, start, lists)
            for tile in range(len(projection.panels)):
                compute_fields(projection, tile, lists, fields)
                if turn % 2:
                    for row in range(stop - start):
                        base = load(path.bases, (path.components[start + row], tile * WIDTH))
                        store(fields, (row,), one_over_sigmoid(base + beta * (load(fields, (row,)) - base)))
                else:
                    _weigh_hidden(load(up.bias, (tile * WIDTH,)), tile, (before, beta), fields, terms)
                    _add_terms(terms, tile, len(up.panels), 1.0, start, log_weights)
                for row in range(start, stop):
                    noise = uniform(key.seed, key.tick + turn, row, tile)
                    target[row, tile] = bits_less(noise * load(fields, (row - start,)), 1)
            for row in range(start, start if turn % 2 else stop):
                gap = full(0)
                for tile in range(visible.shape[1]):
                    bias_gap = load(down.bias, (tile * WIDTH,)) - load(path.bases, (path.components[row], tile * WIDTH))
                    gap += from_bits(visible[row, tile]) * bias_gap
                log_weights[row] += (np.float64(beta) - before) * total(gap)
