"""Copies between the host and a device."""

from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

Tree = TypeVar("Tree")


def send(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`, without waiting for it where that is safe.

    It is safe only toward CUDA. The host would read a copy before it had arrived, and MPS may read the source after it
    has been freed.
    """
    return values.to(device, non_blocking=device.type == "cuda")


def fetch(tree: Tree) -> Tree:
    """Return nested dicts and lists with a copy of each tensor on the CPU. A device is waited for once a dtype."""
    leaves, layout = tree_flatten(tree)
    groups = defaultdict(list)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and (leaf.is_cpu or leaf.layout != torch.strided):
            leaves[index] = leaf.detach().to("cpu", copy=True)
        elif isinstance(leaf, Tensor):
            groups[leaf.device, leaf.dtype].append(index)
    for indices in groups.values():
        parts = [leaves[index].detach().flatten() for index in indices]
        for index, part in zip(indices, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True):
            leaves[index] = part.view(leaves[index].shape).clone()  # A view would drag its whole storage into a file.
    return tree_unflatten(leaves, layout)
