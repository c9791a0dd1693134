import pickle

import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS

from torchstoch import mcmc
from torchstoch.mcmc._running import diagnostics as _diagnostics

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed")


def standard(x):
    return -sum(value.reshape(len(value), -1).square().sum(1) for value in x.values()) / 2


def run(chains=6, draws=301, **options):
    initial = {"a": torch.zeros(chains, dtype=torch.float64), "b": torch.zeros(chains, 1, 2, dtype=torch.float64)}
    return mcmc.sample(standard, initial, draws=draws, warmup=100, seed=0, **options)


@pytest.mark.parametrize("kernel", [mcmc.Metropolis(), mcmc.HMC(), mcmc.Metropolis(scale=0.02)], ids=repr)
@pytest.mark.parametrize("draws", [10, 301])
@pytest.mark.filterwarnings("ignore")
def test_diagnostics_agree_with_arviz(kernel, draws):
    arviz = pytest.importorskip("arviz_stats")
    trace = run(draws=draws, kernel=kernel)
    exported = trace.to_arviz()
    pairs = [(trace.ess(kind), arviz.ess(exported, method=kind)) for kind in ("bulk", "mean")]
    pairs += [
        (trace.ess("tail"), arviz.ess(exported, method="tail", prob=(0.05, 0.95))),
        (trace.rhat(), arviz.rhat(exported)),
        (trace.mcse(), arviz.mcse(exported)),
        (trace.nested_rhat(2), arviz.rhat_nested(exported, method="identity", superchain_ids=[0, 0, 0, 1, 1, 1])),
    ]
    for ours, theirs in pairs:
        for name, values in ours.items():
            np.testing.assert_allclose(values, theirs[name].values, rtol=1e-6)


def test_a_chain_that_stays_in_a_tail_lowers_the_tail_ess():
    draws = torch.randn(1, 10, 200, dtype=torch.float64)
    assert _diagnostics.tail_ess(draws) > 1000
    draws[0, 0, :100] -= 10
    assert _diagnostics.tail_ess(draws) < 50


def test_the_ess_of_an_autoregression_is_its_closed_form():
    draws = torch.randn(50, 4, 2000, dtype=torch.float64)
    for step in range(1, 2000):
        draws[..., step] = 0.8 * draws[..., step - 1] + 0.6 * draws[..., step]
    ratios = _diagnostics.mean_ess(draws) / (8000 * 0.2 / 1.8)
    assert abs(ratios.mean() - 1) < MOST_STANDARD_ERRORS * ratios.std() / 50**0.5


@pytest.mark.parametrize(("keep_draws", "chains"), [(True, 4), (False, 40)])
def test_a_95_percent_interval_covers_the_truth(keep_draws, chains):
    # Gibbs leaves independent coordinates independent, so these are 200 separate runs, each autocorrelated.
    def given(other):
        return lambda x: torch.distributions.Normal(0.9 * x[other], 0.19**0.5)

    def log_prob(x):
        return -(x["a"] ** 2 - 1.8 * x["a"] * x["b"] + x["b"] ** 2).sum(1) / 0.38

    initial, kernel = dict.fromkeys("ab", torch.ones(chains, 200)), mcmc.Gibbs({"a": given("b"), "b": given("a")})
    trace = mcmc.sample(log_prob, initial, kernel=kernel, draws=500, warmup=50, keep_draws=keep_draws, seed=0)
    assert 0.9 <= (trace.mean()["a"].abs() < 1.96 * trace.mcse()["a"]).float().mean() <= 0.99


@pytest.mark.slow
def test_statistics_match_numpy_and_streaming_gives_the_same():
    trace, streamed = run(thin=2), run(thin=2, keep_draws=False)
    table = np.concatenate([value.reshape(6 * 301, -1) for value in trace.draws.values()], 1)
    for each in (trace, streamed):
        np.testing.assert_allclose(each.mean()["b"], table.mean(0)[None, 1:])
        np.testing.assert_allclose(each.std()["a"], table[:, 0].std(ddof=1))
        np.testing.assert_allclose(each.cov(), np.cov(table.T))
        assert each.best_log_prob == trace.log_prob.max() == standard({k: v[None] for k, v in each.best.items()})
        assert "b[0, 1]" in each.summary()
    np.testing.assert_allclose(trace.quantile([0.1, 0.5])["a"], np.quantile(table[:, 0], [0.1, 0.5]))
    assert trace.quantile(0.5)["b"].shape == (1, 2)
    assert torch.equal(trace.draws["a"], run(draws=602).draws["a"][:, 1::2])
    with pytest.raises(ValueError, match="keep_draws=False kept none"):
        streamed.quantile(0.5)


def test_streaming_takes_constant_memory_and_does_not_cancel():
    def streamed(draws):
        start = torch.full((50, 2), 1e4)
        return mcmc.sample(lambda x: -(x - 1e4).square().sum(1) / 2, start, draws=draws, warmup=100, keep_draws=False)

    short, long = streamed(300), streamed(900)
    assert len(pickle.dumps(long)) < 1.01 * len(pickle.dumps(short))
    torch.testing.assert_close(
        long.cov(), torch.eye(2), rtol=0, atol=MOST_STANDARD_ERRORS * (2 / long.ess().min()) ** 0.5
    )


def test_the_plot_has_a_path_and_a_histogram_for_each_coordinate():
    assert [axes.get_ylabel() for axes in run().plot().axes[::2]] == ["a", "b[0, 0]", "b[0, 1]"]
