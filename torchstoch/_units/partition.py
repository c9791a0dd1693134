"""Sorting the last dimension of a tensor into groups, and back."""

import torch
from torch import Tensor


def take_last(whole: Tensor, indices: Tensor) -> Tensor:
    """Return `whole[..., indices]`, which written so takes five times as long on a CPU."""
    return whole.gather(-1, indices.expand(*whole.shape[:-1], -1))


class Partition:
    """Entry i of the last dimension belongs to the group `groups[i]`, which counts from 0."""

    def __init__(self, groups: list[int]) -> None:
        self.sizes = [groups.count(group) for group in range(max(groups) + 1)]
        self.order = sorted(range(len(groups)), key=groups.__getitem__)
        self.is_sorted = groups == sorted(groups)
        self._indices: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_indices": {}}

    def _order_and_inverse(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._indices:
            with torch.inference_mode(False):  # Autograd may later have to keep them.
                order = torch.tensor(self.order, device=device)
                self._indices[device] = (order, order.argsort())
        return self._indices[device]

    def split(self, whole: Tensor) -> tuple[Tensor, ...]:
        if not self.is_sorted:
            whole = take_last(whole, self._order_and_inverse(whole.device)[0])
        return whole.split(self.sizes, -1)

    def merge(self, pieces: list[Tensor]) -> Tensor:
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        return whole if self.is_sorted else take_last(whole, self._order_and_inverse(whole.device)[1])
