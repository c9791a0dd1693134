"""Optimizers, `mcmc` and linear models on the simulated device, and on a card if there is one."""

import random

import numpy as np
import pytest
import torch
from optimizers import ALL, PARTS, new_model, outcome, prepare
from torch.distributions import Normal

from torchstoch import linear, mcmc
from torchstoch.optim import DecayingSGD, ExponentialAveraging, PolyakAveraging

pytestmark = pytest.mark.filterwarnings("ignore:.*not mixed", "ignore:.*diverged", "ignore:the ladder")
QUIET = {"seed": 0, "progress": False}
KERNELS = [
    mcmc.Metropolis(),
    mcmc.HMC(max_steps=2),
    mcmc.MetropolisHastings(lambda x: Normal(x, torch.ones_like(x))),
    mcmc.Gibbs({(0,): mcmc.Metropolis(), (1,): mcmc.HMC(max_steps=2)}),
    mcmc.ParallelTempering(mcmc.Metropolis(), 2),
]


@pytest.fixture(params=["simulated", pytest.param("card", marks=pytest.mark.cuda)])
def _any_gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("gpu")


def capturable(name, parameters):
    """PyTorch's own optimizers take `capturable` themselves, or need none."""
    if name == "Polyak(Adam)":
        inner = torch.optim.Adam(parameters, 0.05, capturable=True, foreach=False)
        return PolyakAveraging(inner, eta=2, start=1, capturable=True)
    if name == "Exponential(SGD)":
        return ExponentialAveraging(torch.optim.SGD(parameters, 0.1, 0.5, foreach=False), decay=0.9, capturable=True)
    return ALL[name](parameters, capturable=True)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("name", ALL)
def test_replaying_an_optimizers_step_equals_stepping(name):
    def run(replays):
        model = new_model().cuda()
        optimizer = capturable(name, model.parameters())

        def loss(_=None):
            return sum((parameter - 1).pow(4).sum() / 50 for parameter in model.parameters())

        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss().backward()

        graph = torch.cuda.CUDAGraph()
        for index in range(2 * PARTS + 1):
            prepare(optimizer, index, loss)
            if replays and index == 2:
                with torch.cuda.graph(graph):
                    optimizer.step(closure)
            if replays and index >= 2:
                graph.replay()
            else:
                optimizer.step(closure)
        return outcome(model, optimizer)

    torch.testing.assert_close(run(True), run(False))


