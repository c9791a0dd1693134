"""Checkpoints of format 3 and a state of `PCD` of version 2, which every later release must open.

They are never regenerated.
"""

import shutil
from pathlib import Path

import pytest
import torch
from test_format_2 import BITS, EPOCHS, MODELS, rows_for, saved_likelihood, train

from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import PCD

FOLDER = Path(__file__).parent / "fixtures" / "format-3" / "models"


@pytest.mark.parametrize("name", ["rbm", "mixed-rbm", "dbn"])
def test_a_half_finished_run_goes_on_to_a_good_end(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.checkpoint", tmp_path)
    before = torch.load(path)["training"]["history"]
    new = []
    assert train(name, model := MODELS[name](), checkpoint=path, callback=new.append) == before + new
    assert len(new) == EPOCHS // 2
    assert log_likelihood(model, rows_for(name), seed=0).value > saved_likelihood(name) - 0.5


def test_a_half_finished_loop_of_ones_own_goes_on():
    saved = torch.load(FOLDER / "pcd.pt")
    rbm = RBM(24, 3)
    rbm.load_state_dict(saved["weights"])
    before = log_likelihood(rbm, BITS).value
    trainer = PCD(rbm, steps=200)
    trainer.load_state_dict(saved["state"])
    for _ in range(100):
        trainer.step(BITS)
    trainer.finish()
    assert trainer.steps_taken == 200
    assert log_likelihood(rbm, BITS).value > before
