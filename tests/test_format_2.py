"""Models of format 2, and checkpoints from then on, which every later release must open. None is ever regenerated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import torchstoch
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet
from torchstoch.training import PCD, fit

FOLDER = Path(__file__).parent / "fixtures" / "format-2" / "models"
FORMAT_3 = Path(__file__).parent / "fixtures" / "format-3" / "models"
EPOCHS = 60
_INDICES = torch.arange(120)[:, None]
IS_RARE = _INDICES % 4 == 0
# Two clusters, in which every 11th bit is flipped.
BITS = (IS_RARE ^ (torch.arange(24) < 12) ^ ((7 * _INDICES + 3 * torch.arange(24)) % 11 == 0)).float()
FRAME = pd.DataFrame(
    {"height": [150.0 + index % 17 for index in range(120)], "eyes": ["blue", "brown", "green"] * 40, "bit": BITS[:, 0]}
)
MODELS = {
    "rbm": lambda: RBM(24, 3),
    "mixed-rbm": lambda: RBM(3, 3, visible=["gaussian", "categorical", "binary"], categories=3),
    "dbn": lambda: DBN([24, 4, 3], classes=2),
    "sigmoid-belief-net": lambda: SigmoidBeliefNet([24, 4, 3]),
}


def rows_for(name):
    return FRAME if name == "mixed-rbm" else BITS


def train(name, model, **options):
    given = {"dbn": {"labels": IS_RARE[:, 0]}, "rbm": {"validation": BITS[::3]}}.get(name, {})
    return fit(model, rows_for(name), epochs=EPOCHS, seed=0, progress=False, **given, **options)


def saved_likelihood(name):
    return json.loads((FOLDER / "likelihoods.json").read_bytes())[name]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_likelihood_that_it_gave(name):
    estimate = log_likelihood(torchstoch.load(FOLDER / f"{name}.pt"), rows_for(name), seed=0)
    assert estimate.value == pytest.approx(saved_likelihood(name), abs=1e-5 + 8 * estimate.stderr)


def test_a_model_keeps_its_summary_and_its_schema(tmp_path):
    torchstoch.save(torchstoch.load(FOLDER / "rbm.pt"), tmp_path / "again.pt")
    before, after = (torch.load(path)["summaries"] for path in (FOLDER / "rbm.pt", tmp_path / "again.pt"))
    assert len(before) == 1
    torch.testing.assert_close(after, before)
    mixed = torchstoch.load(FOLDER / "mixed-rbm.pt")
    assert set(mixed.schema.decode(mixed.sample(100, 10))["eyes"]) == set(FRAME["eyes"])


@pytest.mark.parametrize(
    ("folder", "name"),
    [*((FOLDER, name) for name in MODELS), *((FORMAT_3, name) for name in ("rbm", "mixed-rbm", "dbn"))],
    ids=lambda value: value.parent.name if isinstance(value, Path) else value,
)
def test_a_half_finished_run_goes_on_to_as_good_an_end(folder, name, tmp_path):
    path = shutil.copy(folder / f"{name}.checkpoint", tmp_path)
    before = torch.load(path)["training"]["history"]
    new = []
    assert train(name, model := MODELS[name](), checkpoint=path, callback=new.append) == before + new
    assert len(new) == EPOCHS // 2
    assert log_likelihood(model, rows_for(name), seed=0).value > saved_likelihood(name) - 0.5


@pytest.mark.parametrize("folder", [FOLDER, FORMAT_3], ids=["format-2", "format-3"])
def test_a_half_finished_loop_of_ones_own_goes_on(folder):
    saved = torch.load(folder / "pcd.pt")
    rbm = RBM(24, 3)
    rbm.load_state_dict(saved["weights"])
    before = log_likelihood(rbm, BITS).value
    trainer = PCD(rbm, steps=200)
    trainer.load_state_dict(saved["state"])
    assert trainer.steps_taken == 100
    for _ in range(100):
        trainer.step(BITS)
    trainer.finish()
    assert trainer.steps_taken == 200
    assert log_likelihood(rbm, BITS).value > before
