"""A belief net's upward weights as an ordinary feed-forward net."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._checks import check_count, check_number
from .._units import Units


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return a layer with copies of these. It is built on the meta device, so the global RNG stays as it is."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.detach().clone())
    return layer


def build_classifier(
    layers: Sequence[tuple[Tensor, Tensor]], units: Units, classes: int, input_dropout: float, dropout: float
) -> nn.Sequential:
    classes = check_count("classes", classes, 2)
    check_number("input_dropout", input_dropout, at_least=0, below=1)
    check_number("dropout", dropout, at_least=0, below=1)
    net = nn.Sequential(nn.Flatten(), *units.input_layers())
    net.append(nn.Dropout(input_dropout))
    for weight, bias in layers:
        net.extend([_linear(weight, bias), nn.Sigmoid(), nn.Dropout(dropout)])
    return net.append(_linear(bias.new_zeros(classes, len(bias)), bias.new_zeros(classes)))
