import enumeration
import numpy as np
import pytest
import scipy.sparse
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised, states

from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM


@pytest.mark.parametrize("make", [lambda: RBM(6, 4), lambda: DBN([6, 4])])
def test_an_rbms_likelihood_is_exact(make, backend):
    model = randomised(make())
    expected = np.log(enumeration.marginal(model))
    estimate = log_likelihood(model, states(6), backend=backend)
    np.testing.assert_allclose(estimate.per_example, expected, atol=1e-5)
    assert (float(estimate), estimate.stderr) == (pytest.approx(expected.mean(), abs=1e-5), 0)


def test_float64_models_get_float64_accuracy():
    rbm = randomised(RBM(6, 4), scale=10).double()
    expected = np.log(enumeration.marginal(rbm))
    np.testing.assert_allclose(log_likelihood(rbm, states(6)).per_example, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("sizes", [[5, 4, 3], [4, 3, 3, 4, 2]])
def test_a_dbns_estimate_and_bound_match_enumeration(sizes, backend):
    dbn, rows = randomised(DBN(sizes), scale=0.6), states(sizes[0])
    truth, bound = np.log(enumeration.marginal(dbn)).mean(), enumeration.variational_bound(dbn).mean()
    estimates = [log_likelihood(dbn, rows, samples=4000, seed=seed, backend=backend) for seed in range(20)]

    assert abs(estimates[0].value - truth) < MOST_STANDARD_ERRORS * estimates[0].stderr < (truth - bound) / 5
    bounds = np.array([estimate.bound for estimate in estimates])
    assert abs(bounds.mean() - bound) < MOST_STANDARD_ERRORS * bounds.std(ddof=1) / len(bounds) ** 0.5


def test_the_error_of_log_z_carries_over():
    rbm, data = randomised(RBM(30, 10), scale=0.5), torch.rand(50, 30).round()
    estimate = log_likelihood(rbm, data, method="ais", steps=300, seed=0)
    assert abs(estimate.value - log_likelihood(rbm, data).value) < MOST_STANDARD_ERRORS * estimate.stderr < 0.2


def test_sparse_data_gives_the_same_likelihood():
    rbm, data = randomised(RBM(30, 5)), (torch.rand(50, 30) < 0.1).float()
    assert log_likelihood(rbm, scipy.sparse.csr_array(data.numpy())) == log_likelihood(rbm, data)


def test_grey_data_is_refused_with_the_remedy():
    data = torch.zeros(50, 6)
    data[-1, -1] = 0.5
    with pytest.raises(ValueError, match=r"only binary rows .*datasets\.binarize"):
        log_likelihood(RBM(6, 4), data)
