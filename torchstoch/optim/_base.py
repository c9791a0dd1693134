"""What every optimizer here needs beyond `torch.optim.Optimizer`: hooks that fire once, and exact loading."""

import functools
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .._checks import check_number

Closure = Callable[[], Any]
Group = dict[str, Any]
StateDict = dict[str, Any]

eager: Callable[[Any], Any] = torch._disable_dynamo
"""Keeps a method out of `torch.compile`, which would compile it again for every value of a step count."""


class BaseOptimizer(Optimizer):
    """An optimizer with only tensors and plain values in its state, all of it per parameter or per group."""

    _is_stepping = False

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch wraps the `step` of each class, so a subclass that calls `super().step()` would fire hooks twice."""
        hooked = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "BaseOptimizer", *args: Any, **kwargs: Any) -> Any:
            if (
                not torch.compiler.is_compiling()
                and torch.cuda.is_initialized()
                and torch.cuda.is_current_stream_capturing()
            ):
                raise RuntimeError(
                    f"{type(self).__name__} counts its steps on the host; step it outside the CUDA graph"
                )
            if self._is_stepping or not self._is_watched():
                return func(self, *args, **kwargs)
            self._is_stepping = True
            try:
                return hooked(self, *args, **kwargs)
            finally:
                self._is_stepping = False

        return step

    def _is_watched(self) -> bool:
        """With no hook or profiler, PyTorch's wrapper does nothing but cost as much as a small model's update."""
        has_own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        return bool(has_own_hooks or has_global_hooks or torch.autograd.profiler._is_profiler_enabled)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    @eager
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of `state_dict`. Unlike PyTorch's own, this keeps the dtype of every tensor."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        saved_sizes, sizes = ([len(g["params"]) for g in gs] for gs in (state_dict["param_groups"], self.param_groups))
        if saved_sizes != sizes:
            raise ValueError(
                f"state_dict has groups of {saved_sizes} parameters, but this optimizer has {sizes}; "
                "build it with the groups that it was saved with"
            )
        names = (name for group in state_dict["param_groups"] for name in group["params"])
        self._load(state_dict, dict(zip(names, self._parameters(), strict=True)))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        """`parameters` maps the names in `state_dict` to this optimizer's parameters."""
        raise NotImplementedError


class Rule(BaseOptimizer):
    """An update rule, as opposed to a wrapper. `_limits` gives the range of each numeric setting."""

    _limits: ClassVar[dict[str, dict[str, float]]]

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            for name, limits in self._limits.items():
                value = param_group.get(name, self.defaults[name])
                if name == "lr" and isinstance(value, Tensor) and value.numel() == 1:
                    check_number(name, value.item(), **limits)
                else:
                    param_group[name] = check_number(name, value, **limits)
        super().add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Any:
        """Make one update. `closure`, if given, is called once to compute the gradients, and its loss is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_groups()
        return loss

    @eager
    def _update_groups(self) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                self._update(group)

    def _update(self, group: Group) -> None:
        raise NotImplementedError

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        if missing := {name for group in state_dict["param_groups"] for name in self.defaults if name not in group} - {
            "differentiable"
        }:
            raise ValueError(f"state_dict is not from {type(self).__name__}: it has no {', '.join(sorted(missing))}")
        state = {parameters[name]: copy_entry(entry, parameters[name]) for name, entry in state_dict["state"].items()}
        self.state.clear()
        self.state.update(state)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(deepcopy(saved | {"params": None}), params=group["params"])


def copy_entry(entry: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """A copy of one parameter's saved state, on its device. Each tensor must end in the parameter's shape."""
    tensors = {key: value for key, value in entry.items() if isinstance(value, Tensor)}
    for key, value in tensors.items():
        if value.shape[value.ndim - parameter.ndim :] != parameter.shape:
            raise ValueError(
                f"state_dict has '{key}' of shape {tuple(value.shape)} for a parameter of shape "
                f"{tuple(parameter.shape)}; it belongs to another model"
            )
    return entry | {key: value.to(parameter.device, copy=True) for key, value in tensors.items()}
