"""One step of a stage: sampling, the gradient and the update. `PCD` and `fit` both take their steps here."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .._kernels.belief_nets.interface import Offsets, Step
from .._kernels.one_thread import on_one_thread
from .._modes.clusters import Clustering
from ..nn._belief_net import JOINT
from ..optim import DampedAdam, PolyakAveraging
from ._chains import Chains
from ._fused import FusedSteps, Moves, can_fuse
from ._optimizers import best_weights, centered_rule, check_optimizer, own_average, start_training
from ._schedule import BLOCK_STEPS, Schedule, crosses
from ._source import Source
from ._stages import Batch, Comparison, Stage
from ._start import Start

_OFFSET_WEIGHT = 0.1  # That of a batch in the running means on which the rule is centered.
# The principal axes turn fast at first. Later they are observed after each quarter of the steps so far, or sooner.
_EARLY_STEPS = 512
_LONGEST_PERIOD = 512
_ROWS_FOR_AN_AXIS = 100
_DEGREES_OF_FREEDOM = 7  # Of the Student's t prior on each weight.


class Trainer:
    """Joins a stage, whose Monte Carlo gives the gradient, to an optimizer that follows it.

    Attributes:
        steps: How many have been taken.
        optimizer: The user's, or by default `PolyakAveraging(DampedAdam(...), eta)` on the schedule.
        offsets: For each learner, the running means on which a `CenteredAdam` is centered.
        clustering: Of the RBM's visible states for the data, as they were at the start.
    """

    chains: Chains
    clustering: Clustering | None = None

    def __init__(
        self, stage: Stage, schedule: Schedule, weight_decay: float, eta: float, optimizer: Optimizer | None = None
    ) -> None:
        self.stage = stage
        self.schedule = schedule
        self.weight_decay = weight_decay
        self.eta = eta
        self.backend = stage.backend
        self.parameters = stage.parameters()
        self.steps = 0
        self.offsets = [Offsets(*map(self._zeros, weights.weight.shape[::-1])) for weights in stage.weights]
        self.has_default_optimizer = optimizer is None
        self._use(optimizer)
        self._lower_limits: dict[str, Tensor] = {}
        self._fused: FusedSteps | None = None
        self._seen: list[tuple[int, int]] = []

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, device=self.backend.device, dtype=self.backend.dtype)

    def _use(self, optimizer: Optimizer | None) -> None:
        if optimizer is None:
            optimizer = PolyakAveraging(DampedAdam(self.parameters, self.schedule.lr), eta=self.eta)
        check_optimizer(optimizer, self.parameters)
        self.optimizer = optimizer
        self._rule = centered_rule(optimizer)

    # The start, and the state.

    def start(self, start: Start, source: Source, chains: int) -> None:
        """Begin at the weights as they are now, with chains that start at the data."""
        self.clustering, self._lower_limits = start
        self._build()
        visible = self.stage.lift(source.read(self.stage, source.rows.spread(chains)))
        is_multimodal = self.clustering is not None and self.clustering.is_multimodal
        self.chains = Chains(self.stage, self.stage.rbm.machine.up.sample(visible), are_jumping=is_multimodal)

    @torch.no_grad()
    def restart(self, weights: list[Tensor], source: Source) -> None:
        """Go on from these `weights`, with a new default optimizer and new chains."""
        for tensor, value in zip(self.parameters, weights, strict=True):
            tensor.copy_(value)
        for offsets in self.offsets:
            for offset in offsets:
                offset.nan_to_num_(0.0, 0.0, 0.0)
        self._use(None)
        self.start(Start(self.clustering, self._lower_limits), source, len(self.chains))

    def _build(self) -> None:
        start_training(self.optimizer)
        self.stage.build_learners()
        self._fused = None
        self._seen = self._versions()

    def state_dict(self) -> dict[str, Any]:
        """Return all but the weights, with this process's chains. The tensors are not copies."""
        return {
            "steps": self.steps,
            "chains": self.chains.state_dict(),
            "clustering": None if self.clustering is None else self.clustering.state_dict(),
            "lower_limits": self._lower_limits,
            "offsets": list(map(list, self.offsets)),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shapes = [[offset.shape for offset in offsets] for offsets in self.offsets]
        if [[offset.shape for offset in offsets] for offsets in state["offsets"]] != shapes:
            raise ValueError("the state of training has other shapes than this stage; it belongs to another model")
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]
        self.offsets = [Offsets(*(self.backend.cast(each).clone() for each in pair)) for pair in state["offsets"]]
        self.clustering = None if state["clustering"] is None else Clustering.read(state["clustering"])
        self._lower_limits = {name: self.backend.cast(limit) for name, limit in state["lower_limits"].items()}
        self._build()
        self.chains = Chains.read(self.stage, state["chains"])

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

    # The principal axes along which the rule is damped.

    def needs_observation(self, count: int) -> bool:
        """Say whether `observe` is due before the next `count` steps."""
        if not isinstance(self._rule, DampedAdam):
            return False
        period = BLOCK_STEPS if self.steps < _EARLY_STEPS else min(2 ** self.steps.bit_length() // 8, _LONGEST_PERIOD)
        is_blind = not self._rule._is_observed(self.parameters[0])
        return is_blind or crosses(range(self.steps - 1, self.steps + count - 1), period)

    @on_one_thread()
    def observe(self, batch: Batch) -> None:
        assert isinstance(self._rule, DampedAdam)
        self.catch_up()
        held = set(self._rule._parameters())
        for weights, sides in zip(self.stage.weights, self.stage.activities(batch), strict=True):
            if weights.weight not in held:
                continue
            # A decay toward 0 would undo the pre-training of the directed layers, where no long row marks a cluster.
            is_joint = self.stage.name == JOINT
            if is_joint and not self._rule._is_observed(weights.weight):
                self._rule._spare_all(weights.weight)
            self._rule.observe(weights.weight, *sides, **({} if is_joint else self._spared()))

    def _spared(self) -> dict[str, Any]:
        """Return what the penalty may spare. That frees parameters, which would memorise the rows if those were few.

        Over n rows, a decay λ is a prior of variance 1 / nλ. Only the rows that were clustered are counted, so a decay
        that is there to keep the chains mixing on large data stays nearly an L2 penalty.
        """
        if self.clustering is None:
            return {"spared_axes": 0}
        counts = self.clustering.clusters.counts
        rows = int(counts.sum())
        size = math.sqrt(_DEGREES_OF_FREEDOM / (rows * self.weight_decay)) if self.weight_decay else None
        return {"spared_axes": max(len(counts) - 1, rows // _ROWS_FOR_AN_AXIS), "spared_size": size}

    # The three parts of a step.

    def sample(self, batch: Batch) -> list[Comparison]:
        """Advance the chains, and draw all that the gradient needs."""
        return list(self._compare(batch, self._next_moves()))

    def _next_moves(self) -> Moves:
        return Moves(self.schedule.sweeps_at(self.steps), self.schedule.draws_at(self.steps), self.chains.are_jumping)

    def _compare(self, batch: Batch, moves: Moves) -> Iterator[Comparison]:
        if moves.has_jump:
            self.chains.jump(self.stage, self.stage.lift(batch))
        return self.stage.comparisons(batch, partial(self.chains.advance, self.stage, moves.sweeps), moves.draws)

    def backward(self, comparisons: list[Comparison]) -> None:
        """Add the gradient to each parameter's `.grad`."""
        stage = self.stage
        rule = self._rule
        own_parameters = dict(stage.units.named_parameters())
        for comparison in comparisons:
            index = comparison.learner
            weights = stage.weights[index]
            gradient = stage.learners[index].gradient(stage.contrast(comparison), self.weight_decay)
            if isinstance(rule, DampedAdam) and rule._is_observed(weights.weight):
                gradient.weights.weight.sub_(rule.state[weights.weight]["anchor"], alpha=self.weight_decay)
            for parameter, slope in zip(weights, gradient.weights, strict=True):
                _accumulate(parameter, slope)
            for name, slope in gradient.units.items():
                _accumulate(own_parameters[name], slope)
            if rule is not None:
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
        (self._rule if self.has_default_optimizer and self._rule is not None else self.optimizer).step()
        self.clear_gradient()
        with torch.no_grad():
            for name, limit in self._lower_limits.items():
                stage.units.get_parameter(name).clamp_(min=limit)
        stage.refresh()
        self._count_step()

    def clear_gradient(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _offset_weight(self) -> float:
        return max(_OFFSET_WEIGHT, 1 / (self.steps + 1))

    def _set_lr(self) -> None:
        if self.has_default_optimizer:
            self.optimizer.param_groups[0]["lr"] = self.schedule.lr_at(self.steps)

    def _count_step(self) -> None:
        self.steps += 1
        self._seen = self._versions()

    # All three at once.

    def step(self, batch: Batch) -> None:
        """Take one step on these data, in fused kernels where the back end and the optimizer allow it."""
        self.catch_up()
        self.clear_gradient()
        if not can_fuse(self.stage, self._rule, self.parameters):
            self.backward(self.sample(batch))
            self.update()
            return
        self._set_lr()
        if self.has_default_optimizer:
            self._fused_step(batch)
        else:  # As a closure, the step is seen by wrappers, hooks and schedulers. With no `.grad` they add none.
            self.optimizer.step(lambda: self._fused_step(batch))
        self._count_step()

    def _fused_step(self, batch: Batch) -> Any:
        step = self._next_step()
        self._fused_steps().one(batch, self._next_moves(), step)
        increment_version(self.parameters)

    def run_block(self, source: Source, batches: Tensor) -> None:
        """Take a step on each row of indices into the data, and end the block. Graphs replay it where they can."""
        rows = source.rows
        self.catch_up()
        is_resident = rows.known is None and rows.table.device == self.backend.device
        if is_resident and self.has_default_optimizer and can_fuse(self.stage, self._rule, self.parameters):
            moves = []
            steps = []
            for _ in batches:
                self._set_lr()
                moves.append(self._next_moves())
                steps.append(self._next_step())
                self.steps += 1
            self._fused_steps().block(source, batches, moves, steps)
            increment_version(self.parameters)
            self._seen = self._versions()
        else:
            for picks in batches:
                self.step(source.read(self.stage, picks, self.chains, advances=True))
        self.end_block()

    def _next_step(self) -> Step:
        """Count a step of the rule, and return its settings."""
        rule = self._rule
        assert rule is not None
        group = rule.param_groups[0]
        square_weights = [rule._count_step(parameter, group) for parameter in self.parameters]
        weight_decay = self.weight_decay + group["weight_decay"]
        return Step(float(group["lr"]), square_weights[0], self._offset_weight(), weight_decay, group["eps"])

    def _fused_steps(self) -> FusedSteps:
        assert self._rule is not None
        if self._fused is None or not self._fused.serves(self._rule):
            self._fused = FusedSteps(self.stage, self._rule, self.offsets, self._lower_limits, self._compare)
        return self._fused

    # The average.

    def end_block(self) -> None:
        """Add the iterate to the default average. A user's wrapper has been adding at each step."""
        self.stage.constrain(self.offsets)
        self.catch_up()
        if self.has_default_optimizer and isinstance(self.optimizer, PolyakAveraging):
            self.optimizer.update_average()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the model holds the optimizer's average, if it keeps one, and is whole."""
        try:
            is_own = self.has_default_optimizer
            with own_average(self.optimizer) if is_own else best_weights(self.optimizer, self.parameters):
                self.stage.complete(self.clustering)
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
