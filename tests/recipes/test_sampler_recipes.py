import numpy as np
import pytest


@pytest.mark.slow
def test_tuned_steps_are_best(run_recipe):
    metrics = run_recipe("metropolis-mixture", "--draws", "500", pictures=["mixture"])
    assert metrics["tuned"]["ess"] > 5 * max(metrics[name]["ess"] for name in ("too narrow", "too wide"))


@pytest.mark.slow
def test_the_error_bars_cover_the_truth_and_the_optimizers_answer(run_recipe):
    metrics = run_recipe("bayesian-regression", pictures=["regression", "trace"])
    for name in ("truth", "optimizer"):
        assert (
            np.abs(np.subtract(metrics[name], metrics["posterior_mean"])) < 5 * np.array(metrics["posterior_sd"])
        ).all()


@pytest.mark.slow
def test_cooling_about_right_ends_highest(run_recipe):
    metrics = run_recipe("annealing", pictures=["annealing"])
    assert (
        max(("too fast", "about right", "too slow"), key=lambda name: metrics[name]["last_mean_height"])
        == "about right"
    )


@pytest.mark.slow
def test_the_evidence_picks_the_true_degree(run_recipe):
    metrics = run_recipe("model-comparison", "--degree", "5", "--particles", "500", pictures=["evidence"])
    assert metrics["chosen_degree"] == 3
