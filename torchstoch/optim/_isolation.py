"""Blocks that may run a model and leave it as they found it, and the search for a model that was not passed."""

import gc
import inspect
import random
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._seeds import private_rng
from ._tensors import forked_random_state


@contextmanager
def restored_buffers(model: nn.Module, spared: Collection[nn.Module] = ()) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        if module not in spared
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, value in saved:
                setattr(module, name, buffer)  # A module may have replaced its buffer.
                if not torch.equal(buffer, value):  # An expanded constant cannot be written to.
                    buffer.copy_(value)


@contextmanager
def restored_random_state(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Restore the global RNGs of PyTorch, and those of Python and NumPy, which data augmentation often uses."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with forked_random_state(parameters):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def fixed_random_state(model: nn.Module) -> Iterator[None]:
    """Within this block the global RNGs always give the same numbers, and afterwards they go on as before."""
    with restored_random_state(model.parameters()), private_rng(0, next(model.parameters()).device):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        yield


def acts_on_modes(kind: type[nn.Module]) -> bool:
    """Return whether such a module does more in `train` or `eval` than set a flag, as by merging or caching weights."""
    return not all(getattr(method, "__module__", "").startswith("torch.") for method in (kind.train, kind.eval))


def read_modes(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Put each module in its mode. They must come in order from the outside in."""
    for module, training in modes.items():
        if module.training != training and acts_on_modes(type(module)):
            (module.train if training else module.eval)()
        module.training = training


@contextmanager
def restored_modes(model: nn.Module) -> Iterator[None]:
    modes = read_modes(model)
    try:
        yield
    finally:
        set_modes(modes)


@contextmanager
def restored_attributes(model: nn.Module) -> Iterator[None]:
    """Restore the modules' plain attributes, such as counters, lists of outputs and the sums of metrics."""
    saved = {module: dict(vars(module)) for module in model.modules()}
    for module, attributes in saved.items():
        for name, value in attributes.items():
            if isinstance(value, Tensor):
                vars(module)[name] = value.clone()
            elif isinstance(value, list | dict | set) and not name.startswith("_"):
                vars(module)[name] = copy(value)
    try:
        yield
    finally:
        for module, attributes in saved.items():
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def restored_model(model: nn.Module) -> Iterator[None]:
    """Restore weights, gradients, buffers and modes. Within the block, gradients start as None."""
    saved = [(parameter, parameter.detach().clone(), parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    try:
        with restored_buffers(model), restored_modes(model):
            yield
    finally:
        with torch.no_grad():
            for parameter, value, gradient in saved:
                parameter.copy_(value).grad = gradient


def subclasses(base: type) -> set[type]:
    return {base}.union(*map(subclasses, type.__subclasses__(base)))


def live_objects(kinds: set[type]) -> list[Any]:
    """Return every object of just these classes. It looks through all that live, which can take a tenth of a second."""
    objects = gc.get_objects() if kinds else []
    # The collector lists nothing from before a `gc.freeze()`, and `sys.modules` is older than any such call.
    if objects and gc.get_freeze_count() and not any(each is sys.modules for each in objects):
        frames = traceback.walk_stack(inspect.currentframe())
        objects = _reachable([*objects, sys.modules, *(frame.f_locals for frame, _ in frames)])
    return [each for each in objects if type(each) in kinds]


def _reachable(roots: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    while roots:
        new = {id(each): each for each in filter(gc.is_tracked, roots) if id(each) not in found}
        found |= new
        roots = gc.get_referents(*new.values())
    return list(found.values())
