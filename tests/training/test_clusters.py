"""Training on data with separate clusters."""

import copy

import pytest
import torch
from clustered import Clusters, exact_draws, shares_nearest
from enumeration import MOST_STANDARD_ERRORS
from torch.nn.functional import one_hot

import torchstoch
from torchstoch._modes.clusters import find_clusters
from torchstoch._modes.correction import Correction
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM
from torchstoch.training import PCD, _descent, _start, fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHARES = torch.tensor([0.7, 0.2, 0.1])
QUIET = {"seed": 0, "progress": False}
FIVE_POINTS = 0.05


@pytest.fixture
def three():
    return Clusters.of(SHARES, 300, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [20, None])
def test_three_clusters_are_learned_sampled_and_scored(three, epochs, backend, tmp_path):
    test = three.draw(2000)
    history = fit(rbm := RBM(300, 12), three.draw(3000), epochs=epochs, backend=backend, **QUIET)
    assert log_likelihood(rbm, test).value > three.log_likelihood(test) - 3
    exact = three.shares_of(exact_draws(rbm, 20_000))
    assert (exact - SHARES).abs().max() < FIVE_POINTS
    assert history[-1]["share_error"] < FIVE_POINTS

    torchstoch.save(rbm, tmp_path / "model.pt")
    rbm = torchstoch.load(tmp_path / "model.pt")
    errors = three.shares_of(rbm.sample(1000, 200, backend=backend)) - exact
    assert (errors.abs() < MOST_STANDARD_ERRORS * (exact * (1 - exact) / 1000).sqrt()).all()
    estimate = log_partition(rbm, method="ais", steps=300, seed=0, backend=backend)
    assert abs(estimate.value - log_partition(rbm).value) < MOST_STANDARD_ERRORS * estimate.stderr < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[300, 100], [300, 30, 12]])
def test_wide_and_deep_nets_have_the_shares_of_the_data(three, sizes):
    model = RBM(*sizes) if len(sizes) == 2 else DBN(sizes)
    fit(model, three.draw(3000), **QUIET)
    assert (three.shares_of(model.sample(2000)) - SHARES).abs().max() < FIVE_POINTS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "categorical", "mixed"])
@pytest.mark.parametrize("deep", [False, True])
def test_every_kind_of_unit_has_the_shares_of_the_data(kind, deep):
    labels = torch.multinomial(SHARES, 1500, replacement=True)
    letters = torch.randint(4, (3, 30))
    codes = letters[labels].where(torch.rand(1500, 30) > 0.05, torch.randint(4, (1500, 30)))
    centers = 4 * torch.randn(3, 30)
    reals = centers[labels] + torch.randn(1500, 30)
    data = {"gaussian": reals, "categorical": codes, "mixed": torch.cat([reals[:, :5], codes[:, 5:]], 1)}[kind]
    visible = ["gaussian"] * 5 + ["categorical"] * 25 if kind == "mixed" else kind
    options = {"visible": visible} | ({} if kind == "gaussian" else {"categories": 4})
    model = DBN([30, 12, 8], **options) if deep else RBM(30, 8, **options)
    fit(model, data, epochs=30, **QUIET)
    samples = model.sample(2000, 100)
    if kind == "gaussian":
        shares = shares_nearest(centers, samples)
    else:
        shares = shares_nearest(*(one_hot(each[:, 5:].long(), 4).flatten(1).float() for each in (letters, samples)))
    assert (shares - SHARES).abs().max() < FIVE_POINTS
    exact, annealed = log_partition(model), log_partition(model, method="ais", steps=100, seed=0)
    assert abs(annealed.value - exact.value) < MOST_STANDARD_ERRORS * annealed.stderr < 0.5


@pytest.mark.slow
def test_the_weights_of_rows_set_the_shares(three):
    labels = torch.arange(1500) % 3
    data = torch.bernoulli(three.means[labels])
    fit(rbm := RBM(300, 12), data, sample_weight=3 * SHARES[labels], epochs=30, **QUIET)
    assert (three.shares_of(exact_draws(rbm, 20_000)) - SHARES).abs().max() < FIVE_POINTS


