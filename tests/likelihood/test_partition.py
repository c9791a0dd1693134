import enumeration
import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, array, randomised, states
from scipy.special import logsumexp

from torchstoch.likelihood import log_partition
from torchstoch.likelihood._estimate import log_mean_exp
from torchstoch.nn import DBN, RBM


@pytest.mark.parametrize("sizes", [(5, 7), (7, 5), (1, 1)])
def test_exact_matches_enumeration(sizes):
    rbm = randomised(RBM(*sizes))
    estimate = log_partition(rbm)
    assert (estimate.method, estimate.stderr) == ("exact", 0)
    assert estimate.value == pytest.approx(enumeration.log_partition(rbm), abs=1e-10)


def test_exact_is_right_across_chunks():
    rbm, hidden = randomised(RBM(300, 12), scale=0.3), states(12)
    fields = hidden @ array(rbm.weight) + array(rbm.visible_bias)
    expected = logsumexp(hidden @ array(rbm.hidden_bias) + np.logaddexp(0, fields).sum(1))
    assert log_partition(rbm).value == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("sizes", [(70, 10), (10, 70)])
@pytest.mark.parametrize("with_data", [False, True])
def test_ais_matches_the_exact_sum(sizes, with_data, backend):
    rbm = randomised(RBM(*sizes), scale=0.5)
    data = rbm.sample(200, 100) if with_data else None
    estimate = log_partition(rbm, data, method="ais", steps=500, seed=0, backend=backend)
    assert abs(estimate.value - log_partition(rbm).value) < MOST_STANDARD_ERRORS * estimate.stderr < 0.25


@pytest.mark.slow
def test_the_standard_error_is_the_spread_over_seeds():
    rbm = randomised(RBM(40, 10), scale=0.5)
    truth = log_partition(rbm).value
    estimates = [log_partition(rbm, method="ais", steps=100, seed=seed) for seed in range(200)]
    z_scores = np.array([(estimate.value - truth) / estimate.stderr for estimate in estimates])
    assert abs(z_scores.std() - 1) < MOST_STANDARD_ERRORS / (2 * len(z_scores)) ** 0.5


@pytest.mark.slow
def test_reverse_ais_comes_down_to_the_truth_from_above(backend):
    rbm = randomised(RBM(10, 8), scale=1.5)
    data, truth = enumeration.draw_rows(rbm, 1000), enumeration.log_partition(rbm)
    coarse, fine = (
        log_partition(rbm, data, method="reverse", chains=chains, steps=steps, seed=0, backend=backend)
        for chains, steps in [(20_000, 3), (2000, 2000)]
    )
    assert coarse.value - truth > MOST_STANDARD_ERRORS * coarse.stderr
    assert abs(fine.value - truth) < MOST_STANDARD_ERRORS * fine.stderr < 0.05


@pytest.mark.parametrize("hidden_bias", [-45.0, -54.6])
def test_a_mode_far_from_the_data_is_found(hidden_bias):
    # Nearly all the mass is at "all on", which no path from sparse data comes near until it is too late.
    rbm = RBM(100, 10).requires_grad_(False)
    rbm.weight.fill_(1.0)
    rbm.visible_bias.fill_(-4.5)
    rbm.hidden_bias.fill_(hidden_bias)
    data, truth = torch.rand(400, 100) < 0.01, log_partition(rbm).value
    for method in ("ais", "reverse"):
        with pytest.warns(UserWarning, match="mode far from"):
            estimate = log_partition(rbm, data, method=method, steps=1000, seed=0)
        assert estimate.method == method
        assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 1


@pytest.mark.slow
def test_the_defaults_find_the_published_value(reference):
    rbm = RBM(784, 500)
    with np.load(reference / "rbm" / "cd25_500.npz") as published:
        rbm.load_state_dict({name: torch.from_numpy(published[name]) for name in rbm.state_dict()})
    assert log_partition(rbm, progress=False).value == pytest.approx(451.28, abs=0.5)


def test_a_seed_repeats_an_estimate_and_leaves_the_global_stream(backend):
    rbm = randomised(RBM(30, 30), scale=0.2)
    before = torch.get_rng_state()
    values = [log_partition(rbm, steps=20, seed=seed, backend=backend).value for seed in (1, 1, 2)]
    assert values[0] == values[1] != values[2]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:the model puts most")
def test_a_path_that_is_far_too_short_gets_a_warning():
    with pytest.warns(UserWarning, match="raise steps=1"):
        log_partition(randomised(RBM(2000, 500), scale=0.3), steps=1, chains=4, seed=0)


def test_the_jackknife_matches_its_definition_when_one_weight_dominates():
    log_weights = torch.tensor([[0.0, -1, 2, 0.5], [900, 0, 1, 2]], dtype=torch.float64)
    left_out = np.array([[logsumexp(np.delete(row, index)) for index in range(4)] for row in log_weights.numpy()])
    value, variance = log_mean_exp(log_weights)
    np.testing.assert_allclose(value, logsumexp(log_weights.numpy(), 1) - np.log(4))
    np.testing.assert_allclose(variance, 3 * left_out.var(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: log_partition(RBM(40, 40), method="exact"), "at most 30 units, and the smaller has 40"),
        (lambda: log_partition(RBM(4, 4), method="reverse"), "pass some rows as data="),
        (lambda: log_partition(RBM(4, 4), method="raise"), "method must be one of"),
        (lambda: log_partition(DBN([4, 4]), chains=1), "chains .* got 1"),
        (lambda: log_partition(RBM(4, 4), seed=-1), "seed .* got -1"),
        (lambda: log_partition(torch.nn.Linear(4, 4)), "must be an RBM, a DBN or a SigmoidBeliefNet, got Linear"),
        (lambda: log_partition(randomised(RBM(4, 4), scale=torch.inf)), "NaN or infinite parameters"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
