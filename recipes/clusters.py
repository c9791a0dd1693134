"""Train an RBM on data with separate clusters, and compare its samples with those of plain Gibbs sampling."""

import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchstoch
from torchstoch import cli, datasets, plots
from torchstoch.evaluation import check_samples
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import fit

SHARES = [0.5, 0.25, 0.15, 0.05, 0.05]
COLUMNS = 200
NOISE = 0.05
HELD_OUT_EVERY = 5
GIBBS_SWEEPS = 1000


def make_clusters(rows: int) -> tuple[Tensor, Tensor]:
    """Return noisy copies of a few random rows of bits, and the mean of each cluster."""
    means = torch.where(torch.rand(len(SHARES), COLUMNS) < 0.3, 1 - NOISE, NOISE)
    return torch.bernoulli(means[torch.multinomial(torch.tensor(SHARES), rows, replacement=True)]), means


def draw_components(panels: dict[str, Tensor], path: Path) -> None:
    figure = Figure((12, 7.5), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex="row", sharey="row")
    for (above, below), (title, points) in zip(grid.T, panels.items(), strict=True):
        above.scatter(points[:, 0], points[:, 1], s=6, alpha=0.3, linewidths=0)
        above.set(title=title, xlabel="principal component 1", ylabel="principal component 2")
        span = (
            float(min(each[:, 0].min() for each in panels.values())),
            float(max(each[:, 0].max() for each in panels.values())),
        )
        below.hist(points[:, 0], 60, range=span, weights=torch.full([len(points)], 1 / len(points)))
        below.set(xlabel="principal component 1", ylabel="fraction of the rows")
    plots.save(figure, path)


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("clusters", __doc__)
    parser.add_argument("--data", type=Path, help="a .npy or IDX file of zeros and ones; by default made-up clusters")
    parser.add_argument("--hidden", type=cli.count(1), default=16, help="hidden units")
    parser.add_argument("--epochs", type=cli.count(1), help="passes over the data; by default as in fit")
    parser.add_argument("--samples", type=cli.count(2), default=1000, help="draws by each method")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    rows, means = make_clusters(3000) if arguments.data is None else (datasets.read(arguments.data).flatten(1), None)
    is_held_out = torch.randperm(len(rows)) % HELD_OUT_EVERY == 0
    data = rows[~is_held_out]
    held_out = rows[is_held_out]

    cli.prepare_gpu(arguments.device)
    rbm = RBM(rows.shape[1], arguments.hidden, device=arguments.device)
    history = fit(rbm, data, epochs=arguments.epochs, seed=arguments.seed)
    torchstoch.save(rbm, arguments.out / "model.pt")
    likelihood = log_likelihood(rbm, datasets.binarize(held_out, seed=arguments.seed), seed=arguments.seed)
    print(f"Held-out log-likelihood: {likelihood}")
    noise = torch.rand(arguments.samples, rbm.n_visible)
    draws = {"plain Gibbs": rbm.gibbs(noise, GIBBS_SWEEPS).cpu(), "sample()": rbm.sample(arguments.samples).cpu()}

    checks = {name: check_samples(samples, data, held_out) for name, samples in draws.items()}
    metrics: dict[str, Any] = {"log_likelihood": likelihood.value} | {
        name: check.figures()["samples"] for name, check in checks.items()
    }
    for name, check in checks.items():
        print(f"\n{name}\n{check}")
    if means is not None:
        print("\nThe clusters' shares")
        metrics["shares"] = {}
        for name, points in ({"data": data} | draws).items():
            shares = torch.cdist(points, means).argmin(1).bincount(minlength=len(means)) / len(points)
            metrics["shares"][name] = shares.tolist()
            print(f"{name:12}", *(f"{share:6.1%}" for share in shares))

    panels = {name: check.components["samples"] for name, check in checks.items()}
    draw_components({"data": checks["sample()"].components["data"]} | panels, arguments.out / "clusters.png")
    plots.save(plots.samples_against_data(checks["sample()"]), arguments.out / "check.png")
    plots.save(plots.history(history), arguments.out / "training.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The model and the pictures are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
