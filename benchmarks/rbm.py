"""RBMs and the default recipe, beside scikit-learn, learnergy and rbms. Takes about 20 minutes on two cores.

Times are also given in E, the fastest scikit-learn epoch of this run (784 x 500, batch 100, float32).
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from rbm_peers import BATCH, HIDDEN, Learnergy, Rbms, ScikitLearn
from release import latest_release, unpacked_release
from report import chosen_parts, median_seconds, print_table, seconds
from threadpoolctl import threadpool_limits
from torch import Tensor
from torchstoch_recipes.mnist_dbn import OPTIMIZERS

import torchstoch
from torchstoch import datasets
from torchstoch._kernels.belief_nets.cpu import gradients, learners, sampling
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM, ContrastiveDivergence
from torchstoch.optim import DecayingSGD, PolyakAveraging
from torchstoch.training import PCD, fit
from torchstoch.training._trainer import Trainer

LONG_RUN = {"epochs": 300, "lr": 0.02, "weight_decay": 3e-5}
SHORT_RUN = {"epochs": 14, "gibbs_steps": 2, "lr": 0.03, "weight_decay": 1e-5}
RELEASED_SHORT_RUN = {"epochs": 15, "lr": 0.03}
PEER_BUDGET = 10  # In E.
PEER_SETTINGS = {
    ScikitLearn: [{"lr": 0.01}, {"lr": 0.03}, {"lr": 0.1}],
    Learnergy: [{"lr": 0.1, "steps": 1}, {"lr": 0.1, "steps": 5}, {"lr": 0.3, "steps": 5}],
    Rbms: [{"lr": 0.03, "steps": 1}, {"lr": 0.1, "steps": 1}, {"lr": 0.1, "steps": 5}],
}


def measure_epochs(bits: Tensor, with_all_peers: bool) -> float:
    """Print the time of one epoch of each library, from a new model, and return E."""

    def on_one_thread() -> None:
        with threadpool_limits(1):
            ScikitLearn(bits).epoch()

    def ours(backend: str) -> None:
        fit(RBM(784, HIDDEN), bits, epochs=1, gibbs_steps=1, batch_size=BATCH, progress=False, backend=backend)

    contenders = {"scikit-learn": lambda: ScikitLearn(bits).epoch(), "torchstoch": lambda: ours("auto")}
    if with_all_peers:
        contenders |= {
            "scikit-learn, one thread": on_one_thread,
            "scikit-learn, CSR input": lambda: ScikitLearn(bits, sparse=True).epoch(),
            "learnergy (CD-1)": lambda: Learnergy(bits).epoch(),
            "rbms": lambda: Rbms(bits).epoch(),
            'torchstoch, backend="torch"': lambda: ours("torch"),
        }
    times = median_seconds(contenders, rounds=3)
    unit = min(time for name, time in times.items() if name.startswith("scikit-learn"))
    rows = [(name, f"{times[name]:.2f}", f"{unit / times[name]:.1f}x") for name in sorted(times, key=times.get)]
    print_table("One epoch of PCD-1", ["Library", "Seconds", "Speed against scikit-learn"], rows)
    return unit


def pcd_epoch(bits: Tensor) -> None:
    trainer = PCD(RBM(784, HIDDEN), gibbs_steps=1)
    for rows in torch.randperm(len(bits)).split(BATCH):
        trainer.step(bits.index_select(0, rows))


def loss_epoch(bits: Tensor) -> None:
    rbm = RBM(784, HIDDEN)
    rbm.visible_bias.data = bits[:1000].mean(0).logit(1e-3)
    loss = ContrastiveDivergence(rbm, persistent=True)
    optimizer = PolyakAveraging(DecayingSGD(rbm.parameters(), lr=0.05, power=0), eta=8)
    for rows in torch.randperm(len(bits)).split(BATCH):
        optimizer.zero_grad()
        loss(bits.index_select(0, rows)).backward()
        optimizer.step()


def loop_rows(bits: Tensor) -> Iterator[list[str]]:
    """The three ways to train, beside `fit` of the release."""
    settings = {"epochs": 1, "gibbs_steps": 1, "batch_size": BATCH, "progress": False}
    with latest_release("bits = datasets.binarize(datasets.mnist(train=True)[0], seed=0)") as run:
        contenders = {
            "scikit-learn": lambda: ScikitLearn(bits).epoch(),
            "`fit` of the release": lambda: run(f"fit(RBM(784, {HIDDEN}), bits, **{settings})"),
            "`fit`": lambda: fit(RBM(784, HIDDEN), bits, **settings),
            "A loop over `PCD`": lambda: pcd_epoch(bits),
            "`ContrastiveDivergence` with `PolyakAveraging(DecayingSGD)`": lambda: loss_epoch(bits),
        }
        times = median_seconds(contenders, rounds=9)
    for name, time in times.items():
        yield [name, f"{time:.2f}", f"{times['scikit-learn'] / time:.1f}x"]


def optimizer_rows(images: Tensor, test: Tensor) -> Iterator[list[str]]:
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(0)
        rbm = RBM(784, 200)
        fit(rbm, images, optimizer=make, seed=0, progress=False)
        yield [name, *scores(rbm, test)]


def density_rows() -> Iterator[list[str]]:
    """The sparse kernels against PyTorch's dense products, as more of the units are on."""
    for density in (0.1, 0.5, 0.9):
        rbm = RBM(784, HIDDEN).requires_grad_(False)
        rbm.weight *= 0.01
        for bias in (rbm.visible_bias, rbm.hidden_bias):
            bias.fill_(np.log(density / (1 - density)))
        sweeps = {
            backend: lambda backend=backend, rbm=rbm: rbm.gibbs(torch.zeros(BATCH, 784), 200, backend=backend)
            for backend in ("numba", "torch")
        }
        yield [f"{density:.0%}", *(f"{time / 200 * 1e6:.0f}" for time in median_seconds(sweeps, rounds=3).values())]


