"""Weights rounded to 13-bit whole numbers, the copy that training samples with.

Eight of them add up in an int16 without overflow, and both directions of an RBM see the same numbers, so the
chains are exact Gibbs chains of a model whose weights are off by half a quantum at most.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...simd.lanes import FLOATS, INT32, INTEGERS, WIDTH, address, lanes_type, shuffle

GROUP = 8
_LARGEST = 2**15 // GROUP - 1
_FINEST_QUANTUM = 2.0**-10
_SHORT = ir.IntType(16)
_SHORTS = ir.VectorType(_SHORT, WIDTH)


def quantum_for(largest_weight: float) -> float:
    """The value of 1 in the rounded copy: the smallest power of two that leaves room for every weight."""
    if not math.isfinite(largest_weight) or largest_weight <= _LARGEST * _FINEST_QUANTUM:
        return _FINEST_QUANTUM
    return 2.0 ** math.ceil(math.log2(largest_weight / _LARGEST))


@intrinsic
def sum_rounded_rows(_: Any, panels: Any, panel_index: Any, lists: Any, list_index: Any) -> Any:
    """The sum of the eight rows of `panels[panel_index]` whose offsets start at `lists[list_index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        panel = address(context, builder, signature, values, _SHORT)
        offsets = address(context, builder, signature, values, INT32, first=2)
        result = _SHORTS(None)
        for position in range(GROUP):
            offset = builder.zext(builder.load(builder.gep(offsets, [INT32(position)])), ir.IntType(64))
            row = builder.bitcast(builder.gep(panel, [offset]), _SHORTS.as_pointer())
            result = builder.add(result, builder.load(row, align=2))
        return builder.sitofp(result, FLOATS)

    return lanes_type(panels, panel_index, lists, list_index), generate


@intrinsic
def store_rounded(_: Any, panels: Any, index: Any, x: Any) -> Any:
    """Write `x`, rounded to the nearest whole numbers, from `panels[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # The sum has no fraction bits left, and its low half is the whole number in two's complement.
        shifted = builder.fadd(values[2], FLOATS([1.5 * 2**23] * WIDTH))
        whole = builder.trunc(builder.bitcast(shifted, INTEGERS), _SHORTS)
        builder.store(whole, address(context, builder, signature, values, _SHORTS), align=2)

    return types.none(panels, index, lanes_type), generate


@intrinsic
def transpose_block(_: Any, source: Any, source_index: Any, target: Any, target_index: Any) -> Any:
    """Write the transpose of the 32 x 32 block at `source[source_index]` to `target[target_index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        read, write = (address(context, builder, signature, values, _SHORTS, first) for first in (0, 2))
        rows = [builder.load(builder.gep(read, [INT32(row)]), align=2) for row in range(WIDTH)]
        # Swap the off-diagonal halves, then the off-diagonal quarters within each half, and so on.
        for span in (16, 8, 4, 2, 1):
            upper = [lane - span + WIDTH if lane & span else lane for lane in range(WIDTH)]
            lower = [lane + WIDTH if lane & span else lane + span for lane in range(WIDTH)]
            for row in (row for row in range(WIDTH) if not row & span):
                pair = rows[row], rows[row + span]
                rows[row] = shuffle(builder, *pair, upper)
                rows[row + span] = shuffle(builder, *pair, lower)
        for row in range(WIDTH):
            builder.store(rows[row], builder.gep(write, [INT32(row)]), align=2)

    return types.none(source, source_index, target, target_index), generate
