"""An optimizer that stands in for another, and keeps some state of its own beside the other's."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._warn import warn
from .._base import BaseOptimizer, Entry, Group, StateDict
from .._pytorch import HOOK_TABLES, eager, hooks, set_up_hooks
from .several import as_one


class Wrapper(BaseOptimizer):
    """Groups, defaults and public attributes are read from the inner optimizer at each use, so none goes stale.

    The two states are stored apart, because Adam and others take an empty entry to mean a first step. `state` and
    `state_dict` show them as one flat entry a parameter, which is all that distributed checkpointing keeps. For the
    same reason, the attributes that `_settings` names are saved in the first group, and shown there too.
    """

    _settings: ClassVar[tuple[str, ...]] = ()
    _inner: Optimizer
    _depth: int
    _prefix: str  # Of this wrapper's keys in the flat state.
    _own: dict[Tensor, Entry]
    _device: torch.device | None  # Where `_own` is kept, if not beside the parameters.

    def __init__(self, optimizer: Optimizer | Sequence[Optimizer], prefix: str) -> None:
        optimizer = as_one(optimizer)
        depth = 1 + getattr(optimizer, "_depth", 0)
        prefix = f"{prefix}{depth if depth > 1 else ''}_"
        vars(self).update(_inner=optimizer, _depth=depth, _prefix=prefix, _own={})
        set_up_hooks(self)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler patches `step` on the instance, bound to the original.
        return {name: value for name, value in vars(self).items() if name not in (*HOOK_TABLES, "step")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        set_up_hooks(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._settings:  # A flattened distributed checkpoint gives back only the keys that a group has.
            self.param_groups[0][self._prefix + name.lstrip("_")] = value

    def __getattr__(self, name: str) -> Any:
        # Private names stay hidden. One of them would make GradScaler leave the skipping of a step to the inner
        # optimizer, and this wrapper would count that step.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._inner, name)

    def _step_with_hooks(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Fire only this wrapper's own hooks. The inner optimizer fires the global ones."""
        args = (self, *args)
        for hook in hooks(self, "step", "pre"):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        loss = step(*args, **kwargs)
        for hook in hooks(self, "step", "post"):
            hook(self, args, kwargs)
        return loss

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer inside."""
        return self._inner

    @property
    def param_groups(self) -> list[Group]:
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._inner.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:
        return self._inner.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._inner.defaults = defaults

    @property
    def state(self) -> Any:
        self._prepare_state()
        return _State(self)

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        view = _State(self)
        view.clear()
        view.update(entries)

    def _prepare_state(self) -> None:
        """This is called before anything outside reads `_own`."""

    def _finish_state_dict(self, saved: StateDict) -> StateDict:
        return saved

    def add_param_group(self, param_group: Group) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    @eager
    def state_dict(self) -> StateDict:
        for hook in hooks(self, "state_dict", "pre"):
            hook(self)
        self._prepare_state()
        saved = self._inner.state_dict()
        saved["state"] = dict(saved["state"])
        names = (name for group in saved["param_groups"] for name in group["params"])
        for name, parameter in zip(names, self._parameters(), strict=True):
            if parameter in self._own:
                saved["state"][name] = self._join(saved["state"].get(name) or {}, self._own[parameter])
        first, *others = saved["param_groups"]
        settings = {name.lstrip("_"): getattr(self, name) for name in self._settings}
        saved["param_groups"] = [self._join(first, settings), *others]
        saved = self._finish_state_dict(saved)
        for hook in hooks(self, "state_dict", "post"):
            saved = hook(self, saved) or saved
        return saved

    def _join(self, inner: Mapping[str, Any], own: Entry) -> Entry:
        return {**inner, **{self._prefix + key: value for key, value in own.items()}}

    def _is_own(self, key: Any) -> bool:
        return isinstance(key, str) and key.startswith(self._prefix)

    def _split(self, entry: Mapping[str, Any]) -> tuple[Entry, Entry]:
        """Return the inner optimizer's part of a flat entry, and this wrapper's."""
        inner = {key: value for key, value in entry.items() if not self._is_own(key)}
        own = {key.removeprefix(self._prefix): value for key, value in entry.items() if self._is_own(key)}
        return inner, own

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        inner_state = dict(state_dict["state"])
        own_state = {}
        for name, parameter in parameters.items():
            inner, own = self._split(inner_state.pop(name, None) or {})
            if inner:
                inner_state[name] = inner
            if own:
                own_state[parameter] = self._copy_entry(own, parameter, self._device)
        first, *others = state_dict["param_groups"]
        first, settings = self._split(first)
        self._inner.load_state_dict(state_dict | {"state": inner_state, "param_groups": [first, *others]})
        self._own.clear()
        self._own.update(own_state)
        for name in self._settings:
            setattr(self, name, settings.get(name.lstrip("_"), getattr(self, name)))

    def _placed(self, value: Any) -> Any:
        """Trainers move all of an optimizer's state to the model's device, but `_device` has the last word."""
        return value.to(self._device) if self._device and isinstance(value, Tensor) else value


class _State(MutableMapping[Any, Any]):
    """A live view of both states. Keys that are not tensors belong to the inner optimizer alone."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper
        self.inner = wrapper._inner.state
        self.own = wrapper._own

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys([*self.inner, *self.own]))

    def __len__(self) -> int:
        return len(self.own) + sum(key not in self.own for key in self.inner)

    def __bool__(self) -> bool:
        return bool(self.own or self.inner)

    def __contains__(self, key: object) -> bool:
        return key in self.inner or key in self.own

    def __getitem__(self, key: Any) -> Any:
        return _FlatEntry(self, key) if isinstance(key, Tensor) else self.inner[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        if not isinstance(key, Tensor):
            self.inner[key] = entry
            return
        inner, own = self.wrapper._split(entry)
        if shapes := {each.shape for each in own.values() if isinstance(each, Tensor) and each.ndim} - {key.shape}:
            warn(
                f"an average of shape {tuple(shapes.pop())} was moved to a parameter of shape "
                f"{tuple(key.shape)}, so it starts again; to keep it, resize every tensor of the entry"
            )
            own = {}
        self.inner[key] = inner
        self.own.pop(key, None)
        if own:
            self.own[key] = {name: self.wrapper._placed(value) for name, value in own.items()}

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self.inner.pop(key, None)
        self.own.pop(key, None)

    # As in a defaultdict, a missing key reads as an empty entry, which would mislead the inherited forms of these.

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        entry = self.get(key)
        del self[key]
        return entry


class _FlatEntry(MutableMapping[str, Any]):
    """One parameter's two entries as one. Like a plain entry, it outlives its removal from the state."""

    def __init__(self, state: _State, parameter: Tensor) -> None:
        self.wrapper = state.wrapper
        self.parameter = parameter
        self.inner = state.inner[parameter]
        if self.inner is None:  # ZeroRedundancyOptimizer has this for a parameter that another process steps.
            self.inner = {}
        self._last_own = state.own.get(parameter, {})

    @property
    def own(self) -> Entry:
        return self._last_own or self.wrapper._own.get(self.parameter, {})

    def copy(self) -> Entry:
        return self.wrapper._join(self.inner, self.own)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.inner) + len(self.own)

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if self.wrapper._is_own(key):
            own = self.own or self.wrapper._own.setdefault(self.parameter, {})
            own[key.removeprefix(self.wrapper._prefix)] = self.wrapper._placed(value)
        else:
            self.inner[key] = value

    def __delitem__(self, key: str) -> None:
        if not self.wrapper._is_own(key):
            del self.inner[key]
            return
        own = self.own
        del own[key.removeprefix(self.wrapper._prefix)]
        if not own and self.wrapper._own.get(self.parameter) is own:
            del self.wrapper._own[self.parameter]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, and does not drag the whole optimizer along."""
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())
