import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from torchstoch_recipes.mnist_dbn import SAMPLES_TITLE

import torchstoch
from torchstoch.__main__ import main
from torchstoch.training._stages import JointStage


@pytest.fixture
def run(tmp_path, digits, monkeypatch):
    """Runs the recipe on 700 digits, from within a scratch folder."""
    np.save(tmp_path / "digits.npy", (255 * digits[:700]).byte().view(-1, 28, 28).numpy())
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        small = ["--data", "digits.npy", "--hidden", "16", "8", "--epochs", "4", "--device", "cpu", "--out", "out"]
        monkeypatch.setattr(sys, "argv", ["torchstoch", "mnist-dbn", *small, *flags])
        main()

    return run


@pytest.mark.slow
def test_a_run_writes_its_results_and_is_not_overwritten_unasked(run, tmp_path, capsys):
    run()
    out = tmp_path / "out"
    metrics = json.loads((out / "metrics.json").read_text())
    assert (metrics["training_rows"], metrics["test_rows"]) == (600, 100)
    assert -784 * np.log(2) / 2 < metrics["test_lower_bound"] < metrics["test_log_likelihood"] < 0
    assert metrics["seconds"] > metrics["training_seconds"] > 0
    assert f"{metrics['test_log_likelihood']:.2f}" in capsys.readouterr().out
    assert torchstoch.load(out / "model.pt").sizes == (784, 16, 8)
    for name in ("data", "features", "samples", "training"):
        assert imread(out / f"{name}.png")[..., :3].std() > 0.01

    model = (out / "model.pt").read_bytes()
    with pytest.raises(SystemExit, match="holds an earlier run; add --resume or --overwrite"):
        run("--seed", "1")
    with pytest.raises(SystemExit, match="its seed is 0, not 1"):
        run("--seed", "1", "--resume")
    with pytest.raises(SystemExit, match="would drop the joint training"):
        run("--joint-epochs", "0", "--resume")
    assert (out / "model.pt").read_bytes() == model
    run("--hidden", "4", "--overwrite")
    assert torchstoch.load(out / "model.pt").sizes == (784, 4)


@pytest.mark.slow
def test_resuming_after_ctrl_c_gives_the_same_model(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):  # noqa: PT012
        patch.setattr(JointStage, "comparisons", interrupt)
        run()
    run("--resume")
    run("--out", "unbroken")
    models = [torchstoch.load(f"{folder}/model.pt").state_dict() for folder in ("out", "unbroken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hidden", "0"], "--hidden: must be a whole number of at least 1, got '0'"),
        (["--epochs", "-3"], "--epochs: must be a whole number"),
        (["--device", "cuda:99"], "cuda:99 is not there"),
        (["--device", "gpu"], "must be cpu, cuda or cuda:N"),
        (["--data", "minst"], "--data minst is neither a file nor one of mnist"),
        (["--data", "wide.npy"], "wide.npy must lie in [0, 1]"),
        (["--test-data", "narrow.npy"], "--test-data has 3 values an example, but --data has 784"),
        (["--out", "digits.npy"], "digits.npy"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(run, tmp_path, capsys, flags, message):
    np.save("wide.npy", np.full((9, 3), 255.0))
    np.save("narrow.npy", np.ones((9, 3)))
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    error = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.strip()
    assert message in error
    assert "\n" not in error
    assert not (tmp_path / "out").exists()


def test_the_caption_of_the_samples_says_where_their_chains_start():
    assert "from a mean of the data" in SAMPLES_TITLE
    assert "from noise" not in (Path(__file__).parents[2] / "README.md").read_text("utf-8")


def test_the_bare_command_lists_the_recipes(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torchstoch"])
    main()
    assert "mnist-dbn" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["torchstoch", "mnist"])
    with pytest.raises(SystemExit, match="no command or recipe 'mnist'; choose from"):
        main()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "auto-sgd"])
def test_each_optimizer_trains_and_is_part_of_the_run(run, tmp_path, optimizer):
    run("--optimizer", optimizer, "--epochs", "100")
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["test_log_likelihood"] > -195
    with pytest.raises(SystemExit, match="its optimizer is"):
        run("--resume", "--epochs", "100")
