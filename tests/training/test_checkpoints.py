import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from enumeration import randomised

import torchstoch
from torchstoch.nn import DBN, RBM
from torchstoch.training import _checkpoint, fit
from torchstoch.training._settings import Settings
from torchstoch.training._trainer import Trainer

SETTINGS = {"epochs": 2, "batch_size": 7, "chains": 5, "seed": 0, "progress": False}


@pytest.fixture
def data():
    return torch.rand(300, 40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "checkpoint.pt"


@pytest.fixture
def _every_block(monkeypatch):
    monkeypatch.setattr(_checkpoint.Checkpoint, "is_due", lambda _: True)


def new_dbn(seed=0):
    torch.manual_seed(seed)
    return DBN([40, 35, 10])


def without_times(history):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in history]


@pytest.mark.slow
@pytest.mark.usefixtures("_every_block")
def test_a_run_interrupted_in_every_block_equals_an_unbroken_one(data, path, backend, monkeypatch):
    unbroken = new_dbn()
    expected = fit(unbroken, data, backend=backend, **SETTINGS)
    average, blocks = Trainer.end_block, []

    def interrupt_every_other_block(trainer):
        average(trainer)
        blocks.append(trainer)
        if len(blocks) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "end_block", interrupt_every_other_block)
    for attempt in range(100):
        resumed = new_dbn(attempt)
        try:
            history = fit(resumed, data, checkpoint=path, backend=backend, **SETTINGS)
            break
        except KeyboardInterrupt:
            assert torch.load(path, weights_only=True)["training"] is not None
    assert attempt > 10
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert without_times(history) == without_times(expected)


@pytest.mark.slow
def test_a_killed_process_resumes_exactly(path):
    script = """
import sys, time, torch
from torchstoch.nn import RBM
from torchstoch.training import fit
torch.manual_seed(0)
rbm, data = RBM(40, 20), torch.rand(300, 40)
fit(rbm, data, epochs=100, checkpoint=sys.argv[1], callback=lambda _: time.sleep(0.2))
"""
    with subprocess.Popen([sys.executable, "-c", script, path], stderr=subprocess.DEVNULL) as process:
        while not (path.exists() and torch.load(path)["training"]["steps"] > 0):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    torch.manual_seed(0)
    unbroken, data = RBM(40, 20), torch.rand(300, 40)
    fit(unbroken, data, epochs=100, progress=False)
    resumed, epochs = RBM(40, 20), []
    fit(resumed, data, epochs=100, checkpoint=path, callback=epochs.append, progress=False)
    assert 0 < len(epochs) < 100
    assert torch.equal(resumed.weight, unbroken.weight)


def test_a_finished_checkpoint_gives_its_model_without_training(data, path):
    first, second = new_dbn(), new_dbn(1)
    history = fit(first, data, checkpoint=path, **SETTINGS)
    assert fit(second, data, checkpoint=path, callback=pytest.fail, **SETTINGS) == history
    for model in (second, torchstoch.load(path)):
        torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_moves_between_back_ends(data, path):
    def stop_in_joint_stage(record):
        if record["stage"] == "joint":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(new_dbn(), data, checkpoint=path, callback=stop_in_joint_stage, backend="numba", **SETTINGS)
    stopped, resumed = torchstoch.load(path), new_dbn(1)
    history = fit(resumed, data, checkpoint=path, backend="torch", **SETTINGS)
    assert [record["stage"] for record in history] == ["layer 1"] * 2 + ["layer 2"] * 2 + ["joint"] * 2
    for before, after in zip(stopped.parameters(), resumed.parameters(), strict=True):
        # No more than 86 small steps can move them. A centered bias also takes up the moves of all its weights.
        assert 0 < (after - before).abs().max() < (0.1 if before.ndim == 2 else 0.5)


def test_an_interrupted_model_resumes_in_the_same_process(data, path):
    def stop_in_joint_stage(record):
        if record["stage"] == "joint":
            raise KeyboardInterrupt

    unbroken, model = new_dbn(), new_dbn()
    fit(unbroken, data, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        fit(model, data, checkpoint=path, callback=stop_in_joint_stage, **SETTINGS)
    left_by_a_kill = path.with_name(f".{path.name}.0123abcd.partial")
    left_by_a_kill.touch()
    fit(model, data, checkpoint=path, **SETTINGS)
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert not left_by_a_kill.exists()


def test_one_changed_value_or_other_starting_weights_make_another_run(path):
    data = torch.rand(5000, 4)
    fit(randomised(RBM(4, 3)), data, epochs=1, checkpoint=path, progress=False)
    fit(randomised(RBM(4, 3)), data, epochs=1, checkpoint=path, progress=False, callback=pytest.fail)
    with pytest.raises(ValueError, match="its start is weights with checksum"):
        fit(randomised(RBM(4, 3), seed=1), data, epochs=1, checkpoint=path)
    data[1, 0] = 0
    with pytest.raises(ValueError, match="its data is 5000 rows"):
        fit(randomised(RBM(4, 3)), data, epochs=1, checkpoint=path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "its epochs is 2, not 3"),
        ({"seed": 1}, "its seed is 0, not 1"),
        ({"data": torch.zeros(300, 40)}, "its data is 300 rows with checksum"),
        ({"model": DBN([40, 35, 11])}, "its model is"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(data, path, change, message):
    fit(new_dbn(), data, checkpoint=path, **SETTINGS)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**{"model": new_dbn(), "data": data, "checkpoint": path, **SETTINGS, **change})
    assert path.read_bytes() == before


def test_other_files_are_not_overwritten(data, path):
    torchstoch.save(new_dbn(), path)
    with pytest.raises(ValueError, match="is a saved model, which training would overwrite"):
        fit(new_dbn(), data, checkpoint=path, **SETTINGS)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a torchstoch file"):
        fit(new_dbn(), data, checkpoint=path, **SETTINGS)
    assert path.read_text() == "notes"


@pytest.mark.usefixtures("_every_block")
@pytest.mark.parametrize("lr", [1e3, 1e38])
def test_divergence_names_the_step_size_and_leaves_sound_weights(data, path, lr, backend):
    rbm = RBM(40, 20)
    with pytest.raises(FloatingPointError, match=r"diverged .* likely cause is lr=.*lower it"):
        fit(rbm, data, lr=lr, checkpoint=path, backend=backend, **SETTINGS)
    for model in (rbm, torchstoch.load(path)):
        assert model.weight.abs().max() < 10


@pytest.mark.usefixtures("_every_block")
def test_a_run_resumes_with_its_own_defaults(data, path, monkeypatch):
    def interrupt(record):
        if record["stage"] == "layer 2":
            raise KeyboardInterrupt

    fit(unbroken := new_dbn(), data, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        fit(new_dbn(), data, checkpoint=path, callback=interrupt, **SETTINGS)
    choose = Settings.choose
    monkeypatch.setattr(Settings, "choose", lambda *given, **named: replace(choose(*given, **named), lr=1e-3, eta=2))
    fit(resumed := new_dbn(), data, checkpoint=path, **SETTINGS)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    fit(changed := new_dbn(), data, **SETTINGS)
    assert not torch.equal(changed.top.weight, unbroken.top.weight)
