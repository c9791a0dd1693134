"""Train one small classifier with several optimizers, in an ordinary loop where only one line differs."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from torchstoch import cli, datasets, plots
from torchstoch.optim import AutoSGD, DecayingSGD, ExponentialAveraging, PolyakAveraging

BATCH = 64
LOOKS_PER_EPOCH = 5
OPTIMIZERS: dict[str, Callable[[Any], Optimizer]] = {
    "sgd": lambda parameters: SGD(parameters, lr=0.3),
    "sgd-averaged": lambda parameters: PolyakAveraging(SGD(parameters, lr=0.3), eta=8),
    "sgd-decaying": lambda parameters: DecayingSGD(parameters, lr=15, power=0.5, offset=1000),
    "adam": lambda parameters: Adam(parameters, lr=2e-3),
    "adam-averaged": lambda parameters: ExponentialAveraging(Adam(parameters, lr=2e-3), decay=0.995),
    "auto-sgd": AutoSGD,
}


def train(name: str, data: list[Tensor], epochs: int) -> list[tuple[float, float]]:
    """The test error, as a fraction, against the epoch."""
    images, labels, test_images, test_labels = data
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(images.device)
    optimizer = OPTIMIZERS[name](model.parameters())  # The one line.
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images), device=images.device).split(BATCH)]
    looks = {len(batches) * look // (epochs * LOOKS_PER_EPOCH) for look in range(epochs * LOOKS_PER_EPOCH + 1)}
    curve = []
    for step, batch in enumerate(cli.progress(batches, name), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if step in looks:
            with torch.no_grad(), getattr(optimizer, "averaged", nullcontext)():
                error = (model(test_images).argmax(1) != test_labels).float().mean()
            curve.append((epochs * step / len(batches), error.item()))
    return curve


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("mnist-optimizers", __doc__)
    parser.add_argument("--epochs", type=cli.count(1), default=5, help="passes over the data")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS), help="which to run")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    data = [tensor.to(arguments.device) for is_train in (True, False) for tensor in datasets.mnist(train=is_train)]

    figure = Figure((7.5, 4.8), layout="constrained")
    curves = {}
    axes = figure.subplots()
    for name in arguments.optimizers:
        torch.manual_seed(arguments.seed)
        curves[name] = curve = train(name, data, arguments.epochs)
        axes.plot([epoch for epoch, _ in curve], [100 * error for _, error in curve], label=name)
        print(f"{name:<16}{curve[-1][1]:.2%} of test digits wrong")
    axes.set(xlabel="epoch", ylabel="test error (%)", title="A 784-256-10 net on MNIST", ylim=(1, 7))
    axes.grid(alpha=0.3)
    axes.legend()
    plots.save(figure, arguments.out / "optimizers.png")
    errors = {name: curve[-1][1] for name, curve in curves.items()}
    cli.write_metrics(arguments.out, {"test_error": errors, "seconds": time.perf_counter() - started, "curves": curves})
    print(f"The picture and the curves are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
