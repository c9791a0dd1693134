"""Argument checks. Each raises a ValueError that names the argument and its value."""

import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

# psutil gives the host's memory. Linux has a container's limit here, under versions 2 and 1 of control groups.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as a plain int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    return int(value)


def check_number(
    name: str, value: Any, *, at_least: float = -math.inf, above: float = -math.inf, below: float = math.inf
) -> float:
    """`value` as a plain, finite float."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and above < float(value) < below and float(value) >= at_least):
        limits = {"at least": at_least, "above": above, "below": below}
        wanted = "".join(f", {word} {limit:g}" for word, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name} must be a finite number{wanted}, got {value!r}")
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors with which PyTorch traces shapes."""
    return tensor.untyped_storage().device.type != "meta"


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Say whether no entry is NaN or infinite, with one wait for the device."""
    extremes = [end for tensor in tensors if has_values(tensor) for end in tensor.detach().aminmax()]
    return not extremes or all(map(math.isfinite, torch.stack(extremes).tolist()))


def check_finite(model: nn.Module) -> None:
    if not are_finite(model.parameters()):
        raise ValueError("model has NaN or infinite parameters; train a new one with a smaller step")


def device_memory(device: torch.device) -> float:
    """In bytes, for refusing at once what could never fit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return _host_memory()


@cache
def _host_memory() -> float:
    memory = psutil.virtual_memory().total
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit the file is missing, or holds "max".
            memory = min(memory, int(path.read_bytes()))
    return memory


def check_room(work: str, size: float, device: torch.device, remedy: str) -> None:
    """Refuse `work` that needs `size` bytes, if `device` has fewer in all."""
    if size > (memory := device_memory(device)):
        raise ValueError(f"{work} would take {size / 1e9:,.1f} GB, and {device} has {memory / 1e9:,.1f} GB; {remedy}")


@contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """Says which `settings` to lower if a GPU runs out of memory. It also serves as a decorator."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"the GPU ran out of memory; lower {settings}") from error
