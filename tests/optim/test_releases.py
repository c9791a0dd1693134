"""What earlier releases saved goes on. The fixtures are from version 0.1.0, after 12 steps, and stay as they are."""

from pathlib import Path

import pytest
import torch
from optimizers import ALL, outcome, train

FOLDER = Path(__file__).parent.parent / "fixtures" / "optimizers-2"


@pytest.fixture
def pickles():
    return torch.load(FOLDER / "pickles.pt", weights_only=False)


@pytest.mark.parametrize("name", ALL)
def test_a_pickled_optimizer_goes_on(name, pickles):
    if name not in pickles["outcomes"]:
        pytest.skip("it is newer than the fixture")
    for swapped in (False, True):
        if (name, swapped) in pickles["runs"]:
            model, optimizer, _ = pickles["runs"][name, swapped]
            if swapped:
                optimizer.train()
            train(model, optimizer, range(12, 16))
            torch.testing.assert_close(outcome(model, optimizer), pickles["outcomes"][name])
