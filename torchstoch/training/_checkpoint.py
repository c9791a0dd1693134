"""When a run is written to its checkpoint, and whether a checkpoint belongs to a run."""

import time
import zlib
from pathlib import Path
from typing import Any

from .._files import PathLike, remove_partial_writes
from ..nn import DBN, RBM
from ..serialization import describe, read_file, write_file

_LEAST_INTERVAL = 1.0  # Seconds.
_TIME_SHARE = 0.02


def fingerprint(model: RBM | DBN) -> str:
    """Tells starting weights apart. All new models are alike, so that a script can resume without seeding one."""
    values = model.state_dict()
    if not any(value.any() for name, value in values.items() if name.endswith("bias")):
        return "a new model"
    checksum = 0
    for value in values.values():
        checksum = zlib.crc32(value.float().contiguous().numpy(force=True).data, checksum)
    return f"weights with checksum {checksum:08x}"


class Checkpoint:
    """A model file that also holds the state of training. `saved` is that state, if the file exists."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.due, self.last_write = Path(path), 0.0, 0.0
        remove_partial_writes(path)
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
        if identity["start"] == fingerprint(self.model):  # The interrupted model itself.
            identity = identity | {"start": self.saved["identity"]["start"]}
        theirs = {"model": describe(self.model), **self.saved["identity"]}
        for name, ours in {"model": describe(model), **identity}.items():
            if theirs.get(name) != ours:
                raise ValueError(
                    f"checkpoint {self.path} is from another run: its {name} is {theirs.get(name)}, not {ours}; "
                    "repeat that run's arguments to resume it, or name another file"
                    + (" (random transforms and samplers give other data at each reading)" if name == "data" else "")
                )
        model.load_state_dict(self.model.state_dict())

    def rewind(self, model: RBM | DBN) -> None:
        """Give `model` the weights in the file, by which a later call will know it."""
        if self.path.is_file():
            model.load_state_dict(read_file(self.path)[0].state_dict())

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def write(self, model: RBM | DBN, training: dict[str, Any]) -> None:
        start = time.monotonic()
        write_file(self.path, model, training)
        end = time.monotonic()
        # One slow write must not leave minutes of work unsaved, so the faster of two sets the pace.
        self.due = end + max(_LEAST_INTERVAL, min(end - start, self.last_write) / _TIME_SHARE)
        self.last_write = end - start
