"""Sample the weights of a sigmoid belief net on MNIST by Pólya-Gamma Gibbs sweeps, and measure its likelihood.

This is the net of Gan, Henao, Carlson and Carin (2015), on all 60,000 digits. It takes about ten minutes on two cores.
"""

import time

import torch

import torchstoch
from torchstoch import cli, datasets, plots
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import SigmoidBeliefNet
from torchstoch.training import fit

CHECKPOINT = "sampling.checkpoint"
PICTURES = 200


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("mnist-sbn", __doc__)
    add = parser.add_argument
    add("--hidden", type=cli.count(1), nargs="+", default=[200, 200], help="units in each hidden layer")
    add("--epochs", type=cli.count(1), default=60, help="sweeps for each layer, and then for all together")
    add("--rows", type=cli.count(2), default=60_000, help="training digits")
    add("--test-rows", type=cli.count(1), default=10_000, help="test digits")
    add("--ais-steps", type=cli.count(1), default=300, help="temperatures; more give a higher, truer likelihood")
    cli.add_resume_flags(parser)
    arguments = parser.parse_args()
    out = arguments.out
    seed = arguments.seed
    cli.check_earlier_run(arguments, [CHECKPOINT])
    train = datasets.binarize(datasets.mnist(train=True)[0][: arguments.rows], seed=1)
    test = datasets.binarize(datasets.mnist(train=False)[0], seed=0)[: arguments.test_rows]

    cli.forget_earlier_run(arguments, [CHECKPOINT])
    torch.manual_seed(seed)
    net = SigmoidBeliefNet([784, *arguments.hidden]).to(arguments.device)
    begun = time.perf_counter()
    history = fit(net, train, epochs=arguments.epochs, seed=seed, checkpoint=out / CHECKPOINT)
    started -= max(0, history[-1]["seconds"] - (time.perf_counter() - begun))  # What a checkpoint held counts too.
    if not cli.is_leader():
        return
    torchstoch.save(net, out / "model.pt")
    estimate = log_likelihood(net, test, steps=arguments.ais_steps, seed=seed)

    torch.manual_seed(seed)
    busiest = net.get_buffer("generative.0.input_rate").argsort(descending=True)[:PICTURES]
    features = net.get_parameter("generative.0.weight").T[busiest]
    errors = net.get_buffer("generative.0.weight_sd").T[busiest]
    figures = {
        "data": plots.images(train[:PICTURES], title="Training data"),
        "features": plots.images(features, signed=True, title="First-layer features: posterior means, busiest first"),
        "uncertainty": plots.images(errors / errors.amax(1, keepdim=True).clamp(min=1e-9), title="Their posterior sd"),
        "samples": plots.images(net.sample(PICTURES, probabilities=True), title="Samples, each from one pass down"),
        "training": plots.history(history),
    }
    for name, figure in figures.items():
        plots.save(figure, out / f"{name}.png")
    metrics = {
        "test_log_likelihood": estimate.value,
        "test_log_likelihood_stderr": estimate.stderr,
        "test_lower_bound": estimate.bound,
        "units_in_use": net.units_in_use(),
        "seconds": (seconds := time.perf_counter() - started),
        "training_seconds": history[-1]["seconds"],
        "sizes": net.sizes,
        "training_rows": len(train),
        "test_rows": len(test),
        "history": history,
    }
    cli.write_metrics(out, metrics)
    print(f"Test log-likelihood {estimate}, with {net.units_in_use()} of {arguments.hidden} hidden units in use.")
    print(f"{seconds:.0f} s in all. The model, metrics and pictures are in {out}")


if __name__ == "__main__":
    cli.run(main)
