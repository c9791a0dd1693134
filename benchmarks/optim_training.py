"""Averaging and AutoSGD beside tuned schedules, on a small transformer and in fine-tuning. Takes about an hour."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from optim_networks import TASKS, Batch, loss_of
from prodigyopt import Prodigy
from report import chosen_parts, print_table
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import update_bn

from torchstoch import optim

SEEDS = range(3)
STEP_SIZES = {
    "characters": [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2],
    "ResNet-18": [3e-4, 1e-3, 2e-3, 4e-3, 1e-2],
    "distilgpt2": [2e-5, 5e-5, 1e-4, 2e-4, 5e-4],
    "distilgpt2, LoRA": [5e-4, 1.5e-3, 4e-3, 1e-2, 2.5e-2],
}


def muon_with_adamw(model: nn.Module, lr: float) -> list[Optimizer]:
    """Muon for the hidden matrices and AdamW for the rest, at one step size."""
    hidden = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    rest = [parameter for parameter in model.parameters() if parameter not in set(hidden)]
    return [Muon(hidden, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"), AdamW(rest, lr, fused=True)]


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


OPTIMIZERS: dict[str, Callable[[nn.Module, float], Optimizer | list[Optimizer]]] = {
    "AdamW": lambda model, lr: AdamW(trained(model), lr, fused=True),
    "Muon": muon_with_adamw,
    "Schedule-Free": lambda model, lr: AdamWScheduleFree(trained(model), lr),
    "Prodigy": lambda model, lr: Prodigy(trained(model), lr),
    "AutoSGD": lambda model, lr: optim.AutoSGD(trained(model), lr=lr),
}


class Losses(NamedTuple):
    validation: float
    test: float


@torch.no_grad()
def held_out_loss(model: nn.Module, batch: Batch) -> float:
    loss = loss_of(model.eval(), batch).item()
    model.train()
    return loss if math.isfinite(loss) else math.inf


def step_factor(step: int, schedule: str, steps: int, warmup: int) -> float:
    decay = (1 + math.cos(math.pi * step / steps)) / 2 if schedule == "cosine" else 1
    return 1 if schedule == "none" else min(1, (step + 1) / warmup) * decay


@cache
def run(name: str, method: str, schedule: str, lr: float, stops: tuple[int, ...], seed: int) -> list[Losses]:
    """Train once, and return the losses at each of `stops`.

    `schedule` is "none", or a warm-up followed by "cosine", "constant" or "averaged", which is a constant step
    under `PostHocAveraging`.
    """
    task = TASKS[name]()
    torch.manual_seed(seed)
    model = task.build().train()
    optimizer: Any = OPTIMIZERS[method](model, lr)
    if schedule == "averaged":
        optimizer = optim.PostHocAveraging(optimizer)
    elif isinstance(optimizer, list):  # With no decay, the average is the iterate.
        optimizer = optim.ExponentialAveraging(optimizer, decay=0)
    warmup = max(10, task.steps // 50)
    scheduler = LambdaLR(optimizer, partial(step_factor, schedule=schedule, steps=stops[-1] or 1, warmup=warmup))
    losses = []
    for start, stop in zip((0, *stops), stops, strict=False):
        getattr(optimizer, "train", lambda: None)()
        for _ in range(start, stop):
            optimizer.zero_grad()
            loss_of(model, task.draw_batch()).backward()
            optimizer.step()
            scheduler.step()
        if schedule == "averaged":
            optimizer.choose_length(partial(held_out_loss, model, task.validation), progress=False)
        getattr(optimizer, "eval", lambda: None)()
        update_bn((task.draw_batch() for _ in range(20)), model)  # It draws nothing for a model without BatchNorm.
        losses.append(Losses(held_out_loss(model, task.validation), held_out_loss(model, task.test)))
    return losses


def best_step_size(name: str, method: str, schedule: str, stops: tuple[int, ...]) -> float:
    """Walk from the middle of the five step sizes to one that beats its neighbours on the first seed's validation."""
    sizes = [size * (2 if method == "Muon" else 1) for size in STEP_SIZES[name]]  # Muon's best steps are larger.

    def loss(position: int) -> float:
        return run(name, method, schedule, sizes[position], stops, 0)[-1].validation

    best = len(sizes) // 2
    for direction in (1, -1):
        while 0 <= best + direction < len(sizes) and loss(best + direction) < loss(best):
            best += direction
    return sizes[best]


