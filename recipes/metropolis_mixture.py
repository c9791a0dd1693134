"""Sample a mixture of Gaussians by Metropolis, with steps that are too narrow, tuned and too wide."""

import time
import warnings

import torch
from matplotlib.figure import Figure
from torch.distributions import Categorical, MixtureSameFamily, Normal

from torchstoch import cli, mcmc, plots

KERNELS = {
    "too narrow": mcmc.Metropolis(scale=0.03),
    "tuned": mcmc.Metropolis(),
    "too wide": mcmc.Metropolis(scale=300),
}


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("metropolis-mixture", __doc__, device="cpu")
    parser.add_argument("--chains", type=cli.count(2), default=16, help="chains, which all start at 0")
    parser.add_argument("--draws", type=cli.count(10), default=2000, help="draws from each")
    arguments = parser.parse_args()
    shares, means, sds = torch.tensor([[0.3, 0.5, 0.2], [-3, 1, 4], [0.7, 1, 0.4]], device=arguments.device)
    mixture = MixtureSameFamily(Categorical(shares), Normal(means, sds))
    grid = torch.linspace(-6, 6, 400)
    density = mixture.log_prob(grid.to(arguments.device)).exp().cpu()

    figure = Figure((12, 6), layout="constrained")
    metrics = {}
    for (above, below), (name, kernel) in zip(figure.subplots(2, 3, sharey="row").T, KERNELS.items(), strict=True):
        start = torch.zeros(arguments.chains, device=arguments.device)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The summary repeats them.
            trace = mcmc.sample(mixture.log_prob, start, kernel=kernel, draws=arguments.draws, seed=arguments.seed)
            ess = trace.ess().nan_to_num().item()
        print(f"Steps {name}; the true mean is {mixture.mean:.2f}\n{trace.summary()}\n")
        metrics[name] = {"mean": trace.mean().item(), "ess": ess, "acceptance_rate": trace.acceptance_rate}
        above.hist(trace.draws.flatten().cpu(), 80, range=(-6, 6), density=True, color="lightgray", label="draws")
        above.plot(grid, density, label="density")
        above.set(title=f"{name}: {trace.acceptance_rate:.0%} accepted, ESS {ess:,.0f}", xlabel="x")
        above.legend()
        below.plot(trace.draws[0].cpu(), linewidth=0.6)
        below.set(xlabel="draw", ylabel="x, in one chain")
    plots.save(figure, arguments.out / "mixture.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
