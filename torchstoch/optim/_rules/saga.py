"""SAGA."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._checks import check_count, device_memory
from .._base import Entry, Group, Rule
from .._pytorch import local_shard
from .._scalars import Scalar
from .._tensors import add_scaled_, dense_gradient, wide_dtype, wide_zeros


class SAGA(Rule):
    """SGD corrected by a table of past gradients, so that a constant step converges linearly (Defazio et al. 2014).

    Each step is along g − table[i] + mean(table), and g then replaces table[i]. The data is cut once into `size`
    parts, single examples or equal batches; `select` says which one the gradient is of. Visit them in random order,
    and under DistributedDataParallel in the same order on every process.

    Args:
        params: Parameters, or groups of them.
        lr: The constant step size.
        size: The number of parts. The table holds that many copies of the parameters.
        weight_decay: An L2 penalty, added to the gradient.
        max_bytes: Refuse a larger table; by default half the memory of the device.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. Call `select` before
            each replay, or within the graph on a tensor. An index in a tensor is not read, and so not checked.

    Example:
        >>> weight, targets = torch.zeros(1, requires_grad=True), [2.0, 4.0, 9.0]
        >>> optimizer = SAGA([weight], lr=0.3, size=3)
        >>> for index in torch.randint(3, (200,)):
        ...     optimizer.zero_grad()
        ...     ((weight - targets[index]) ** 2 / 2).backward()
        ...     optimizer.select(index)
        ...     optimizer.step()
        >>> round(weight.item(), 3)
        5.0
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"at_least": 0}}
    _index: Tensor | None = None  # Where a CUDA graph reads the selected part.

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        size: int,
        *,
        weight_decay: float = 0,
        max_bytes: int | None = None,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        limit = None if max_bytes is None else check_count("max_bytes", max_bytes)
        settings = {"lr": lr, "weight_decay": weight_decay, "size": check_count("size", size), "max_bytes": limit}
        super().__init__(params, settings | {"selected": None})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_memory()
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_memory(self) -> None:
        trained = [parameter for parameter in self._parameters() if parameter.requires_grad]
        for device in {parameter.device for parameter in trained}:
            shards = [local_shard(each) for each in trained if each.device == device]
            size = self.defaults["size"]
            limit = self.defaults["max_bytes"] or device_memory(device) / 2
            if (needed := size * sum(shard.nbytes for shard in shards)) > limit:
                raise ValueError(
                    f"size={size} needs a table of {needed / 1e6:,.0f} MB on {device}, above the limit of "
                    f"{limit / 1e6:,.0f} MB; use fewer and larger batches, use SVRG, or raise max_bytes"
                )

    def select(self, index: Any) -> None:
        """Say which part, from 0 to `size` − 1, the gradient of the next step is of. A closure may call this."""
        if not (self.capturable and isinstance(index, Tensor)):
            index = index.item() if isinstance(index, Tensor) and index.numel() == 1 else index
            index = check_count("index", index, 0)
            if index >= self.param_groups[0]["size"]:
                raise ValueError(f"index must be below size={self.param_groups[0]['size']}, got {index}")
        if self.capturable:
            index = self._hold_on_device(index)
        for group in self.param_groups:
            group["selected"] = index

    def _hold_on_device(self, index: int | Tensor) -> Tensor:
        if self._index is None:
            self._index = torch.zeros(1, dtype=torch.int64, device=next(self._parameters()).device)
        return self._index.copy_(index) if isinstance(index, Tensor) else self._index.fill_(index)

    def _update(self, group: Group) -> None:
        index = group["selected"]
        lr = self._learning_rate(group)
        if index is None and lr:
            raise RuntimeError("SAGA must know which part of the data a gradient is of; call select(index) each step")
        group["selected"] = None
        for parameter in group["params"]:
            if parameter.grad is None and not (parameter.requires_grad and self.state.get(parameter)):
                continue
            state = self.state[parameter]
            if not state:
                state["step"] = self._new_count("step", 0, parameter.device)
                state["table"] = torch.zeros_like(parameter).expand(group["size"], *parameter.shape).contiguous()
                state["mean"] = wide_zeros(parameter)
            if index is None:  # See `next_count`.
                continue
            state["step"] += 1
            if self.capturable:
                _descend_on_device(parameter, state, self._hold_on_device(index), lr, group["weight_decay"])
            else:
                _descend(parameter, state, int(index), lr, group["weight_decay"])


def _descend(parameter: Tensor, state: Entry, index: int, lr: float, decay: float) -> None:
    table = state["table"]
    mean = state["mean"]
    gradient = dense_gradient(parameter)
    change = gradient.to(mean.dtype) - table[index]
    parameter.sub_((change + mean).add_(parameter, alpha=decay), alpha=lr)
    table[index].copy_(gradient)
    if state["step"] % len(table):
        mean.add_(change, alpha=1 / len(table))
    else:  # Rounding errors in a running mean never fade, and would shift the point of convergence.
        mean.copy_(table.mean(0, dtype=wide_dtype(table)))


def _descend_on_device(parameter: Tensor, state: Entry, index: Tensor, lr: Scalar, decay: float) -> None:
    """A graph cannot branch to compute the mean anew once an epoch, so it is kept in double precision."""
    table = state["table"]
    mean = state["mean"] = state["mean"].to(torch.promote_types(table.dtype, torch.float64))
    gradient = dense_gradient(parameter)
    change = gradient.to(mean.dtype) - table.index_select(0, index)[0]
    add_scaled_(parameter, (change + mean).add_(parameter, alpha=decay), -lr)
    table.index_copy_(0, index, gradient[None])
    mean.add_(change, alpha=1 / len(table))
