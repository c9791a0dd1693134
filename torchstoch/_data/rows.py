"""A user's data, in whatever form it came, as checked rows."""

import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler, SubsetRandomSampler

from .._checks import check_room, device_memory
from .._kernels.belief_nets.interface import Backend, States
from .._transfers import send
from .._units import BINARY, Units
from .._units.base import check_reals
from .._warn import warn
from .frames import frame_numbers, is_frame, is_series
from .sparse import check_sparse, scipy_entries, take_sparse_rows, to_csr
from .weights import Repeats

_CHUNK_ENTRIES = 2**21  # Whole-data passes convert this many entries at a time, never a full copy.
_LONG_STREAM = 10**6  # Examples or batches, of a stream that does not give its length.
_TENSOR_BYTES = 400  # What a tensor takes besides its values.


def as_tensor(data: Any, name: str) -> Tensor:
    """A tensor, a frame or anything that NumPy reads, as a real tensor; it shares their memory where it can."""
    if is_frame(data) or is_series(data):
        data = frame_numbers(data, name)
    if np.ma.is_masked(data):
        raise ValueError(f"{name} is a masked array, whose hidden values would be used; fill them in first")
    if not isinstance(data, Tensor):
        try:
            array = np.asarray(data)
            if not array.dtype.isnative or min(array.strides, default=0) < 0:
                array = array.astype(array.dtype.newbyteorder("="), order="C")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # It is only read.
                data = torch.from_numpy(array)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} must be a tensor or a rectangular array of numbers, and this {type(data).__name__} "
                "is neither; convert it, and leave out any labels"
            ) from None
    if data.is_complex():
        raise ValueError(f"{name} must hold real numbers, got {data.dtype}")
    check_sparse(data, name)
    # PyTorch can do little with the wider unsigned types but convert them.
    return data.float() if data.dtype in (torch.uint16, torch.uint32, torch.uint64) else data


def as_mask(mask: Any, shape: torch.Size) -> Tensor:
    """Return `mask` as bools with a row for each example of data of this shape. One row serves for all."""
    known = as_tensor(mask, "mask").detach().to_dense()
    size = math.prod(shape[1:])
    if known.dtype != torch.bool and not ((known == 0) | (known == 1)).all():
        raise ValueError("mask must be True or 1 where a value is known and False or 0 in the gaps, but has others")
    if known.numel() != size and (known.shape[:1] != shape[:1] or known.numel() != shape[0] * size):
        raise ValueError(
            f"mask has shape {tuple(known.shape)}, which is neither the data's, {tuple(shape)}, nor a row's"
        )
    return known.bool().reshape(-1, size).expand(shape[0], size)


def as_labels(labels: Any, rows: int, classes: int) -> Tensor:
    numbers = as_tensor(labels, "labels").detach()
    if numbers.shape != (rows,):
        raise ValueError(f"labels has shape {tuple(numbers.shape)}, but there are {rows} rows; give one number a row")
    whole = numbers.long()
    if not ((whole == numbers) & (whole >= 0) & (whole < classes)).all():
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, but run from {numbers.min()} to {numbers.max()}; "
            "number the classes with numpy.unique(labels, return_inverse=True)"
        )
    return whole


