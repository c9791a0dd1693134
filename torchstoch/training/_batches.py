"""The order in which a stage sees the data."""

import torch
from torch import Tensor

from .._data.weights import Repeats
from .._seeds import derive_generator
from .._transfers import send


class BatchOrder:
    """A new shuffle for each epoch, laid end to end and cut into equal batches.

    A batch may straddle two epochs, so none is short. Any step can be looked up, which is what lets a run resume.
    With `repeats`, an epoch is a systematic sample of `rows` rows by weight.
    """

    def __init__(
        self, rows: int, batch_size: int, seed: int, device: torch.device | str = "cpu", repeats: Repeats | None = None
    ) -> None:
        self.rows = rows
        self.repeats = repeats
        self.batch_size = batch_size
        self.seed = seed
        self.device = torch.device(device)
        self.epoch = -1
        self.shuffle = torch.empty(0)

    def _shuffle(self, epoch: int) -> Tensor:
        generator = derive_generator(self.seed, "order", epoch)
        positions = torch.randperm(self.rows, generator=generator, device="cpu")
        if self.repeats is None:
            return positions
        return self.repeats.rows_at(positions, torch.rand((), generator=generator, device="cpu"))

    def batches(self, steps: range) -> Tensor:
        """Return the indices into the data, with a row for each step."""
        pieces = []
        position = steps.start * self.batch_size
        end = steps.stop * self.batch_size
        while position < end:
            epoch, start = divmod(position, self.rows)
            if epoch != self.epoch:
                self.epoch = epoch
                self.shuffle = send(self._shuffle(epoch), self.device)
            pieces.append(self.shuffle[start : start + end - position])
            position += len(pieces[-1])
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(-1, self.batch_size)
