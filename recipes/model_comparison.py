"""Fit polynomials of rising degree to a few noisy points, and let the evidence choose among them."""

import time

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import HalfNormal, Normal, constraints

from torchstoch import cli, mcmc, plots

TRUE_WEIGHTS = [0.5, -1.0, 0.6, 1.2]
TRUE_NOISE = 0.3
WEIGHT_SD = 1.0
NOISE_SCALE = 1.0


def features(x: Tensor, degree: int) -> Tensor:
    """The Chebyshev polynomials up to `degree`, which all range over [-1, 1], so that one prior suits every weight."""
    return (torch.arange(degree + 1, device=x.device) * x.acos()[:, None]).cos()


def fit(x: Tensor, y: Tensor, degree: int, particles: int) -> tuple[mcmc.Evidence, float]:
    """The evidence and the posterior of one degree, and the highest log-likelihood among its draws."""
    design = features(x, degree)
    weight_prior = Normal(x.new_zeros(degree + 1), WEIGHT_SD)
    noise_prior = HalfNormal(x.new_tensor(NOISE_SCALE))

    def log_prior(unknown: dict[str, Tensor]) -> Tensor:
        return weight_prior.log_prob(unknown["weights"]).sum(1) + noise_prior.log_prob(unknown["noise"])

    def log_likelihood(unknown: dict[str, Tensor]) -> Tensor:
        return Normal(unknown["weights"] @ design.T, unknown["noise"][:, None]).log_prob(y).sum(1)

    draws = {"weights": weight_prior.sample((particles,)), "noise": noise_prior.sample((particles,))}
    result = mcmc.smc(log_prior, log_likelihood, draws, constraints={"noise": constraints.positive})
    return result, log_likelihood(result.draws).max().item()


def plot(x: Tensor, y: Tensor, results: list[mcmc.Evidence], best_fits: list[float], chosen: int) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    scores, curves = figure.subplots(1, 2)
    degrees = range(len(results))
    log_evidences = [result.log_evidence for result in results]
    errors = [1.96 * result.stderr for result in results]
    scores.plot(degrees, best_fits, "s--", color="gray", label="best log-likelihood of any draw")
    scores.errorbar(degrees, log_evidences, errors, fmt="o-", capsize=4, label="log evidence, 95%")
    scores.axvline(len(TRUE_WEIGHTS) - 1, color="black", linestyle=":", label="true degree")
    scores.set(
        xlabel="degree", ylabel="nats", xticks=degrees, title="The fit goes on rising, and the evidence does not"
    )
    scores.grid(alpha=0.3)
    grid = torch.linspace(-1, 1, 200)
    for index, degree in enumerate(sorted({1, chosen, degrees[-1]})):
        draws = results[degree].draws["weights"].cpu() @ features(grid, degree).T
        curves.fill_between(grid, *draws.quantile(torch.tensor([0.025, 0.975]), 0), color=f"C{index + 1}", alpha=0.2)
        curves.plot(grid, draws.mean(0), color=f"C{index + 1}", label=f"degree {degree}")
    curves.plot(x, y, "k.", label="data")
    curves.set(xlabel="x", ylabel="y", title="The posterior mean, and 95% around it")
    scores.legend()
    curves.legend()
    return figure


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("model-comparison", __doc__, device="cpu")
    parser.add_argument("--points", type=cli.count(8), default=30, help="observations")
    parser.add_argument("--degree", type=cli.count(1), default=8, help="the highest degree to try")
    parser.add_argument("--particles", type=cli.count(64), default=2000, help="draws from each prior")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    x = 2 * torch.rand(arguments.points) - 1
    y = features(x, len(TRUE_WEIGHTS) - 1) @ torch.tensor(TRUE_WEIGHTS) + TRUE_NOISE * torch.randn(len(x))

    results = []
    best_fits = []
    for degree in range(arguments.degree + 1):
        result, best_fit = fit(x.to(arguments.device), y.to(arguments.device), degree, arguments.particles)
        print(f"degree {degree}: log evidence {result.log_evidence:7.2f} +/- {result.stderr:.2f}")
        results.append(result)
        best_fits.append(best_fit)
    log_evidences = [result.log_evidence for result in results]
    chosen = log_evidences.index(max(log_evidences))
    print(f"Degree {chosen} has {torch.tensor(log_evidences).softmax(0)[chosen]:.0%} of the posterior probability")

    plots.save(plot(x, y, results, best_fits, chosen), arguments.out / "evidence.png")
    metrics = {"chosen_degree": chosen, "log_evidence": log_evidences, "stderr": [each.stderr for each in results]}
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
