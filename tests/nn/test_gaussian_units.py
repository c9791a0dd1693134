"""A Gaussian RBM is a mixture of normals, one for each hidden state, which gives every answer in closed form."""

import copy

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised
from scipy import stats
from scipy.special import logsumexp, softmax

import torchstoch
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM, ContrastiveDivergence
from torchstoch.training import PCD, fit


def small(model=None):
    model = randomised(model or RBM(3, 4, visible="gaussian"), scale=0.6)
    model.gaussian.center.copy_(torch.tensor([5.0, -20.0, 0.0]))
    return model


def mixture(model):
    """The log-weights, the means and the sd."""
    hidden, sd = enumeration.states(model.sizes[1]), array(model.gaussian.sd)
    if isinstance(model, RBM):
        fields = hidden @ array(model.weight) + array(model.visible_bias)
        log_weights = hidden @ array(model.hidden_bias) + (fields**2).sum(1) / 2
    else:
        fields = hidden @ array(model.generative[0].weight).T + array(model.generative[0].bias)
        log_weights = np.log(enumeration.marginal(model.top))
    return log_weights, array(model.gaussian.center) + sd * fields, sd


def log_density(model, rows):
    log_weights, means, sd = mixture(model)
    return logsumexp(stats.norm.logpdf(array(rows)[:, None], means, sd).sum(2) + log_weights, 1) - logsumexp(
        log_weights
    )


CENTERS, SPREAD = torch.tensor([[0.0, 0, 0], [1.2, 2, 0], [0, 2, 4], [1.2, 4, 4]]), torch.tensor([0.3, 0.5, 1.0])


def clusters(count):
    """They touch, so that chains can pass between them."""
    return CENTERS[torch.randint(4, (count,))] + SPREAD * torch.randn(count, 3)


def test_likelihoods_match_the_mixture(device):
    rbm = small().to(device)
    rows, log_z = rbm.sample(300, 20), logsumexp(mixture(rbm)[0])
    np.testing.assert_allclose(array(log_likelihood(rbm, rows).per_example), log_density(rbm, rows), atol=1e-4)
    np.testing.assert_allclose(array(-rbm.free_energy(rows)) - log_z, log_density(rbm, rows), atol=1e-4)
    every = torch.from_numpy(enumeration.states(4))
    torch.testing.assert_close(-(-rbm.energy(rows[:, None], every)).logsumexp(1), rbm.free_energy(rows))
    for method in ("ais", "reverse"):
        estimate = log_partition(rbm, rows, method=method, steps=300, seed=0)
        assert abs(estimate.value - log_z) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


@pytest.mark.parametrize("model", [None, DBN([3, 4, 3], visible="gaussian")], ids=["RBM", "DBN"])
def test_samples_likelihood_and_completions_match_the_mixture(model):
    model = small(model)
    log_weights, means, sd = mixture(model)
    rows = model.sample(10_000, 50)
    for unit, column in enumerate(array(rows).T):
        cumulative = stats.norm.cdf(column[:, None], means[:, unit], sd[unit]) @ softmax(log_weights)
        assert stats.kstest(cumulative, "uniform").pvalue > LEAST_P_VALUE
    estimate = log_likelihood(model, rows[:100], samples=5000, seed=0)
    assert abs(estimate.value - log_density(model, rows[:100]).mean()) < MOST_STANDARD_ERRORS * estimate.stderr + 1e-5

    result = model.impute(rows[:1], [True, True, False], chains=5000, steps=60, seed=0)
    shares = softmax(log_weights + stats.norm.logpdf(array(rows[0, :2]), means[:, :2], sd[:2]).sum(1))
    mean = shares @ means[:, 2]
    assert abs(result.mean[0, 2] - mean) < MOST_STANDARD_ERRORS * result.stderr[0, 2]
    assert float(result.std[0, 2]) == pytest.approx((shares @ (means[:, 2] - mean) ** 2 + sd[2] ** 2) ** 0.5, rel=0.03)


def test_a_mean_and_a_sample_are_separate_calls():
    rbm, hidden = small(), torch.ones(20_000, 4)
    noise = (rbm.sample_visible(hidden) - rbm.visible_mean(hidden)) / rbm.gaussian.sd
    assert stats.kstest(array(noise).ravel(), "norm").pvalue > LEAST_P_VALUE
    with pytest.raises(ValueError, match="use visible_mean"):
        rbm.visible_probabilities(hidden)


@pytest.mark.parametrize("sizes", [[3, 4], [70, 33], [40, 9, 5]])
def test_compiled_training_takes_the_steps_of_plain_pytorch(sizes):
    data = torch.randn(60, 3) @ torch.randn(3, sizes[0]) * 50 + 7
    start = RBM(*sizes, visible="gaussian") if len(sizes) == 2 else DBN(sizes, visible="gaussian")
    for name, parameter in start.named_parameters():
        if name.endswith("weight"):  # Large enough for a stir to depend on the other units.
            torch.nn.init.normal_(parameter, std=0.3)
    compiled, plain = copy.deepcopy(start), copy.deepcopy(start)
    for model, backend in ((compiled, "numba"), (plain, "torch")):
        fit(model, data, epochs=2, batch_size=20, gibbs_steps=2, seed=0, progress=False, backend=backend)
    # A fused up-down step moves the generative weights before it draws from them, which the recognition weights see.
    for name, value in compiled.state_dict().items():
        if not name.startswith("recognition"):
            torch.testing.assert_close(value, plain.state_dict()[name], rtol=1e-4, atol=1e-5)


