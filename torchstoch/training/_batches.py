"""The order in which a stage sees the data."""

import torch
from torch import Tensor

from .._seeds import derive_generator


class BatchOrder:
    """A new shuffle for each epoch, laid end to end and cut into equal batches.

    A batch may straddle two epochs, so none is short. Any step can be looked up, which is what lets a run resume.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, device: torch.device | str = "cpu") -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.seed = seed
        self.device = device
        self.epoch = -1
        self.shuffle = torch.empty(0)

    def batches(self, steps: range) -> tuple[Tensor, ...]:
        """The row indices of each step."""
        pieces = []
        position = steps.start * self.batch_size
        end = steps.stop * self.batch_size
        while position < end:
            epoch, start = divmod(position, self.rows)
            if epoch != self.epoch:
                generator = derive_generator(self.seed, "order", epoch)
                self.epoch = epoch
                self.shuffle = torch.randperm(self.rows, generator=generator).to(self.device)
            pieces.append(self.shuffle[start : start + end - position])
            position += len(pieces[-1])
        return torch.cat(pieces).split(self.batch_size)
