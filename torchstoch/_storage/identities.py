"""The identity of a run: what its caller chose, by name, as plain values. Samplers, linear fits and `fit` share it.

It holds the arguments, and checksums of the data. It holds none of the library's constants, since a checkpoint of an
earlier release resumes under today's method.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from .files import PathLike

Identity = Mapping[str, Any]

_LEFT_OUT = "defaults"


def identify(values: Mapping[str, Any], left_out: Iterable[str] = ()) -> dict[str, Any]:
    """Return the identity of a run with these `values`, of which the library chose those that were `left_out`."""
    return {**values, _LEFT_OUT: sorted(left_out)}


def checksum(tensors: Iterable[Tensor]) -> str:
    """Return the CRC-32 of the values of `tensors` in float32, in hexadecimal."""
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.float().contiguous().numpy(force=True).data, total)
    return f"{total:08x}"


def kept_defaults(saved: Identity, current: Identity) -> dict[str, Any]:
    """Return the values that the `saved` run had for the arguments that both calls left out."""
    both = set(saved.get(_LEFT_OUT, ())) & set(current.get(_LEFT_OUT, ()))
    return {name: saved[name] for name in sorted(both) if name in saved}


def difference(saved: Identity, current: Identity) -> str | None:
    """Describe the first way in which two runs differ, or return None if they are the same run.

    An argument that both left out is not compared, as its default may have changed. Nor is a name that only one has,
    which another release added or dropped; so an argument that may be absent must be recorded as None.
    """
    skipped = {_LEFT_OUT, *kept_defaults(saved, current)}
    for name in current:
        if name in saved and name not in skipped and saved[name] != current[name]:
            return f"its {name} is {saved[name]}, not {current[name]}"
    return None


def check_same_run(path: PathLike, saved: Identity, current: Identity) -> None:
    """Refuse the checkpoint at `path` if its identity, `saved`, has a `difference` from that of the `current` run."""
    if (found := difference(saved, current)) is not None:
        is_data = found.startswith("its data is")
        hint = " (random transforms and samplers give other data at each reading)" if is_data else ""
        raise ValueError(
            f"checkpoint {path} is from another run: {found}{hint}; "
            "repeat that run's arguments to resume it, or name another file"
        )