def test_losses(name: str, method: str, schedule: str, lr: float, stops: tuple[int, ...]) -> list[list[float]]:
    """Return the test loss at each stop, for each seed."""
    runs = [run(name, method, schedule, lr, stops, seed) for seed in SEEDS]
    return [[losses.test for losses in at_stop] for at_stop in zip(*runs, strict=True)]


def cell(values: list[float]) -> str:
    if not math.isfinite(sum(values)):
        return "diverges"
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def anytime_rows() -> Iterator[list[str]]:
    name = "characters"
    steps = TASKS[name]().steps
    stops = (steps // 4, steps // 2, steps)

    def one_run(label: str, method: str, schedule: str, lr: float) -> list[str]:
        return [label, *map(cell, test_losses(name, method, schedule, lr, stops)), f"{lr:g}"]

    for method in ("AdamW", "Muon"):
        tuned = {stop: best_step_size(name, method, "cosine", (stop,)) for stop in stops}
        cells = [cell(test_losses(name, method, "cosine", lr, (stop,))[0]) for stop, lr in tuned.items()]
        yield [f"{method}, a cosine run for each length", *cells, ", ".join(f"{lr:g}" for lr in tuned.values())]
        lr = best_step_size(name, method, "averaged", stops)
        yield one_run(f"{method}, constant, `PostHocAveraging`", method, "averaged", lr)
    lr = best_step_size(name, "Schedule-Free", "constant", stops)
    yield one_run("Schedule-Free AdamW", "Schedule-Free", "constant", lr)
    cells = [cell(test_losses(name, "Prodigy", "cosine", 1, (stop,))[0]) for stop in stops]
    yield ["Prodigy, a cosine run for each length", *cells, "untuned"]
    yield [*one_run("`AutoSGD`", "AutoSGD", "none", 1)[:-1], "untuned"]


def fine_tuning_row(name: str) -> list[str]:
    """Schedule-Free takes AdamW's best step size. The gain is the fall in test loss, as a share of AdamW's."""
    stops = (TASKS[name]().steps,)
    lr = best_step_size(name, "AdamW", "cosine", stops)
    before = statistics.fmean(test_losses(name, "AdamW", "none", lr, (0,))[0])
    peer = test_losses(name, "AdamW", "cosine", lr, stops)[0]
    row = [name, f"{before:.3f}", f"{cell(peer)} (lr {lr:g})"]
    for contender in [("AutoSGD", "none", 1), ("Schedule-Free", "constant", lr), ("Prodigy", "cosine", 1)]:
        losses = test_losses(name, *contender, stops)[0]
        gain = (before - statistics.fmean(losses)) / (before - statistics.fmean(peer))
        row.append(f"{cell(losses)} ({gain:.0%})")
    return row


def main() -> None:
    packages = ["torch", "prodigyopt", "schedulefree", "transformers", "peft", "timm"]
    parts = chosen_parts(__doc__, ["anytime", "fine-tuning"], packages)
    warnings.filterwarnings("ignore", "BatchNorm")  # `run` refreshes it in one way for every optimizer.
    torch.set_flush_denormal(True)  # Runs at bad step sizes would crawl through subnormal numbers.
    if "anytime" in parts:
        header = ["Training", "A quarter", "A half", "The end", "Step size"]
        print_table("Test loss of a character transformer", header, anytime_rows())
    if "fine-tuning" in parts:
        header = ["Model", "Before", "AdamW", "`AutoSGD`", "Schedule-Free AdamW", "Prodigy"]
        print_table("Test loss after 100 steps", header, map(fine_tuning_row, list(TASKS)[1:]))


if __name__ == "__main__":
    main()
