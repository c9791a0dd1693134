"""Lets a kernel reach any number of tensors through one table of their addresses, and sum their bits."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd.lanes import FLOATS, INTEGERS, WIDTH, lanes_type

AHEAD = 512  # Elements to prefetch by. The processor's own prefetching stops at the end of each page.


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """Return an integer address as a pointer to float32."""
    pointer_type = types.CPointer(types.float32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64), generate


@intrinsic
def add_bits(_: Any, x: Any, y: Any) -> Any:
    """Add the bit patterns of two vectors as 32-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.add(*(builder.bitcast(each, INTEGERS) for each in values)), FLOATS)

    return lanes_type(x, y), generate


@intrinsic
def total_bits(_: Any, x: Any) -> Any:
    """Add up the bit patterns in a vector as 32-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(INTEGERS.element, [INTEGERS])
        add_up = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.add.v{WIDTH}i32")
        return builder.call(add_up, [builder.bitcast(values[0], INTEGERS)])

    return types.int32(x), generate
