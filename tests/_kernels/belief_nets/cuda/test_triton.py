"""What the tests of all back ends leave out: graphs, compilation for real GPUs, and whole runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import enumeration
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised
from torch.utils._python_dispatch import TorchDispatchMode

from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM
from torchstoch.training import fit


class OnlyAllocation(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert "empty" in operation.__name__, f"{operation} would have to be captured too"
        return operation(*arguments, **options or {})


def record_launches(launcher, work):
    """What a CUDA graph does: note each launch with its arguments as they are now, and run none of them."""
    launches = []
    with pytest.MonkeyPatch.context() as patch, OnlyAllocation():
        patch.setattr(type(launcher), "__call__", lambda _, *given, **constants: launches.append((given, constants)))
        work()
    return lambda: [launcher(*given, **constants) for given, constants in launches]


def test_replays_draw_fresh_numbers_and_see_the_current_step(triton_device, monkeypatch):
    from torchstoch._kernels.belief_nets.cuda import launching, layers

    def run():
        torch.manual_seed(0)
        dbn = DBN([6, 5, 4]).to(triton_device)
        settings = {"seed": 0, "backend": "triton", "progress": False}
        fit(dbn, data, epochs=2, joint_epochs=1, batch_size=5, gibbs_steps=2, **settings)
        chains = dbn.top.gibbs(
            data[:, :5], 7, backend="triton", generator=torch.Generator(triton_device).manual_seed(0)
        )
        return [*dbn.parameters(), chains, log_partition(dbn, method="ais", steps=7, chains=8, **settings).value]

    monkeypatch.setattr(layers, "_GRAPH_SWEEPS", 2)
    monkeypatch.setattr("torchstoch.likelihood._annealing._SCOUT_SWEEPS", 2)
    data, captures = torch.rand(20, 6), []
    capture = launching.Launcher.capture if triton_device.type == "cuda" else record_launches
    monkeypatch.setattr(launching.Launcher, "capture", lambda *given: captures.append(1) or capture(*given))
    replayed = run()
    assert len(captures) >= 5  # Three stages, Gibbs and AIS.
    monkeypatch.setattr(launching.Launcher, "capture", lambda _, work: work)
    torch.testing.assert_close(replayed, run(), rtol=0, atol=0)


def test_annealing_across_blocks_finds_the_exact_sum(triton_device, monkeypatch):
    monkeypatch.setattr("torchstoch._kernels.belief_nets.cuda.layers._GRAPH_SWEEPS", 4)
    monkeypatch.setattr("torchstoch.likelihood._annealing._SCOUT_SWEEPS", 2)
    rbm = randomised(RBM(40, 6), scale=0.3).to(triton_device)
    estimate = log_partition(rbm, method="ais", steps=10, chains=5000, seed=0, backend="triton")
    assert abs(estimate.value - log_partition(rbm).value) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


def test_a_dbns_likelihood_matches_enumeration(triton_device):
    dbn, rows = randomised(DBN([4, 3, 3]), scale=0.5), enumeration.states(4)
    truth = torch.from_numpy(enumeration.marginal(dbn)).log().mean()
    estimate = log_likelihood(dbn.to(triton_device), rows, samples=2000, seed=0, backend="triton")
    assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


@pytest.mark.usefixtures("triton_device")
def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[3] / "compile_triton.py"]
    cases = [(80, 100, 784, 500), (90, 4096, 4096, 4096)]
    jobs = [subprocess.Popen([*command, *map(str, case)], env=environment, stdout=subprocess.PIPE) for case in cases]
    for job in jobs:
        kernels = json.loads(job.communicate()[0])
        on_tensor_cores = {"sample", "score", "anneal", "contrast"}
        others = {"draw", "advance", "write_step", "statistics", "move_offset", "update_weights", "update_bias"}
        assert {kernel["name"] for kernel in kernels} == on_tensor_cores | others
        assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in on_tensor_cores)
        assert all(kernel["bytes"] and kernel["shared_memory"] <= 99 * 1024 for kernel in kernels)  # As on an RTX card.
