"""The two passes that a step of `AutoSGD` makes over the parameters, in PyTorch's operations or in a kernel."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base import Entry
from .._fused import should_fuse, suits_kernel
from .._pytorch import (
    foreach_add,
    foreach_add_,
    foreach_addcmul_,
    foreach_div,
    foreach_mul,
    foreach_mul_,
    foreach_sqrt,
    foreach_sub,
    foreach_sub_,
)
from .._scalars import Scalar
from .._tensors import as_real, dense_gradient, whole, wide_dtype
from .step_finder import Move

PULL = 0.9  # How far from the iterate toward the average the gradient is taken.
BUFFERS = ("start", "lead", "square")  # x₀, z − x, and the mean square of the gradient.


class Objective(NamedTuple):
    """The gradient is `sign` · grad + `l2` · weight, and `decay` · weight is added to the direction."""

    sign: float
    l2: float
    decay: float


class PlainPasses:
    """The reference, for parameters of any one device and dtype. It reads nothing from the device."""

    def __init__(self, parameters: list[Tensor], state: Mapping[Tensor, Entry], objective: Objective) -> None:
        self.parameters = parameters
        self.decay = objective.decay
        entries = [state[parameter] for parameter in parameters]
        self.starts, self.leads, self.squares = ([as_real(entry[name]) for entry in entries] for name in BUFFERS)
        self.residuals = [as_real(entry["residual"]) for entry in entries if "residual" in entry]
        self.weights = [as_real(parameter) for parameter in parameters]
        if self.residuals:
            self.weights = foreach_add(self.residuals, self.weights)
        self.gradients = [as_real(dense_gradient(each).to(wide_dtype(each))) for each in parameters]
        if objective.sign < 0:
            self.gradients = foreach_mul(self.gradients, -1)
        if objective.l2:
            self.gradients = foreach_add(self.gradients, self.weights, alpha=objective.l2)

    def measure(self, with_offsets: bool) -> Tensor:
        """Return ‖g‖², g·o and ‖o‖² in a row for each parameter, with o its offset from the start, or else 0."""
        squares = _sums(foreach_mul(self.gradients, self.gradients))
        if not with_offsets:
            return torch.stack([squares, torch.zeros_like(squares), torch.zeros_like(squares)], 1)
        offsets = foreach_sub(self.weights, self.starts)
        products = _sums(foreach_mul(self.gradients, offsets))
        return torch.stack([squares, products, _sums(foreach_mul(offsets, offsets))], 1)

    def apply(self, move: Move, floors: Tensor) -> Tensor:
        """Take the step, with the metric D = √square + floor, and return three sums in a row for each parameter.

        They are Σ √square, and the squared distances in D of the weights and of the average from the start.
        """
        like = self.starts[0]
        gradients = foreach_mul(self.gradients, _cast(move.clip, like))
        foreach_mul_(self.squares, _cast(move.keep, like))
        foreach_addcmul_(self.squares, foreach_mul(gradients, _cast(move.add, like)), gradients)
        metrics = foreach_sqrt(self.squares)
        sizes = _sums(metrics)
        foreach_add_(metrics, floors.to(like.device, like.dtype).unbind())
        changes = foreach_div(gradients, metrics)
        del gradients
        if self.decay:
            foreach_add_(changes, self.weights, alpha=self.decay)
        foreach_mul_(changes, _cast(-move.step_size, like))
        foreach_add_(self.leads, changes)
        average_changes = foreach_mul(self.leads, _cast(move.fraction, like))
        foreach_sub_(self.leads, average_changes)
        foreach_mul_(changes, 1 - PULL)
        foreach_add_(changes, average_changes, alpha=PULL)
        foreach_add_(self.weights, changes)
        del changes, average_changes
        if self.residuals:
            for parameter, weight, residual in zip(self.parameters, self.weights, self.residuals, strict=True):
                residual.copy_(weight - as_real(parameter).copy_(weight))

        offsets = foreach_sub(self.weights, self.starts)
        of_weights = _sums(foreach_mul(foreach_mul(offsets, metrics), offsets))
        foreach_add_(offsets, self.leads, alpha=PULL - 1)
        return torch.stack([sizes, of_weights, _sums(foreach_mul(foreach_mul(offsets, metrics), offsets))], 1)


class FusedPasses:
    """The same for float32 parameters on the CPU, with each pass in one kernel."""

    def __init__(self, parameters: list[Tensor], state: Mapping[Tensor, Entry], objective: Objective) -> None:
        from ..._kernels.optim import auto_sgd

        self.kernels = auto_sgd
        self.parameters = parameters
        self.objective = objective
        rows = [[each.numel(), *(tensor.data_ptr() for tensor in _tensors(each, state))] for each in parameters]
        self.table = np.array(rows, np.int64)

    def measure(self, with_offsets: bool) -> Tensor:
        sign, l2, _ = self.objective
        return torch.from_numpy(self.kernels.measure(self.table, sign, l2, with_offsets))

    def apply(self, move: Move, floors: Tensor) -> Tensor:
        settings = self.kernels.Settings(*map(np.float32, (*self.objective, *move, PULL)))
        sums = self.kernels.apply(self.table, floors.float().numpy(), settings)
        torch.autograd.graph.increment_version(self.parameters)
        return torch.from_numpy(sums)


def plan_passes(
    parameters: list[Tensor], state: Mapping[Tensor, Entry], objective: Objective, may_fuse: bool
) -> list[PlainPasses | FusedPasses]:
    """Divide the parameters into those that suit the kernel, and the rest by device and dtype."""
    may_fuse = may_fuse and should_fuse(parameters)
    fused = []
    plain = defaultdict(list)
    for parameter in parameters:
        if may_fuse and suits_kernel(*_tensors(parameter, state)):
            fused.append(parameter)
        else:
            plain[parameter.device, parameter.dtype].append(parameter)
    passes: list[PlainPasses | FusedPasses] = [PlainPasses(part, state, objective) for part in plain.values()]
    return [*passes, FusedPasses(fused, state, objective)] if fused else passes


def _tensors(parameter: Tensor, state: Mapping[Tensor, Entry]) -> list[Tensor]:
    entry = state[parameter]
    return [parameter, parameter.grad, *(entry[name] for name in BUFFERS)]  # type: ignore[list-item]


def _sums(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([whole(tensor.sum()) for tensor in tensors])


def _cast(value: Scalar, like: Tensor) -> Scalar:
    return value.to(like.device, like.dtype) if isinstance(value, Tensor) else value
