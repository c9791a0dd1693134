"""Copies of a run's averages on disk. With sharded parameters each process writes its own shards, to its own file."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ..._storage.archives import Contents, Format
from .._chunks import read_checksums
from .._pytorch import local_shard, shard_offset
from .._shards import is_sharded

Averages = Mapping[int, Sequence[Tensor]]  # Those of each parameter, by its position in the optimizer.

_RANK = "RANK"  # In the name of a sharded snapshot, where each file has its process's.


def _with_offsets(contents: Contents) -> Contents:
    """Version 1 held only whole tensors."""
    return contents | {"offsets": {at: (0,) * each[0].ndim for at, each in contents["averages"].items()}}


_FORMAT = Format("torchstoch averages", "PostHocAveraging", (_with_offsets,))


def name_snapshot(step: int, averages: Averages) -> str:
    """Return a name that follows from the contents. With sharded parameters, every process must call this.

    So runs that share a folder never overwrite each other's snapshots, even if they began at one checkpoint, and the
    processes of one run agree on it.
    """
    tensors = [average for each in averages.values() for average in each]
    digests: list[str | None] = [_digest(read_checksums(tensors))]
    if not any(map(is_sharded, tensors)):
        return f"averages-{step:09}-{digests[0]}.pt"
    digests *= dist.get_world_size()
    dist.all_gather_object(digests, digests[0])
    return f"averages-{step:09}-{_digest(digests)}-{_RANK}-of-{len(digests)}.pt"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _files(path: Path) -> list[Path]:
    """Return the files of a snapshot, by the rank of the process that wrote each."""
    if _RANK not in path.name:
        return [path]
    count = int(path.stem.rpartition("-")[2])
    return [path.with_name(path.name.replace(_RANK, str(rank))) for rank in range(count)]


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _offset(tensor: Tensor) -> tuple[int, ...]:
    return shard_offset(tensor) if is_sharded(tensor) else (0,) * tensor.ndim


def is_on_disk(path: Path) -> bool:
    return all(file.exists() for file in _files(path))


def write_snapshot(path: Path, averages: Averages) -> None:
    files = _files(path)
    shards = {position: [local_shard(average).cpu() for average in each] for position, each in averages.items()}
    offsets = {position: _offset(each[0]) for position, each in averages.items()}
    _FORMAT.write(files[_rank() % len(files)], {"averages": shards, "offsets": offsets})


def read_snapshot(path: Path, parameters: Mapping[int, Tensor]) -> dict[int, list[Tensor]]:
    """Return this process's part of these parameters' averages, however they were cut when they were written."""
    files = _files(path)
    own = files.pop(_rank() % len(files))
    found: dict[int, list[Tensor]] = {}
    missing = dict(parameters)
    for file in (own, *files):
        contents = _FORMAT.read(file)
        for position, parameter in list(missing.items()):
            stored, offset = contents["averages"][position], contents["offsets"][position]
            shape = local_shard(parameter).shape
            if (stored[0].shape, offset) == (shape, _offset(parameter)):
                found[position] = stored
                del missing[position]
                continue
            if position not in found:
                found[position] = [torch.empty(shape, dtype=each.dtype, device="cpu") for each in stored]
            for target, source in zip(found[position], stored, strict=True):
                _copy_overlap(target, _offset(parameter), source, offset)
        if not missing:
            break
    return found


def _copy_overlap(target: Tensor, target_offset: Sequence[int], source: Tensor, source_offset: Sequence[int]) -> None:
    for axis, (target_start, source_start) in enumerate(zip(target_offset, source_offset, strict=True)):
        start = max(target_start, source_start)
        size = min(target_start + target.shape[axis], source_start + source.shape[axis]) - start
        if size <= 0:
            return
        target = target.narrow(axis, start - target_start, size)
        source = source.narrow(axis, start - source_start, size)
    target.copy_(source)
