"""The update of several averages, and a step of SGD. Their plain twins are in `optim`'s `blending.py` and `sgd.py`."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import constants
from . import table
from .table import BLOCK, TYPES, Table, load, locate, number, pointer, store

_STEP_MIX = tl.constexpr(constants.STEP_MIX)
_FIRST_MIX = tl.constexpr(constants.FIRST_MIX)
_SECOND_MIX = tl.constexpr(constants.SECOND_MIX)
_LARGEST_NAN = tl.constexpr(constants.LARGEST_NAN)

Numbers = Tensor | Sequence[float]  # The same for all rows, or a float64 matrix with a column for each.


def blend_rows(rows: Sequence[Sequence[Tensor]], fractions: Numbers, step: Tensor | int) -> None:
    """Each row has its averages and then its weights. `step` is on the device if `fractions` is."""
    cells = Table(rows)
    *averages, weight = rows[0]
    types = {"WEIGHT": TYPES[weight.dtype], "AVERAGE": TYPES[averages[0].dtype], "AVERAGES": len(averages)}
    fractions, each_row = _argument(fractions)
    table.launch(blend, cells.firsts[-1], cells.cells, cells.rows, fractions, step, EACH_ROW=each_row, **types)


def descend_rows(rows: Sequence[Sequence[Tensor]], steps: Numbers, momentum: float, decay: float) -> None:
    """Each row has weights, gradients and velocities. `steps` has the step's size, and 1 if it counts or else 0."""
    cells = Table(rows)
    steps, each_row = _argument(steps)
    settings = (steps, float(momentum), float(decay))
    types = {"WEIGHT": TYPES[rows[0][0].dtype], "GRADIENT": TYPES[rows[0][1].dtype]}
    table.launch(descend, cells.firsts[-1], cells.cells, cells.rows, *settings, EACH_ROW=each_row, **types)


def _argument(numbers: Numbers) -> tuple[Any, bool]:
    return (numbers.contiguous(), True) if isinstance(numbers, Tensor) else (tuple(map(float, numbers)), False)


@triton.jit
def _noise(position: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return 16 random bits for each position."""
    bits = (position + step * _STEP_MIX) * _FIRST_MIX
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX
    bits = (bits ^ (bits >> 15)) * _FIRST_MIX
    return (bits >> 16) & 0xFFFF


@triton.jit
def _blend_piece(
    cells: tl.tensor, rows: tl.tensor, row: tl.tensor, begin: tl.tensor, count: tl.tensor, fractions: tl.tensor,
    step: tl.tensor, EACH_ROW: tl.constexpr, WEIGHT: tl.constexpr, AVERAGE: tl.constexpr, AVERAGES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    weights = pointer(cells, rows, row, begin, AVERAGES, WEIGHT, WHOLE)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weight = load(weights, at, count, WHOLE)
        noise = _noise(begin.to(tl.int32) + at, step)
        for index in tl.static_range(AVERAGES):
            averages = pointer(cells, rows, row, begin, index, AVERAGE, WHOLE)
            fraction = number(fractions, rows, row, index, EACH_ROW)
            average = load(averages, at, count, WHOLE)
            change = weight - average
            # From the nearer end, as in `torch.lerp`, so that a fraction of 1 gives the weight exactly.
            average = tl.where(fraction < 0.5, average + fraction * change, weight - (1 - fraction) * change)
            if tl.bfloat16 == AVERAGE:
                bits = tl.minimum(average.to(tl.int32, bitcast=True), _LARGEST_NAN) + noise
                store(averages, at, count, (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), WHOLE)
            else:
                store(averages, at, count, average, WHOLE)


@triton.jit(do_not_specialize=["rows", "step"])
def blend(
    cells: tl.tensor, rows: tl.tensor, fractions: tl.tensor, step: tl.tensor, EACH_ROW: tl.constexpr,
    WEIGHT: tl.constexpr, AVERAGE: tl.constexpr, AVERAGES: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, count, is_whole = locate(cells, rows, tl.program_id(0))
    if EACH_ROW:  # noqa: SIM108
        seed = tl.load(step).to(tl.int32)
    else:
        seed = tl.cast(step, tl.int32)
    # A graph cannot skip the steps that `every` leaves out, but they need not touch memory.
    if number(fractions, rows, row, 0, EACH_ROW) != 0:
        if is_whole:
            _blend_piece(cells, rows, row, begin, count, fractions, seed, EACH_ROW, WEIGHT, AVERAGE, AVERAGES, True)
        else:
            _blend_piece(cells, rows, row, begin, count, fractions, seed, EACH_ROW, WEIGHT, AVERAGE, AVERAGES, False)


@triton.jit
def _descend_piece(
    cells: tl.tensor, rows: tl.tensor, row: tl.tensor, begin: tl.tensor, count: tl.tensor, settings: tl.tuple,
    WEIGHT: tl.constexpr, GRADIENT: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    step, counts, momentum, decay = settings
    weights = pointer(cells, rows, row, begin, 0, WEIGHT, WHOLE)
    gradients = pointer(cells, rows, row, begin, 1, GRADIENT, WHOLE)
    velocities = pointer(cells, rows, row, begin, 2, WEIGHT, WHOLE)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weight = load(weights, at, count, WHOLE)
        direction = load(gradients, at, count, WHOLE)
        if decay != 0:
            direction += decay * weight
        if momentum != 0:
            direction = momentum * load(velocities, at, count, WHOLE) + counts * direction
            store(velocities, at, count, direction.to(WEIGHT), WHOLE)
        store(weights, at, count, (weight - step * direction).to(WEIGHT), WHOLE)


@triton.jit(do_not_specialize=["rows"])
def descend(
    cells: tl.tensor, rows: tl.tensor, steps: tl.tensor, momentum: tl.tensor, decay: tl.tensor, EACH_ROW: tl.constexpr,
    WEIGHT: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, count, is_whole = locate(cells, rows, tl.program_id(0))
    settings = (number(steps, rows, row, 0, EACH_ROW), number(steps, rows, row, 1, EACH_ROW), momentum, decay)
    if is_whole:
        _descend_piece(cells, rows, row, begin, count, settings, WEIGHT, GRADIENT, True)
    else:
        _descend_piece(cells, rows, row, begin, count, settings, WEIGHT, GRADIENT, False)
