"""The identity of a sampler's run, and the checkpoints of earlier formats."""

import shutil
from pathlib import Path

import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS
from sampler_runs import RUNS, run
from torch.distributions import constraints

from torchstoch import mcmc
from torchstoch.mcmc._kernels import hmc

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*diverged", "ignore:the ladder")


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*/samplers/*")), ids=lambda path: "/".join(path.parts[-3::2]))
def test_an_old_checkpoint_keeps_its_draws_and_goes_on_to_the_right_answer(fixture, tmp_path):
    name = fixture.stem.rpartition("-")[0]
    path = shutil.copy(fixture, tmp_path)
    saved = torch.load(path)
    record = saved["run"][1] if saved["version"] == 1 else saved["record"]
    run(name, path, 15)
    trace = run(name, path, 150 if name == "hastings" else 60)  # From the file as it was written again.
    if record["kept"] is not None:
        assert torch.equal(trace.draws["real"][:, : record["count"]], record["kept"]["position"]["real"])
    assert abs(trace.mean()["rate"] - 3) < MOST_STANDARD_ERRORS * trace.mcse()["rate"] < 1.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": mcmc.HMC()}, "its kernel is HMC.target_acceptance=0.8"),
        ({"kernel": mcmc.NUTS()}, "its kernel is HMC"),
        ({"constraints": None}, "its constraints is"),
        ({"warmup": 61}, "its warmup is 60, not 61"),
    ],
)
def test_a_checkpoint_of_format_1_still_knows_its_run(change, message, tmp_path):
    path = shutil.copy(FIXTURES / "format-1" / "samplers" / "hmc-draws.checkpoint", tmp_path)
    with pytest.raises(ValueError, match=message):
        run("hmc", path, 20, **change)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hmc", {"kernel": mcmc.HMC()}, "kernel.target_acceptance is 0.8, not 0.9"),
        ("hmc", {"constraints": {"rate": constraints.greater_than(0.01)}}, "its constraints is"),
        ("tempering", {"kernel": mcmc.ParallelTempering(mcmc.HMC(max_steps=9), 3, hottest=4)}, "max_steps is 256"),
        ("tempering", {"kernel": mcmc.ParallelTempering(mcmc.HMC(), [1, 2, 4])}, "spacing is True, not False"),
        ("gibbs", {"kernel": mcmc.Gibbs(RUNS["gibbs"][0].blocks)}, "order is random, not fixed"),
    ],
)
def test_a_changed_argument_is_named(name, change, message, tmp_path):
    run(name, tmp_path / "run.pt", 2)
    with pytest.raises(ValueError, match=message):
        run(name, tmp_path / "run.pt", 4, **change)


def test_a_checkpoint_resumes_after_a_change_of_a_repr_or_of_a_constant(tmp_path, monkeypatch):
    run("hmc", tmp_path / "run.pt", 2)
    monkeypatch.setattr(mcmc.HMC, "__repr__", lambda _: "another")
    assert torch.equal(run("hmc", tmp_path / "run.pt", 4).log_prob, run("hmc", None, 4).log_prob)
    before = run("hmc", None, 4).log_prob
    monkeypatch.setattr(hmc, "LENGTHS", hmc.LENGTHS._replace(jitter=0.1))
    assert torch.equal(run("hmc", tmp_path / "run.pt", 6).log_prob[:, :4], before)
