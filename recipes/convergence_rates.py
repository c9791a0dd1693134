"""Solve one least-squares problem by gradient descent, SGD, variance reduction and Monte Carlo, and fit their rates.

Monte Carlo averages draws from the density exp(−f), whose mean is the minimum of f. Its distance from the minimum
falls as 1/√k, so its gap in f falls as 1/k, like SGD's; but each of its steps reads all the data.
"""

import time
import warnings

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchstoch import cli, linear, mcmc, plots

ROWS = 500
COLUMNS = 10
PASSES = 300
RUNS = 20


def main() -> None:
    started = time.perf_counter()
    arguments = cli.parser("convergence-rates", __doc__, device="cpu").parse_args()
    torch.manual_seed(arguments.seed)
    table = torch.randn(ROWS, COLUMNS, dtype=torch.float64) * torch.linspace(0.3, 1, COLUMNS)
    table, targets = table.to(arguments.device), (table.sum(1) + torch.randn(ROWS)).to(arguments.device)
    optimum = torch.linalg.pinv(table) @ targets
    hessian = table.T @ table / ROWS
    flattest, *_, steepest = torch.linalg.eigvalsh(hessian).tolist()

    def gap(points: Tensor) -> Tensor:
        return (((points - optimum) @ hessian) * (points - optimum)).sum(-1) / 2

    def path(method: linear.SGD | linear.SVRG) -> Tensor:
        points: list[Tensor] = []
        linear.least_squares(
            table,
            targets,
            bias=False,
            epochs=PASSES,
            method=method,
            callback=lambda now: points.append(now.model.weight.detach()[0]),
        )
        return torch.stack(points)

    def sgd_path() -> Tensor:
        """Examples are drawn with replacement, as the theory has it; shuffled epochs would converge faster."""
        solution = None
        points = []
        method = linear.SGD(2 / flattest, power=1, offset=20 / flattest, batch_size=1, eta=None)
        for picks in torch.randint(ROWS, (PASSES // 10, 10 * ROWS)):
            solution = linear.least_squares(
                table[picks], targets[picks], bias=False, epochs=1, method=method, resume=solution
            )
            points.append(solution.model.weight.detach()[0])
        return torch.stack(points)

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Short chains are the point.
        draws = mcmc.sample(lambda x: -gap(x), table[:200], kernel=mcmc.HMC(), draws=PASSES, warmup=100).draws
    every = torch.arange(1, PASSES + 1)
    curves = {
        "gradient descent": (every, path(linear.SGD(1 / steepest, power=0, batch_size=ROWS, eta=None))[None]),
        "SVRG": (2 * every, path(linear.SVRG())[None]),
        "SGD": (every[9::10], torch.stack([sgd_path() for _ in range(RUNS)])),
        "Monte Carlo": (every, draws.cumsum(1) / every[:, None].to(draws)),
    }

    figure = Figure((11, 4.5), layout="constrained")
    rates = {}
    gaps_axes, distance_axes = figure.subplots(1, 2)
    for name, (passes, points) in curves.items():
        gaps = gap(points).mean(0).cpu()
        distances = (points - optimum).norm(dim=-1).mean(0).cpu()
        is_linear = name in ("gradient descent", "SVRG")
        fitted = (passes >= 5) & (gaps > 1e-22)
        axis = passes[fitted] if is_linear else passes[fitted].log()
        slopes = [float(np.polyfit(axis, values[fitted].log(), 1)[0]) for values in (gaps, distances)]
        rates[name] = dict(zip(("gap", "distance"), slopes, strict=True))
        laws = [f"exp({slope:.2f} k)" if is_linear else f"k^{slope:.2f}" for slope in slopes]
        gaps_axes.loglog(passes, gaps, label=f"{name}: {laws[0]}")
        distance_axes.loglog(passes, distances, label=f"{name}: {laws[1]}")
        print(f"{name:<18}the gap falls as {laws[0]}, and the distance as {laws[1]}")
    gaps_axes.set(xlabel="k: passes over the data, or draws", ylabel="f − f*", ylim=(1e-10, 10))
    distance_axes.set(xlabel="k: passes over the data, or draws", ylabel="distance from the minimum", ylim=(1e-5, 10))
    gaps_axes.legend()
    distance_axes.legend()
    plots.save(figure, arguments.out / "rates.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, "slopes": rates})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
