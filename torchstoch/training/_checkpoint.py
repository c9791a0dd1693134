"""When a run is written to its checkpoint, and whether a checkpoint belongs to a run."""

import time
from pathlib import Path
from typing import Any

from .._files import PathLike
from ..nn import DBN, RBM
from ..serialization import describe, read_file, write_file

_LEAST_INTERVAL = 1.0  # Seconds.
_TIME_SHARE = 0.02


class Checkpoint:
    """A model file that also holds the state of training. `saved` is that state, if the file exists."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.due = Path(path), 0.0
        self.saved: dict[str, Any] | None = None
        if self.path.is_file():
            self.model, self.saved = read_file(self.path)
            if self.saved is None:
                raise ValueError(
                    f"checkpoint {self.path} is a saved model, which training would overwrite; name another file"
                )

    def restore(self, model: RBM | DBN, identity: dict[str, Any]) -> None:
        """Give `model` the saved weights, if the checkpoint is of the run that `identity` describes."""
        assert self.saved is not None
        theirs = {"model": describe(self.model), **self.saved["identity"]}
        for name, ours in {"model": describe(model), **identity}.items():
            if theirs.get(name) != ours:
                raise ValueError(
                    f"checkpoint {self.path} is from another run: its {name} is {theirs.get(name)}, not {ours}; "
                    "repeat that run's arguments to resume it, or name another file"
                )
        model.load_state_dict(self.model.state_dict())

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def write(self, model: RBM | DBN, training: dict[str, Any]) -> None:
        start = time.monotonic()
        write_file(self.path, model, training)
        end = time.monotonic()
        self.due = end + max(_LEAST_INTERVAL, (end - start) / _TIME_SHARE)
