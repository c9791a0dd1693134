"""Stochastic gradient descent with steps that shrink by a fixed law."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base import Group, Rule
from .._chunks import by_kind, chunks
from .._fused import Blends, address_table, should_fuse, suits_numba
from .._pytorch import foreach_add, foreach_add_, foreach_copy_, foreach_mul_, is_watched, local_shard
from .._scalars import next_count, vector
from .._shards import local_gradient
from .._tensors import add_scaled_, squared_norm
from .._triton import is_trusted, suits_triton, trial_column

Row = tuple[Tensor, Tensor, Tensor]  # Weights, gradient and velocity. With no momentum the last is the weights again.
Steps = Tensor | Sequence[float]  # A step's size, and 1 if it counts or else 0: for all rows, or in a column for each.


class _CountingRule(Rule):
    def _count_on_host(self, group: Group) -> dict[int, list[Tensor]]:
        """Count a step for each parameter with a gradient, and sort them by their counts, which seldom differ."""
        lr = self._learning_rate(group)
        by_count = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step"] = next_count(state.get("step", 0), lr)
                by_count[state["step"]].append(parameter)
        return by_count

    def _count_on_device(self, group: Group) -> tuple[list[Tensor], Tensor]:
        """Count a step for each parameter with a gradient, and return them with a vector of their counts."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return [], torch.empty(0)
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = self._new_count("step", 0, parameters[0].device)
        counts = [self.state[parameter]["step"] for parameter in parameters]
        new_counts = next_count(torch.stack(counts), self._learning_rate(group))
        foreach_copy_(counts, new_counts.unbind())
        return parameters, new_counts


