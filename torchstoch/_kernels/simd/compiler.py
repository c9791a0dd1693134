"""How kernels are compiled, cached and spread over threads."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import event

from ..._progress import say
from ..cache import cached
from ..threads import pool

if numba.config.DISABLE_JIT:
    raise ValueError(
        "NUMBA_DISABLE_JIT is set, but these kernels use vector instructions and run only when compiled; "
        "unset it, or pass backend='torch' where a call takes it"
    )

_ONLY_PRANGE = dict.fromkeys(["comprehension", "reduction", "setitem", "numpy", "stencil", "fusion"], False)

_INLINED = {"forceinline": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Counting references to arrays takes an atomic instruction, which waits for all stores before it.
UNCOUNTED = _INLINED | {"_nrt": False}

inline = numba.njit(**UNCOUNTED)
"""Decorates a function that only kernels call, and that neither makes nor returns an array."""

allocating = numba.njit(**_INLINED, _nrt=True)
"""Decorates one that does."""


@cache
def _edition(subject: Path) -> int:
    """Return a checksum of the sources that the kernels in the folder `subject` can call.

    Numba renews a cached kernel when its own file changes, but not when one that it calls does, as after an upgrade.
    """
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *sorted(subject.glob("*.py"))]
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def _kernel(function: Any, **options: Any) -> Any:
    function.__qualname__ += f"_{_edition(Path(function.__code__.co_filename).parent):08x}"
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cached(numba.njit(**options)(function))


def serial(function: Any) -> Any:
    """Decorate a kernel that is too short to gain from threads."""
    return _kernel(function)


class _Notice(event.Listener):
    """Explains the first wait for the compiler. Loading from the cache raises no event."""

    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].py_func.__module__.startswith("torchstoch."):
            self.given = True
            say("torchstoch: compiling kernels for this CPU; later runs reuse them")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def threaded(function: Any) -> Callable[..., Any]:
    """Decorate a kernel that shares its work out with `prange`.

    Its first argument, the number of threads, is supplied here. Its result must not depend on that number.
    """
    # Numba's cache is keyed by name and not by options, so the twin needs a name of its own.
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ = f"{function.__qualname__}_serial"
    without_pool = _kernel(twin)
    in_pool = _kernel(function, parallel=dict(_ONLY_PRANGE))  # Numba empties the options that it is given.

    def launch(*arguments: Any) -> Any:
        if not pool.is_usable():
            return without_pool(1, *arguments)
        # Even one thread goes through the pool, because the compiler may order the twin's sums differently.
        with pool.lock:
            return in_pool(pool.size(), *arguments)

    return launch
