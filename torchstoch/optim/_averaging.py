"""An average of the iterates, and its exchange with them for evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import update_bn

from ._base import Closure, eager
from ._fused import Blends
from ._isolation import restored_buffers, restored_random_state
from ._sgd import DecayingSGD
from ._tensors import wide_dtype
from ._wrapper import Entry, Wrapper


class Averaging(Wrapper):
    """Watches the iterates of another optimizer and never changes them.

    Each parameter's entry holds `step`, the wrapper's count; `mass`, which says how much has been averaged and is 0
    while nothing has; `swapped`; and `aside`, whichever of the average and the iterate the parameter does not hold.
    While swapped it also holds `shown`, the average before rounding to the parameter's dtype.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, "average")
        self._blends: Blends = {}

    def _advance(self, step: int, mass: float) -> tuple[float, float]:
        """The mass after iterate `step` has entered, and that iterate's share of the new average."""
        raise NotImplementedError

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Step the inner optimizer, with `closure` if there is one, and add the new iterate to the average."""
        if self._is_swapped():
            raise RuntimeError("the parameters hold their average, so no step can be taken; call optimizer.train()")
        self._plan_blends()
        try:
            loss = self._inner.step(**options) if closure is None else self._inner.step(closure, **options)
        finally:
            if type(self._inner) is DecayingSGD:
                self._inner._blends = None
        self._finish_blends()
        return loss

    def _is_swapped(self) -> bool:
        return next((entry["swapped"] for entry in self._own.values()), False)

    @eager
    def _plan_blends(self) -> None:
        own = self._own
        self._blends = {}
        done = next((entry["step"] for entry in own.values()), 0)
        # A first step with lr=0 does not count: distributed checkpointing makes one, to see the shape of the state.
        self._step = done + bool(done or any(group.get("lr", 1) for group in self.param_groups))
        self._advances: dict[float, tuple[float, float]] = {}
        for parameter in self._parameters():
            if entry := own.get(parameter) or self._start_average(parameter):
                if (mass := entry["mass"]) not in self._advances:
                    self._advances[mass] = self._advance(self._step, mass) if self._step else (mass, 0)
                self._blends[parameter] = entry["aside"], self._advances[mass][1]
        # DecayingSGD can blend as it steps, unless a hook or a subclass might move the parameters afterwards.
        if type(self._inner) is DecayingSGD and not self._inner._is_watched():
            self._inner._blends = self._blends

    @eager
    def _finish_blends(self) -> None:
        by_share = defaultdict(list)
        while self._blends:
            parameter, (average, share) = self._blends.popitem()
            by_share[share].append((average, parameter))
        for share, pairs in by_share.items():
            if share:
                _blend(*zip(*pairs, strict=True), share=share)
        for entry in self._own.values():
            entry["step"], entry["mass"] = self._step, self._advances.get(entry["mass"], (entry["mass"],))[0]

    def _start_average(self, parameter: Tensor) -> Entry | None:
        """A parameter that has always been frozen is its own average, and needs no memory."""
        if parameter.requires_grad or parameter.grad is not None or self._inner.state.get(parameter):
            average = parameter.detach().to(wide_dtype(parameter), copy=True)
            self._own[parameter] = {"step": 0, "mass": 0.0, "swapped": False, "aside": average}
        return self._own.get(parameter)

    @torch.no_grad()
    def eval(self, model: nn.Module | None = None) -> None:
        """Put the average into the parameters, until `train`. A second call does nothing.

        Under FSDP2, pass the model to both, so that it drops its gathered copy of the other weights.
        """
        _reshard(model)
        for parameter, entry in self._own.items():
            if not entry["swapped"]:
                average = entry["aside"]
                entry.update(swapped=True, shown=average, aside=parameter.to(average.dtype, copy=True))
                if entry["mass"]:
                    parameter.copy_(average)
        torch.clear_autocast_cache()

    def train(self, model: nn.Module | None = None) -> None:
        """Put the iterate back into the parameters. A second call does nothing."""
        _reshard(model)
        self._swap_back()
        if hasattr(self._inner, "train"):
            self._inner.train()

    @torch.no_grad()
    def _swap_back(self) -> None:
        if self._is_swapped():
            for parameter, entry in self._own.items():
                iterate = entry["aside"]
                # Distributed checkpointing loads only the keys of a new optimizer, which has no `shown`.
                average = entry.pop("shown") if "shown" in entry else parameter.to(iterate.dtype, copy=True)
                entry.update(swapped=False, aside=average)
                parameter.copy_(iterate)
            torch.clear_autocast_cache()

    @contextmanager
    def averaged(self, model: nn.Module | None = None, batches: Iterable[Any] | None = None) -> Iterator[None]:
        """Within this block the parameters hold their average.

        Args:
            model: If given, its buffers, such as BatchNorm's statistics, come back afterwards as they were.
                Give a model under FSDP2 too, whose gathered copy of the weights must be dropped.
            batches: Inputs, or (input, label) pairs, from which BatchNorm's statistics are first computed anew
                for the averaged weights. They are moved to the model's device.
        """
        if batches is not None and model is None:
            raise ValueError("batches needs the model whose statistics they refresh; call averaged(model, batches)")
        with ExitStack() as stack:
            if not self._is_swapped():
                stack.callback(self._swap_back)
            if model is not None:
                stack.enter_context(restored_buffers(model))
                stack.callback(_reshard, model)
            self.eval(model)
            if model is not None and batches is not None:
                with restored_random_state(model):  # A look at the average must not change how training goes on.
                    _refresh_batch_norm(model, batches)
            yield


@torch.no_grad()
def _blend(averages: tuple[Tensor, ...], parameters: tuple[Tensor, ...], *, share: float) -> None:
    if all(average.dtype == parameter.dtype for average, parameter in zip(averages, parameters, strict=True)):
        torch._foreach_lerp_(averages, parameters, share)
    else:
        for average, parameter in zip(averages, parameters, strict=True):
            average.lerp_(parameter.to(average.dtype), share)


def _reshard(model: nn.Module | None) -> None:
    for module in model.modules() if isinstance(model, nn.Module) else []:
        if callable(reshard := getattr(module, "reshard", None)):
            reshard()


def _refresh_batch_norm(model: nn.Module, batches: Iterable[Any]) -> None:
    remaining = iter(batches)
    if (batch := next(remaining, None)) is None:
        raise ValueError("batches is empty, which would reset the statistics; pass a DataLoader or a new iterator")
    settings = [(module, module.training, getattr(module, "momentum", None)) for module in model.modules()]
    try:
        update_bn(chain([batch], remaining), model, next(model.parameters()).device)
    finally:
        for module, training, momentum in settings:
            module.training = training
            if momentum is not None:
                module.momentum = momentum
