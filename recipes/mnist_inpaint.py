"""Complete digits whose lower half is hidden, and score that against the pixel mean and nearest neighbours."""

import time
from pathlib import Path

import torch
from torch import Tensor

import torchstoch
from torchstoch import cli, datasets, plots
from torchstoch.nn import RBM
from torchstoch.training import fit

KNOWN = torch.arange(784) < 392
NEIGHBOURS = (1, 3, 10, 30, 100)
SHOWN = 20


def from_neighbours(train: Tensor, queries: Tensor) -> dict[int, Tensor]:
    """For each count, the mean of the training digits whose upper halves are nearest."""
    nearest = torch.cdist(queries[:, KNOWN], train[:, KNOWN]).topk(max(NEIGHBOURS), largest=False).indices
    return {count: torch.stack([train[rows[:count]].mean(0) for rows in nearest]) for count in NEIGHBOURS}


def squared_error(guess: Tensor, truth: Tensor) -> float:
    return float((guess - truth)[:, ~KNOWN].square().mean())


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("mnist-inpaint", __doc__)
    add = parser.add_argument
    add("--model", type=Path, help="a model.pt from another recipe; otherwise an RBM of 500 units is trained")
    add("--epochs", type=cli.count(1), default=25, help="passes of that training")
    add("--digits", type=cli.count(SHOWN), default=1000, help="test digits to complete")
    add("--steps", type=cli.count(2), default=400, help="sweeps of each chain")
    arguments = parser.parse_args()
    images = datasets.mnist(train=True)[0]
    test = datasets.binarize(datasets.mnist(train=False)[0], seed=0)[: arguments.digits]
    cli.prepare_gpu(arguments.device)
    if arguments.model is None:
        torch.manual_seed(arguments.seed)
        fit(model := RBM(784, 500).to(arguments.device), images, epochs=arguments.epochs, seed=arguments.seed)
    else:
        model = torchstoch.load(arguments.model, device=arguments.device)

    result = model.impute(test, KNOWN, chains=16, steps=arguments.steps, seed=arguments.seed)
    validation = datasets.binarize(images[-500:], seed=0)
    trials = from_neighbours(images[:-500], validation)
    count = min(trials, key=lambda each: squared_error(trials[each], validation))
    guesses = {
        "pixel_mean": images.mean(0).expand_as(test),
        "nearest_neighbours": from_neighbours(images, test)[count],
        "model": result.mean.cpu(),
    }
    errors = {name: squared_error(guess, test) for name, guess in guesses.items()}

    strips = [test, test.where(KNOWN, 0.5), *(test.where(KNOWN, guess) for guess in guesses.values())]
    strips += [2 * result.std.cpu(), *result.draws[:2].cpu()]
    title = f"Rows: digit, input, pixel mean, {count} nearest neighbours, the model's mean, its uncertainty, two draws"
    plots.save(plots.images(torch.cat([strip[:SHOWN] for strip in strips]), title=title), arguments.out / "inpaint.png")
    metrics = {"squared_error": errors, "expected_squared_error": float(result.std[:, ~KNOWN].square().mean())}
    cli.write_metrics(arguments.out, metrics | {"neighbours": count, "seconds": time.perf_counter() - started})
    print("Squared error of a hidden pixel: " + ", ".join(f"{name} {error:.4f}" for name, error in errors.items()))
    print(f"The metrics and the picture are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
