"""How kernels are compiled, cached and spread over threads."""

import os
import sys
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core import event
from tqdm.auto import tqdm

from ..._warn import warn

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
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        warn("no folder for compiled kernels is writable, so each run compiles them again; set NUMBA_CACHE_DIR")
        return numba.njit(**options)(function)


def serial(function: Any) -> Any:
    """Decorate a kernel that is too short to gain from threads."""
    return _kernel(function)


class _Notice(event.Listener):
    """Explains the first wait for the compiler. Loading from the cache raises no event."""

    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].py_func.__module__.startswith("torchstoch."):
            self.given = True
            tqdm.write("torchstoch: compiling kernels for this CPU; later runs reuse them", sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


class _Pool:
    """Numba's thread pool, kept at PyTorch's size."""

    def __init__(self) -> None:
        # Numba's fallback pool aborts the process if two Python threads enter it at once.
        self.lock = threading.Lock()
        self.owner = os.getpid()
        self.caller = threading.local()

    def size(self) -> int:
        wanted = torch.get_num_threads()
        size = min(wanted, numba.config.NUMBA_NUM_THREADS)
        if getattr(self.caller, "size", None) != size:
            numba.set_num_threads(size)
            torch.set_num_threads(wanted)  # Starting Numba's pool resets the OpenMP count that they share.
            self.caller.size = size
        return size


_pool = _Pool()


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
        # OpenMP's threads do not survive a fork, such as that of a DataLoader worker. Elsewhere even one thread
        # goes through the pool, because the compiler may order the twin's sums differently.
        if os.getpid() != _pool.owner:
            return without_pool(1, *arguments)
        with _pool.lock:
            return in_pool(_pool.size(), *arguments)

    return launch
