"""Atomic writes."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is complete. Missing folders are made."""
    path = Path(path).resolve()
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_writes(path: PathLike) -> None:
    """Delete what killed processes left of their writes to `path`."""
    path = Path(path).resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        partial.unlink(missing_ok=True)
