"""Draws, and what is derived from them, in the form that ArviZ reads."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._checks import device_memory
from ..._seeds import private_rng, resolve_seed
from .._core.batching import over_chains
from .._core.positions import Position, apply, first, parts

Derived = Callable[[Position], Tensor | Mapping[str, Tensor]]

_ARGUMENTS = {"log_likelihood": "log_likelihood", "posterior_predictive": "predict"}
_COUNTS = ("n_steps", "tree_depth")


@torch.no_grad()
def to_data_tree(
    draws: Position,
    derive: Derived | None,
    statistics: Mapping[str, Tensor],
    functions: Mapping[str, Derived | None],
    observed: Tensor | Mapping[str, Tensor] | None,
    batched: bool,
    seed: int | None,
) -> Any:
    """The groups of `Trace.to_arviz`. `derive` adds to the posterior, and each of `functions` makes a group."""
    from arviz_base import from_dict

    statistics = {
        name: value.long() if name in _COUNTS and not value.isnan().any() else value
        for name, value in statistics.items()
    }
    derived = {} if derive is None else _at_each_draw(derive, draws, True, "the model")
    groups = {"posterior": {**parts(draws), **derived}, "sample_stats": statistics}
    for group, function in functions.items():
        if function is not None:
            with private_rng(resolve_seed(seed), first(draws).device):
                groups[group] = _at_each_draw(function, draws, batched, _ARGUMENTS[group])
    if observed is not None:
        groups["observed_data"] = apply(lambda value: torch.as_tensor(value, device="cpu"), _named(observed))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found chain dimension to be longer")  # It is, on purpose.
        return from_dict({group: apply(_to_numpy, values) for group, values in groups.items()})


def _named(values: Any) -> Mapping[str, Any]:
    return values if isinstance(values, Mapping) else {"y": values}


def _to_numpy(value: Tensor) -> Any:
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _at_each_draw(function: Derived, draws: Position, batched: bool, name: str) -> dict[str, Tensor]:
    """The values of `function`, on the CPU, of shape (chains, draws, ...). It gets one draw of all chains at a time."""
    chains, count = first(draws).shape[:2]
    if not batched:
        function = over_chains(function, apply(lambda value: value[:, 0], draws), name)
    results: dict[str, Tensor] = {}
    for index in range(count):
        values = _named(function(apply(lambda value, at=index: value[:, at], draws)))
        for key, value in values.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (chains,):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"{name} must return a tensor of shape ({chains}, ...), or a dict of them, but gave {found}; "
                    "if it is written for one point, pass batched=False"
                )
            if key not in results:
                if (needed := count * value.nbytes) > device_memory(torch.device("cpu")) / 2:
                    raise ValueError(f"{name} would take {needed / 1e9:,.1f} GB; sample fewer chains, or use thin=")
                results[key] = value.new_empty(chains, count, *value.shape[1:], device="cpu")
            results[key][:, index] = value
    return results
