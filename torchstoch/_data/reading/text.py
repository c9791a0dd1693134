"""Text files, plain or gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

MOST_CELLS = 100_000_000
BYTE_ORDER_MARK = "\ufeff"
_MOST_BYTES = 2**31


def bare_suffix(path: Path) -> str:
    """Return the suffix that names the format, in lower case and before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, encoding: str, remedy: str = "") -> Iterator[TextIO]:
    """Open a file whose lines keep their endings. One that cannot be read is named, with this further `remedy`."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES:,} bytes; split it, or give fit an array")
    opener: Any = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding=encoding, newline="") as file:
            yield file
    except (IndexError, KeyError):
        raise
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read as {encoding} text ({error}); save it in UTF-8{remedy}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a cut-off or damaged gzip file ({error}); fetch it again") from None


def check_size(count: int, what: str, path: Path) -> None:
    if count > MOST_CELLS:
        raise ValueError(f"{path} is over the limit of {MOST_CELLS:,} {what}; split it, or give fit an array")
