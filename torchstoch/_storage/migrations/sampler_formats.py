"""The migrations of samplers' checkpoints. The names and numbers here are those of the formats."""

from typing import Any

import torch

from ..archives import Contents

_MOST_DENSE = 256  # Coordinates with a dense metric in format 2. Past them it has `_RANK` axes.
_RANK = 32


def format_1_text(kernel: Any) -> str:
    """Return a kernel as format 1 wrote it, whatever becomes of the `repr` of the library's kernels."""
    owner = type(kernel).__repr__.__qualname__.removesuffix(".__repr__")
    if owner == "ParallelTempering":
        return f"ParallelTempering({format_1_text(kernel.kernel)}, {kernel.temperatures})"
    if owner == "Gibbs":
        updates = [format_1_text(each if hasattr(each, "start_tuning") else "conditional") for _, each in kernel.blocks]
        pairs = [f"({key!r}, {update})" for (key, _), update in zip(kernel.blocks, updates, strict=True)]
        return f"Gibbs([{', '.join(pairs)}], order={kernel.order!r})"
    if owner == "Kernel":
        shown = {name: value for name, value in kernel._plain_attributes().items() if name != "compile"}
        arguments = ", ".join(f"{name}={format_1_text(value)}" for name, value in shown.items())
        return f"{type(kernel).__name__}({arguments})"
    return repr(kernel)


def from_format_1(contents: Contents) -> Contents:
    """Format 1 has no statistics of trajectories, and knows its kernel and its constraints only as text."""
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
        chains = len(levels[0]["log_prob"])
        # The file has the temperatures only as text, so the kernel fills them in. Round trips were not counted.
        return tuning | {
            "levels": levels,
            "temperatures": None,
            "spaced": 0,
            "headings": torch.zeros(len(levels), chains, dtype=torch.int8, device="cpu"),
            "round_trips": torch.zeros(chains, dtype=torch.long, device="cpu"),
        }
    if tuning.keys() >= {"log_length", "length_square", "points", "gradients"}:
        # The window held sums, where it now holds draws, so it begins again.
        kept = {name: tuning[name] for name in ("log_step", "log_length", "length_square", "center")}
        return kept | _metric(tuning["factor"]) | {"scouts": None, "opened": step, "draws": [], "gradients": []}
    return tuning


def _metric(factor: torch.Tensor) -> dict[str, Any]:
    """Format 1 has a diagonal metric as a vector."""
    if factor.ndim == 2:
        return {"factor": factor}
    if len(factor) <= _MOST_DENSE:
        return {"factor": factor.diag()}
    return {"factor": factor, "axes": factor.new_zeros(len(factor), _RANK), "stretches": factor.new_ones(_RANK)}


def from_format_2(contents: Contents) -> Contents:
    """Format 2 has what the chains learn in their pilot steps under the name "scouts", and follows no tails."""
    chains = contents["chains"] | {"tuning": _with_pilot(contents["chains"]["tuning"])}
    return contents | {"chains": chains, "tails": []}


def _with_pilot(tuning: Any) -> Any:
    """Kernels may be nested in those of `Gibbs`, of `ParallelTempering` or of a user."""
    if isinstance(tuning, list):
        return [_with_pilot(each) for each in tuning]
    if not isinstance(tuning, dict):
        return tuning
    if tuning.keys() >= {"scouts", "log_step", "factor", "center"}:
        return {"pilot" if name == "scouts" else name: value for name, value in tuning.items()}
    return {name: _with_pilot(value) for name, value in tuning.items()}
