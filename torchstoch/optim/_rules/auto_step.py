"""One group's step of `AutoSGD`, in three parts, between which sharded parameters add up their sums.

`measure` returns three sums for each row. `apply` takes their totals, moves the weights, and returns three more sums
with a function that takes the totals of those. Only the next step needs what that function stores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.optim.constants import (
    FLOOR,
    FULL_VOTE,
    GROUP_FLOOR,
    LEAST_GRADIENT,
    LEAST_PROGRESS,
    PATIENCE,
    TINIEST_FLOOR,
)
from .._base import Group
from .._chunks import checksums, chunks
from .._pytorch import foreach_copy_
from .._scalars import Scalar, count_dtype, minimum, on_device, ratio, vector, where
from .._shards import ProcessGroups
from .._triton import is_trusted, suits_triton, trial_column
from .auto_passes import Objective, plan_passes
from .step_finder import Finder, Move, advance

Place = tuple[dict[Any, Any], Any]  # Where a number is kept: a dict, and its key there.
Finish = Callable[[Tensor], None]

_ORDER = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


class Row(NamedTuple):
    """This process's part of one parameter.

    Attributes:
        tensors: As the passes take them.
        length: The number of real coordinates, over all shards.
        size: Of the gradient, as the mean over those coordinates of its root mean square.
        checksum: Of the weights as the step leaves them.
        groups: The processes across which the parameter is cut.
    """

    tensors: Sequence[Tensor]
    length: int
    size: Place
    checksum: Place
    groups: ProcessGroups = ()


def plan_step(group: Group, rows: list[Row], lr: Scalar, on_host: bool) -> "PlainStep | TritonStep":
    """Return the fastest step that suits all the rows. `on_host` keeps single numbers as floats."""
    rows = sorted(rows, key=lambda row: _ORDER.get(row.tensors[0].dtype, 0))  # The same order on every process.
    device = rows[0].tensors[0].device
    if all(row.tensors[0].device == device and suits_triton(row.tensors) for row in rows) and all(
        is_trusted("AutoSGD", _trial, device, *dtypes) for dtypes in {*map(_dtypes, rows)}
    ):
        return TritonStep(group, rows, lr)
    return PlainStep(group, rows, lr, on_host)


class PlainStep:
    """The reference. On the host its vectors are NumPy's, which cost less to call.

    Off the host it branches on no tensor, and a step that is not taken is a move of nothing.
    """

    def __init__(self, group: Group, rows: list[Row], lr: Scalar, on_host: bool) -> None:
        self.group = group
        self.rows = rows
        self.lr = lr
        self.on_host = on_host
        self.device = rows[0].tensors[0].device
        self.passes = plan_passes([row.tensors for row in rows], _objective(group), may_fuse=on_host)

    def _numbers(self, places: list[Place]) -> list[Scalar]:
        return [float(holder[key]) for holder, key in places] if self.on_host else _on_device(places, self.device)

    def _vector(self, numbers: list[Scalar]) -> Scalar:
        return np.array(numbers, np.float64) if self.on_host else vector(numbers, self.device)

    def _join(self, tables: list[Tensor]) -> Tensor:
        tables = [table.to(self.device, count_dtype(self.device)) for table in tables]
        return tables[0] if len(tables) == 1 else torch.cat(tables)

    def measure(self) -> Tensor:
        with_offsets = not self.on_host or float(self.group["misses"]) < PATIENCE
        return self._join([each.measure(with_offsets) for each in self.passes])

    def apply(self, totals: Tensor) -> tuple[Tensor, Finish] | None:
        measures = totals.numpy() if self.on_host else totals
        old = Finder(*self._numbers(_finder(self.group)))
        places = [row.size for row in self.rows]
        sizes = self._vector(self._numbers(places))
        lengths = self._vector([row.length for row in self.rows])
        length = sum(row.length for row in self.rows)
        square = measures[:, 0].sum()
        is_taken = (square != 0) & (self.lr != 0)
        with np.errstate(all="ignore"):  # An overflow shows in the weights, as it does in PyTorch's optimizers.
            if not self.on_host:
                new, move = advance(old, self.lr, square, _slope(measures, lengths, sizes, old), length)
                new = Finder(*(where(is_taken, *pair) for pair in zip(new, old, strict=True)))
                move = Move(*(where(is_taken, *pair) for pair in zip(move, Move(), strict=True)))
            elif is_taken:
                slope = float(_slope(measures, lengths, sizes, old)) if old.is_searching else 0.0
                new, move = advance(old, self.lr, float(square), slope, length)
            else:
                return None
            # The floors come from the sizes at the step before, which lets one pass over memory do all the rest.
            sizes = sizes * move.keep**0.5
            sizes = where(sizes > 0, sizes, move.clip * (measures[:, 0] / lengths) ** 0.5)
            floors = FLOOR * sizes + (GROUP_FLOOR * (new.mean_square / length) ** 0.5 + TINIEST_FLOOR)

        ends = pairwise(accumulate((len(each.rows) for each in self.passes), initial=0))
        parts = [floors[first:end] for first, end in ends]
        sums = self._join([each.apply(move, part) for each, part in zip(self.passes, parts, strict=True)])
        _store(_finder(self.group), new)
        _store([row.checksum for row in self.rows], (sums.numpy() if self.on_host else sums)[:, 3])
        return sums[:, :3], partial(_finish, self.group, places, lengths, floors, is_taken)


def _finish(group: Group, sizes: list[Place], lengths: Scalar, floors: Scalar, is_taken: Scalar, totals: Any) -> None:
    """Store each row's size, and the distance of the average from the start, in the metric of the step."""
    totals = totals if isinstance(lengths, Tensor) else totals.numpy()
    with np.errstate(all="ignore"):
        _store(sizes, totals[:, 0] / lengths)
        size, of_weights, of_average = totals.sum(0)
        # Where a loop clamps the weights, z runs on without them, so their own distance sets a limit.
        distance = (minimum(4 * of_weights, of_average) / (size + floors @ lengths)) ** 0.5
    _store([(group, "distance")], [where(is_taken, distance, group["distance"])])


