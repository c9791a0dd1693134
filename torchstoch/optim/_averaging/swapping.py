"""How an optimizer's average gets into the parameters and out again, and what a checkpoint holds meanwhile."""

import weakref
from collections.abc import Iterable, KeysView, Mapping
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._checks import has_values
from ..._warn import warn
from .._base import BaseOptimizer, Entry, StateDict
from .._chunks import is_plain, read_checksums
from .._deepspeed import Masters, find_masters
from .._pytorch import local_shard
from .._shards import on_any_shard, refuse_fsdp1
from .layers import Layers, find_modules, reshard
from .offload import wait_for_copies

_swapped_in: "weakref.WeakSet[Swapper]" = weakref.WeakSet()
UNPICKLED = ("_found_masters", "_found_modules", "_layers")  # These refer to the rest of the process.


class Swapper(BaseOptimizer):
    """Subclasses say what the averages are, and this class swaps them.

    Each entry has `swapped`, which is 0 while the parameter holds the iterate, and otherwise the iterate itself. So the
    keys never change, and nothing else in an entry does when it is swapped. Distributed checkpointing loads only the
    keys of a new optimizer, and a tensor only where that has one, so a new optimizer's `state_dict` has one there,
    full of NaN.
    """

    _prefix: str  # Of this optimizer's keys in a `state_dict`.
    _device: torch.device | None  # Where its state is kept, if not beside the parameters.
    _built_on: int  # How many of the tensors that it was built on were a module's parameters.
    _found_masters: Masters | None
    _found_modules: "tuple[set[int], list[weakref.ref[nn.Module]]] | None"  # With the parameters that were sought.
    _level: int  # Among the optimizers whose averages are in the same parameters, the last to come has the highest.
    _layers: Layers | None
    _checksums: dict[Tensor, int]  # Of what each parameter was given, to reveal weights that were loaded over it.
    _keeps_new_weights: bool  # Whether such weights become the iterate.

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        settings = {"_prefix": "", "_device": None, "_built_on": 0}
        swap = {"_level": 0, "_checksums": {}, "_keeps_new_weights": False}
        return super()._initial_attributes() | settings | swap | dict.fromkeys(UNPICKLED)

    def _entries(self) -> Mapping[Tensor, Entry]:
        """Return the entry of each parameter that has an average."""
        raise NotImplementedError

    def _is_new(self) -> bool:
        """Return whether no step has been counted."""
        raise NotImplementedError

    def _averages(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Return each of those parameters with this process's part of its average. Do not write to them."""
        raise NotImplementedError

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        raise NotImplementedError

    def _iterate_of_old_swap(self, parameter: Tensor, entry: Entry) -> Tensor:
        """Return the iterate of an entry that version 0.1 swapped, and bring its other keys up to date."""
        raise NotImplementedError

    # Whose parameters these are.

    def _note_parameters(self) -> None:
        refuse_fsdp1(self._parameters())
        self._built_on = _count_parameters(self._parameters())

    def _check_new(self, new: list[Tensor]) -> None:
        """Call this with the tensors that are about to take their first step."""
        refuse_fsdp1(new)
        # Mixed precision may replace only the parameters that are not in float32.
        are_plain = self._masters() is None and _count_parameters(new) < len(new)
        if are_plain and _count_parameters(self._parameters()) < self._built_on:
            self._refuse_copies()

    def _refuse_copies(self) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} was built on a model's parameters, but other tensors have taken their place, "
            "so its average would never reach the model; train without master copies, as by autocast or FSDP2"
        )

    def _masters(self) -> Masters | None:
        """Return DeepSpeed's copies if it has put those in place of the model's parameters. Refuse any others."""
        if self._found_masters or not self._built_on or any(isinstance(p, nn.Parameter) for p in self._parameters()):
            return self._found_masters
        self._found_masters = find_masters(self._without_proxy())
        if self._found_masters is None:
            self._refuse_copies()
        return self._found_masters

    def _model_parameters(self) -> KeysView[Tensor]:
        masters = self._masters()
        return dict.fromkeys(self._parameters() if masters is None else chain(*masters.parameters)).keys()

    def _check_model(self, model: nn.Module) -> None:
        reshard(model.modules())
        refuse_fsdp1(model.parameters())
        if self._model_parameters().isdisjoint(model.parameters()):
            raise ValueError(
                "model has none of this optimizer's parameters; pass the model that is being trained, and build the "
                "optimizer after any step that replaces its parameters, such as sharding"
            )

    def _modules(self, model: nn.Module | None) -> list[nn.Module]:
        """Return the model's modules, or without it those that matter. Trainers call `eval()` with no model."""
        if isinstance(model, nn.Module):
            return list(model.modules())
        parameters = self._model_parameters()
        sought = {*map(id, parameters)}
        if self._found_modules is None or self._found_modules[0] != sought:
            self._found_modules = sought, [*map(weakref.ref, find_modules(parameters))]
        return [module for each in self._found_modules[1] if (module := each()) is not None]

    # The swap.

    def _is_swapped(self) -> bool:
        return any(isinstance(mark := entry["swapped"], Tensor) or mark for entry in self._entries().values())

    def _check_not_swapped(self) -> None:
        if self._is_swapped():
            raise RuntimeError("the parameters hold their average, so no step can be taken; call optimizer.train()")

    def _rivals(self) -> list["Swapper"]:
        """Return the other optimizers whose averages are swapped into some of the same parameters, the last first."""
        others = [other for other in _swapped_in if other is not self._without_proxy() and other._is_swapped()]
        rivals = [other for other in others if not other._entries().keys().isdisjoint(self._entries())]
        return sorted(rivals, key=lambda other: -other._level)

    def _set_aside(self) -> dict[Tensor, Tensor]:
        """Return the iterates that are out of the parameters."""
        entries = self._entries()
        for parameter, entry in entries.items():
            if not isinstance(entry["swapped"], Tensor) and entry["swapped"]:
                entry.pop("checksum", None)
                entry["swapped"] = self._iterate_of_old_swap(parameter, entry).to(parameter.dtype)
        return {each: entry["swapped"] for each, entry in entries.items() if isinstance(entry["swapped"], Tensor)}

    def _iterates(self) -> dict[Tensor, Tensor]:
        """Return this process's part of each iterate, wherever it is."""
        aside: dict[Tensor, Tensor] = {}
        for optimizer in (self, *self._rivals()):
            aside |= optimizer._set_aside()
        return {parameter: local_shard(aside.get(parameter, parameter)).detach() for parameter in self._entries()}

    @torch.no_grad()
    def _swap_in(self, model: nn.Module | None) -> None:
        entries = self._entries()
        if not entries:
            return
        wait_for_copies()
        modules = self._modules(model)
        reshard(modules)
        rivals = self._rivals()
        aside = {parameter: iterate for rival in rivals for parameter, iterate in rival._set_aside().items()}
        averages = self._averages()  # Whatever can fail does so here, before anything is changed.
        self._layers = Layers(modules, self._model_parameters())
        self._layers.remember(entries, self._device)
        self._level = 1 + max((rival._level for rival in rivals), default=0)
        self._keeps_new_weights = True
        _swapped_in.add(self._without_proxy())
        with self._layers.unmerged():
            for parameter, average in averages:
                iterate = aside.get(parameter)
                if iterate is None:
                    iterate = parameter.detach().to(self._device or parameter.device, copy=True)
                entries[parameter]["swapped"] = iterate
                local_shard(parameter).copy_(average)
            self._publish()
        self._checksums = dict(zip(entries, read_checksums(list(entries)), strict=True))

    @torch.no_grad()
    def _swap_back(self, model: nn.Module | None) -> None:
        if not self._is_swapped():
            return
        modules = self._modules(model)
        reshard(modules)
        for rival in self._rivals():
            if rival._level >= self._level:
                rival._level += 1  # Two that were loaded have one level, and this settles their order.
                rival._swap_back(model)
        checksums = zip(self._checksums.items(), read_checksums(list(self._checksums)), strict=True)
        changed = on_any_shard({parameter: given != found for (parameter, given), found in checksums})
        kept = changed if self._keeps_new_weights else set()
        layers = self._layers or Layers(modules, self._model_parameters())
        with layers.as_remembered():
            entries = self._entries()
            for parameter, iterate in self._set_aside().items():
                entries[parameter]["swapped"] = 0
                if parameter in kept:
                    self._restart_average(parameter, entries[parameter])
                else:
                    local_shard(parameter).copy_(local_shard(iterate))
            for rival in reversed(self._rivals()):
                for parameter, average in rival._averages():
                    if parameter in entries and parameter not in kept:
                        local_shard(parameter).copy_(average)
            self._publish()
        self._layers = None
        self._checksums = {}
        if changed:
            outcome = "training goes on from them" if kept else "the iterate has replaced them"
            warn(
                f"{len(changed)} parameters were changed while their average was swapped in, and {outcome}; "
                "load or edit weights after optimizer.train(), outside averaged()"
            )

    @torch.no_grad()
    def _unmerge_layers(self) -> None:
        """Undo what layers have merged since the swap, so that a checkpoint has the frozen weights as they are."""
        if self._layers is not None:
            with self._layers.as_remembered():
                pass

    def _publish(self) -> None:
        """Make all that keeps copies of the parameters see their new values."""
        torch.autograd.graph.increment_version(list(self._entries()))
        torch.clear_autocast_cache()
        if (masters := self._masters()) is not None:
            masters.publish()

    # Checkpoints.

    def _named(self, state_dict: StateDict) -> dict[Any, Tensor]:
        names = (name for group in state_dict["param_groups"] for name in group["params"])
        return dict(zip(names, self._parameters(), strict=True))

    def _with_swap(self, saved: StateDict) -> StateDict:
        """Complete a `state_dict` that has this optimizer's entries."""
        entries = self._entries()
        named = {name: parameter for name, parameter in self._named(saved).items() if parameter in entries}
        if entries and self._is_new():
            for name, parameter in named.items():
                room = self._room_to_load(parameter, entries[parameter])
                saved["state"][name] = saved["state"][name] | {self._prefix + key: room[key] for key in room}
        elif self._checksums:  # Distributed checkpointing drops this key, and it only serves a warning.
            saved[self._prefix + "checksums"] = {name: self._checksums[each] for name, each in named.items()}
        return saved

    def _room_to_load(self, parameter: Tensor, entry: Entry) -> Entry:
        """Return what a new optimizer's `state_dict` has in place of some of an entry's values."""
        return {"swapped": torch.full_like(parameter, torch.nan)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of `state_dict`. Unlike PyTorch's own, this keeps the dtype of every tensor."""
        super().load_state_dict(state_dict)
        checksums = state_dict.get(self._prefix + "checksums", {})
        self._checksums = {each: checksums[name] for name, each in self._named(state_dict).items() if name in checksums}
        self._keeps_new_weights = False
        self._layers = None
        entries = self._entries()
        rooms = {each: entry["swapped"] for each, entry in entries.items() if isinstance(entry["swapped"], Tensor)}
        filled = on_any_shard({parameter: _has_numbers(room) for parameter, room in rooms.items()})
        for parameter in rooms.keys() - filled:
            entries[parameter]["swapped"] = 0
        self._note_state()

    def _note_state(self) -> None:
        """Call this when the state has been loaded or unpickled."""
        for entry in self._entries().values():
            if not isinstance(entry["swapped"], Tensor):  # Version 0.1 kept the level here.
                self._level = int(entry["swapped"])
        _swapped_in.add(self._without_proxy())


def _count_parameters(tensors: Iterable[Tensor]) -> int:
    return sum(isinstance(each, nn.Parameter) for each in tensors)


def _has_numbers(tensor: Tensor) -> bool:
    shard = local_shard(tensor)
    return not (is_plain(shard) and has_values(shard) and shard.isnan().all())
