"""What `fit` decides on held-out rows, and stopping it from a callback."""

import math

import pytest
import torch
from clustered import Clusters, exact_draws, independent_log_likelihood

from torchstoch._progress import Bar
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM
from torchstoch.training import _descent, _search, fit
from torchstoch.training._schedule import Schedule

QUIET = {"seed": 0, "progress": False}


def noise(rows):
    """Independent columns, in which all that an RBM can add is what it has memorised."""
    return (torch.rand(rows, 60) < torch.linspace(0.2, 0.8, 60)).float()


def test_the_best_decay_is_where_the_held_out_loss_is_flat_along_the_path():
    """With D = (F + λ)⁻¹ R found densely. Six weights take no more than six steps of conjugate gradients."""
    visible, hidden, penalised = (torch.randn(shape, dtype=torch.float64) for shape in ((90, 3), (90, 2), (2, 3)))
    products = torch.einsum("rh,rv->rhv", hidden - hidden.mean(0), visible - visible.mean(0)).flatten(1)
    path = torch.linalg.solve(products[:60].T.cov(correction=0) + 0.1 * torch.eye(6).double(), penalised.flatten())
    best = _search.best_decay(visible, hidden, 60, penalised, 0.1)
    held_out_slope = best * penalised.flatten() - (products[:60].mean(0) - products[60:].mean(0))
    assert float(path @ held_out_slope) == pytest.approx(0, abs=1e-6)
    assert _search.best_decay(visible, hidden, 60, 0 * penalised, 0.1) == 0


@pytest.mark.parametrize(("rows", "has_missing", "is_used"), [(2, False, False), (50, True, False), (50, False, True)])
def test_the_search_holds_out_rows_of_its_own_if_validation_cannot_serve(rows, has_missing, is_used, monkeypatch):
    held_out = []
    monkeypatch.setattr(_search.DecaySearch, "run", lambda search, *_: held_out.append(len(search.held_out)) or 0.01)
    validation = noise(rows).masked_fill(torch.eye(rows, 60).bool() & has_missing, math.nan)
    fit(RBM(60, 2), noise(80), epochs=400, validation=validation, callback=stop_at(4), **QUIET)
    assert held_out == [rows if is_used else 20]


@pytest.mark.slow
def test_structure_that_no_pair_of_columns_shows_is_not_decayed_away():
    """Three blocks of four bits, each of even parity. The weights must first leave a flat saddle."""
    gains = []
    for seed in range(5):
        bits = torch.randint(2, (2300, 3, 3))
        rows = torch.cat([bits, bits.sum(2, keepdim=True) % 2], 2).flatten(1).float()
        fit(rbm := RBM(12, 16), rows[:300], seed=seed, progress=False)
        gains.append(log_likelihood(rbm, rows[300:]).value + 12 * math.log(2))
    assert sum(gains) / len(gains) > 0.45


def test_the_search_has_a_bar_with_a_total_and_leaves_the_rate_alone(monkeypatch):
    totals, rates = [], []
    monkeypatch.setattr(_search, "Bar", lambda **options: totals.append(options["total"]) or Bar(**options))
    monkeypatch.setattr(_descent, "Schedule", lambda *given: rates.append(given[1]) or Schedule(*given))
    data = Clusters.of([0.7, 0.3], 40, 0.02).draw(100)
    for weight_decay in (None, 1e-3):
        fit(RBM(40, 4), data, epochs=400, gibbs_steps=1, weight_decay=weight_decay, **QUIET)
    assert len(totals) == 1
    assert 0 < totals[0] <= 400
    assert rates[0] == rates[1]


@pytest.mark.slow
def test_few_rows_are_not_memorised(capsys):
    data = noise(60)
    test = noise(2000)
    fit(chosen := RBM(60, 12), data, epochs=1000, seed=0)
    assert "chose weight_decay=" in capsys.readouterr().err
    fit(given := RBM(60, 12), data, epochs=1000, weight_decay=0.004, seed=0)
    assert "chose weight_decay=" not in capsys.readouterr().err
    assert log_likelihood(chosen, test).value > independent_log_likelihood(data, test) - 1
    assert log_likelihood(given, test).value < independent_log_likelihood(data, test) - 3


