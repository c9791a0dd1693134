"""All that `optim` knows of DeepSpeed, which gives an optimizer float32 master copies in place of the parameters.

Under ZeRO each master is this process's flat shard of many parameters, and `step` is called once for each master.
"""

import sys
import weakref
from itertools import accumulate
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ._isolation import live_objects, subclasses


class Segment(NamedTuple):
    """The part of a master that belongs to one parameter, and the number of elements of the whole parameter."""

    part: slice
    length: int


class Masters:
    """The masters of one of DeepSpeed's optimizers.

    Attributes:
        tensors: The masters, in the order in which they are stepped.
        parameters: For each, the model's parameters that it stands for.
        stage: 0 if each master is a whole parameter, 3 if the model holds only shards too, and otherwise 1.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.proxy(owner)  # It holds the optimizer that holds this.
        kind = type(owner).__name__
        if kind == "DeepSpeedZeroOptimizer":
            self.stage, self.tensors, self.parameters = 1, owner.single_partition_of_fp32_groups, owner.bit16_groups
        elif kind == "BF16_Optimizer":
            self.stage, self.tensors, self.parameters = 1, owner.fp32_groups_flat_partition, owner.bf16_groups
        elif kind == "DeepSpeedZeroOptimizer_Stage3" and not (owner.swap_optimizer or owner.partial_offload < 1):
            self.stage, self.tensors, self.parameters = 3, owner.fp32_partitioned_groups_flat, owner.fp16_groups
        elif kind == "FP16_UnfusedOptimizer":
            self.stage = 0
            self.tensors = [master for group in owner.fp32_groups for master in group]
            self.parameters = [[parameter] for group in owner.fp16_groups for parameter in group]
        else:
            raise ValueError(
                f"an average cannot reach the model through DeepSpeed's {kind} with these settings; "
                "use ZeRO stage 1, 2 or 3, with no offload to NVMe and no partial offload"
            )
        self._expects_probe = self.stage == 0

    def take_probe(self) -> bool:
        """Return whether this is the step with zero gradients that stage 0 takes as it is built. Ask once a step."""
        is_probe, self._expects_probe = self._expects_probe, False
        return is_probe

    def publish(self) -> None:
        """Copy the masters into the model, as the end of a step does. Every process must call this."""
        owner = self._owner
        if self.stage == 0:
            for master, (parameter,) in zip(self.tensors, self.parameters, strict=True):
                parameter.data.copy_(master.data)
        elif self.stage == 1:
            owner.update_lp_params()
        else:
            owner._partition_all_parameters()
            for index in range(len(self.tensors)):
                owner._reassign_or_swap_out_partitioned_parameters(index)
            owner._post_step(set())

    def has_split_groups(self) -> bool:
        """Return whether one group of parameters has several masters, which are then stepped in separate calls."""
        return self.stage == 3 and len(set(self._owner.sub_group_to_group_id.values())) < len(self.tensors)

    def segments(self, master: Tensor) -> tuple[list[Segment], Any]:
        """Return a segment of a ZeRO master for each of its parameters, and the processes that share them."""
        index = next(index for index, each in enumerate(self.tensors) if each is master)
        parameters = self.parameters[index]
        if self.stage == 1:
            return [*map(_mapped_segment, parameters)], self._owner.real_dp_process_group[index]
        group = parameters[0].ds_process_group
        segments = []
        starts = accumulate((each.partition_numel() for each in parameters), initial=0)
        for parameter, start in zip(parameters, starts, strict=False):
            padded = parameter.partition_numel()
            held = min(max(parameter.ds_numel - dist.get_rank(group) * padded, 0), padded)
            segments.append(Segment(slice(start, start + held), parameter.ds_numel))
        return segments, group


def _mapped_segment(parameter: Any) -> Segment:
    if parameter._hp_mapping is None:
        return Segment(slice(0, 0), parameter.numel())
    address = parameter._hp_mapping.hp_fragment_address
    return Segment(slice(address.start, address.start + address.numel), parameter.numel())


def find_masters(optimizer: Any) -> Masters | None:
    """Return the masters that DeepSpeed steps with this optimizer. It tells an optimizer nothing, so this searches."""
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    for owner in live_objects(subclasses(module.DeepSpeedOptimizer)) if module else ():
        inside = vars(owner).get("optimizer")  # Lightning's proxy of an owner has only a property.
        while inside is not None and inside is not optimizer:
            inside = getattr(inside, "optimizer", None)
        if inside is optimizer:
            return Masters(owner)
    return None
