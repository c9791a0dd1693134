"""Versioned files of tensors and plain values."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

from .files import PathLike, atomic_write

Contents = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of file, in all of its versions.

    Attributes:
        name: What files of this kind hold under the key "format".
        writer: The public function that writes them, for messages.
        migrations: The first turns the contents of version 1 into those of version 2, and so on. Appending one makes
            a new version.
    """

    name: str
    writer: str
    migrations: tuple[Callable[[Contents], Contents], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write(self, path: PathLike, contents: Contents) -> None:
        """Write `contents` in the current version, atomically."""
        with atomic_write(path) as file, config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save({"format": self.name, "version": self.version, **contents}, file)

    def read(self, path: PathLike) -> Contents:
        """Return the contents of a file of any version, on the CPU and migrated to the current version."""
        contents = _load(path)
        if not isinstance(contents, dict) or contents.get("format") != self.name:
            raise ValueError(
                f"{path} was not written by {self.writer}; if it is a state_dict, use model.load_state_dict"
            )
        version = contents.get("version")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise ValueError(
                f"{path} has format version {version!r}, and this release reads up to {self.version}; "
                "upgrade torchstoch"
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                contents = migrate(contents)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: it lacks parts of format {version}; restore a copy") from error
        return contents | {"version": self.version}


def _load(path: PathLike) -> Any:
    with Path(path).open("rb") as file:
        try:
            # torch.load ignores the archive's checksums, so a flipped bit would become a wrong weight.
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(entry.CRC for entry in archive.infolist())  # PyTorch can be set to omit them.
                damaged_entry = archive.testzip() if has_checksums else None
            if damaged_entry is None:
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except MemoryError:
            raise
        except Exception as error:  # Unpickling foreign bytes can raise nearly anything.
            raise ValueError(
                f"{path} is cut off, damaged or not a torchstoch file ({type(error).__name__}); restore a copy"
            ) from error
    raise ValueError(f"{path} is damaged: its entry {damaged_entry} fails its checksum; restore a copy")
