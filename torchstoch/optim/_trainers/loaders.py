"""A few batches from a data loader that is in use, without disturbing it."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def is_indexed(loader: Any) -> bool:
    """Return whether batches can be taken from `loader` by their indices, which uses none of them up."""
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset) and hasattr(loader.sampler, "__len__")
    return isinstance(loader, Sequence) and not any(isinstance(each, DataLoader) for each in loader[:1])


def take_batches(loader: Any, count: int) -> list[Any]:
    """Return up to `count` batches, spread over an epoch if the loader is indexed, and otherwise its first.

    Iterating over the loader itself would reset its persistent workers, and advance its sampler's generator.
    """
    if not isinstance(loader, DataLoader):
        return _spread(loader, count) if is_indexed(loader) else list(islice(loader, count))
    dataset = loader.dataset
    if not is_indexed(loader):
        return list(islice(DataLoader(dataset, loader.batch_size, collate_fn=loader.collate_fn), count))
    is_batched = loader.batch_sampler is not None
    sampler: Any = deepcopy(loader.batch_sampler if is_batched else loader.sampler, {id(dataset): dataset})
    indices = _spread(list(sampler), count)
    if is_batched:
        return list(DataLoader(dataset, batch_sampler=indices, collate_fn=loader.collate_fn))
    return list(DataLoader(dataset, batch_size=None, sampler=indices, collate_fn=loader.collate_fn))


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[position * len(items) // count] for position in range(count)]
