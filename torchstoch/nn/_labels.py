"""The units that hold a label in the top RBM of a DBN. They follow those of the layer below it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot

from .._kernels.belief_nets.interface import Backend, States
from .._modes.mixture import Mixture
from .._units import Weights, softplus

COPIES = 2  # A lone unit among hundreds of features would need huge weights to be heard.


@dataclass(frozen=True)
class Labels:
    """`top` holds the weights of the RBM, whose first `features` visible units are not labels."""

    classes: int
    features: int
    top: Weights

    @property
    def width(self) -> int:
        return COPIES * self.classes

    def encode(self, labels: Tensor) -> Tensor:
        """Return the label units, of shape (rows, width), for whole numbers of shape (rows,)."""
        return one_hot(labels, self.classes).repeat(1, COPIES)

    def logits(self, features: Tensor) -> Tensor:
        """Return −F of the RBM with each label in turn beside these features, of shape (..., classes)."""
        assert self.top.input_bias is not None
        dtype = torch.promote_types(features.dtype, torch.float32)
        codes = self.encode(torch.arange(self.classes, device=features.device)).to(dtype)
        features = features.to(dtype)
        weight, label_weight = self.top.weight.to(dtype).tensor_split([self.features], -1)
        bias, label_bias = self.top.input_bias.to(dtype).tensor_split([self.features], -1)
        with torch.autocast(features.device.type, enabled=False):  # Half precision would round them by whole nats.
            fields = linear(features, weight, self.top.bias.to(dtype))
            hidden_terms = torch.stack([softplus(fields + shift).sum(-1) for shift in codes @ label_weight.T], -1)
            return hidden_terms + (features @ bias)[..., None] + codes @ label_bias

    def clamped(self, label: int) -> Weights:
        """Return the RBM over the features alone that is left when the label units are held at `label`."""
        assert self.top.input_bias is not None
        own_units = slice(self.features + label, None, self.classes)
        hidden_bias = self.top.bias + self.top.weight[:, own_units].sum(1)
        return Weights(self.top.weight[:, : self.features], hidden_bias, self.top.input_bias[: self.features])

    def clamped_summary(self, summary: Mixture, label: int) -> Mixture:
        """Return the summary of the features alone, with the components weighed by how much of `label` each has."""
        counts = summary.counts * summary.means[:, self.features + label]
        is_kept = counts >= counts.mean()
        return Mixture(summary.means[is_kept, : self.features], counts[is_kept].clamp(min=1))

    @torch.no_grad()
    def join(self, backend: Backend, features: States, labels: Tensor | None) -> States:
        """Return the RBM's visible states, from the features and their labels, which by default are the likeliest."""
        activities = backend.to_tensor(features, self.features)
        labels = self.logits(activities).argmax(1) if labels is None else labels.to(activities.device)
        return backend.draw(torch.cat([activities, self.encode(labels)], 1))

    def drop(self, backend: Backend, states: States) -> States:
        """Return the features among the RBM's visible states."""
        return backend.draw(backend.to_tensor(states, self.features + self.width)[:, : self.features])
