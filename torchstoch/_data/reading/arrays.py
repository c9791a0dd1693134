"""A reader for IDX and .npy files, which needs no more memory than its result."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

_MOST_ENTRIES = 2**31  # 8 GiB as float32.
_CHUNK_ENTRIES = 2**20
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_array(
    path: Path, *, as_float32: bool = True, most_entries: int = _MOST_ENTRIES
) -> tuple[NDArray[Any], np.dtype[Any]]:
    """Return the values in a file, plain or gzipped, and the type they were stored in. Its name plays no part.

    Unless they are wanted `as_float32`, they keep that type, and may be text or records.
    """
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            is_npy = stream.peek(6).startswith(npy.MAGIC_PREFIX)
            header = _read_npy_header(stream, path) if is_npy else _read_idx_header(stream, path)
            stored_as = header.dtype
            if stored_as.hasobject or stored_as.kind not in ("buif" if as_float32 else "buifmMSUV"):
                raise ValueError(f"{path} holds {stored_as}, not real numbers; save a numeric array with numpy.save")
            if math.prod(max(size, 1) for size in header.shape) > most_entries or min(header.shape, default=0) < 0:
                raise ValueError(
                    f"{path} declares the shape {header.shape}, over the limit of {most_entries:,} values; if that is "
                    "right, pass fit() a memory-mapped or sparse array"
                )
            dtype = np.dtype(np.float32) if as_float32 else stored_as.newbyteorder("=")
            return _read_values(stream, header, dtype, path), stored_as
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a cut-off or damaged gzip file ({error}); fetch it again") from None


def _read_npy_header(stream: Any, path: Path) -> _Header:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return _Header(*read(stream))
    except Exception:  # NumPy parses the header as Python, and lets several kinds of error through.
        raise ValueError(f"{path} is cut off or damaged within its header; write it again") from None


def _read_idx_header(stream: BufferedIOBase, path: Path) -> _Header:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or magic[3] > 32:
        raise ValueError(
            f"{path} is neither an IDX nor a .npy file (it starts with {magic!r}); write yours with numpy.save"
        )
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError(f"{path} is cut off within its header; fetch it again")
    return _Header(struct.unpack(f">{magic[3]}I", sizes), False, np.dtype(_IDX_TYPES[magic[2]]))


def _read_values(stream: BufferedIOBase, header: _Header, dtype: np.dtype[Any], path: Path) -> NDArray[Any]:
    shape = header.shape
    width = header.dtype.itemsize
    values = np.empty(math.prod(shape), dtype)
    for start in range(0, len(values), _CHUNK_ENTRIES):
        target = values[start : start + _CHUNK_ENTRIES]
        chunk = stream.read(len(target) * width)
        if len(chunk) < len(target) * width:
            raise ValueError(
                f"{path} is cut off: its shape {shape} needs {len(values) * width:,} bytes and it has "
                f"{start * width + len(chunk):,}; fetch it again"
            )
        target[:] = np.frombuffer(chunk, header.dtype)
    if stream.read(1):
        raise ValueError(f"{path} has more data than its shape {shape} declares; fetch it again")
    return values.reshape(shape, order="F" if header.fortran_order else "C")
