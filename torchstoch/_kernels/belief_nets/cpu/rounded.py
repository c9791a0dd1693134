"""Weights rounded to 13-bit whole numbers, the copy that training samples with.

Eight of them add up in an int16 without overflow, and both directions of an RBM see the same numbers, so the
chains are exact Gibbs chains of a model whose weights are off by half a quantum at most.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...simd.lanes import FLOATS, INT32, INTEGERS, WIDTH, address, lanes_type

GROUP = 8
_LARGEST = 2**15 // GROUP - 1
FINEST_QUANTUM = 2.0**-10
COARSEST_QUANTUM = 2.0**-7  # Past this, at a weight of 32, rounding would blur the small weights.
_SHORT = ir.IntType(16)
_SHORTS = ir.VectorType(_SHORT, WIDTH)


def quantum_for(largest_weight: float) -> float:
    """Return the value of 1 in the rounded copy: the smallest power of two that leaves room for every weight."""
    if not math.isfinite(largest_weight) or largest_weight <= _LARGEST * FINEST_QUANTUM:
        return FINEST_QUANTUM
    return 2.0 ** math.ceil(math.log2(largest_weight / _LARGEST))


@intrinsic
def sum_rounded_rows(_: Any, panels: Any, panel_index: Any, lists: Any, list_index: Any) -> Any:
    """Return the sum of the eight rows of `panels[panel_index]` whose offsets start at `lists[list_index]`."""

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
def store_weights(_: Any, panels: Any, index: Any, x: Any) -> Any:
    """Write `x` from `panels[index]` on, rounded to the nearest whole numbers if the panels hold such."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = values[2]
        if panels.dtype == types.int16:
            # The sum has no fraction bits left, and its low half is the whole number in two's complement.
            shifted = builder.fadd(vector, FLOATS([1.5 * 2**23] * WIDTH))
            vector = builder.trunc(builder.bitcast(shifted, INTEGERS), _SHORTS)
        builder.store(vector, address(context, builder, signature, values, vector.type), align=2)

    return types.none(panels, index, lanes_type), generate
