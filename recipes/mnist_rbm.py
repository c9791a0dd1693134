"""Train an RBM in a plain loop, and compare the likelihood of the iterate with that of its averages.

`train` is the part to copy: a loss, an optimizer and an average. With a constant step the iterate wanders around a
good model, and its average is far better than it. A falling step calms the iterate, but gains less than the average.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchstoch import cli, datasets, plots
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM, ContrastiveDivergence
from torchstoch.optim import DecayingSGD, PolyakAveraging

STEPS = {"constant step": {"lr": 0.05, "power": 0}, "falling step": {"lr": 3, "power": 0.5, "offset": 1000}}
RECORDS = 5
TEST_ROWS = 2000


def train(rbm: RBM, images: Tensor, epochs: int, **step: Any) -> Iterator[dict[str, PolyakAveraging]]:
    """Yield, after each epoch, the averages that have been watching the optimizer."""
    loss = ContrastiveDivergence(rbm, steps=1, persistent=True)
    recent = PolyakAveraging(DecayingSGD(rbm.parameters(), **step), eta=8)
    optimizer = PolyakAveraging(recent, eta=1)
    for _ in cli.progress(range(epochs), "epochs"):
        for batch in torch.randperm(len(images)).split(100):
            optimizer.zero_grad()
            loss(images[batch]).backward()
            optimizer.step()
        yield {"average of the last eighth": recent, "average of all": optimizer}


def score(rbm: RBM, test: Tensor, arguments: argparse.Namespace) -> float:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The curves are known to be rough.
        return log_likelihood(rbm, test, chains=64, steps=arguments.ais_steps, seed=0, progress=False).value


def measure(
    images: Tensor, test: Tensor, step: dict[str, Any], arguments: argparse.Namespace
) -> list[dict[str, float]]:
    """Return the test log-likelihood of the iterate and of each average, a few times in the run."""
    torch.manual_seed(arguments.seed)
    rbm = RBM(784, arguments.hidden, device=arguments.device)
    rbm.visible_bias.data = images.mean(0).logit(1e-3)
    recorded = {-(-arguments.epochs * part // RECORDS) for part in range(1, RECORDS + 1)}
    records = []
    for epoch, averages in enumerate(train(rbm, images, arguments.epochs, **step), 1):
        if epoch in recorded:
            records.append({"epoch": epoch, "iterate": score(rbm, test, arguments)})
            for name, average in averages.items():
                with average.averaged():
                    records[-1][name] = score(rbm, test, arguments)
    return records


def draw(runs: dict[str, list[dict[str, float]]]) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True)
    for axes, (title, records) in zip(panels, runs.items(), strict=True):
        for name in list(records[0])[1:]:
            axes.plot([each["epoch"] for each in records], [each[name] for each in records], marker=".", label=name)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("test log-likelihood (nats)")
    panels[-1].legend(loc="lower right")
    return figure


def main() -> None:
    parser = cli.parser("mnist-rbm", __doc__)
    parser.add_argument("--hidden", type=cli.count(1), default=200, help="hidden units")
    parser.add_argument("--epochs", type=cli.count(1), default=15, help="passes over the digits for each kind of step")
    parser.add_argument("--ais-steps", type=cli.count(1), default=2000, help="temperatures for each likelihood")
    arguments = parser.parse_args()
    cli.prepare_gpu(arguments.device)
    images = datasets.mnist(train=True)[0].to(arguments.device)
    test = datasets.binarize(datasets.mnist(train=False)[0], seed=0)[:: 10_000 // TEST_ROWS]

    runs = {name: measure(images, test, step, arguments) for name, step in STEPS.items()}
    plots.save(draw(runs), arguments.out / "likelihood.png")
    cli.write_metrics(arguments.out, {"test_log_likelihood": runs})
    for name, records in runs.items():
        print(f"{name}: " + ", ".join(f"{key} {value:.1f}" for key, value in list(records[-1].items())[1:]))
    print(f"The metrics and the picture are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
