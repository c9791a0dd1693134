"""A recipe's folder of results: one run at a time, and no recipe over the metrics of another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .files import atomic_write, check_writable

METRICS = "metrics.json"
_OWNER = ".recipe"  # It holds the name of the recipe that wrote the metrics.
_LOCK = ".lock"


@contextmanager
def writable(folder: Path) -> Iterator[None]:
    """Make `folder` and check that it takes files. A run that writes nothing leaves no new folder behind."""
    missing: list[Path] = []
    try:
        missing = [each for each in (folder, *folder.parents) if not each.exists()]
        check_writable(folder)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"--out {folder} cannot be written to ({cause}); choose another folder") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Only empty folders can be removed.
            for each in missing:
                each.rmdir()


@contextmanager
def claimed(folder: Path, recipe: str, overwrite: bool) -> Iterator[None]:
    """Keep other runs out of `folder`, and refuse one with another recipe's metrics unless told to `overwrite`."""
    owner_file = folder / _OWNER
    with _locked(folder):
        before = _metrics_stamp(folder)
        owner = owner_file.read_text("utf-8") if before and owner_file.exists() else recipe
        if owner != recipe and not overwrite:
            raise ValueError(
                f"{folder} holds the results of {owner}, which {recipe} would replace; choose another --out"
            )
        try:
            yield
        finally:
            if _metrics_stamp(folder) != before:
                with atomic_write(owner_file) as file:
                    file.write(recipe.encode())


def _metrics_stamp(folder: Path) -> tuple[int, int] | None:
    path = folder / METRICS
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system lifts the lock when its process ends, so a killed run keeps nobody out."""
    path = folder / _LOCK
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path, timeout=0))
        except Timeout:
            raise ValueError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
        except (NotImplementedError, OSError):  # Some network file systems have no locks.
            pass
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
