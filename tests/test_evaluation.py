import numpy as np
import pytest
import torch
from matplotlib.image import imread
from scipy.spatial.distance import cdist

from torchstoch import plots
from torchstoch.evaluation import check_samples
from torchstoch.nn import RBM


def correlated_bits(rows):
    return (torch.randn(rows, 3) @ torch.arange(60.0).view(3, 20).sin() + torch.randn(rows, 20) > 0).float()


def test_the_figures_are_those_of_numpy():
    data, samples = correlated_bits(300).double(), correlated_bits(100).double()
    check = check_samples(samples, data)
    np.testing.assert_allclose(check.means["samples"], samples.mean(0))
    np.testing.assert_allclose(check.covariances["samples"], np.cov(samples.T)[np.triu_indices(20, 1)], atol=1e-12)
    np.testing.assert_allclose(check.distances["samples"], cdist(samples, data, "cityblock").min(1))
    np.testing.assert_allclose(check.distances["data"], np.sort(cdist(data, data, "cityblock"), 1)[:, 1])
    variances = np.linalg.eigvalsh(np.cov(data.T))[::-1]
    np.testing.assert_allclose(check.components["data"].var(0)[:2], variances[:2], rtol=1e-6)


def test_copies_and_independent_columns_are_told_from_real_rows():
    data, held_out = correlated_bits(1000), correlated_bits(1000)
    copies = check_samples(data[:500], data, held_out).figures()
    assert copies["samples"]["median_distance"] == 0 < copies["held out"]["median_distance"]
    independent = check_samples(torch.bernoulli(data.mean(0).expand(1000, -1)), data, held_out).figures()
    assert independent["samples"]["covariance_correlation"] < 0.4 < 0.9 < copies["held out"]["covariance_correlation"]


def test_the_scale_of_a_column_does_not_matter():
    data, samples, scales = torch.randn(200, 4), torch.randn(50, 4), torch.tensor([1e-3, 1, 1e3, 1e6])
    plain, scaled = check_samples(samples, data), check_samples(samples * scales, data * scales)
    torch.testing.assert_close(scaled.distances, plain.distances, atol=1e-4, rtol=0)


def test_categories_are_compared_as_indicators():
    rbm = RBM(2, 2, visible="categorical", categories=3)
    check = check_samples([[0, 2], [2, 2]], [[0, 0], [1, 0]], model=rbm)
    assert check.means["samples"].tolist() == [0.5, 0, 0.5, 0, 0, 1]
    assert (len(check.covariances["data"]), check.distances["samples"].tolist()) == (9, [2, 4])


@pytest.mark.parametrize("columns", [1, 2, 20])
def test_a_check_is_printed_and_drawn(columns, tmp_path):
    check = check_samples(*(correlated_bits(rows)[:, :columns] for rows in (50, 80, 30)))
    assert "held out" in str(check)
    plots.save(plots.samples_against_data(check), tmp_path / "check.png")
    assert imread(tmp_path / "check.png").std() > 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="samples has one row"):
        check_samples(torch.eye(3)[:1], torch.eye(3))
    with pytest.raises(ValueError, match=r"held_out has shape \(4, 4\)"):
        check_samples(torch.eye(3), torch.eye(3), torch.eye(4))
    with pytest.raises(ValueError, match="check must be what"):
        plots.samples_against_data(torch.eye(3))


def parity_rows(rows):
    """Each column is a fair coin and each pair is independent, but every third column is the parity of two others."""
    coins = torch.randint(2, (rows, 4, 2))
    return torch.cat([coins, coins.sum(2, keepdim=True) % 2], 2).flatten(1).float()


@pytest.mark.parametrize("has_held_out", [False, True])
def test_a_classifier_sees_what_means_and_covariances_miss(has_held_out):
    data, held_out = parity_rows(1000), parity_rows(500) if has_held_out else None
    wrong = check_samples(torch.randint(2, (500, 12)).float(), data, held_out)
    assert wrong.covariances["samples"].abs().max() < 0.05
    assert wrong.classifier_auc > 0.9
    assert "add hidden units" in wrong.verdict in str(wrong)
    right = check_samples(parity_rows(500), data, held_out)
    assert abs(right.classifier_auc - 0.5) < 3 * right.classifier_stderr
    assert "cannot tell" in right.verdict


def test_copies_are_called_so_and_few_rows_get_no_verdict():
    data = torch.randn(600, 10)
    assert "too near the training rows" in check_samples(data[:300], data, torch.randn(300, 10)).verdict
    assert "too few rows" in check_samples(data[:5], data).verdict


@pytest.mark.slow
def test_the_classifiers_standard_error_covers_its_spread_on_real_rows():
    checks = [check_samples(*(correlated_bits(rows) for rows in (200, 400, 150))) for _ in range(20)]
    scores = torch.tensor([(check.classifier_auc - 0.5) / check.classifier_stderr for check in checks])
    assert scores.max() < 3
    assert 0.4 < scores.square().mean().sqrt() < 1.4
