"""A sampler's checkpoint: the identity of its run, and the migration of older files."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from .._storage.archives import Contents, Format
from .._storage.identities import check_same_run
from ._adaptation import with_metric
from ._constants import RESTARTS, named
from ._constraints import describe
from ._gibbs import Gibbs
from ._kernel import Kernel, State
from ._metric_fit import from_scale
from ._positions import apply, first
from ._tempering import ParallelTempering, first_ladder


@dataclass(frozen=True)
class Settings:
    """The arguments of `sample` that decide its draws, other than the density, the kernel and the constraints."""

    warmup: int
    thin: int
    keep_draws: bool
    restart: bool


def identity_of(state: State, kernel: Kernel, settings: Settings, seed: int) -> dict[str, Any]:
    """Everything that decides the draws, as plain values. The density is checked apart, by its values."""
    constraints = {name: describe(constraint) for name, constraint in state.target.constraints.items()}
    common = {"state": _form(state), "constraints": constraints, "seed": seed, **asdict(settings)}
    return common | _kernel_identity("kernel", kernel) | (named(RESTARTS) if settings.restart else {})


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
        identity = {**identity, "kernel": _format_1_text(kernel), "constraints": repr(constraints)}
    check_same_run(path, saved["identity"], identity)


def _format_1_text(kernel: Any) -> str:
    """How format 1 wrote a kernel. It must not change, whatever becomes of the kernels' `repr`."""
    if isinstance(kernel, ParallelTempering) and type(kernel).__repr__ is ParallelTempering.__repr__:
        return f"ParallelTempering({_format_1_text(kernel.kernel)}, {kernel.temperatures})"
    if isinstance(kernel, Gibbs) and type(kernel).__repr__ is Gibbs.__repr__:
        updates = [_format_1_text(each if isinstance(each, Kernel) else "conditional") for _, each in kernel.blocks]
        pairs = [f"({key!r}, {update})" for (key, _), update in zip(kernel.blocks, updates, strict=True)]
        return f"Gibbs([{', '.join(pairs)}], order={kernel.order!r})"
    if isinstance(kernel, Kernel) and type(kernel).__repr__ is Kernel.__repr__:
        shown = {name: value for name, value in kernel._plain_attributes().items() if name != "compile"}
        arguments = ", ".join(f"{name}={_format_1_text(value)}" for name, value in shown.items())
        return f"{type(kernel).__name__}({arguments})"
    return repr(kernel)


def _from_format_1(contents: Contents) -> Contents:
    chains, record, faults = contents["run"]
    cache = {} if "is_lost" in chains["cache"] else chains["cache"]
    chains = chains | {"tuning": _tuning_from_format_1(chains["tuning"], chains["step"]), "cache": cache}
    if record["kept"] is not None:
        record = record | {"kept": record["kept"] | {"statistics": {}}}
    return {
        "identity": contents["identity"],
        "from_format_1": True,
        "stream": contents["stream"],
        "chains": chains,
        "record": record | {"gradients": 0, "warmup_gradients": 0},
        "faults": faults | {"error": None},
    }


def _tuning_from_format_1(tuning: dict[str, Any], step: int) -> dict[str, Any]:
    """Kernels are known by their keys. Those of `Metropolis` and of users' kernels are as they were."""
    if tuning.keys() == {"blocks"}:
        return {"blocks": [_tuning_from_format_1(block, step) for block in tuning["blocks"]]}
    if tuning.keys() == {"levels", "swap_rates"}:
        levels = [level | {"tuning": _tuning_from_format_1(level["tuning"], step)} for level in tuning["levels"]]
        # The file has the temperatures only as text, so the kernel fills them in. Round trips were not counted.
        return {**first_ladder(levels, None), "swap_rates": tuning["swap_rates"]}
    if tuning.keys() >= {"log_length", "length_square", "points", "gradients"}:
        # The window held sums, where it now holds draws, so it begins again.
        kept = {name: tuning[name] for name in ("log_step", "log_length", "length_square", "factor", "center")}
        adaptation: Any = kept | {"scouts": None, "opened": step, "draws": [], "gradients": []}
        factor: torch.Tensor = tuning["factor"]
        return with_metric(adaptation, from_scale(factor)) if factor.ndim == 1 else adaptation
    return tuning


FORMAT = Format("torchstoch.mcmc", "mcmc.sample", migrations=(_from_format_1,))
