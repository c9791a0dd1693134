"""Loops that threads share, at a third of the time that `prange` takes to compile.

Numba optimises the body of a `prange` four times over, once for each wrapper around it. Here the kernel itself is what
the pool's threads call, as after fork(2): its leader reaches `share`, starts the members, and waits for them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..threads import pool
from .compiler import serial

LEADER = -1
_INT64 = ir.IntType(64)
_POINTER = ir.IntType(8).as_pointer()
_LOOP = ir.FunctionType(ir.VoidType(), [_POINTER.as_pointer(), _INT64.as_pointer(), _INT64.as_pointer(), _POINTER])
_PARALLEL_FOR = ir.FunctionType(ir.VoidType(), [_LOOP.as_pointer(), *_LOOP.args, _INT64, _INT64, _INT64])
_TEAM_ARGUMENTS = slice(2, 5)  # Numba passes the places for a result and an exception first, and flattens tuples.


class Team(NamedTuple):
    """The threads of one call, and which of them is running.

    Attributes:
        parallel_for: The address of the function that runs a ufunc's loop in Numba's pool.
        size: The number of members. The leader of a team of one does the work itself.
        member: Its number from 0, or `LEADER`.
    """

    parallel_for: int
    size: int
    member: int


def _emit_member_loop(builder: Any, frame_type: Any) -> Any:
    """Emit a ufunc's loop that calls the kernel for each member. Its one operand, as an address, is their number."""
    kernel = builder.function
    loop = ir.Function(builder.module, _LOOP, f"{kernel.name}.members")
    loop.linkage = "internal"
    operands, counts, _, data = loop.args
    builder = ir.IRBuilder(loop.append_basic_block())
    frame = builder.bitcast(data, frame_type.as_pointer())
    first = builder.ptrtoint(builder.load(operands), _INT64)
    with cgutils.for_range(builder, builder.load(counts)) as turn:
        results = [cgutils.alloca_once(builder, argument.type.pointee) for argument in kernel.args[:2]]
        given = [builder.load(cgutils.gep_inbounds(builder, frame, 0, at)) for at in range(2, len(kernel.args))]
        arguments = [*results, *given]
        arguments[_TEAM_ARGUMENTS.stop - 1] = builder.add(first, turn.index)
        status = builder.call(kernel, arguments, attrs=("noinline",))
        with builder.if_then(builder.icmp_signed(">", status, status.type(0)), likely=False):
            builder.store(_INT64(1), cgutils.gep_inbounds(builder, frame, 0, len(kernel.args)))
    builder.ret_void()
    return loop


def _emit_fork(context: Any, builder: Any) -> None:
    """Emit the call of the kernel in each member, through a frame of its arguments and a flag for failure."""
    arguments = builder.function.args
    parallel_for, size, _ = arguments[_TEAM_ARGUMENTS]
    frame = cgutils.alloca_once(builder, ir.LiteralStructType([*(each.type for each in arguments), _INT64]))
    for at, value in [*enumerate([*arguments, _INT64(0)])][2:]:
        builder.store(value, cgutils.gep_inbounds(builder, frame, 0, at))
    loop = _emit_member_loop(builder, frame.type.pointee)
    operands, counts, strides = (cgutils.alloca_once_value(builder, each) for each in (_POINTER(None), size, _INT64(1)))
    builder.call(
        builder.inttoptr(parallel_for, _PARALLEL_FOR.as_pointer()),
        [loop, operands, counts, strides, builder.bitcast(frame, _POINTER), _INT64(0), _INT64(1), size],
    )
    has_failed = builder.load(cgutils.gep_inbounds(builder, frame, 0, len(arguments)))
    with builder.if_then(builder.icmp_signed("!=", has_failed, _INT64(0)), likely=False):
        context.call_conv.return_user_exc(builder, MemoryError, ("a kernel's thread could not allocate its scratch",))


@intrinsic
def share(_: Any, team: Any, tasks: Any) -> Any:
    """Return this thread's part of `range(tasks)`. That of a leader is empty, and comes when the members are done.

    A kernel has one such loop, in its own body. Every thread runs the statements around it, so those that write to
    shared memory belong under `if team.member == LEADER`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not all(each.name.startswith("arg.team.") for each in builder.function.args[_TEAM_ARGUMENTS]):
            raise TypeError("share must be called by a kernel whose first argument is `team`")
        _, size, member = builder.function.args[_TEAM_ARGUMENTS]
        is_leader = builder.icmp_signed("==", member, _INT64(LEADER))
        has_members = builder.icmp_signed(">", size, _INT64(1))
        with builder.if_then(builder.and_(is_leader, has_members)):
            _emit_fork(context, builder)
        first = builder.select(is_leader, _INT64(0), member)
        count = builder.select(builder.and_(is_leader, has_members), _INT64(0), values[1])
        part = context.make_helper(builder, signature.return_type)
        part.start = builder.sdiv(builder.mul(count, first), size)
        part.stop = builder.sdiv(builder.mul(count, builder.add(first, _INT64(1))), size)
        part.step = _INT64(1)
        return part._getvalue()

    return types.range_state64_type(team, types.int64), generate


@cache
def _leader_of(size: int) -> Team:
    return Team(binding.address_of_symbol("numba_parallel_for") if size > 1 else 0, size, LEADER)


def teamed(function: Any) -> Callable[..., Any]:
    """Decorate a kernel that shares its work out with `share`.

    Its first argument, `team`, is supplied here. Its result must not depend on the size of that.
    """
    kernel = serial(function)

    def launch(*arguments: Any) -> Any:
        if not pool.is_usable():
            return kernel(_leader_of(1), *arguments)
        with pool.lock:
            return kernel(_leader_of(pool.size()), *arguments)

    return launch
