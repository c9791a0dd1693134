"""Lets a kernel reach any number of tensors through one table of their addresses."""

from typing import Any

from numba import types
from numba.extending import intrinsic

AHEAD = 512  # Elements to prefetch by. The processor's own prefetching stops at the end of each page.


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """Return an integer address as a pointer to float32."""
    pointer_type = types.CPointer(types.float32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64), generate
