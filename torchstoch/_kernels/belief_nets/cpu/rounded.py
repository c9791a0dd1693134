"""Numbers rounded to 13 bits, such as the copy of the weights that training samples with.

Eight of them add up in an int16 without overflow, and both directions of an RBM see the same numbers, so the
chains are exact Gibbs chains of a model whose weights are off by half a quantum at most. The errors from which a
large batch's gradient is summed are rounded in the same way, by far less than their sampling noise.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...simd.lanes import FLOATS, INT32, INTEGERS, WIDTH, address, lanes_type, shuffle

GROUP = 8
LARGEST = 2**15 // GROUP - 1
FINEST_QUANTUM = 2.0**-10
COARSEST_QUANTUM = 2.0**-7  # Past this, at a weight of 32, rounding would blur the small weights.
_ROUNDER = FLOATS([1.5 * 2**23] * WIDTH)  # A sum with this has no fraction bits left.
_INT64 = ir.IntType(64)
_SHORT = ir.IntType(16)
_SHORTS = ir.VectorType(_SHORT, WIDTH)
_WORDS = ir.VectorType(INT32, WIDTH // 2)
_HALF_WORD = _WORDS([16] * _WORDS.count)


def quantum_for(largest_weight: float) -> float:
    """Return the value of 1 in the rounded copy: the smallest power of two that leaves room for every weight."""
    if not math.isfinite(largest_weight) or largest_weight <= LARGEST * FINEST_QUANTUM:
        return FINEST_QUANTUM
    return 2.0 ** math.ceil(math.log2(largest_weight / LARGEST))


def _emit_group_sum(builder: Any, panel: Any, offsets: Any) -> Any:
    """Emit the sum of the eight rows of `panel` that `offsets` names, as 16 words with two lanes in each."""
    pairs = builder.bitcast(offsets, _INT64.as_pointer())
    result = _SHORTS(None)
    for position in range(GROUP // 2):  # Loads are what limits this loop, so offsets are read two at a time.
        pair = builder.load(builder.gep(pairs, [_INT64(position)]), align=4)
        for offset in (builder.and_(pair, _INT64(2**32 - 1)), builder.lshr(pair, _INT64(32))):
            row = builder.bitcast(builder.gep(panel, [offset]), _SHORTS.as_pointer())
            result = builder.add(result, builder.load(row, align=2))
    return builder.bitcast(result, _WORDS)


@intrinsic
def sum_rounded_rows(_: Any, panels: Any, panel_index: Any, lists: Any, list_index: Any, end: Any) -> Any:
    """Return the sum of the rows of `panels[panel_index]` whose offsets are in `lists[list_index]`, up to `end`.

    Even and odd lanes are widened and summed apart, which takes shifts in place of the slower shuffles.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        panel = address(context, builder, signature, values, _SHORT)
        place = cgutils.alloca_once_value(builder, address(context, builder, signature, values, INT32, first=2))
        sums = [cgutils.alloca_once_value(builder, _WORDS(None)) for _parity in range(2)]
        test, body, done = (builder.append_basic_block() for _block in range(3))
        builder.branch(test)

        builder.position_at_end(test)
        offsets = builder.load(place)
        builder.cbranch(builder.icmp_unsigned("!=", builder.load(offsets), values[4]), body, done)

        builder.position_at_end(body)
        words = _emit_group_sum(builder, panel, offsets)
        for total, in_high_half in zip(sums, (builder.shl(words, _HALF_WORD), words), strict=True):
            builder.store(builder.add(builder.load(total), builder.ashr(in_high_half, _HALF_WORD)), total)
        builder.store(builder.gep(offsets, [INT32(GROUP)]), place)
        builder.branch(test)

        builder.position_at_end(done)
        order = [lane // 2 + lane % 2 * WIDTH // 2 for lane in range(WIDTH)]
        even, odd = map(builder.load, sums)
        return builder.sitofp(shuffle(builder, even, odd, order), FLOATS)

    return lanes_type(panels, panel_index, lists, list_index, types.uint32), generate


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
