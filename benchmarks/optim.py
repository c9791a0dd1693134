"""Averaged steps, AutoSGD and variance reduction, beside their peers. Takes about 7 minutes on two cores."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torchvision
from optim_problems import mlp, problems
from prodigyopt import Prodigy
from report import chosen_parts, median_seconds, print_table
from schedulefree import AdamWScheduleFree, SGDScheduleFree
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from torchstoch import datasets
from torchstoch.optim import SAGA, SVRG, AutoSGD, DecayingSGD, ExponentialAveraging, PostHocAveraging

STEP_SIZES = [10 ** (half / 2) for half in range(-6, 3)]


def with_gradients(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def step_row(name: str, build: Callable[[], nn.Module], momentum: float, steps: int) -> list[str]:
    model = with_gradients(build())
    sgd = SGD(model.parameters(), 1e-4, momentum=momentum, fused=True)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    ours = ExponentialAveraging(DecayingSGD(with_gradients(build()).parameters(), 1e-4, momentum=momentum))
    around = ExponentialAveraging(SGD(with_gradients(build()).parameters(), 1e-4, momentum=momentum, fused=True))
    contenders = {
        "peer": lambda: [(sgd.step(), average.update_parameters(model)) for _ in range(steps)],
        "ours": lambda: [ours.step() for _ in range(steps)],
        "around": lambda: [around.step() for _ in range(steps)],
    }
    peer, *others = median_seconds(contenders, rounds=15).values()
    cells = [f"{time / steps * 1e6:,.0f} ({time / peer:.2f})" for time in others]
    return [name, str(momentum), f"{peer / steps * 1e6:,.0f}", *cells]


def adamw_rows() -> Iterator[list[str]]:
    """Each round is 16 steps, so that an average with `every=8` is updated twice."""
    adamw = partial(AdamW, fused=True)
    makers = {
        "Fused AdamW": adamw,
        "`ExponentialAveraging(every=8)` around it": lambda params: ExponentialAveraging(adamw(params), every=8),
        "`PostHocAveraging(every=8)` around it": lambda params: PostHocAveraging(adamw(params), every=8),
        "`AutoSGD`": AutoSGD,
    }

    def take_steps(optimizer: Optimizer) -> None:
        for _ in range(16):
            optimizer.step()

    build = torchvision.models.resnet18
    optimizers = {name: make(with_gradients(build()).parameters()) for name, make in makers.items()}
    times = median_seconds({name: partial(take_steps, each) for name, each in optimizers.items()}, rounds=15)
    for name, time in times.items():
        yield [name, f"{time / 16 * 1e3:.1f}", f"{time / times['Fused AdamW']:.2f}"]


def auto_sgd_rows() -> Iterator[list[str]]:
    """The best step size is picked on the very figure shown, which favours the peer."""
    untuned = [AutoSGD, Prodigy, AdamWScheduleFree, SGDScheduleFree]
    for problem in problems():
        best = min(STEP_SIZES, key=lambda lr, problem=problem: problem.solve(partial(SGD, lr=lr), seed=0))
        errors = [[problem.solve(make, seed) for seed in range(3)] for make in [partial(SGD, lr=best), *untuned]]
        cells = [f"{statistics.fmean(each):.3g}" if math.isfinite(sum(each)) else "diverges" for each in errors]
        yield [problem.name, f"{cells[0]} (lr {best:.2g})", *cells[1:]]


def convergence_rows() -> Iterator[list[str]]:
    """Even against odd on 10,000 digits of unit length, in 200 fixed batches, with λ = 1e-3."""
    images, labels = (tensor[:10_000] for tensor in datasets.mnist(train=True))
    rows, signs, l2 = nn.functional.normalize(images.double()), labels % 2 * 2 - 1, 1e-3
    signed = (rows * signs[:, None]).view(200, 50, 784)

    def objective(x: torch.Tensor) -> float:
        return (nn.functional.softplus(-signed @ x).mean() + l2 / 2 * x @ x).item()

    peer = LogisticRegression(C=1 / (l2 * len(rows)), fit_intercept=False, solver="newton-cholesky", tol=1e-14)
    optimum = objective(torch.from_numpy(np.ravel(peer.fit(rows, signs).coef_)))
    for make in (SVRG, partial(SAGA, size=200), partial(DecayingSGD, power=1, offset=200)):
        torch.manual_seed(0)
        x, gaps = torch.zeros(784, dtype=torch.float64, requires_grad=True), []
        optimizer = make([x], lr=1000 if "Decaying" in repr(make) else 4, weight_decay=l2)

        def backward(part: torch.Tensor, x: torch.Tensor = x) -> None:
            nn.functional.softplus(-part @ x).mean().backward()

        for _ in range(20):
            if isinstance(optimizer, SVRG):
                optimizer.snapshot(partial(backward, signed))
            for index in torch.randint(200, (200,)):
                if isinstance(optimizer, SAGA):
                    optimizer.select(index)
                optimizer.zero_grad()
                optimizer.step(partial(backward, signed[index]))
            gaps.append(objective(x) - optimum)
        yield [type(optimizer).__name__, *(f"{gaps[epoch - 1]:.0e}" for epoch in (5, 10, 15, 20))]


def main() -> None:
    parts = chosen_parts(__doc__, ["step", "adamw", "auto", "convergence"], ["torch", "prodigyopt", "schedulefree"])
    if "step" in parts:
        nets = [("ResNet-18", torchvision.models.resnet18, 10), ("784-256-10", mlp, 500)]
        header = ["Model", "Momentum", "Fused SGD + AveragedModel", "Around DecayingSGD", "Around fused SGD"]
        rows = (step_row(name, build, momentum, steps) for name, build, steps in nets for momentum in (0, 0.9))
        print_table("Microseconds for an averaged step (and as a share of the peer's)", header, rows)
    if "adamw" in parts:
        print_table("A step on ResNet-18", ["Optimizer", "Milliseconds", "Against AdamW"], adamw_rows())
    if "auto" in parts:
        torch.set_flush_denormal(True)  # Runs at bad step sizes would crawl through subnormal numbers.
        header = ["Problem", "Best of nine SGD", "AutoSGD", "Prodigy", "Schedule-Free AdamW", "Schedule-Free SGD"]
        print_table("Excess loss, or test error in percent", header, auto_sgd_rows())
    if "convergence" in parts:
        print_table("Gap to the optimum", ["Epochs", "5", "10", "15", "20"], convergence_rows())


if __name__ == "__main__":
    main()
