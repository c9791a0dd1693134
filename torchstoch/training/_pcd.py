"""Persistent contrastive divergence, one step at a time."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from .._checks import check_choice, check_count, check_number
from .._data.rows import Rows
from .._processes import ProcessGroup
from .._seeds import derive_seed, resolve_seed
from .._storage.migrations.training_states import migrate_pcd_state
from .._transfers import fetch
from .._warn import warn
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT, layer_stage
from ._correction import warn_of_modes
from ._distributed import common_backend, share_weights
from ._divergence import Safeguard
from ._edits import EditWatch
from ._finish import finish
from ._inputs import check_trainable, training_rows
from ._loop import CHECK_STEPS
from ._monitor import Probe
from ._optimizers import best_weights, class_names
from ._recent import RecentRows
from ._schedule import BLOCK_STEPS, Schedule
from ._settings import ETA, JOINT_LR, LEAST_WEIGHT_DECAY, LR, default_lr, default_weight_decay, refuse_with_optimizer
from ._source import Source
from ._stages import Batch, Comparison, build_stage, stage_names
from ._start import Start, start_stage
from ._trainer import Trainer

_VERSION = 2


@dataclass(frozen=True)
class Samples:
    """What `PCD.sample` drew, in the back end's own format."""

    comparisons: list[Comparison]


