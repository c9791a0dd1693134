"""What training needs to know about a user's optimizer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..optim import CenteredAdam
from ..optim._averaging.wrapper import Wrapper

_PLAIN = (bool, int, float, str, type(None))
_STORABLE = (*_PLAIN, Tensor, torch.nn.Parameter, torch.dtype, torch.device)


def _layers(optimizer: Optimizer) -> list[Optimizer]:
    """Return an optimizer's wrappers, from the outside in, and then its rule."""
    return [optimizer, *_layers(optimizer.optimizer)] if isinstance(optimizer, Wrapper) else [optimizer]


def centered_rule(optimizer: Optimizer) -> CenteredAdam | None:
    """Return the `CenteredAdam` inside `optimizer`, if that is its rule."""
    rule = _layers(optimizer)[-1]
    return rule if isinstance(rule, CenteredAdam) else None


def as_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be, or for fit return, a torch.optim.Optimizer, got {optimizer!r}")
    return optimizer


def check_optimizer(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Refuse an optimizer that could not train `parameters` from their gradients alone."""
    as_optimizer(optimizer)
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if any(parameter.requires_grad and parameter not in held for parameter in parameters):
        raise ValueError(
            "optimizer lacks some of the parameters that are to be trained; build it on all of them, "
            "or for PCD freeze the others with requires_grad_(False)"
        )
    rule = _layers(optimizer)[-1]
    closure = inspect.signature(type(rule).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"optimizer is {type(rule).__name__}, which evaluates a loss, and contrastive divergence has only a "
            "gradient; use one whose step needs no closure"
        )


def describe(optimizer: Optimizer) -> str:
    """Return the classes and the settings of a new optimizer, by which a checkpoint knows it."""

    def settings(values: dict[str, Any]) -> str:
        plain = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in values.items()}
        shown = (f"{name}={value!r}" for name, value in sorted(plain.items()) if _is_plain(value, _PLAIN))
        return ", ".join(shown)

    *wrappers, rule = _layers(optimizer)
    hidden = ("params", *(wrapper._prefix for wrapper in wrappers if isinstance(wrapper, Wrapper)))
    groups = (settings({key: group[key] for key in group if not key.startswith(hidden)}) for group in rule.param_groups)
    text = f"{type(rule).__name__}({'; '.join(groups)})"
    for wrapper in reversed(wrappers):
        own = settings({name: value for name, value in vars(wrapper).items() if not name.startswith("_")})
        text = f"{type(wrapper).__name__}({text}, {own})"
    return text


def _is_plain(value: Any, kinds: tuple[type, ...]) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()], kinds)
    if isinstance(value, list | tuple):
        return all(_is_plain(each, kinds) for each in value)
    return type(value) in kinds


def class_names(optimizer: Optimizer) -> str:
    """Return the classes of an optimizer's wrappers and of its rule, which decide the form of its state."""
    return " of ".join(type(layer).__name__ for layer in _layers(optimizer))


def check_storable(state: dict[str, Any]) -> None:
    """Refuse an optimizer's state that a checkpoint, which runs no code, could not load or resume from."""
    for group in state["param_groups"]:
        if "initial_lr" in group:
            raise ValueError(
                "optimizer has a scheduler, whose state a checkpoint cannot hold, so a resumed run would differ; "
                "use DecayingSGD, which schedules itself, or a loop over PCD, or leave out checkpoint"
            )
        for name, value in group.items():
            if not _is_plain(value, _STORABLE):
                raise ValueError(
                    f"optimizer's {name} is a {type(value).__module__}.{type(value).__name__}, which a checkpoint "
                    "could not load; give a plain Python value, as by float(...)"
                )
    if not _is_plain(state, _STORABLE):
        raise ValueError(
            "optimizer keeps objects other than tensors and plain values in its state_dict, so a checkpoint could "
            "not be loaded; leave out checkpoint, or use another optimizer"
        )


def start_training(optimizer: Optimizer) -> None:
    """Schedule-free optimizers take no step before they are told that the parameters hold the iterate."""
    if callable(train := getattr(optimizer, "train", None)):
        train()


@contextmanager
def own_average(optimizer: Any) -> Iterator[None]:
    """Do as `best_weights` does for the library's own wrapper. Nobody else can write, so it needs no checksums."""
    pairs = [(each.detach(), average) for each, average in optimizer._rebuilt_averages() if average is not None]
    if not pairs:
        yield
        return
    parameters, averages = map(list, zip(*pairs, strict=True))
    iterate = torch._foreach_mul(parameters, 1)
    torch._foreach_copy_(parameters, averages)
    try:
        yield
    finally:
        torch._foreach_copy_(parameters, iterate)


@contextmanager
def best_weights(optimizer: Optimizer, parameters: list[Tensor]) -> Iterator[None]:
    """Within this block the parameters hold the optimizer's average, if it has one, and afterwards the same bits."""
    averaging: Any = optimizer
    if hasattr(optimizer, "averaged"):
        with averaging.averaged(torch.nn.ParameterList(parameters)):  # With no model it would search for one.
            yield
    elif hasattr(optimizer, "eval") and hasattr(optimizer, "train"):
        iterate = [parameter.detach().clone() for parameter in parameters]
        averaging.eval()
        try:
            yield
        finally:
            averaging.train()
            with torch.no_grad():  # Such optimizers find the iterate again by arithmetic, which rounds.
                torch._foreach_copy_(parameters, iterate)
    else:
        yield
