"""Compiled kernels on disk. They only save time, so no fault of theirs ends a run."""

from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache

from .._warn import warn


class _ForgivingCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a file that a crash has emptied or cut can raise nearly anything.
            self._forget()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            self._forget()  # The index is written first, and may now name a file that holds another signature.
            cause = getattr(error, "strerror", None) or type(error).__name__
            _warn_of_compiling(f"compiled kernels could not be kept ({cause})")

    def _forget(self) -> None:
        with suppress(OSError):
            self.flush()


def _warn_of_compiling(cause: str) -> None:
    warn(f"{cause}, so each run compiles them again; set NUMBA_CACHE_DIR to another folder")


def cached(kernel: Any) -> Any:
    """Do to a Numba function what `cache=True` would, except that a damaged entry is compiled again."""
    try:
        kernel._cache = _ForgivingCache(kernel.py_func)
    except RuntimeError:
        _warn_of_compiling("no folder for compiled kernels is writable")
    return kernel
