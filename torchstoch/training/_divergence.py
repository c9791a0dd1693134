"""Noticing that steps have gone wrong, and going back to before they did."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._checks import are_finite
from .._warn import warn
from ._source import Source
from ._trainer import Trainer

_COLLAPSE = 1.0  # In nats a column. Setting the shares of clusters right costs the pseudo-likelihood far less.
_MOST_RETREATS = 8


class Safeguard:
    """Keeps the last sound weights of a trainer that has started, if it `may_retreat` to them.

    It may if the learning rate is the library's own choice. A user's is never changed; it is named as the `cause`.

    Attributes:
        step: The trainer's count when those weights were kept.
        retreats: How often the learning rate has been halved.
    """

    def __init__(self, trainer: Trainer, may_retreat: bool, cause: str) -> None:
        self.trainer = trainer
        self.may_retreat = may_retreat
        self.cause = cause
        self.best_score = -math.inf
        self.retreats = 0
        self._keep()

    def _keep(self) -> None:
        self.step = self.trainer.steps
        kept = [each.detach() for each in self.trainer.parameters]
        self.weights: list[Tensor] = list(torch._foreach_mul(kept, 1)) if self.may_retreat else []

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "step": self.step, "best_score": self.best_score, "retreats": self.retreats}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state with no weights, from a run that kept none, leaves those of now in their place."""
        vars(self).update(state, weights=[self.trainer.backend.cast(each) for each in state["weights"]] or self.weights)

    def accepts(self, pseudo_likelihood: float, is_comparable: bool = False) -> bool:
        """Judge the weights that the model holds by their score, and keep them. After False, call `retreat`.

        Steps that are too long can wreck a model and leave its weights finite. That shows as a fall in the score,
        if the score `is_comparable` with the earlier ones.

        Raises:
            FloatingPointError: If training has diverged and cannot go back.
        """
        trainer = self.trainer
        stage = trainer.stage
        least = stage.units.frozen(stage.backend.cast).least_pseudo_likelihood(stage.weights[0].weight.shape[1])
        is_finite = pseudo_likelihood > least and are_finite(trainer.parameters)
        fall = self.best_score - pseudo_likelihood
        has_collapsed = is_comparable and fall > _COLLAPSE * stage.model.sizes[stage.depth]
        if (has_collapsed or not is_finite) and self.may_retreat and self.retreats < _MOST_RETREATS:
            return False
        remedy = f"the likely cause is {self.cause}, so lower it"
        if self.may_retreat:
            remedy = "shorter steps did not help, so look for extreme values in the data or the starting weights"
        if not is_finite:
            raise FloatingPointError(
                f"training diverged in stage '{stage.name}' by step {trainer.steps}, "
                f"at a pseudo-likelihood of {pseudo_likelihood:.3g}; {remedy}"
            )
        if has_collapsed:
            warn(
                f"training was unstable in stage '{stage.name}', whose pseudo-likelihood fell by {fall:.3g}, "
                f"so the model may be spoilt; {remedy}"
            )
        self.best_score = pseudo_likelihood if has_collapsed else max(self.best_score, pseudo_likelihood)
        self._keep()
        return True

    def retreat(self, source: Source) -> None:
        """Go back to the last sound weights, and halve the learning rate."""
        trainer = self.trainer
        self.retreats += 1
        trainer.schedule = replace(trainer.schedule, lr=trainer.schedule.lr / 2)
        trainer.restart(self.weights, source)
