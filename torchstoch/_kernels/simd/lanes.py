"""A Numba type for 32 floats held in vector registers, and the operations on it.

Numba's loop vectoriser keeps no accumulator in a register across a list of rows, and leaves `exp` scalar.
These intrinsics emit generic LLVM vectors, which LLVM lowers to AVX-512, AVX2 or NEON. `+ - * /` work between
two vectors and between a vector and a number. The first argument of an intrinsic is Numba's own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 32  # One vector of binary units is one uint32.

Lanes = Any  # A vector, as kernels annotate it; it exists only in compiled code.

INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTEGERS = ir.VectorType(INT32, WIDTH)
FLAGS = ir.VectorType(ir.IntType(1), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


lanes_type = _LanesType()


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """Emit the vector of the elements `order` of `first` followed by `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))


def broadcast(builder: Any, scalar: Any, count: int) -> Any:
    """Emit a vector of `count` copies of `scalar`."""
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * count)


def _elementwise(emit: Callable[..., Any], result: Any, *operands: Any) -> Any:
    """An intrinsic's signature and code, for an `emit` that wants each operand as a vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value
            if kind == lanes_type
            else broadcast(builder, context.cast(builder, value, kind, types.float32), WIDTH)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    return result(*operands), generate


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, vectors)


def _define_operator(instruction: str, *operators: Any) -> None:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right, flags=["contract"])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _elementwise(emit, lanes_type)[1](context, builder, signature, values)

    def result_type(left: Any, right: Any) -> Any:
        return lanes_type if lanes_type in (left, right) else None

    # An `overload` would compile a function for each pair of types, and each literal number is a type.
    for python_operator in operators:
        type_callable(python_operator)(lambda _: result_type)
        for operands in [(_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)]:
            lower_builtin(python_operator, *operands)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


@intrinsic
def full(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return _elementwise(lambda builder, vector: vector, lanes_type, value)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _call(builder, "sqrt", x), lanes_type, x)


@intrinsic
def inverse_sqrt(_: Any, x: Any) -> Any:
    """1 / √x for normal numbers, to a few units in the last place. On x86 it takes neither a root nor a division."""

    def emit(builder: Any, x: Any) -> Any:
        root = _call(builder, "sqrt", x)
        root.fastmath.add("fast")
        return builder.fdiv(FLOATS([1.0] * WIDTH), root, flags=["fast"])

    return _elementwise(emit, lanes_type, x)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _call(builder, "fabs", x), lanes_type, x)


@intrinsic
def where_less(_: Any, x: Any, y: Any, if_less: Any, otherwise: Any) -> Any:
    """`if_less` in the lanes where x < y, else `otherwise`."""

    def emit(builder: Any, x: Any, y: Any, if_less: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, y), if_less, otherwise)

    return _elementwise(emit, lanes_type, x, y, if_less, otherwise)


@intrinsic
def bits_less(_: Any, x: Any, y: Any) -> Any:
    """A word whose bit i says whether x < y in lane i."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered("<", x, y), INT32)

    return _elementwise(emit, types.uint32, x, y)


@intrinsic
def from_bits(_: Any, word: Any) -> Any:
    """Bit i of `word` as 0.0 or 1.0 in lane i."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.bitcast(values[0], FLAGS), FLOATS([1.0] * WIDTH), FLOATS(None))

    return lanes_type(types.uint32), generate


@intrinsic
def to_exponent(_: Any, x: Any) -> Any:
    """The floats whose exponent field is the lowest bits of `x`, and whose fraction is zero."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, INTEGERS), INTEGERS([23] * WIDTH)), FLOATS)

    return _elementwise(emit, lanes_type, x)


@intrinsic
def exponent(_: Any, x: Any) -> Any:
    """The whole number n with 2ⁿ ≤ x < 2ⁿ⁺¹, for positive x."""

    def emit(builder: Any, x: Any) -> Any:
        field = builder.lshr(builder.bitcast(x, INTEGERS), INTEGERS([23] * WIDTH))
        return builder.sitofp(builder.sub(field, INTEGERS([127] * WIDTH)), FLOATS)

    return _elementwise(emit, lanes_type, x)


def _fold(combine: Callable[..., Any]) -> Any:
    """A reduction by halves: its order is fixed, so its rounding is too."""

    def emit(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            low = shuffle(builder, x, x, range(half))
            high = shuffle(builder, x, x, range(half, 2 * half))
            x = combine(builder, low, high)
        return builder.extract_element(x, INT32(0))

    return intrinsic(lambda _, x: _elementwise(emit, types.float32, x))


total = _fold(ir.IRBuilder.fadd)
product = _fold(ir.IRBuilder.fmul)
largest = _fold(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x))


def address(context: Any, builder: Any, signature: Any, values: Any, element: Any, first: int = 0) -> Any:
    """Emit a pointer to `element` at `array[index]`, two arguments from `first`; a short index ends in zeros."""
    array_type, index_type = signature.args[first : first + 2]
    index = [
        context.cast(builder, value, kind, types.intp)
        for kind, value in zip(index_type, cgutils.unpack_tuple(builder, values[first + 1]), strict=True)
    ]
    index += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(index))
    array = context.make_array(array_type)(context, builder, values[first])
    if len(index) == array_type.ndim and array_type.layout == "C":
        pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
        return builder.bitcast(pointer, element.as_pointer())
    raise TypeError(f"cannot address vectors in {array_type} by {index_type}")


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The 32 floats of a contiguous array from the tuple `index` on. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, signature, values, FLOATS), align=4, typ=FLOATS)

    return lanes_type(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, x: Any) -> Any:
    """Write `x` where `load` would read."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], address(context, builder, signature, values, FLOATS), align=4)

    return types.none(array, index, lanes_type), generate


def _emit_whole_or_part(builder: Any, count: Any, whole: Any, part: Any) -> None:
    """Only AVX-512 masks at no cost, so whole vectors get a branch of their own. `part` is given the mask."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH)), likely=True) as (if_whole, if_part):
        with if_whole:
            whole()
        with if_part:
            word = builder.sub(builder.shl(INT32(1), builder.trunc(count, INT32)), INT32(1))
            part(builder.bitcast(word, FLAGS))


def _emit_masked(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.masked.{name}.v{WIDTH}f32.p0")
    return builder.call(function, arguments)


@intrinsic
def load_up_to(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Like `load`, but read at most `count` floats and pad them with zeros, for arrays that are not padded."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = address(context, builder, signature, values, FLOATS)
        result = cgutils.alloca_once(builder, FLOATS)

        def part(mask: Any) -> None:
            builder.store(_emit_masked(builder, "load", FLOATS, source, INT32(4), mask, FLOATS(None)), result)

        _emit_whole_or_part(builder, values[2], lambda: builder.store(builder.load(source, align=4), result), part)
        return builder.load(result)

    return lanes_type(array, index, types.intp), generate


@intrinsic
def store_up_to(_: Any, array: Any, index: Any, count: Any, x: Any) -> Any:
    """Write `x` where `load_up_to` would read."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = address(context, builder, signature, values, FLOATS)

        def part(mask: Any) -> None:
            _emit_masked(builder, "store", ir.VoidType(), values[3], target, INT32(4), mask)

        _emit_whole_or_part(builder, values[2], lambda: builder.store(values[3], target, align=4), part)

    return types.none(array, index, types.intp, lanes_type), generate


def _prefetcher(for_writing: bool, elements: int = WIDTH) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = address(context, builder, signature, values, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [start.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for cache_line in range(0, elements * signature.args[0].dtype.bitwidth // 8, 64):
            line = builder.gep(start, [INT32(cache_line)])
            builder.call(function, [line, INT32(int(for_writing)), INT32(2), INT32(1)])

    return intrinsic(lambda _, array, index: (types.none(array, index), generate))


# Start to bring 32 elements from `array[index]` on into the cache. Any index is safe.
prefetch = _prefetcher(for_writing=False)
prefetch_line = _prefetcher(for_writing=False, elements=1)
claim = _prefetcher(for_writing=True)  # Also takes them from the other cores, ahead of a store.
