"""One step of a stage: sampling, the gradient and the update. `PCD` and `fit` both take their steps here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Offsets, States, Step, UnitParameter
from .._modes.clusters import Clustering
from .._modes.jumps import Jumps
from .._units import Weights
from ..optim import CenteredAdam, PolyakAveraging
from ._optimizers import best_weights, centered_rule, check_optimizer, start_training
from ._replay import Moves, ReplayedSteps
from ._schedule import Schedule
from ._stages import Comparison, Stage


class Trainer:
    """Joins a stage, whose Monte Carlo gives the gradient, to an optimizer that follows it.

    Attributes:
        steps: How many have been taken.
        optimizer: The user's, or by default `PolyakAveraging(CenteredAdam(...))` on the schedule.
        offsets: For each learner, the running means on which a `CenteredAdam` is centered.
    """

    optimizer: Optimizer

    def __init__(self, stage: Stage, schedule: Schedule, weight_decay: float) -> None:
        self.stage = stage
        self.schedule = schedule
        self.weight_decay = weight_decay
        self.backend = stage.backend
        self.parameters = stage.parameters()
        self.steps = 0
        self.offsets = [Offsets(*map(self._zeros, weights.weight.shape[::-1])) for weights in stage.weights]
        self._squares: list[Weights] = []
        self._bound: list[Tensor] = []
        self._replayed: ReplayedSteps | None = None
        self._seen: list[tuple[int, int]] = []

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, device=self.backend.device, dtype=self.backend.dtype)

    def use_default_optimizer(self, eta: float) -> None:
        constants = self.schedule.constants
        rule = CenteredAdam(self.parameters, self.schedule.lr, beta=constants.square_decay, eps=constants.eps)
        self.use_optimizer(PolyakAveraging(rule, eta=eta))
        self._is_default = True

    def use_optimizer(self, optimizer: Optimizer) -> None:
        check_optimizer(optimizer, self.parameters)
        self.optimizer = optimizer
        self._rule = centered_rule(optimizer)
        self._is_default = False

    # The start, and the state.

    def start(self, rows: Rows, chains: int) -> None:
        """Begin at the weights as they are now, with chains that start at the data."""
        self._build()
        self.stage.start_chains(rows, chains)
        self.stage.jumps = Jumps(self.backend, len(self.stage.weights[0].bias))
        if self.stage.clustering is not None and not self.stage.clustering.has_gaps:
            self.stage.jumps.acceptance.zero_()

    def _build(self) -> None:
        start_training(self.optimizer)
        self.stage.build_learners()
        self._bound = []
        self._seen = self._versions()

    def state_dict(self) -> dict[str, Any]:
        """Return all but the weights, with this process's chains."""
        stage = self.stage
        return {
            "steps": self.steps,
            "chains": self.backend.to_tensor(stage.chains, len(stage.weights[0].bias)).bool().cpu(),
            "modes": None if stage.clustering is None else [stage.clustering.state_dict(), stage.jumps.state_dict()],
            "lower_limits": {name: limit.cpu() for name, limit in stage.lower_limits.items()},
            "offsets": [[offset.to("cpu", copy=True) for offset in offsets] for offsets in self.offsets],
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stage = self.stage
        shapes = [[offset.shape for offset in offsets] for offsets in self.offsets]
        saved_shapes = [[offset.shape for offset in offsets] for offsets in state["offsets"]]
        if saved_shapes != shapes or state["chains"].shape[1:] != stage.weights[0].bias.shape:
            raise ValueError("the state of training has other shapes than this stage; it belongs to another model")
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]
        self.offsets = [Offsets(*(self.backend.cast(each).clone() for each in pair)) for pair in state["offsets"]]
        stage.lower_limits = {name: self.backend.cast(limit) for name, limit in state["lower_limits"].items()}
        self._build()
        stage.chains = self.backend.draw(state["chains"])
        stage.jumps = Jumps(self.backend, len(stage.weights[0].bias))
        if state["modes"] is not None:
            clustering, jumps = state["modes"]
            stage.clustering = Clustering.read(clustering)
            stage.jumps.load_state_dict(jumps)

    def _versions(self) -> list[tuple[int, int]]:
        return [(parameter.data_ptr(), parameter._version) for parameter in self.parameters]

    def catch_up(self) -> None:
        """Make the learners see any change that was made to the weights from outside."""
        versions = self._versions()
        if versions == self._seen:
            return
        if [address for address, _ in versions] == [address for address, _ in self._seen]:
            self.stage.refresh()
            self._seen = versions
        else:
            self._build()

    # The three parts of a step.

    def sample(self, data: States, labels: Tensor | None = None) -> list[Comparison]:
        """Advance the chains, and draw all that the gradient needs."""
        return list(self._comparisons(data, self._next_moves(), labels))

    def _next_moves(self) -> Moves:
        return Moves(self.schedule.sweeps_at(self.steps), self._is_jump_due())

    def _is_jump_due(self) -> bool:
        """On a CPU a jump costs several steps, so without gaps it is only tried now and then until it is accepted."""
        clustering = self.stage.clustering
        if clustering is None or clustering.has_gaps:
            return clustering is not None
        constants = self.schedule.constants
        jumps, remainder = divmod(self.steps + 1, constants.jump_steps)
        if remainder or self.backend.device.type != "cpu":  # Elsewhere a look at the acceptance would stall the device.
            return not remainder
        if jumps % constants.trial_jumps == 0:
            return True
        return self.backend.processes.mean(float(self.stage.jumps.acceptance)) > constants.useful_acceptance

    def _comparisons(self, data: States, moves: Moves, labels: Tensor | None) -> Iterator[Comparison]:
        if moves.has_jump:
            self.stage.jump(data, labels)
        return self.stage.comparisons(data, moves.sweeps, labels)

    def backward(self, comparisons: list[Comparison]) -> None:
        """Add the gradient to each parameter's `.grad`."""
        stage = self.stage
        own_parameters = dict(stage.units.named_parameters())
        for comparison in comparisons:
            index = comparison.learner
            gradient = stage.learners[index].gradient(stage.contrast(comparison), self.weight_decay)
            for parameter, slope in zip(stage.weights[index], gradient.weights, strict=True):
                _accumulate(parameter, slope)
            for name, slope in gradient.units.items():
                _accumulate(own_parameters[name], slope)
            if self._rule is not None:
                for offset, mean in zip(self.offsets[index], gradient.means, strict=True):
                    offset.lerp_(mean, self._offset_weight())

    def update(self) -> None:
        """Step the optimizer along the gradient, and clear that."""
        stage = self.stage
        if self._rule is not None:
            for (weight, bias, input_bias), offsets in zip(stage.weights, self.offsets, strict=True):
                other_side = () if input_bias is None else (input_bias, offsets.outputs)
                self._rule.center(weight, bias, offsets.inputs, *other_side)
        self._set_lr()
        (self._rule if self._is_default and self._rule is not None else self.optimizer).step()
        self.clear_gradient()
        with torch.no_grad():
            for name, limit in stage.lower_limits.items():
                stage.units.get_parameter(name).clamp_(min=limit)
        stage.refresh()
        self._count_step()

    def clear_gradient(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _offset_weight(self) -> float:
        return max(self.schedule.constants.offset_weight, 1 / (self.steps + 1))

    def _set_lr(self) -> None:
        if self._is_default:
            self.optimizer.param_groups[0]["lr"] = self.schedule.lr_at(self.steps)

    def _count_step(self) -> None:
        self.steps += 1
        self._seen = self._versions()

    # All three at once.

    def step(self, data: States, labels: Tensor | None = None) -> None:
        """Take one step on these data, in fused kernels where the back end and the optimizer allow it."""
        self.catch_up()
        self.clear_gradient()
        if not self._can_fuse():
            self.backward(self.sample(data, labels))
            self.update()
            return
        self._set_lr()
        if self._is_default:
            self._fused_step(data, labels)
        else:  # As a closure, the step is seen by wrappers, hooks and schedulers. With no `.grad` they add none.
            self.optimizer.step(lambda: self._fused_step(data, labels))
        self._count_step()

    def run_block(self, rows: Rows, batches: Sequence[Tensor]) -> None:
        """Take a step on each batch of indices into `rows`, and end the block. Graphs replay it where they can."""
        stage = self.stage
        self.catch_up()
        is_resident = rows.known is None and rows.table.device == self.backend.device
        if is_resident and self._is_default and self._can_fuse():
            moves = []
            steps = []
            for _ in batches:
                self._set_lr()
                moves.append(self._next_moves())
                steps.append(self._next_step())
                self.steps += 1
            (self._fused_block if self._replayed is None else self._replayed.block)(rows, batches, moves, steps)
            increment_version(self.parameters)
            self._seen = self._versions()
        else:
            for picks in batches:
                self.step(stage.read(rows, picks, advances=True), stage.labels(rows, picks))
        self.end_block()

    def _fused_block(self, rows: Rows, batches: Sequence[Tensor], moves: list[Moves], steps: list[Step]) -> None:
        """Read many batches at once. Between kernels the interpreter runs alone, and from cold caches."""
        stage = self.stage
        size = len(batches[0])
        together = max(1, rows.chunk_rows // size)
        for index, (step_moves, step) in enumerate(zip(moves, steps, strict=True)):
            if index % together == 0:
                picks = torch.cat(tuple(batches[index : index + together]))
                data = stage.read(rows, picks)
                labels = stage.labels(rows, picks)
            part = slice(index % together * size, (index % together + 1) * size)
            self._descend(data[part], step_moves, step, None if labels is None else labels[part])

    def _can_fuse(self) -> bool:
        rule = self._rule
        if not (self.backend.is_fused and type(rule) is CenteredAdam and len(rule.param_groups) == 1):
            return False
        if not (self.backend.fuses_units or next(self.stage.units.parameters(), None) is None):
            return False
        dtype = self.backend.dtype
        return all(each.requires_grad and each.is_contiguous() and each.dtype == dtype for each in self.parameters)

    def _fused_step(self, data: States, labels: Tensor | None) -> Any:
        step = self._next_step()
        descend = self._descend if self._replayed is None else self._replayed.one
        descend(data, self._next_moves(), step, labels)
        increment_version(self.parameters)

    def _next_step(self) -> Step:
        """Count a step of the rule, and return its settings."""
        rule = self._rule
        assert rule is not None
        group = rule.param_groups[0]
        square_weights = [rule._count_step(parameter, group) for parameter in self.parameters]
        squares = [rule.state[parameter]["square"] for parameter in self.parameters]
        if [*map(id, squares)] != [*map(id, self._bound)]:
            self._bind(squares)
        return Step(
            lr=float(group["lr"]),
            square_weight=square_weights[0],
            offset_weight=self._offset_weight(),
            weight_decay=self.weight_decay + group["weight_decay"],
            eps=group["eps"],
        )

    def _bind(self, squares: list[Tensor]) -> None:
        """Group the rule's state by learner. A back end may record its step for just these tensors."""
        stage = self.stage
        self._bound = squares
        remaining = iter(squares)
        self._squares = [
            Weights(*(next(remaining) for tensor in weights if tensor is not None)) for weights in stage.weights
        ]
        own = {
            name: UnitParameter(value, next(remaining), stage.lower_limits.get(name))
            for name, value in stage.units.named_parameters()
        }
        if own:
            stage.rbm.follow_units(own)
        replayer = self.backend.replayer()
        self._replayed = None if replayer is None else ReplayedSteps(stage, self._descend, replayer)

    def _descend(self, data: States, moves: Moves, step: Step | Tensor, labels: Tensor | None) -> None:
        stage = self.stage
        for comparison in self._comparisons(data, moves, labels):
            index = comparison.learner
            stage.learners[index].descend(stage.contrast(comparison), self._squares[index], self.offsets[index], step)

    # The average.

    def end_block(self) -> None:
        """Add the iterate to the default average. A user's wrapper has been adding at each step."""
        self.stage.units.constrain(self.stage.weights[0], *self.offsets[0])
        self.catch_up()
        if self._is_default and isinstance(self.optimizer, PolyakAveraging):
            self.optimizer.update_average()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the model holds the optimizer's average, if it keeps one, and is whole."""
        try:
            with best_weights(self.optimizer, self.parameters):
                self.stage.complete()
                yield
        finally:
            self.catch_up()


def _accumulate(parameter: Tensor | None, slope: Tensor | None) -> None:
    if parameter is None or slope is None or not parameter.requires_grad:
        return
    if parameter.grad is not None:
        parameter.grad += slope
    elif slope.dtype == parameter.dtype and slope.stride() == parameter.stride():
        parameter.grad = slope
    else:
        parameter.grad = torch.empty_like(parameter).copy_(slope)
