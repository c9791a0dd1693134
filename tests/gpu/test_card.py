"""The main jobs on a real GPU. Nothing here needs more than the library's own dependencies."""

import json
import subprocess
import sys

import pytest
import torch

from torchstoch._gpu_check import trials
from torchstoch._kernels.belief_nets import verdicts
from torchstoch._kernels.belief_nets.cuda import LARGE_TILES, LEAST_CAPABILITY, SMALL_TILES, Tuning

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")]
TUNINGS = [Tuning(*tiles, index * 10**7) for index, tiles in enumerate(zip(SMALL_TILES, LARGE_TILES, strict=True))]
WIDE_TRIALS = [
    trials.wide_layers_against_the_plain_path,
    trials.blocks_against_single_sweeps,
    trials.training_draws_against_the_plain_path,
    trials.steps_against_the_plain_path,
]


def require(path):
    if path == "triton":
        pytest.importorskip("triton")
        if torch.cuda.get_device_capability() < LEAST_CAPABILITY:
            pytest.skip("Triton needs sm_80")


def run(*arguments):
    child = subprocess.run([sys.executable, "-m", "torchstoch", *arguments], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr[-2000:]
    return child.stdout


@pytest.mark.parametrize("path", ["torch", "graphs", "triton"])
def test_mnist_dbn_learns_the_digits(path, tmp_path):
    require(path)
    run("mnist-dbn", "--backend", path, "--device", "cuda", "--epochs", "5", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert -110 < metrics["test_log_likelihood"] < -80


def test_check_gpu_passes_every_path():
    report = run("check-gpu")
    print(report)
    assert "graphs      passed" in report


@pytest.mark.parametrize("tuning", TUNINGS, ids=str)
@pytest.mark.parametrize("trial", WIDE_TRIALS)
def test_every_tile_is_right(trial, tuning):
    require("triton")
    with verdicts.trying(tuning):
        trials.run(trial, "triton", torch.device("cuda", 0))
