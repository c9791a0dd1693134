"""The driver, and the ways in which a run can go wrong."""

import pytest
import torch
from torch.distributions import Normal, constraints

from torchstoch import mcmc
from torchstoch._storage.pace import Pace
from torchstoch.mcmc._core.kernel import accept

KERNELS = [
    mcmc.Metropolis(),
    mcmc.HMC(),
    mcmc.NUTS(max_depth=4),
    mcmc.MetropolisHastings(lambda x: Normal(x, 1.0, validate_args=False)),
    mcmc.ParallelTempering(mcmc.Gibbs({0: mcmc.HMC(), 1: lambda x: torch.randn_like(x[:, 1])}), [1, 2]),
]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
short_runs = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*diverged", "ignore:the ladder")


def standard(x):
    return -x.square().sum(1) / 2


@each_kernel
@short_runs
def test_a_seed_repeats_a_run_and_resuming_is_exact(kernel, device, tmp_path, monkeypatch):
    def run(log_prob=standard, draws=12, **options):
        return mcmc.sample(log_prob, initial, kernel=kernel, draws=draws, warmup=24, **{"seed": 1} | options)

    initial, before = torch.randn(20, 2, device=device), torch.get_rng_state()
    unbroken, start = run(), run(draws=5)
    assert not torch.equal(unbroken.draws, run(seed=2).draws)
    assert torch.equal(start.extend(7).draws, unbroken.draws)
    assert torch.equal(start.extend(3).extend(4).draws, unbroken.draws)

    def save_and_stop(_, write):
        write()
        raise KeyboardInterrupt

    path = tmp_path / "run.pt"
    with monkeypatch.context() as patch:
        patch.setattr(Pace, "run", save_and_stop)
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):
                run(checkpoint=path)
    resumed = run(checkpoint=path, seed=None)
    assert torch.equal(resumed.draws, unbroken.draws)
    assert resumed.acceptance_rate == unbroken.acceptance_rate
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match="its thin is 1, not 2"):
        run(checkpoint=path, thin=2)
    with pytest.raises(ValueError, match="from another log_prob"):
        run(lambda x: standard(x - 1), checkpoint=path)


@pytest.mark.slow
@each_kernel
@short_runs
def test_nan_part_way_is_rejected_counted_and_shown(kernel):
    with pytest.warns(UserWarning, match=r"NaN or infinite at \d+ proposed points.* such as tensor"):
        trace = mcmc.sample(
            lambda x: standard(x) + 0 * (1 - x[:, 0]).log(), torch.zeros(50, 2), kernel=kernel, draws=40, warmup=40
        )
    assert trace.faults > 0
    assert trace.draws.shape == (50, 40, 2)
    assert trace.draws[..., 0].max() < 1


@short_runs
def test_a_nan_gradient_is_rejected_too():
    def log_prob(x):
        return standard(x) + 0 * (1 - x[:, 0]).sqrt().where(x[:, 0] < 1, 0)

    with pytest.warns(UserWarning, match="NaN or infinite"):
        assert mcmc.sample(log_prob, torch.zeros(50, 2), kernel=mcmc.HMC(), draws=40, warmup=40).draws[..., 0].max() < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_an_impossible_move_is_never_accepted(dtype, uniform, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda like: torch.full_like(like, uniform))
    moves, chances = accept(torch.tensor([-torch.inf, torch.nan, -100, 0], dtype=dtype))
    assert moves.tolist() == [False, False, False, True]
    assert chances.dtype == torch.float32


@short_runs
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kernel", KERNELS[:2])
def test_the_dtype_follows_the_state(dtype, kernel):
    trace = mcmc.sample(standard, torch.randn(20, 2, dtype=dtype), kernel=kernel, draws=50, warmup=50)
    assert trace.draws.dtype == dtype
    assert trace.std().min() > 0.5


@short_runs
def test_a_huge_log_density_gets_a_warning():
    with pytest.warns(UserWarning, match="too coarse for the accept test; use float64"):
        mcmc.sample(lambda x: standard(x) - 1e8, torch.zeros(4, 2), draws=20, warmup=20)


