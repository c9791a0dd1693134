"""The vector arithmetic and the random generator under the kernels."""

import numba
import numpy as np
import pytest
from scipy.special import expit

from torchstoch._kernels.simd.lanes import load, store
from torchstoch._kernels.simd.logistic import sigmoid, softplus_total
from torchstoch._kernels.simd.philox import uniform

# From kat_vectors in Random123, by the generator's authors: counter, key, result.
PHILOX_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


@numba.njit
def uniform_tile(seed, tick, row, tile):
    result = np.empty(32, np.float32)
    store(result, (0,), uniform(seed, tick, row, tile))
    return result


@numba.njit
def logistic_functions(fields):
    chances, totals = np.empty_like(fields), np.empty(len(fields))
    for row in range(len(fields)):
        store(chances, (row,), sigmoid(load(fields, (row,))))
        totals[row] = softplus_total(load(fields, (row,)))
    return chances, totals


@pytest.mark.parametrize("answer", PHILOX_ANSWERS)
def test_philox_gives_its_published_answers(answer):
    counter, key, result = (np.array([int(word, 16) for word in text.split()], np.uint32) for text in answer)
    tile, lane = divmod(int(counter[0]), 8)
    numbers = uniform_tile(key.view(np.int64)[0], counter[2:].view(np.int64)[0], int(counter[1]), tile)
    np.testing.assert_array_equal(numbers[lane::8], ((result >> 9) + 0.5) / 2**23)


def test_logistic_functions_match_scipy():
    fields = np.append(np.linspace(-40, 40, 32 * 5000 - 4), [-1e30, -1e4, 1e4, 0]).astype(np.float32).reshape(-1, 32)
    chances, totals = logistic_functions(fields)
    np.testing.assert_allclose(chances, expit(fields.astype(float)), rtol=3e-6, atol=1e-13)
    np.testing.assert_allclose(totals, np.logaddexp(0, fields.astype(float)).sum(1), rtol=1e-6, atol=3e-6)
