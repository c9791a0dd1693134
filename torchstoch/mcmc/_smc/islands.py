"""The weights of `smc`'s particles. Islands resample apart, so that their spread gives an honest error."""

import math

import torch
from torch import Tensor

from ..._precision import precise
from ..._resampling import effective_sample_size, systematic

ISLANDS = 16
_WIDENING = 2.1314 / 1.96  # Student's t at 15 degrees of freedom, so that 1.96 errors either way cover 95%.
_KEPT_ESS = 0.8  # The fraction of the effective sample size that one stage leaves.


def next_beta(log_likelihood: Tensor, beta: float) -> float:
    """The highest power of the likelihood, up to 1, to which particles at the power `beta` can be reweighted."""
    values = log_likelihood[log_likelihood > -math.inf].cpu().double()
    values = values - values.max()

    def is_gentle(rise: float) -> bool:
        return effective_sample_size(rise * values) >= _KEPT_ESS * len(values)

    if is_gentle(1 - beta):
        return 1.0
    low = math.log(1e-3) - math.log(-float(values.min()))
    high = math.log(1 - beta)
    while high - low > 0.01:
        middle = (low + high) / 2
        if is_gentle(math.exp(middle)):
            low = middle
        else:
            high = middle
    return max(beta + math.exp(low), math.nextafter(beta, 1))


class Islands:
    """Groups of neighbouring particles, each with its own estimate of the log evidence. The sums are on the CPU."""

    def __init__(self, particles: int) -> None:
        self._members = torch.arange(particles, device="cpu").tensor_split(ISLANDS)
        self._log_evidences = torch.zeros(ISLANDS, dtype=torch.float64, device="cpu")

    def resample(self, log_weights: Tensor, together: bool) -> Tensor:
        """Take account of one stage's `log_weights`, and return the particle that each is to be a copy of.

        Each comes from its own island unless `together`, as at the last stage, which gives all draws one weight.
        """
        on_cpu = precise(log_weights).cpu()
        totals = [on_cpu[members] + so_far for members, so_far in zip(self._members, self._log_evidences, strict=True)]
        self._log_evidences = torch.stack([each.logsumexp(0) - math.log(len(each)) for each in totals])
        if together:
            return _ancestors(torch.cat(totals), len(on_cpu)).to(log_weights.device)
        sources = [
            # An island that has died out is refilled only to keep the batch whole. Its evidence stays 0.
            members[_ancestors(each, len(each))] if each.max() > -math.inf else _ancestors(on_cpu, len(each))
            for members, each in zip(self._members, totals, strict=True)
        ]
        return torch.cat(sources).to(log_weights.device)

    def log_evidence(self) -> tuple[float, float]:
        """The log of the islands' mean evidence, and its standard error."""
        error = _WIDENING * math.sqrt(ISLANDS) * self._log_evidences.softmax(0).std()
        return float(self._log_evidences.logsumexp(0)) - math.log(ISLANDS), float(error)

    def effective_count(self) -> float:
        """The number of islands among which the evidence is, in effect, shared."""
        return effective_sample_size(self._log_evidences)

    def fraction_error(self, is_counted: Tensor, sources: Tensor) -> float:
        """The standard error of the fraction of the draws that `is_counted`, which descend from `sources`."""
        island_of = torch.cat([torch.full_like(members, index) for index, members in enumerate(self._members)])
        deviations = precise(is_counted).cpu()
        deviations = deviations - deviations.mean()
        sums = deviations.new_zeros(ISLANDS).index_add(0, island_of[sources.cpu()], deviations)
        return _WIDENING * math.sqrt(ISLANDS) * float(sums.std()) / len(deviations)


def _ancestors(log_weights: Tensor, count: int) -> Tensor:
    return systematic(log_weights.softmax(0), count, torch.rand((), dtype=torch.float64, device="cpu"))
