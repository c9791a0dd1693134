"""Choosing the weight decay on held-out rows, in one short run of the first layer that adapts it as it goes.

Let S be the mean of h vᵀ over some rows, and R the part of the weights that is penalised. Where training comes to rest,
the gradient of the training rows' likelihood is λR, so that of the held-out rows' is λR − (S_training − S_held-out). A
change of λ moves the weights along D, which is R over the curvature. So the held-out likelihood is at its best when
λ = ⟨D, S_training − S_held-out⟩ / ⟨D, R⟩. That is MacKay's (1992) update of a prior's precision, with the effective
number of weights measured on held-out rows. The model's own term cancels, so it needs no partition function.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from .._kernels.one_thread import on_one_thread
from .._progress import Bar
from .._seeds import derive_generator, derive_seed
from ..nn import DBN, RBM
from ..nn._belief_net import layer_stage
from ._divergence import Safeguard
from ._loop import Loop
from ._optimizers import centered_rule
from ._schedule import Blocks, Schedule
from ._settings import Settings
from ._source import Source
from ._stages import build_stage, working_copy
from ._start import start_stage
from ._trainer import Trainer

_LEAST_ROWS = 30
_HELD_OUT_FRACTION = 0.25
_EXAMPLES = 1500  # The most rows that are held out, and the most of each set that an update reads.
_SAFE_EPOCHS = 30  # So few visits do not memorise a row. The search has a third of the epochs beyond them.
_LEAST_STEPS = 96
_PARTS = 10  # The decay is updated after each but the first.
_CONJUGATE_STEPS = 6  # They take out the stiffest directions, which have most of the noise. More would fit the rows.
_LEAST_FRACTION = 0.1  # Of the usual decay. Without any, weights grow until the chains stop mixing.
_MOST_CHANGE = 4.0  # In one update. The formula holds at rest, and the weights lag behind their decay.


@dataclass
class DecaySearch:
    """The search for a new `model` with these `settings`, which trains on `rows` and compares them with `held_out`."""

    model: RBM | DBN
    rows: Rows
    held_out: Rows
    settings: Settings
    backend: Backend
    blocks: Blocks

    @classmethod
    def plan(
        cls, model: RBM | DBN, rows: Rows, validation: Rows | None, settings: Settings, backend: Backend
    ) -> Self | None:
        """Return None if the run is too short to need one, or if the model may have seen the rows to be held out."""
        has_rows = min(backend.processes.gather(len(_weighty(rows)))) >= _LEAST_ROWS
        if not (has_rows and settings.epochs > _SAFE_EPOCHS and model._is_new()):
            return None
        # Cells that the model fills in say nothing against it, so the two sets must be alike in having them.
        is_fit = validation is not None and (validation.known is None or rows.known is not None)
        if validation is None or min(backend.processes.gather(is_fit * len(validation))) < _LEAST_ROWS:
            rows, validation = _split(rows, settings.seed)
        count = sum(backend.processes.gather(rows.count))
        epochs = math.ceil((settings.epochs - _SAFE_EPOCHS) / 3)
        blocks = Blocks(count, min(settings.batch_size, count), epochs, records=1)
        return cls(model, rows, validation, settings, backend, blocks) if blocks.steps >= _LEAST_STEPS else None

    @torch.inference_mode(False)
    def run(self, may_retreat: bool, progress: bool) -> float:
        """Return the decay for the whole run, on all the rows."""
        settings = self.settings
        backend = self.backend
        seed = derive_seed(settings.seed, "search")
        backend.reseed(derive_seed(seed, backend.processes.rank))
        stage = build_stage(layer_stage(0), self._first_layer(), backend)
        start = start_stage(stage, self.rows)
        schedule = Schedule(self.blocks.steps, settings.lr, settings.gibbs_steps)
        # Weights near 0 fit only noise, which speaks for a decay that would keep them there. So they first grow freely.
        least = _LEAST_FRACTION * settings.weight_decay
        trainer = Trainer(stage, schedule, least, settings.eta)
        trainer.start(start, Source(self.rows), backend.processes.portion(settings.chains))
        safeguard = Safeguard(trainer, may_retreat, f"lr={settings.lr:g}")
        loop = Loop(trainer, safeguard, Source.for_training(stage, self.rows), self.blocks, seed)
        total = self.blocks.steps
        with Bar(desc="choosing weight_decay", total=total, unit="step", leave=False, disable=not progress) as bar:
            done = 1
            for _ in loop:
                bar.update(trainer.steps - bar.n)
                if (parts := _PARTS * trainer.steps // total) > done:
                    done = parts
                    decay = trainer.weight_decay
                    best = min(self._best_decay(trainer), decay * _MOST_CHANGE)
                    trainer.weight_decay = max(best, decay / _MOST_CHANGE, least)
                    bar.set_postfix_str(f"trying {trainer.weight_decay:.2g}", refresh=False)
        return trainer.weight_decay

    @torch.no_grad()
    @on_one_thread()
    def _best_decay(self, trainer: Trainer) -> float:
        """Return λ by the formula above. Missing cells are filled alike in both sets of rows."""
        stage = trainer.stage
        backend = self.backend
        rule = centered_rule(trainer.optimizer)
        assert rule is not None
        weight, hidden_bias, _ = stage.weights[0]
        examples = [Source(rows).examples(stage, _EXAMPLES, trainer.chains) for rows in (self.rows, self.held_out)]
        with torch.autocast(backend.device.type, enabled=False):
            visible = stage.units.frozen(backend.cast).statistic(backend.cast(torch.cat(examples)))
            hidden = torch.addmm(hidden_bias, visible, weight.T).sigmoid()
            best = best_decay(visible, hidden, len(examples[0]), rule._penalised(weight), trainer.weight_decay)
        return backend.processes.mean(best)

    def _first_layer(self) -> RBM:
        """Return a new RBM with the model's units and the starting weights of its first layer."""
        model = working_copy(self.model, self.backend)
        stack = model._stack()
        weight, hidden_bias, visible_bias = stack.directed[0].as_rbm if stack.directed else stack.top_weights
        assert visible_bias is not None
        width = model._widths()[0]  # Label units are left out.
        state = {"weight": weight[:, :width], "hidden_bias": hidden_bias, "visible_bias": visible_bias[:width]}
        state |= model._units.state_dict(prefix=f"{model._units.kind}.")
        rbm = RBM._empty(list(model.sizes[:2]), model._units.options)
        rbm.load_state_dict({name: value.detach().contiguous() for name, value in state.items()}, assign=True)
        return rbm


