"""The sum over a DBN's hidden layers for each row, by annealed importance sampling (Neal 2001).

The path is r(h)¹⁻ᵝ P*(v, h)ᵝ, where P* = Z P, and r makes all hidden units independent, at the probabilities of one
upward pass. Under r each unit has only a logit, so a sweep at β is one of the net itself with blended priors. Unlike
draws from the recognition weights, these chains find states that those weights would never propose.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, States, row_sums, widest_float
from .._units import BINARY, Weights
from ..nn._stack import Stack


class LatentAnnealer:
    """Anneals the hidden layers of `stack`, which has directed ones. Any label units count as hidden."""

    def __init__(self, stack: Stack, backend: Backend) -> None:
        self.backend = backend
        self.units = stack.directed[0].units.frozen(backend.cast)
        self.upward = [self._cast(pair.upward) for pair in stack.directed]
        self.downward = [self._cast(pair.downward) for pair in stack.directed]
        self.top = self._cast(stack.top_weights)
        self.features = len(self.upward[-1].bias)
        self.inferences = [backend.inference(*pair.downward[:2], pair.units) for pair in stack.directed]

    def _cast(self, weights: Weights) -> Weights:
        return Weights(*(self.backend.cast(each) for each in weights if each is not None))

    def _base(self, visible: States) -> list[Tensor]:
        """Return the logits of r: for each directed layer's inputs, for any labels, and for the top's hidden units."""
        means = self.units.statistic(self.backend.to_tensor(visible, len(self.downward[0].bias)))
        logits = []
        for weight, bias, _ in self.upward:
            logits.append(linear(means, weight, bias))
            means = logits[-1].sigmoid()
        assert self.top.input_bias is not None
        labels = self.top.input_bias[self.features :].expand(len(means), -1)
        return [*logits, labels, linear(torch.cat([means, labels.sigmoid()], 1), self.top.weight, self.top.bias)]

    def _draw(self, logits: Tensor) -> Tensor:
        return self.backend.to_tensor(self.backend.draw(logits.sigmoid()), logits.shape[1])

    def log_weights(self, rows: Rows, picks: Tensor, chains: int, steps: int) -> Tensor:
        """Return log-weights of shape (picks, chains), whose mean weight estimates Z P(a row's known values)."""
        backend = self.backend
        visible = backend.repeat(rows.draw(backend, picks), chains)
        known = None if rows.known is None else backend.repeat(backend.draw(rows.known_units(picks)), chains)
        base = self._base(visible)
        bits = [self._draw(logits) if logits.shape[1] else logits for logits in base]
        total = torch.zeros(len(visible), dtype=widest_float(backend.device), device=backend.device)
        for step in range(steps):
            log_joint = self._sweep(bits, base, visible, known, step / steps)
            log_base = sum(row_sums(BINARY.log_prob(logits, each)) for logits, each in zip(base, bits, strict=True))
            total += (log_joint - log_base) / steps
        return total.view(len(picks), chains)

    def _sweep(self, bits: list[Tensor], base: list[Tensor], lower: States, known: States, beta: float) -> Tensor:
        """Redraw every layer of `bits` in place, from the first up, and return log P*(v, h) at the new states."""
        backend = self.backend
        weight, hidden_bias, visible_bias = self.top
        assert visible_bias is not None
        top_logits = linear(bits[-1], weight.T, visible_bias)
        priors = [linear(above, *layer[:2]) for above, layer in zip(bits[1:], self.downward[1:], strict=False)]
        terms = []
        for index, prior in enumerate([*priors, top_logits[:, : self.features]]):
            blended = base[index].lerp(prior, beta)
            lower, log_prob = self.inferences[index].resample(backend.draw(bits[index]), blended, lower, known, beta)
            bits[index] = backend.to_tensor(lower, prior.shape[1])
            terms.append(log_prob)
            known = None
        if bits[-2].shape[1]:
            bits[-2] = self._draw(base[-2].lerp(top_logits[:, self.features :], beta))
        below = torch.cat(bits[-3:-1], 1)
        fields = linear(below, weight, hidden_bias)
        bits[-1] = self._draw(base[-1].lerp(fields, beta))
        return sum(terms, row_sums(below * visible_bias) + row_sums(bits[-1] * fields))
