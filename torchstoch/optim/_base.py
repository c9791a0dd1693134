"""What every optimizer here needs beyond `torch.optim.Optimizer`: hooks that fire once, and exact loading."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from .._checks import check_number
from .._warn import warn
from ._fused import Blends
from ._pytorch import eager, hooks, is_capturing, is_watched
from ._scalars import Scalar, on_device
from ._shards import sharded_like

Closure = Callable[[], Any]
Entry = dict[str, Any]
Group = dict[str, Any]
StateDict = dict[str, Any]

# The single numbers of an entry, which a capturable optimizer keeps on the device.
_COUNTS = {"step": int, "mass": float, "size": float}


class BaseOptimizer(Optimizer):
    """An optimizer with only tensors and plain values in its state, all of it per parameter or per group."""

    capturable: bool  # This describes the process and not the run, so it is no part of `state_dict`.
    _is_stepping: bool
    _is_captured: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        vars(optimizer).update(cls._initial_attributes())
        return optimizer

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        """Return what a new or unpickled optimizer starts with. On the class, a proxy would read these as its own."""
        return {"capturable": False, "_is_stepping": False, "_is_captured": False}

    def _without_proxy(self) -> Self:
        """Lightning and Fabric hand out proxies that inherit an optimizer's methods, and forward only its reads."""
        return vars(self).get("_optimizer", self)

    def __setattr__(self, name: str, value: Any) -> None:
        real = self._without_proxy()
        # A scheduler patches `step` on whichever of the two it is given.
        if real is not self and name in vars(real) and name != "step":
            setattr(real, name, value)
        else:
            super().__setattr__(name, value)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch wraps the `step` of each class, so a subclass that calls `super().step()` would fire hooks twice."""

        @functools.wraps(func)
        def step(self: "BaseOptimizer", *args: Any, **kwargs: Any) -> Any:
            if is_capturing():
                self._note_capture()
            # With no hook or profiler, PyTorch's wrapper does nothing but cost as much as a small model's update.
            if self._is_stepping or not is_watched(self):
                return func(self, *args, **kwargs)
            self._is_stepping = True
            try:
                return self._step_with_hooks(func, args, kwargs)
            finally:
                self._is_stepping = False

        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as any PyTorch optimizer does."""
        if torch.compiler.is_compiling() or not set_to_none or is_watched(self):
            super().zero_grad(set_to_none)
            return
        for parameter in self._parameters():
            parameter.grad = None

    def _note_capture(self) -> None:
        """Refuse, or warn of, a step whose replays would differ from plain steps."""
        if not self.capturable:
            raise RuntimeError(
                f"{type(self).__name__} counts its steps on the host; "
                "build it with capturable=True, or step it outside the CUDA graph"
            )
        self._is_captured = True
        for group in self.param_groups:
            lr = group.get("lr")
            # A scheduler leaves "initial_lr" behind.
            if lr.is_cpu if isinstance(lr, Tensor) else "initial_lr" in group:
                warn("lr is on the host, so replays of this CUDA graph will not see it change; make it a CUDA tensor")

    def _step_with_hooks(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return Optimizer.profile_hook_step(step)(self, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"capturable": self.capturable}

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _blending(self, blends: Blends) -> AbstractContextManager[None]:
        """Within this block a step may carry out some of a wrapper's `blends` as it goes, and remove them."""
        return nullcontext()

    def _new_count(self, key: str, value: Scalar, device: torch.device) -> Scalar:
        """Return `value` in the form in which this optimizer keeps the count `key`."""
        refuse_start_in_graph()
        return on_device(value, device) if self.capturable else _COUNTS[key](value)

    def _copy_entry(self, entry: Entry, parameter: Tensor, device: torch.device | None = None) -> Entry:
        """Return a copy of one parameter's saved state on `device`, or else on the parameter's."""
        device = device or parameter.device
        copied = dict(entry)
        for key, value in entry.items():
            if key in _COUNTS:
                copied[key] = self._new_count(key, value, device)
            elif isinstance(value, Tensor):
                if value.shape[value.ndim - parameter.ndim :] != parameter.shape:
                    raise ValueError(
                        f"state_dict has '{key}' of shape {tuple(value.shape)} for a parameter of shape "
                        f"{tuple(parameter.shape)}; it belongs to another model"
                    )
                # PyTorch cuts a full state dict only where the optimizer that it loads into has a tensor already.
                value = sharded_like(value, parameter) if value.ndim == parameter.ndim else value
                copied[key] = value.to(device, copy=True)
        return copied

    @eager
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of `state_dict`. Unlike PyTorch's own, this keeps the dtype of every tensor."""
        state_dict = dict(state_dict)
        for hook in hooks(self, "load_state_dict", "pre"):
            state_dict = hook(self, state_dict) or state_dict
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"state_dict has groups of {saved_sizes} parameters, but this optimizer has {sizes}; "
                "build it with the groups that it was saved with"
            )
        names = (name for group in state_dict["param_groups"] for name in group["params"])
        self._load(state_dict, dict(zip(names, self._parameters(), strict=True)))
        if self._is_captured:
            self._is_captured = False
            warn("the CUDA graph of this optimizer's step still works on the state that was replaced; capture it again")
        for hook in hooks(self, "load_state_dict", "post"):
            hook(self)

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

    def _learning_rate(self, group: Group) -> Scalar:
        """Return the group's rate. A capturable optimizer leaves a tensor unread, so that replays see it change."""
        lr = group["lr"]
        return lr.reshape(()) if self.capturable and isinstance(lr, Tensor) else float(lr)

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        groups = state_dict["param_groups"]
        missing = {name for group in groups for name in self.defaults if name not in group} - {"differentiable"}
        if missing:
            raise ValueError(f"state_dict is not from {type(self).__name__}: it has no {', '.join(sorted(missing))}")
        state = {}
        for name, entry in state_dict["state"].items():
            if name in parameters:
                state[parameters[name]] = self._copy_entry(entry, parameters[name])
            else:
                state[name] = deepcopy(entry)
        self.state.clear()
        self.state.update(state)
        for group, saved in zip(self.param_groups, groups, strict=True):
            lr = group["lr"]
            group.update(deepcopy(saved | {"params": None}), params=group["params"])
            if self.capturable and isinstance(lr, Tensor):  # It must stay on the device, where a graph reads it.
                group["lr"] = lr.fill_(float(saved["lr"]))


def refuse_start_in_graph() -> None:
    """Call this before making a parameter's state."""
    if is_capturing():
        raise RuntimeError(
            "each replay of this CUDA graph would set the optimizer's state back to its start; "
            "take a step with every parameter before the capture"
        )
