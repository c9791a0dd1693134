"""Modules that keep something made from the parameters, which a swap would leave stale.

One that merges an adapter into a frozen weight in `eval()`, or fills a cache there, undoes that in `train()`, so
parameters are swapped only while it is in training mode. FSDP2 keeps the weights that it last gathered.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._isolation import acts_on_modes, live_objects, read_modes, set_modes, subclasses
from .._pytorch import local_shard
from .._shards import is_sharded

_ROUNDINGS = 8  # Merging and unmerging leaves a weight within this many roundings of where it was.


def reshard(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if callable(drop_gathered_weights := getattr(module, "reshard", None)):
            drop_gathered_weights()


def is_layer(module: nn.Module) -> bool:
    """Return whether a module acts on its mode, and has parameters only in itself and its children, unlike a model."""
    return acts_on_modes(type(module)) and all(name.count(".") < 2 for name, _ in module.named_parameters())


def find_modules(parameters: Collection[Tensor]) -> list[nn.Module]:
    """Return the modules that a swap of these parameters concerns, for a caller that has not passed the model."""
    kinds = subclasses(nn.Module) if any(isinstance(each, nn.Parameter) for each in parameters) else set()
    is_cut = any(map(is_sharded, parameters))
    kinds = {kind for kind in kinds if acts_on_modes(kind) or (is_cut and hasattr(kind, "reshard"))}
    modules = [module for module in live_objects(kinds) if "_modules" in vars(module)]
    reshard(modules if is_cut else ())  # Only then do they list the parameters that an optimizer has.
    found = [module for module in modules if any(each in parameters for each in module.parameters())]
    return sorted(found, key=lambda module: -len(list(module.modules())))  # From the outside in.


class Layers:
    """Those of some modules that act on their mode and hold some of the parameters."""

    def __init__(self, modules: Iterable[nn.Module], parameters: Collection[Tensor]) -> None:
        acting = (module for module in modules if acts_on_modes(type(module)))
        self.modules = [module for module in acting if any(each in parameters for each in module.parameters())]
        self._modes: dict[nn.Module, bool] = {}
        self._frozen: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def _read_modes(self) -> dict[nn.Module, bool]:
        return {inner: training for module in self.modules for inner, training in read_modes(module).items()}

    def remember(self, averaged: Collection[Tensor], device: torch.device | None) -> None:
        """Note the modes, and copy the layers' frozen weights, since unmerging gives those back only up to rounding.

        An optimizer's groups do not say which those are: they often list frozen weights, and omit another optimizer's.
        """
        self._modes = self._read_modes()
        for layer in filter(is_layer, self.modules):
            weights = [local_shard(each) for each in layer.parameters() if not (each.requires_grad or each in averaged)]
            weights = [each for each in weights if each.is_floating_point() and each.numel()]
            self._frozen[layer] = [(each, each.detach().to(device or each.device, copy=True)) for each in weights]

    @contextmanager
    def unmerged(self) -> Iterator[None]:
        """Within this block all are in training mode, and afterwards they are in the modes that they had."""
        modes = self._read_modes()
        self._unmerge()
        try:
            yield
        finally:
            set_modes(modes)

    def _unmerge(self) -> None:
        for module in self.modules:
            if not module.training or is_layer(module):  # Lightning resets the flag alone, and leaves a layer merged.
                module.train()

    @contextmanager
    def as_remembered(self) -> Iterator[None]:
        """As `unmerged`, but afterwards the frozen weights have the bits that they had, unless they were replaced.

        A layer that has merged since it was remembered in training mode returns to that, as merging again would round.
        """
        modes = self._read_modes()
        limits: dict[Tensor, float] = {}
        for layer, pairs in self._frozen.items():
            for weight, old in pairs:
                scale = max(float(weight.abs().max()), float(old.abs().max()))
                limits[old] = _ROUNDINGS * torch.finfo(old.dtype).eps * scale
            if self._modes[layer] and not all(torch.equal(weight, old.to(weight.device)) for weight, old in pairs):
                modes[layer] = True
        self._unmerge()
        yield
        for stage in (self._modes, modes):  # A model that acts on its mode may take its layers through the other.
            set_modes(stage)
            layers = [layer for layer in self._frozen if layer.training == self._modes[layer]]
            for weight, old in (pair for layer in layers for pair in self._frozen[layer]):
                if (weight - old.to(weight.device)).abs().max() <= limits[old]:
                    weight.copy_(old)
