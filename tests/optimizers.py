"""Every optimizer class behind one way of stepping, and a small problem to step on."""

from functools import partial

import torch
from torch import nn

from torchstoch.optim import (
    SAGA,
    SGLD,
    SVRG,
    AutoSGD,
    CenteredAdam,
    DampedAdam,
    DecayingSGD,
    ExponentialAveraging,
    Pegasos,
    PolyakAveraging,
    PostHocAveraging,
    WeightedAveraging,
)

PARTS = 4
RULES = {
    "DecayingSGD": partial(DecayingSGD, lr=0.1, momentum=0.5, weight_decay=0.01),
    "Pegasos": partial(Pegasos, weight_decay=0.5, lr=0.2, project=True),
    "SVRG": partial(SVRG, lr=0.1, weight_decay=0.01),
    "SAGA": partial(SAGA, lr=0.1, size=PARTS, weight_decay=0.01),
    "AutoSGD": AutoSGD,
    "CenteredAdam": partial(CenteredAdam, lr=0.05, weight_decay=0.01),
    "DampedAdam": partial(DampedAdam, lr=0.05, weight_decay=0.01),
    "SGLD": partial(SGLD, lr=0.1, size=10_000, weight_decay=0.01, seed=0),
}


def wrapped(wrapper, inner, **settings):
    """Options, such as `capturable`, go to the wrapper, and to the inner optimizer if it is one of ours."""

    def make(params, **options):
        is_pytorchs = getattr(inner, "func", inner).__module__.startswith("torch.")
        return wrapper(inner(params, **({} if is_pytorchs else options)), **settings, **options)

    return make


WRAPPERS = {
    "Polyak(Adam)": wrapped(PolyakAveraging, partial(torch.optim.Adam, lr=0.05), eta=2, start=1),
    "Exponential(SGD)": wrapped(ExponentialAveraging, partial(torch.optim.SGD, lr=0.1, momentum=0.5), decay=0.9),
    "Weighted(DecayingSGD)": wrapped(WeightedAveraging, partial(DecayingSGD, lr=0.1), weight=abs),
    "Polyak(Exponential(SAGA))": wrapped(
        PolyakAveraging, wrapped(ExponentialAveraging, partial(SAGA, lr=0.1, size=PARTS))
    ),
    "PostHoc(DecayingSGD)": wrapped(PostHocAveraging, partial(DecayingSGD, lr=0.1), lengths=(0.1, 0.5), every=2),
}
ALL = RULES | WRAPPERS


def new_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(dtype)


def batch(index):
    """Eight rows, the same for `index` and `index + PARTS`."""
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(index % PARTS))
    return inputs, inputs[:, :2] - inputs[:, 2:]


def loss_of(model, index, rows=slice(None)):
    like = next(model.parameters())
    inputs, targets = (tensor[rows].to(like.device, like.dtype) for tensor in batch(index))
    return (model(inputs) - targets).abs().square().mean()


def prepare(optimizer, index, loss):
    """What SAGA, SVRG and DampedAdam need before step `index`; `loss` takes the index of a batch."""
    weight = optimizer.param_groups[0]["params"][0]
    is_first_layer = type(weight) is nn.Parameter and weight.shape == (6, 4) and not weight.is_complex()
    if hasattr(optimizer, "observe") and is_first_layer:
        optimizer.observe(weight, 2 * batch(index)[0])
    if hasattr(optimizer, "select"):
        optimizer.select(index % PARTS)
    if hasattr(optimizer, "snapshot") and index % PARTS == 0:
        optimizer.snapshot(lambda: [(loss(part) / PARTS).backward() for part in range(PARTS)])


def train(model, optimizer, steps, loss=loss_of):
    for index in steps:

        def closure(index=index):
            optimizer.zero_grad()
            (value := loss(model, index)).backward()
            return value

        prepare(optimizer, index, lambda part: loss(model, part))
        optimizer.step(closure)


def weights(model):
    values = [parameter.detach() for parameter in model.parameters()]
    return [(value.full_tensor() if hasattr(value, "full_tensor") else value).clone() for value in values]


def outcome(model, optimizer):
    """The iterate, and the average if there is one."""
    if not hasattr(optimizer, "averaged"):
        return weights(model)
    iterate = weights(model)
    with optimizer.averaged():
        return iterate + weights(model)


def reference(name, steps):
    model = new_model()
    optimizer = ALL[name](model.parameters())
    train(model, optimizer, range(steps))
    return outcome(model, optimizer)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
