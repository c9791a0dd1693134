"""Show what step sizes, batch sizes and averaging do to SGD on least squares.

Every curve is a mean over many runs, which are the rows of one parameter. Iterates are projected onto a ball
around the optimum, as the two drawn bounds of Shamir and Zhang (2013) assume.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchstoch import cli, plots
from torchstoch.optim import DecayingSGD, PolyakAveraging

RUNS = 100
RADIUS = 2.0


@dataclass
class LeastSquares:
    rows: Tensor
    targets: Tensor

    def __post_init__(self) -> None:
        self.optimum = torch.linalg.pinv(self.rows) @ self.targets
        self.hessian = self.rows.T @ self.rows / len(self.rows)
        self.strong_convexity = float(torch.linalg.eigvalsh(self.hessian)[0])
        # G²: no mean squared gradient within the ball is larger.
        lengths = self.rows.norm(dim=1)
        residuals = self.rows @ self.optimum - self.targets
        self.gradient_bound = float((lengths * (lengths * RADIUS + residuals.abs())).square().mean())

    def gap(self, offsets: Tensor) -> float:
        return float(((offsets @ self.hessian) * offsets).sum(1).mean() / 2)

    def run(self, steps: int, lr: float, power: float, eta: float | None = None, batch: int = 1) -> dict[str, Any]:
        """The gap to the optimum, and the squared distance, at steps that are evenly spaced on a log scale."""
        start = self.optimum * (1 - RADIUS / self.optimum.norm()).clamp(min=0)
        x = start.repeat(RUNS, 1).requires_grad_()
        sgd = DecayingSGD([x], lr, power=power)
        sgd.register_step_post_hook(lambda *_: self.project(x.detach()))
        optimizer = PolyakAveraging(sgd, eta=eta or 1, start=0 if eta else steps)
        marks = sorted({round(steps ** (mark / 60)) for mark in range(61)})
        curve: dict[str, Any] = {"step": marks, "gap": [], "squared_distance": []}
        for step in range(1, steps + 1):
            picks = torch.randint(len(self.rows), (RUNS, batch), device=x.device)
            residuals = self.rows[picks] @ x.detach()[..., None] - self.targets[picks, None]
            x.grad = (residuals * self.rows[picks]).mean(1)
            optimizer.step()
            if step in marks:
                with optimizer.averaged():
                    offsets = x.detach() - self.optimum
                curve["gap"].append(self.gap(offsets))
                curve["squared_distance"].append(float(offsets.square().sum(1).mean()))
        return curve

    def project(self, x: Tensor) -> None:
        x.copy_(self.optimum + (x - self.optimum).renorm(2, 0, RADIUS))


def make_problem(examples: int, features: int, device: torch.device) -> LeastSquares:
    rows = torch.randn(examples, features, dtype=torch.float64) / features**0.5
    targets = rows.sum(1) + 0.3 * torch.randn(examples, dtype=torch.float64)
    return LeastSquares(rows.to(device), targets.to(device))


def experiments(noisy: LeastSquares, wide: LeastSquares, steps: int) -> dict[str, dict[str, Callable[[], Any]]]:
    run = partial(noisy.run, steps)
    inverse_m = 1 / noisy.strong_convexity
    return {
        "Step sizes": {
            "constant 0.3": partial(run, 0.3, 0),
            "1/√k": partial(run, 1, 0.5),
            "1/(mk)": partial(run, inverse_m, 1),
        },
        "Averaging, at steps of 1/(mk)": {
            "uniform, η = 1": partial(run, inverse_m, 1, eta=1),
            "short memory, η = 4": partial(run, inverse_m, 1, eta=4),
        },
        "A constant step of 0.3": {
            "1,000 examples, 5 weights": partial(run, 0.3, 0),
            "20 examples, 50 weights": partial(wide.run, steps, 0.3, 0),
        },
        "ball": {f"{lr} {batch}": partial(run, lr, 0, batch=batch) for batch in (1, 4, 16) for lr in (0.03, 0.1, 0.3)},
    }


def draw(results: dict[str, dict[str, Any]], noisy: LeastSquares) -> Figure:
    figure = Figure((11, 8), layout="constrained")
    panels = list(figure.subplots(2, 2).flat)
    for axes, (title, curves) in zip(panels[:3], results.items(), strict=False):
        for label, curve in curves.items():
            axes.loglog(curve["step"], curve["gap"], label=label)
        axes.set(title=title, xlabel="step k", ylabel="f − f*")
    k = torch.tensor(results["Step sizes"]["1/√k"]["step"]).double()
    squared_g = noisy.gradient_bound
    panels[0].loglog(k, (4 * RADIUS**2 + squared_g) * (2 + k.log()) / k.sqrt(), "C1--", label="bound for 1/√k")
    bound = 58 * (1 + 3 / k) * (12 + 3.5**3 * (1 + k.log()) / k) * squared_g / (noisy.strong_convexity * k)
    panels[1].loglog(k, bound, "C1--", label="bound for η = 4")
    panels[2].set(ylim=(1e-14, 10), title="Only a model that cannot fit every example has a ball")

    balls: dict[int, list[tuple[float, float]]] = {}
    for name, curve in results["ball"].items():
        lr, batch = name.split()
        balls.setdefault(int(batch), []).append((float(lr) / int(batch), curve["squared_distance"][-1]))
    for size, points in balls.items():
        panels[3].loglog(*zip(*points, strict=True), "o", label=f"batch of {size}")
    ratio, squared_radius = min(balls[16], key=lambda point: abs(point[0] - 0.1 / 16))
    panels[3].axline((ratio, squared_radius), (10 * ratio, 10 * squared_radius), c="gray", ls=":", label="proportional")
    panels[3].set(title="The ball of a constant step", xlabel="step / batch size", ylabel="squared radius")
    for axes in panels:
        axes.legend()
        axes.grid(alpha=0.3)
    return figure


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("step-sizes", __doc__, device="cpu")
    parser.add_argument("--steps", type=cli.count(10), default=10_000, help="steps in each run")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(arguments.seed)
    noisy = make_problem(1000, 5, arguments.device)
    wide = make_problem(20, 50, arguments.device)
    results = {
        title: {label: run() for label, run in cli.progress(runs.items(), title)}
        for title, runs in experiments(noisy, wide, arguments.steps).items()
    }
    plots.save(draw(results, noisy), arguments.out / "step-sizes.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, "curves": results})
    print(f"The gap f − f* after {arguments.steps:,} steps, as a mean of {RUNS} runs:")
    for title, curves in list(results.items())[:3]:
        print(f"  {title}: " + "; ".join(f"{label}: {curve['gap'][-1]:.1e}" for label, curve in curves.items()))
    print(f"The picture and the curves are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
