"""Data with separate clusters, and what an RBM with few hidden units makes of it, exactly."""

from typing import NamedTuple

import torch
from torch.nn.functional import softplus


class Clusters(NamedTuple):
    """Rows of bits, each a noisy copy of one of a few prototypes."""

    means: torch.Tensor
    shares: torch.Tensor

    @classmethod
    def of(cls, shares, bits, noise, ones=0.2):
        return cls(torch.where(torch.rand(len(shares), bits) < ones, 1 - noise, noise), torch.as_tensor(shares))

    def draw(self, rows):
        return torch.bernoulli(self.means[torch.multinomial(self.shares, rows, replacement=True)])

    def log_likelihood(self, rows):
        terms = rows @ self.means.log().T + (1 - rows) @ (1 - self.means).log().T
        return (terms + self.shares.log()).logsumexp(1).mean().item()

    def shares_of(self, rows):
        return shares_nearest(self.means, rows)


def shares_nearest(centers, rows):
    return torch.cdist(rows.float(), centers).argmin(1).bincount(minlength=len(centers)) / len(rows)


@torch.no_grad()
def exact_draws(rbm, count):
    """Draws from a binary or Gaussian RBM, by listing every state of its hidden layer."""

    def states(codes):
        return (codes[:, None] >> torch.arange(rbm.n_hidden) & 1).to(rbm.weight)

    def log_weights(hidden):
        fields = torch.addmm(rbm.visible_bias, hidden, rbm.weight)
        terms = fields.square() / 2 if hasattr(rbm, "gaussian") else softplus(fields.clamp(min=-30))
        return hidden @ rbm.hidden_bias + terms.sum(1, dtype=torch.float64)

    weights = torch.cat([log_weights(states(codes)) for codes in torch.arange(2**rbm.n_hidden).split(1024)])
    return rbm.sample_visible(states(torch.multinomial(weights.softmax(0), count, replacement=True)))


def independent_log_likelihood(data, test):
    """That of independent columns, at the rates that they have in `data`."""
    rates = (data.sum(0) + 1) / (len(data) + 2)
    return (test @ rates.log() + (1 - test) @ (1 - rates).log()).mean().item()
