"""Stochastic variance-reduced gradient."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base import Closure, Entry, Group, Rule
from .._pytorch import eager, is_capturing
from .._tensors import add_scaled_, dense_gradient, forked_random_state, wide_zeros


class SVRG(Rule):
    """SGD corrected by a snapshot, so that a constant step converges linearly (Johnson and Zhang 2013).

    Each step is along g(x) − g(x̃) + ∇f(x̃), where x̃ is the snapshot and both g are of the same batch. Call
    `snapshot` every epoch or two. `step` needs a closure and calls it twice, with the same random numbers, so
    BatchNorm's statistics move twice, and `GradScaler`, which takes no closure, cannot be used.

    Args:
        params: Parameters, or groups of them.
        lr: The constant step size.
        weight_decay: An L2 penalty, added to the gradient.
        capturable: Read nothing from the device, so that a CUDA graph can hold the step. A graph cannot repeat random
            numbers, so dropout then differs between the two points, and its noise is not reduced.

    Example:
        >>> weight, targets = torch.zeros(1, requires_grad=True), torch.tensor([2.0, 4.0, 9.0])
        >>> optimizer = SVRG([weight], lr=0.5)
        >>> def backward(batch):
        ...     return lambda: (weight - batch).square().mean().div(2).backward()
        >>> for epoch in range(10):
        ...     optimizer.snapshot(backward(targets))
        ...     for target in targets:
        ...         optimizer.step(backward(target))
        >>> round(weight.item(), 4)
        5.0
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"at_least": 0}}

    def __init__(
        self, params: ParamsT, lr: float | Tensor, *, weight_decay: float = 0, capturable: bool = False
    ) -> None:
        self.capturable = bool(capturable)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @eager
    def snapshot(self, closure: Closure) -> Any:
        """Keep the present weights and their full gradient, and return what `closure` does.

        Args:
            closure: Leaves in `.grad` the mean gradient over all the data, by one `backward` or by many.
        """
        loss = self._evaluate(closure)
        for parameter in self._trained():
            state = self._state_of(parameter)
            state["snapshot"].copy_(parameter.detach())  # In place, where a CUDA graph reads them.
            state["full_gradient"].copy_(dense_gradient(parameter).detach())
            state["has_snapshot"] = True
        self.zero_grad()
        return loss

    @eager
    def step(self, closure: Closure | None = None) -> Any:
        """Make one update, and return the loss before it. `closure` computes the loss of a batch and its gradient."""
        if closure is None:
            return self._only_make_state()
        anchored = [parameter for parameter in self._trained() if self.state.get(parameter, {}).get("has_snapshot")]
        if not anchored:
            raise RuntimeError("SVRG has no snapshot yet; call optimizer.snapshot(full_closure) before the first step")
        stray = (dense_gradient(parameter) for parameter in anchored if parameter.grad is not None)
        if any(self.capturable or gradient.any() for gradient in stray):
            raise RuntimeError(
                "SVRG found gradients from outside its closure, which it cannot repeat at the snapshot; "
                "make every backward pass of a step, accumulation included, inside the closure"
            )
        try:
            self._corrections = self._corrections_at_snapshot(anchored, closure)
            loss = self._evaluate(closure)
            self._update_groups()
        finally:
            self._corrections = {}
            self.zero_grad()
        return loss

    def _trained(self) -> list[Tensor]:
        return [parameter for parameter in self._parameters() if parameter.requires_grad]

    def _evaluate(self, closure: Closure) -> Any:
        self.zero_grad()
        torch.clear_autocast_cache()  # It would go on using the other weights.
        with torch.enable_grad():
            return closure()

    @torch.no_grad()
    def _corrections_at_snapshot(self, parameters: list[Tensor], closure: Closure) -> dict[Tensor, Tensor]:
        iterates = [parameter.clone() for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.copy_(self.state[parameter]["snapshot"])
            with nullcontext() if is_capturing() else forked_random_state(parameters):
                self._evaluate(closure)
            return {each: self.state[each]["full_gradient"] - dense_gradient(each) for each in parameters}
        finally:
            for parameter, iterate in zip(parameters, iterates, strict=True):
                parameter.copy_(iterate)

    def _update(self, group: Group) -> None:
        for parameter in group["params"]:
            correction = self._corrections.get(parameter)
            if correction is None and parameter.grad is None:
                continue
            # A parameter that was added since the snapshot takes plain SGD steps until the next one.
            direction = (wide_zeros(parameter) if correction is None else correction).add_(dense_gradient(parameter))
            add_scaled_(parameter, direction.add_(parameter, alpha=group["weight_decay"]), -self._learning_rate(group))

    def _only_make_state(self) -> None:
        """Distributed checkpointing steps with `lr=0` and no closure, to learn the shape of the state."""
        if any(group["lr"] for group in self.param_groups):
            raise RuntimeError(
                "SVRG.step needs a closure, to evaluate each batch at two points; GradScaler takes none, "
                "so use bfloat16 autocast without it, or SAGA"
            )
        for parameter in self._trained():
            self._state_of(parameter)

    def _state_of(self, parameter: Tensor) -> Entry:
        state = self.state[parameter]
        if "snapshot" not in state:
            state.update(snapshot=torch.zeros_like(parameter), full_gradient=wide_zeros(parameter), has_snapshot=False)
        return state
