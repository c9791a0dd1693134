"""SGD with no step size to choose."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._warn import warn
from .._averaging.averager import Averager
from .._base import Closure, Entry, Group, Rule, StateDict, refuse_start_in_graph
from .._pytorch import foreach_copy_
from .._scalars import Scalar, minimum, on_device, ratio, where
from .._tensors import as_real, squared_norm, total, wide_dtype, wide_zeros
from .auto_passes import BUFFERS, PULL, FusedPasses, Objective, PlainPasses, plan_passes
from .step_finder import SQUARE_DECAY, Finder, Move, advance

_FLOOR = 0.1  # Of a parameter's mean gradient size. It keeps rarely used coordinates from leaping.
_GROUP_FLOOR = 1e-4  # Of the group's. It holds still a parameter whose gradient is only rounding error.
_TINIEST_FLOOR = 1e-30
_FULL_VOTE = 256  # The slope of a smaller parameter is noisy, and counts for less.
_TINY_LR = 0.02


class AutoSGD(Rule, Averager):
    """SGD that finds its own step size, needs no schedule, and holds an average of its iterates.

    Each coordinate's gradient g is divided by its usual size D, as in RMSProp. As in Schedule-Free learning (Defazio
    et al. 2024), it is taken near the average x of the iterates z, which makes large steps safe::

        z ← z − lr · η · g / D        x = Σ k r² z / Σ k r²        parameters = 0.9 x + 0.1 z

    The step size η starts at 1e-4 of the size of the weights, and triples for as long as the loss falls along the way
    that they have come, which is usually about ten steps. From then on it is that of DoWG (Khaled, Mishchenko and
    Jin 2023), with r the largest root-mean-square distance of x from its start: η = r² √(mean ‖g‖² / Σ r² ‖g‖²).
    A gradient's norm is clipped to three times the recent peak, so that one outlying batch does no lasting harm.

    The parameters are close enough to x to be evaluated as they are, and `eval` swaps in x itself. Each group finds its
    own step. The state is three copies of the parameters in at least float32, and a fourth for half-precision ones, so
    that small steps are not rounded away. A step reads nothing from a GPU.

    Args:
        params: Parameters, or groups of them.
        lr: A factor on the step that was found, for schedulers to change. It is not a step size: leave it at 1.
        weight_decay: An L2 penalty, added to the gradient.
        decoupled_weight_decay: Shrink the weights by `weight_decay` times the step size instead, as AdamW does.
        maximize: Go up the gradient.
        capturable: Leave a tensor `lr` unread too, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = AutoSGD([weight])
        >>> for _ in range(500):
        ...     optimizer.zero_grad()
        ...     (1e-9 * (weight - 300) ** 2).backward()
        ...     optimizer.step()
        >>> round(weight.item())
        300
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"at_least": 0}}

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float | Tensor = 1,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        settings = {"lr": lr, "weight_decay": weight_decay}
        switches = {"decoupled_weight_decay": bool(decoupled_weight_decay), "maximize": bool(maximize)}
        super().__init__(params, settings | switches | Finder()._asdict())

    @property
    def step_size(self) -> float:
        """The size of the last step, comparable to Adam's `lr`. Each group has its own under "step_size"."""
        return float(self.param_groups[0]["step_size"])

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        lr = float(self.param_groups[-1]["lr"])
        if 0 < lr < _TINY_LR:
            warn(f"AutoSGD's lr is a factor on the step that it finds, so lr={lr:g} will be slow; leave it at 1")

    def step(self, closure: Closure | None = None) -> Any:
        """Make one update. `closure`, if given, is called once to compute the gradients, and its loss is returned."""
        self._check_not_swapped()
        return super().step(closure)

    def _is_on_host(self, device: torch.device) -> bool:
        return device.type == "cpu" and not self.capturable

    def _new_count(self, key: str, value: Scalar, device: torch.device) -> Scalar:
        return float(value) if self._is_on_host(device) else on_device(value, device)

    def _update(self, group: Group) -> None:
        parameters = [each for each in group["params"] if each.grad is not None and each.numel()]
        if not parameters:
            return
        self._start_entries(group, parameters)
        device = parameters[0].device
        on_host = self._is_on_host(device)
        old = Finder(*self._numbers([(group, key) for key in Finder._fields], device))
        lr = self._learning_rate(group)
        decay = group["weight_decay"]
        is_decoupled = group["decoupled_weight_decay"]
        objective = Objective(-1.0 if group["maximize"] else 1.0, decay * (not is_decoupled), decay * is_decoupled)
        passes = plan_passes(parameters, self.state, objective, may_fuse=on_host)

        # Vectors have an entry for each parameter, in the order of the passes.
        parameters = [parameter for each in passes for parameter in each.parameters]
        real_lengths = [_real_length(parameter) for parameter in parameters]
        lengths = _vector(real_lengths, device)
        measures = _join([each.measure(not on_host or old.is_searching) for each in passes], lengths)
        square = measures[:, 0].sum()
        if on_host:
            if not (lr and square):
                return
            slope = float(_slope(measures, lengths)) if old.is_searching else 0.0
            new, move = advance(old, lr, float(square), slope, sum(real_lengths))
        else:
            new, move = advance(old, lr, square, _slope(measures, lengths), sum(real_lengths))
            is_taken = (square != 0) & (lr != 0)
            new = Finder(*(where(is_taken, *pair) for pair in zip(new, old, strict=True)))
            move = Move(*(where(is_taken, *pair) for pair in zip(move, Move(), strict=True)))

        distance = self._apply(passes, move, new.mean_square, measures[:, 0], lengths)
        new = new._replace(distance=float(distance) if on_host else where(is_taken, distance, old.distance))
        _store([(group, key) for key in Finder._fields], list(new))

    def _apply(
        self, passes: list[PlainPasses | FusedPasses], move: Move, mean_square: Scalar, squares: Tensor, lengths: Tensor
    ) -> Tensor:
        """Take the step, and return the distance of the average from the start, in the metric of the step."""
        places = [(self.state[parameter], "size") for each in passes for parameter in each.parameters]
        # The floors come from the sizes at the step before, which lets one pass over memory do all the rest.
        sizes = _vector(self._numbers(places, lengths.device), lengths.device) * move.keep**0.5
        sizes = torch.where(sizes > 0, sizes, move.clip * (squares / lengths).sqrt())
        floors = _FLOOR * sizes + _GROUP_FLOOR * (mean_square / lengths.sum()) ** 0.5 + _TINIEST_FLOOR
        parts = floors.split([len(each.parameters) for each in passes])
        sums = _join([each.apply(move, part) for each, part in zip(passes, parts, strict=True)], lengths)
        sizes = sums[:, 0] / lengths
        _store(places, sizes.tolist() if self._is_on_host(sizes.device) else list(sizes))
        size, of_weights, of_average = sums.sum(0)
        # Where a loop clamps the weights, z runs on without them, so their own distance sets a limit.
        return (minimum(4 * of_weights, of_average) / (size + floors @ lengths)).sqrt()

    def _start_entries(self, group: Group, parameters: list[Tensor]) -> None:
        new = [parameter for parameter in parameters if "start" not in self.state[parameter]]
        if new:
            refuse_start_in_graph()
        if new and not any("start" in self.state.get(parameter, ()) for parameter in group["params"]):
            weight_size = (squared_norm(new) / sum(map(_real_length, new))).sqrt()
            group["weight_size"] = self._new_count("size", weight_size, new[0].device)
        for parameter in new:
            self.state[parameter].update({name: wide_zeros(parameter) for name in BUFFERS})
            self.state[parameter]["start"].copy_(parameter)
            _complete(self.state[parameter], parameter)

    def _numbers(self, places: list[tuple[dict[str, Any], str]], device: torch.device) -> list[Scalar]:
        """Return the numbers at these keys, first bringing any that are new or were loaded into the right form."""
        if self._is_on_host(device):
            return [float(holder[key]) for holder, key in places]
        for holder, key in places:
            if not (isinstance(holder[key], Tensor) and holder[key].device == device):
                holder[key] = on_device(holder[key], device)
        return [holder[key] for holder, key in places]

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        added = {"decoupled_weight_decay": False, "maximize": False} | Finder()._asdict()
        groups = [added | group if "radius" in group else group for group in state_dict["param_groups"]]
        super()._load(state_dict | {"param_groups": groups}, parameters)
        for group in self.param_groups:
            entries = {each: self.state[each] for each in group["params"] if "start" in self.state.get(each, ())}
            for parameter, entry in entries.items():
                _complete(entry, parameter)
            if entries and group["count"] and not group["mean_square"]:
                _migrate_first_release(group, entries)

    def _swap_level(self) -> int:
        return next((self.state[each].get("swapped", 0) for each in self._parameters() if self.state.get(each)), 0)

    def _entries(self) -> Mapping[Tensor, Entry]:
        return {key: entry for key, entry in self.state.items() if isinstance(key, Tensor) and "lead" in entry}

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, entry in self._entries().items():
            yield parameter, (parameter + entry.get("residual", 0)).add(entry["lead"], alpha=PULL - 1)

    def _set_iterate_aside(self, parameter: Tensor, entry: Entry) -> None:
        entry["aside"] = parameter.clone()

    def _take_iterate_back(self, parameter: Tensor, entry: Entry) -> Tensor:
        # Distributed checkpointing loads only the keys of a new optimizer, which has no `aside`.
        return entry.pop("aside") if "aside" in entry else parameter.add(entry["lead"], alpha=1 - PULL)

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        entry["start"].copy_(parameter)
        entry["lead"].zero_()
        if "residual" in entry:
            entry["residual"].zero_()


