"""The vector arithmetic under the kernels."""

import numba
import numpy as np
import pytest
from scipy.special import expit

from torchstoch._kernels.simd.lanes import inverse_sqrt, load, store
from torchstoch._kernels.simd.logistic import sigmoid, softplus_total
from torchstoch._kernels.simd.team import LEADER, Team, _leader_of, share
from torchstoch._kernels.threads import pool


@numba.njit
def logistic_functions(fields):
    chances, totals = np.empty_like(fields), np.empty(len(fields))
    for row in range(len(fields)):
        store(chances, (row,), sigmoid(load(fields, (row,))))
        totals[row] = softplus_total(load(fields, (row,)))
    return chances, totals


def test_logistic_functions_match_scipy():
    fields = np.append(np.linspace(-40, 40, 32 * 5000 - 4), [-1e30, -1e4, 1e4, 0]).astype(np.float32).reshape(-1, 32)
    chances, totals = logistic_functions(fields)
    np.testing.assert_allclose(chances, expit(fields.astype(float)), rtol=3e-6, atol=1e-13)
    np.testing.assert_allclose(totals, np.logaddexp(0, fields.astype(float)).sum(1), rtol=1e-6, atol=3e-6)


@numba.njit
def inverse_roots(values):
    for row in range(len(values)):
        store(values, (row,), inverse_sqrt(load(values, (row,))))
    return values


def test_inverse_roots_are_near_to_the_last_place():
    values = np.logspace(-36, 36, 32 * 500, dtype=np.float32).reshape(-1, 32)
    np.testing.assert_allclose(inverse_roots(values.copy()), values.astype(float) ** -0.5, rtol=4e-7)


@numba.njit(nogil=True)
def count_visits(team: Team, visits, scratch_size):
    for task in share(team, len(visits)):
        scratch = np.ones(scratch_size, np.int64)
        visits[task] += scratch[task % scratch_size]
    return visits.sum() if team.member == LEADER else 0


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_team_does_each_task_once_and_reports_a_failure(set_threads, threads):
    set_threads(threads)
    team = _leader_of(pool.size())
    for tasks in (0, 1, 3, 100):
        visits = np.zeros(tasks, np.int64)
        assert count_visits(team, visits, 4) == tasks
        assert (visits == 1).all()
    with pytest.raises(MemoryError):
        count_visits(team, visits, 2**58)
