import pytest

from torchstoch._storage.identities import check_same_run, difference, identify, kept_defaults


def test_an_argument_that_differs_is_named():
    with pytest.raises(ValueError, match=r"run\.pt is from another run: its lr is 0\.1, not 0\.2"):
        check_same_run("run.pt", identify({"seed": 0, "lr": 0.1}), identify({"seed": 0, "lr": 0.2}))


def test_a_default_may_change_only_if_both_calls_left_it_out():
    saved = identify({"lr": 0.1, "eta": 3}, left_out=["lr", "eta"])
    current = identify({"lr": 0.2, "eta": 3}, left_out=["lr"])
    assert difference(saved, current) is None
    assert kept_defaults(saved, current) == {"lr": 0.1}
    assert difference(saved, identify({"lr": 0.2, "eta": 3})) == "its lr is 0.1, not 0.2"
    assert difference(identify({"lr": 0.1}), current) == "its lr is 0.1, not 0.2"


def test_what_only_one_release_records_is_not_compared():
    assert difference({"seed": 0, "an old constant": 1}, identify({"seed": 0, "a new argument": 2})) is None
