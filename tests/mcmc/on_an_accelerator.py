"""Checks of `mcmc` on a simulated accelerator. A device cannot be unregistered, so they run in their own process.

The device computes on the CPU. Like Apple's MPS it has no float64, has its own generator, and refuses operands that
are elsewhere. Its graphs, like CUDA's, replay recorded operations on the recorded tensors, and cannot read a value.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Normal, constraints
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from torchstoch import mcmc
from torchstoch.mcmc._core.target import without_validation
from torchstoch.mcmc._kernels import tempering as _tempering
from torchstoch.mcmc._running import graphs as _graphs

pytestmark = pytest.mark.filterwarnings(
    "ignore:the chains have not mixed",
    "ignore:.*diverged",
    "ignore:the ladder",
    "ignore:.*not mixed",
    "ignore:.*never moved",
)
aten = torch.ops.aten
GENERATOR = torch.Generator()


class Backend(_DummyBackendModule):
    manual_seed = manual_seed_all = staticmethod(GENERATOR.manual_seed)

    def get_rng_state(self, device):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device):
        GENERATOR.set_state(state)


_setup_privateuseone_for_python_backend("simulated", Backend())
DEVICE = torch.device("simulated", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        form = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **form)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError("outside of the simulation")

    def __repr__(self):
        return repr(self.values_on_cpu)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force):
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.values_on_cpu.__reduce_ex__(protocol)


def compute(function, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return function(*args, **kwargs)
    on_host = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    result = function(*args, **kwargs)
    GENERATOR.set_state(torch.get_rng_state())
    torch.set_rng_state(on_host)
    return result


class Simulation(TorchDispatchMode):
    launches = 0
    tape = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        reads_device = any(isinstance(each, OnDevice) for each in tensors)
        ends_there = kwargs["device"].type == DEVICE.type if kwargs.get("device") else reads_device
        if not reads_device and not ends_there:
            return function(*args, **kwargs)
        mixes = any(not isinstance(each, OnDevice) and each.ndim for each in tensors)
        is_transfer = function in (aten._to_copy.default, aten.copy_.default)
        if mixes and not is_transfer:
            raise AssertionError(f"{function} has tensors on two devices")
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        waits = waits and (function is not aten.index.Tensor or any(each.dtype == torch.bool for each in tensors[1:]))
        if self.tape is not None and (waits or mixes or not ends_there):
            raise RuntimeError(f"{function} is not permitted when the stream is capturing")
        self.launches += 1
        plain = tree_map_only(OnDevice, lambda each: each.values_on_cpu, (args, kwargs))
        plain = tree_map_only(torch.device, lambda _: torch.device("cpu"), plain)
        if self.tape is not None and function._schema.is_mutable:  # A capture runs nothing.
            self.tape.append((function, plain, None))
            return args[0]
        result = compute(function, *plain)
        if self.tape is not None and not function.is_view:
            self.tape.append((function, plain, result))
        if function._schema.is_mutable:
            return args[0]
        if ends_there and any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
            raise TypeError("this device has no float64")
        return tree_map_only(torch.Tensor, OnDevice, result) if ends_there else result

    def capture(self, work, device, sibling):
        tape = self.tape = []
        before = GENERATOR.get_state()
        try:
            work()
        finally:
            self.tape = None
            GENERATOR.set_state(before)

        def replay():
            self.launches += 1
            for function, plain, recorded in tape:
                result = compute(function, *plain)
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)

        return SimpleNamespace(replay=replay)


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    with Simulation() as mode:
        monkeypatch.setattr(_graphs, "has_graphs", lambda device: device == DEVICE)
        monkeypatch.setattr(_graphs, "capture", mode.capture)
        yield mode


def log_prob(x):
    """A standard normal and a Gamma(3, 1)."""
    return -x["real"].square().sum(1) / 2 + 2 * x["rate"].log() - x["rate"]


def run(kernel, log_prob=log_prob, **options):
    initial = {"real": torch.zeros(24, 2, device=DEVICE), "rate": torch.ones(24, device=DEVICE)}
    options = {"warmup": 10, "draws": 8, "seed": 0, "constraints": {"rate": constraints.positive}} | options
    return mcmc.sample(log_prob, initial, kernel=kernel, progress=False, **options)


def proposal(x):
    return {name: Normal(value, torch.ones_like(value)) for name, value in x.items()}


KERNELS = [
    mcmc.Metropolis(),
    mcmc.HMC(max_steps=2),
    mcmc.MetropolisHastings(proposal),
    mcmc.Gibbs({"real": lambda x: torch.randn_like(x["real"]), "rate": mcmc.HMC(max_steps=2)}),
    mcmc.ParallelTempering(mcmc.Metropolis(), 2),
]


@pytest.mark.parametrize("kernel", [*KERNELS, mcmc.NUTS(max_depth=2)], ids=lambda kernel: type(kernel).__name__)
def test_a_run_needs_no_float64_and_follows_its_seed_alone(kernel, tmp_path):
    trace = run(kernel)
    GENERATOR.manual_seed(5)
    before = GENERATOR.get_state()
    run(kernel, draws=3, checkpoint=tmp_path / "run.pt")
    assert torch.equal(run(kernel, checkpoint=tmp_path / "run.pt").log_prob, trace.log_prob)
    assert torch.equal(GENERATOR.get_state(), before)
    statistics = [trace.mean(), trace.std(), trace.cov(), trace.mcse(), trace.rhat(), trace.quantile([0.1, 0.9])]
    assert {each.device for each in tree_leaves(statistics)} == {DEVICE}
    assert 1 < trace.mean()["rate"] < 4.5
    assert "rate" in trace.summary()


def test_smc_annealing_and_streaming_need_no_float64():
    def two_modes(x):
        return -((x.abs() - 2) / 0.3).square().sum(1) / 2

    result = mcmc.smc(
        lambda x: -x.square().sum(1) / 8, two_modes, 2 * torch.randn(256, 1, device=DEVICE), seed=0, most_moves=2
    )
    assert result.mode_weights == pytest.approx([0.5, 0.5], abs=0.15)
    assert mcmc.anneal(two_modes, torch.zeros(8, 1, device=DEVICE), steps=60, seed=0).log_prob > -0.01
    cut = mcmc.Quadratic.max_cut([[0, 1], [1, 2], [0, 2]])
    assert mcmc.anneal(cut, torch.zeros(8, 3, device=DEVICE), steps=10, seed=0).log_prob == 2
    assert run(mcmc.Metropolis(), keep_draws=False).cov().shape == (3, 3)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_replays_give_the_draws_of_plain_steps_in_fewer_launches(kernel, simulation, monkeypatch):
    monkeypatch.setattr(_tempering, "LADDERS", _tempering.LADDERS._replace(slowest_rate=0.2))  # It settles sooner.
    traces = []
    launches = []
    for graph in (False, True):
        start = run(kernel, draws=1, graph=graph)
        before = simulation.launches
        traces.append(start.extend(14))
        launches.append(simulation.launches - before)
    plain, replayed = traces
    assert torch.equal(plain.draws["real"], replayed.draws["real"])
    assert (plain.acceptance_rate, plain.gradients) == (replayed.acceptance_rate, replayed.gradients)
    assert launches[1] < 0.8 * launches[0]
    assert torch.equal(replayed.extend(2).log_prob, plain.extend(2).log_prob)


def test_replays_count_faults():
    def run_into_nan(graph):
        with pytest.warns(UserWarning, match="NaN or infinite at"):
            return run(mcmc.Metropolis(), lambda x: log_prob(x) + 0 * (2 - x["rate"]).log(), graph=graph).faults

    assert run_into_nan(True) == run_into_nan(False) > 0


def test_a_density_that_reads_a_value_gets_a_warning_and_the_same_draws():
    def reading(x):
        return log_prob(x) + 0 * x["rate"].max().item()

    with pytest.warns(UserWarning, match="could not be captured as a CUDA graph .*not permitted"):
        trace = run(mcmc.Metropolis(), reading, graph=True)
    assert torch.equal(trace.log_prob, run(mcmc.Metropolis()).log_prob)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_a_tuned_step_stays_on_the_device_and_never_waits_for_it(kernel, simulation):
    initial = {"real": torch.zeros(4, 2, device=DEVICE), "rate": torch.ones(4, device=DEVICE)}
    state, info = kernel.step(kernel.init(log_prob, initial))
    assert {each.device for each in tree_leaves((state.position, state.log_prob, info.acceptance))} == {DEVICE}
    with without_validation():
        simulation.capture(lambda: kernel.step(state), DEVICE, None)
