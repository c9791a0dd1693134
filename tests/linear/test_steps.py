"""The loops against autograd and the classes of `optim`, step for step in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from torchstoch import linear, optim
from torchstoch._kernels.linear.arguments import Factors, FactorSettings
from torchstoch._kernels.linear.factors import SIDE, descend_blocks, sort_into_blocks
from torchstoch._seeds import derive_seed

L2 = 0.1
LOSSES = {
    (linear.least_squares, "real"): lambda scores, y: (scores - y).square().sum(1) / 2,
    (linear.svm, "two"): lambda scores, y: (1 - (2 * y - 1) * scores[:, 0]).relu(),
    (linear.svm, "three"): lambda scores, y: (1 - (2 * functional.one_hot(y, 3) - 1) * scores).relu().sum(1),
    (linear.logistic, "two"): lambda scores, y: functional.softplus((1 - 2 * y) * scores[:, 0], threshold=99),
    (linear.logistic, "three"): lambda scores, y: functional.cross_entropy(scores, y, reduction="none"),
}
SMOOTH = [case for case in LOSSES if case[0] is not linear.svm]


def names(case):
    return f"{case[0].__name__}-{case[1]}"


def compare(case, data, form, method, make, bias=True):
    (fit, kind), (table, targets) = case, data
    shares = np.linspace(0, 2, 90)
    solution = fit(form(table), targets[kind], l2=L2, bias=bias, epochs=3, method=method, sample_weight=shares, seed=0)

    x, y, model = torch.tensor(table), torch.tensor(targets[kind]), torch.nn.Linear(6, 1 if kind == "two" else 3, bias)
    model.double().weight.data.zero_()
    groups = [{"params": [model.weight], "weight_decay": L2}]
    if bias:
        model.bias.data = y.mean(0) if kind == "real" else 0 * model.bias.data
        groups.append({"params": [model.bias]})

    def loss(rows):
        return (LOSSES[case](model(x[rows]), y[rows]) * torch.tensor(shares)[rows]).mean()

    optimizer = make(groups)
    for epoch in (1, 2, 3):
        if isinstance(optimizer, optim.SVRG):
            optimizer.snapshot(lambda: loss(slice(None)).backward())
        for rows in torch.tensor(np.random.default_rng(derive_seed(0, "order", epoch)).permutation(90)).split(
            method.batch_size
        ):
            if isinstance(optimizer, optim.SAGA):
                optimizer.select(rows)
            optimizer.zero_grad()
            optimizer.step(lambda rows=rows: loss(rows).backward())
    getattr(optimizer, "eval", lambda: None)()
    torch.testing.assert_close(solution.model.state_dict(), model.state_dict(), rtol=0, atol=1e-11, check_device=False)
    assert solution.objective == pytest.approx((loss(slice(None)) + L2 / 2 * model.weight.square().sum()).item())


@pytest.mark.parametrize("case", LOSSES, ids=names)
@pytest.mark.parametrize("batch_size", [1, 7])
def test_each_loss(case, data, form, batch_size):
    method = linear.SGD(0.2, batch_size=batch_size)
    compare(case, data, form, method, lambda groups: optim.PolyakAveraging(optim.DecayingSGD(groups, 0.2), eta=4))


@pytest.mark.parametrize(
    ("schedule", "average", "wrapper"),
    [
        ({"power": 0}, {"eta": None}, None),
        ({"power": 0}, {"eta": 1, "start": 100}, optim.PolyakAveraging),
        ({"power": 1, "offset": 3}, {"eta": 1, "start": 1000}, optim.PolyakAveraging),
        ({"power": 0.75}, {"decay": 0.7}, optim.ExponentialAveraging),
        ({"power": 0}, {"weight": lambda k: (k - 1) % 4}, optim.WeightedAveraging),
    ],
)
def test_each_schedule_and_average(data, form, schedule, average, wrapper):
    def make(groups):
        inner = optim.DecayingSGD(groups, 0.3, **schedule)
        return wrapper(inner, **average) if wrapper else inner

    compare((linear.logistic, "three"), data, form, linear.SGD(0.3, batch_size=1, **schedule, **average), make)


@pytest.mark.parametrize("project", [False, True])
def test_pegasos(data, form, project):
    method = linear.SGD(**vars(linear.SGD.pegasos(L2, project=project)) | {"batch_size": 1})

    def make(groups):
        return optim.PolyakAveraging(optim.Pegasos(groups, L2, project=project), eta=4)

    compare((linear.svm, "two"), data, form, method, make, bias=False)


@pytest.mark.parametrize("case", SMOOTH, ids=names)
def test_variance_reduction(case, data, form):
    compare(case, data, form, linear.SAGA(0.05, 1), lambda groups: optim.SAGA(groups, 0.05, 90))
    compare(case, data, form, linear.SVRG(0.5, 7), lambda groups: optim.SVRG(groups, 0.5))


def test_low_rank_steps():
    rows, columns, values = np.arange(300) % 37, np.arange(300) * 7 % 20, np.random.default_rng(0).normal(size=300)
    entries = sort_into_blocks(rows, columns, values, 0)
    starts, pairs, ordered = entries
    assert sorted(zip(*pairs.T, ordered, strict=True)) == sorted(zip(rows, columns, values, strict=True))
    model = linear.LowRank(37, 20, 3, dtype=torch.float64)
    for parameter in model.parameters():
        parameter.data.normal_()
    state, optimizer = (
        [each.detach().numpy().copy() for each in model.parameters()],
        optim.DecayingSGD(model.parameters(), 0.05, power=0),
    )
    for shift in range(SIDE):
        blocks = np.arange(SIDE) * SIDE + np.roll(np.arange(SIDE), shift)
        descend_blocks(entries, blocks, Factors(*state), FactorSettings(0.05, L2, 1.0, np.inf), np.zeros(SIDE**2))
        for at in np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks]):
            row, column = map(int, pairs[at])
            used = sum(
                each[index].square().sum() for each, index in zip(model.parameters(), [row, column] * 2, strict=True)
            )
            optimizer.zero_grad()
            (((model(row, column) - ordered[at]) ** 2 + L2 * used) / 2).backward()
            optimizer.step()
    for ours, expected in zip(state, model.parameters(), strict=True):
        np.testing.assert_allclose(ours, expected.detach(), atol=1e-12)
