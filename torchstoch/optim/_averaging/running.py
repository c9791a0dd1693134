"""Running averages of another optimizer's iterates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._checks import check_count
from .._base import BaseOptimizer, Closure, Entry
from .._fused import Blends, blend_fused
from .._pytorch import eager, foreach_copy_, foreach_lerp_
from .._scalars import Scalar, next_count
from .._tensors import wide_dtype
from .averager import Averager
from .wrapper import Wrapper

Device = torch.device | str | None


class Averaging(Wrapper, Averager):
    """Watches the iterates of another optimizer and never changes them.

    Each parameter's entry holds `step`, the wrapper's count; `mass`, which says how much has been averaged and is 0
    while nothing has; and `aside`, whichever of the average and the iterate the parameter does not hold. While swapped
    it also holds `shown`, the average before rounding to the parameter's dtype.
    """

    _settings: ClassVar[tuple[str, ...]] = ("every",)
    every = 1

    def __init__(
        self, optimizer: Optimizer, every: int, device: Device, capturable: bool, prefix: str = "average"
    ) -> None:
        super().__init__(optimizer, prefix)
        self.every = check_count("every", every)
        self.capturable = bool(capturable)
        if device is not None:
            if capturable:
                raise ValueError("a CUDA graph cannot update an average on another device; drop device or capturable")
            try:
                self._device = torch.device(device)
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"device must be a device such as 'cpu', got {device!r}") from error

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
        """Return the mass after iterate `step` has entered, and that iterate's fraction of each new average."""
        raise NotImplementedError

    def _average_keys(self) -> Sequence[str]:
        """Return where an entry holds the averages, in the order of `_advance`."""
        return ("aside",)

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Step the inner optimizer, with `closure` if there is one, and add the new iterate to the average."""
        self._check_not_swapped()
        step = self._next_step()
        if self.capturable:
            loss = self._step_inner(closure, options)
            self._blend_on_device(step)
            return loss
        blends, masses = self._plan_blends(step)
        with self._inner._blending(blends[0]) if isinstance(self._inner, BaseOptimizer) else nullcontext():
            loss = self._step_inner(closure, options)
        self._finish_blends(step, blends, masses)
        return loss

    def update_average(self) -> None:
        """Add the parameters, as they are now, to the average as its next iterate, and take no step.

        This is for loops that move the parameters by other means than `step`.
        """
        self._check_not_swapped()
        if isinstance(self._inner, Averaging):
            self._inner.update_average()
        step = self._next_step()
        if self.capturable:
            self._blend_on_device(step)
        else:
            self._finish_blends(step, *self._plan_blends(step))

    def _step_inner(self, closure: Closure | None, options: dict[str, Any]) -> Any:
        return self._inner.step(**options) if closure is None else self._inner.step(closure, **options)

    def _steps_taken(self) -> Scalar:
        return next((entry["step"] for entry in self._own.values()), 0)

    @eager
    def _next_step(self) -> Scalar:
        """Give each parameter that is being trained an entry, and return the number of the coming step."""
        taken = self._steps_taken()
        for parameter in self._parameters():
            # A parameter that has always been frozen is its own average, and needs no memory.
            if parameter not in self._own and self._is_trained(parameter):
                self._own[parameter] = self._new_entry(parameter, taken)
        if not self.capturable and taken:
            return taken + 1
        rates = [group.get("lr") for group in self.param_groups]  # Some optimizers have none, or None.
        step = next_count(self._steps_taken(), sum(1 if lr is None else lr for lr in rates))
        return step.reshape(()) if self.capturable and self._own else int(step)

    def _is_trained(self, parameter: Tensor) -> bool:
        return parameter.requires_grad or parameter.grad is not None or bool(self._inner.state.get(parameter))

    def _new_entry(self, parameter: Tensor, step: Scalar) -> Entry:
        counts = {"step": self._new_count("step", step, parameter.device)}
        counts["mass"] = self._new_count("mass", 0, parameter.device)
        return {**counts, "swapped": 0, **{key: self._wide_copy(parameter) for key in self._average_keys()}}

    def _wide_copy(self, parameter: Tensor) -> Tensor:
        return parameter.detach().to(self._device or parameter.device, wide_dtype(parameter), copy=True)

    @eager
    def _plan_blends(self, step: int) -> tuple[list[Blends], dict[float, float]]:
        """Return what enters each average at this step, and the new mass for each old one."""
        blends: list[Blends] = [{} for _ in self._average_keys()]
        if step == 0 or step % self.every:
            return blends, {}
        advances = {mass: self._advance(step, mass) for mass in {entry["mass"] for entry in self._own.values()}}
        for position, key in enumerate(self._average_keys()):
            for parameter, entry in self._own.items():
                blends[position][parameter] = (entry[key], advances[entry["mass"]][1][position])
        return blends, {mass: new_mass for mass, (new_mass, _) in advances.items()}

    @eager
    def _finish_blends(self, step: int, blends: list[Blends], masses: dict[float, float]) -> None:
        blend_fused(blends)
        by_fraction = defaultdict(list)
        for remaining in blends:
            for parameter, (average, fraction) in remaining.items():
                by_fraction[fraction].append((average, parameter))
        for fraction, pairs in by_fraction.items():
            if fraction:
                _blend(*zip(*pairs, strict=True), fraction=fraction)
        for entry in self._own.values():
            entry["step"] = step
            entry["mass"] = masses.get(entry["mass"], entry["mass"])

    @eager
    @torch.no_grad()
    def _blend_on_device(self, step: Tensor) -> None:
        """A graph cannot branch, so the steps that `every` leaves out are blended too, with a fraction of 0."""
        entries = list(self._own.values())
        if not entries:
            return
        masses = torch.stack([entry["mass"].to(step.device) for entry in entries])
        is_due = (step > 0) & (step % self.every == 0)
        new_masses, fractions = self._advance(step, masses)
        for key, fraction_of_each in zip(self._average_keys(), fractions, strict=True):
            for parameter, fraction in zip(self._own, torch.where(is_due, fraction_of_each, 0), strict=True):
                average = self._own[parameter][key]
                average.lerp_(parameter.to(average.dtype), fraction.to(average.device, average.dtype))
        foreach_copy_([entry["mass"] for entry in entries], torch.where(is_due, new_masses, masses).unbind())
        foreach_copy_([entry["step"] for entry in entries], [step] * len(entries))

    def train(self, model: nn.Module | None = None) -> None:
        super().train(model)
        if hasattr(self._inner, "train"):
            self._inner.train()

    train.__doc__ = Averager.train.__doc__

    def _entries(self) -> Mapping[Tensor, Entry]:
        return self._own

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, entry in self._own.items():
            yield parameter, entry["aside"] if entry["mass"] else parameter

    def _set_iterate_aside(self, parameter: Tensor, entry: Entry) -> None:
        entry["shown"] = entry["aside"]
        entry["aside"] = self._wide_copy(parameter)

    def _take_iterate_back(self, parameter: Tensor, entry: Entry) -> Tensor:
        iterate = entry["aside"]
        # Distributed checkpointing loads only the keys of a new optimizer, which has no `shown`.
        entry["aside"] = entry.pop("shown") if "shown" in entry else self._wide_copy(parameter)
        return iterate

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        entry["mass"] *= 0


@torch.no_grad()
def _blend(averages: Sequence[Tensor], parameters: Sequence[Tensor], *, fraction: float) -> None:
    pairs = list(zip(averages, parameters, strict=True))
    if all(average.dtype == parameter.dtype and average.device == parameter.device for average, parameter in pairs):
        foreach_lerp_(averages, parameters, fraction)
    else:  # One at a time, so that only one converted copy exists at once.
        for average, parameter in pairs:
            average.lerp_(parameter.to(average.device, average.dtype), fraction)