def test_an_ordinary_optimizer_refuses_to_be_captured(gpu):
    optimizer = DecayingSGD([torch.zeros(1, device="cuda")], 1)
    with pytest.raises(RuntimeError, match="capturable=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.parametrize("name", [name for name in ALL if "SVRG" not in name])  # Its state comes from `snapshot`.
def test_a_graph_may_not_hold_the_first_step(gpu, name):
    model = new_model().cuda()
    optimizer = capturable(name, model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    prepare(optimizer, 0, None)
    with pytest.raises(RuntimeError, match="before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


def stepped_and_captured(lr, has_scheduler=True):
    weight = torch.zeros(1, device="cuda")
    weight.grad = torch.ones_like(weight)
    optimizer = DecayingSGD([weight], lr, power=0, capturable=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if has_scheduler else None
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return weight, optimizer, scheduler, graph


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("error:lr is on the host")
def test_replays_follow_a_scheduler_or_there_is_a_warning():
    weight, _, scheduler, graph = stepped_and_captured(torch.ones((), device="cuda"))
    for _ in range(2):
        scheduler.step()
        graph.replay()
    assert weight.item() == -1.75
    stepped_and_captured(1.0, has_scheduler=False)
    for lr, has_scheduler in [(1.0, True), (torch.ones(()), False)]:
        with pytest.warns(UserWarning, match="lr is on the host"):
            stepped_and_captured(lr, has_scheduler)


def test_loading_a_state_warns_that_the_graph_is_stale(gpu):
    _, optimizer, *_ = stepped_and_captured(1.0, has_scheduler=False)
    with pytest.warns(UserWarning, match="capture it again"):
        optimizer.load_state_dict(optimizer.state_dict())


def sample(kernel, **options):
    initial = torch.zeros(8, 2, device="cuda")
    return mcmc.sample(lambda x: -x.square().sum(1) / 2, initial, kernel=kernel, warmup=10, **options, **QUIET)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("error:a step could not be captured")
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_a_kernels_replays_give_the_draws_of_plain_steps(kernel):
    torch.testing.assert_close(*(sample(kernel, draws=10, graph=graph).draws for graph in (True, False)))


@pytest.mark.parametrize("kernel", KERNELS[:2], ids=lambda kernel: type(kernel).__name__)
def test_a_replayed_draw_keeps_to_its_budget_and_never_waits(gpu, kernel):
    costs = []
    for draws in (12, 24):
        gpu.reset_counts()
        sample(kernel, draws=draws, graph=True)
        costs.append(torch.tensor([gpu.replays, gpu.waits, gpu.launches]))
    replays, waits, launches = ((costs[1] - costs[0]) / 12).tolist()
    assert (replays, waits) == (1, 0)
    assert launches <= 25  # The draw is recorded outside the graph.


def test_a_density_that_waits_is_found_before_the_capture(gpu):
    def reading(x):
        return -x.square().sum(1) / 2 + 0 * x.max().item()

    with pytest.warns(UserWarning, match="could not be captured as a CUDA graph .*synchronizing"):
        mcmc.sample(reading, torch.zeros(8, 2, device="cuda"), kernel=KERNELS[0], warmup=10, draws=4, graph=True)
    assert (gpu.captured, torch.cuda.get_sync_debug_mode()) == (0, 0)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (random.random, "on the CPU"),
        (np.random.rand, "on the CPU"),
        (lambda: torch.rand(()), "on the CPU"),
        (np.random.default_rng(0).random, "replay differs"),
    ],
    ids=["random", "numpy", "torch", "private"],
)
def test_a_step_that_a_graph_would_freeze_is_not_replayed(draw, cause):
    kernel = mcmc.Gibbs({(0,): lambda x: x[:, :1] * 0 + draw(), (1,): mcmc.Metropolis()})
    with pytest.warns(UserWarning, match=f"could not be captured as a CUDA graph .*{cause}"):
        draws = sample(kernel, draws=10, graph=True).draws
    assert draws[..., 0].cpu().unique().numel() == 10


@pytest.mark.slow
@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.filterwarnings("ignore:.* the optimum")
@pytest.mark.parametrize("method", ["auto", "sgd", linear.SGD.pegasos(0.01)], ids=["auto", "sgd", "pegasos"])
def test_an_svm_is_as_good_as_on_a_cpu(method):
    table = torch.randn(600, 6)
    labels = table[:, 0] + torch.randn(600) / 2 > 0
    options = {"l2": 0.01, "method": method, "epochs": 3, **QUIET}
    solution = linear.svm(table.cuda(), labels.cuda(), **options)
    assert solution.model.weight.is_cuda
    assert solution.objective == pytest.approx(linear.svm(table, labels, **options).objective, rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.parametrize("l2", [None, 0.02], ids=["variational", "sgd"])
def test_low_rank_repeats_with_a_seed(l2):
    table = torch.randn(40, 2, device="cuda") @ torch.randn(2, 30, device="cuda")
    first, second = (linear.low_rank(table, rank=2, l2=l2, epochs=2, **QUIET).model.row_factors for _ in range(2))
    assert first.is_cuda
    assert torch.equal(first, second)


def test_a_quadratic_model_and_annealing_work_with_cuda_as_the_default(gpu):
    torch.set_default_device("cuda")
    cut = mcmc.Quadratic.max_cut([[0, 1], [1, 2], [0, 2]])
    assert mcmc.anneal(cut, torch.zeros(8, 3), steps=10, **QUIET).log_prob == 2
    assert mcmc.sample(cut, torch.zeros(8, 3), warmup=4, draws=4, **QUIET).draws.is_cuda
