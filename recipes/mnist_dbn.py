"""Train a deep belief net on MNIST, measure its likelihood, and draw its features and samples.

Each layer is first trained as an RBM, and then all are trained together, on latents that are picked by their importance
weights. After Ctrl-C or a kill, the same command with --resume goes on from the last checkpoint. Under torchrun, the
processes share the training.
"""

import argparse
import copy
import json
import math
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchstoch
from torchstoch import cli, datasets, plots
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN
from torchstoch.optim import AutoSGD, DecayingSGD, PolyakAveraging
from torchstoch.training import fit

NAMED_DATA = {"mnist": datasets.mnist, "fashion-mnist": datasets.fashion_mnist, "kmnist": datasets.kmnist}
OPTIMIZERS: dict[str, Any] = {
    "default": None,
    "sgd": lambda parameters: PolyakAveraging(DecayingSGD(parameters, lr=0.05, power=0), eta=8),
    "adam": lambda parameters: PolyakAveraging(torch.optim.Adam(parameters, lr=0.002), eta=8),
    "auto-sgd": AutoSGD,
}
CHECKPOINTS = ("pretraining.checkpoint", "joint.checkpoint")
# For the default optimizer and batch size, chosen on validation digits. Layers this narrow mix fast, so they gain more
# from long steps and many of them than from many sweeps. A `precision` is that of a normal prior on each weight.
TUNING: dict[str, Any] = {
    "layers": {"steps": 4560, "precision": 3.0, "lr": 0.08, "gibbs_steps": 2},
    "joint": {"share": 0.4, "precision": 1.2, "joint_lr": 0.015, "gibbs_steps": 2, "posterior_draws": 8},
}
BATCH_SIZE = 250
MOST_EPOCHS_WITH_A_PRIOR = 30  # A longer run can memorise its rows, so `fit` is left to search for the decay.
ROUGH_SCORES = 5
PICTURES = 200
SAMPLE_SWEEPS = 10_000
SAMPLES_TITLE = f"Samples, each annealed over {SAMPLE_SWEEPS:,} sweeps from a mean of the data"

History = list[dict[str, Any]]


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("mnist-dbn", __doc__)
    add = parser.add_argument
    add("--hidden", type=cli.count(1), nargs="+", default=[200, 200, 200], help="units in each hidden layer")
    add("--epochs", type=cli.count(1), help="passes for each layer; if not given, 19 on MNIST")
    add("--joint-epochs", type=cli.count(0), help="passes of joint training; if not given, 8 on MNIST")
    add("--data", default="mnist", help=f"{', '.join(NAMED_DATA)}, or an IDX or .npy file of images")
    add("--test-data", type=Path, help="a file of test images; otherwise a seventh of a --data file is held out")
    add("--batch-size", type=cli.count(1), help="rows in each step; if not given, 250 for the default optimizer")
    add("--optimizer", choices=OPTIMIZERS, default="default", help="the rule for every stage; each keeps an average")
    add("--backend", choices=["auto", "numba", "torch", "graphs", "triton"], default="auto", help="the kernels to use")
    cli.add_resume_flags(parser)
    return parser.parse_args()


