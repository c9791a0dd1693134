"""Solutions in files: this release's own format, and pickles from the first release."""

import pickle
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from torchstoch import linear

FIXTURES = Path(__file__).parent.parent / "fixtures" / "linear"
DAYS = np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]")


@pytest.mark.parametrize("classes", [["no", "yes"], np.array(["no", "yes"], object), [False, True], [0.5, 2.0], DAYS])
def test_a_classifier_comes_back_whole(data, tmp_path, classes):
    frame = pandas.DataFrame(data[0].astype(np.float32), columns=["a", "b", 3, ("c", 1), "e", "f"])
    labels = np.asarray(classes)[data[1]["two"]]
    solution = linear.logistic(frame, labels)
    solution.save(tmp_path / "model.pt")
    loaded = linear.Solution.load(tmp_path / "model.pt")
    np.testing.assert_array_equal(loaded.predict(frame.iloc[:, ::-1]), solution.predict(frame), strict=True)
    np.testing.assert_array_equal(loaded.probabilities(frame), solution.probabilities(frame), strict=True)
    for name in ("objective", "history", "converged", "gap", "columns"):
        assert getattr(loaded, name) == getattr(solution, name)
    assert len(linear.logistic(frame, labels, resume=loaded).history) == len(solution.history) + 1


def test_a_file_that_could_not_be_read_is_not_written(data, tmp_path):
    frame = pandas.DataFrame(data[0], columns=pandas.date_range("2020", periods=6))
    with pytest.raises(ValueError, match="Timestamp, which a file of plain values cannot hold"):
        linear.svm(frame, data[1]["two"]).save(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def test_another_kind_of_file_is_refused(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"not written by Solution\.save"):
        linear.Solution.load(tmp_path / "model.pt")


@pytest.fixture(params=["new", "format 1"])
def saved(request, tmp_path):
    """Writes a solution and reads it back, or reads the file that the same call wrote in format 1."""

    def through_file(solution, name):
        solution.save(tmp_path / name)
        return linear.Solution.load((tmp_path if request.param == "new" else FIXTURES) / name)

    return through_file


def test_a_regression_in_a_file(saved):
    solution = saved(
        linear.least_squares(pandas.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]}), [1, 3, 0]), "regression.pt"
    )
    assert solution.predict(pandas.DataFrame({"b": [1], "a": [2]})) == pytest.approx([4])


def test_a_classifier_in_a_file(saved):
    """With no penalty, the probabilities are the frequencies."""
    frame = pandas.DataFrame({"wet": [False] * 4 + [True] * 4, "year": 2024})
    labels = ["bus", "foot", "foot", "foot", "bus", "bus", "bus", "foot"]
    solution = saved(linear.logistic(frame, labels, l2=0, tol=1e-12), "classifier.pt")
    days = pandas.DataFrame({"year": 2024, "wet": [True, False]})
    assert solution.predict(days).tolist() == ["bus", "foot"]
    np.testing.assert_allclose(solution.probabilities(days), [[0.75, 0.25], [0.25, 0.75]], atol=1e-5)
    assert linear.logistic(frame, labels, l2=0, resume=solution).objective == pytest.approx(solution.objective)


def test_a_low_rank_model_in_a_file(saved):
    frame = pandas.DataFrame({"user": ["ann", "bob", "bob"], "item": [70, 70, 5], "stars": [1.0, 3.0, 5.0]})
    solution = saved(linear.low_rank(frame, rank=2, l2=0, epochs=200, seed=0), "low-rank.pt")
    assert solution.predict(frame.iloc[:, ::-1]) == pytest.approx([1, 3, 5], abs=0.01)
    assert solution.model.top("bob")[0].tolist() == [5, 70]


@pytest.mark.filterwarnings("ignore:.*stopped short")
def test_pickles_of_the_first_release_predict_and_go_on(data):
    """Each case has a solution after two epochs, and the objective that the release reached in three more."""
    table, labels = data[0], data[1]["two"]
    cases = pickle.loads((FIXTURES / "release-1.pickle").read_bytes())
    calls = {
        "svm": lambda **options: linear.svm(table, labels, **options),
        "svrg": lambda **options: linear.logistic(table, labels, **options),
        "saga": lambda **options: linear.logistic(table, labels, method="saga", **options),
        "low_rank": lambda **options: linear.low_rank(table, rank=2, **options),
    }
    for name, call in calls.items():
        start, objective = cases[name]
        assert call(epochs=3, resume=start).objective == pytest.approx(objective, rel=1e-9)
    assert (cases["svm"][0].predict(table) == labels).mean() > 0.7
    assert linear.logistic(table, labels, resume=cases["svrg"][0]).converged
    start, objective = cases["stream"]
    assert linear.svm(iter([(table, labels)] * 3), resume=start).model.weight.sum().item() == pytest.approx(objective)
