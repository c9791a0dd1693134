"""A Gibbs sweep of a sigmoid belief net, and a long run of a deep belief net. About 40 minutes on two cores.

The part `estimates` scores the net of `make mnist`, so run that first.
"""

import resource
from collections.abc import Iterator
from functools import partial
from time import perf_counter

import torch
from report import chosen_parts, median_seconds, print_table, seconds
from sklearn.neural_network import BernoulliRBM
from torch import Tensor

import torchstoch
from torchstoch import datasets
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, SigmoidBeliefNet
from torchstoch.training import fit
from torchstoch.training._sbn.chain import Chain
from torchstoch.training._sbn.conditionals import LayerDraw

RECIPE_MODEL = "runs/mnist-dbn/model.pt"
QUIET = {"seed": 0, "progress": False}
# These lie between the best settings of shorter runs, which were scored on 5,000 validation digits.
DEEP_SIZES = [784, 1200, 1000]
DEEP_RUN = {
    "after pre-training": {"epochs": 110, "joint_epochs": 0, "lr": 0.014, "weight_decay": 8e-5},
    "after joint training": {
        "epochs": 0,
        "joint_epochs": 55,
        "joint_lr": 0.004,
        "gibbs_steps": 4,
        "posterior_draws": 4,
        "weight_decay": 2e-4,
    },
}


def sweep_rows(bits: Tensor, unit: float) -> Iterator[list[str]]:
    """Both start from one net, trained until its hidden units are about as dense as they will be."""
    torch.manual_seed(0)
    fit(net := SigmoidBeliefNet([784, 200]), bits, epochs=20, joint_epochs=0, **QUIET)
    layer, compiled, times = net.generative[0], net._backend("numba"), {}
    start = Chain.start(compiled, compiled.draw(bits), [LayerDraw.at(layer.weight, layer.bias)], net.top_bias.detach())
    hidden = compiled.to_tensor(start.hidden[0], 200)
    for name in ("numba", "torch"):
        engine, weights = net._backend(name), [LayerDraw.at(layer.weight, layer.bias)]
        chain = Chain(engine, engine.draw(bits), weights, start.top_bias, [engine.draw(hidden)])
        times[name] = seconds(partial(chain.sweep, torch.Generator().manual_seed(0)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        yield [
            name,
            f"{times[name]:.1f}",
            f"{times[name] / unit:.1f}",
            f"{times[name] / times['numba']:.1f}",
            f"{peak:.1f}",
        ]


def epoch_seconds(bits: Tensor) -> float:
    return median_seconds({"E": partial(BernoulliRBM(500, batch_size=100, n_iter=1).fit, bits.numpy())}, 3)["E"]


def deep_rows(images: Tensor, bits: Tensor, test: Tensor, unit: float) -> Iterator[list[str]]:
    """A shared machine's speed drifts over so long a run, so E is timed again after each stage."""
    torch.manual_seed(0)
    dbn = DBN(DEEP_SIZES)
    spent = 0.0
    units = [unit]
    for name, settings in DEEP_RUN.items():
        spent += seconds(partial(fit, dbn, images, **settings, **QUIET))
        units.append(epoch_seconds(bits))
        log_z = log_partition(dbn, keep=True, **QUIET)
        estimate = log_likelihood(dbn, test, **QUIET)
        yield [name, f"{spent:.0f}", f"{spent / max(units):.0f} to {spent / min(units):.0f}", str(estimate)]
    reverse = log_partition(dbn, test, method="reverse", **QUIET)
    value = estimate.value + log_z.value - reverse.value
    yield ["the same, by reverse AIS", "", "", f"{value:.2f} ± {reverse.stderr:.2f}"]


def estimate_rows(test: Tensor) -> Iterator[list[str]]:
    """The net that `make mnist` has left, on 1,000 digits. All the estimates share one log Z."""
    dbn = torchstoch.load(RECIPE_MODEL)
    log_partition(dbn, keep=True, **QUIET)
    for settings in ({"samples": 500}, {"samples": 10_000}, {"latent_steps": 30}, {"latent_steps": 300}):
        start = perf_counter()
        estimate = log_likelihood(dbn, test[::10], **settings, **QUIET)
        yield [str(settings), f"{perf_counter() - start:.1f}", str(estimate)]


def main() -> None:
    parts = chosen_parts(__doc__, ["sweep", "deep", "estimates"], ["torch", "numba", "scikit-learn"])
    images, test = datasets.mnist(train=True)[0], datasets.binarize(datasets.mnist(train=False)[0], seed=0)
    bits = datasets.binarize(images, seed=0)
    unit = epoch_seconds(bits)
    print(f"E is {unit:.2f} s")
    if "sweep" in parts:
        header = ["Back end", "Seconds", "E", "Relative time", "Peak GB so far"]
        print_table("A Gibbs sweep of 784-200 on 60,000 digits", header, sweep_rows(bits, unit))
    if "deep" in parts:
        header = ["Model", "Training seconds", "In E", "Test log-likelihood"]
        print_table(f"DBN {DEEP_SIZES}", header, deep_rows(images, bits, test, unit))
    if "estimates" in parts:
        print_table("Estimates of one likelihood", ["Settings", "Seconds", "Estimate"], estimate_rows(test))


if __name__ == "__main__":
    main()