def load_data(arguments: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Training and test images."""
    test = None if arguments.test_data is None else datasets.read(arguments.test_data)
    if arguments.data in NAMED_DATA:
        load = NAMED_DATA[arguments.data]
        return load(train=True)[0], load(train=False)[0] if test is None else test
    if not Path(arguments.data).is_file():
        raise ValueError(f"--data {arguments.data} is neither a file nor one of {', '.join(NAMED_DATA)}")
    images = datasets.read(arguments.data)
    if test is not None:
        return images, test
    if len(images) < 2:
        raise ValueError(f"--data {arguments.data} has one example, too few to hold any out; add --test-data")
    # The file may be sorted, so test rows are picked at random. Swapping them to the end spares a copy.
    count = min(max(len(images) // 7, 1), 10_000)
    picks = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:count]
    for end, pick in enumerate(picks.sort(descending=True).values.tolist(), 1):
        images[[pick, -end]] = images[[-end, pick]]
    return images[:-count], images[-count:]


def rough_likelihood(dbn: DBN, train: Tensor, epochs: int, seed: int, backend: str) -> Any:
    """Return a callback that adds a quick estimate of the likelihood to a few records of the history."""
    probe = datasets.binarize(train[:: len(train) // 500 + 1], seed=0)
    # The history has at most 100 records.
    spacing = math.ceil(epochs / 100) * math.ceil(min(epochs, 100) / ROUGH_SCORES)
    settings: dict[str, Any] = {"seed": seed, "backend": backend, "progress": False}

    def callback(record: dict[str, Any]) -> dict[str, float]:
        if record["epoch"] % spacing and record["epoch"] < epochs:
            return {}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It is known to be rough.
            estimate = log_likelihood(dbn, probe, chains=64, steps=1000, samples=50, **settings)
        return {"training log-likelihood (rough)": estimate.value}

    return callback


def tuning_of_run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the tuning with which this run began. It is kept beside the checkpoints, so that `TUNING` may change."""
    path = arguments.out / "tuning.json"
    if arguments.resume and (arguments.out / CHECKPOINTS[0]).exists():
        return json.loads(path.read_bytes()) if path.exists() else {}
    tuning = TUNING if arguments.optimizer == "default" and arguments.batch_size is None else {}
    if cli.is_leader():
        cli.write_json(path, tuning)
    return tuning


def settings_of(tuning: dict[str, Any], rows: int, epochs: int | None) -> tuple[dict[str, Any], dict[str, Any], float]:
    """Return the arguments of `fit` for the layers and for the joint stage, and the ratio of their epochs."""
    if not tuning:
        return {"epochs": epochs}, {}, 1.0
    layers, joint = dict(tuning["layers"]), dict(tuning["joint"])
    steps = layers.pop("steps")
    layers["epochs"] = epochs or max(1, round(steps * min(BATCH_SIZE, rows) / rows))
    for stage in (layers, joint):
        precision = stage.pop("precision")
        stage["weight_decay"] = precision / rows if layers["epochs"] <= MOST_EPOCHS_WITH_A_PRIOR else None
    return layers, joint, joint.pop("share")


def train_dbn(dbn: DBN, train: Tensor, arguments: argparse.Namespace) -> tuple[DBN, list[History]]:
    """Train `dbn`, and return a copy from before joint training, with the history of each call of `fit`."""
    layers, joint, share = settings_of(tuning_of_run(arguments), len(train), arguments.epochs)
    common = {
        "batch_size": arguments.batch_size,
        "optimizer": OPTIMIZERS[arguments.optimizer],
        "seed": arguments.seed,
        "backend": arguments.backend,
    }
    first, second = (arguments.out / name for name in CHECKPOINTS)
    histories = [fit(dbn, train, joint_epochs=0, checkpoint=first, **layers, **common)]
    pretrained = copy.deepcopy(dbn)
    epochs = math.ceil(share * histories[0][-1]["epoch"]) if arguments.joint_epochs is None else arguments.joint_epochs
    if len(arguments.hidden) > 1 and epochs > 0:
        if joint and joint["weight_decay"] is None:
            joint["weight_decay"] = histories[0][-1]["weight_decay"]
        callback = rough_likelihood(dbn, train, epochs, arguments.seed, arguments.backend)
        histories.append(
            fit(dbn, train, epochs=0, joint_epochs=epochs, checkpoint=second, callback=callback, **joint, **common)
        )
    return pretrained, histories


def draw(dbn: DBN, train: Tensor, history: History, arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed)
    samples = dbn.sample(PICTURES, SAMPLE_SWEEPS, probabilities=True, backend=arguments.backend)
    features = dbn.get_parameter("generative.0.weight").T if len(dbn.generative) else dbn.top.weight
    shape = train.squeeze(1).shape[1:] if train.squeeze(1).ndim == 3 else None
    figures = {
        "data": plots.images(train[:: max(len(train) // PICTURES, 1)][:PICTURES], shape=shape, title="Training data"),
        "features": plots.images(features[:PICTURES], shape=shape, signed=True, title="First-layer features"),
        "samples": plots.images(samples, shape=shape, title=SAMPLES_TITLE),
        "training": plots.history(history),
    }
    for name, figure in figures.items():
        plots.save(figure, arguments.out / f"{name}.png")


def main() -> None:
    started = time.perf_counter()
    arguments = parse_arguments()
    out = arguments.out
    seed = arguments.seed
    backend = arguments.backend
    cli.check_earlier_run(arguments, CHECKPOINTS)
    if arguments.resume and (out / CHECKPOINTS[1]).exists() and arguments.joint_epochs == 0:
        raise ValueError(f"--joint-epochs 0 would drop the joint training in {out}; choose another --out")
    train, test = load_data(arguments)
    if test[0].numel() != train[0].numel():
        raise ValueError(f"--test-data has {test[0].numel()} values an example, but --data has {train[0].numel()}")
    test = datasets.binarize(test, seed=0)  # The bits are the same for every --seed, so that runs can be compared.
    cli.forget_earlier_run(arguments, CHECKPOINTS)
    cli.prepare_gpu(arguments.device, backend)

    torch.manual_seed(seed)
    dbn = DBN([train[0].numel(), *arguments.hidden]).to(arguments.device)
    training_started = time.perf_counter()
    pretrained_dbn, histories = train_dbn(dbn, train, arguments)
    training_seconds = sum(history[-1]["seconds"] for history in histories)
    resumed_seconds = max(0, training_seconds - (time.perf_counter() - training_started))
    history = [record for each in histories for record in each]
    if not cli.is_leader():
        return
    torchstoch.save(dbn, out / "model.pt")
    pretrained = log_likelihood(pretrained_dbn, test, seed=seed, backend=backend)
    final = log_likelihood(dbn, test, seed=seed, backend=backend) if len(histories) > 1 else pretrained
    draw(dbn, train, history, arguments)

    seconds = time.perf_counter() - started + resumed_seconds
    metrics = {
        "test_log_likelihood": final.value,
        "test_log_likelihood_stderr": final.stderr,
        "test_lower_bound": final.bound,
        "pretrained_test_log_likelihood": pretrained.value,
        "pretrained_test_lower_bound": pretrained.bound,
        "seconds": seconds,
        "training_seconds": training_seconds,
        "data": arguments.data,
        "training_rows": len(train),
        "test_rows": len(test),
        "sizes": dbn.sizes,
        "optimizer": arguments.optimizer,
        "seed": seed,
        "device": str(arguments.device),
        "history": history,
    }
    cli.write_metrics(out, metrics)
    print(f"DBN {'-'.join(map(str, dbn.sizes))}, trained on {len(train):,} examples. Test log-likelihood:")
    print(f"  after pre-training    {pretrained}")
    if final is not pretrained:
        print(f"  after joint training  {final}")
    print(f"{seconds:.0f} s in all. The model, metrics and pictures are in {out}")


if __name__ == "__main__":
    cli.run(main)