def test_the_history_sees_a_wrong_share(three):
    errors = []

    def watch(record):
        errors.append(float((three.shares_of(exact_draws(rbm, 5000)) - SHARES).abs().max()))

    even = Clusters(three.means, torch.full([3], 1 / 3))
    fit(rbm := RBM(300, 8), even.draw(1500), epochs=10, **QUIET)
    history = fit(rbm, three.draw(1500), epochs=3, lr=1e-6, callback=watch, **QUIET)
    assert min(errors[0], history[0]["share_error"]) > 0.25
    assert max(errors[-1], history[-1]["share_error"]) < FIVE_POINTS


def test_a_gap_that_only_a_few_rows_show_is_not_believed(monkeypatch):
    def with_a_chance_gap(activities, *arguments):
        clustering = find_clusters(activities, *arguments)
        return clustering._replace(gap=6.2) if len(activities) < 1000 else clustering

    monkeypatch.setattr(_start, "find_clusters", with_a_chance_gap)
    trainer = PCD(RBM(30, 4), seed=0)
    data = torch.rand(3000, 30).round()
    assert not _start.start_stage(trainer._stage, trainer._model._rows(data), most=500).clustering.is_multimodal


def with_a_far_mode():
    """Nearly all the mass is at "all on", which chains from sparse rows never reach."""
    rbm = RBM(100, 10)
    with torch.no_grad():
        rbm.weight.fill_(1.0)
        rbm.visible_bias.fill_(-4.5)
        rbm.hidden_bias.fill_(-52.0)
    return rbm, (torch.rand(400, 100) < 0.01).float()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["numba", "torch", "missing cells", "optimizer", "short"])
def test_a_run_lowers_a_mode_that_its_chains_never_visit(way):
    rbm, data = with_a_far_mode()
    settings = {
        "missing cells": {"mask": torch.rand(data.shape) < 0.95},
        "optimizer": {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.005)},
        "short": {"epochs": 60},
    }.get(way, {"backend": way})
    fit(rbm, data, **{"epochs": 100} | settings, batch_size=40, weight_decay=0, **QUIET)
    assert (exact_draws(rbm, 1000).mean(1) > 0.5).float().mean() < FIVE_POINTS


@pytest.mark.parametrize("has_missing", [False, True])
def test_a_far_mode_that_training_cannot_lower_is_reported(has_missing, monkeypatch):
    monkeypatch.setattr(Correction, "_apply", lambda *_: None)
    rbm, data = with_a_far_mode()
    mask = torch.rand(data.shape) < 0.95 if has_missing else None
    with pytest.warns(UserWarning, match="mode far from|share of one cluster") as said:
        fit(rbm, data, mask=mask, epochs=30, batch_size=40, weight_decay=0, lr=1e-6, **QUIET)
    assert "mode far from" in str(said[0].message)


@pytest.mark.slow
def test_a_far_mode_is_reported_on_multimodal_data_too(monkeypatch):
    monkeypatch.setattr(Correction, "_apply", lambda *_: None)
    rbm, data = with_a_far_mode()
    data[::2, :20] = 1
    with pytest.warns(UserWarning, match="share of one cluster"), pytest.warns(UserWarning, match="mode far from"):
        fit(rbm, data, epochs=30, batch_size=40, weight_decay=0, lr=1e-6, **QUIET)


def test_a_far_mode_is_not_reported_if_validation_keeps_a_model_without_it(monkeypatch):
    spoilt, data = with_a_far_mode()
    copy_of_stage = _descent.Descent._copy_of_stage
    monkeypatch.setattr(Correction, "_apply", lambda *_: None)
    monkeypatch.setattr(
        _descent.Descent, "_copy_of_stage", lambda run, weights=None: copy_of_stage(run, weights or spoilt.state_dict())
    )
    monkeypatch.setattr(_descent.Probe, "scores", scored_by_weights(_descent.Probe.scores))
    history = fit(rbm := RBM(100, 10), data, validation=data, epochs=30, batch_size=40, lr=1e-6, **QUIET)
    assert history[-1]["kept_epoch"] < 30
    assert rbm.weight.abs().max() < 0.5