@pytest.mark.slow
def test_few_rows_with_real_structure_are_not_memorised_either():
    """Six causes, each of which turns some of 24 columns on. So few rows or columns lie wholly along 32 axes."""
    effects = 2.5 * (torch.rand(6, 24) < 0.3)
    data, test = (
        torch.bernoulli(1 - (-(torch.rand(rows, 6) < 0.25).float() @ effects - 0.03).exp()) for rows in (25, 2000)
    )
    fit(rbm := RBM(24, 10), data, seed=0, progress=False)
    assert log_likelihood(rbm, test).value > independent_log_likelihood(data, test) + 2


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2000, 25_000])
def test_a_long_run_does_not_wear_away_distant_clusters(rows):
    clusters = Clusters.of([0.5, 0.25, 0.15, 0.05, 0.05], 200, 0.05, ones=0.3)
    test = clusters.draw(2000)
    history = fit(rbm := RBM(200, 12), clusters.draw(rows), epochs=375_000 // rows, **QUIET)
    assert log_likelihood(rbm, test).value > clusters.log_likelihood(test) - 0.5
    late = history[len(history) // 2 :]  # While the rate is high, the noise of the steps moves the shares freely.
    assert torch.tensor([record["share_error"] for record in late]).median() < 0.1


@pytest.mark.slow
def test_structure_within_distant_clusters_is_learned():
    """Beside the bits that name a row's cluster are eight coins, each shown five times."""
    clusters = Clusters.of([0.7, 0.3], 150, 0.02)
    data = torch.cat([clusters.draw(27_000), (torch.rand(27_000, 8) < 0.5).float().repeat(1, 5)], 1)
    fit(rbm := RBM(190, 16), data[2000:], epochs=10, **QUIET)
    best = clusters.log_likelihood(data[:2000, :150]) - 8 * math.log(2)
    loss = best - log_likelihood(rbm, data[:2000]).value
    assert loss < 4  # Independent coins would lose 22 nats.
    if loss > 2:
        pytest.xfail("the coins make 512 modes, whose weights the correction sets only roughly")


def test_validation_keeps_the_best_model_and_says_so(capsys):
    validation = noise(300)
    scores = {}

    def score(record):
        scores[record["epoch"]] = log_likelihood(rbm, validation).value

    rbm = RBM(60, 10)
    history = fit(rbm, noise(40), epochs=600, weight_decay=0, validation=validation, callback=score, seed=0)
    kept = history[-1]["kept_epoch"]
    assert f"kept the model of epoch {kept}," in capsys.readouterr().err
    assert log_likelihood(rbm, validation).value > max(scores.values()) - 0.5 > scores[594]


def test_a_model_that_is_still_improving_is_kept_at_its_end():
    clusters = Clusters.of([0.5, 0.5], 30, 0.2)
    history = fit(RBM(30, 4), clusters.draw(2000), epochs=10, validation=clusters.draw(500), **QUIET)
    assert history[-1]["kept_epoch"] == 10


def stop_at(epoch):
    def callback(record):
        if record["epoch"] == epoch:
            raise StopIteration

    return callback


def test_a_callback_stops_training_and_the_model_is_finished():
    clusters = Clusters.of([0.8, 0.2], 100, 0.02)
    history = fit(rbm := RBM(100, 6), clusters.draw(2000), epochs=50, callback=stop_at(7), **QUIET)
    assert [record["epoch"] for record in history] == list(range(1, 8))
    assert (clusters.shares_of(exact_draws(rbm, 20_000)) - clusters.shares).abs().max() < 0.05


@pytest.mark.slow
def test_a_stopped_run_resumes_as_if_it_had_not_been(tmp_path):
    data = Clusters.of([0.8, 0.2], 40, 0.02).draw(500)
    unbroken = DBN([40, 6, 4])
    stopped = DBN([40, 6, 4])
    stopped.load_state_dict(unbroken.state_dict())
    fit(unbroken, data, epochs=4, **QUIET)
    assert len(fit(stopped, data, epochs=4, checkpoint=tmp_path / "run", callback=stop_at(2), **QUIET)) == 2
    fit(stopped, data, epochs=4, checkpoint=tmp_path / "run", **QUIET)
    torch.testing.assert_close(stopped.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
