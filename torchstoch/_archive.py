"""Versioned files of tensors and plain values, and what all checkpoints share. See docs/files.md."""

import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ._files import PathLike, atomic_write

_LEAST_INTERVAL = 1.0  # Seconds.
_TIME_SHARE = 0.02


def write_archive(path: PathLike, format_name: str, version: int, contents: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save({"format": format_name, "version": version, **contents}, file)


def read_archive(path: PathLike, format_name: str, version: int, writer: str) -> dict[str, Any]:
    """The contents, on the CPU, of a file that the function `writer` should have written."""
    contents = _load(path)
    if not isinstance(contents, dict) or contents.get("format") != format_name:
        raise ValueError(f"{path} was not written by {writer}; if it is a state_dict, use model.load_state_dict")
    if contents.get("version") != version:
        raise ValueError(
            f"{path} has format version {contents.get('version')!r}, and this release reads up to {version}; "
            "upgrade torchstoch"
        )
    return contents


def _load(path: PathLike) -> Any:
    with Path(path).open("rb") as file:
        try:
            # torch.load ignores the archive's checksums, so a flipped bit would become a wrong weight.
            with zipfile.ZipFile(file) as archive:
                damaged_entry = archive.testzip()
            if damaged_entry is None:
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # Unpickling foreign bytes can raise nearly anything.
            raise ValueError(
                f"{path} is cut off, damaged or not a torchstoch file ({type(error).__name__}); restore a copy"
            ) from error
    raise ValueError(f"{path} is damaged: its entry {damaged_entry} fails its checksum; restore a copy")


def check_same_run(path: PathLike, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            hint = " (random transforms and samplers give other data at each reading)" if name == "data" else ""
            raise ValueError(
                f"checkpoint {path} is from another run: its {name} is {theirs.get(name)}, not {value}{hint}; "
                "repeat that run's arguments to resume it, or name another file"
            )


class Pace:
    """Spaces the writes of a checkpoint: at once, then once a second, or less often if they are slow."""

    def __init__(self) -> None:
        self.due = self.last_write = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def run(self, write: Callable[[], object]) -> None:
        start = time.monotonic()
        write()
        end = time.monotonic()
        # One slow write must not leave minutes of work unsaved, so the faster of two sets the pace.
        self.due = end + max(_LEAST_INTERVAL, min(end - start, self.last_write) / _TIME_SHARE)
        self.last_write = end - start
