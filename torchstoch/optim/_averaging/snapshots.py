"""Copies of a run's averages on disk."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ..._storage.archives import Format
from .._tensors import checksum, whole

_FORMAT = Format("torchstoch averages", "PostHocAveraging")


def write_snapshot(folder: Path, step: int, averages: Mapping[int, Sequence[Tensor]]) -> str:
    """Write the averages of each parameter, by its position in the optimizer, and return the name of the file.

    The name follows from the contents. So runs that share a folder never overwrite each other's snapshots, even if
    they began at one checkpoint, and the processes of one run agree on it.
    """
    gathered = {position: [whole(average).cpu() for average in each] for position, each in averages.items()}
    checksums = [checksum(average) for each in gathered.values() for average in each]
    name = f"averages-{step:09}-{hashlib.sha256(repr(checksums).encode()).hexdigest()[:12]}.pt"
    _FORMAT.write(folder / name, {"averages": gathered})
    return name


def read_snapshot(path: Path) -> dict[int, list[Tensor]]:
    return _FORMAT.read(path)["averages"]
