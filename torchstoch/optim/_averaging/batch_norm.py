"""BatchNorm's statistics, which describe the iterate and must be measured again for an average."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._warn import warn
from .._isolation import live_objects, restored_buffers, restored_modes, restored_random_state, subclasses
from .._pytorch import BatchNorm, is_compiled

Forward = Callable[[nn.Module, Any], Any]
Statistics = dict[BatchNorm, dict[str, Tensor]]


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    """Return the layers that keep statistics. One in eval mode inside a model that is training counts as frozen."""
    layers = [module for module in model.modules() if isinstance(module, BatchNorm) and module.track_running_stats]
    return [layer for layer in layers if layer.training or not model.training]


def belong_to_batch_norm(parameters: Iterable[Tensor]) -> bool:
    """Return whether any of these is the weight of a BatchNorm layer that has gathered statistics."""
    scales = {id(scale) for scale, shift in pairwise(parameters) if scale.ndim == 1 and scale.shape == shift.shape}
    if not scales:
        return False
    layers = live_objects(subclasses(BatchNorm))
    return any(id(getattr(layer, "weight", None)) in scales and layer.num_batches_tracked for layer in layers)


def read_statistics(layers: Iterable[BatchNorm]) -> Statistics:
    return {layer: {name: buffer.clone() for name, buffer in layer.named_buffers(recurse=False)} for layer in layers}


@torch.no_grad()
def write_statistics(statistics: Statistics) -> None:
    for layer, buffers in statistics.items():
        for name, value in buffers.items():
            layer.get_buffer(name).copy_(value)


@torch.no_grad()
def refresh_statistics(model: nn.Module, batches: Iterable[Any], forward: Forward | None = None) -> None:
    """Replace BatchNorm's statistics by their means over `batches`, and change nothing else, random state included."""
    with restored_random_state(model.parameters()), restored_buffers(model), restored_modes(model):
        remaining = iter(batches)
        first = next(remaining, None)
        if first is None:
            raise ValueError("batches is empty, so there is nothing to measure; pass a DataLoader or a new iterator")
        if not model.training:
            model.train()
        momenta = {layer: layer.momentum for layer in batch_norms(model)}
        if not momenta:
            return
        try:
            for layer in momenta:
                layer.momentum = None  # This makes a plain mean, which the first batch overwrites.
                layer.get_buffer("num_batches_tracked").zero_()
            for batch in chain([first], remaining):
                (forward or call_on_batch)(model, batch)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
        fresh = read_statistics(layer for layer in momenta if layer.num_batches_tracked)
    if not fresh:
        warn("the batches reached no BatchNorm layer, so no statistics were refreshed; pass a forward= that runs them")
    write_statistics(fresh)


def call_on_batch(model: nn.Module, batch: Any) -> Any:
    """Call the model on the inputs in a batch, which are told from its labels by the signature of `forward`."""
    batch = _moved(batch, next(model.parameters()).device)
    arguments = _arguments_of_forward(model)
    positional = [each for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = [each.name for each in positional if each.default is each.empty]
    if isinstance(batch, tuple | list):
        if len(required) > 1 and isinstance(batch[0], tuple | list):
            return model(*batch[0])
        if not isinstance(batch[0], Mapping):
            return model(*batch[: max(1, len(required))])
        if len(required) > 1 and not set(required) <= set(batch[0]):
            return model(*batch[: len(required)])
        batch = batch[0]
    if isinstance(batch, Mapping) and set(required) <= set(batch):
        if any(each.kind is each.VAR_KEYWORD for each in arguments):
            return model(**batch)
        if named := {each.name: batch[each.name] for each in arguments if each.name in batch}:
            return model(**named)
    try:
        return model(batch)
    except TypeError as error:
        raise ValueError(
            f"batches holds a {type(batch).__name__} that does not fit forward({', '.join(required)}); "
            "pass forward=lambda model, batch: ... to say how the model is called"
        ) from error


def _arguments_of_forward(model: nn.Module) -> list[inspect.Parameter]:
    while isinstance(model, DistributedDataParallel | nn.DataParallel) or is_compiled(model):
        model = next(model.children())
    if isinstance(model, torch.jit.ScriptModule):
        return []
    return list(inspect.signature(model.forward).parameters.values())


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {key: _moved(value, device) for key, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(_moved(value, device) for value in batch)
    if hasattr(batch, "to"):
        return batch.to(device)
    return type(batch)(*(_moved(value, device) for value in batch)) if hasattr(batch, "_fields") else batch