def scored_by_weights(scores):
    """Near the data a far mode does not show in the pseudo-likelihood, so this makes it show."""
    return lambda probe, stage: scores(probe, stage)._replace(whole=-float(stage.weights[0].weight.detach().mean()))


def test_a_wrong_share_is_reported_if_clusters_part_during_joint_training(three, monkeypatch):
    def as_one_cluster(*arguments):
        start = _start.start_stage(*arguments)
        return start._replace(clustering=start.clustering._replace(gap=0.0))

    fit(dbn := DBN([300, 12, 8]), Clusters(three.means, SHARES.flip(0)).draw(1000), epochs=10, joint_epochs=0, **QUIET)
    monkeypatch.setattr(_descent, "start_stage", as_one_cluster)
    monkeypatch.setattr(Correction, "_apply", lambda *_: None)
    with pytest.warns(UserWarning, match=r"off by \d\d points"):
        fit(dbn, three.draw(1000), epochs=0, joint_epochs=1, joint_lr=1e-6, **QUIET)


@pytest.mark.parametrize("way", ["missing cells", "optimizer", "PCD", "PCD with data"])
def test_the_shares_are_set_however_the_model_is_trained(three, way):
    fit(rbm := RBM(300, 8), Clusters(three.means, SHARES.flip(0)).draw(1500), epochs=5, **QUIET)
    data = three.draw(3000)
    if way == "missing cells":
        fit(rbm, data, mask=torch.rand(data.shape) < 0.9, epochs=1, lr=1e-6, **QUIET)
    elif way == "optimizer":
        fit(rbm, data, optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-6), epochs=1, **QUIET)
    else:
        trainer = PCD(rbm, lr=1e-6, seed=0)
        for batch in data.split(250)[: 12 if way == "PCD" else 1]:
            trainer.step(batch)
        trainer.finish(None if way == "PCD" else data)
    assert (three.shares_of(exact_draws(rbm, 20_000)) - SHARES).abs().max() < FIVE_POINTS


def test_the_last_record_describes_the_model_that_the_user_gets(three):
    seen = []
    rbm = RBM(300, 8)
    data = three.draw(1000)
    history = fit(rbm, data, epochs=3, callback=lambda _: seen.append(copy.deepcopy(rbm.state_dict())), **QUIET)
    torch.testing.assert_close(seen[-1], rbm.state_dict(), rtol=0, atol=0)
    error = (three.shares_of(exact_draws(rbm, 20_000)) - three.shares_of(data)).abs().max()
    assert history[-1]["share_error"] == pytest.approx(float(error), abs=FIVE_POINTS)


def test_samples_from_a_mode_far_from_the_data_come_with_a_warning():
    rbm, data = with_a_far_mode()
    with pytest.warns(UserWarning, match="mode far from"):
        assert rbm.sample(50, data=data).mean() > 0.9


@pytest.mark.parametrize("rows", [5, 25, 400])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_summary_holds_no_row(rows, is_weighted, tmp_path):
    data = (torch.rand(rows, 200) < 0.5).float()
    weights = torch.where(torch.arange(rows) < 2, 40.0, 1.0) if is_weighted else None
    fit(rbm := RBM(200, 4), data, sample_weight=weights, epochs=2, **QUIET)
    torchstoch.save(rbm, tmp_path / "model.pt")
    summaries = torch.load(tmp_path / "model.pt")["summaries"]
    assert len(summaries) == (rows >= 10)
    for summary in summaries.values():
        assert summary["counts"].min() >= 10
        assert torch.cdist(summary["means"].round(), data, p=1).min() > 0
