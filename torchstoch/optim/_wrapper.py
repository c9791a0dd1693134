"""An optimizer that stands in for another, and keeps some state of its own beside the other's."""

from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._base import BaseOptimizer, Group, StateDict, copy_entry, eager

Entry = dict[str, Any]
_HOOKS = [
    f"_optimizer_{event}_{moment}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
]


class Wrapper(BaseOptimizer):
    """Groups, defaults and public attributes are read from the inner optimizer at each use, so none goes stale.

    The two states are stored apart, because Adam and others take an empty entry to mean a first step. `state` and
    `state_dict` show them as one flat entry a parameter, which is all that distributed checkpointing keeps.
    """

    def __init__(self, optimizer: Optimizer, prefix: str) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ValueError(
                f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}; "
                "build one on the parameters, and wrap that"
            )
        depth = optimizer._depth + 1 if isinstance(optimizer, Wrapper) else 1
        self.__setstate__(
            {"_inner": optimizer, "_depth": depth, "_prefix": f"{prefix}{depth if depth > 1 else ''}_", "_own": {}}
        )

    _inner: Optimizer
    _depth: int
    _prefix: str  # Of this wrapper's keys in the flat state.
    _own: dict[Tensor, Entry]

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler patches `step` on the instance, bound to the original.
        return {name: value for name, value in vars(self).items() if name not in (*_HOOKS, "step")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: OrderedDict() for name in _HOOKS} | state)
        self._patch_step_function()

    def __getattr__(self, name: str) -> Any:
        # Private names stay hidden. One of them would make GradScaler leave the skipping of a step to the inner
        # optimizer, and this wrapper would count that step.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._inner, name)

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
        return _State(self)

    @state.setter
    def state(self, state: Any) -> None:
        entries = {parameter: dict(entry) for parameter, entry in state.items()}
        view = _State(self)
        view.clear()
        view.update(entries)

    def add_param_group(self, param_group: Group) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    @eager
    def state_dict(self) -> StateDict:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._inner.state_dict()
        saved["state"] = dict(saved["state"])
        names = (name for group in saved["param_groups"] for name in group["params"])
        for name, parameter in zip(names, self._parameters(), strict=True):
            if parameter in self._own:
                own = {self._prefix + key: value for key, value in self._own[parameter].items()}
                saved["state"][name] = saved["state"].get(name, {}) | own
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = hook(self, saved) or saved
        return saved

    def _split(self, entry: Any) -> tuple[Entry, Entry]:
        """A flat entry as the inner optimizer's part and this wrapper's."""
        own = {key.removeprefix(self._prefix): entry[key] for key in entry if key.startswith(self._prefix)}
        return {key: entry[key] for key in entry if not key.startswith(self._prefix)}, own

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        parts = {name: self._split(entry) for name, entry in state_dict["state"].items()}
        own = {parameters[name]: copy_entry(mine, parameters[name]) for name, (_, mine) in parts.items() if mine}
        theirs = {name: inner for name, (inner, _) in parts.items() if inner}
        self._inner.load_state_dict(state_dict | {"state": theirs})
        self._own.clear()
        self._own.update(own)


class _State(MutableMapping[Tensor, Any]):
    """A live view of both states."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper
        self.inner = wrapper._inner.state
        self.own = wrapper._own

    def __iter__(self) -> Iterator[Tensor]:
        return iter(dict.fromkeys([*self.inner, *self.own]))

    def __len__(self) -> int:
        return len(set(self))

    def __contains__(self, parameter: object) -> bool:
        return parameter in self.inner or parameter in self.own

    def __getitem__(self, parameter: Tensor) -> "_FlatEntry":
        return _FlatEntry(self, parameter)

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        for state, part in zip((self.inner, self.own), self.wrapper._split(entry), strict=True):
            if part:
                state[parameter] = part
            elif parameter in state:
                del state[parameter]

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = {}

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401


class _FlatEntry(MutableMapping[str, Any]):
    def __init__(self, state: _State, parameter: Tensor) -> None:
        self.state = state
        self.parameter = parameter

    def _merged(self) -> Entry:
        own = self.state.own.get(self.parameter, {})
        return {**self.state.inner.get(self.parameter, {}), **{self.state.wrapper._prefix + k: own[k] for k in own}}

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def __len__(self) -> int:
        return len(self._merged())

    def __getitem__(self, key: str) -> Any:
        return self._merged()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.state[self.parameter] = self._merged() | {key: value}

    def __delitem__(self, key: str) -> None:
        self.state[self.parameter] = {other: value for other, value in self._merged().items() if other != key}

    def __repr__(self) -> str:
        return repr(self._merged())
