"""Inference in a directed layer, in plain PyTorch."""

import torch
from torch import Tensor

from ...._units import Units
from ..interface import Backend, Inference, States, row_sums
from .polya_gamma import polya_gamma

# The entries of a piece: what stays in a CPU's cache, and what keeps a GPU busy.
_CPU_PIECE = 2**17
_GPU_PIECE = 2**26
_PAIR_ENTRIES = 2**25


class PlainInference(Inference):
    def __init__(self, weight: Tensor, bias: Tensor, units: Units, generator: torch.Generator | None) -> None:
        self.weight = weight
        self.bias = bias
        self.units = units
        self.generator = generator

    def resample(
        self, inputs: Tensor, priors: Tensor, outputs: Tensor, known: Tensor | None = None, beta: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        inputs = inputs.clone()
        priors = priors.expand_as(inputs)
        size = max(1, (_CPU_PIECE if inputs.is_cpu else _GPU_PIECE) // len(self.bias))
        with torch.autocast(inputs.device.type, enabled=False):
            log_probs = [
                self._sweep(inputs[rows], priors[rows], outputs[rows], None if known is None else known[rows], beta)
                for rows in (slice(start, start + size) for start in range(0, len(inputs), size))
            ]
        return inputs, torch.cat(log_probs)

    def _sweep(self, inputs: Tensor, priors: Tensor, outputs: Tensor, known: Tensor | None, beta: float) -> Tensor:
        def of_known(terms: Tensor) -> Tensor:
            return terms if known is None else terms * known

        fields = torch.addmm(self.bias, inputs, self.weight.T)
        noise = torch.empty_like(inputs).uniform_(generator=self.generator).logit_()
        # An input ends up on if turning it on raises the normalizers by less than this.
        margins = priors + beta * of_known(self.units.statistic(outputs)) @ self.weight + noise
        normalizers = of_known(self.units.log_normalizer(fields)).sum(1)
        for column, weights, margin in zip(inputs.T, self.weight.T.contiguous(), margins.T, strict=True):
            signs = 1 - 2 * column
            flipped = of_known(self.units.log_normalizer(fields.addr(signs, weights))).sum(1)
            flips = beta * (flipped - normalizers) < signs * margin
            normalizers = flipped.where(flips, normalizers)
            column += signs * flips
            fields.addr_(signs * flips, weights)
        return row_sums(of_known(self.units.log_prob(fields, outputs)))

    def moments(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        units = inputs.shape[1] + 1
        later, earlier = torch.tril_indices(units, units, device=inputs.device)
        squares = inputs.new_zeros(len(self.bias), len(later))
        shifts = inputs.new_zeros(len(self.bias), units)
        size = max(1, _PAIR_ENTRIES // max(len(later), len(self.bias)))
        with torch.autocast(inputs.device.type, enabled=False):
            for input_rows, output_rows in zip(inputs.split(size), outputs.split(size), strict=True):
                draws = polya_gamma(torch.addmm(self.bias, input_rows, self.weight.T), self.generator)
                by_unit = torch.nn.functional.pad(input_rows, (0, 1), value=1).T.contiguous()
                squares.addmm_(draws.T, by_unit[later].mul_(by_unit[earlier]).T)
                shifts.addmm_(output_rows.T - 0.5, by_unit.T)
        return squares, shifts


class ConvertedInference(Inference):
    """Serves a `backend` whose states are bits, and that has no kernel for these units."""

    def __init__(self, backend: Backend, plain: PlainInference) -> None:
        self.backend = backend
        self.plain = plain

    def _tensors(self, inputs: States, outputs: States) -> tuple[Tensor, Tensor]:
        output_width, input_width = self.plain.weight.shape
        return self.backend.to_tensor(inputs, input_width), self.backend.to_tensor(outputs, output_width)

    def resample(
        self, inputs: States, priors: Tensor, outputs: States, known: States | None = None, beta: float = 1.0
    ) -> tuple[States, Tensor]:
        inputs, outputs = self._tensors(inputs, outputs)
        known = None if known is None else self.backend.to_tensor(known, outputs.shape[1])
        inputs, log_probs = self.plain.resample(inputs, priors, outputs, known, beta)
        return self.backend.draw(inputs), log_probs

    def moments(self, inputs: States, outputs: States) -> tuple[Tensor, Tensor]:
        return self.plain.moments(*self._tensors(inputs, outputs))
