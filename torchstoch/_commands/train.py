"""Train a model of your own table or alignment, and check it on rows that are held out.

A table is CSV, TSV, .xlsx, .parquet or .npy, and its empty cells are gaps. An alignment is FASTA, A2M, A3M or
Stockholm. The model remembers the columns, so the commands sample, score, impute and scan work in the file's own
labels. After Ctrl-C or a kill, the same command with --resume goes on from the last checkpoint.
"""

import argparse
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import cli, evaluation, plots, tables
from .._warn import warn
from ..likelihood import independent_log_likelihood, log_likelihood, log_partition
from ..serialization import load, save
from ..training import fit
from ._files import check_not_input
from ._pictures import columns_against_data
from ._training_data import KINDS, MOST_HELD_OUT, Data, Split, split_file
from ._width import choose_width

CHECKPOINT = "training.checkpoint"
PICTURES = ("samples.png", "columns.png", "training.png")
CHECKED_ROWS = 1000


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("train", __doc__)
    add = parser.add_argument
    cli.add_file_flags(parser)
    add("--hidden", type=cli.count(1), nargs="+", help="units in each hidden layer; if not given, chosen for one layer")
    add("--epochs", type=cli.count(1), help="passes over the rows; if not given, as many as fit takes")
    add("--lr", type=float, help="the largest step of a weight; if not given, that of fit")
    add("--weight-decay", type=float, help="the L2 penalty; if not given, it is chosen to suit the data")
    add("--held-out", type=float, default=0.1, help=f"the fraction of the rows to test on, up to {MOST_HELD_OUT:,}")
    for kind in KINDS:
        add(f"--{kind}", nargs="+", action="extend", default=[], metavar="COLUMN", help=f"read these columns as {kind}")
    add("--drop", nargs="+", action="extend", default=[], metavar="COLUMN", help="leave these columns out")
    add("--keep-rare", action="store_true", help="let the model hold labels that fewer than five rows share")
    add("--identity", type=float, default=0.9, help="sequences this alike share one weight; 0 for no weights")
    cli.add_resume_flags(parser)
    return parser.parse_args()


def describe(split: Split, arguments: argparse.Namespace) -> None:
    parts = (split.train, split.test)
    rows = sum(len(part.values) for part in parts)
    gaps = sum(int((~part.known).sum()) for part in parts if part.known is not None)
    print(f"{arguments.file} has {rows:,} rows, {len(split.schema.columns):,} columns and {gaps:,} gaps.")
    print(f"  {split.schema}".replace("\n", "\n  "), flush=True)


def hidden_sizes(split: Split, arguments: argparse.Namespace) -> list[int]:
    if arguments.hidden:
        return arguments.hidden
    if (arguments.out / CHECKPOINT).exists():
        return list(load(arguments.out / CHECKPOINT).sizes[1:])
    return [choose_width(split.schema, split.train, arguments.device, arguments.lr, arguments.seed)]


def whole_rows(model: Any, data: Data, count: int, seed: int) -> Tensor:
    """Return real rows, picked by weight and with their gaps filled, to be like what the model was asked to learn."""
    weights = torch.ones(len(data.values)) if data.weights is None else data.weights
    data = data.take(torch.multinomial(weights, min(count, round(float(weights.sum())) + 1, len(weights))))
    if data.known is None:
        return data.values
    return keeping_rules(
        model, model.impute(data.values, data.known, chains=2, steps=40, seed=seed).draws[0], data.known, seed
    )


def keeping_rules(model: Any, rows: Tensor, known: Tensor | None, seed: int) -> Tensor:
    is_fixed = np.zeros(rows.shape, bool) if known is None else known.numpy()
    return torch.from_numpy(model.schema._repaired(rows.cpu().numpy(), is_fixed, np.random.default_rng(seed)))


def report(model: Any, split: Split, history: list[Any], arguments: argparse.Namespace) -> None:
    """Write the pictures and then the metrics, whose presence so says that the folder is whole."""
    schema, train, test = split[:3]
    out, seed = arguments.out, arguments.seed
    estimate = log_likelihood(model, test.values, mask=test.known, seed=seed)
    independent = independent_log_likelihood(
        model, test.values, train.values, mask=test.known, training_mask=train.known, sample_weight=train.weights
    )
    assert estimate.per_example is not None
    ours, baseline = (test.mean(each.cpu() + test.in_bins) for each in (estimate.per_example, independent))

    torch.manual_seed(seed)
    samples = keeping_rules(model, model.sample(CHECKED_ROWS), None, seed)
    real = whole_rows(model, train, 5 * CHECKED_ROWS, seed), whole_rows(model, test, CHECKED_ROWS, seed)
    check = evaluation.check_samples(samples, *real, model=model)
    plots.save(plots.samples_against_data(check), out / "samples.png")
    plots.save(plots.history(history), out / "training.png")
    if split.frame is not None:
        plots.save(columns_against_data(split, samples.numpy(), seed), out / "columns.png")
    metrics = {
        "held_out_log_likelihood": ours,
        "held_out_log_likelihood_stderr": estimate.stderr,
        "independent_log_likelihood": baseline,
        "samples": check.figures(),
        "training_rows": len(train.values),
        "held_out_rows": len(test.values),
        "columns": {str(column.name): str(column) for column in schema.columns},
        "sizes": model.sizes,
        "seed": seed,
        "history": history,
    }
    cli.write_metrics(out, metrics)
    print(f"Log-likelihood of {len(test.values):,} held-out rows, in nats a row:")
    print(f"  the model            {ours:.2f} ± {estimate.stderr:.2f}\n  independent columns  {baseline:.2f}")
    if ours < baseline:
        warn("the model is no better than independent columns; they may be unrelated, or it may need more rows")
    print(f"{check}\nThe model, metrics and pictures are in {out}")


def main() -> None:
    arguments = parse_arguments()
    out = arguments.out
    check_not_input(arguments, ["model.pt", "metrics.json", CHECKPOINT, *PICTURES])
    cli.check_earlier_run(arguments, [CHECKPOINT])
    split = split_file(arguments)
    if cli.is_leader():
        describe(split, arguments)
    cli.forget_earlier_run(arguments, [*PICTURES, CHECKPOINT])
    cli.prepare_gpu(arguments.device)

    hidden = hidden_sizes(split, arguments)
    torch.manual_seed(arguments.seed)
    model = tables.build_model(split.schema, hidden).to(arguments.device)
    history = fit(
        model,
        split.train.values,
        mask=split.train.known,
        sample_weight=split.train.weights,
        epochs=arguments.epochs,
        lr=arguments.lr,
        weight_decay=arguments.weight_decay,
        seed=arguments.seed,
        checkpoint=out / CHECKPOINT,
    )
    if cli.is_leader():
        log_partition(model, seed=arguments.seed, keep=True)
        save(model, out / "model.pt")
        report(model, split, history, arguments)