class Rows:
    """Examples that have been checked against a model's visible layer. Sparse data stays sparse.

    Attributes:
        units: The kind of that layer's units, or None if the rows may hold any finite numbers.
        known: With a mask, its rows. The data is then a dense copy, whose gaps hold 0 or their columns' means.
        known_fraction: The fraction of the values that are not gaps.
        gap_activities: With a mask, the activities that stand in for gaps: the mean of each unit where it is known.
        labels: The class of each row, if the user of these rows has set any.
        repeats: If the rows have weights, the table that these make.
    """

    gap_activities: Tensor

    def __init__(
        self, data: Any, columns: int, name: str = "data", *, units: Units | None = BINARY, mask: Any = None
    ) -> None:
        self.name = name
        self.columns = columns
        self.units = units
        self.width = columns if units is None else units.width(columns)
        self.known: Rows | None = None
        self.known_fraction = 1.0
        self.labels: Tensor | None = None
        self.repeats: Repeats | None = None
        table = as_table(data, name)
        if table.ndim == 0 or len(table) == 0:
            raise ValueError(f"{name} has no rows")
        if table.ndim < 2 or math.prod(table.shape[1:]) != columns:
            raise ValueError(
                f"{name} has shape {tuple(table.shape)} but the model has {columns} visible units; "
                f"give one example a row, each with {columns} values"
            )
        self.sparse = table.layout != torch.strided
        if self.sparse and table.ndim > 2:
            raise ValueError(f"sparse {name} must have two dimensions, got shape {tuple(table.shape)}")
        if mask is not None:
            known = as_mask(mask, table.shape).to(table.device)
            self.known = Rows(known, columns, "mask")
            self.sparse = False
            table = table.to_dense().flatten(1).where(known, 0).to(torch.promote_types(table.dtype, torch.float32))
        self._hold(table if self.sparse else table.flatten(1))
        self.check(check_reals if units is None else units.check)
        if mask is not None:
            self.gap_activities = self._known_means()
            counts = known.sum(0)
            self.known_fraction = int(counts.sum()) / known.numel()
            if self.width == columns:
                torch.where(known, table, table.sum(0) / counts.clamp(min=1), out=table)

    def _hold(self, table: Tensor) -> None:
        self.table = to_csr(table) if self.sparse else table
        self.values = self.table.values() if self.sparse else self.table
        self.longest_row = int(self.table.crow_indices().diff().max()) if self.sparse else self.columns

    def check(self, check: Callable[[Tensor, str], None]) -> None:
        """Call `check` with the rows, in pieces, and their name."""
        if self.known is not None:
            blank = 0.0 if self.units is None else self.units.any_value
            known = self.known
            pieces: Iterable[Tensor] = (self.take(picks).where(known.take(picks), blank) for picks in self.pieces())
        elif self.sparse and self.units is not None and self.units.options:  # Such units may tell columns apart.
            pieces = map(self.take, self.pieces())
        else:
            pieces = self._value_chunks()
        for piece in pieces:
            check(piece, self.name)

    def _known_means(self) -> Tensor:
        total = self.table.new_zeros(self.width)
        count = self.table.new_zeros(self.width)
        for picks in self.pieces():
            known = self.known_units(picks)
            total += (self._encode(self.take(picks)) * known).sum(0)
            count += known.sum(0)
        return total / count.clamp(min=1)

    def keep_shard(self, rank: int, size: int) -> None:
        """Keep every `size`th row, from row `rank` on."""
        picks = torch.arange(rank, len(self), size, device=self.table.device)
        self._hold(self.table.to_sparse_coo().index_select(0, picks) if self.sparse else self.table[rank::size])
        self.labels = None if self.labels is None else self.labels[rank::size]
        self.weights = None if self.weights is None else self.weights[rank::size]
        if self.known is not None:
            self.known.keep_shard(rank, size)

    def subset(self, rows: Tensor) -> "Rows":
        """Return a copy of some rows, with their gaps, labels and weights."""
        part = copy.copy(self)
        picks = rows.to(self.table.device)
        part._hold(self.table.to_sparse_coo().index_select(0, picks) if self.sparse else self.table[picks])
        part.known = None if self.known is None else self.known.subset(rows)
        part.labels = None if self.labels is None else self.labels[rows.to(self.labels.device)]
        part.weights = None if self.weights is None else self.weights[rows.cpu()]
        return part

    @property
    def weights(self) -> Tensor | None:
        """How many times each row counts, in float64 on the CPU, or None if each counts once."""
        return None if self.repeats is None else self.repeats.weights

    @weights.setter
    def weights(self, weights: Tensor | None) -> None:
        if weights is not None and not weights.any():
            raise ValueError(f"sample_weight is 0 for a whole part of {self.name}; drop the rows that have no weight")
        self.repeats = None if weights is None else Repeats(weights)

    @property
    def count(self) -> int:
        """The number of rows, with each counted as often as its weight says."""
        return len(self) if self.repeats is None else self.repeats.count

    def move_to(self, device: torch.device) -> None:
        """Data that would take over half of a GPU's free memory stays where it is, and goes over in batches."""
        size = self.values.nbytes + (self.table.col_indices().nbytes if self.sparse else 0)
        if self.table.device != device and (device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] / 2):
            self._hold(self.table.to(device))
        self.labels = None if self.labels is None else self.labels.to(self.table.device)
        if self.known is not None:
            self.known.move_to(self.table.device)

    def __len__(self) -> int:
        return len(self.table)

    def _value_chunks(self) -> tuple[Tensor, ...]:
        size = _CHUNK_ENTRIES if self.sparse else self.chunk_rows
        return self.values.split(size) if len(self.values) > size else (self.values,)

    @property
    def chunk_rows(self) -> int:
        return max(1, _CHUNK_ENTRIES // self.width)

    def take(self, rows: Tensor) -> Tensor:
        """Return the values of some rows, dense."""
        rows = send(rows, self.table.device)
        return take_sparse_rows(self.table, rows, self.longest_row) if self.sparse else self.table.index_select(0, rows)

    def _encode(self, values: Tensor) -> Tensor:
        return values if self.units is None else self.units.encode(values)

    def known_units(self, rows: Tensor) -> Tensor:
        """Return, for some rows of data with a mask, which units are known, of shape (rows, width)."""
        assert self.known is not None
        known = self.known.take(rows)
        return known if self.units is None else self.units.for_each_unit(known)

    def activities(self, rows: Tensor) -> Tensor:
        """Return the activities of some rows, of shape (rows, width), with `gap_activities` in their gaps."""
        activities = self._encode(self.take(rows))
        if self.known is None:
            return activities
        return activities.where(self.known_units(rows), self.gap_activities.to(activities.device))

    def draw(self, backend: Backend, rows: Tensor) -> States:
        """Return some rows as states. Each call draws grey values and gaps afresh."""
        assert self.units is not None
        if self.sparse or self.known is not None:
            return backend.states_of(self.activities(rows), self.units)
        return backend.read(self.table, rows, self.units)

    def draw_known(self, backend: Backend, rows: Tensor) -> States:
        """Do as `draw` does, but sooner, and with any states at all in the gaps."""
        assert self.units is not None
        return backend.read(self.table, rows, self.units)

    def spread(self, count: int) -> Tensor:
        """Return the indices of `count` rows, evenly spaced by weight; rows repeat if there are fewer."""
        positions = torch.arange(count, device="cpu") * self.count // count
        return positions if self.repeats is None else self.repeats.rows_at(positions)

    def pieces(self) -> tuple[Tensor, ...]:
        """Return the index of every row, once, in pieces that are small when dense."""
        return torch.arange(len(self), device="cpu").split(self.chunk_rows)

    def chunks(self, limit: int) -> Iterator[Tensor]:
        """Yield the indices of at most `limit` evenly spaced rows, in pieces that are small when dense."""
        yield from self.spread(min(limit, self.count)).split(self.chunk_rows)

    def fingerprint(self) -> str:
        """Return a text that tells this data set from others."""
        indices = [self.table.crow_indices().long(), self.table.col_indices().long()] if self.sparse else []
        checksum = 0
        extras = [each for each in (self.labels, self.weights) if each is not None]
        for piece in chain(indices, extras, (chunk.float() for chunk in self._value_chunks())):
            checksum = zlib.crc32(piece.contiguous().numpy(force=True).data, checksum)
        mask = "" if self.known is None else f" and a mask of {self.known.fingerprint()}"
        return f"{len(self)} rows with checksum {checksum:08x}{mask}"


def as_table(data: Any, name: str) -> Tensor:
    """Do as `as_tensor` does, and also read SciPy's sparse arrays, Datasets and DataLoaders."""
    listed = isinstance(data, list) and len(data) > 0 and isinstance(data[0], tuple)
    if listed or isinstance(data, DataLoader | Dataset):
        return _read_dataset(data, name)
    if hasattr(data, "tocoo"):  # SciPy's sparse arrays, without importing SciPy.
        indices, values = scipy_entries(data, name)
        values = as_tensor(values, name)
        return torch.sparse_coo_tensor(indices, values, data.shape, device=values.device, check_invariants=False)
    return as_tensor(data, name).detach()


def _read_dataset(source: Any, name: str) -> Tensor:
    """Read each example of a Dataset, a DataLoader or a list of tuples once, and drop the labels."""

    def unlabelled(item: Any) -> Tensor:
        has_label = isinstance(item, tuple | list) and not np.isscalar(item[0])
        return as_tensor(item[0] if has_label else item, f"each example of {name}").detach()

    if isinstance(source, DataLoader):
        loader = _in_order(source)
        batches = _collect(map(unlabelled, loader), _length(loader), name)
    else:
        items = source if isinstance(source, IterableDataset) else map(source.__getitem__, range(len(source)))
        batches = _collect((unlabelled(item)[None] for item in items), _length(source), name)
    if len(shapes := {tuple(batch.shape[1:]) for batch in batches}) > 1:
        raise ValueError(f"the examples of {name} differ in shape, {sorted(shapes)[:3]}; resize them to one")
    return torch.cat(batches) if batches else torch.empty(0)


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:  # A DataLoader has the method even if its stream has no length.
        return None


def _collect(batches: Iterable[Tensor], length: int | None, name: str) -> list[Tensor]:
    """Return all of `batches`, of which `length` are promised, unless there is no room for them or no end."""
    host = torch.device("cpu")
    remedy = "pass a part of it or a memory-mapped array, or train on its batches in a loop of your own"
    most_bytes = device_memory(host) / (4 if length is None else 2)
    kept: list[Tensor] = []
    size = 0
    for batch in batches:
        kept.append(batch)
        size += batch.numel() * batch.element_size() + _TENSOR_BYTES
        if len(kept) == 1 and length is not None:
            check_room(f"reading {name} whole", 2 * size * length, host, remedy)  # Joining them makes a copy.
        if len(kept) == _LONG_STREAM and (length or 0) < _LONG_STREAM:
            warn(f"{name} is read whole, and has not ended after {_LONG_STREAM:,} items; if it never does, {remedy}")
        if size > most_bytes:
            raise ValueError(
                f"{name} is read whole, and has not ended after {sum(map(len, kept)):,} examples and "
                f"{size / 1e9:.1f} GB; if it does end, give it a true __len__, and otherwise {remedy}"
            )
    return kept


def _covers_all(loader: DataLoader[Any]) -> bool:
    sampler: Any = loader.sampler
    return type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(sampler.data_source)


def check_row_order(data: Any, partner: str) -> None:
    """Refuse data whose rows would not line up with those of the argument `partner`."""
    if isinstance(data, DataLoader) and not (data.batch_size is not None and _covers_all(data)):
        raise ValueError(
            f"data is a DataLoader with its own sampler, so {partner} cannot be matched to its rows; pass a tensor"
        )


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return `loader` without shuffling or a dropped batch, which would make each reading another table."""
    sampler: Any = loader.sampler
    is_subset = type(sampler) is SubsetRandomSampler
    if loader.batch_size is None or not (_covers_all(loader) or is_subset):
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=sorted(map(int, sampler.indices)) if is_subset else None,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator(),
    )
