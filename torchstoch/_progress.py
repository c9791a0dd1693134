"""Progress bars, which redraw themselves in a terminal or a notebook and write a few whole lines to a log."""

import sys
from time import monotonic
from typing import Any

from tqdm.auto import tqdm

# A log gets a line each time that the work's age has grown by half, within these bounds, in seconds.
_LEAST_INTERVAL = 10
_MOST_INTERVAL = 600


def _can_redraw(stream: Any) -> bool:
    is_notebook = type(stream).__module__.startswith("ipykernel.")
    return is_notebook or (hasattr(stream, "isatty") and stream.isatty())


class Bar(tqdm):
    """The library's one bar. It takes the arguments of `tqdm`, and writes to the standard error."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._is_logged = not _can_redraw(sys.stderr)
        self._started = monotonic()
        self._due = self._started + _LEAST_INTERVAL
        if self._is_logged:
            options["ncols"] = 0  # The figures alone.
        if sys.stderr is None:  # As under pythonw on Windows.
            options["disable"] = True
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None, *rest: Any, **options: Any) -> Any:
        if not self._is_logged:
            return super().display(msg, pos, *rest, **options)
        now = monotonic()
        if msg is None and self.disable:  # It is closing, and tqdm ends the line.
            self.fp.write(str(self))
        elif msg is None and now >= self._due:
            print(self, file=self.fp, flush=True)
            self._due = now + min(max((now - self._started) / 2, _LEAST_INTERVAL), _MOST_INTERVAL)
        return False

    def clear(self, *arguments: Any, **options: Any) -> None:
        if not self._is_logged:
            super().clear(*arguments, **options)


def say(message: str) -> None:
    """Write a line to the standard error, above any bars."""
    if sys.stderr is not None:
        tqdm.write(message, sys.stderr)
