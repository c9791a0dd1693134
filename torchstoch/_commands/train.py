"""Train a model of your own table or alignment, and check it on rows that are held out.

A table is CSV, TSV or .npy, and its empty cells are gaps. An alignment is FASTA, A2M or Stockholm. The model
remembers the columns, so the commands sample, score and impute work in the file's own labels. After Ctrl-C or a kill,
the same command with --resume goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import alignments, cli, evaluation, plots, tables
from ..likelihood import independent_log_likelihood, log_likelihood
from ..serialization import save
from ..training import fit

CHECKPOINT = "training.checkpoint"
LEAST_ROWS = 20
MOST_HELD_OUT = 5000
CHECKED_ROWS = 1000
MOST_SHARE_GAP = 0.1


class Data(NamedTuple):
    values: Tensor
    known: Tensor | None
    weights: Tensor | None

    def take(self, rows: Tensor) -> "Data":
        return Data(self.values[rows], *(None if each is None else each[rows] for each in self[1:]))

    def mean(self, by_row: Tensor) -> float:
        return float(by_row.mean() if self.weights is None else by_row.cpu() @ self.weights / self.weights.sum())


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("train", __doc__)
    add = parser.add_argument
    cli.add_file_flags(parser)
    add("--hidden", type=cli.count(1), nargs="+", default=[100], help="units in each hidden layer")
    add("--epochs", type=cli.count(1), help="passes over the rows; if not given, enough for about 6,000 steps")
    add("--weight-decay", type=float, help="the L2 penalty; if not given, it is chosen to suit the data")
    add("--held-out", type=float, default=0.1, help=f"the fraction of the rows to test on, up to {MOST_HELD_OUT:,}")
    for kind in ("binary", "categorical", "real"):
        add(f"--{kind}", nargs="+", action="extend", default=[], metavar="COLUMN", help=f"read these columns as {kind}")
    add("--drop", nargs="+", action="extend", default=[], metavar="COLUMN", help="leave these columns out")
    add("--identity", type=float, default=0.9, help="sequences this alike share one weight; 0 for no weights")
    cli.add_resume_flags(parser)
    return parser.parse_args()


def read(arguments: argparse.Namespace) -> tuple[tables.Schema, Data]:
    path: Path = arguments.file
    kinds = {name: kind for kind in ("binary", "categorical", "real") for name in getattr(arguments, kind)}
    if not alignments.is_alignment(path):
        frame = tables.read(path, separator=arguments.separator, encoding=arguments.encoding, header=arguments.header)
        schema = tables.infer_schema(frame, kinds=kinds, drop=arguments.drop, name=str(path))
        data = Data(*schema.encode(frame, str(path)), None)
        return schema, data if data.known is None else data.take(data.known.any(1))
    if kinds or arguments.drop:
        raise ValueError(f"{path} is an alignment, whose sites are all categorical; leave out the flags for columns")
    alignment = alignments.read(path)
    weights = alignments.sequence_weights(alignment.codes, arguments.identity) if arguments.identity else None
    return alignment.schema, Data(alignment.codes, alignment.known, weights)


def split(data: Data, arguments: argparse.Namespace) -> tuple[Data, Data]:
    rows = len(data.values)
    if not 0 < arguments.held_out <= 0.5:
        raise ValueError(f"--held-out must be above 0 and at most 0.5, got {arguments.held_out}")
    if rows < LEAST_ROWS:
        raise ValueError(f"{arguments.file} has {rows} rows, and a model needs at least {LEAST_ROWS}")
    # The rows are the same for every --seed, so that runs can be compared.
    shuffle = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    count = min(max(round(arguments.held_out * rows), 2), MOST_HELD_OUT)
    return data.take(shuffle[count:].sort().values), data.take(shuffle[:count])


def warn_of_misfits(schema: tables.Schema, samples: Tensor, data: Tensor) -> None:
    """Name the real columns whose samples, as they would be written, differ from the data by Kolmogorov's distance."""
    if all(column.kind != "gaussian" for column in schema.columns):
        return
    samples, data = (schema.encode(schema.decode(rows)).values.T.contiguous().sort().values for rows in (samples, data))
    points = torch.cat([samples, data], 1)
    ours, theirs = (torch.searchsorted(each, points, right=True) / each.shape[1] for each in (samples, data))
    by_chance = 2 * (1 / samples.shape[1] + 1 / data.shape[1]) ** 0.5  # Passed in under one column of 1,000.
    for column, gap in zip(schema.columns, (ours - theirs).abs().amax(1).tolist(), strict=True):
        if column.kind == "gaussian" and gap > max(MOST_SHARE_GAP, by_chance):
            print(
                f"warning: the samples of {column.name!r} are not spread as its data is: the shares below some value "
                f"differ by {gap:.0%}; train for more --epochs, or group its values and make it --categorical"
            )


