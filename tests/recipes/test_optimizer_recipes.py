import pytest


@pytest.mark.slow
def test_step_sizes_shows_the_ball_and_the_gain_from_decay(run_recipe):
    curves = run_recipe("step-sizes", "--steps", "1000", pictures=["step-sizes"])["curves"]
    last = {label: curve["gap"][-1] for group in curves.values() for label, curve in group.items()}
    assert last["1/(mk)"] < last["1/√k"] < last["constant 0.3"]
    assert last["20 examples, 50 weights"] < last["1,000 examples, 5 weights"] / 100
    assert last["0.3 1"] / last["0.3 16"] == pytest.approx(16, rel=0.5)


@pytest.mark.slow
def test_mnist_optimizers_learns_the_digits(run_recipe):
    flags = ["--epochs", "1", "--optimizers", "auto-sgd", "sgd-averaged"]
    errors = run_recipe("mnist-optimizers", *flags, pictures=["optimizers"])["test_error"]
    assert set(errors) == {"auto-sgd", "sgd-averaged"}
    assert 0 < max(errors.values()) < 0.07


@pytest.mark.slow
def test_anytime_finds_an_average_that_beats_the_iterate_and_the_uniform_mean(run_recipe):
    metrics = run_recipe("anytime", "--steps", "120", pictures=["anytime"])
    run = metrics["averaged"]
    assert [cosine["step"][-1] for cosine in metrics["cosines"]] == [30, 60, 120]
    assert run["average"][-1] < run["iterate"][-1] < run["iterate"][0]
    assert 0 < run["length"][-1] < 0.5 < run["length_scores"][-1][-1][0]
