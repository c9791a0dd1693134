"""Fit a curve to a few noisy points, and set the posterior's error bars beside the optimizer's one answer."""

import time

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import HalfNormal, Normal, constraints

from torchstoch import cli, mcmc, plots
from torchstoch.optim import AutoSGD

TRUE_WEIGHTS = [0.5, -1.5, 0.8, 2.0]
TRUE_NOISE = 0.3
CHAINS = 128


def powers(x: Tensor) -> Tensor:
    return x[:, None] ** torch.arange(len(TRUE_WEIGHTS), device=x.device)


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("bayesian-regression", __doc__, device="cpu")
    parser.add_argument("--points", type=cli.count(8), default=20, help="observations")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    truth = torch.tensor(TRUE_WEIGHTS)
    x = 2 * torch.rand(arguments.points) - 1
    y = powers(x) @ truth + TRUE_NOISE * torch.randn(len(x))
    features = powers(x).to(arguments.device)
    targets = y.to(arguments.device)

    def log_prob(unknown: dict[str, Tensor]) -> Tensor:
        weights = unknown["weights"]
        noise = unknown["noise"]
        prior = Normal(0, 3).log_prob(weights).sum(1) + HalfNormal(1).log_prob(noise)
        return prior + Normal(weights @ features.T, noise[:, None]).log_prob(targets).sum(1)

    initial = {"weights": torch.randn(CHAINS, len(truth)).to(targets), "noise": targets.new_ones(CHAINS)}
    bounds = {"noise": constraints.positive}
    trace = mcmc.sample(log_prob, initial, kernel=mcmc.HMC(), draws=400, constraints=bounds, seed=arguments.seed)
    print(trace.summary())

    answer = torch.zeros(len(truth), requires_grad=True)
    optimizer = AutoSGD([answer])
    for _ in range(1500):
        optimizer.zero_grad()
        (powers(x) @ answer - y).square().mean().backward()
        optimizer.step()

    figure = Figure((11, 4.5), layout="constrained")
    grid = torch.linspace(-1.4, 1.4, 100)
    curve, bars = figure.subplots(1, 2, width_ratios=[3, 2])
    curves = trace.draws["weights"][:, ::10].flatten(0, 1).cpu() @ powers(grid).T
    curve.fill_between(
        grid, *curves.quantile(torch.tensor([0.025, 0.975]), 0), alpha=0.25, label="95% of the posterior"
    )
    curve.plot(grid, powers(grid) @ answer.detach(), "C1", label="least squares")
    curve.plot(grid, powers(grid) @ truth, "k--", label="truth")
    curve.plot(x, y, "k.", label="data")
    curve.set(xlabel="x", ylabel="y", title="The error grows where there is no data")
    low, middle, high = trace.quantile([0.025, 0.5, 0.975])["weights"].cpu()
    names = ["1", "x", "x²", "x³"]
    bars.errorbar(names, middle, torch.stack([middle - low, high - middle]), fmt="o", capsize=5, label="posterior, 95%")
    bars.plot(names, answer.detach(), "C1s", label="least squares")
    bars.plot(names, truth, "kx", label="truth")
    bars.set(xlabel="term", ylabel="weight", title="The weights")
    curve.legend()
    bars.legend()
    plots.save(figure, arguments.out / "regression.png")
    plots.save(trace.plot(), arguments.out / "trace.png")
    results = {"posterior_mean": trace.mean()["weights"], "posterior_sd": trace.std()["weights"], "optimizer": answer}
    metrics = {name: values.tolist() for name, values in results.items()}
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, "truth": TRUE_WEIGHTS, **metrics})
    print(f"The pictures are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