def _complete(entry: Entry, parameter: Tensor) -> None:
    """Add the mean gradient size, and for half precision what rounding has left out of the parameter."""
    entry.setdefault("size", 0.0)
    entry.setdefault("swapped", 0)
    if parameter.dtype == wide_dtype(parameter):
        entry.pop("residual", None)
    elif "residual" not in entry:
        entry["residual"] = wide_zeros(parameter)


def _migrate_first_release(group: Group, entries: dict[Tensor, Entry]) -> None:
    """Version 0.1 kept norms and not root mean squares, and squares that were not corrected for their start."""
    length = sum(map(_real_length, entries))
    correction = 1 - SQUARE_DECAY ** float(group["count"])
    squares = [as_real(entry["square"].div_(correction)) for entry in entries.values()]
    mean_square = float(total(square.sum() for square in squares))
    mean_size = float(total(square.sqrt().sum() for square in squares)) / length
    old_radius = float(group["radius"])
    step_size = (1 + _FLOOR) * mean_size * ratio(old_radius**2, float(group["gradient_sum"]) ** 0.5)
    radius = old_radius / length**0.5
    peak_lr: Scalar = group.get("initial_lr", group["lr"])
    finder = Finder(
        count=float(group["count"]),
        peak_lr=float(peak_lr),
        mean_square=mean_square,
        peak_square=mean_square,
        radius=radius,
        gradient_sum=ratio(radius**4 * mean_square, step_size**2),  # The step goes on at the size that it had.
        mass=float(group["mass"]) / length,
    )
    group.update(finder.without_search()._asdict())


def _slope(measures: Tensor, lengths: Tensor) -> Tensor:
    """Return the mean cosine between gradient and offset. One for each parameter is less noisy than one for all."""
    squares, products, offset_squares = measures.T
    norms = squares.sqrt() * offset_squares.sqrt()
    votes = lengths.clamp(max=_FULL_VOTE) * (norms > 0)
    return ratio(votes @ ratio(products, norms), votes.sum())


def _real_length(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def _vector(numbers: list[Scalar], device: torch.device) -> Tensor:
    if device.type == "cpu" and not isinstance(numbers[0], Tensor):
        return torch.tensor(numbers, dtype=torch.float64, device=device)
    # Copying a list to a GPU would wait for it, and filling does not.
    return torch.stack([each if isinstance(each, Tensor) else on_device(each, device) for each in numbers])


def _join(tables: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([table.to(like.device, like.dtype) for table in tables])


def _store(places: list[tuple[dict[str, Any], str]], values: list[Scalar]) -> None:
    if isinstance(values[0], Tensor):  # In place, where a CUDA graph reads them.
        foreach_copy_([holder[key] for holder, key in places], values)
    else:
        for (holder, key), value in zip(places, values, strict=True):
            holder[key] = value
