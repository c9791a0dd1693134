"""Readers for IDX and .npy files."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_ENTRIES = 2**31  # 8 GiB as float32.

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def read_array(path: Path) -> NDArray[Any]:
    """The array in an IDX file, plain or gzipped, or in a .npy file. The contents decide which, not the name."""
    with path.open("rb") as file:
        magic = file.read(len(np.lib.format.MAGIC_PREFIX))
    if magic == np.lib.format.MAGIC_PREFIX:
        return _read_npy(path)
    try:
        with gzip.open(path) if magic.startswith(_GZIP_MAGIC) else path.open("rb") as stream:
            return _read_idx(stream, path)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a cut-off or damaged gzip file ({error}); fetch it again") from None


def _check_size(shape: tuple[int, ...], path: Path) -> None:
    if math.prod(max(size, 1) for size in shape) > MOST_ENTRIES:
        raise ValueError(
            f"{path} declares the shape {shape}, over the limit of {MOST_ENTRIES:,} values; if that is right, "
            "pass fit() a memory-mapped or sparse array"
        )


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # NumPy parses the header as Python, and lets several kinds of error through.
        raise ValueError(
            f"{path} is cut off, damaged or holds Python objects ({error}); save a numeric array with numpy.save"
        ) from None
    if array.dtype.kind not in "buif":
        raise ValueError(f"{path} holds {array.dtype}, not real numbers; save a numeric array with numpy.save")
    _check_size(array.shape, path)
    return array


def _read_idx(stream: BufferedIOBase, path: Path) -> NDArray[Any]:
    header = stream.read(4)
    if len(header) < 4 or header[:2] != b"\0\0" or header[2] not in _IDX_TYPES or header[3] > 32:
        raise ValueError(
            f"{path} is neither an IDX nor a .npy file (it starts with {header!r}); write yours with numpy.save"
        )
    sizes = stream.read(4 * header[3])
    if len(sizes) < 4 * header[3]:
        raise ValueError(f"{path} is cut off within its header; fetch it again")
    shape = struct.unpack(f">{header[3]}I", sizes)
    _check_size(shape, path)
    array = np.empty(shape, _IDX_TYPES[header[2]])
    found = stream.readinto(array.reshape(-1).view(np.uint8).data)
    if found < array.nbytes:
        raise ValueError(
            f"{path} is cut off: its shape {shape} needs {array.nbytes:,} bytes and it has {found:,}; fetch it again"
        )
    if stream.read(1):
        raise ValueError(f"{path} has more data than its shape {shape} declares; fetch it again")
    return array
