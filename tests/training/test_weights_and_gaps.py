import copy

import enumeration
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS

from torchstoch._data.weights import Repeats
from torchstoch._seeds import derive_generator
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet
from torchstoch.training import _checkpoint, fit

DATA = enumeration.draw_rows(enumeration.teacher(), 300)
QUIET = {"seed": 0, "progress": False}


@pytest.mark.parametrize("build", [lambda: DBN([8, 5, 4]), lambda: SigmoidBeliefNet([8, 4])])
def test_whole_weights_act_as_repeated_rows(build):
    weights, weighted = torch.randint(4, (300,)), build()
    fit(repeated := copy.deepcopy(weighted), DATA.repeat_interleave(weights, 0), epochs=5, **QUIET)
    fit(weighted, DATA, sample_weight=weights, epochs=5, **QUIET)
    torch.testing.assert_close(weighted.state_dict(), repeated.state_dict(), rtol=0, atol=0)


def test_fractional_weights_are_sampled_in_proportion():
    weights = torch.tensor([0.3, 0.0, 1.45, 0.5, 0.0], dtype=torch.float64)
    repeats = Repeats(weights)
    rows = repeats.rows_at(torch.arange(repeats.count)[:, None], torch.rand(10_000))
    error = rows.flatten().bincount(minlength=5) / rows.numel() - weights / weights.sum()
    assert error.abs().max() < MOST_STANDARD_ERRORS * 0.5 / 10_000**0.5
    assert not torch.isin(rows, torch.tensor([1, 4])).any()


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_weights_on_any_scale_set_the_columns_rates(scale):
    weights = scale * (1 + 2 * DATA[:, 0])
    fit(rbm := RBM(8, 4), DATA, sample_weight=weights, **QUIET)
    rate = enumeration.marginal(rbm) @ enumeration.states(8)[:, 0]
    assert rate == pytest.approx(float(weights @ DATA[:, 0] / weights.sum()), abs=0.02)


@pytest.mark.parametrize("weights", [torch.ones(3), -torch.ones(300), torch.zeros(300), torch.full((300,), torch.nan)])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        fit(RBM(8, 4), DATA, sample_weight=weights)


def test_a_run_with_gaps_resumes_exactly(tmp_path, monkeypatch, backend):
    def interrupt(record):
        if (record["stage"], record["epoch"]) == ("layer 1", 3):
            raise KeyboardInterrupt

    settings = {"mask": torch.rand(DATA.shape) < 0.5, "epochs": 5, "backend": backend, **QUIET}
    resumed = DBN([8, 5, 4])
    fit(unbroken := copy.deepcopy(resumed), DATA, **settings)
    monkeypatch.setattr(_checkpoint.Checkpoint, "is_due", lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        fit(resumed, DATA, checkpoint=tmp_path / "run.pt", callback=interrupt, **settings)
    fit(resumed, DATA, checkpoint=tmp_path / "run.pt", **settings)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def exact_known_pseudo_likelihood(rbm, rows, known):
    """The history deals the values into five folds, and predicts the first from the known values of the others."""
    states, probabilities = torch.tensor(enumeration.states(8)), torch.tensor(enumeration.marginal(rbm))
    is_scored = torch.randint(5, rows.shape, generator=derive_generator(0, "folds")) == 0
    agrees = rows[:, None] == states
    fits = (agrees | ~(known & ~is_scored)[:, None]).all(2) * probabilities
    terms = ((fits[..., None] * agrees).sum(1) / fits.sum(1, keepdim=True)).log()
    return float(terms[known & is_scored].mean() * known.sum()) / len(rows)


@pytest.mark.slow
def test_validation_may_have_gaps_and_is_scored_on_what_is_known():
    held_out = enumeration.draw_rows(enumeration.teacher(), 256, seed=1)
    known = torch.rand(held_out.shape) < 0.75

    def train(**options):
        torch.manual_seed(0)
        history = fit(rbm := RBM(8, 6), DATA, epochs=300, **options, **QUIET)
        return rbm, {record["epoch"]: record["validation_pseudo_likelihood"] for record in history}, history[-1]

    rbm, scores, last = train(validation=held_out.where(known, torch.nan))
    assert scores == train(validation=held_out.where(known, 1), validation_mask=known)[1]
    exact = exact_known_pseudo_likelihood(rbm, held_out, known)
    margin = 0.1  # For the few chains that stand in for the sum over the gaps.
    assert scores[last["kept_epoch"]] == pytest.approx(exact, abs=margin)
    assert scores[min(scores)] < exact - margin


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [99, None])
def test_ratings_that_are_mostly_missing_beat_the_columns_means_however_long_the_run(epochs):
    scores = 3 + 0.5 * torch.randn(150) + 0.6 * torch.randn(1500, 2) @ torch.randn(2, 150)
    stars = (scores + 0.4 * torch.randn_like(scores)).round().clamp(1, 5)
    known = torch.rand(stars.shape) < 0.06
    fit(rbm := RBM(150, 16, visible="categorical", categories=5), stars - 1, mask=known, epochs=epochs, **QUIET)
    probabilities = rbm.impute(stars[:300] - 1, known[:300], **QUIET).probabilities
    predictions = probabilities.view(300, 150, 5) @ torch.arange(1.0, 6)
    means = (stars * known).sum(0) / known.sum(0)
    gains = (((means - stars[:300]).square() - (predictions - stars[:300]).square()) * ~known[:300]).mean(1)
    assert gains.mean() > MOST_STANDARD_ERRORS * gains.std() / 300**0.5