def best_decay(visible: Tensor, hidden: Tensor, training: int, penalised: Tensor, decay: float) -> float:
    """Return ⟨D, S_training − S_held-out⟩ / ⟨D, R⟩, from the activities of so many `training` rows, then the others.

    D solves (F + decay) D = R by conjugate gradients, where the Fisher information F is the covariance of h vᵀ.
    """
    # Centering leaves out what the biases would absorb.
    visible = visible - visible.mean(0)
    hidden = hidden - hidden.mean(0)

    def terms(direction: Tensor, rows: slice) -> Tensor:
        return torch.linalg.vecdot(visible[rows] @ direction.T, hidden[rows])

    seen = slice(training)
    solution = torch.zeros_like(penalised)
    residual = direction = penalised
    for _ in range(_CONJUGATE_STEPS):
        along = terms(direction, seen)
        product = (hidden[seen].T * (along - along.mean())) @ visible[seen] / training + decay * direction
        size = residual.square().sum()
        length = (size / (direction * product).sum()).nan_to_num(0.0)
        solution += length * direction
        residual = residual - length * product
        direction = residual + (residual.square().sum() / size).nan_to_num(0.0) * direction
    gap = terms(solution, seen).mean() - terms(solution, slice(training, None)).mean()
    return float((gap / (solution * penalised).sum()).nan_to_num(0.0))


def _weighty(rows: Rows) -> Tensor:
    """Return the indices of the rows that count at all."""
    return torch.arange(len(rows), device="cpu") if rows.weights is None else rows.weights.nonzero()[:, 0]


def _split(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """Return the rows to train on, and those that are held out."""
    indices = _weighty(rows)
    shuffle = indices[torch.randperm(len(indices), generator=derive_generator(seed, "held out"), device="cpu")]
    held_out = min(int(_HELD_OUT_FRACTION * len(indices)), _EXAMPLES)
    return rows.subset(shuffle[held_out:].sort().values), rows.subset(shuffle[:held_out])
