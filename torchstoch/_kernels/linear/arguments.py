"""The named groups in which the kernels take their arguments. Importing them does not load Numba."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[Any]
Indices = NDArray[np.int64]


class SparseRows(NamedTuple):
    """A matrix in CSR form: the entries of row i are those from `starts[i]` up to `starts[i + 1]`."""

    starts: NDArray[Any]
    columns: NDArray[Any]
    values: Reals


Table = Any  # A contiguous matrix, or `SparseRows`.


class Visits(NamedTuple):
    """The rows of a table to visit, in order. Row `rows[i]` has the targets and weight of example `examples[i]`."""

    rows: Indices
    examples: Indices


class Loss(NamedTuple):
    """A loss and what it is measured against.

    Attributes:
        kind: `SQUARED`, `HINGE` or `LOGISTIC`.
        targets: Each example's values, or the number of its class, of shape (examples, outputs or 1).
        sample_weight: The factor of each example's loss. It is empty if all are 1.
    """

    kind: int
    targets: Reals
    sample_weight: Reals


class StepSettings(NamedTuple):
    """What all the steps of a pass share. `bias_rate` multiplies the learning rate of the biases."""

    l2: float
    bias_rate: float
    batch_size: int


class LazyWeights(NamedTuple):
    """Weights in the form that `solvers.py` describes.

    Attributes:
        vectors: V stacked on U or M, of shape (2 × outputs, columns).
        biases: Their biases, stacked alike. The scales do not apply to them.
        scales: The factors s₀, s₁, ... of the vectors.
    """

    vectors: Reals
    biases: Reals
    scales: Reals


class Schedule(NamedTuple):
    """For each step, its learning rate and the fraction of the average that its result makes up."""

    rates: Reals
    blends: Reals


class ColumnMap(NamedTuple):
    """The map from a value x in column j to (x − center[j]) × scale[j].

    Attributes:
        centered: The columns whose center is not 0, in order. Every sparse row gets an entry in each.
        places: For each of those columns, its position in `centered`.
    """

    center: Reals
    scale: Reals
    centered: Indices
    places: Indices


class Shards(NamedTuple):
    """The state of runs of SGD that go on side by side, each of shape (shards, outputs, columns + 1), bias last."""

    iterates: Reals
    averages: Reals


class Blocks(NamedTuple):
    """The observed entries of a matrix, sorted into blocks.

    Attributes:
        starts: Where each block starts, and where the last one ends.
        pairs: Each entry's row and column, of shape (entries, 2).
        values: Each entry's value.
    """

    starts: Indices
    pairs: NDArray[np.uint32]
    values: Reals


class Factors(NamedTuple):
    """The parameters of a low-rank model."""

    row_factors: Reals
    column_factors: Reals
    row_bias: Reals
    column_bias: Reals


class FactorSettings(NamedTuple):
    """A step of a low-rank model. It is cut short where learning rate × curvature would pass `most_gain`."""

    lr: float
    l2: float
    bias_rate: float
    most_gain: float


class Runs(NamedTuple):
    """The observed entries of a matrix by row: where each row starts, and each entry's column and value."""

    starts: Indices
    partners: NDArray[np.uint32]
    values: Reals


class Posterior(NamedTuple):
    """What is known of the rows, or of the columns, of a low-rank model. The bias comes first, then the factors.

    Attributes:
        means: Of shape (rows, 1 + rank).
        variances: Of the same shape.
        priors: The variance that each has before its entries are seen, of shape (1 + rank,).
    """

    means: Reals
    variances: Reals
    priors: Reals