class PCD:
    """One step of `fit`, for a loop of your own: persistent contrastive divergence (Tieleman 2008).

    `step` is `sample`, `backward` and `update` in one. With the default optimizer, a `DampedAdam` or a `CenteredAdam`,
    the compiled back ends fuse the last two. The model holds the iterate, and within `averaged()` the average.

    Args:
        model: An RBM or a DBN, already on its device.
        optimizer: Any optimizer of the model's parameters, wrapped or not. The default is that of `fit`.
        stage: For a DBN, "layer 1", "layer 2" and so on, or "joint". By default it is the first that the net has not
            had, or else the last, so one new `PCD` after another takes a net through them all.
        steps: How many steps there will be. The schedule is then that of `fit`, which ends at a better model.
            Without it the learning rate falls as 1 / √steps, and training can stop at any time.
        gibbs_steps: Sweeps of the chains a step; by default rising from 1 toward 9.
        chains: The persistent chains of this process; by default as many as the first batch has rows.
        posterior_draws: As for `fit`.
        lr: The largest learning rate of the default optimizer; by default that of `fit` for the first batch's size.
        weight_decay: The L2 penalty that is added to the gradient of the weights; by default 1e-4, or after `start`
            that of `fit` for so many rows.
        eta: The memory of the default average, as for `fit`.
        seed: For a repeatable run; by default one is drawn from PyTorch's global generator.
        backend: As for `RBM.gibbs`.
        distributed: Under `torchrun`, or in any process group, start from rank 0's weights and average the gradient
            over the processes. Each must make the same calls, with batches of its own.

    Attributes:
        stage: The name of the stage that is being trained.

    Example:
        >>> rbm = RBM(8, 4)
        >>> trainer = PCD(rbm, seed=0)
        >>> for _ in range(50):
        ...     trainer.step(torch.eye(8))
        >>> with trainer.averaged():
        ...     rbm.free_energy(torch.eye(8)).shape
        torch.Size([8])
    """

    def __init__(
        self,
        model: RBM | DBN,
        optimizer: Optimizer | None = None,
        *,
        stage: str | None = None,
        steps: int | None = None,
        gibbs_steps: int | None = None,
        chains: int | None = None,
        posterior_draws: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        eta: float | None = None,
        seed: int | None = None,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        check_trainable(model)
        if model._plan != RBM._plan:
            raise ValueError(f"model is a {model._kind}, which does not learn by contrastive divergence; use fit")
        processes = ProcessGroup.join(model._like.device) if distributed else ProcessGroup()
        engine = common_backend(processes, model, backend)
        if optimizer is not None:
            refuse_with_optimizer(lr=lr, eta=eta)
        elif model._like.dtype != engine.dtype:
            raise ValueError(
                f"model is in {model._like.dtype}, which would round most steps away; call model.float(), or use fit"
            )
        steps = None if steps is None else check_count("steps", steps)
        gibbs_steps = None if gibbs_steps is None else check_count("gibbs_steps", gibbs_steps)
        draws = None if posterior_draws is None else check_count("posterior_draws", posterior_draws)
        self._chains = None if chains is None else check_count("chains", chains)
        self._lr = None if lr is None else check_number("lr", lr, above=0)
        self._is_decay_given = weight_decay is not None
        weight_decay = (
            LEAST_WEIGHT_DECAY if weight_decay is None else check_number("weight_decay", weight_decay, at_least=0)
        )
        eta = ETA if eta is None else check_number("eta", eta, at_least=1)

        engine.processes = processes
        share_weights(engine.processes, model)
        self._seed = engine.processes.from_leader(lambda: resolve_seed(seed))
        self.stage = _choose_stage(model, stage)
        self._model = model
        self._backend = engine
        self._tensors = [(tensor, tensor.shape, tensor.dtype, tensor.device) for tensor in model.parameters()]
        self._stage = build_stage(self.stage, model, engine)
        self._trainer = Trainer(self._stage, Schedule(steps, LR, gibbs_steps, draws), weight_decay, eta, optimizer)
        self._trainer.clear_gradient()
        self._edits = EditWatch(self._trainer.parameters)
        self._recent = RecentRows(self._stage)
        self._allow_optimizer_step: Callable[[], Any] | None = None
        self._start_state: Start | None = None
        self._has_chains = False
        self._is_averaged = False
        self._draws = 0
        self._latest: Samples | None = None

    @property
    def steps_taken(self) -> int:
        """The number of updates so far."""
        return self._trainer.steps

    def start(self, data: Any, labels: Any = None, *, mask: Any = None) -> None:
        """Set a new model's biases, and the default weight decay, from all the `data`, as `fit` does.

        Without this call the first batch sets the biases. `labels` and `mask` are as for `fit`.
        """
        if self._has_chains or self._start_state is not None:
            raise ValueError("start must come before the first step, and only once")
        rows = training_rows(self._model, data, labels, mask)
        self._start_state = self._start(rows)
        if not self._is_decay_given:
            count = sum(self._backend.processes.gather(rows.count))
            self._trainer.weight_decay = default_weight_decay(self._model, count)

    def step(self, batch: Any, labels: Any = None, *, mask: Any = None) -> None:
        """Take one step on `batch`, of shape (rows, ...). It, its `labels` and its `mask` are as for `fit`.

        Whatever `.grad` holds, such as the gradient of a penalty of your own, is added to the step's and cleared.

        Raises:
            FloatingPointError: If training has diverged, which is looked for now and then. With the default learning
                rate it goes back to the last sound weights in place of that, and on at half the rate.
        """
        if self._has_gradient():
            self.backward(self.sample(batch, labels, mask=mask))
            self.update()
            return
        states = self._read(batch, labels, mask)
        self._end_guard()
        self._trainer.step(states)
        self._finish_step()

    def sample(self, batch: Any, labels: Any = None, *, mask: Any = None) -> Samples:
        """Advance the chains, and return the states that `backward` needs. The arguments are as for `step`."""
        self._latest = Samples(self._trainer.sample(self._read(batch, labels, mask)))
        return self._latest

    def backward(self, samples: Samples) -> None:
        """Add to each `.grad` the gradient of the mean negative log-likelihood, as `samples` estimate it."""
        if samples is not self._latest or samples is None:
            raise ValueError("samples must be what the latest call of sample returned, with no update since")
        self._trainer.backward(samples.comparisons)
        if self._allow_optimizer_step is None:
            guard = self._trainer.optimizer.register_step_pre_hook(_refuse_step)
            self._allow_optimizer_step = weakref.finalize(self, guard.remove)

    def update(self) -> None:
        """Step the optimizer along each parameter's `.grad`, and clear that. It replaces `optimizer.step()`."""
        self._check_ready()
        if not self._has_chains or not self._has_gradient():
            raise ValueError("there is no gradient to follow; call backward(sample(batch)) before update")
        self._end_guard()
        self._trainer.update()
        self._finish_step()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the model holds the average of the iterates, if the optimizer keeps one."""
        if not self.steps_taken or self._is_averaged:
            yield
            return
        self._is_averaged = True
        try:
            # An optimizer may also average the weights that the stage ties, and would take a change for the user's.
            trained = set(self._trainer.parameters)
            others = [parameter for parameter in self._model.parameters() if parameter not in trained]
            with best_weights(self._trainer.optimizer, self._trainer.parameters), _restored(others):
                self._stage.complete(self._trainer.clustering)
                yield
        finally:
            self._is_averaged = False
            self._stage.complete(self._trainer.clustering)

    @torch.no_grad()
    def finish(self, data: Any = None, labels: Any = None, *, mask: Any = None, progress: bool = True) -> None:
        """Leave the model at the average, with its modes in the data's shares, as `fit` does.

        Any later steps go on from there. If a bias is frozen, the shares stay as they are.

        Args:
            data: The rows whose shares the modes get; by default the last 4,096 of the batches. A saved state holds
                no rows, so give them if there have been few steps since `load_state_dict`.
            labels: As for `fit`.
            mask: As for `fit`.
            progress: Show a bar for work that takes over a second.

        Raises:
            FloatingPointError: If training has diverged under a learning rate or an optimizer of your own.
        """
        rows = self._recent.rows() if data is None else training_rows(self._model, data, labels, mask)
        trainer = self._trainer
        with self.averaged():
            is_sound = not self.steps_taken or self._is_sound(rows)
            average = [parameter.clone() for parameter in trainer.parameters]
        torch._foreach_copy_(trainer.parameters, average if is_sound else self._safeguard.weights)
        if not self._has_chains:
            return
        self._stage.complete(trainer.clustering)
        trainer.catch_up()
        is_free = all(bias is not None and bias.requires_grad for bias in self._stage.weights[0][1:])
        if rows is None:
            warn("finish has no rows by which to set the shares of the model's modes; pass it the data")
        elif self._stage.is_top and is_free:
            self._reseed("finish")
            stage = build_stage(self.stage, self._model, self._backend)
            _, trainer.clustering, weighing = finish(stage, trainer, Source(rows), None, progress)
            if weighing is not None:
                warn_of_modes(weighing)

    def state_dict(self) -> dict[str, Any]:
        """Return this process's chains, the optimizer's state and the place in the schedule, but not the weights."""
        self._check_not_averaged()
        if not self._has_chains:
            raise ValueError("there is no state before the first step; take one first")
        state = {
            "version": _VERSION,
            "stage": self.stage,
            "seed": self._seed,
            "draws": self._draws,
            "schedule": asdict(self._trainer.schedule),
            "weight_decay": self._trainer.weight_decay,
            "optimizer": class_names(self._trainer.optimizer),
            "trainer": self._trainer.state_dict(),
            "safeguard": self._safeguard.state_dict(),
        }
        return fetch(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, with its settings, exactly as that run would have. Load the model's weights too."""
        if state.get("version") not in range(1, _VERSION + 1):
            raise ValueError("state is not from PCD.state_dict, or is from a later release; upgrade torchstoch")
        trainer = self._trainer
        if state["version"] == 1:
            state = migrate_pcd_state(state, trainer.has_default_optimizer)
        if state["stage"] != self.stage:
            raise ValueError(f"state is of stage {state['stage']!r}; build this PCD with stage={state['stage']!r}")
        if state["optimizer"] != (own := class_names(trainer.optimizer)):
            raise ValueError(f"state is from {state['optimizer']}, and this optimizer is {own}; build it as it was")
        trainer.load_state_dict(state["trainer"])
        trainer.schedule = Schedule(**state["schedule"])
        trainer.weight_decay = state["weight_decay"]
        self._seed = state["seed"]
        self._draws = state["draws"]
        self._watch()
        self._safeguard.load_state_dict(state["safeguard"])

    def _reseed(self, *labels: str | int) -> None:
        self._backend.reseed(derive_seed(self._seed, self.stage, self._backend.processes.rank, *labels))

    def _start(self, rows: Rows) -> Start:
        self._reseed("start")
        return start_stage(self._stage, rows)

    def _watch(self) -> None:
        self._safeguard = Safeguard(
            self._trainer, self._trainer.has_default_optimizer and not self._lr, "the learning rate"
        )
        self._has_chains = True

    def _start_chains(self, rows: Rows) -> None:
        trainer = self._trainer
        if self._start_state is None:
            self._warn_of_scales(rows)
            self._start_state = self._start(rows)
        batch_size = sum(self._backend.processes.gather(len(rows)))
        lr = self._lr or default_lr(batch_size, JOINT_LR if self.stage == JOINT else LR)
        trainer.schedule = replace(trainer.schedule, lr=lr)
        is_reused = hasattr(trainer.optimizer, "averaged") and trainer.optimizer.state
        if is_reused and not self._model._has_trained(self.stage):
            warn(
                f"optimizer's average includes weights from before stage {self.stage!r} began, which will spoil the "
                "averaged model; build a new optimizer for each stage"
            )
        self._reseed("chains")
        trainer.start(self._start_state, Source(rows), self._chains or len(rows))
        self._watch()

    def _read(self, given: Any, labels: Any, mask: Any) -> Batch:
        self._check_ready()
        model = self._model
        trainer = self._trainer
        states = None
        if self._has_chains:
            self._reseed(self._draws)
            if labels is None and mask is None and not model.classes:
                states = self._backend.read_if_sound(given, model.n_visible, model._units)
        if states is not None:
            self._catch_up()
            batch = Batch(states)
        else:
            rows = training_rows(model, given, labels, mask, "batch")
            if not self._has_chains:
                self._start_chains(rows)
                self._reseed(self._draws)
            self._catch_up()
            batch = Source(rows).read(self._stage, torch.arange(len(rows), device=rows.table.device), trainer.chains)
        self._draws += 1
        self._recent.add(batch)
        if trainer.needs_observation(1):
            trainer.observe(batch)
        return batch

    def _catch_up(self) -> None:
        self._trainer.catch_up()
        if self._edits.has_changed():
            self._stage.refresh()
            self._edits.remember()

    def _warn_of_scales(self, rows: Rows) -> None:
        model = self._model
        is_new = not (model._has_trained(layer_stage(0)) or model._has_trained(JOINT))
        if is_new and any(not parameter.any() for parameter in model._units.parameters()):
            warn(
                f"the scales of the real-valued columns are being set from the first batch's {len(rows)} rows, and "
                "later values far outside them would spoil the model; call start(data) before the first step"
            )

    def _has_gradient(self) -> bool:
        return any(parameter.grad is not None for parameter in self._trainer.parameters)

    def _end_guard(self) -> None:
        if self._allow_optimizer_step is not None:
            self._allow_optimizer_step()
            self._allow_optimizer_step = None

    def _finish_step(self) -> None:
        schedule = self._trainer.schedule
        self._latest = None
        if self.steps_taken % BLOCK_STEPS == 0 or self.steps_taken == schedule.steps:
            self._trainer.end_block()
        if self.steps_taken % CHECK_STEPS == 0 or self.steps_taken == schedule.steps:
            rows = self._recent.rows(batches=1)
            if rows is not None and not self._is_sound(rows):
                self._safeguard.retreat(Source(rows))
                self._trainer.end_block()
        self._stage.complete(self._trainer.clustering)
        self._edits.remember()

    def _check_not_averaged(self) -> None:
        if self._is_averaged:
            raise RuntimeError("the model holds its average; leave the block of averaged() first")

    def _check_ready(self) -> None:
        self._check_not_averaged()
        if self.steps_taken == self._trainer.schedule.steps:
            raise ValueError(f"all of steps={self.steps_taken} have been taken; ask for more, or leave steps out")
        current = list(self._model.parameters())
        is_same = len(current) == len(self._tensors) and all(
            now is tensor and (now.shape, now.dtype, now.device) == (shape, dtype, device)
            for now, (tensor, shape, dtype, device) in zip(current, self._tensors, strict=True)
        )
        if not is_same:
            raise ValueError(
                "model's parameters have been replaced, resized or moved since PCD was built; build it again"
            )

    def _is_sound(self, rows: Rows | None) -> bool:
        if rows is None:
            return True
        return self._safeguard.accepts(Probe.draw(self._trainer, Source(rows), self._seed).scores(self._stage).rbm)


def _refuse_step(*_: Any) -> None:
    raise RuntimeError(
        "optimizer.step() would bypass the schedule, the average and the tied weights of PCD; "
        "call the trainer's update() in its place"
    )


@contextmanager
def _restored(parameters: list[Any]) -> Iterator[None]:
    values = [parameter.detach().clone() for parameter in parameters]
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, value in zip(parameters, values, strict=True):
                parameter.copy_(value)


def _choose_stage(model: RBM | DBN, stage: str | None) -> str:
    names = stage_names(model)
    if stage is None:
        untrained = [] if model._has_trained(JOINT) else [name for name in names if not model._has_trained(name)]
        return untrained[0] if untrained else names[-1]
    check_choice("stage", stage, tuple(names))
    if stage != JOINT and model._has_trained(JOINT):
        raise ValueError(
            f"stage={stage!r} would undo this net's joint training; use stage='joint', or call reset_parameters()"
        )
    return stage
