"""Problems on which optimizers are compared. Each is trained by the same plain loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim import Optimizer

from torchstoch import datasets

BATCH = 64


@dataclass
class Problem:
    """`error` is the excess loss of a convex problem, or else the percentage of held-out images that are wrong."""

    name: str
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    error: Callable[[nn.Module], float]
    inputs: Tensor
    targets: Tensor
    epochs: int

    def solve(self, make_optimizer: Callable[..., Optimizer], seed: int) -> float:
        torch.manual_seed(seed)
        model = self.build()
        optimizer = make_optimizer(model.parameters())
        getattr(optimizer, "train", lambda: None)()
        for _ in range(self.epochs):
            for rows in torch.randperm(len(self.inputs))[: len(self.inputs) // BATCH * BATCH].split(BATCH):
                optimizer.zero_grad()
                loss = self.loss(model, self.inputs[rows], self.targets[rows])
                if not loss.isfinite():
                    return math.inf
                loss.backward()
                optimizer.step()
        getattr(optimizer, "eval", lambda: None)()
        with torch.no_grad():
            return self.error(model)


def convex(name: str, loss: Callable[..., Tensor], inputs: Tensor, targets: Tensor) -> Problem:
    best = nn.Linear(inputs.shape[1], 1).double()
    exact = (inputs.double(), targets.double())
    solver = torch.optim.LBFGS(best.parameters(), max_iter=1000, line_search_fn="strong_wolfe", tolerance_change=1e-13)

    def closure() -> Tensor:
        solver.zero_grad()
        (value := loss(best, *exact)).backward()
        return value

    solver.step(closure)
    optimum = closure().item()

    def excess(model: nn.Module) -> float:
        return loss(model.double(), *exact).item() - optimum

    return Problem(name, lambda: nn.Linear(inputs.shape[1], 1), loss, excess, inputs, targets, epochs=10)


def least_squares(seed: int) -> Problem:
    """Curvatures from 1 down to 1e-4, along random directions, so that rescaling the coordinates is no help."""
    torch.manual_seed(seed)
    inputs = torch.randn(20_000, 100) * torch.logspace(0, -2, 100) @ torch.linalg.qr(torch.randn(100, 100)).Q
    targets = inputs @ torch.randn(100, 1) + 0.5 * torch.randn(20_000, 1)
    return convex("least squares", lambda model, x, y: (model(x) - y).square().mean() / 2, inputs, targets)


def logistic_regression(rows: slice) -> Problem:
    """Even digits against odd ones, with λ = 1e-4."""
    images, labels = datasets.mnist(train=True)

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(model(x), y) + 0.5e-4 * model.weight.square().sum()

    return convex("logistic regression", loss, images[rows], (labels[rows, None] % 2).float())


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn() -> nn.Module:
    first, second = nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.Conv2d(16, 32, 3, stride=2, padding=1)
    layers = [nn.Unflatten(1, (1, 28, 28)), first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(1568, 10)]
    return nn.Sequential(*layers)


def classification(build: Callable[[], nn.Module], load: Callable[..., tuple[Tensor, Tensor]], tuning: bool) -> Problem:
    images, labels = load(train=True)
    held_out = (images[50_000:], labels[50_000:]) if tuning else load(train=False)
    rows = slice(50_000 if tuning else None)

    def error(model: nn.Module) -> float:
        return 100 * (model(held_out[0]).argmax(1) != held_out[1]).float().mean().item()

    name = f"{build.__name__.upper()}, {load.__name__}"
    return Problem(name, build, lambda model, x, y: cross_entropy(model(x), y), error, images[rows], labels[rows], 4)


def problems(tuning: bool = False) -> Iterator[Problem]:
    """With `tuning`, other instances and no test data: the ones on which to change an optimizer."""
    yield least_squares(seed=int(tuning))
    yield logistic_regression(slice(20_000, 40_000) if tuning else slice(20_000))
    for build in (mlp, cnn):
        for load in (datasets.mnist, datasets.fashion_mnist):
            yield classification(build, load, tuning)