def test_only_large_models_wait_for_the_compiler():
    assert [RBM(size, size, visible="gaussian")._backend("auto").is_fused for size in (20, 200)] == [False, True]


def test_the_learners_gradient_for_the_sd_is_autograds():
    rbm = small().double()
    data, trainer = rbm.sample(50, 5) + 1, PCD(rbm)
    trainer.backward(trainer.sample(data))
    expected = torch.autograd.grad(rbm.free_energy(data).mean(), rbm.gaussian.log_sd)[0]
    torch.testing.assert_close(rbm.gaussian.log_sd.grad, expected)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[3, 8], [3, 8, 4]])
def test_the_defaults_learn_clusters_and_their_spread_in_any_units(sizes, device, tmp_path):
    scale, shift = torch.tensor([1e-3, 1.0, 1e4]), torch.tensor([0.0, 500.0, -1e5])
    data, test, model = clusters(2500) * scale + shift, clusters(2000), DBN(sizes, visible="gaussian", device=device)
    history = fit(
        model,
        data,
        epochs=300,
        joint_epochs=50 * (len(sizes) > 2),
        seed=0,
        progress=False,
        checkpoint=tmp_path / "run.pt",
    )
    best = logsumexp(stats.norm.logpdf(test[:, None], CENTERS, SPREAD).sum(2), 1).mean() - np.log(4)
    loaded = torchstoch.load(tmp_path / "run.pt")
    score = log_likelihood(loaded, test * scale + shift, samples=100, seed=0).value + float(scale.log().sum())
    assert best - 0.1 < score < best + 0.02  # One normal, with a full covariance, is 0.7 nats below.
    sd = loaded.gaussian.sd / scale
    torch.testing.assert_close(sd.cpu(), SPREAD, rtol=0.2, atol=0)
    assert history[0]["pseudo_likelihood"] < history[99]["pseudo_likelihood"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_wide_layer_on_correlated_columns_does_not_diverge():
    data = torch.randn(2000, 1) + 0.1 * torch.randn(2000, 64)
    fit(rbm := RBM(64, 256, visible="gaussian"), data, epochs=40, seed=0, progress=False)
    assert (rbm.gaussian.sd < 0.9).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*spoilt:UserWarning")
def test_a_rate_that_is_too_high_is_reported_unless_the_model_survives_it():
    data = torch.randn(2000, 1) + 0.1 * torch.randn(2000, 64)
    independent = stats.norm.logpdf(data[:200], data.mean(0), data.std(0)).sum(1).mean()
    reports = []
    for _ in range(4):
        try:
            fit(rbm := RBM(64, 256, visible="gaussian"), data, epochs=40, lr=2, seed=0, progress=False)
        except (FloatingPointError, UserWarning) as report:
            reports.append(str(report))
        else:
            assert log_likelihood(rbm, data[:200], steps=300, chains=64, progress=False).value > independent
    assert reports
    assert all("lr=2, so lower it" in report for report in reports)


@pytest.mark.slow
def test_constant_and_two_valued_columns_keep_a_positive_sd():
    data = torch.cat([torch.randn(500, 2), torch.full((500, 1), 7.0), torch.rand(500, 1).round()], 1)
    fit(rbm := RBM(4, 6, visible="gaussian"), data, epochs=600, seed=0, progress=False)
    assert (rbm.gaussian.sd > torch.tensor([0.5, 0.5, 1e-4, 0.02])).all()
    assert np.isfinite(log_likelihood(rbm, data).value)


@pytest.mark.slow
def test_it_trains_in_a_users_loop():
    rbm, data = RBM(2, 3, visible="gaussian"), torch.randn(1000, 2) * torch.tensor([0.5, 2.0])
    loss, optimizer = ContrastiveDivergence(rbm, 3, persistent=True), torch.optim.Adam(rbm.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        loss(data).backward()
        optimizer.step()
    assert log_likelihood(rbm, data).value > -stats.norm.entropy(0, array(data.std(0))).sum() - 0.05


def test_a_column_whose_mean_dwarfs_its_spread_keeps_the_spread():
    data = torch.randn(1000, 3, dtype=torch.float64) * torch.tensor([1, 1, 5]) + torch.tensor([0, 0, 1e7])
    fit(rbm := RBM(3, 4, visible="gaussian").double(), data, epochs=20, seed=0, progress=False)
    assert rbm.gaussian.sd[2].item() == pytest.approx(5, rel=0.2)


@pytest.mark.slow
def test_it_learns_to_fill_gaps_from_rows_with_gaps():
    data, test = clusters(2500), clusters(500)
    known = torch.rand(data.shape) < 0.8
    fit(rbm := RBM(3, 8, visible="gaussian"), data.where(known, torch.nan), mask=known, epochs=150, progress=False)
    misses = rbm.impute(test, [True, False, True], seed=0).mean[:, 1] - test[:, 1]
    assert misses.var() < test[:, 1].var() / 3  # The true mixture leaves about a sixth.
