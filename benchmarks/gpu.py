"""Each path that passes `check-gpu` beside a plain loop of the same algorithm, and what rounding the weights costs.

The parts "steps" and "time" need a GPU. "rounding" runs on a CPU too.
"""

import copy
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from report import chosen_parts, median_seconds, print_table, seconds
from torch import Tensor

from torchstoch import cli, datasets
from torchstoch._gpu_check.timing import Size, training_block
from torchstoch._kernels.belief_nets import verdicts
from torchstoch._kernels.belief_nets.replay import LONGEST, capturing_after
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import fit

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SWEEPS = 10
PUBLISHED = -86.34


def finished(work: Callable[[], object], times: int = 1) -> Callable[[], None]:
    def run() -> None:
        for _ in range(times):
            work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run


def plain_step(visible: int, hidden: int, batch: int, compiled: bool = False) -> Callable[[], None]:
    """One step of PCD as one would write it in PyTorch, with the same rule but no centering."""
    data = torch.rand(4 * batch, visible, device=DEVICE) / 4
    rows = torch.randperm(len(data), device=DEVICE)[:batch]
    parameters = [0.01 * torch.randn(shape, device=DEVICE) for shape in [(hidden, visible), (hidden,), (visible,)]]
    squares = [torch.ones_like(parameter) for parameter in parameters]
    chains = torch.zeros(batch, hidden, device=DEVICE)
    weight, hidden_bias, visible_bias = parameters

    def step() -> None:
        bits = data[rows].bernoulli()
        latents = chains
        for _ in range(SWEEPS):
            negatives = torch.addmm(visible_bias, latents, weight).sigmoid().bernoulli()
            probabilities = torch.addmm(hidden_bias, negatives, weight.T).sigmoid()
            latents = probabilities.bernoulli()
        chains.copy_(latents)
        errors = torch.cat([-torch.addmm(hidden_bias, bits, weight.T).sigmoid(), probabilities]) / batch
        gradients = [errors.T @ torch.cat([bits, negatives]), errors.sum(0), negatives.mean(0) - bits.mean(0)]
        for parameter, square, gradient in zip(parameters, squares, gradients, strict=True):
            parameter.addcdiv_(gradient, square.lerp_(gradient.square() + 1e-5, 1e-3).sqrt(), value=-1e-3)

    if not compiled:
        return step
    # Without fixed addresses, a step that changes its state in place would get no graph.
    for tensor in [data, rows, chains, *parameters, *squares]:
        torch._dynamo.mark_static_address(tensor)
    return torch.compile(step, mode="reduce-overhead", dynamic=False)


def step_rows(size: Size, blocks: int) -> Iterator[list[str]]:
    torch.set_float32_matmul_precision("high")  # TF32.
    half = torch.randn(4096, 4096, device=DEVICE, dtype=torch.float16)
    steps = blocks * LONGEST
    contenders = {
        "a plain loop": finished(plain_step(*size), steps),
        'torch.compile(mode="reduce-overhead")': finished(plain_step(*size, compiled=True), steps),
        **{name: finished(training_block(name, DEVICE, size), blocks) for name in proven_paths()},
        "product": finished(lambda: half @ half, steps),
    }
    with capturing_after({LONGEST: 1}):
        measured = median_seconds(contenders, rounds=5)
    torch.set_float32_matmul_precision("highest")
    best_rate = len(half) ** 3 / measured.pop("product")
    has_no_graph = bool(torch._dynamo.utils.counters["inductor"].pop("cudagraph_skips", 0))
    for name, time in measured.items():
        share = (2 * SWEEPS + 3) * math.prod(size) / time / best_rate
        note = ", with no graph" * (has_no_graph and "compile" in name)
        gain = measured["a plain loop"] / time
        yield [str(size), name + note, f"{1e6 * time / steps:,.0f}", f"{gain:.1f}x", f"{share:.0%}"]


def proven_paths() -> list[str]:
    return verdicts.fastest_first(verdicts.recorded(DEVICE))


def trained(images: Tensor, **settings: object) -> tuple[RBM, float]:
    torch.manual_seed(0)
    rbm = RBM(784, 500, device=DEVICE)
    return rbm, seconds(finished(partial(fit, rbm, images, seed=0, progress=False, **settings)))


def time_rows(images: Tensor, test: Tensor) -> Iterator[list[str]]:
    """The shortest of several schedules that passes the published figure on validation digits, compiled before."""
    validation = datasets.binarize(images[-5000:], seed=0)
    score = partial(log_likelihood, seed=0, progress=False, chains=1024, steps=5000, backend="torch")
    for backend in proven_paths():
        trained(images, epochs=1, backend=backend)
        for epochs in (10, 14, 20, 28, 40):
            if score(trained(images[:-5000], epochs=epochs, backend=backend)[0], validation).value > PUBLISHED:
                break
        rbm, time = trained(images, epochs=epochs, backend=backend)
        yield [backend, str(epochs), f"{time:.2f}", str(score(rbm, test))]


def rounding_rows(images: Tensor, test: Tensor) -> Iterator[list[str]]:
    """log P(v) changes by −ΔF(v) − log E[exp(−ΔF)], where the mean is over samples of the unrounded model."""
    rbm = trained(images)[0].requires_grad_(False)
    samples, rbm = rbm.gibbs(test, 1000), rbm.double()
    for dtype in (torch.float16, torch.bfloat16):
        rounded = copy.deepcopy(rbm)
        rounded.weight.copy_(rbm.weight.to(dtype))
        on_test, on_samples = (rbm.free_energy(rows) - rounded.free_energy(rows) for rows in (test, samples))
        changes = (on_test - on_samples.exp().mean().log()).tolist()
        stderr = (on_test.var() / len(test) + on_samples.var() / len(samples)).sqrt()
        yield [str(dtype), f"{statistics.fmean(changes):.5f} ± {stderr:.5f}", f"{statistics.stdev(changes):.4f}"]


def main() -> None:
    parts = chosen_parts(__doc__, ["steps", "time", "rounding"], ["torch"])
    if DEVICE.type == "cuda":
        print(torch.cuda.get_device_name())
        cli.prepare_gpu(DEVICE)
    elif parts != ["rounding"]:
        sys.exit("error: PyTorch finds no CUDA GPU; without one, only --parts rounding runs")
    images, test = datasets.mnist(train=True)[0].to(DEVICE), datasets.binarize(datasets.mnist(train=False)[0], seed=0)
    if "steps" in parts:
        header = ["Size", "Contender", "Microseconds", "Against the plain loop", "Share of the float16 matrix rate"]
        cases = [(Size(784, 500, 100), 10), (Size(4096, 4096, 4096), 1)]
        print_table("A step of PCD-10", header, (row for case in cases for row in step_rows(*case)))
    if "time" in parts:
        header = ["Back end", "Epochs", "Seconds", "Test log-likelihood"]
        print_table(f"Time to {PUBLISHED} nats", header, time_rows(images, test))
    if "rounding" in parts:
        header = ["Weights rounded to", "Change of the test log-likelihood", "Spread over digits"]
        print_table("Rounding the weights of the default RBM, in nats", header, rounding_rows(images, test))


if __name__ == "__main__":
    main()
