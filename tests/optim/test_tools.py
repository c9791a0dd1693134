import copy
import random

import numpy as np
import pytest
import torch
from optimizers import ALL, assert_identical, loss_of, new_model, train, weights
from torch import nn

from torchstoch import optim


def test_the_scheduler_turns_sgd_into_decaying_sgd_and_resumes():
    model, twin = new_model(), new_model()
    train(twin, optim.DecayingSGD(twin.parameters(), 0.3, power=0.7, offset=2, momentum=0.5), range(8))
    saved = None
    for index in range(8):
        optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
        scheduler = optim.InversePowerLR(optimizer, power=0.7, offset=2)
        if saved:
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        train(model, optimizer, [index])
        scheduler.step()
        saved = optimizer.state_dict(), scheduler.state_dict()
    torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize("curvature", [1e-7, 1.0, 3e4])
def test_the_search_finds_the_inverse_curvature_at_any_scale(curvature):
    model, seen = nn.Linear(1, 1, bias=False).double(), set()

    def loss(rows):
        seen.update(rows.tolist())
        return curvature * model.weight.square().sum() / 2

    lr = optim.search_step_size(model, lambda lr: torch.optim.SGD(model.parameters(), lr), loss, torch.arange(20_000))
    assert 0.75 < lr * curvature < 1.34
    assert len(seen) == 1024
    assert max(seen) > 10_000  # A random part, since data is often sorted.


@pytest.mark.parametrize("fails", [False, True])
def test_the_search_leaves_everything_as_it_was(fails):
    model, data = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(500, 4)
    model(data).sum().backward()

    def loss(batch):
        return (model(batch) - batch).square().mean() * (torch.nan if fails else 1 + 0 * random.random())

    def everything():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state(), random.getstate()[1]])

    def search():
        return optim.search_step_size(
            model, lambda lr: optim.PolyakAveraging(optim.DecayingSGD(model.parameters(), lr)), loss, data
        )

    before = everything()
    if fails:
        with pytest.raises(ValueError, match=r"no step size .* lowers the loss"):
            search()
    else:
        assert search() == search()
    assert_identical(everything(), before)


@pytest.mark.parametrize("name", ALL)
def test_the_search_works_with_any_optimizer_and_a_loss_that_raises_on_nan(name):
    model, data = nn.Linear(1, 2), torch.randn(400, 1)

    def make(lr):
        optimizer = ALL[name](model.parameters())
        optimizer.param_groups[0]["lr"] = lr
        return optimizer

    def loss(batch):
        mean, log_sd = model(batch).T
        return -100 * torch.distributions.Normal(mean, log_sd.exp()).log_prob(30 * batch[:, 0]).mean()

    assert 0 < optim.search_step_size(model, make, loss, data, seed=0) < 1e12
    with pytest.raises(ValueError, match="parameters outside model"):
        optim.search_step_size(nn.Linear(1, 1), make, loss, data)


def test_the_gradient_variance_matches_its_closed_form():
    rows, targets = torch.randn(50, 3, dtype=torch.float64), torch.randn(50, dtype=torch.float64)
    model = nn.Linear(3, 1, bias=False).double()

    def measure(weight):
        model.weight.data[0] = weight
        return optim.gradient_variance(model, lambda i: (model(rows[i]) - targets[i]).square().sum() / 2, range(50))

    optimum = torch.linalg.lstsq(rows, targets).solution
    gradients = (rows * (rows @ (optimum + 1) - targets)[:, None]).numpy()
    assert measure(optimum + 1) == pytest.approx((gradients.var(0).sum(), np.square(gradients.mean(0)).sum()))
    assert measure(optimum).in_confusion
    assert model.weight.grad is None


def test_far_from_the_optimum_batches_agree():
    model = new_model()
    model[2].bias.data += 1e4
    result = optim.gradient_variance(model, lambda index: loss_of(model, index), range(4))
    assert 0 < result.variance < result.squared_norm
    assert not result.in_confusion


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.DecayingSGD(p, -1), "lr .* got -1"),
        (lambda p: optim.DecayingSGD(p, torch.tensor(torch.nan)), "lr .* got nan"),
        (lambda p: optim.DecayingSGD(p, 1, power=-1), "power .* got -1"),
        (lambda p: optim.DecayingSGD(p, 1, offset=-1), "offset .* got -1"),
        (lambda p: optim.DecayingSGD([{"params": p, "momentum": 1}], 1), "momentum .* got 1"),
        (lambda p: optim.Pegasos(p, 0), "weight_decay .* got 0"),
        (lambda p: optim.SVRG(p, "0.1"), "lr .* got '0.1'"),
        (lambda p: optim.SAGA(p, 1, 0), "size .* got 0"),
        (lambda p: optim.SAGA(p, 1, 10**12), "size=1000000000000 needs a table of 176,000,000 MB"),
        (lambda p: optim.SAGA(p, 1, 3).select(3), "index must be below size=3, got 3"),
        (lambda p: optim.AutoSGD(p).load_state_dict(torch.optim.SGD(p).state_dict()), "not from AutoSGD"),
        (lambda p: optim.AutoSGD(p, weight_decay=-1), "weight_decay .* got -1"),
        (lambda p: optim.PolyakAveraging(p), "optimizer must be a torch.optim.Optimizer, got list"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p), eta=0), "eta .* got 0"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p), start=0.5), "start .* got 0.5"),
        (lambda p: optim.ExponentialAveraging(torch.optim.SGD(p), decay=1), "decay .* got 1"),
        (lambda p: optim.WeightedAveraging(torch.optim.SGD(p), 2), "weight .* got 2"),
        (lambda p: optim.WeightedAveraging(torch.optim.SGD(p), lambda k: -k).step(), r"weight\(1\) .* got -1"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p), every=0), "every .* got 0"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p), device="ram"), "device .* got 'ram'"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p), device="cpu", capturable=True), "drop device"),
        (lambda p: optim.PolyakAveraging(torch.optim.SGD(p)).averaged_module(new_model()), "none of this optimizer's"),
        (lambda p: optim.PostHocAveraging(torch.optim.SGD(p), lengths=[100]), "fraction of the run .* got 100"),
        (lambda p: optim.PostHocAveraging(torch.optim.SGD(p), lengths=0.1), "lengths must be a sequence"),
        (lambda p: optim.PostHocAveraging(torch.optim.SGD(p), lengths=[0, 0.1]), "lengths must be above 0"),
        (lambda p: optim.PostHocAveraging(torch.optim.SGD(p), snapshot_every=5), "give both or neither"),
        (lambda p: optim.InversePowerLR(torch.optim.SGD(p), power=None), "power .* got None"),
        (lambda p: optim.search_step_size(new_model(), None, None, p, fraction=5), "fraction .* got 5"),
        (lambda p: optim.search_step_size(new_model(), None, None, iter(p)), "data must be"),
        (lambda p: optim.gradient_variance(new_model(), None, []), "at least two batches"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(list(new_model().parameters()))
