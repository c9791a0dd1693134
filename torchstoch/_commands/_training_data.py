"""A file as the rows to train on and the rows to hold out. Nothing that a model keeps is fitted before that split."""

import argparse
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import alignments
from .._data.columns.cells import Table
from .._data.columns.inference import chosen_columns, infer_schema
from .._data.columns.schema import Schema
from .._data.near_copies import copies, hold_out, neighbours
from .._warn import warn
from ._files import read_table

KINDS = ("binary", "categorical", "real")
MOST_HELD_OUT = 5000
_LEAST_ROWS = 20


class Data(NamedTuple):
    """Some rows as a model takes them.

    Attributes:
        groups: Rows that are copies of each other, or nearly, have the same.
        in_bins: The log-density of each row's values within their bins.
    """

    values: Tensor
    known: Tensor | None
    weights: Tensor | None
    groups: Tensor
    in_bins: Tensor

    def take(self, rows: Any) -> "Data":
        known = None if self.known is None or self.known[rows].all() else self.known[rows]
        weights = None if self.weights is None else self.weights[rows]
        return Data(self.values[rows], known, weights, self.groups[rows], self.in_bins[rows])

    def mean(self, by_row: Tensor) -> float:
        by_row = by_row.cpu()
        return float(by_row.mean() if self.weights is None else by_row @ self.weights / self.weights.sum())


class Split(NamedTuple):
    """A file's schema and its two parts. A table also has its training rows as a `frame` and their positions in it."""

    schema: Schema
    train: Data
    test: Data
    frame: Any = None
    rows: Any = None


def held_out_rows(groups: NDArray[np.int64], fraction: float) -> NDArray[np.bool_] | None:
    """Return which rows to hold out, or None if the groups are too large. They are the same for every --seed."""
    count = min(max(round(fraction * len(groups)), 2), MOST_HELD_OUT)
    is_held_out = hold_out(groups, count)
    return is_held_out if is_held_out.sum() >= max(2, count / 4) else None


def _split(groups: NDArray[np.int64], arguments: argparse.Namespace) -> NDArray[np.bool_]:
    if not 0 < arguments.held_out <= 0.5:
        raise ValueError(f"--held-out must be above 0 and at most 0.5, got {arguments.held_out}")
    if len(groups) < _LEAST_ROWS:
        raise ValueError(f"{arguments.file} has {len(groups)} rows, and a model needs at least {_LEAST_ROWS}")
    is_held_out = held_out_rows(groups, arguments.held_out)
    if is_held_out is None:
        warn(
            f"nearly all the rows of {arguments.file} are near-copies of each other, so the held-out ones have such "
            "copies in training, and their likelihood is higher than that of unrelated rows would be"
        )
        groups[:] = np.arange(len(groups))
        return _split(groups, arguments)
    return is_held_out


def split_file(arguments: argparse.Namespace) -> Split:
    kinds = {name: kind for kind in KINDS for name in getattr(arguments, kind)}
    if not alignments.is_alignment(arguments.file):
        return _split_table(arguments, kinds)
    if kinds or arguments.drop:
        raise ValueError(
            f"{arguments.file} is an alignment, whose sites are all categorical; leave out the flags for columns"
        )
    return _split_alignment(arguments)


def _split_table(arguments: argparse.Namespace, kinds: dict[str, str]) -> Split:
    name = str(arguments.file)
    frame = read_table(arguments).frame
    table = Table(frame, name)
    positions, _ = chosen_columns(frame, kinds, arguments.drop, name)
    cells = np.stack([table.cells(position).identities() for position in positions], 1)
    rows = np.flatnonzero((cells >= 0).any(1))
    groups = np.zeros(len(frame), np.int64)
    found = copies(cells[rows]) if len(rows) else rows
    is_held_out = _split(found, arguments)
    groups[rows] = found
    schema = infer_schema(frame, kinds, arguments.drop, name, arguments.keep_rare, rows[~is_held_out])
    values, known = schema.encode(frame, name)
    data = Data(values, known, None, torch.from_numpy(groups), schema._log_densities_in_bins(frame, name, known))
    return Split(schema, data.take(rows[~is_held_out]), data.take(rows[is_held_out]), frame, rows[~is_held_out])


def _split_alignment(arguments: argparse.Namespace) -> Split:
    alignment = alignments.read(arguments.file)
    codes, known, identity = alignment.codes, alignment.known, arguments.identity
    counts, groups = np.ones(len(codes), np.int64), np.arange(len(codes))
    if identity:
        counts, groups = neighbours(alignments._comparable_letters(codes, known, identity), identity, progress=True)
    whole_groups = groups.copy()
    is_held_out = _split(groups, arguments)
    weights = torch.from_numpy(1 / counts) if identity else None
    data = Data(codes, known, weights, torch.from_numpy(groups), torch.zeros(len(codes), dtype=torch.float64))
    parts = [data.take(np.flatnonzero(each)) for each in (~is_held_out, is_held_out)]
    if (groups != whole_groups).any():  # Otherwise no sequence has lost a neighbour.
        parts = [
            part._replace(weights=alignments.sequence_weights(part.values, identity, mask=part.known)) for part in parts
        ]
    return Split(alignment.schema, *parts)
