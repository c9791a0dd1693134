"""Training on two real gloo processes."""

import json
import socket
import subprocess
import sys

import enumeration
import numpy as np
import pytest
import torch
from processes import on_two_processes
from training_workers import BACKENDS, SETTINGS, one_step, sorted_data, teacher, train_in_every_way

import torchstoch
from torchstoch._processes import ProcessGroup
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN
from torchstoch.training import fit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_two_processes(train_in_every_way, folder)


def exact_likelihood(model):
    return enumeration.marginal(teacher()) @ np.log(enumeration.marginal(model))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shared_step_equals_one_on_the_whole_batch(ranks, backend):
    torch.testing.assert_close(ranks[0]["step", backend], ranks[1]["step", backend], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0]["step", backend], one_step(backend, ProcessGroup(), slice(None)))


@pytest.fixture(scope="module")
def likelihoods_of_one_process():
    models = [DBN([8, 8, 6]) for _ in range(8)]
    for seed, model in enumerate(models):
        fit(model, sorted_data(), **SETTINGS | {"seed": seed})
    return np.array([exact_likelihood(model) for model in models])


@pytest.mark.parametrize("shards", ["whole", "uneven"])
def test_ranks_agree_and_reach_the_likelihood_of_one_process(ranks, folder, shards, likelihoods_of_one_process):
    (model, history, calls), (other, other_history, other_calls) = (results[shards] for results in ranks)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert (history, calls, other_calls) == (other_history, len(history), 0)
    mean, spread = likelihoods_of_one_process.mean(), likelihoods_of_one_process.std(ddof=1)
    assert abs(exact_likelihood(model) - mean) < enumeration.MOST_STANDARD_ERRORS * spread < 0.2

    assert not (folder / f"{shards}1.pt").exists()
    chains = torch.load(folder / f"{shards}0.pt")["training"]["state"]["trainer"]["chains"]["hidden"]
    assert len(chains) == 250
    assert not torch.equal(*chains.chunk(2))
    with pytest.raises(ValueError, match=r"its (number of processes is 2, not 1|data is)"):
        fit(DBN([8, 8, 6]), sorted_data(), checkpoint=folder / f"{shards}0.pt", **SETTINGS)


def test_contrastive_divergence_works_in_a_users_ddp_loop(ranks, likelihoods_of_one_process):
    (rbm, chains), (other, other_chains) = (results["ddp"] for results in ranks)
    assert torch.equal(rbm.weight, other.weight)
    assert not torch.equal(chains, other_chains)
    assert exact_likelihood(rbm) > likelihoods_of_one_process.mean() - 0.1


@pytest.mark.parametrize("way", ["own optimizer", "pcd"])
def test_ranks_agree_with_a_noisy_optimizer_and_in_a_loop_of_their_own(ranks, way, likelihoods_of_one_process):
    torch.testing.assert_close(*(results[way].state_dict() for results in ranks), rtol=0, atol=0)
    assert exact_likelihood(ranks[0][way]) > likelihoods_of_one_process.mean() - 0.1


def test_different_models_are_refused_everywhere_and_a_rank_can_train_alone(ranks):
    assert all("model differs between the processes" in results["mismatch"] for results in ranks)
    assert len(ranks[0]["alone"]) == 1


def test_different_arguments_and_a_failed_callback_stop_every_rank(ranks):
    for results in ranks:
        assert all(f"{name} differs between" in results["mismatch", name] for name in ("lr", "validation"))
        assert "no such key" in results["failed callback"]


def test_ranks_sample_one_sigmoid_belief_net(ranks, likelihoods_of_one_process):
    torch.testing.assert_close(*(results["sampled"].state_dict() for results in ranks), rtol=0, atol=0)
    assert exact_likelihood(ranks[0]["sampled"]) > likelihoods_of_one_process.mean() - 0.1


KILLER = """
import os, runpy, signal, sys
from torchstoch.training import _checkpoint, _trainer
_checkpoint.Checkpoint.is_due = lambda _: True
end_block = _trainer.Trainer.end_block
def die_in_the_joint_stage(trainer):
    is_doomed = os.environ["RANK"] == "1" and "--overwrite" in sys.argv
    if is_doomed and trainer.stage.name == "joint" and trainer.steps > 10:
        os.kill(os.getpid(), signal.SIGKILL)
    end_block(trainer)
_trainer.Trainer.end_block = die_in_the_joint_stage
runpy.run_module("torchstoch", run_name="__main__")
"""


def test_after_one_rank_is_killed_the_recipe_fails_and_then_resumes_exactly(tmp_path):
    np.save(tmp_path / "rows.npy", sorted_data()[::20].numpy())
    (tmp_path / "killer.py").write_text(KILLER)

    def torchrun(*flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        recipe = ["killer.py", "mnist-dbn", "--data=rows.npy", "--hidden", "6", "4", "--epochs=13", "--device=cpu"]
        return subprocess.run(
            [sys.executable, "-m", *launcher, *recipe, *flags],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=200,
        )

    assert torchrun("--out=broken", "--overwrite").returncode != 0
    assert torch.load(tmp_path / "broken" / "joint.checkpoint")["training"]["steps"] > 0
    assert not (tmp_path / "broken" / "model.pt").exists()
    resumed = torchrun("--out=broken", "--resume")
    assert resumed.stdout.count("Test log-likelihood") == 1, resumed.stderr
    assert torchrun("--out=unbroken").returncode == 0
    models = [torchstoch.load(tmp_path / name / "model.pt").state_dict() for name in ("broken", "unbroken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert json.loads((tmp_path / "broken" / "metrics.json").read_text())["test_log_likelihood"] > -8 * np.log(2)


def test_weighted_categories_with_gaps_are_learned_from_all_the_processes(ranks):
    (model, counts), (other, other_counts) = (results["categorical"] for results in ranks)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    found = log_likelihood(model, torch.arange(3)[:, None].expand(-1, 4)).per_example.exp().float()
    counts = counts + other_counts
    assert found.sum() > 0.8
    torch.testing.assert_close(found / found.sum(), counts / counts.sum(), rtol=0, atol=0.03)