def gaussian_rows(images: Tensor) -> Iterator[list[str]]:
    def epoch(backend: str) -> None:
        rbm = RBM(784, HIDDEN, visible="gaussian")
        fit(rbm, images, epochs=1, gibbs_steps=1, batch_size=BATCH, progress=False, backend=backend)

    times = median_seconds({backend: partial(epoch, backend) for backend in ("numba", "torch")}, rounds=3)
    for backend, time in times.items():
        yield [backend, f"{time:.2f}", f"{times['torch'] / time:.1f}x"]


def profile_rows(images: Tensor) -> Iterator[list[str]]:
    """Where a step of `fit` spends its time. Outside the kernels, the interpreter runs alone."""
    kernels = {"draw": sampling, "alternate": sampling, "compare": gradients, "descend": learners._Learner}
    spent: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = perf_counter()
            result = function(*arguments)
            spent[name] += perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for name, owner in (kernels | {"run_block": Trainer}).items():
            stack.enter_context(patch.object(owner, name, timed(name, getattr(owner, name))))
        for settings in ({"epochs": 3, "gibbs_steps": 1, "batch_size": BATCH}, {"epochs": 5}):
            spent.clear()
            whole = seconds(partial(fit, RBM(784, HIDDEN), images, progress=False, **settings))
            in_steps = spent.pop("run_block")
            parts = [*(spent[name] for name in kernels), in_steps - spent.total(), whole - in_steps]
            yield [str(settings), f"{whole:.2f}", *(f"{part / whole:.0%}" for part in parts)]


def scores(rbm: RBM, test: Tensor, steps: int = 10_000) -> list[str]:
    estimates = [log_likelihood(rbm, test, method=m, steps=steps, seed=0, progress=False) for m in ("ais", "reverse")]
    return [f"{estimate.value:.2f} ± {estimate.stderr:.2f}" for estimate in estimates]


