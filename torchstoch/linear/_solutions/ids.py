"""The ids of users or items, of any kind, and their positions in a model."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

UNSEEN = -1
_NUMBERS = {"integer", "floating", "mixed-integer-float"}


def _as_array(ids: Any) -> NDArray[Any]:
    if isinstance(ids, Tensor):
        return ids.numpy(force=True)
    array = np.asarray(ids)
    # NumPy would turn the numbers in a list of mixed ids into text.
    return np.asarray(ids, object) if array.dtype.kind in "US" else array


class Ids:
    """Different ids, in the order of their positions. pandas is imported only when ids are in use."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values

    @classmethod
    def number(cls, ids: Any, name: str) -> tuple["Ids", NDArray[np.int64]]:
        """Return the different ones among `ids`, in the order in which they first come, and the position of each."""
        import pandas

        array = _as_array(ids)
        if array.ndim != 1:
            raise ValueError(f"{name} must have one id an entry, got shape {array.shape}")
        positions, values = pandas.factorize(array)
        if (positions == UNSEEN).any():
            raise ValueError(f"{name} has a missing id, first in entry {positions.argmin()}; drop those entries")
        return cls(values), positions.astype(np.int64, copy=False)

    @cached_property
    def _index(self) -> Any:
        import pandas

        return pandas.Index(self.values, tupleize_cols=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ids, (self.values,)

    def __deepcopy__(self, memo: Any) -> "Ids":
        """They are never changed, so copies of a model can share them."""
        return self

    def positions(self, ids: Any, name: str) -> NDArray[np.int64]:
        """Return the position of each of `ids`, or `UNSEEN`, in their shape."""
        import pandas

        array = _as_array(ids)
        wanted = pandas.Index(array.ravel(), tupleize_cols=False)
        kinds = {self._index.inferred_type, wanted.dropna().inferred_type if wanted.notna().any() else None}
        if "string" in kinds and kinds & _NUMBERS:  # Every one would pass for unseen.
            raise ValueError(
                f"{name} has ids such as {wanted.dropna().tolist()[0]!r}, but the model's are such as "
                f"{self.values[:1].tolist()[0]!r}; convert them to the same type"
            )
        return self._index.get_indexer(wanted).astype(np.int64, copy=False).reshape(array.shape)
