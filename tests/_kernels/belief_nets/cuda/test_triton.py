"""What the tests of all back ends leave out: compilation for real GPUs, and whole runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import enumeration
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised

from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM


@pytest.mark.slow
def test_annealing_across_blocks_finds_the_exact_sum(triton_device, monkeypatch):
    monkeypatch.setattr("torchstoch._kernels.belief_nets.cuda.machines._TAPE_STEPS", 4)
    monkeypatch.setattr("torchstoch._modes.survey._SCOUT_SWEEPS", 2)
    rbm = randomised(RBM(40, 6), scale=0.3).to(triton_device)
    estimate = log_partition(rbm, method="ais", steps=10, chains=5000, seed=0, backend="triton")
    assert abs(estimate.value - log_partition(rbm).value) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


def test_a_dbns_likelihood_matches_enumeration(triton_device):
    dbn, rows = randomised(DBN([4, 3, 3]), scale=0.5), enumeration.states(4)
    truth = torch.from_numpy(enumeration.marginal(dbn)).log().mean()
    estimate = log_likelihood(dbn.to(triton_device), rows, samples=2000, seed=0, backend="triton")
    assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


ON_TENSOR_CORES = {"sample", "score", "write_fields", "anneal", "contrast", "sweeps", "annealing_sweeps"}
OTHERS = {"draw", "choose", "advance", "statistics", "move_offset", "find_direction", "update_weights", "update_bias"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 90])
def test_every_kernel_builds_with_no_spills_and_no_two_byte_loads(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[3] / "compile_triton.py", str(capability)]
    kernels = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert {kernel["name"] for kernel in kernels} == ON_TENSOR_CORES | OTHERS
    assert {kernel["name"] for kernel in kernels if kernel["tensor_cores"]} == ON_TENSOR_CORES
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["two_byte_loads"]]
    assert max(kernel["shared_memory"] for kernel in kernels) <= 99 * 1024  # As on an RTX card.
