"""Lets plain `pickle.load` and `torch.load` open the pickles of earlier releases.

A pickle names each class by its module, which it imports. An import hook answers for the old modules in `MOVED`, and
looks a class up only when it is asked for, so nothing is loaded ahead of time.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .attributes import UPGRADES, Attributes
from .moved import MOVED

_ROOT = "torchstoch."
_OLD_MODULES = {_ROOT + old.partition(":")[0] for old in MOVED}


def _find(module: str, name: str) -> Any:
    """Return what an old pickle means by `module.name`."""
    old = module.removeprefix(_ROOT)
    place = MOVED.get(f"{old}:{name}") or MOVED.get(old)
    if place is None or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    new_module, _, new_name = place.partition(":")
    found = getattr(importlib.import_module(_ROOT + new_module), new_name or name)
    upgrade = UPGRADES.get(f"{old}:{name}")
    return found if upgrade is None else _stand_in(found, upgrade)


def _stand_in(cls: type, upgrade: Callable[[Attributes], Attributes]) -> type:
    """Return a class whose unpickled objects become objects of `cls`, with their attributes upgraded."""

    def restore(self: Any, attributes: Attributes) -> None:
        object.__setattr__(self, "__class__", cls)  # A frozen dataclass refuses plain assignment.
        getattr(self, "__setstate__", vars(self).update)(upgrade(attributes))

    return type(cls.__name__, (cls,), {"__setstate__": restore})


class _LivingModuleLoader(SourceFileLoader):
    """Loads a module that still exists, though a class has left it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_find, module.__name__)


class _OldModules(MetaPathFinder):
    """Finds the modules of `MOVED`. One that is gone, or a package above it, is made up and empty."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_ROOT) or not any(f"{old}.".startswith(f"{name}.") for old in _OLD_MODULES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # A folder with only `__pycache__` left in it has no origin.
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name in _OLD_MODULES and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LivingModuleLoader(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__)


sys.meta_path.insert(0, _OldModules())
