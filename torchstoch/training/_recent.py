"""The latest rows of a user's own loop, which stand in for the data set that `PCD` never sees whole."""

from collections import deque

import torch

from .._data.rows import Rows
from ._stages import Batch, Stage
from ._start import EXAMPLES


class RecentRows:
    """Keeps just enough of the latest batches to have `EXAMPLES` rows."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.batches: deque[Batch] = deque()
        self.count = 0

    def add(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.count += len(batch.data)
        while self.count - len(self.batches[0].data) >= EXAMPLES:
            self.count -= len(self.batches.popleft().data)

    def rows(self, batches: int = 0) -> Rows | None:
        """Return those of the last so many batches, or with 0 of all that are kept. None means that there are none."""
        if not self.batches:
            return None
        model = self.stage.model
        backend = self.stage.backend
        data, labels = zip(*list(self.batches)[-batches:], strict=True)
        activities = backend.to_tensor(backend.join(list(data)), model._widths()[0])
        rows = Rows(model._units.decode(activities), model.n_visible, "batch", units=model._units)
        rows.labels = None if labels[0] is None else torch.cat(labels)
        return rows
