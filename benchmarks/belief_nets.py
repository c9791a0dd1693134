"""A Gibbs sweep of a sigmoid belief net, and a long run of a deep belief net. About 25 minutes on two cores.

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


def deep_rows(images: Tensor, test: Tensor, unit: float) -> Iterator[list[str]]:
    torch.manual_seed(0)
    dbn, train = DBN([784, 700, 1000]), partial(fit, weight_decay=3e-5, **QUIET)
    score = partial(log_likelihood, data=test, **QUIET)
    spent = seconds(partial(train, dbn, images, epochs=120, joint_epochs=0, lr=0.02))
    yield ["after pre-training", f"{spent / unit:.0f}", str(score(dbn, samples=100))]
    spent += seconds(partial(train, dbn, images, joint_epochs=50, epochs=0, joint_lr=0.008, posterior_draws=6))
    yield ["after joint training", f"{spent / unit:.0f}", str(score(dbn))]
    yield ["the same, by reverse AIS", "", str(score(dbn, method="reverse"))]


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
    unit = median_seconds({"E": partial(BernoulliRBM(500, batch_size=100, n_iter=1).fit, bits.numpy())}, 1)["E"]
    print(f"E is {unit:.2f} s")
    if "sweep" in parts:
        header = ["Back end", "Seconds", "E", "Relative time", "Peak GB so far"]
        print_table("A Gibbs sweep of 784-200 on 60,000 digits", header, sweep_rows(bits, unit))
    if "deep" in parts:
        print_table("DBN 784-700-1000", ["Model", "Training E", "Test log-likelihood"], deep_rows(images, test, unit))
    if "estimates" in parts:
        print_table("Estimates of one likelihood", ["Settings", "Seconds", "Estimate"], estimate_rows(test))


if __name__ == "__main__":
    main()
