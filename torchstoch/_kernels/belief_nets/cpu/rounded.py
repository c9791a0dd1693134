"""Numbers rounded to 13 bits, such as the copy of the weights that training samples with.

Eight of them add up in an int16 without overflow, and both directions of an RBM see the same numbers, so the
chains are exact Gibbs chains of a model whose weights are off by half a quantum at most. The errors from which a
large batch's gradient is summed are rounded in the same way, by far less than their sampling noise.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...simd.lanes import FLOATS, INTEGERS, WIDTH, address, lanes_type

GROUP = 8
LARGEST = 2**15 // GROUP - 1
FINEST_QUANTUM = 2.0**-10
COARSEST_QUANTUM = 2.0**-7  # Past this, at a weight of 32, rounding would blur the small weights.
_ROUNDER = FLOATS([1.5 * 2**23] * WIDTH)  # A sum with this has no fraction bits left.
_INT64 = ir.IntType(64)
_SHORT = ir.IntType(16)
_SHORTS = ir.VectorType(_SHORT, WIDTH)


def quantum_for(largest_weight: float) -> float:
    """Return the value of 1 in the rounded copy: the smallest power of two that leaves room for every weight."""
    if not math.isfinite(largest_weight) or largest_weight <= LARGEST * FINEST_QUANTUM:
        return FINEST_QUANTUM
    return 2.0 ** math.ceil(math.log2(largest_weight / LARGEST))


@intrinsic
def sum_rounded_rows(_: Any, panels: Any, panel_index: Any, lists: Any, list_index: Any) -> Any:
    """Return the sum of the eight rows of `panels[panel_index]` whose offsets start at `lists[list_index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        panel = address(context, builder, signature, values, _SHORT)
        pairs = address(context, builder, signature, values, _INT64, first=2)
        result = _SHORTS(None)
        for position in range(GROUP // 2):  # Loads are what limits this loop, so offsets are read two at a time.
            pair = builder.load(builder.gep(pairs, [_INT64(position)]), align=4)
            for offset in (builder.and_(pair, _INT64(2**32 - 1)), builder.lshr(pair, _INT64(32))):
                row = builder.bitcast(builder.gep(panel, [offset]), _SHORTS.as_pointer())
                result = builder.add(result, builder.load(row, align=2))
        return builder.sitofp(result, FLOATS)

    return lanes_type(panels, panel_index, lists, list_index), generate


@intrinsic
def is_rounded(_: Any, panels: Any) -> Any:
    """Say whether `panels` hold whole numbers. The compiler drops the branch that is not taken."""
    return types.boolean(panels), lambda *_: ir.IntType(1)(panels.dtype == types.int16)


@intrinsic
def store_in_panel(_: Any, panels: Any, index: Any, x: Any) -> Any:
    """Write `x` from `panels[index]` on, rounded if the panels hold whole numbers, and return what was written."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[2]
        written = vector
        if panels.dtype == types.int16:
            shifted = builder.fadd(vector, _ROUNDER)
            written = builder.fsub(shifted, _ROUNDER)
            # The low half of the sum is the whole number in two's complement.
            vector = builder.trunc(builder.bitcast(shifted, INTEGERS), _SHORTS)
        builder.store(vector, address(context, builder, signature, values, vector.type), align=2)
        return written

    return lanes_type(panels, index, lanes_type), generate
