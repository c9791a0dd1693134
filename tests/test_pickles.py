"""Pickles of each release, which every later one must open. They are never regenerated.

If one names a class that has moved, add a row to `torchstoch/_storage/migrations/moved.py`.
"""

import importlib
import pickle
from pathlib import Path

import pytest
import torch
from pickled_objects import LABELS, OBJECTS, stream

from torchstoch import linear
from torchstoch._storage.migrations.attributes import UPGRADES
from torchstoch._storage.migrations.moved import MOVED

FOLDER = Path(__file__).parent / "fixtures" / "pickles"
FIXTURES = {path.stem: pickle.loads(path.read_bytes()) for path in sorted(FOLDER.iterdir())}


@pytest.mark.filterwarnings("ignore")  # The runs are far too short to converge.
@pytest.mark.parametrize(("release", "name"), [(release, name) for release in FIXTURES for name in FIXTURES[release]])
def test_a_pickle_answers_as_it_did(release, name):
    pickled, expected = FIXTURES[release][name]
    ask = OBJECTS[name][1]
    opened = pickle.loads(pickled)
    again = pickle.loads(pickle.dumps(opened))
    for answer in ask(opened), ask(again):
        if isinstance(expected, str):
            assert answer == expected
        else:
            torch.testing.assert_close(answer, expected)


@pytest.mark.parametrize("old", MOVED)
def test_each_row_leads_somewhere(old):
    for path in old, MOVED[old]:
        module, _, name = path.partition(":")
        assert hasattr(importlib.import_module(f"torchstoch.{module}"), name or "__name__")


def test_each_upgrade_is_of_a_class_that_moved():
    assert not [old for old in UPGRADES if old not in MOVED and old.partition(":")[0] not in MOVED]


def test_other_names_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torchstoch._backends.cpu")
    assert not hasattr(importlib.import_module("torchstoch.nn._classifier"), "GaussianUnits")


@pytest.mark.filterwarnings("ignore")
def test_a_pickled_stream_of_the_second_release_goes_on():
    solution = pickle.loads(FIXTURES["release-2-more"]["long stream"][0])
    resumed = linear.logistic(stream(LABELS, 6), resume=solution, progress=False)
    assert resumed.objective == pytest.approx(solution.objective, rel=1e-4)  # The same rows have come again.
