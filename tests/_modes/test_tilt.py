"""The tilt of the biases that sets the shares of the modes."""

import math

import pytest
import torch
from clustered import Clusters, exact_draws
from torch.nn.functional import logsigmoid

from torchstoch._modes.annealing import Particles
from torchstoch._modes.clusters import find_clusters
from torchstoch._modes.correction import Correction, Effort
from torchstoch._modes.tilt import find_tilt
from torchstoch._units import BINARY, Weights
from torchstoch.nn import RBM
from torchstoch.training import fit

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def trained():
    """An RBM, its data and their clusters."""
    clusters = Clusters.of([0.6, 0.3, 0.1], 60, 0.1, ones=0.5)
    data = clusters.draw(1000)
    fit(rbm := RBM(60, 6), data, epochs=10, seed=0, progress=False)
    return rbm, data, torch.cdist(data, clusters.means).argmin(1)


def tilt(rbm, data, labels, draws):
    """Tilt `rbm` in place, and return the log-weights of the draws."""
    weights = Weights(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    found = find_tilt(weights, BINARY, data, labels, draws, torch.zeros(len(draws), dtype=torch.float64))
    rbm.visible_bias += found.visible_bias
    rbm.hidden_bias += found.hidden_bias
    return found.log_weights


def pseudo_likelihood(rbm, rows):
    flipped = (rows[:, None] - torch.eye(rows.shape[1])).abs()
    return logsigmoid(rbm.free_energy(flipped) - rbm.free_energy(rows)[:, None]).sum(1).mean()


def test_draws_that_miss_a_cluster_do_not_wreck_the_modes(trained):
    rbm, data, labels = trained
    before = pseudo_likelihood(rbm, data)
    tilt(rbm, data, labels, data[labels == 2])
    assert pseudo_likelihood(rbm, data) > before - 2


def test_the_draws_get_their_weights_under_the_tilted_model(trained):
    rbm, data, labels = trained
    rbm.hidden_bias[rbm.weight.norm(dim=1).argmax()] += 4
    draws = exact_draws(rbm, 500)
    before = rbm.free_energy(draws)
    log_weights = tilt(rbm, data, labels, draws)
    assert log_weights.std() > 0.5
    torch.testing.assert_close(log_weights.float(), before - rbm.free_energy(draws), atol=1e-3, rtol=0)


def test_few_draws_from_many_components_do_not_tilt_a_model_that_is_right():
    """A row is one of 30 cells, so a tilt could give each cell its share among the draws, which is mostly noise."""
    units = RBM(1, 1, visible="categorical", categories=30)._units
    data, draws = (torch.eye(30)[torch.randint(30, (count,))] for count in (30_000, 128))
    weights = Weights(torch.zeros(1, 30), torch.zeros(1), torch.zeros(30))
    found = find_tilt(weights, units, data, data.argmax(1), draws, torch.zeros(128, dtype=torch.float64))
    assert -(data @ found.visible_bias.float().log_softmax(0)).mean() < math.log(30) + 0.03


def test_a_cluster_that_is_nats_too_light_is_seen_though_one_draw_holds_all_the_weight(trained, monkeypatch):
    rbm, data, _ = trained
    rbm.hidden_bias[rbm.weight.norm(dim=1).argmax()] += 10
    monkeypatch.setattr(Particles, "effective_size", 1.0)
    clustering = find_clusters(data, BINARY, torch.Generator().manual_seed(0))
    weights = Weights(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    correction = Correction(rbm._backend("auto"), weights, BINARY, clustering, data)
    assert correction.weigh(Effort(128, 100)).is_off
    rbm.hidden_bias[rbm.weight.norm(dim=1).argmax()] -= 10
    assert not correction.weigh(Effort(128, 100)).is_off
