"""When a run is written to its checkpoint, and whether a checkpoint belongs to a run."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from .._processes import ProcessGroup
from .._storage.files import PathLike, check_writable, remove_partial_writes
from .._storage.identities import check_same_run, checksum, identify, kept_defaults
from .._storage.pace import Pace
from ..nn._belief_net import BeliefNet
from ..serialization import read_file, write_file


def _fingerprint(model: BeliefNet) -> str:
    """Tell starting weights apart. All new models are alike, so that a script can resume without seeding one."""
    return "a new model" if model._is_new() else f"weights with checksum {checksum(model._plain_state().values())}"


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

    def begin(self, model: BeliefNet, settings: Any, left_out: Iterable[str]) -> Any:
        """Give `model` the saved weights, if there are any and they are of this run, and return its settings.

        Those are the dataclass `settings`, except that a resumed run keeps its own values for arguments that both calls
        have `left_out`. A better default in a later release then orphans no checkpoint.
        """
        origin = {"model": str(model._description()), "start": _fingerprint(model)}
        self.identity = identify(self.identity | origin | asdict(settings), left_out)
        if self.saved is None:
            return settings
        theirs = self.saved["identity"]
        if self.identity["start"] == _fingerprint(self.model):  # It is the interrupted model itself.
            self.identity["start"] = theirs["start"]
        check_same_run(self.path, theirs, self.identity)
        settings = replace(settings, **kept_defaults(theirs, self.identity))
        self.identity = dict(theirs)
        model.load_state_dict(self.model.state_dict())
        return settings

    def check_writable(self) -> None:
        """Fail now if the file's folder cannot be written to."""
        self.processes.from_leader(partial(check_writable, self.path.parent))

    def rewind(self, model: BeliefNet) -> None:
        """Give `model` the weights in the file, by which a later call will know it."""
        if self.processes.is_leader and self.path.is_file():
            model.load_state_dict(read_file(self.path)[0].state_dict())

    def is_due(self) -> bool:
        return self.processes.from_leader(self.pace.is_due)

    def write(self, model: BeliefNet, training: dict[str, Any]) -> None:
        write = partial(write_file, self.path, model, training | {"identity": self.identity})
        self.processes.from_leader(lambda: self.pace.run(write))
