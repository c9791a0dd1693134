"""The Numba back end's inference in a directed layer: it owns the tables and calls the kernels."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._units import Weights
from ...simd.lanes import WIDTH
from ...simd.rng import CounterRNG
from ..interface import Inference
from . import latents, polya_gamma, sampling
from .layout import check_states, from_bits, tile_count, to_bits, zeros
from .packed import PackedWeights
from .sparse import Floats, Words

_BLOCK_ROWS = 2048  # The draws of one tile for this many rows fill half of the second cache.


class NumbaInference(Inference):
    def __init__(self, rng: CounterRNG, weight: Tensor, bias: Tensor) -> None:
        self.rng = rng
        self.weight = weight
        self.output_tiles, self.input_tiles = map(tile_count, weight.shape)
        self.packed = PackedWeights(Weights(weight, bias, weight.new_zeros(weight.shape[1])), rounds=False)

    @cached_property
    def _tables(self) -> latents.Tables:
        rows = pad(self.weight.T, (0, self.output_tiles * WIDTH - len(self.weight))).contiguous()
        growth = torch.stack([rows, -rows], 1).exp_()
        growth[rows.abs().amax(1) > latents.STEEPEST] = torch.nan
        return latents.Tables(self.packed.down.panels, rows.numpy(), growth.numpy())

    def resample(
        self, inputs: Words, priors: Tensor, outputs: Words, known: Words | None = None, beta: float = 1.0
    ) -> tuple[Words, Tensor]:
        inputs = check_states(inputs, self.input_tiles).copy()
        outputs = check_states(outputs, self.output_tiles, len(inputs))
        if known is None:
            known = outputs[:0]
        else:
            known = check_states(known, self.output_tiles, len(inputs))
            outputs = outputs & known
        padded_priors = pad(priors.float(), (0, self.input_tiles * WIDTH - priors.shape[1])).contiguous().numpy()
        evidence = latents.Evidence(padded_priors, outputs, known, float(beta))
        log_probs = np.zeros(len(inputs))
        latents.resample(self.packed.up, self._tables, evidence, inputs, log_probs, self.rng.take(1))
        return inputs, torch.from_numpy(log_probs)

    def moments(self, inputs: Words, outputs: Words) -> tuple[Tensor, Tensor]:
        inputs = check_states(inputs, self.input_tiles)
        outputs = check_states(outputs, self.output_tiles, len(inputs))
        units = self.weight.shape[1] + 1
        pair_count = units * (units + 1) // 2
        moments = polya_gamma.Moments(
            zeros(self.output_tiles, pair_count, WIDTH), zeros(self.output_tiles, units, WIDTH)
        )
        for start in range(0, len(inputs), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            lists = sampling.active_lists(inputs[rows])
            pairs = _list_pairs(inputs[rows], units)
            key = self.rng.take(polya_gamma.TICKS)
            polya_gamma.add_moments(self.packed.up, lists, outputs[rows], pairs, moments, key)
        return self._by_output(moments.squares), self._by_output(moments.shifts)

    def _by_output(self, sums: Floats) -> Tensor:
        return torch.from_numpy(sums).mT.flatten(0, 1)[: len(self.weight)].contiguous()


def _list_pairs(inputs: Words, units: int) -> polya_gamma.Pairs:
    """List the rows for each pair of `units`, of which the last is always on."""
    bits = np.pad(to_bits(inputs, units - 1), ((0, 0), (0, 1)), constant_values=1)
    dense = torch.from_numpy(bits).float()
    later, earlier = torch.tril_indices(units, units, device="cpu")
    counts = torch.mm(dense.T, dense, out=dense.new_empty(units, units))[later, earlier]
    starts = pad((counts / polya_gamma.UNROLLED).ceil().long().cumsum(0), (1, 0)).numpy() * polya_gamma.UNROLLED
    offsets = np.full(starts[-1], len(inputs) * WIDTH, np.uint32)
    polya_gamma.list_pairs(bits, from_bits(bits), starts, offsets)
    return polya_gamma.Pairs(starts, offsets)
