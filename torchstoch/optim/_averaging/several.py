"""Several optimizers, each with its own parameters, as one."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import islice
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._base import BaseOptimizer, Closure, Group, StateDict
from .._pytorch import set_up_hooks


def as_one(optimizers: Any) -> Optimizer:
    """Return an optimizer as it is, and a list of them as one."""
    parts = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    if not parts or not all(isinstance(each, Optimizer) for each in parts):
        raise ValueError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizers).__name__}; "
            "build one on the parameters, and wrap that, or a list that holds only such optimizers"
        )
    return parts[0] if len(parts) == 1 else Several(parts)


def refuse_zero() -> None:
    raise ValueError(
        "several optimizers cannot be stepped one flattened group at a time, as by DeepSpeed's ZeRO; "
        "wrap a single optimizer, or shard by FSDP2"
    )


class Several(BaseOptimizer):
    """Its groups are those of the parts, in order, and its `state_dict` is that of one optimizer with those groups.

    Whatever else a part saves, such as a count for all its parameters, is under "optimizer0", "optimizer1" and so on.
    It is only ever inside a wrapper, which has the hooks.
    """

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.__setstate__({"_parts": list(parts)})
        owned = [{each for group in part.param_groups for each in group["params"]} for part in parts]
        if sum(map(len, owned)) > len(set().union(*owned)):
            raise ValueError("two of the optimizers share a parameter, which would be stepped twice; give it to one")

    def __getstate__(self) -> dict[str, Any]:
        return {"_parts": self._parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parts: list[Optimizer] = state["_parts"]
        set_up_hooks(self)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """The parts fire the global hooks, and know whether a graph may hold them."""
        return func

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        return tuple(self._parts)

    @property
    def _depth(self) -> int:
        return max(getattr(part, "_depth", 0) for part in self._parts)

    @property
    def param_groups(self) -> list[Group]:
        return [group for part in self._parts for group in part.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if len(groups) != len(self.param_groups):
            refuse_zero()
        for part, own in self._shared_out(groups):
            part.param_groups = own

    def _shared_out(self, groups: list[Group]) -> list[tuple[Optimizer, list[Group]]]:
        remaining = iter(groups)
        return [(part, list(islice(remaining, len(part.param_groups)))) for part in self._parts]

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The settings that all the parts have, so that a scheduler changes no other. The values are the first's."""
        first, *others = (part.defaults for part in self._parts)
        return {name: value for name, value in first.items() if all(name in each for each in others)}

    @property
    def state(self) -> Any:  # type: ignore[override]
        return _State(self._parts)

    def add_param_group(self, param_group: Group) -> None:
        raise ValueError(
            "it is unclear which of several optimizers should take the group; "
            "add it to one of them, as by optimizer.optimizers[-1].add_param_group(...)"
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self._parts:
            part.zero_grad(set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        """The first part calls `closure`, and the others use the gradients that it leaves."""
        first, *others = self._parts
        loss = first.step() if closure is None else first.step(closure)
        for part in others:
            part.step()
        return loss

    def train(self) -> None:
        for part in self._parts:
            if hasattr(part, "train"):
                part.train()

    def state_dict(self) -> StateDict:
        joined: StateDict = {"state": {}, "param_groups": []}
        first = 0
        for number, part in enumerate(self._parts):
            saved = part.state_dict()
            names = [name for group in saved["param_groups"] for name in group["params"]]
            renamed = {name: first + index for index, name in enumerate(names)}
            first += len(names)
            joined["state"] |= {renamed[name]: entry for name, entry in saved["state"].items() if name in renamed}
            loose = {name: entry for name, entry in saved["state"].items() if name not in renamed}
            extras = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
            if loose or extras:
                joined[f"optimizer{number}"] = extras | {"state": loose}
            for group in saved["param_groups"]:
                joined["param_groups"].append(group | {"params": [renamed[name] for name in group["params"]]})
        return joined

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        state = state_dict["state"]
        for number, (part, groups) in enumerate(self._shared_out(state_dict["param_groups"])):
            rest = state_dict.get(f"optimizer{number}", {"state": {}})
            renamed = {name: index for index, name in enumerate(name for group in groups for name in group["params"])}
            own = rest["state"] | {renamed[name]: state[name] for name in renamed if name in state}
            groups = [group | {"params": [renamed[name] for name in group["params"]]} for group in groups]
            part.load_state_dict(rest | {"state": own, "param_groups": groups})


class _State(MutableMapping[Any, Any]):
    """A live view of the parts' states. A key that is no part's parameter belongs to the first."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self.parts = parts

    def _owner(self, key: Any) -> Any:
        for part in self.parts:
            if key in part.state:
                return part.state
        owners = (part for part in self.parts for group in part.param_groups if id(key) in map(id, group["params"]))
        return next(owners, self.parts[0]).state

    def __iter__(self) -> Iterator[Any]:
        return iter([key for part in self.parts for key in part.state])

    def __len__(self) -> int:
        return sum(len(part.state) for part in self.parts)

    def __bool__(self) -> bool:
        """Distributed checkpointing takes a step to see the keys only if this is false, and loads no other keys.

        So one part that has a state from the start, as Adagrad does, must not answer for the others.
        """
        return all(part.state for part in self.parts)

    def __contains__(self, key: object) -> bool:
        return any(key in part.state for part in self.parts)

    def __getitem__(self, key: Any) -> Any:
        return self._owner(key)[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._owner(key)[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._owner(key)[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
