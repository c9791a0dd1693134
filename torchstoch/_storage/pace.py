"""How often checkpoints are written."""

import time
from collections.abc import Callable

from .._warn import warn
from .files import FileInUse

_LEAST_INTERVAL = 1.0  # Seconds.
_RETRY_INTERVAL = 30.0
_TIME_FRACTION = 0.02  # The most of a run's time that goes into writing.


class Pace:
    """Spaces the writes of a checkpoint: at once, then once a second, or less often if they are slow."""

    def __init__(self) -> None:
        self.due = 0.0
        self.last_write = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def run(self, write: Callable[[], object]) -> None:
        start = time.monotonic()
        try:
            write()
        except FileInUse as error:
            warn(f"the checkpoint is out of date, and the run goes on: {error}")
            self.due = time.monotonic() + _RETRY_INTERVAL
            return
        end = time.monotonic()
        # One slow write must not leave minutes of work unsaved, so the faster of two sets the pace.
        self.due = end + max(_LEAST_INTERVAL, min(end - start, self.last_write) / _TIME_FRACTION)
        self.last_write = end - start
