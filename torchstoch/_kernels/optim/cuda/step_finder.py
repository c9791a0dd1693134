"""What `AutoSGD` works out between its passes and after them, each in one program and in float64.

In PyTorch's operations this takes some 250 launches. The plain twins are `step_finder.py` and `auto_step.py` in
`optim/_rules`, which explain the formulas. `finder` has a pointer for each field of `Finder`.
"""

import triton
import triton.language as tl

from .. import constants
from .auto_sgd import LENGTH, MOVE, SIZE
from .table import cell

_ROWS = tl.constexpr(128)
_SQUARE_DECAY = tl.constexpr(constants.SQUARE_DECAY)
_FLOOR = tl.constexpr(constants.FLOOR)
_GROUP_FLOOR = tl.constexpr(constants.GROUP_FLOOR)
_TINIEST_FLOOR = tl.constexpr(constants.TINIEST_FLOOR)
_FULL_VOTE = tl.constexpr(constants.FULL_VOTE)
_LEAST_PROGRESS = tl.constexpr(constants.LEAST_PROGRESS)
_LEAST_GRADIENT = tl.constexpr(constants.LEAST_GRADIENT)
_CLIP_SQUARE = tl.constexpr(constants.CLIP**2)
_PEAK_SQUARE_DECAY = tl.constexpr(constants.PEAK_DECAY**2)
_FIRST_GRADIENTS = tl.constexpr(constants.FIRST_GRADIENTS)
_FIRST_STEP = tl.constexpr(constants.FIRST_STEP)
_FIRST_STEP_FROM_ZERO = tl.constexpr(constants.FIRST_STEP_FROM_ZERO)
_BLIND_STEP = tl.constexpr(constants.BLIND_STEP)
_NORM_AT_ZERO = tl.constexpr(constants.NORM_AT_ZERO)
_GROWTH = tl.constexpr(constants.GROWTH)
_CLEAR_SLOPE = tl.constexpr(constants.CLEAR_SLOPE)
_CHANCE_SLOPE = tl.constexpr(constants.CHANCE_SLOPE)
_CERTAIN_SLOPE = tl.constexpr(constants.CERTAIN_SLOPE)
_PATIENCE = tl.constexpr(constants.PATIENCE)
_LONGEST_SEARCH = tl.constexpr(constants.LONGEST_SEARCH)
_HEAD_START = tl.constexpr(constants.HEAD_START)
_LR_POWER = tl.constexpr(constants.LR_POWER)


@triton.jit
def _ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return tl.where(denominator == 0, 0.0, numerator / tl.where(denominator == 0, 1.0, denominator))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(tl.log(base) * exponent)


