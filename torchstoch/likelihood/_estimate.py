"""A value with its Monte Carlo error."""

import math
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Estimate:
    """A log partition function, or a mean log-likelihood, in nats.

    Attributes:
        value: The estimate.
        stderr: Its Monte Carlo standard error, which is 0 for an exact value. It says how much another seed
            would change `value`; it covers neither bias nor the choice of test rows.
        method: How log Z, or the sum over hidden units, was found: "exact", "ais" or "reverse".
        bound: For the likelihood of a net with directed layers, the lower bound which `value` tightens.
        per_example: For a likelihood, that of each row, in float64.
    """

    value: float
    stderr: float
    method: str
    bound: float | None = None
    per_example: Tensor | None = field(default=None, repr=False, compare=False)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        bound = "" if self.bound is None else f", bound {self.bound:.2f}"
        return f"{self.value:.2f} ± {self.stderr:.2f} nats ({self.method}{bound})"


def log_mean_exp(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean weight along the last dimension, and its variance by the jackknife.

    The delta method's standard error never passes 1, however much one weight dominates; the jackknife's does.
    """
    count = log_weights.shape[-1]
    peak, largest = log_weights.max(-1, keepdim=True)
    weights = (log_weights - peak).exp()
    total = weights.sum(-1, keepdim=True)
    # Subtracting the largest weight from the total would cancel, so that one is left out directly.
    without_largest = log_weights.scatter(-1, largest, -math.inf).logsumexp(-1, keepdim=True) - peak
    left_out = (total - weights).log().scatter(-1, largest, without_largest)
    return (peak + total.log()).squeeze(-1) - math.log(count), (count - 1) * left_out.var(-1, correction=0)
