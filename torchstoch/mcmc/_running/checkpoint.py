"""A sampler's checkpoint, and the identity of its run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..._storage.archives import Contents, Format
from ..._storage.identities import check_same_run
from ..._storage.migrations.sampler_formats import format_1_text, from_format_1, from_format_2
from .._core.angles import Circular
from .._core.constraints import describe
from .._core.kernel import Kernel, State
from .._core.positions import apply, first


@dataclass(frozen=True)
class Settings:
    """The arguments of `sample` that decide its draws, other than the density, the kernel and the constraints."""

    warmup: int
    thin: int
    keep_draws: bool
    restart: bool


def identity_of(state: State, kernel: Kernel, settings: Settings, seed: int) -> dict[str, Any]:
    """Everything that decides the draws, as plain values. The density is checked apart, by its values."""
    # An angle has the same density on one turn as on the whole line, so it is checked with that.
    bounds = {name: each for name, each in state.target.constraints.items() if not isinstance(each, Circular)}
    constraints = {name: describe(constraint) for name, constraint in bounds.items()}
    common = {"state": _form(state), "constraints": constraints, "seed": seed, **asdict(settings)}
    return common | _kernel_identity("kernel", kernel)


def _form(state: State) -> Any:
    device = first(state.position).device
    return apply(lambda value: f"{tuple(value.shape)} {value.dtype} on {device.type}", state.position)


def _kernel_identity(name: str, kernel: Kernel) -> dict[str, Any]:
    identity: dict[str, Any] = {name: type(kernel).__name__}
    for key, value in type(kernel).settings(kernel).items():  # A user's kernel may have an attribute of that name.
        if isinstance(value, Kernel):
            identity |= _kernel_identity(f"{name}.{key}", value)
        else:  # NumPy's numbers pass for Python's, and could not be read back.
            identity[f"{name}.{key}"] = value.tolist() if hasattr(value, "tolist") else value
    return identity


def check_identity(path: Path, saved: Contents, identity: Mapping[str, Any], kernel: Kernel, constraints: Any) -> None:
    """Refuse the checkpoint `saved` unless it is from the run that has this `identity`."""
    if saved["from_format_1"]:  # Such a file has the kernel and the constraints only as text.
        identity = {**identity, "kernel": format_1_text(kernel), "constraints": repr(constraints)}
    check_same_run(path, saved["identity"], identity)


FORMAT = Format("torchstoch.mcmc", "mcmc.sample", migrations=(from_format_1, from_format_2))
