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


@pytest.mark.parametrize(("sizes", "classes"), [([5, 4, 3], 0), ([4, 3, 3, 4, 2], 0), ([4, 3, 3, 2], 2)])
def test_annealing_the_latents_matches_enumeration_where_the_cheap_estimate_falls_short(sizes, classes, backend):
    dbn, rows = randomised(DBN(sizes, classes=classes), scale=1.5), states(sizes[0])
    truth = np.log(enumeration.marginal(dbn)).mean()
    annealed = log_likelihood(dbn, rows, samples=100, latent_steps=60, seed=0, backend=backend)
    cheap = log_likelihood(dbn, rows, samples=2, seed=0, backend=backend)
    assert abs(annealed.value - truth) < MOST_STANDARD_ERRORS * annealed.stderr < (truth - cheap.value) / 2
    assert cheap.bound < annealed.bound < annealed.value


def test_annealing_the_latents_sums_over_missing_cells(backend):
    dbn, rows = randomised(DBN([4, 3, 3, 2])), states(4)
    known = np.tile([True, True, True, False], (len(rows), 1))
    truth = np.log(enumeration.marginal(dbn).reshape(-1, 2).sum(1)).mean()
    annealed = log_likelihood(dbn, rows, mask=known, samples=100, latent_steps=60, seed=0, backend=backend)
    assert abs(annealed.value - truth) < MOST_STANDARD_ERRORS * annealed.stderr < 0.1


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
