"""The Numba back end's inference in a directed layer: it owns the tables and calls the kernels."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...simd.lanes import WIDTH
from ...simd.philox import Stream
from ..interface import Inference
from . import latents, polya_gamma, sampling
from .layout import from_bits, to_bits, to_panels, to_vector, zeros
from .sparse import NEVER_ON, Floats, Words

_BLOCK_ROWS = 2048  # The draws of one tile for this many rows fill half of the second cache.


class NumbaInference(Inference):
    def __init__(self, stream: Stream, weight: Tensor, bias: Tensor) -> None:
        self.stream = stream
        self.weight = weight
        self.panels = to_panels(weight)
        self.bias = to_vector(bias, NEVER_ON)

    @cached_property
    def _tables(self) -> tuple[Floats, ...]:
        rows = pad(self.weight.T, (0, len(self.bias) - len(self.weight))).contiguous()
        growth = torch.stack([rows, -rows], 1).exp_()
        growth[rows.abs().amax(1) > latents.STEEPEST] = torch.nan
        return to_panels(self.weight.T), rows.numpy(), growth.numpy()

    def resample(
        self, inputs: Words, priors: Tensor, outputs: Words, known: Words | None = None, beta: float = 1.0
    ) -> tuple[Words, Tensor]:
        inputs, log_probs = inputs.copy(), np.zeros(len(inputs))
        padded = pad(priors.float(), (0, inputs.shape[1] * WIDTH - priors.shape[1])).contiguous().numpy()
        outputs, known = (outputs, outputs[:0]) if known is None else (outputs & known, known)
        states = (padded, inputs, outputs, known, float(beta), log_probs)
        latents.resample(self.panels, self.bias, *self._tables, *states, *self.stream.take(1))
        return inputs, torch.from_numpy(log_probs)

    def moments(self, inputs: Words, outputs: Words) -> tuple[Tensor, Tensor]:
        units = self.weight.shape[1] + 1
        tiles = len(self.panels)
        later, earlier = torch.tril_indices(units, units)
        squares = zeros(tiles, len(later), WIDTH)
        shifts = zeros(tiles, units, WIDTH)
        for start in range(0, len(inputs), _BLOCK_ROWS):
            block = inputs[start : start + _BLOCK_ROWS]
            bits = np.pad(to_bits(block, units - 1), ((0, 0), (0, 1)), constant_values=1)
            dense = torch.from_numpy(bits).float()
            counts = torch.mm(dense.T, dense, out=torch.empty(units, units, dtype=dense.dtype))[later, earlier]
            starts = pad((counts / polya_gamma.UNROLLED).ceil().long().cumsum(0), (1, 0)).numpy() * polya_gamma.UNROLLED
            offsets = np.full(starts[-1], len(block) * WIDTH, np.uint32)
            polya_gamma.list_pairs(bits, from_bits(bits), starts, offsets)
            polya_gamma.add_moments(
                *(self.panels, sampling.active_lists(block), self.bias, outputs[start : start + _BLOCK_ROWS]),
                *(starts, offsets, squares, shifts, *self.stream.take(polya_gamma.TICKS)),
            )
        by_output = (
            torch.from_numpy(each).mT.flatten(0, 1)[: len(self.weight)].contiguous() for each in (squares, shifts)
        )
        return next(by_output), next(by_output)
