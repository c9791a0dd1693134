"""Training on data with separate clusters."""

import pytest
import torch
from clustered import Clusters, exact_draws, shares_nearest
from enumeration import MOST_STANDARD_ERRORS
from torch.nn.functional import one_hot

import torchstoch
from torchstoch._modes.clusters import find_clusters
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM
from torchstoch.training import PCD, _descent, _settling, _stages, fit
from torchstoch.training._held_out import better_of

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

    monkeypatch.setattr(_stages, "find_clusters", with_a_chance_gap)
    trainer = PCD(RBM(30, 4), seed=0)
    data = torch.rand(3000, 30).round()
    trainer._stage.start(trainer._model._rows(data), examples=500)
    assert not trainer._stage.clustering.has_gaps


def with_a_far_mode():
    """Nearly all the mass is at "all on", which chains from sparse rows never reach."""
    rbm = RBM(100, 10)
    with torch.no_grad():
        rbm.weight.fill_(1.0)
        rbm.visible_bias.fill_(-4.5)
        rbm.hidden_bias.fill_(-52.0)
    return rbm, (torch.rand(400, 100) < 0.01).float()


@pytest.mark.slow
def test_a_long_run_lowers_a_mode_that_its_chains_never_visit(backend):
    rbm, data = with_a_far_mode()
    fit(rbm, data, epochs=100, batch_size=40, weight_decay=0, backend=backend, **QUIET)
    assert (exact_draws(rbm, 1000).mean(1) > 0.5).float().mean() < FIVE_POINTS


@pytest.mark.slow
def test_a_far_mode_that_training_cannot_lower_is_reported():
    rbm, data = with_a_far_mode()
    with pytest.warns(UserWarning, match="mode far from"):
        fit(rbm, data, epochs=100, batch_size=40, weight_decay=0, lr=1e-6, **QUIET)


@pytest.mark.slow
def test_a_far_mode_is_reported_on_data_with_gaps_too():
    rbm, data = with_a_far_mode()
    data[::2, :20] = 1
    with pytest.warns(UserWarning, match="share of one cluster"), pytest.warns(UserWarning, match="mode far from"):
        fit(rbm, data, epochs=100, batch_size=40, weight_decay=0, lr=1e-6, **QUIET)


@pytest.mark.slow
def test_a_far_mode_is_not_reported_if_validation_keeps_a_model_without_it(monkeypatch):
    spoilt, data = with_a_far_mode()

    def spoil_and_examine(stage, steps):
        stage.model.load_state_dict(spoilt.state_dict())
        return _settling.examine(stage, steps)

    monkeypatch.setattr(_descent, "examine", spoil_and_examine)
    monkeypatch.setattr(_descent, "better_of", lambda best, *arguments: best or better_of(None, *arguments))
    history = fit(RBM(100, 10), data, validation=data, epochs=100, batch_size=40, weight_decay=0, lr=1e-6, **QUIET)
    assert history[-1]["kept_epoch"] == 1


@pytest.mark.slow
def test_settling_takes_no_fewer_sweeps_than_were_asked_for(monkeypatch):
    sweeps = []

    class Watched(_settling.Trainer):
        def start(self, *arguments):
            sweeps.append(self.schedule.sweeps_at(0))
            super().start(*arguments)

    monkeypatch.setattr(_settling, "Trainer", Watched)
    fit(*with_a_far_mode(), epochs=100, batch_size=40, weight_decay=0, gibbs_steps=25, **QUIET)
    assert set(sweeps) == {25}


def test_a_wrong_share_is_reported_if_gaps_open_during_joint_training(monkeypatch):
    def find_gaps_and_fail(stage, *_):
        assert not stage.clustering.has_gaps
        stage.clustering = stage.clustering._replace(gap=7.0)
        return 0.2

    monkeypatch.setattr(_descent, "calibrate", find_gaps_and_fail)
    with pytest.warns(UserWarning, match="off by 20 points"):
        fit(DBN([12, 8, 4]), torch.rand(400, 12).round(), epochs=0, joint_epochs=25, batch_size=10, **QUIET)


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
