"""Sampling the hidden layers of a directed net, from its prior or given its visible layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels.belief_nets.interface import Backend, States
from .._units import BINARY, Units


class Latents:
    """The hidden layers of a directed net on a back end.

    `layers` has the weight and bias that give each layer's fields, from the visible one up.

    A list of states has those of the hidden layers, from the first up.
    """

    def __init__(self, backend: Backend, layers: Sequence[tuple[Tensor, Tensor]], visible: Units = BINARY) -> None:
        self.backend = backend
        self.layers = [(backend.cast(weight), backend.cast(bias)) for weight, bias in layers]
        self.inferences = [
            backend.inference(weight, bias, BINARY if index else visible)
            for index, (weight, bias) in enumerate(self.layers)
        ]

    def _logits_from(self, index: int, states: States) -> Tensor:
        weight, bias = self.layers[index]
        latents = self.backend.to_tensor(states, weight.shape[1])
        # `out` keeps a caller's autocast away.
        return torch.addmm(bias, latents, weight.T, out=bias.new_empty(len(latents), len(bias)))

    def descend(self, top: States) -> list[States]:
        """Return a draw from the prior, given the last hidden layer."""
        hidden = [top]
        for index in range(len(self.layers) - 1, 0, -1):
            hidden.insert(0, self.backend.draw(self._logits_from(index, hidden[0]).sigmoid_()))
        return hidden

    def sweep(
        self, hidden: list[States], top_logits: Tensor, visible: States, known: States | None = None, beta: float = 1.0
    ) -> Tensor:
        """Redraw every unit of `hidden`, in place, and return log p(known visible units | hidden).

        The likelihood of the visible layer is raised to the power `beta`.
        """
        logits = self.backend.cast(top_logits)
        for index in range(len(hidden) - 1, 0, -1):
            hidden[index] = self.inferences[index].resample(hidden[index], logits, hidden[index - 1])[0]
            logits = self._logits_from(index, hidden[index])
        hidden[0], log_probs = self.inferences[0].resample(hidden[0], logits, visible, known, beta)
        return log_probs


def annealing_path(steps: int) -> list[float]:
    """Return powers of the likelihood from 0 to 1. Most of the change comes at the first small ones."""
    return [(step / steps) ** 2 for step in range(steps + 1)]