class DecayingSGD(_CountingRule):
    """SGD whose step k, counted from 1 for each parameter, is lr / (k + offset) ** power.

    Args:
        params: Parameters, or groups of them.
        lr: A scheduler may change it, and the decay applies on top.
        power: Use 1 on strongly convex problems, 0.5 on others, and 0 for a constant step.
        offset: A larger one makes the first steps smaller, and their decay slower.
        momentum: As in `torch.optim.SGD`.
        weight_decay: An L2 penalty, added to the gradient.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = DecayingSGD([weight], lr=1, power=1)
        >>> for target in (2, 4, 9):
        ...     optimizer.zero_grad()
        ...     ((weight - target) ** 2 / 2).backward()
        ...     optimizer.step()
        >>> weight.item()  # Steps of 1/k make it the mean of the targets.
        5.0
    """

    _blends: Blends | None
    _limits: ClassVar = {
        "lr": {"at_least": 0},
        "power": {"at_least": 0},
        "offset": {"above": -1},
        "momentum": {"at_least": 0, "below": 1},
        "weight_decay": {"at_least": 0},
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        power: float = 0.5,
        offset: float = 0,
        momentum: float = 0,
        weight_decay: float = 0,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        settings = {"lr": lr, "power": power, "offset": offset, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, settings)

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        return super()._initial_attributes() | {"_blends": None}

    @contextmanager
    def _blending(self, blends: Blends) -> Iterator[None]:
        # A hook or a subclass might move the parameters after the kernel has blended them.
        self._blends = blends if type(self) is DecayingSGD and not is_watched(self) else None
        try:
            yield
        finally:
            self._blends = None

    def _update(self, group: Group) -> None:
        momentum = group["momentum"]
        decay = group["weight_decay"]
        if self.capturable:
            parameters, counts = self._count_on_device(group)
            if parameters:
                steps = self._learning_rate(group) / (counts.clamp(min=1) + group["offset"]) ** group["power"]
                rows = [self._row(parameter, momentum) for parameter in parameters]
                _descend(rows, torch.stack([steps, counts.clamp(max=1)]), momentum, decay)
                torch.autograd.graph.increment_version(parameters)
            return
        for count, parameters in self._count_on_host(group).items():
            rows = [self._row(parameter, momentum) for parameter in parameters]
            if count:
                step = float(group["lr"]) / (count + group["offset"]) ** group["power"]
                if parameters[0].is_cpu and should_fuse(parameters):
                    rows = _descend_in_numba(parameters, rows, self._blends or {}, step, momentum, decay)
                _descend(rows, (step, 1.0), momentum, decay)
                torch.autograd.graph.increment_version(parameters)

    def _row(self, parameter: Tensor, momentum: float) -> Row:
        weight = local_shard(parameter)
        return weight, local_gradient(parameter), local_shard(self._velocity(parameter)) if momentum else weight

    def _velocity(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]


class Pegasos(_CountingRule):
    """SGD for a loss plus (λ/2)‖w‖², with λ = `weight_decay` (Shalev-Shwartz, Singer and Srebro 2007).

    Step k is τ = lr / (λk), and w ← (1 − τλ) w − τg. Leave the penalty out of the loss. With `lr=1` the first
    step erases the initial weights.

    Args:
        params: Parameters, or groups of them.
        weight_decay: λ, which must be positive.
        lr: A factor on the step, for schedulers to change.
        project: After each step, scale each group's weights back into the ball of radius 1/√λ, which holds
            the optimum of an SVM.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = Pegasos([weight], weight_decay=0.5)
        >>> torch.relu(1 - weight @ torch.tensor([1.0, -2.0])).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [2.0, -4.0]
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"above": 0}}

    def __init__(
        self,
        params: ParamsT,
        weight_decay: float,
        *,
        lr: float | Tensor = 1,
        project: bool = False,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "project": bool(project)})

    def _update(self, group: Group) -> None:
        lr = self._learning_rate(group)
        decay = group["weight_decay"]
        if self.capturable:
            parameters, counts = self._count_on_device(group)
            for parameter, step in zip(parameters, lr / (decay * counts.clamp(min=1)), strict=True):
                add_scaled_(parameter, _penalised(parameter.grad, parameter, decay), -step)
        else:
            for count, parameters in self._count_on_host(group).items():
                rows: list[Any] = [(each, each.grad, each) for each in parameters]
                _descend_plainly(rows, (lr / (decay * max(count, 1)), 1.0), 0, decay)
        if group["project"] and any(parameter.grad is not None for parameter in group["params"]):
            trained = [each for each in group["params"] if each.requires_grad or each.grad is not None]
            shrink = (decay * squared_norm(trained) * (lr != 0)).rsqrt().clamp(max=1)
            for parameter in trained:
                parameter.mul_(shrink.to(parameter.device))


def _descend(rows: list[Row], steps: Steps, momentum: float, decay: float) -> None:
    """Step the rows in Triton's kernel if it suits them all, and otherwise plainly."""
    on_device = isinstance(steps, Tensor)
    if not rows:
        return
    if not all(suits_triton(row) and row[0].dtype == row[2].dtype for row in rows):
        _descend_plainly(rows, steps, momentum, decay)
        return
    from ..._kernels.optim.cuda.steps import descend_rows

    for (device, *dtypes), part, numbers in by_kind(rows, steps):
        if is_trusted("DecayingSGD", _trial, device, dtypes[0], dtypes[1], on_device):
            descend_rows(part, numbers, momentum, decay)
        else:
            _descend_plainly(part, numbers, momentum, decay)


def _descend_plainly(rows: Sequence[Sequence[Tensor]], steps: Steps, momentum: float, decay: float) -> None:
    if isinstance(steps, Tensor):
        for (weight, gradient, velocity), (size, counts) in zip(rows, steps.T, strict=True):
            direction = _penalised(gradient, weight, decay)
            if momentum:
                direction = add_scaled_(velocity.mul_(momentum), direction, counts)
            add_scaled_(weight, direction, -size)
        return
    step = steps[0]
    # Only a penalty with no momentum makes copies.
    for columns in (chunk.columns for chunk in chunks(rows)) if decay and not momentum else [zip(*rows, strict=True)]:
        weights, directions, velocities = columns
        if momentum:
            foreach_mul_(velocities, momentum)
            foreach_add_(velocities, [*map(_in_layout_of, directions, weights)])
            if decay:
                foreach_add_(velocities, weights, alpha=decay)
            directions = velocities
        elif step * decay > 0.5:  # This form lets the first step of Pegasos erase the weights exactly,
            foreach_mul_(weights, 1 - step * decay)
        elif decay:  # but a factor near 1 would round to no change at all.
            directions = foreach_add([*map(_in_layout_of, directions, weights)], weights, alpha=decay)
        foreach_add_(weights, directions, alpha=-step)


def _descend_in_numba(
    parameters: list[Tensor], rows: list[Row], blends: Blends, step: float, momentum: float, decay: float
) -> list[Row]:
    """Step the rows that suit the kernel, with their average, which is removed from `blends`, and return the rest."""
    fused = []
    fractions = []
    rest = []
    for parameter, row in zip(parameters, rows, strict=True):
        averages, shares = blends.get(parameter, ((), ()))
        # The kernel's form of the blend is accurate only for small fractions.
        if len(shares) == 1 and 0 < shares[0] < 0.5 and suits_numba((*row, *averages)):
            del blends[parameter]
            fused.append((*row, *averages))
            fractions.append(shares[0])
        elif suits_numba(row):
            fused.append((*row, row[0]))
            fractions.append(0.0)
        else:
            rest.append(row)
    if fused:
        from ..._kernels.optim.descent import descend

        descend(address_table(fused), np.array(fractions, np.float32), step, float(momentum), float(decay))
    return rest


def _trial(
    uses_kernel: bool, device: torch.device, dtype: torch.dtype, gradient_dtype: torch.dtype, on_device: bool
) -> list[Tensor]:
    from ..._kernels.optim.cuda.steps import descend_rows

    columns = [trial_column(seed, device, each) for seed, each in enumerate([dtype, gradient_dtype, dtype])]
    rows = list(zip(*columns, strict=True))
    steps = torch.stack([vector([0.5, 0.25, 1, 2], device), vector([1, 0, 1, 1], device)]) if on_device else (0.5, 1.0)
    for momentum, decay in [(0.9, 0.3), (0, 0)]:
        (descend_rows if uses_kernel else _descend_plainly)(rows, steps, momentum, decay)
    return [torch.cat(columns[0]), torch.cat(columns[2])]


def _penalised(gradient: Any, weight: Tensor, decay: float) -> Tensor:
    gradient = _in_layout_of(gradient, weight)
    return gradient.add(weight, alpha=decay) if decay else gradient


def _in_layout_of(gradient: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient in the layout of its parameter, which may itself be sparse."""
    return gradient.to_dense() if weight.layout == torch.strided != gradient.layout else gradient
