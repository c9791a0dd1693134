"""Train a small transformer once, at a constant step, and get a good model at every stop.

At each stop `PostHocAveraging` picks the length of its average on validation text. Beside it are three runs with cosine
decay from the same step size, each planned for one stop. The text is Python's language reference.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler

from torchstoch import cli, plots
from torchstoch.optim import PostHocAveraging

CONTEXT = 32
WIDTH = 48
HEADS = 3
BATCH_SIZE = 12
HELD_OUT_WINDOWS = 256
STEP_SIZE = 0.01
WARMUP = 20
STOPS = 8
PLANNED_STOPS = (2, 4, 8)  # A quarter, a half and the end.

Curves = dict[str, list[Any]]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        queries, keys, values = self.attend(states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.mix(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Transformer(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbols, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, symbols))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.symbols(tokens) + self.positions))


def manual() -> str:
    """Return the language reference that comes with Python, with each paragraph once and in random order."""
    paragraphs = sorted({" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")})
    order = torch.randperm(len(paragraphs), generator=torch.Generator().manual_seed(0))
    return "\n".join(paragraphs[index] for index in order)


@dataclass
class Text:
    """Windows of tokens, each of shape (windows, CONTEXT + 1). The held-out ones come from the last tenth."""

    training: Tensor
    validation: Tensor
    test: Tensor

    @classmethod
    def split(cls, tokens: Tensor, held_out: int) -> "Text":
        parts = tokens.tensor_split([len(tokens) * 18 // 20, len(tokens) * 19 // 20])
        training, *others = (part.unfold(0, CONTEXT + 1, 1) for part in parts)
        return cls(training, *(each[torch.linspace(0, len(each) - 1, held_out).long()] for each in others))


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    return cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, text: Text, schedulers: list[LRScheduler], stops: list[int]) -> Iterator[int]:
    """Train up to the last of `stops`, and pause at each."""
    optimizer = schedulers[0].optimizer
    for step in cli.progress(range(1, stops[-1] + 1), "steps"):
        optimizer.zero_grad()
        loss_of(model, text.training[torch.randint(len(text.training), (BATCH_SIZE,))]).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        if step in stops:
            yield step


def averaged_run(model: nn.Module, text: Text, stops: list[int], folder: str) -> Curves:
    adam = torch.optim.AdamW(model.parameters(), STEP_SIZE)
    optimizer = PostHocAveraging(adam, folder=folder, snapshot_every=max(1, stops[0] // 4))
    curves: Curves = {"step": stops, "iterate": [], "average": [], "length": [], "length_scores": []}
    for _ in train(model, text, [LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP)], stops):
        curves["iterate"].append(loss_of(model, text.test).item())
        curves["length"].append(optimizer.choose_length(partial(loss_of, model, text.validation), progress=False))
        curves["length_scores"].append(list(optimizer.length_scores.items()))
        with optimizer.averaged():
            curves["average"].append(loss_of(model, text.test).item())
    return curves


def cosine_run(model: nn.Module, text: Text, stops: list[int]) -> Curves:
    optimizer = torch.optim.AdamW(model.parameters(), STEP_SIZE)
    schedulers = [LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP), CosineAnnealingLR(optimizer, stops[-1])]
    return {"step": stops, "iterate": [loss_of(model, text.test).item() for _ in train(model, text, schedulers, stops)]}


def draw(averaged: Curves, cosines: list[Curves]) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    by_length, by_stop = figure.subplots(1, 2)
    by_stop.plot(averaged["step"], averaged["iterate"], c="gray", label="constant step, the iterate")
    by_stop.plot(averaged["step"], averaged["average"], "k.-", label="the same run, its best average")
    for color, (stop, cosine) in enumerate(zip(PLANNED_STOPS, cosines, strict=True)):
        steps = cosine["step"][-1]
        (_, iterate), *scores = averaged["length_scores"][stop - 1]
        best = min(scores, key=lambda pair: pair[1])
        by_length.semilogx(*zip(*scores, strict=True), f"C{color}.-")
        by_length.plot(*best, f"C{color}*", markersize=14)
        by_length.annotate(f"after {steps:,} steps", best, (0, -18), textcoords="offset points", ha="center")
        by_length.axhline(iterate, c=f"C{color}", ls=":")
        label = f"cosine decay over {steps:,} steps"
        by_stop.plot(cosine["step"], cosine["iterate"], f"C{color}o--", markevery=[-1], label=label)
    by_length.set(title="The length of the average (dotted: none)", xlabel="length, as a fraction of the run")
    by_length.set(ylabel="validation loss, nats a character", ymargin=0.1)
    by_stop.set(title="The stopping time", xlabel="steps", ylabel="test loss, nats a character")
    by_stop.legend()
    for axes in (by_length, by_stop):
        axes.grid(alpha=0.3)
    return figure


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("anytime", __doc__)
    parser.add_argument("--steps", type=cli.count(10 * STOPS), default=1000, help="steps in the longest run")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    symbols, tokens = torch.tensor(list(map(ord, manual()))).unique(return_inverse=True)
    text = Text.split(tokens.to(arguments.device), HELD_OUT_WINDOWS)
    stops = [arguments.steps * stop // STOPS for stop in range(1, STOPS + 1)]

    def new_model() -> nn.Module:
        torch.manual_seed(arguments.seed)  # Every run has the same start and the same batches.
        return Transformer(len(symbols)).to(arguments.device)

    with TemporaryDirectory(dir=arguments.out) as folder:
        averaged = averaged_run(new_model(), text, stops, folder)
    cosines = [cosine_run(new_model(), text, stops[:stop]) for stop in PLANNED_STOPS]
    plots.save(draw(averaged, cosines), arguments.out / "anytime.png")
    metrics = {"seconds": time.perf_counter() - started, "averaged": averaged, "cosines": cosines}
    cli.write_metrics(arguments.out, metrics)
    print("Test loss, in nats a character:")
    for stop, cosine in zip(PLANNED_STOPS, cosines, strict=True):
        at_stop = {name: curve[stop - 1] for name, curve in averaged.items()}
        print(
            f"  after {at_stop['step']:,} steps: iterate {at_stop['iterate']:.3f}; "
            f"average of length {at_stop['length']:.2g}, {at_stop['average']:.3f}; cosine {cosine['iterate'][-1]:.3f}"
        )
    print(f"The picture and the curves are in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
