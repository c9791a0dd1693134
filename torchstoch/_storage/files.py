"""Atomic writes."""

import glob
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .._warn import warn

PathLike = str | os.PathLike[str]

_PAUSES = (0.05, 0.2, 0.5, 1.0)  # In seconds, between tries of a rename.


class FileInUse(PermissionError):
    """A complete file could not take the place of the old one, which is as it was."""


def _rename(partial: Path, path: Path) -> None:
    """Windows refuses a rename while any program, such as a virus scanner, has either file open."""
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        with suppress(PermissionError):
            partial.replace(path)
            break
    else:
        raise FileInUse(f"{path} could not be replaced; close any program that has it open, and check its permissions")
    if pause:
        warn(f"{path} was written only after a wait, as another program, such as a virus scanner, held it")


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
        _rename(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides the system's error.
        if isinstance(cause, OSError) and cause.errno and cause.filename in (None, str(partial)):
            raise OSError(cause.errno, f"{path} could not be written ({cause.strerror})") from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def check_writable(folder: Path) -> None:
    """Make `folder` if it is missing, and fail now if no file can be written to it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def remove_partial_writes(path: PathLike) -> None:
    """Delete what killed processes left of their writes to `path`."""
    path = Path(path).resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        with suppress(OSError):
            partial.unlink()
