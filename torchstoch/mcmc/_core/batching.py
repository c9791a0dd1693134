"""Densities of one point, and densities that were meant to take all chains and do not keep them apart."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from ..._checks import has_values
from ..._precision import has_float64
from ..._seeds import private_rng
from ..._warn import warn
from .positions import Position, apply, choose, first, flatten, parts, take
from .target import Target, first_line

_MOST_LOOPED_QUIETLY = 8  # Chains.
_LEAST_COUPLING = 0.01  # Nats. A solver that shares its step among chains couples them by less.
_ROUNDING_ERRORS = 32


def batch(function: Callable[[Position], Any], example: Position, name: str = "log_prob") -> Callable[[Position], Any]:
    """The log-density `function`, which takes one point, as one that takes all chains of a position like `example`."""

    if not callable(function):
        raise ValueError(f"{name} must be a function of one point, got {type(function).__name__}")
    device = first(example).device
    dtype = torch.float64 if has_float64(device) else torch.float32

    def one_value(point: Position) -> Tensor:
        value = function(point)
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value, dtype=dtype, device=device)
        if value.numel() != 1:
            raise ValueError(
                f"with batched=False, {name} must return one number for one point, but gave shape "
                f"{tuple(value.shape)}; sum its terms"
            )
        return value.reshape(())

    return over_chains(one_value, example, name)


def over_chains(
    function: Callable[[Position], Any], example: Position, name: str, quiet: bool = False
) -> Callable[[Position], Any]:
    """Map `function`, which gives a tensor or a dict for one point, over the chains: by `vmap`, or else by a loop.

    Unless `quiet`, a loop over many chains gets a warning.
    """

    def looped(position: Position) -> Any:
        results = [function(take(position, chain)) for chain in range(len(first(position)))]
        return apply(lambda *values: torch.stack(values), *results)

    mapped = vmap(function, randomness="different")

    function(take(example, 0))  # An error that is not vmap's doing is raised here.
    for candidate in (mapped, _rewriting_for_vmap()(mapped)):
        try:
            with warnings.catch_warnings(action="ignore"):
                candidate(take(example, [0, 0]))
        except Exception as error:  # Code that leaves PyTorch, or branches on values, can fail in any way.
            reason = first_line(error)
        else:
            return candidate
    if len(first(example)) > _MOST_LOOPED_QUIETLY and not quiet:
        warn(
            f"vmap cannot take {name} ({reason}), so it is called once for each of {len(first(example))} chains; "
            "use a few chains, or write it with torch.where and no NumPy"
        )
    return looped


class _VmapRewriter(TorchFunctionMode):
    """Replaces the operations of `torch.distributions` that `vmap` cannot take with equals that it can."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.all and len(args) == 1 and not kwargs and _is_called_by_a_distribution():
            # Validation branches on this. If one chain fails, the error sends `Target` to find out which.
            return torch._is_all_true(args[0])
        if function is torch.isclose and len(args) == 2 and list(kwargs or ()) == ["atol"]:  # The check of symmetry.
            return (args[0] == args[1]) | ((args[0] - args[1]).abs() <= kwargs["atol"] + 1e-5 * args[1].abs())
        if function is Tensor.__setitem__:  # `Multinomial` has `values[mask] = 0`.
            values, mask, number = args
            is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == values.shape
            if is_mask and isinstance(number, int | float):
                return values.masked_fill_(mask, number)
        return function(*args, **kwargs or {})


def _is_called_by_a_distribution() -> bool:
    """Whether the operation that `_VmapRewriter` has been given is in `torch.distributions`."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch.distributions.")


@contextmanager
def _rewriting_for_vmap() -> Iterator[None]:
    with _VmapRewriter():
        yield


def first_values(target: Target, position: Position) -> Tensor:
    """The log-density where the chains start. One that is written for one point, or couples the chains, is refused."""
    try:
        values = target(position, position)
    except Exception as error:
        if "batched=False" not in str(error) and _takes_one_point(target, position):
            error.add_note(f"{target.name} works for one point; if it is written for one, pass batched=False")
        raise
    refuse_coupling(target, position)
    return values


def _takes_one_point(target: Target, position: Position) -> bool:
    try:
        return torch.as_tensor(target.log_prob(take(position, 0))).ndim == 0
    except Exception:
        return False


def refuse_coupling(target: Target, position: Position) -> None:
    """Raise if one chain's log-density depends on where the others are. The run's random stream is left alone."""
    example = first(position)
    if len(example) > 1 and has_values(example) and (_values_leak(target, position) or _slopes_leak(target, position)):
        raise ValueError(
            f"{target.name} couples the chains: its value for one changes when the others move. Look for a .sum() or "
            ".mean() that should be .sum(1), or an index on the first dimension; if it is written for one point, "
            "pass batched=False"
        )


def _values_leak(target: Target, position: Position) -> bool:
    """Move all other chains to the first one's position, and see whether its value changes."""
    example = first(position)
    gathered = take(position, torch.zeros(len(example), dtype=torch.long, device=example.device))

    def first_value(points: Position) -> float:
        with private_rng(0, example.device):  # A noisy density gets the same noise each time.
            return float(target.evaluate(points)[0].detach())

    before = first_value(position)
    try:
        after = first_value(gathered)
    except Exception:  # Each chain may have a density of its own, which is not defined at the first one's position.
        return False
    tolerance = _LEAST_COUPLING + _ROUNDING_ERRORS * torch.finfo(target.dtype).eps * abs(before)
    return abs(after - before) > tolerance and first_value(position) == before


def _slopes_leak(target: Target, position: Position) -> bool:
    """Autograd sees a coupling that rounding hides, and one among chains that all start at one point."""
    chains = len(first(position))
    leaves = apply(lambda value: value.detach().requires_grad_(value.is_floating_point()), position)
    inputs = [value for value in parts(leaves).values() if value.requires_grad]
    everywhere = torch.ones(chains, dtype=torch.bool, device=first(position).device)
    try:
        with torch.enable_grad(), private_rng(0, everywhere.device):
            value = target.evaluate(choose(everywhere, leaves, position))[0]
            slopes = torch.autograd.grad(value, inputs, materialize_grads=True)
    except Exception:  # The density need not be differentiable.
        return False
    touched = flatten(dict(enumerate(slopes)))[1:].nan_to_num(0, 0, 0).ne(0).any(1)
    # Subtracting the maximum over all chains, for stability, leaves a rounding error on a few of them.
    return bool(touched.all()) and not _cancels(slopes)


def _cancels(slopes: tuple[Tensor, ...]) -> bool:
    """Whether the other chains' slopes are tiny, as when a maximum that they share is taken off and put back."""
    rows = flatten(dict(enumerate(slopes))).nan_to_num(0, 0, 0).abs()
    return bool(rows[1:].max() <= _ROUNDING_ERRORS * torch.finfo(rows.dtype).eps * rows[0].max().clamp(1, 1e3))