def our_row(images: Tensor, test: Tensor, unit: float, seed: int, ais_steps: int, **settings: float) -> list[str]:
    torch.manual_seed(seed)
    rbm = RBM(784, HIDDEN)
    time = seconds(lambda: fit(rbm, images, seed=seed, progress=False, **settings))
    return [f"torchstoch, {settings or 'defaults'}, seed {seed}", f"{time / unit:.1f}", *scores(rbm, test, ais_steps)]


def short_rows(images: Tensor, test: Tensor, unit: float) -> Iterator[list[str]]:
    """The shortest runs that reach about −86.34, in turns with the release, over three seeds."""
    times: dict[str, list[float]] = {"the release": [], "now": []}
    values: dict[str, list[str]] = {name: [] for name in times}
    warm_up = f"fit(RBM(784, {HIDDEN}), images, epochs=1, progress=False)"
    setup = f"import torch, torchstoch; images = datasets.mnist(train=True)[0]; {warm_up}"
    with latest_release(setup) as run, tempfile.TemporaryDirectory() as folder:
        for seed in range(3):
            run(f"torch.manual_seed({seed}); rbm = RBM(784, {HIDDEN})")
            line = f"fit(rbm, images, seed={seed}, progress=False, **{RELEASED_SHORT_RUN})"
            times["the release"].append(seconds(partial(run, line)))
            run(f"torchstoch.save(rbm, {str(path := Path(folder, 'rbm.pt'))!r})")
            torch.manual_seed(seed)
            rbm = RBM(784, HIDDEN)
            times["now"].append(seconds(partial(fit, rbm, images, seed=seed, progress=False, **SHORT_RUN)))
            for name, model in zip(values, (torchstoch.load(path), rbm), strict=True):
                estimate = log_likelihood(model, test, seed=0, progress=False)
                values[name].append(f"{estimate.value:.2f} ± {estimate.stderr:.2f}")
    for name, settings in zip(times, (RELEASED_SHORT_RUN, SHORT_RUN), strict=True):
        time = float(np.median(times[name]))
        yield [f"{name}, {settings}", f"{time:.1f}", f"{time / unit:.2f}", "; ".join(values[name])]


def peer_row(peer: type, images: Tensor, test: Tensor, unit: float) -> list[str]:
    """The peer's best of several settings, chosen on 5,000 digits that it does not train on."""
    validation, results = datasets.binarize(images[-5000:], seed=0), []
    for settings in PEER_SETTINGS[peer]:
        torch.manual_seed(0)
        bits, time = datasets.binarize(images[:-5000]), 0.0
        trainer = peer(bits, **settings)
        while time < PEER_BUDGET * unit:
            time += seconds(trainer.epoch)
            bits.copy_(datasets.binarize(images[:-5000]))  # Fresh bits each epoch, off the clock.
        rbm = trainer.model()
        score = log_likelihood(rbm, validation, steps=2000, seed=0, progress=False).value
        results.append((score, settings, time, rbm))
    _, settings, time, rbm = max(results, key=lambda result: result[0])
    return [f"{peer.__name__}, {settings}", f"{time / unit:.1f}", *scores(rbm, test)]


