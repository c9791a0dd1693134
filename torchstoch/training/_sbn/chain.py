"""The Markov chain over a sigmoid belief net's hidden units and weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._kernels.belief_nets.interface import Backend, States, row_sums
from ..._precision import precise, precise_device
from ...nn._latents import Latents, annealing_path
from .conditionals import LayerDraw, draw_top_bias

_ANNEALING_SWEEPS = 10
_PIECE_ROWS = 4096


@dataclass
class Chain:
    """Some directed layers, from the one that gives `visible` up, under independent units at `top_bias`."""

    backend: Backend
    visible: States
    weights: list[LayerDraw]
    top_bias: Tensor
    hidden: list[States]

    @classmethod
    def start(cls, backend: Backend, visible: States, weights: list[LayerDraw], top_bias: Tensor) -> "Chain":
        """Hidden units are brought near their posterior first, or the weights would unlearn what they hold."""
        latents = Latents(backend, [each.layer for each in weights])
        hidden = latents.descend(backend.draw(top_bias.sigmoid().expand(len(visible), -1)))
        for beta in annealing_path(_ANNEALING_SWEEPS)[1:] + [1.0] * (_ANNEALING_SWEEPS // 2):
            latents.sweep(hidden, top_bias[None], visible, beta=beta)
        return cls(backend, visible, weights, top_bias, hidden)

    def sweep(self, generator: torch.Generator, shrink: bool = True) -> tuple[Tensor, list[Tensor]]:
        """Redraw everything once. Returns the mean of log p(v | h), and each hidden layer's rates.

        The hidden units are drawn with γ integrated out, which mixes far better than given γ. That is exact because γ
        is drawn afresh before its next use. Every process must have the same `generator`.
        """
        backend = self.backend
        latents = Latents(self.backend, [each.layer for each in self.weights])
        log_probs = latents.sweep(self.hidden, self.top_bias[None], self.visible)
        layers = zip(self.weights, latents.inferences, self.hidden, [self.visible, *self.hidden], strict=False)
        counts = []
        for weights, inference, inputs, outputs in layers:
            counts.append(precise(row_sums(backend.to_tensor(inputs, len(weights.unit_scales)).T)))
            squares, shifts = inference.moments(inputs, outputs)
            backend.processes.add(squares, shifts, counts[-1])
            weights.redraw(squares.to(weights.values.device), shifts.to(weights.values.device), generator)
            if shrink:
                weights.redraw_prior(generator)
        totals = precise(torch.stack([log_probs.sum(), torch.full_like(log_probs[0], len(log_probs))]))
        backend.processes.add(totals)
        self.top_bias = draw_top_bias(counts[-1], totals[1], generator)
        return totals[0] / totals[1], [count / totals[1] for count in counts]

    def state_dict(self) -> dict[str, Any]:
        sizes = [len(self.weights[0].values), *(len(each.unit_scales) for each in self.weights)]
        states = zip([self.visible, *self.hidden], sizes, strict=True)
        own = [_packed(self.backend, each, size) for each, size in states]
        shared = {"weights": [vars(each) for each in self.weights], "top_bias": self.top_bias, "sizes": sizes}
        return shared | {"states": self.backend.processes.gather(own)}

    @classmethod
    def restore(cls, backend: Backend, state: dict[str, Any]) -> "Chain":
        weights, top_bias = tree_map_only(
            Tensor, lambda each: each.to(precise_device(backend.device)), (state["weights"], state["top_bias"])
        )
        own = zip(state["states"][backend.processes.rank], state["sizes"], strict=True)
        visible, *hidden = (_unpacked(backend, each, size) for each, size in own)
        return cls(backend, visible, [LayerDraw(**each) for each in weights], top_bias, hidden)


def _packed(backend: Backend, states: States, size: int) -> list[Tensor]:
    """In pieces, so that sparse data is never dense all at once."""
    pieces = (backend.to_tensor(states[at : at + _PIECE_ROWS], size) for at in range(0, len(states), _PIECE_ROWS))
    return [torch.from_numpy(np.packbits(piece.bool().numpy(force=True), 1)) for piece in pieces]


def _unpacked(backend: Backend, pieces: list[Tensor], size: int) -> States:
    return backend.join([backend.draw(torch.from_numpy(np.unpackbits(piece.numpy(), 1, size))) for piece in pieces])
