"""The kernels' random numbers, along each axis of their counter. benchmarks/rng.py has the long battery."""

import numba
import numpy as np
import pytest
from scipy import stats

from torchstoch._kernels.simd.lanes import store
from torchstoch._kernels.simd.rng import uniform

COUNT = 2**16
AXES = {"seed": 0, "tick": 1, "row": 2, "tile": 3}
LEVEL = 1e-6  # About five standard errors.


@numba.njit
def tiles_at(counters):
    result = np.empty((len(counters), 32), np.float32)
    for index in range(len(counters)):
        seed, tick, row, tile = counters[index]
        store(result, (index,), uniform(seed, tick, row, tile))
    return result


def along(axis):
    """Small counters that count up by one are what kernels use, and the hardest input for a hash."""
    counters = np.zeros((COUNT, 4), np.int64)
    counters[:, AXES[axis]] = np.arange(COUNT)
    return tiles_at(counters)


def evenness(*coordinates, cells):
    """The two-sided p-value of a chi-squared test that these coordinates fill their cube evenly."""
    digits = [(each.ravel() * cells).astype(int) for each in coordinates]
    shape = [cells] * len(digits)
    p_value = stats.chisquare(np.bincount(np.ravel_multi_index(digits, shape), minlength=np.prod(shape))).pvalue
    return 2 * min(p_value, 1 - p_value)


@pytest.mark.parametrize("axis", AXES)
def test_numbers_are_uniform_in_their_high_and_low_bits(axis):
    numbers = along(axis).astype(float)
    assert 0 < numbers.min() < numbers.max() < 1
    assert evenness(numbers, cells=4096) > LEVEL
    assert evenness(numbers * 2**11 % 1, cells=4096) > LEVEL


@pytest.mark.parametrize("axis", AXES)
def test_neighbouring_counters_are_independent(axis):
    numbers = along(axis)
    assert evenness(numbers[::2], numbers[1::2], cells=128) > LEVEL
    assert evenness(*(numbers[start::4] for start in range(4)), cells=8) > LEVEL


def test_every_pair_of_lanes_is_independent():
    lanes = along("row").T
    p_values = [evenness(lanes[first], lanes[second], cells=32) for first in range(32) for second in range(first)]
    assert min(p_values) > LEVEL / len(p_values)
    assert stats.kstest(p_values, "uniform").pvalue > LEVEL


def test_the_units_of_a_tile_add_up_as_independent_coins():
    counts = (along("tick") < 0.3).sum(1).clip(2, 18)
    chances = np.diff([0, *stats.binom.cdf(np.arange(2, 18), 32, 0.3), 1])
    assert stats.chisquare(np.bincount(counts)[2:], COUNT * chances).pvalue > LEVEL


def test_no_two_counters_share_their_numbers():
    counters = np.indices([8, 32, 32, 32]).reshape(4, -1).T.copy()
    assert len(np.unique(tiles_at(counters), axis=0)) == len(counters)


def test_the_test_of_evenness_rejects_a_weak_generator():
    numbers = np.arange(32 * COUNT) * 0.6180339887498949 % 1
    assert evenness(numbers[::2], numbers[1::2], cells=128) < LEVEL
