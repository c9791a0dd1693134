"""Copies between the host and a device."""

from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_flatten, tree_unflatten

Tree = TypeVar("Tree")

_MOST_JOINED_BYTES = 2**20  # A larger tensor takes longer to copy than to wait for, and a join would double its memory.


def send(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` on `device`, without waiting for it where that is safe.

    It is safe only toward CUDA. The host would read a copy before it had arrived, and MPS may read the source after it
    has been freed.
    """
    return values.to(device, dtype, non_blocking=device.type == "cuda")


def fetch(tree: Tree) -> Tree:
    """Return nested dicts and lists with a copy of each tensor on the CPU. Small ones share a wait for the device."""
    leaves, layout = tree_flatten(tree)
    groups = defaultdict(list)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            continue
        is_plain = type(leaf) in (Tensor, Parameter) and leaf.layout == torch.strided
        if is_plain and not leaf.is_cpu and leaf.nbytes <= _MOST_JOINED_BYTES:
            groups[leaf.device, leaf.dtype].append(index)
        else:
            leaves[index] = leaf.detach().to("cpu", copy=True)
    for indices in groups.values():
        parts = [leaves[index].detach().flatten() for index in indices]
        for index, part in zip(indices, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True):
            leaves[index] = part.view(leaves[index].shape).clone()  # A view would drag its whole storage into a file.
    return tree_unflatten(leaves, layout)
