"""Parameters that are cut across processes as DTensors, as by FSDP2. A plain tensor is its own only shard."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._pytorch import PLAIN_CLASSES, is_under_fsdp1, local_shard
from ._scalars import vector

ProcessGroups = tuple[Any, ...]  # Those across which one tensor is cut.


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN_CLASSES and hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every process must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """Return a tensor that every process holds whole, cut into shards if `like` is."""
    if is_sharded(tensor) or not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def local_gradient(parameter: Any) -> Tensor:
    """Return the part of the gradient that goes with this process's shard of the parameter."""
    gradient = parameter.grad
    if is_sharded(gradient) and gradient.placements != parameter.placements:  # Tensor parallelism leaves partial sums.
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_shard(gradient)


def process_groups(tensor: Any) -> ProcessGroups:
    if not is_sharded(tensor):
        return ()
    cuts = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(map(tensor.device_mesh.get_group, cuts))


def sum_over_shards(table: Tensor, groups: Sequence[ProcessGroups]) -> Tensor:
    """Sum each row over the processes of its own `groups`, with one collective for each group that occurs."""
    for group in dict.fromkeys(group for each in groups for group in each):
        summed = table.to("cuda" if table.is_cpu and dist.get_backend(group) == "nccl" else table.device, copy=True)
        dist.all_reduce(summed, group=group)
        summed = summed.to(table.device)
        is_cut = [group in each for each in groups]
        table = summed if all(is_cut) else torch.where(vector(is_cut, table.device)[:, None] > 0, summed, table)
    return table


def on_any_shard(flags: dict[Tensor, bool]) -> set[Tensor]:
    """Return the parameters whose flag is set on some process. Every process must call this."""
    groups = [*map(process_groups, flags)]
    if not any(groups):
        return {parameter for parameter, flag in flags.items() if flag}
    counts = sum_over_shards(vector([*flags.values()], next(iter(flags)).device)[:, None], groups)
    return {parameter for parameter, (count,) in zip(flags, counts.tolist(), strict=True) if count}


def refuse_fsdp1(parameters: Iterable[Tensor]) -> None:
    if any(map(is_under_fsdp1, parameters)):
        raise ValueError(
            "the parameters belong to FullyShardedDataParallel (FSDP1), which hides how they are cut and keeps "
            "copies that an average would not reach; use FSDP2: torch.distributed.fsdp.fully_shard, "
            "ModelParallelStrategy under Lightning, or fsdp_config={'version': 2} under Transformers"
        )
