"""Choosing the weight decay on held-out rows, along a regularisation path of the first layer.

One RBM is trained under a ladder of decays, from strong to weak, and each rung goes on from the weights of the last. So
the whole search costs a part of one run, and it ends soon after the held-out likelihood has begun to fall.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from .._progress import Bar
from .._seeds import derive_generator, derive_seed
from ..nn import DBN, RBM
from ..nn._belief_net import layer_stage
from ._correction import FEW_EXAMPLES, weigh_trial
from ._divergence import Safeguard
from ._finish import Score, evident_lead, held_out_score
from ._loop import Loop
from ._schedule import Blocks, Schedule
from ._settings import Settings
from ._source import Source
from ._stages import build_stage, working_copy
from ._start import start_stage
from ._trainer import Trainer

_LEAST_ROWS = 30
_HELD_OUT_FRACTION = 0.15
_MOST_HELD_OUT = 1000
_SAFE_EPOCHS = 30  # So few visits do not memorise a row. The search may take as many steps as the run has beyond them.
_FACTOR = 3.0
_EXPONENTS = range(3, -3, -1)  # Of the factor, on the decay that the number of rows suggests.
_RELAXATION = 0.02  # The weights forget a start in about so many steps, over the learning rate times the decay.
# Stopping early acts as a decay of about this much, over the learning rate times the steps. The whole run has less of
# that than the path had, and makes up for it.
_EARLY_STOPPING = 0.08
_CARRIED_OVER = 0.9  # Held-out rows that get less of the training rows' gain show memorising.
_LEAST_STEPS = 128
_SADDLE_STEPS = 1024  # For a rung that starts from weights near 0.
_LR_FRACTION = 0.5  # A rung is too short for the noise of the whole run's rate to die away.
_SCORING_SWEEPS = 200
_SEEN_WITH_MISSING = 300  # The training rows that are scored, where each needs chains of its own.
# Of scores that differ by less than so many nats a column, and so many in all, the stronger decay's is preferred. Its
# chains mix better, and its rung had less training behind it.
_INDIFFERENCE = (1e-3, 0.1)


class _Rung(NamedTuple):
    decay: float
    blocks: Blocks


@dataclass
class DecaySearch:
    """The search for a new `model` with these `settings`, which trains on `rows` and scores on `held_out`."""

    model: RBM | DBN
    rows: Rows
    held_out: Rows
    settings: Settings
    backend: Backend
    rungs: list[_Rung]
    spare_steps: float

    @classmethod
    def plan(
        cls, model: RBM | DBN, rows: Rows, validation: Rows | None, settings: Settings, backend: Backend
    ) -> Self | None:
        """Return None if the run cannot pay for two rungs, or if the model may have seen the rows to be held out."""
        has_rows = min(backend.processes.gather(len(_weighty(rows)))) >= _LEAST_ROWS
        if not (has_rows and settings.epochs > _SAFE_EPOCHS and model._is_new()):
            return None
        if validation is None:
            rows, validation = _split(rows, settings.seed)
        count = sum(backend.processes.gather(rows.count))
        batch_size = min(settings.batch_size, count)
        whole = Blocks(settings.rows, settings.batch_size, settings.epochs).steps
        budget = whole * (1 - _SAFE_EPOCHS / settings.epochs)
        rungs = []
        for exponent in _EXPONENTS:
            decay = settings.weight_decay * _FACTOR**exponent
            steps = max(_LEAST_STEPS, min(_RELAXATION / (_LR_FRACTION * settings.lr * decay), whole / 4))
            blocks = Blocks(count, batch_size, math.ceil(steps * batch_size / count), records=1)
            if blocks.steps > budget:
                break
            budget -= blocks.steps
            rungs.append(_Rung(decay, blocks))
        return cls(model, rows, validation, settings, backend, rungs, budget) if len(rungs) > 1 else None

    @torch.inference_mode(False)
    def run(self, may_retreat: bool, progress: bool) -> float:
        """Return the decay for the whole run, on all the rows."""
        settings = self.settings
        backend = self.backend
        backend.reseed(derive_seed(settings.seed, "search", backend.processes.rank))
        stage = build_stage(layer_stage(0), self._first_layer(), backend)
        weight = stage.weights[0].weight.detach()
        noise = weight.clone()
        start = start_stage(stage, self.rows)
        assert start.clustering is not None
        trainer = Trainer(stage, Schedule(None, _LR_FRACTION * settings.lr, None), settings.weight_decay, settings.eta)
        trainer.start(start, Source(self.rows), backend.processes.portion(settings.chains))
        source = Source.for_training(stage, self.rows)
        indifference = min(_INDIFFERENCE[0] * self.model.sizes[0], _INDIFFERENCE[1])
        scores: list[Score] = []
        fits: list[float] = []
        seen = self.rows if self.rows.known is None else self.rows.subset(self.rows.spread(_SEEN_WITH_MISSING))
        total = sum(rung.blocks.steps for rung in self.rungs)
        with Bar(desc="choosing weight_decay", total=total, unit="step", leave=False, disable=not progress) as bar:
            for index, (decay, blocks) in enumerate(self.rungs):
                bar.set_postfix_str(f"trying {decay:.2g}", refresh=False)
                trainer.schedule = Schedule(blocks.steps, trainer.schedule.lr, settings.gibbs_steps)
                trainer.weight_decay = decay
                trainer.steps = 0
                if index:  # A strong decay leaves weights at 0, where the centered gradient and its noise are 0 too.
                    weight += noise
                safeguard = Safeguard(trainer, may_retreat, f"lr={settings.lr:g}")
                done = bar.n
                for _ in Loop(trainer, safeguard, source, blocks, derive_seed(settings.seed, "search", index)):
                    bar.update(done + trainer.steps - bar.n)
                # The rate has fallen to 0, so the iterate needs no averaging.
                examples = source.examples(stage, FEW_EXAMPLES, trainer.chains)
                weighing = weigh_trial(stage, start.clustering, examples, max(_SCORING_SWEEPS, blocks.steps // 3))
                score = held_out_score(stage, weighing, self.held_out)
                # A finished model has its shares set more finely than a trial can afford.
                lost = weighing.imbalance * (score.stderr > 0)
                # A weaker decay can only fit the training rows better, so a fall there is the trial's own error.
                fits.append(held_out_score(stage, weighing, seen).value + lost)
                scores.append(score._replace(value=score.value + lost + max(fits) - fits[-1]))
                if index and max(scores).value - min(scores).value < _INDIFFERENCE[1]:
                    total += self._lengthen(index + 1)
                    bar.total = total
                elif evident_lead(max(scores), scores[-1]) > indifference:
                    break
            else:
                if self._has_room(scores, max(fits) - fits[0]):
                    return min(self.rungs[-1].decay / _FACTOR, settings.weight_decay)
        return self._decay_at(peak([score.value for score in scores], indifference))

    def _has_room(self, scores: list[Score], fit_gain: float) -> bool:
        """Say whether a ladder that has run out speaks for a weaker decay than its last.

        It must not have peaked. Near the usual decay, most of what the training rows gained must carry over too,
        or a run that is longer than the rungs would memorise them.
        """
        gain = scores[-1].value - scores[0].value + _INDIFFERENCE[1]
        is_safe = _EXPONENTS[len(self.rungs) - 1] > 1 or gain > _CARRIED_OVER * fit_gain
        return is_safe and scores[-1].value > max(scores).value - _INDIFFERENCE[1]

    def _decay_at(self, place: float) -> float:
        """Return the decay that holds the whole run back as much as this place on the ladder held the path."""
        settings = self.settings
        decay = self.rungs[0].decay / _FACTOR**place * self.rungs[0].blocks.rows / settings.rows
        path = sum(rung.blocks.steps for rung in self.rungs[: round(place) + 1])
        whole = Blocks(settings.rows, settings.batch_size, settings.epochs).steps
        return decay + min(2 * decay, _EARLY_STOPPING / settings.lr * (1 / (_LR_FRACTION * path) - 1 / whole))

    def _lengthen(self, index: int) -> int:
        """Give a rung more of the spare steps, and return how many. It follows rungs that all scored alike.

        Their decays have left the weights at 0. That is a saddle, which takes far longer to leave than an optimum does.
        """
        if index == len(self.rungs):
            return 0
        decay, blocks = self.rungs[index]
        extra = min(_SADDLE_STEPS - blocks.steps, self.spare_steps)
        longer = replace(blocks, epochs=blocks.epochs + max(0, int(extra * blocks.batch_size / blocks.rows) - 1))
        self.rungs[index] = _Rung(decay, longer)
        self.spare_steps -= longer.steps - blocks.steps
        return longer.steps - blocks.steps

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


def _weighty(rows: Rows) -> Tensor:
    """Return the indices of the rows that count at all."""
    return torch.arange(len(rows), device="cpu") if rows.weights is None else rows.weights.nonzero()[:, 0]


def _split(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """Return the rows to train on, and those that are held out."""
    indices = _weighty(rows)
    shuffle = indices[torch.randperm(len(indices), generator=derive_generator(seed, "held out"), device="cpu")]
    held_out = min(int(_HELD_OUT_FRACTION * len(indices)), _MOST_HELD_OUT)
    return rows.subset(shuffle[held_out:].sort().values), rows.subset(shuffle[:held_out])


def peak(scores: list[float], indifference: float) -> float:
    """Return the first place whose score is within `indifference` of the best, refined by a parabola through it."""
    place = next(index for index, score in enumerate(scores) if score >= max(scores) - indifference)
    if place in (0, len(scores) - 1):
        return place
    before, middle, after = scores[place - 1 : place + 2]
    curvature = 2 * middle - before - after
    return place + (min(max((after - before) / (2 * curvature), -0.5), 0.5) if curvature > 0 else 0)
