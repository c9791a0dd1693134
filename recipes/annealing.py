"""Anneal on a rugged landscape from hot to cold: too fast, too slow and about right, in equal numbers of steps."""

import math
import time

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchstoch import cli, mcmc, plots

CHAINS = 500
# The first and the last temperature. The valleys are about 4 deep.
SCHEDULES = {"too fast": (5, 1e-60), "about right": (5, 0.02), "too slow": (5, 2.5)}


def height(x: Tensor) -> Tensor:
    """Its highest peak is 0, at 0."""
    return 2 * torch.cos(2 * math.pi * x) - 2 - x.square() / 2


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("annealing", __doc__, device="cpu")
    parser.add_argument("--steps", type=cli.count(10), default=1000, help="steps of each run")
    arguments = parser.parse_args()
    steps = arguments.steps
    start = torch.full((CHAINS,), 6.0, device=arguments.device)
    kernel = mcmc.Metropolis(scale=0.2)  # Short steps, so that a chain has to climb out of each valley.

    figure = Figure((12, 6.5), layout="constrained")
    grid = torch.linspace(-7, 7, 1000)
    metrics = {}
    densities, progress = figure.subplots(1, 2)
    for level, temperature in enumerate((0.2, 1, 5, 25)):
        densities.fill_between(grid, level, level + 0.9 * (height(grid) / temperature).exp(), color=f"C{4 + level}")
        densities.text(-7, level + 0.7, f"T = {temperature}")
    densities.set(xlabel="x", yticks=[], title="What the chains sample, from hot to cold")
    for name, temperatures in SCHEDULES.items():
        result = mcmc.anneal(height, start, steps=steps, kernel=kernel, temperatures=temperatures, seed=arguments.seed)
        found = (result.chain_best.abs() < 0.5).float().mean().item()
        last = result.history[-1].item()
        metrics[name] = {"best": result.log_prob, "share_that_found_the_peak": found, "last_mean_height": last}
        progress.semilogy(-result.history.cpu(), label=f"{name}: T from {temperatures[0]} to {temperatures[1]}")
        print(f"{name:<12} {found:.0%} of the chains saw the highest peak, and they end {-last:.2f} below it")
    progress.set(xlabel="step", ylabel="mean distance below the peak", title=f"{CHAINS} chains that start at x = 6")
    progress.legend()
    progress.grid(alpha=0.3)
    plots.save(figure, arguments.out / "annealing.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
