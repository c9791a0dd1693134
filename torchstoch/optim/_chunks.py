"""Many tensors, worked through a bounded number of elements at a time, so that temporary memory stays small."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import has_values
from .._kernels.optim.constants import CHECKSUM_MODULUS
from ._pytorch import PLAIN_CLASSES, foreach_clamp_min, foreach_mul, foreach_norm, local_shard
from ._tensors import as_real

_PARTS = 8  # A step holds up to six temporary copies of a chunk, so together they are less than one of the weights.
_FEWEST = 2**16
_MOST_ON_CPU = 2**18  # These stay in the cache from one operation to the next.
_MOST = 2**24
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Chunk(NamedTuple):
    """Some whole rows of a table of tensors, or a slice of one row that begins at its element `offset`."""

    rows: slice
    columns: list[list[Tensor]]
    offset: int = 0


def chunks(rows: Sequence[Sequence[Tensor]]) -> Iterator[Chunk]:
    """Cut rows of tensors, each of one shape, into chunks. Slices follow the order in memory of the first column."""
    lengths = [row[0].numel() for row in rows]
    most = min(max(sum(lengths) // _PARTS, _FEWEST), _MOST_ON_CPU if rows and rows[0][0].is_cpu else _MOST)
    first = 0
    while first < len(rows):
        end = first + 1
        held = lengths[first]
        while end < len(rows) and held + lengths[end] <= most:
            held += lengths[end]
            end += 1
        if held > most and all(map(is_plain, rows[first])):
            offset = 0
            for part in _slices(rows[first], most):
                yield Chunk(slice(first, end), [[each] for each in part], offset)
                offset += part[0].numel()
        else:
            yield Chunk(slice(first, end), [list(column) for column in zip(*rows[first:end], strict=True)])
        first = end


def _slices(row: Sequence[Tensor], most: int) -> Iterator[Sequence[Tensor]]:
    first = row[0]
    if first.numel() <= most:
        yield row
        return
    outermost = max((axis for axis in range(first.ndim) if first.shape[axis] > 1), key=first.stride)
    size = max(1, most * first.shape[outermost] // first.numel())
    for part in zip(*(tensor.split(size, outermost) for tensor in row), strict=True):
        yield from _slices(part, most)


def add_up(cut: Sequence[Chunk], tables: Sequence[Tensor]) -> Tensor:
    """Join each chunk's sums for its rows into one table, adding up the slices of a row."""
    if len(tables) == 1:
        return tables[0]
    same_rows = groupby(zip(cut, tables, strict=True), lambda pair: pair[0].rows)
    return torch.cat([reduce(torch.add, (table for _, table in pairs)) for _, pairs in same_rows])


def by_kind(rows: Sequence[Sequence[Tensor]], numbers: Any) -> Iterator[tuple[tuple[Any, ...], list[Any], Any]]:
    """Yield the device and dtypes of each kind of row, those rows, and `numbers`, or of a matrix their columns."""
    indices: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(rows):
        indices.setdefault((row[0].device, *[tensor.dtype for tensor in row]), []).append(index)
    for kind, part in indices.items():
        own = numbers
        if isinstance(numbers, Tensor) and len(indices) > 1:
            own = torch.stack([numbers[:, index] for index in part], 1).to(kind[0])
        yield kind, [rows[index] for index in part], own


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is neither sparse nor of a class with a storage of its own kind."""
    return type(tensor) in PLAIN_CLASSES and tensor.layout == torch.strided


def is_flat(row: Sequence[Tensor]) -> bool:
    """Return whether a kernel can treat these tensors as flat arrays with their elements in one order."""
    first = row[0]
    shape = first.shape
    are_contiguous = True
    for tensor in row:
        # A negative view holds the opposite of its values, and autograd has a tensor of zeros with no memory.
        if not is_plain(tensor) or tensor.is_neg() or tensor.shape != shape or not (tensor.data_ptr() or 0 in shape):
            return False
        are_contiguous &= tensor.is_contiguous()
    if are_contiguous:
        return True
    is_dense = first.permute(sorted(range(first.ndim), key=first.stride, reverse=True)).is_contiguous()
    return is_dense and all(tensor.stride() == first.stride() for tensor in row)


def sums(tensors: list[Tensor], is_signed: bool = False) -> Tensor:
    """Return the sum of each tensor. Only one that `is_signed` may have negative elements."""
    if tensors[0].is_cpu:  # There a call is cheap, and `sum` is faster and more accurate than a norm.
        return torch.stack([tensor.sum() for tensor in tensors])
    sizes = torch.stack(foreach_norm(tensors, 1))
    return 2 * torch.stack(foreach_norm(foreach_clamp_min(tensors, 0), 1)) - sizes if is_signed else sizes


def squared_norms(tensors: list[Tensor]) -> Tensor:
    return sums(foreach_mul(tensors, tensors)) if tensors[0].is_cpu else torch.stack(foreach_norm(tensors, 2)).square()


def checksums(cut: Sequence[Chunk]) -> Tensor:
    """Return a number for each row's first tensor, from the sum of its bits. These share a device and a dtype."""
    return (add_up(cut, [_bit_sums(chunk.columns[0]) for chunk in cut]).long() & 0xFFFFFFFF) % CHECKSUM_MODULUS


def _bit_sums(tensors: list[Tensor]) -> Tensor:
    bits = [each.view(_INTEGERS[each.element_size()]) for each in tensors]
    wide = torch.promote_types(bits[0].dtype, torch.int32)
    if bits[0].is_cpu or len(bits) == 1:
        return torch.stack([each.sum(dtype=wide) for each in bits])
    running = torch.cat([bits[0].new_zeros(1), *(each.flatten() for each in bits)]).cumsum(0, dtype=wide)
    return torch.stack([running[end] for end in accumulate((each.numel() for each in bits), initial=0)]).diff()


def read_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Return the checksum of this process's shard of each tensor, of whatever kind."""
    found = [0] * len(tensors)
    kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        real = as_real(local_shard(tensor.detach()))
        real = real if real.layout == torch.strided else real.to_dense()
        if has_values(real):
            kinds.setdefault((real.device, real.dtype), {})[index] = real
    for alike in kinds.values():
        cut = list(chunks([[each] for each in alike.values()]))
        for index, checksum in zip(alike, checksums(cut).tolist(), strict=True):
            found[index] = checksum
    return found
