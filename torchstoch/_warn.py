"""Warnings that point at the user's own line."""

import inspect
import warnings

# PyTorch's decorators, such as `no_grad`, and context managers lie between the library's own frames.
_SKIPPED_PACKAGES = {"torchstoch", "torch", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning from the nearest caller outside the library, however deep the call that raises it."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED_PACKAGES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