def recipe_row(label: str, unit: float, *flags: str, **where: Any) -> list[str]:
    """Run the recipe as a user would, in a process of its own."""
    # A child's peak memory counts that of the process that started it, so a small one stands between.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    with tempfile.TemporaryDirectory() as out:
        recipe = [sys.executable, "-m", "torchstoch", "mnist-dbn", "--device", "cpu", "--out", out, *flags]
        output = []
        time = seconds(
            lambda: output.append(subprocess.check_output([sys.executable, "-c", launcher, *recipe], **where))
        )
        metrics = json.loads(Path(out, "metrics.json").read_text())
    peak = int(output[0].split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    likelihoods = [metrics[f"{stage}test_log_likelihood"] for stage in ("pretrained_", "")]
    measured = [f"{time:.0f}", f"{time / unit:.1f}", f"{metrics['training_seconds']:.1f}", f"{peak / 1e9:.2f}"]
    return [label, *measured, *(f"{value:.2f}" for value in [*likelihoods, metrics["test_lower_bound"]])]


def recipe_rows(unit: float) -> Iterator[list[str]]:
    """The recipe and that of the release take turns, after a short run of each has compiled its kernels."""
    with unpacked_release() as (folder, environment):
        places = {"the release": {"cwd": folder, "env": environment}, "now": {}}
        for name, where in places.items():
            recipe_row(name, unit, "--epochs", "1", "--hidden", "40", "40", "40", **where)
        for seed in range(2):
            for name, where in places.items():
                yield recipe_row(f"{name}, seed {seed}", unit, "--seed", str(seed), **where)


def growth_rows(images: Tensor, test: Tensor, unit: float) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/test.npy", test[:1000].numpy())
        for copies in (1, 10):
            np.save(f"{folder}/train.npy", np.tile(images.numpy(), (copies, 1)))
            label = f"--epochs 2 on {copies * len(images):,} rows ({copies * images.nbytes / 1e9:.2f} GB)"
            files = ["--data", f"{folder}/train.npy", "--test-data", f"{folder}/test.npy"]
            yield recipe_row(label, unit, "--epochs", "2", *files)


def main() -> None:
    packages = ["torch", "numba", "scikit-learn", "learnergy", "rbms"]
    without_unit = ["loops", "optimizers", "density", "gaussian", "profile"]
    names = ["epoch", *without_unit, "defaults", "short", "long", "peers", "recipe", "growth"]
    parts = chosen_parts(__doc__, names, packages)
    warnings.simplefilter("always", UserWarning)
    os.environ["TQDM_DISABLE"] = "1"
    images, test = datasets.mnist(train=True)[0], datasets.binarize(datasets.mnist(train=False)[0], seed=0)
    needs_unit = set(parts) - set(without_unit)
    unit = measure_epochs(datasets.binarize(images, seed=0), "epoch" in parts) if needs_unit else math.nan

    def likelihood_rows() -> Iterator[list[str]]:
        if "defaults" in parts:
            yield from (our_row(images, test, unit, seed, 10_000) for seed in range(3))
        if "long" in parts:
            yield our_row(images, test, unit, 0, 50_000, **LONG_RUN)
        if "peers" in parts:
            yield from (peer_row(peer, images, test, unit) for peer in PEER_SETTINGS)

    if "loops" in parts:
        header = ["Trainer", "Seconds", "Speed against scikit-learn"]
        print_table("One epoch, by each way to train", header, loop_rows(datasets.binarize(images, seed=0)))
    if "optimizers" in parts:
        print_table("784 x 200 by each optimizer", ["Optimizer", "AIS", "Reverse AIS"], optimizer_rows(images, test))
    if "density" in parts:
        print_table("Microseconds for a sweep of 100 chains", ["Units on", "numba", "torch"], density_rows())
    if "gaussian" in parts:
        print_table("One epoch with Gaussian units", ["Back end", "Seconds", "Speed"], gaussian_rows(images))
    if "profile" in parts:
        header = ["Settings", "Seconds", "Data's bits", "Sweeps", "Errors", "Update", "Between kernels", "Not steps"]
        print_table("Where the time of `fit` goes", header, profile_rows(images))
    if {"defaults", "long", "peers"} & set(parts):
        print_table("Test log-likelihood", ["Training", "Time in E", "AIS", "Reverse AIS"], likelihood_rows())
    if "short" in parts:
        header = ["Training", "Seconds", "In E", "AIS on each seed"]
        print_table("The time to the published figure", header, short_rows(images, test, unit))
    header = ["Run", "Seconds", "In E", "Training seconds", "Peak GB", "Pre-trained", "Joint", "Joint, bound"]
    if "recipe" in parts:
        print_table("The recipe", header, recipe_rows(unit))
    if "growth" in parts:
        print_table("The recipe on more rows", header, growth_rows(images, test, unit))


if __name__ == "__main__":
    main()
