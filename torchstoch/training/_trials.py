"""Choosing the learning rate and the weight decay on held-out rows, by short runs of the first layer."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from .._progress import Bar
from .._seeds import derive_generator, derive_seed
from ..nn import DBN, RBM
from ..nn._belief_net import layer_stage
from ._balance import LONG_RUN
from ._held_out import held_out_likelihood
from ._schedule import Blocks
from ._settings import Settings
from ._shares import Effort
from ._stages import build_stage, working_copy

MEMORISING_EPOCHS = 100
"""The visits to each row from which a model may memorise it."""

_LEAST_ROWS = 30
_HELD_OUT_FRACTION = 0.15
_MOST_HELD_OUT = 1000
_MOST_ROWS_FOR_LR = 20_000  # They are copied.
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
_NOISE = 0.05  # In nats. Within it the larger decay is preferred, as its chains mix better,
_MOST_COST_A_COLUMN = 1e-3  # but a narrow table has few nats to give away.
# Each step at the usual rate moves the shares of distant clusters by whole nats, and that noise wears the weights away.
_CALM_FRACTION = 1 / 16
_GAP_EXAMPLES = 1000


def worth_trying(
    model: RBM | DBN, rows: Rows, settings: Settings, backend: Backend, left_out: Collection[str]
) -> list[str]:
    """Return the names of the settings that trials should choose. A trained model may have seen the held-out rows.

    The decay is tried if each row is visited often enough to be memorised, and the rate if there are distant clusters.
    """
    is_long = Blocks(settings, settings.epochs).steps >= LONG_RUN
    has_rows = min(backend.processes.gather(len(_weighty(rows)))) >= _LEAST_ROWS
    if not ("weight_decay" in left_out and is_long and has_rows and model._is_new()):
        return []
    names = ["weight_decay"] if settings.epochs >= MEMORISING_EPOCHS else []
    if "lr" in left_out and len(model.sizes) == 2 and _has_distant_clusters(model, rows, settings, backend):
        return ["lr", *names]
    return names


@torch.inference_mode(False)
def _has_distant_clusters(model: RBM | DBN, rows: Rows, settings: Settings, backend: Backend) -> bool:
    backend.reseed(derive_seed(settings.seed, "gaps", backend.processes.rank))
    stage = build_stage(layer_stage(0), working_copy(model, backend), backend, settings)
    stage.start(rows, _GAP_EXAMPLES)
    return stage.clustering is not None and stage.clustering.gap > settings.distant_gap


def _weighty(rows: Rows) -> Tensor:
    """Return the indices of the rows that count at all."""
    return torch.arange(len(rows), device="cpu") if rows.weights is None else rows.weights.nonzero()[:, 0]


class Trials:
    """Runs of the first layer as an RBM, which `train` makes, on rows that are not held out, to choose `names`."""

    def __init__(
        self,
        names: Collection[str],
        model: RBM | DBN,
        rows: Rows,
        validation: Rows | None,
        settings: Settings,
        backend: Backend,
        train: Callable[[RBM, Rows, Settings], None],
    ) -> None:
        self.names = names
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
            stop = None if "weight_decay" in names else held_out + _MOST_ROWS_FOR_LR
            self.rows = rows.subset(shuffle[held_out:stop].sort().values)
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

    def choose(self, progress: bool) -> Settings:
        """Return the settings for the whole run, on all the rows, with the best values for those that are named."""
        names = self.names
        lr = self.whole.lr
        start = self.whole.weight_decay
        with Bar(desc=f"choosing {' and '.join(names)}", unit="trial", leave=False, disable=not progress) as bar:

            @cache
            def score(lr: float, weight_decay: float) -> float:
                bar.set_postfix_str(f"trying lr={lr:.2g}, weight_decay={weight_decay:.2g}")
                value = self._score(replace(self.settings, lr=lr, weight_decay=weight_decay))
                bar.update()
                return value

            if "lr" in names and score(lr, start) < score(_CALM_FRACTION * lr, start) + _NOISE:
                lr *= _CALM_FRACTION
            if "weight_decay" not in names:
                return replace(self.whole, lr=lr)
            # A decay wears the start away too, so at the lower rate it is raised only for an evident gain.
            if lr < self.whole.lr and score(lr, _FACTOR * start) < score(lr, start) + _NOISE:
                return replace(self.whole, lr=lr)
            cost = min(_NOISE, _MOST_COST_A_COLUMN * self.model.sizes[0])
            best = best_decay(partial(score, lr), start, cost) * self.settings.rows / self.whole.rows
        trial, whole = (lr * Blocks(each, each.epochs).steps / 2 for each in (self.settings, self.whole))
        return replace(self.whole, lr=lr, weight_decay=best + min(best, _EARLY_STOPPING * (1 / trial - 1 / whole)))

    def _score(self, settings: Settings) -> float:
        rbm = self._first_layer()
        self.train(rbm, self.rows, settings)
        self.backend.reseed(derive_seed(settings.seed, "trial", self.backend.processes.rank))
        sweeps = math.ceil(_SCORING_FRACTION * Blocks(settings, settings.epochs).steps)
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


def best_decay(score: Callable[[float], float], start: float, cost: float = _NOISE) -> float:
    """Return the decay at which `score` peaks, by steps up or down from `start` and a parabola through the best.

    A larger decay is taken if it scores within `cost` of the best.
    """
    scores = {0: score(start)}

    def at(rung: int) -> float:
        if rung not in scores:
            scores[rung] = score(start * _FACTOR**rung)
        return scores[rung]

    rung = 0
    while rung < _MOST_RISES and at(rung + 1) > max(scores.values()) - cost:
        rung += 1
    if rung == 0:
        while rung > -_MOST_FALLS and at(rung - 1) > at(rung) + _NOISE:
            rung -= 1
    below, middle, above = (scores.get(rung + offset, -math.inf) for offset in (-1, 0, 1))
    curvature = 2 * middle - below - above
    shift = (above - below) / (2 * curvature) if 0 < curvature < math.inf else 0.0
    return start * _FACTOR ** (rung + min(max(shift, -0.5), 0.5))
