"""What a fitted model says about its columns: which are coupled, and what a change in one does to a row."""

import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ._checks import check_count, check_finite
from ._data.frames import is_frame
from ._data.rows import as_tensor
from ._data.weights import check_weights
from ._seeds import derive_seed, resolve_seed
from ._units import Units, softplus
from .nn import DBN, RBM
from .nn._belief_net import BeliefNet, check_model

__all__ = ["couplings", "substitutions"]

_ROWS = 5000
_CHUNK_ENTRIES = 2**22
_CHAINS = 128
_SWEEPS = 50


def _check(model: Any) -> None:
    check_model(model)
    check_finite(model)
    if model._plan != RBM._plan:
        raise ValueError(f"model must be an RBM or a DBN, got a {model._kind}")


def _places(units: Units, columns: int) -> tuple[Tensor, Tensor]:
    """Return, on the CPU, the column of each unit and the code at which it is on."""
    column_of = units.for_each_unit(torch.arange(columns, device="cpu"))
    codes = [code for size in units.categories(columns) for code in ([1] if size is None else range(size))]
    return column_of, torch.tensor(codes, device="cpu")


@torch.no_grad()
def couplings(
    model: RBM | DBN,
    data: Any,
    *,
    mask: Any = None,
    sample_weight: Any = None,
    ignore: int | None = None,
    corrected: bool = True,
) -> Tensor:
    """Return how strongly each two columns interact directly, of shape (columns, columns): a contact map.

    To second order, the first hidden layer couples the visible units by J = Σ var(h_k | v) w_k w_kᵀ. The strength of
    a pair of columns is the Frobenius norm of their block of J, in the zero-sum gauge. The diagonal is 0.

    Args:
        model: A fitted RBM or DBN.
        data: Rows like those that it was trained on, over which the variances are averaged.
        mask: As for `fit`.
        sample_weight: As for `fit`.
        ignore: A code to leave out of every categorical column; by default the gap, if the model is of an alignment.
        corrected: Subtract the average product (Dunn, Wahl and Gloor 2008), which variable columns have with all.

    Example:
        >>> couplings(RBM(4, 3, visible="categorical", categories=5), torch.randint(5, (10, 4))).shape
        torch.Size([4, 4])
    """
    _check(model)
    rows = model._rows(data, mask=mask)
    if sample_weight is not None:
        weights = check_weights(as_tensor(sample_weight, "sample_weight"), len(rows), "sample_weight")
        rows.weights = weights * (_ROWS / weights.sum())
    if ignore is None and model.schema is not None and model.schema.is_alignment:
        ignore = 0
    stack = model._stack()
    up = stack.directed[0].upward if stack.directed else stack.top_weights
    down = stack.directed[0].generative.weight.T if stack.directed else up.weight
    units = model._units.frozen(lambda tensor: tensor.cpu().double())
    weight, bias, down = (each.cpu().double() for each in (up.weight, up.bias, down))
    variances = torch.zeros_like(bias)
    for picks in rows.chunks(_ROWS):
        probabilities = linear(units.statistic(rows.activities(picks).cpu().double()), weight, bias).sigmoid()
        variances += (probabilities * (1 - probabilities)).sum(0) / min(_ROWS, rows.count)

    column_of, code_of = _places(units, rows.columns)
    is_categorical = torch.tensor([size is not None for size in units.categories(rows.columns)], device="cpu")[
        column_of
    ]
    is_kept = ~is_categorical | (code_of != (-1 if ignore is None else check_count("ignore", ignore, 0)))
    column_of = column_of[is_kept]
    factors = (variances.sqrt()[:, None] * units.zero_sum(down))[:, is_kept]
    squares = factors.new_zeros(rows.columns, rows.columns)
    for piece in torch.arange(len(column_of), device="cpu").split(max(1, _CHUNK_ENTRIES // len(column_of))):
        by_column = factors.new_zeros(len(piece), rows.columns)
        by_column.index_add_(1, column_of, (factors[:, piece].T @ factors).square())
        squares.index_add_(0, column_of[piece], by_column)
    strengths = squares.sqrt().fill_diagonal_(0)
    if corrected and strengths.any():
        totals = strengths.sum(1)
        strengths = (strengths - totals.outer(totals) / totals.sum()).fill_diagonal_(0)
    return strengths


@torch.no_grad()
def substitutions(model: RBM | DBN, row: Any, *, seed: int | None = None) -> Tensor:
    """Return log P(row with column i set to code c) − log P(row), of shape (columns, most categories).

    It is exact for an RBM. For a deeper net it is estimated from draws of the hidden layers given the row, and then
    tends to be too low for a change that would alter them. Entries are NaN for real columns and for codes that a
    column lacks.

    Args:
        model: A fitted RBM or DBN.
        row: One example with no gaps, or a pandas frame with one. A model of an alignment takes its letters as text.
        seed: For a DBN; by default one is drawn from PyTorch's global generator.

    Example:
        >>> substitutions(RBM(2, 3, visible="categorical", categories=4), [0, 3])[1, 3].item()
        0.0
    """
    _check(model)
    if isinstance(row, str):
        row = _codes_of(row, model)
    if not is_frame(row):
        row = as_tensor(row, "row").reshape(1, -1)
    rows = model._rows(row, "row")
    rows.check(model._units.check_observed)
    if len(rows) != 1 or rows.known is not None:
        raise ValueError("row must be one example with no gaps; take one, and fill its gaps with impute")
    units = model._units.frozen(lambda tensor: tensor.cpu().double())
    activities = rows.activities(rows.spread(1))[0].cpu().double()
    statistic = units.statistic(activities)
    column_of, code_of = _places(units, rows.columns)
    sizes = units.categories(rows.columns)
    is_categorical = torch.tensor([size is not None for size in sizes], device="cpu")[column_of]

    def changes(by_unit: Tensor) -> Tensor:
        """Return how `by_unit @ statistic` changes as each unit is chosen or flipped, of shape (rows, width)."""
        present = by_unit.new_zeros(len(by_unit), rows.columns).index_add_(1, column_of, by_unit * statistic)
        return (by_unit - present[:, column_of]).where(is_categorical, by_unit * (1 - 2 * activities))

    stack = model._stack()
    if stack.directed:
        fields = _posterior_fields(model, rows, seed)
        gains = changes(fields).logsumexp(0) - math.log(len(fields))
    else:
        weight, hidden_bias, visible_bias = (each.cpu().double() for each in stack.top_weights if each is not None)
        fields = linear(statistic, weight, hidden_bias)[:, None]
        gains = changes(visible_bias[None])[0] + (softplus(fields + changes(weight)) - softplus(fields)).sum(0)

    is_binary = torch.tensor([kind in ("binary", "spin") for kind in units.kinds_of(rows.columns)], device="cpu")
    result = gains.new_full((rows.columns, max(size or 2 for size in sizes)), torch.nan)
    result[is_binary, :2] = 0
    is_discrete = is_categorical | is_binary[column_of]
    codes = code_of.where(is_categorical, (1 - activities).long())
    result[column_of[is_discrete], codes[is_discrete]] = gains[is_discrete]
    return result


def _codes_of(sequence: str, model: BeliefNet) -> list[int]:
    if model.schema is None or not model.schema.is_alignment:
        raise ValueError("row is text, but the model is not of an alignment; give a frame with one row, or its codes")
    alphabet = "".join(map(str, model.schema.columns[0].labels))
    if len(sequence) != model.n_visible:
        raise ValueError(f"row has {len(sequence)} letters, but the model has {model.n_visible} sites; align it first")
    for site, letter in enumerate(sequence):
        if letter not in alphabet:
            raise ValueError(f"row has {letter!r} at site {site + 1}; give one of the letters {alphabet}")
    return list(map(alphabet.index, sequence))


def _posterior_fields(model: BeliefNet, rows: Any, seed: int | None) -> Tensor:
    """Return the visible fields at draws of the hidden layers given the row, since P(v')/P(v) = E[p(v'|h)/p(v|h)]."""
    backend = model._backend("auto")
    backend.reseed(derive_seed(resolve_seed(seed), "substitutions"))
    visible = rows.draw(backend, rows.spread(_CHAINS))
    known = backend.draw(torch.ones(_CHAINS, rows.width))
    draws = islice(model._clamped_sweeps(backend, visible, known, 0, None), _SWEEPS // 2, _SWEEPS)
    hidden = torch.cat([backend.to_tensor(each, model._widths()[1]).clone() for each in draws])
    return model._visible_fields(hidden).cpu().double()