def _slope(measures: Scalar, lengths: Scalar, sizes: Scalar, old: Finder) -> Scalar:
    """Return the mean cosine between gradient and offset. One for each parameter is less noisy than one for all.

    A parameter that a clamp holds back has no vote, since it would ask for a longer step for ever.
    """
    squares, products, offset_squares = measures.T
    norms = squares**0.5 * offset_squares**0.5
    moving = minimum(lengths, ratio((lengths * sizes) ** 2, squares))  # (Σ |g|)² / Σ g² coordinates.
    is_behind = offset_squares < moving * (LEAST_PROGRESS * old.step_size) ** 2
    is_pushed = sizes > LEAST_GRADIENT * (old.mean_square / lengths.sum()) ** 0.5
    votes = minimum(lengths, FULL_VOTE) * ((norms > 0) & ~(is_behind & is_pushed))
    return ratio(votes @ ratio(products, norms), votes.sum())


class TritonStep:
    """The same in seven launches, and two more for each further dtype."""

    def __init__(self, group: Group, rows: list[Row], lr: Scalar) -> None:
        from ..._kernels.optim.cuda import auto_sgd, step_finder, table

        self.passes, self.scalars, self.launch, self.types = auto_sgd, step_finder, table.launch, table.TYPES
        device = rows[0].tensors[0].device
        self.rows = rows
        self.objective = _objective(group)
        self.finder = Finder(*_on_device(_finder(group), device))
        self.lr = on_device(lr, device)
        places = ([row.size for row in rows], [row.checksum for row in rows])
        self.numbers = [_on_device(each, device) for each in places]
        addresses = [[number.data_ptr() for number in each] for each in self.numbers]
        # In single precision the squares fill the column of the residuals, which is not read.
        tensors = [(*row.tensors[:5], row.tensors[-1]) for row in rows]
        self.table = table.Table(tensors, [[row.length for row in rows], *addresses])
        self.sums = self.lr.new_empty(max(self.table.firsts[-1], 1), auto_sgd.SUMS.value)

    def _run_pass(self, kernel: Any, has_checksums: bool, *arguments: Any) -> Tensor:
        table = self.table
        end = 0
        for (weight, gradient), run in groupby(map(_dtypes, self.rows)):
            first = table.firsts[end]
            end += len(list(run))
            types = {"WEIGHT": self.types[weight], "GRADIENT": self.types[gradient]}
            pieces = table.firsts[end] - first
            self.launch(kernel, pieces, table.cells, table.rows, first, self.sums, *arguments, **types)
        totals = self.sums.new_empty(table.rows, 3)
        self.launch(self.passes.total, table.rows, table.cells, table.rows, self.sums, totals, int(has_checksums))
        return totals

    def measure(self) -> Tensor:
        return self._run_pass(self.passes.measure, False, self.finder.misses, *self.objective[:2])

    def apply(self, measures: Tensor) -> tuple[Tensor, Finish]:
        table = (self.table.cells, self.table.rows)
        move = measures.new_empty(self.passes.MOVE.value + len(self.rows))
        self.launch(self.scalars.advance, 1, *table, _aligned(measures), tuple(self.finder), self.lr, move)
        sums = self._run_pass(self.passes.apply, True, move, *self.objective)
        launch, kernel, distance = self.launch, self.scalars.finish, self.finder.distance

        # This may wait for the next step. It holds the sizes that the table points at, but not the gradients.
        def finish(totals: Tensor, _sizes: list[Tensor] = self.numbers[0]) -> None:
            launch(kernel, 1, *table, _aligned(totals), distance, move)

        return sums, finish


