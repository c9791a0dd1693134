"""Choosing the weight decay on held-out rows, by short runs of the first layer."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from .._processes import ProcessGroup
from .._progress import Bar
from .._seeds import derive_generator, derive_seed
from ..nn import DBN, RBM
from ._balance import LONG_RUN
from ._held_out import held_out_likelihood
from ._schedule import Blocks
from ._settings import Settings
from ._shares import Effort
from ._stages import working_copy

_LEAST_EPOCHS = 100
_LEAST_ROWS = 30
_HELD_OUT_FRACTION = 0.15
_MOST_HELD_OUT = 1000
_TRIAL_FRACTION = 1 / 3  # Of the epochs.
_MOST_TRIAL_STEPS = 4000
_TRIAL_SWEEPS = 5  # By the end of a trial.
_SCORING_CHAINS = 256
_SCORING_FRACTION = 0.3  # Sweeps of AIS for each step of a trial.
# Stopping early acts as a decay of about this much over the sum of the learning rates. The whole run has less of that
# than a trial, and makes up for it.
_EARLY_STOPPING = 0.015
_FACTOR = 3.0
_MOST_RISES = 6
_MOST_FALLS = 3
_NOISE = 0.05  # In nats. Within it the larger decay is preferred, as its chains mix better.


def is_worth_trying(model: RBM | DBN, rows: Rows, settings: Settings, processes: ProcessGroup) -> bool:
    """Say whether the run is long, on few rows, and starts anew. A trained model may have seen the held-out ones."""
    is_long = settings.epochs >= _LEAST_EPOCHS and Blocks(settings, settings.epochs).steps >= LONG_RUN
    has_rows = min(processes.gather(len(_weighty(rows)))) >= _LEAST_ROWS
    return is_long and has_rows and model._is_new()


def _weighty(rows: Rows) -> Tensor:
    """Return the indices of the rows that count at all."""
    return torch.arange(len(rows), device="cpu") if rows.weights is None else rows.weights.nonzero()[:, 0]


class DecayTrials:
    """Runs of the first layer as an RBM, which `train` makes, on the rows that are not held out."""

    def __init__(
        self,
        model: RBM | DBN,
        rows: Rows,
        validation: Rows | None,
        settings: Settings,
        backend: Backend,
        train: Callable[[RBM, Rows, Settings], None],
    ) -> None:
        self.model = model
        self.backend = backend
        self.train = train
        self.whole = settings
        if validation is None:
            indices = _weighty(rows)
            generator = derive_generator(settings.seed, "held out")
            shuffle = indices[torch.randperm(len(indices), generator=generator, device="cpu")]
            held_out = min(int(_HELD_OUT_FRACTION * len(indices)), _MOST_HELD_OUT)
            self.validation = rows.subset(shuffle[:held_out])
            self.rows = rows.subset(shuffle[held_out:].sort().values)
        else:
            self.validation = validation
            self.rows = rows
        count = sum(backend.processes.gather(self.rows.count))
        batch_size = min(settings.batch_size, count)
        steps = min(_TRIAL_FRACTION * Blocks(settings, settings.epochs).steps, _MOST_TRIAL_STEPS)
        self.settings = replace(
            settings,
            rows=count,
            batch_size=batch_size,
            epochs=math.ceil(steps * batch_size / count),
            joint_epochs=0,
            last_sweeps=_TRIAL_SWEEPS,
            records=1,
        )

    def choose(self, progress: bool) -> float:
        """Return the decay for the whole run, on all the rows."""
        with Bar(desc="choosing weight_decay", unit="trial", leave=False, disable=not progress) as bar:

            def score(weight_decay: float) -> float:
                bar.set_postfix_str(f"trying {weight_decay:.2g}")
                value = self._score(weight_decay)
                bar.update()
                return value

            best = best_decay(score, self.whole.weight_decay) * self.settings.rows / self.whole.rows
        trial, whole = (each.lr * Blocks(each, each.epochs).steps / 2 for each in (self.settings, self.whole))
        return best + min(best, _EARLY_STOPPING * (1 / trial - 1 / whole))

    def _score(self, weight_decay: float) -> float:
        rbm = self._first_layer()
        self.train(rbm, self.rows, replace(self.settings, weight_decay=weight_decay))
        self.backend.reseed(derive_seed(self.settings.seed, "trial", self.backend.processes.rank))
        sweeps = math.ceil(_SCORING_FRACTION * Blocks(self.settings, self.settings.epochs).steps)
        return held_out_likelihood(rbm, self.validation, self.backend, Effort(_SCORING_CHAINS, sweeps)).value

    @torch.inference_mode(False)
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


def best_decay(score: Callable[[float], float], start: float) -> float:
    """Return the decay at which `score` peaks, by steps up or down from `start` and a parabola through the best."""
    scores = {0: score(start)}

    def at(rung: int) -> float:
        if rung not in scores:
            scores[rung] = score(start * _FACTOR**rung)
        return scores[rung]

    rung = 0
    while rung < _MOST_RISES and at(rung + 1) > max(scores.values()) - _NOISE:
        rung += 1
    if rung == 0:
        while rung > -_MOST_FALLS and at(rung - 1) > at(rung) + _NOISE:
            rung -= 1
    below, middle, above = (scores.get(rung + offset, -math.inf) for offset in (-1, 0, 1))
    curvature = 2 * middle - below - above
    shift = (above - below) / (2 * curvature) if 0 < curvature < math.inf else 0.0
    return start * _FACTOR ** (rung + min(max(shift, -0.5), 0.5))