@triton.jit
def _read(cells: tl.tensor, rows: tl.tensor, row: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Return the lengths of some rows and their three totals, with zeros past the end."""
    is_row = row < rows
    lengths = tl.load(cell(cells, rows, row, LENGTH), is_row, 0).to(tl.float64)
    at = totals + 3 * row
    return lengths, tl.load(at, is_row, 0.0), tl.load(at + 1, is_row, 0.0), tl.load(at + 2, is_row, 0.0)


@triton.jit
def _sizes(cells: tl.tensor, rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(cell(cells, rows, row, SIZE), row < rows, 0).to(tl.pointer_type(tl.float64))


@triton.jit
def _square_and_length(cells: tl.tensor, rows: tl.tensor, measures: tl.tensor) -> tl.tuple:
    square = tl.zeros([_ROWS], tl.float64)
    length = tl.zeros([_ROWS], tl.float64)
    for first in range(0, rows, _ROWS):
        lengths, squares, _products, _offsets = _read(cells, rows, first + tl.arange(0, _ROWS), measures)
        square += squares
        length += lengths
    return tl.sum(square), tl.sum(length)


@triton.jit
def _slope(cells: tl.tensor, rows: tl.tensor, measures: tl.tensor, step: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    cosine = tl.zeros([_ROWS], tl.float64)
    vote = tl.zeros([_ROWS], tl.float64)
    least = step * _LEAST_PROGRESS
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)
        lengths, squares, products, offset_squares = _read(cells, rows, row, measures)
        sizes = tl.load(_sizes(cells, rows, row), row < rows, 0.0)
        norms = tl.sqrt(squares) * tl.sqrt(offset_squares)
        moving = tl.minimum(lengths, _ratio(lengths * sizes * lengths * sizes, squares))
        is_free = (offset_squares >= moving * least * least) | (sizes <= group_size * _LEAST_GRADIENT)
        votes = tl.where((norms > 0) & is_free, tl.minimum(lengths, _FULL_VOTE), 0.0)
        cosine += votes * _ratio(products, norms)
        vote += votes
    return _ratio(tl.sum(cosine), tl.sum(vote))


@triton.jit
def _search(
    count: tl.tensor,
    weight_size: tl.tensor,
    old_step: tl.tensor,
    old_misses: tl.tensor,
    lr: tl.tensor,
    slope: tl.tensor,
    length: tl.tensor,
) -> tl.tuple:
    is_uphill = slope >= _CLEAR_SLOPE
    is_small = lr * old_step * _GROWTH < (weight_size + 1 / tl.sqrt(length) * _NORM_AT_ZERO) * _BLIND_STEP
    could_be_chance = slope < tl.minimum(1 / tl.sqrt(length) * _CHANCE_SLOPE + _CLEAR_SLOPE, _CERTAIN_SLOPE)
    grows = (slope < -_CLEAR_SLOPE) | (could_be_chance & is_small)
    held_step = tl.where(is_uphill & (old_misses == 0), old_step / _GROWTH, old_step)
    trial_step = tl.where(grows, old_step * _GROWTH, held_step)
    misses = tl.where(count < _LONGEST_SEARCH, tl.where(grows, 0.0, old_misses + 1), _PATIENCE)

    first_step = tl.where(weight_size > 0, weight_size * _FIRST_STEP, _FIRST_STEP_FROM_ZERO)
    has_vote = (old_misses < _PATIENCE) & (count > 0)
    trial_step = tl.where(count == 0, first_step, tl.where(has_vote, trial_step, old_step))
    return trial_step, tl.where(has_vote, misses, old_misses)


@triton.jit(do_not_specialize=["rows"])
def advance(
    cells: tl.tensor, rows: tl.tensor, measures: tl.tensor, finder: tl.tuple, rate: tl.tensor, move: tl.tensor
) -> None:
    """Update the finder, but for its distance, and write the `move` with each row's floor."""
    square, length = _square_and_length(cells, rows, measures)
    lr = tl.load(rate)
    is_taken = (square != 0) & (lr != 0)
    old_count = tl.load(finder[0])
    old_peak_lr = tl.load(finder[2])
    weight_size = tl.load(finder[3])
    old_mean_square = tl.load(finder[4])
    old_peak_square = tl.load(finder[5])
    old_trial_step = tl.load(finder[6])
    old_misses = tl.load(finder[7])
    distance = tl.load(finder[8])
    old_radius = tl.load(finder[9])
    old_search_radius = tl.load(finder[10])
    old_gradient_sum = tl.load(finder[11])
    old_mass = tl.load(finder[12])
    slope = _slope(cells, rows, measures, tl.load(finder[1]), tl.sqrt(old_mean_square / length))
    tl.debug_barrier()  # Every thread reads these, and one writes them.

    count = old_count + 1
    peak_lr = tl.maximum(old_peak_lr, lr)
    limit = old_peak_square * _CLIP_SQUARE
    clipped = tl.where((old_peak_square > 0) & (limit < square), limit, square)
    was_outlier = (count <= _FIRST_GRADIENTS) & (old_mean_square > square * _CLIP_SQUARE)
    shrink = tl.where(was_outlier, _ratio(square * _CLIP_SQUARE, old_mean_square), 1.0)
    decay = tl.full([], _SQUARE_DECAY, tl.float64)
    add = tl.where(count == 1, 1.0, (1 - decay) / (1 - _power(decay, count)))
    keep = (1 - add) * shrink
    mean_square = keep * old_mean_square + add * clipped

    slope *= tl.sqrt(_ratio(clipped, mean_square))
    trial_step, misses = _search(old_count, weight_size, old_trial_step, old_misses, peak_lr, slope, length)
    was_searching = old_misses < _PATIENCE
    is_searching = misses < _PATIENCE
    radius = tl.where(is_searching, lr * trial_step, tl.maximum(distance, tl.where(was_searching, 0.0, old_radius)))
    radius = tl.where(radius > 0, radius, old_radius)
    search_radius = tl.where(was_searching, radius, old_search_radius)
    earlier_sum = tl.where(was_searching, radius * radius * mean_square * _HEAD_START, old_gradient_sum)
    gradient_sum = earlier_sum + radius * radius * clipped
    reach = search_radius + (radius - search_radius) / _power(tl.where(is_taken, peak_lr, 1.0), _LR_POWER)
    step_size = lr * tl.where(is_searching, trial_step, reach * radius * tl.sqrt(_ratio(mean_square, gradient_sum)))
    mass = old_mass + count * radius * radius

    tl.store(finder[0], count, is_taken)
    tl.store(finder[1], step_size, is_taken)
    tl.store(finder[2], peak_lr, is_taken)
    tl.store(finder[4], mean_square, is_taken)
    tl.store(finder[5], tl.maximum(old_peak_square * _PEAK_SQUARE_DECAY, clipped), is_taken)
    tl.store(finder[6], trial_step, is_taken)
    tl.store(finder[7], misses, is_taken)
    tl.store(finder[9], radius, is_taken)
    tl.store(finder[10], search_radius, is_taken)
    tl.store(finder[11], gradient_sum, is_taken)
    tl.store(finder[12], mass, is_taken)

    clip = tl.where(is_taken, tl.sqrt(_ratio(clipped, square)), 1.0)
    keep = tl.where(is_taken, keep, 1.0)
    tl.store(move, clip)
    tl.store(move + 1, keep)
    tl.store(move + 2, tl.where(is_taken, add, 0.0))
    tl.store(move + 3, tl.where(is_taken, step_size, 0.0))
    tl.store(move + 4, tl.where(is_taken, _ratio(count * radius * radius, mass), 0.0))
    tl.store(move + 5, is_taken.to(tl.float64))

    group_floor = tl.sqrt(tl.where(is_taken, mean_square, old_mean_square) / length) * _GROUP_FLOOR + _TINIEST_FLOOR
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)
        lengths, squares, _products, _offsets = _read(cells, rows, row, measures)
        sizes = tl.load(_sizes(cells, rows, row), row < rows, 0.0) * tl.sqrt(keep)
        sizes = tl.where(sizes > 0, sizes, clip * tl.sqrt(_ratio(squares, lengths)))
        tl.store(move + MOVE + row, sizes * _FLOOR + group_floor, row < rows)


@triton.jit(do_not_specialize=["rows"])
def finish(cells: tl.tensor, rows: tl.tensor, totals: tl.tensor, distance: tl.tensor, move: tl.tensor) -> None:
    """Write each row's size, and the distance of the average from the start."""
    metric = tl.zeros([_ROWS], tl.float64)
    of_weight = tl.zeros([_ROWS], tl.float64)
    of_average = tl.zeros([_ROWS], tl.float64)
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)
        lengths, sizes, of_weights, of_averages = _read(cells, rows, row, totals)
        tl.store(_sizes(cells, rows, row), _ratio(sizes, lengths), row < rows)
        metric += sizes + lengths * tl.load(move + MOVE + row, row < rows, 0.0)
        of_weight += of_weights
        of_average += of_averages
    square = tl.minimum(4 * tl.sum(of_weight), tl.sum(of_average)) / tl.sum(metric)
    tl.store(distance, tl.sqrt(square), tl.load(move + 5) != 0)