@each_kernel
@short_runs
def test_no_graph_is_kept_and_a_modules_gradients_are_untouched(kernel):
    module = torch.nn.Linear(2, 3)
    trace = mcmc.sample(lambda x: standard(module(x)), torch.zeros(4, 2), kernel=kernel, draws=10, warmup=10)
    assert module.weight.grad is None
    assert not any(value.requires_grad for value in (trace.draws, trace.log_prob, trace.best))


def test_a_stuck_chain_has_no_ess():
    def log_prob(x):  # A spike at 50 holds chain 2.
        return standard(x).where(x[:, 0] != 50, 0.0)

    initial = torch.zeros(4, 1).index_fill(0, torch.tensor(2), 50)
    with pytest.warns(UserWarning, match="chains 2 never moved"):
        trace = mcmc.sample(log_prob, initial, kernel=mcmc.Metropolis(scale=1), draws=200, warmup=0)
    with pytest.warns(UserWarning, match="chains 2 never moved"):
        assert trace.ess().isnan().all()


def test_chains_in_different_modes_get_a_warning_and_those_in_a_negligible_one_are_restarted():
    def run(depth, **options):
        def log_prob(x):
            return torch.logaddexp(standard(x - 30), standard(x + 30) - depth)

        initial = torch.tensor([[30.0]] * 60 + [[-30.0]] * 4)
        return mcmc.sample(log_prob, initial, kernel=mcmc.Metropolis(scale=2), draws=300, warmup=100, **options)

    for depth, restart in [(5, True), (100, False)]:
        with pytest.warns(UserWarning, match=r"not mixed: R-hat is .* for x\[0\].*ParallelTempering"):
            assert "not mixed" in run(depth, restart=restart).summary()
    trace = run(100)
    assert (trace.restarts, trace.draws.min() > 0) == (4, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*never moved", "ignore:.*NaN")
def test_a_funnel_reports_divergences():
    def log_prob(x):
        return -(x[:, 0] ** 2) / 18 - 2 * x[:, 0] - x[:, 1:].square().sum(1) / (2 * x[:, 0].exp())

    with pytest.warns(UserWarning, match="trajectories diverged"):
        trace = mcmc.sample(log_prob, torch.randn(100, 5), kernel=mcmc.HMC(max_steps=16), draws=100, warmup=100)
    assert trace.divergences > 0


START = torch.zeros(4, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_prob": lambda x: torch.tensor([0, -torch.inf, 0, torch.nan])}, "starts chains 1, 3 where the density"),
        ({"constraints": constraints.positive}, "starts chains 0, 1, 2, 3 outside their constraints"),
        ({"constraints": constraints.nonnegative}, "on the very edge"),
        ({"constraints": {"a": constraints.positive}}, "constraints must be one of"),
        ({"log_prob": lambda x: x}, r"one value a chain, of shape \(4,\), but gave shape \(4, 2\)"),
        ({"initial": [0.0, 1.0]}, "initial must be a tensor"),
        ({"initial": {"a": START, "b": START.T}}, "one number of chains"),
        ({"initial": START.long()}, "Metropolis moves real numbers"),
        ({"kernel": mcmc.HMC}, "with its brackets"),
        ({"kernel": mcmc.HMC(), "log_prob": lambda x: standard(x.detach())}, "has no gradient; use Metropolis"),
        ({"kernel": mcmc.MetropolisHastings(lambda x: x + 1)}, "Hastings term unknown"),
        ({"kernel": mcmc.MetropolisHastings(lambda x: Normal(x[:, 0], 1))}, "cannot draw values of shape"),
        ({"kernel": mcmc.Gibbs({0: mcmc.Metropolis()})}, r"\[1\] would never move"),
        ({"kernel": mcmc.Gibbs({(0, 1): lambda x: x[:, 0]})}, "a draw of shape"),
        ({"kernel": mcmc.NUTS(), "graph": True}, "graph=True needs a step whose work is known"),
        ({"batched": False, "log_prob": lambda x: -x}, "one number for one point"),
        ({"draws": 0}, "draws .* got 0"),
        ({"draws": 10**13}, "keep fewer with thin=, or pass keep_draws=False"),
        ({"warmup": -1}, "warmup .* got -1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        mcmc.sample(**{"log_prob": standard, "initial": START} | arguments)