def check_samples(model: Any, train: Data, test: Data, seed: int) -> evaluation.SampleCheck:
    """Real rows are picked by weight, and have their gaps filled, to be like what the model was asked to learn."""

    def whole_rows(data: Data, count: int) -> Tensor:
        weights = torch.ones(len(data.values)) if data.weights is None else data.weights
        data = data.take(torch.multinomial(weights, min(count, round(float(weights.sum())) + 1, len(weights))))
        return data.values if data.known is None else model.impute(*data[:2], chains=2, seed=seed).draws[0]

    torch.manual_seed(seed)
    samples = model.sample(CHECKED_ROWS)
    rows = whole_rows(train, 5 * CHECKED_ROWS)
    warn_of_misfits(model.schema, samples, rows)
    return evaluation.check_samples(samples, rows, whole_rows(test, CHECKED_ROWS), model=model)


def main() -> None:
    arguments = parse_arguments()
    out = arguments.out
    cli.check_earlier_run(arguments, [CHECKPOINT])
    schema, data = read(arguments)
    train, test = split(data, arguments)
    gaps = 0 if data.known is None else int((~data.known).sum())
    if cli.is_leader():
        print(f"{arguments.file} has {len(data.values):,} rows, {len(schema.columns):,} columns and {gaps:,} gaps.")
        print(f"  {schema}".replace("\n", "\n  "), flush=True)
    cli.forget_earlier_run(arguments, [CHECKPOINT])
    cli.prepare_gpu(arguments.device)

    torch.manual_seed(arguments.seed)
    model = tables.build_model(schema, arguments.hidden).to(arguments.device)
    history = fit(
        model,
        train.values,
        mask=train.known,
        sample_weight=train.weights,
        epochs=arguments.epochs,
        weight_decay=arguments.weight_decay,
        seed=arguments.seed,
        checkpoint=out / CHECKPOINT,
    )
    if not cli.is_leader():
        return
    save(model, out / "model.pt")

    estimate = log_likelihood(model, test.values, mask=test.known, seed=arguments.seed)
    independent = independent_log_likelihood(
        model, test.values, train.values, mask=test.known, training_mask=train.known, sample_weight=train.weights
    )
    assert estimate.per_example is not None
    ours = test.mean(estimate.per_example)
    baseline = test.mean(independent)
    check = check_samples(model, train, test, arguments.seed)
    plots.save(plots.samples_against_data(check), out / "samples.png")
    plots.save(plots.history(history), out / "training.png")
    metrics = {
        "held_out_log_likelihood": ours,
        "held_out_log_likelihood_stderr": estimate.stderr,
        "independent_log_likelihood": baseline,
        "samples": check.figures(),
        "training_rows": len(train.values),
        "held_out_rows": len(test.values),
        "columns": {str(column.name): str(column) for column in schema.columns},
        "sizes": model.sizes,
        "seed": arguments.seed,
        "history": history,
    }
    cli.write_metrics(out, metrics)
    print(f"Log-likelihood of {len(test.values):,} held-out rows, in nats a row:")
    print(f"  the model            {ours:.2f} ± {estimate.stderr:.2f}\n  independent columns  {baseline:.2f}")
    if ours < baseline:
        print(
            "warning: the model is no better than independent columns; it needs more rows, or a larger --weight-decay"
        )
    print(f"{check}\nThe model, metrics and pictures are in {out}")
