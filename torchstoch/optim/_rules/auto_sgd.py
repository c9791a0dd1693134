"""SGD with no step size to choose."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._kernels.optim.constants import FLOOR, PULL, SQUARE_DECAY
from ..._warn import warn
from .._averaging.averager import Averager
from .._base import Closure, Entry, Group, Rule, StateDict, refuse_start_in_graph
from .._chunks import chunks, read_checksums
from .._deepspeed import Masters
from .._pytorch import eager, local_shard
from .._scalars import Scalar, count_dtype, on_device, ratio
from .._shards import ProcessGroups, local_gradient, on_any_shard, process_groups, sum_over_shards
from .._tensors import as_real, total, wide_dtype, wide_zeros
from .auto_step import Finish, Row, plan_step
from .step_finder import Finder

_BUFFERS = ("start", "lead", "square", "residual")
_PICKLED = ("_step_checksums", "_unstarted", "_built_on", "_level", "_checksums")
_TINY_LR = 0.02
_EDITED = -1.0  # A checksum that no weights have,
_UNKNOWN = -2.0  # and one that stands for any.

Sums = tuple[Tensor, list[ProcessGroups]]  # This process's sums for some rows, and the processes that share each row.


class AutoSGD(Rule, Averager):
    """SGD that finds its own step size, needs no schedule, and holds an average of its iterates.

    Each coordinate's gradient g is divided by its usual size D, as in RMSProp. As in Schedule-Free learning (Defazio
    et al. 2024), it is taken near the average x of the iterates z, which makes large steps safe::

        z ← z − lr · η · g / D        x = Σ k r² z / Σ k r²        parameters = 0.9 x + 0.1 z

    The step size η starts at 1e-4 of the size of the weights, and triples for as long as the loss falls along the way
    that they have come, which is usually about ten steps. From then on it is that of DoWG (Khaled, Mishchenko and
    Jin 2023), with r the largest root-mean-square distance of x from its start: η = r² √(mean ‖g‖² / Σ r² ‖g‖²).
    A gradient's norm is clipped to three times the recent peak, so that one outlying batch does no lasting harm.

    The parameters are close enough to x to be evaluated as they are, and `eval` swaps in x itself. A parameter
    that has been edited since the last step, as by a clamp or a mask, stays as it is, for x knows nothing of the edit.

    Each group finds its own step. The state is three copies of the parameters in at least float32, and a fourth for
    half-precision ones, so that small steps are not rounded away. A step reads nothing from a GPU. On sharded
    parameters it makes one collective, and `state_dict` and `eval` must be called on every process.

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
    _step_checksums: dict[Tensor, Scalar]  # Of each parameter as its last step left it.
    _unstarted: set[Tensor]  # Parameters that have an entry, but whose first real step is still to come.
    _unfinished: list[tuple[Sums, Finish]]  # What the last step left for the next collective.

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        return super()._initial_attributes() | {"_step_checksums": {}, "_unstarted": set(), "_unfinished": []}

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
        self._note_parameters()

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
        if isinstance(value, Tensor) and value.ndim:  # A master of DeepSpeed's has a size for each of its parameters.
            return value.to(device, count_dtype(device), copy=True)
        return float(value) if self._is_on_host(device) else on_device(value, device)

    # A step.

    @eager
    @torch.no_grad()
    def _update_groups(self) -> None:
        masters = self._masters()
        if masters is not None and masters.take_probe():
            return
        is_flattened = _is_flattened(masters)
        steps = []
        moved = []
        for group in self.param_groups:
            parameters = [each for each in group["params"] if each.grad is not None and each.numel()]
            if parameters:
                on_host = self._is_on_host(parameters[0].device) and not is_flattened
                rows = self._prepare(group, parameters, is_flattened)
                steps.append(plan_step(group, rows, self._learning_rate(group), on_host))
                moved += parameters
        groups = [[row.groups for row in step.rows] for step in steps]
        measures = self._add_up([(step.measure(), each) for step, each in zip(steps, groups, strict=True)])
        for step, measured, each in zip(steps, measures, groups, strict=True):
            if (applied := step.apply(measured)) is not None:
                self._unfinished.append(((applied[0], each), applied[1]))
        torch.autograd.graph.increment_version(moved)
        # A graph must hold a whole step.
        if self.capturable or not any(map(any, groups)):
            self._add_up([])

    def _add_up(self, tables: list[Sums]) -> list[Tensor]:
        """Return the totals of these sums over the shards. Those of the last step go along, and it is finished."""
        finishes = [finish for _, finish in self._unfinished]
        tables = [*(each for each, _ in self._unfinished), *tables]
        self._unfinished.clear()
        totals = [table for table, _ in tables]
        groups = [row for _, each in tables for row in each]
        if any(groups):
            # Single-precision terms add up exactly in double, so the order in which a collective takes them is moot.
            joined = torch.cat([table.to(totals[0].device) for table in totals]).float().to(totals[0].dtype)
            parts = sum_over_shards(joined, groups).split([*map(len, totals)])
            totals = [part.to(table.device) for part, table in zip(parts, totals, strict=True)]
        for finish, table in zip(finishes, totals, strict=False):
            finish(table)
        return totals[len(finishes) :]

    def _prepare(self, group: Group, parameters: list[Tensor], is_flattened: bool) -> list[Row]:
        """Start the parameters that are new, and return the rows of all."""
        new = [parameter for parameter in parameters if "start" not in self.state[parameter]]
        if new:
            refuse_start_in_graph()
            self._check_new(new)
            for parameter in new:
                self.state[parameter].update({name: wide_zeros(parameter) for name in _BUFFERS[:3]})
                _complete(self.state[parameter], parameter)
            self._unstarted.update(new)
        make_rows = self._segment_rows if is_flattened else self._rows
        rows = [row for parameter in parameters for row in make_rows(parameter)]
        if self._unstarted and not self._unstarted.isdisjoint(parameters):
            self._start(group, parameters, rows)
        return rows

    def _start(self, group: Group, parameters: list[Tensor], rows: list[Row]) -> None:
        """Take the weights as they are now for the start."""
        refuse_start_in_graph()
        for parameter in self._unstarted.intersection(parameters):
            self._restart_average(parameter, self.state[parameter])
        if all(each in self._unstarted or not self.state.get(each) for each in group["params"]):
            device = parameters[0].device
            squares = torch.zeros(len(rows), 1, dtype=count_dtype(device), device=device)
            for index, row in enumerate(rows):
                for chunk in chunks([row.tensors[2:3]]):
                    (start,) = chunk.columns[0]
                    # A sum in double that is rounded to single does not depend on the number of threads.
                    squares[index] += start.square().sum(dtype=squares.dtype).to(device, start.dtype)
            square = sum_over_shards(squares, [row.groups for row in rows]).sum()
            group["weight_size"] = self._new_count("size", (square / sum(row.length for row in rows)).sqrt(), device)
        # Distributed checkpointing steps with a rate of 0 on the host, perhaps before the real weights are loaded.
        lr = group["lr"]
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            self._unstarted.difference_update(parameters)

    def _tensors(self, parameter: Tensor) -> list[Tensor]:
        entry = self.state[parameter]
        gradient = local_gradient(parameter)
        gradient = gradient if gradient.layout == torch.strided else gradient.to_dense()
        tensors = [local_shard(parameter), gradient, *(local_shard(entry[name]) for name in _BUFFERS if name in entry)]
        return [*map(as_real, tensors)] if parameter.is_complex() else tensors

    def _rows(self, parameter: Tensor) -> list[Row]:
        self._step_checksums.setdefault(parameter, _UNKNOWN)
        places = (self.state[parameter], "size"), (self._step_checksums, parameter)
        return [Row(self._tensors(parameter), _real_length(parameter), *places, process_groups(parameter))]

    def _segment_rows(self, master: Tensor) -> list[Row]:
        """Return a row for each parameter in one of ZeRO's masters, so that the rule is the same as without ZeRO."""
        masters = self._masters()
        assert masters is not None
        segments, group = masters.segments(master)
        entry = self.state[master]
        if not (isinstance(entry["size"], Tensor) and entry["size"].ndim):
            entry["size"] = torch.zeros(len(segments), dtype=count_dtype(master.device), device=master.device)
        sizes = dict(enumerate(entry["size"]))
        unread = dict(enumerate(torch.empty_like(entry["size"])))  # DeepSpeed undoes any edit of the model.
        tensors = self._tensors(master)
        return [
            Row([each[part] for each in tensors], length, (sizes, index), (unread, index), (group,))
            for index, (part, length) in enumerate(segments)
            if length
        ]

    # Saving and loading.

    def _edited(self) -> set[Tensor]:
        """Return the parameters that are not as their last step left them. Every process must call this."""
        iterates = self._iterates()
        stepped = {each: float(self._step_checksums[each]) for each in iterates if each in self._step_checksums}
        pairs = zip(stepped.items(), read_checksums([iterates[parameter] for parameter in stepped]), strict=True)
        return on_any_shard({parameter: left not in (found, _UNKNOWN) for (parameter, left), found in pairs})

    @eager
    def state_dict(self) -> StateDict:
        """Return the state in PyTorch's usual form. With sharded parameters, every process must call this."""
        self._add_up([])
        saved = super().state_dict()
        edited = self._edited()
        for name, parameter in self._named(saved).items():
            if parameter in edited:  # A key of its own would keep older distributed checkpoints from loading.
                saved["state"][name] = saved["state"][name] | {"size": -saved["state"][name]["size"]}
        return self._with_swap(saved)

    def __getstate__(self) -> dict[str, Any]:
        self._add_up([])
        return super().__getstate__() | {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, entry in self._entries().items():
            _complete(entry, parameter)
        self._note_state()

    def _load(self, state_dict: StateDict, parameters: dict[Any, Tensor]) -> None:
        added = {"decoupled_weight_decay": False, "maximize": False} | Finder()._asdict()
        groups = [added | group if "radius" in group else group for group in state_dict["param_groups"]]
        super()._load(state_dict | {"param_groups": groups}, parameters)
        self._unfinished.clear()
        self._unstarted.clear()
        self._step_checksums.clear()
        for group in self.param_groups:
            entries = {each: self.state[each] for each in group["params"] if "start" in self.state.get(each, ())}
            for parameter, entry in entries.items():
                _complete(entry, parameter)
                if torch.as_tensor(entry["size"]).sum() < 0:
                    entry["size"] = -entry["size"]
                    self._step_checksums[parameter] = _EDITED
            if not group["count"]:
                self._unstarted.update(entries)
            elif entries and not group["mean_square"]:
                _migrate_first_release(group, entries)

    # The average.

    def _is_new(self) -> bool:
        return not any(group["count"] for group in self.param_groups)

    def _entries(self) -> Mapping[Tensor, Entry]:
        return {key: entry for key, entry in self.state.items() if isinstance(key, Tensor) and "lead" in entry}

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        edited = self._edited()
        iterates = self._iterates().items()
        return (
            (each, iterate if each in edited else _average(iterate, self.state[each])) for each, iterate in iterates
        )

    def _iterate_of_old_swap(self, parameter: Tensor, entry: Entry) -> Tensor:
        if "aside" in entry:
            return entry.pop("aside")
        return parameter.add(entry["lead"], alpha=1 - PULL).to(parameter.dtype)  # Distributed checkpoints left it out.

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        start = as_real(local_shard(entry["start"]).copy_(local_shard(parameter)))
        start.nan_to_num_(torch.nan, 0, 0)
        entry["lead"].zero_()
        if "residual" in entry:
            entry["residual"].zero_()


def _is_flattened(masters: Masters | None) -> bool:
    """Return whether each tensor that is stepped holds shards of many parameters, as under ZeRO."""
    if masters is not None and masters.has_split_groups():
        raise ValueError(
            "AutoSGD finds one step for each group, but DeepSpeed steps a group in parts; "
            "raise zero_optimization.sub_group_size above the number of weights that a process holds"
        )
    return masters is not None and masters.stage > 0


def _average(weight: Tensor, entry: Entry) -> Tensor:
    lead = local_shard(entry["lead"])
    weight = weight.to(lead.device)
    return (weight + local_shard(entry["residual"]) if "residual" in entry else weight).add(lead, alpha=PULL - 1)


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
    step_size = (1 + FLOOR) * mean_size * ratio(old_radius**2, float(group["gradient_sum"]) ** 0.5)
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


def _real_length(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)
