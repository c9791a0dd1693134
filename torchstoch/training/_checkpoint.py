"""When a run is written to its checkpoint, and whether a checkpoint belongs to a run."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

from .._processes import ProcessGroup
from .._storage.files import PathLike, remove_partial_writes
from .._storage.identities import check_same_run
from .._storage.pace import Pace
from ..nn._belief_net import BeliefNet
from ..serialization import describe, read_file, write_file


def _fingerprint(model: BeliefNet) -> str:
    """Tells starting weights apart. All new models are alike, so that a script can resume without seeding one."""
    values = model.state_dict()
    if not any(value.any() for name, value in values.items() if name.endswith("bias")):
        return "a new model"
    checksum = 0
    for value in values.values():
        checksum = zlib.crc32(value.float().contiguous().numpy(force=True).data, checksum)
    return f"weights with checksum {checksum:08x}"


class Checkpoint:
    """A model file that also holds the state of training. Only the leading process touches the file.

    Attributes:
        saved: That state, if the file exists.
        identity: What makes this run itself; `begin` completes it.
    """

    def __init__(self, path: PathLike, processes: ProcessGroup, data: str) -> None:
        self.path = Path(path)
        self.processes = processes
        self.pace = Pace()
        self.identity: dict[str, Any] = {"data": data, "number of processes": processes.size}
        self.model, self.saved = processes.from_leader(self._read)

    def _read(self) -> tuple[Any, dict[str, Any] | None]:
        remove_partial_writes(self.path)
        if not self.path.is_file():
            return None, None
        model, saved = read_file(self.path)
        if saved is None:
            raise ValueError(
                f"checkpoint {self.path} is a saved model, which training would overwrite; name another file"
            )
        return model, saved

    def begin(self, model: BeliefNet, settings: dict[str, Any]) -> None:
        """Give `model` the saved weights, if there are any and they are of this run."""
        self.identity |= {"model": str(describe(model)), **settings, "start": _fingerprint(model)}
        if self.saved is None:
            return
        theirs = self.saved["identity"]
        if self.identity["start"] == _fingerprint(self.model):  # It is the interrupted model itself.
            self.identity["start"] = theirs["start"]
        check_same_run(self.path, theirs, self.identity)
        model.load_state_dict(self.model.state_dict())

    def rewind(self, model: BeliefNet) -> None:
        """Give `model` the weights in the file, by which a later call will know it."""
        if self.processes.is_leader and self.path.is_file():
            model.load_state_dict(read_file(self.path)[0].state_dict())

    def is_due(self) -> bool:
        return self.processes.from_leader(self.pace.is_due)

    def write(self, model: BeliefNet, training: dict[str, Any]) -> None:
        write = partial(write_file, self.path, model, training | {"identity": self.identity})
        self.processes.from_leader(lambda: self.pace.run(write))
