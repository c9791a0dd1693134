import numpy as np
import pytest

import torchstoch


@pytest.mark.slow
def test_the_sampled_net_beats_independent_pixels_and_can_complete_digits(run_recipe, tmp_path):
    flags = "--hidden", "20", "5", "--epochs", "12", "--rows", "1000", "--test-rows", "50", "--ais-steps", "50"
    metrics = run_recipe("mnist-sbn", *flags, pictures=["data", "features", "uncertainty", "samples", "training"])
    assert metrics["test_log_likelihood"] > -165  # Independent pixels have about -200.
    assert torchstoch.load(tmp_path / "model.pt").units_in_use() == metrics["units_in_use"]
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run_recipe("mnist-sbn", *flags, pictures=[])
    flags = "--model", str(tmp_path / "model.pt"), "--digits", "100", "--steps", "20"
    with pytest.raises(SystemExit, match="holds the results of mnist-sbn"):
        run_recipe("mnist-inpaint", *flags, pictures=[])
    (tmp_path / "metrics.json").unlink()
    errors = run_recipe("mnist-inpaint", *flags, pictures=["inpaint"])["squared_error"]
    assert max(errors["model"], errors["nearest_neighbours"]) < errors["pixel_mean"]


@pytest.mark.slow
def test_the_classifier_improves_with_labels(run_recipe):
    flags = "--hidden", "40", "--epochs", "1", "--fine-epochs", "1"
    metrics = run_recipe("mnist-classifier", *flags, pictures=["mistakes", "labels", "digits"])
    errors = metrics["test_error_by_labels"]["pre-trained"]
    assert metrics["test_error"] == errors["60000"] < min(errors["100"], 0.15)


@pytest.mark.slow
def test_under_a_constant_step_the_average_beats_the_iterate(run_recipe):
    """In the first two epochs the likelihood still climbs by more than its noise, so any average lags."""
    runs = run_recipe("mnist-rbm", "--hidden", "12", "--epochs", "5", pictures=["likelihood"])["test_log_likelihood"]
    last = runs["constant step"][-1]
    assert last["average of the last eighth"] > last["iterate"] > -180  # Independent pixels have about -205.


@pytest.mark.slow
def test_sample_gives_each_cluster_its_share_and_plain_gibbs_does_not(run_recipe):
    metrics = run_recipe("clusters", "--epochs", "20", pictures=["clusters", "check", "training"])
    shares = {name: np.array(values) for name, values in metrics["shares"].items()}
    assert abs(shares["sample()"] - shares["data"]).max() < 0.05 < abs(shares["plain Gibbs"] - shares["data"]).max()


@pytest.mark.slow
def test_the_clusters_recipe_reads_a_file(run_recipe, tmp_path):
    np.save(tmp_path / "rows.npy", np.repeat(np.eye(3, dtype=np.uint8), [50, 30, 20], 0).repeat(10, 1))
    flags = "--data", str(tmp_path / "rows.npy"), "--hidden", "4", "--epochs", "50", "--samples", "200"
    assert run_recipe("clusters", *flags, pictures=["clusters"])["sample()"]["covariance_correlation"] > 0.9


@pytest.mark.slow
def test_the_contacts_of_a_generated_family_are_found(run_recipe):
    flags = "--sites", "20", "--sequences", "2000", "--hidden", "30", "--epochs", "100"
    assert run_recipe("protein-family", *flags, pictures=["contacts", "logos", "samples"])["contact_precision"] >= 0.8
