"""Noticing edits of weights that PyTorch does not count, as those through `.data`."""

import numpy as np
import torch
from torch import Tensor

_ENTRIES = 1024


class EditWatch:
    """Looks at small tensors whole, and at some entries of large ones, as reading all would slow each step.

    An edit that misses those entries is a small one, and the kernels read it at their next update. Only float32 tensors
    on the CPU are watched: elsewhere a look would stall the device.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        rng = np.random.default_rng(0)
        self.picks = {
            tensor: np.sort(rng.choice(tensor.numel(), min(tensor.numel(), _ENTRIES), replace=False))
            for tensor in tensors
            if tensor.is_cpu and tensor.dtype == torch.float32
        }
        self.remember()

    def _look(self) -> list[bytes]:
        return [tensor.numpy(force=True).take(picks).tobytes() for tensor, picks in self.picks.items()]

    def remember(self) -> None:
        """Take the tensors as they are now to be known."""
        self.seen = self._look()

    def has_changed(self) -> bool:
        return self._look() != self.seen