def _aligned(totals: Tensor) -> Tensor:
    """Triton would build a kernel again for a slice of a larger table, and that build would be unchecked."""
    return totals.clone() if totals.storage_offset() else totals


def _trial(uses_kernel: bool, device: torch.device, dtype: torch.dtype, gradient_dtype: torch.dtype) -> list[Tensor]:
    """Three steps from a made-up state: one that lengthens the trial step, the search's last, and one after it."""
    columns = [trial_column(seed, device, each) for seed, each in enumerate([dtype, gradient_dtype])]
    columns += [trial_column(seed, device, torch.float32) for seed in range(2, 5 if dtype == torch.float32 else 6)]
    numbers: dict[Any, Any] = {}
    rows = []
    for index, tensors in enumerate(zip(*columns, strict=True)):
        weight, gradient, start, _, square, *_ = tensors
        start.copy_(weight + gradient)
        square.square_()
        numbers |= {("size", index): 0.7, ("checksum", index): 0.0}
        rows.append(Row(tensors, weight.numel() + 1, (numbers, ("size", index)), (numbers, ("checksum", index))))
    finder = Finder(5, 0.1, 1, 1, 8000, 800, 0.1, 0, 0.5, 0.1, 0.1, 300, 0.2)
    group: Group = finder._asdict() | {"weight_decay": 0.1, "maximize": False}
    for index, count in enumerate([5, 40, 41]):
        group |= {"count": count, "decoupled_weight_decay": index == 1, "maximize": index == 2}
        step = TritonStep(group, rows, 0.5) if uses_kernel else PlainStep(group, rows, 0.5, on_host=False)
        applied = step.apply(step.measure())
        assert applied is not None
        applied[1](applied[0])
    # The two may round a weight differently, so its residual is added, and each checks its own checksums.
    exact = [sum(row.tensors[5:], row.tensors[0].float()) for row in rows]
    expected = checksums(list(chunks([row.tensors for row in rows])))
    errors = vector([numbers[row.checksum[1]] for row in rows], device) - expected
    sizes = [numbers[row.size[1]] for row in rows]
    return [*exact, *columns[3], *columns[4], errors, *sizes, *(group[key] for key in Finder._fields)]


def _dtypes(row: Row) -> tuple[torch.dtype, torch.dtype]:
    return row.tensors[0].dtype, row.tensors[1].dtype


def _objective(group: Group) -> Objective:
    decay = float(group["weight_decay"])
    is_decoupled = group["decoupled_weight_decay"]
    return Objective(-1.0 if group["maximize"] else 1.0, decay * (not is_decoupled), decay * is_decoupled)


def _finder(group: Group) -> list[Place]:
    return [(group, key) for key in Finder._fields]


def _on_device(places: list[Place], device: torch.device) -> list[Tensor]:
    """Return the numbers at these places, first making a tensor of any that is new or was loaded."""
    for holder, key in places:
        number = holder[key]
        if not (isinstance(number, Tensor) and number.device == device and number.dtype == count_dtype(device)):
            holder[key] = on_device(number, device)
    return [holder[key] for holder, key in places]


def _store(places: list[Place], values: Any) -> None:
    if isinstance(values[0], Tensor):  # In place, where a CUDA graph reads them.
        foreach_copy_(_on_device(places, values[0].device), list(values))
    else:
        for (holder, key), value in zip(places, values, strict=True):
            holder[key] = float(value)
