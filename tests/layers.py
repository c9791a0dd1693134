"""Layers that act on their mode."""

import torch
from torch import nn


class Merging(nn.Module):
    """A frozen layer with an adapter, which is part of its weight in eval mode."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Linear(inputs, 2, bias=False)
        self.up = nn.Linear(2, outputs, bias=False)

    def train(self, mode=True):
        if mode != self.training:
            self.base.weight.data.addmm_(self.up.weight.data, self.down.weight.data, alpha=-1 if mode else 1)
        return super().train(mode)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs)) if self.training else self.base(inputs)


class Caching(nn.Linear):
    """In eval mode it normalises its weight only once."""

    cache = None

    def train(self, mode=True):
        if mode:
            self.cache = None
        return super().train(mode)

    def forward(self, inputs):
        weight = self.weight / self.weight.norm() if self.cache is None else self.cache
        if not self.training:
            self.cache = weight.detach()
        return nn.functional.linear(inputs, weight, self.bias)


class Model(nn.Sequential):
    """Like those of Transformers, it has a `train` of its own."""

    def train(self, mode=True):
        return super().train(mode)


def awkward_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return Model(Merging(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.1), Caching(6, 2)).to(dtype)
