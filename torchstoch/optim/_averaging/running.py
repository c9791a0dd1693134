"""Running averages of another optimizer's iterates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._checks import check_count
from .._base import BaseOptimizer, Closure, Entry, StateDict
from .._fused import Blends
from .._pytorch import eager, foreach_copy_, local_shard
from .._scalars import Scalar, next_count
from .._tensors import wide_dtype
from .averager import Averager
from .blending import blend
from .offload import Offload
from .several import Several, refuse_zero
from .swapping import UNPICKLED
from .wrapper import Wrapper

Device = torch.device | str | None
Optimizers = Optimizer | Sequence[Optimizer]


class Averaging(Wrapper, Averager):
    """Watches the iterates of another optimizer and never changes them.

    Each parameter's entry holds `step`, the wrapper's count; `mass`, which says how much has been averaged and is 0
    while nothing has; and the average, as `aside`. A step concerns only the parameters that are in the groups at the
    time, since DeepSpeed calls it for one group after another.
    """

    _settings: ClassVar[tuple[str, ...]] = ("every",)
    every: int
    _dtype: torch.dtype | None  # Of the averages, if it is less than single precision.
    _offload: Offload

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        return super()._initial_attributes() | {"every": 1, "_dtype": None, "_offload": Offload()}

    def __init__(
        self,
        optimizer: Optimizers,
        every: int,
        device: Device,
        dtype: torch.dtype | None,
        capturable: bool,
        prefix: str = "average",
    ) -> None:
        super().__init__(optimizer, prefix)
        self._note_parameters()
        self.every = check_count("every", every)
        self.capturable = bool(capturable)
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"dtype must be torch.bfloat16, or torch.float32 for the default; got {dtype!r}")
        self._dtype = dtype if dtype == torch.bfloat16 else None
        if device is not None:
            if capturable:
                raise ValueError("a CUDA graph cannot update an average on another device; drop device or capturable")
            try:
                self._device = torch.device(device)
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"device must be a device such as 'cpu', got {device!r}") from error

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar] | Tensor]:
        """Return the mass after iterate `step` has entered, and that iterate's fraction of each new average."""
        raise NotImplementedError

    def _average_keys(self) -> Sequence[str]:
        """Return where an entry holds the averages, in the order of `_advance`."""
        return ("aside",)

    # A step.

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Step the inner optimizer, with `closure` if there is one, and add the new iterate to the average."""
        entries, step, blends, masses = self._begin(may_be_a_probe=True)
        closure = self._offload.before_step(self._inner, closure)
        with self._inner._blending(blends) if isinstance(self._inner, BaseOptimizer) else nullcontext():
            loss = self._inner.step(**options) if closure is None else self._inner.step(closure, **options)
        self._finish(entries, step, blends, masses)
        return loss

    def update_average(self) -> None:
        """Add the parameters, as they are now, to the average as its next iterate, and take no step.

        This is for loops that move the parameters by other means than `step`.
        """
        planned = self._begin(may_be_a_probe=False)
        for inner in getattr(self._inner, "_parts", [self._inner]):
            if isinstance(inner, Averaging):
                inner.update_average()
        self._finish(*planned)
        self._offload.wait()  # Nothing tells when such a loop will next write to the parameters.

    @eager
    def _begin(self, may_be_a_probe: bool) -> tuple[dict[Tensor, Entry], Scalar, Blends, dict[float, float]]:
        """Return the entries of the parameters that are being trained, the number of the coming step, and its plan."""
        self._check_not_swapped()
        masters = self._masters()
        if masters is not None and masters.take_probe():
            return {}, 0, {}, {}
        if masters is not None and masters.stage and isinstance(self._inner, Several):
            refuse_zero()
        own = self._own
        entries: dict[Tensor, Any] = {each: own.get(each) for group in self.param_groups for each in group["params"]}
        taken = next((entry["step"] for entry in entries.values() if entry), 0)
        if not all(entries.values()):
            # A parameter that has always been frozen is its own average, and needs no memory.
            new = [each for each, entry in entries.items() if not entry and self._is_trained(each)]
            self._check_new(new)
            own.update({parameter: self._new_entry(parameter, taken) for parameter in new})
        trained = entries if all(entries.values()) else {each: own[each] for each in entries if each in own}
        step = self._next_step(next((entry["step"] for entry in trained.values()), 0), may_be_a_probe)
        return trained, step, *self._plan(trained, step)

    def _next_step(self, taken: Scalar, may_be_a_probe: bool) -> Scalar:
        if not may_be_a_probe or (not self.capturable and taken):
            return taken + 1
        rates: list[Any] = [group.get("lr") for group in self.param_groups]  # Some optimizers have none, or None.
        if any(not isinstance(lr, Tensor) and lr != 0 for lr in rates):
            return taken + 1
        step = next_count(taken, sum(rates[1:], rates[0]))
        return step.reshape(()) if isinstance(taken, Tensor) else int(step)

    def _is_trained(self, parameter: Tensor) -> bool:
        return parameter.requires_grad or parameter.grad is not None or bool(self._inner.state.get(parameter))

    def _new_entry(self, parameter: Tensor, step: Scalar) -> Entry:
        counts = {"step": self._new_count("step", step, parameter.device)}
        counts["mass"] = self._new_count("mass", 0, parameter.device)
        return {**counts, "swapped": 0, **{key: self._new_average(parameter) for key in self._average_keys()}}

    def _average_dtype(self, parameter: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and not parameter.is_complex() else wide_dtype(parameter)

    def _new_average(self, parameter: Tensor) -> Tensor:
        return parameter.detach().to(self._device or parameter.device, self._average_dtype(parameter), copy=True)

    def _plan(self, entries: dict[Tensor, Entry], step: Scalar) -> tuple[Blends, dict[float, float]]:
        """Return what enters the averages at this step, and the new mass for each old one, if the host knows."""
        if self.capturable or step == 0 or step % self.every:
            return {}, {}
        advances = {mass: self._advance(step, mass) for mass in {entry["mass"] for entry in entries.values()}}
        fractions = {mass: tuple(each) for mass, (_, each) in advances.items()}
        keys = self._average_keys()
        blends = {each: ([entry[key] for key in keys], fractions[entry["mass"]]) for each, entry in entries.items()}
        return blends, {mass: new_mass for mass, (new_mass, _) in advances.items()}

    @eager
    def _finish(self, entries: dict[Tensor, Entry], step: Scalar, blends: Blends, masses: dict[float, float]) -> None:
        if self.capturable:
            self._blend_on_device(entries, step)
            return
        batches = defaultdict(list)
        for parameter, (averages, fractions) in blends.items():
            if any(fractions):
                batches[fractions].append([*map(local_shard, (*averages, parameter))])
        if batches and not (self._device and self._offload.start(batches, step)):
            with torch.no_grad():
                for fractions, rows in batches.items():
                    blend(rows, fractions, step)
        for entry in entries.values():
            entry["step"] = step
            entry["mass"] = masses.get(entry["mass"], entry["mass"])

    @torch.no_grad()
    def _blend_on_device(self, entries: dict[Tensor, Entry], step: Tensor) -> None:
        """A graph cannot branch, so the steps that `every` leaves out are blended too, with a fraction of 0."""
        if not entries:
            return
        masses = torch.stack([entry["mass"].to(step.device) for entry in entries.values()])
        is_due = step > 0 if self.every == 1 else (step > 0) & (step % self.every == 0)
        new_masses, fractions = self._advance(step, masses)
        fractions = fractions if isinstance(fractions, Tensor) else torch.stack(list(fractions))
        keys = self._average_keys()
        rows = [[*(local_shard(entry[key]) for key in keys), local_shard(each)] for each, entry in entries.items()]
        blend(rows, fractions * is_due, step)
        counts = [entry[key] for key in ("mass", "step") for entry in entries.values()]
        foreach_copy_(counts, [*torch.where(is_due, new_masses, masses).unbind(), *[step] * len(entries)])

    # The average.

    def train(self, model: nn.Module | None = None) -> None:
        super().train(model)
        if hasattr(self._inner, "train"):
            self._inner.train()

    train.__doc__ = Averager.train.__doc__

    def _entries(self) -> Mapping[Tensor, Entry]:
        return self._own

    def _is_new(self) -> bool:
        return not any(entry["step"] for entry in self._own.values())

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        self._offload.wait()
        iterates = self._iterates()
        averages = self._rebuilt_averages()
        return ((each, _with_infinities(average, iterates[each])) for each, average in averages)

    def _rebuilt_averages(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Return each parameter with this process's part of its average, or with None if that is the iterate."""
        return ((each, local_shard(entry["aside"]) if entry["mass"] else None) for each, entry in self._own.items())

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        entry["mass"] *= 0

    def _iterate_of_old_swap(self, parameter: Tensor, entry: Entry) -> Tensor:
        iterate = entry["aside"]
        entry["aside"] = entry.pop("shown") if "shown" in entry else self._new_average(parameter)
        return iterate

    # Saving and loading.

    def _prepare_state(self) -> None:
        self._offload.wait()
        # Adagrad has a state before its first step, so distributed checkpointing takes none to see this one's.
        if not self._own and self._inner.state:
            trained = [each for each in self._parameters() if each.requires_grad and self._inner.state.get(each)]
            self._own.update({parameter: self._new_entry(parameter, 0) for parameter in trained})

    def _finish_state_dict(self, saved: StateDict) -> StateDict:
        return self._with_swap(saved)

    def _room_to_load(self, parameter: Tensor, entry: Entry) -> Entry:
        # PyTorch loads a full state dict only into tensors that are all on one device.
        beside = {key: entry[key].to(parameter.device) for key in self._average_keys()}
        return super()._room_to_load(parameter, entry) | beside

    def _copy_entry(self, entry: Entry, parameter: Tensor, device: torch.device | None = None) -> Entry:
        is_old_swap = not isinstance(entry["swapped"], Tensor) and entry["swapped"]
        if is_old_swap and type(entry.get("shown")) is Tensor and local_shard(parameter) is not parameter:
            entry = {key: value for key, value in entry.items() if key != "shown"}  # It may be on one process alone.
        copied = super()._copy_entry(entry, parameter, device)
        for key in () if is_old_swap else copied.keys() & set(self._average_keys()):
            copied[key] = copied[key].to(self._average_dtype(parameter))
        return copied

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        self._offload.wait()
        self._offload = Offload()  # Its pinned memory goes with the averages that are replaced.
        super()._load(state_dict, parameters)

    def __getstate__(self) -> dict[str, Any]:
        self._offload.wait()
        return {name: value for name, value in super().__getstate__().items() if name not in (*UNPICKLED, "_offload")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_state()


def _with_infinities(average: Tensor | None, iterate: Tensor) -> Tensor:
    """The running mean of an infinity, as in a mask, comes out as NaN. Mending that here costs a step nothing."""
    if average is None:
        return iterate
    if iterate.layout != torch.strided:
        return average
    average = average.to(iterate.device)
    return torch.where(iterate.isinf(), iterate, average)
