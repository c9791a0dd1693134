"""Sweeps over the spins of a sparse quadratic model: compiled on a CPU, and by colours on other devices."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._precision import has_float64


class Couplings:
    """The function ½ sᵀKs + hᵀs + offset of spins s, which are int8 rows of ±1. K is symmetric, with no diagonal."""

    def __init__(self, matrix: Tensor, fields: Tensor, offset: float) -> None:
        self.matrix = matrix
        self.fields = fields
        self.offset = offset
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._colours: dict[torch.device, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def values(self, spins: Tensor) -> Tensor:
        if not has_float64(spins.device):
            return self.values(spins.cpu()).float().to(spins.device)
        if spins.device not in self._on_device:
            self._on_device[spins.device] = self.matrix.to(spins.device), self.fields.to(spins.device)
        (matrix, fields) = self._on_device[spins.device]
        columns = spins.T.to(torch.float64).contiguous()
        return ((matrix @ columns / 2 + fields[:, None]) * columns).sum(0) + self.offset

    def temperatures(self) -> tuple[float, float]:
        """From about where a spin glass freezes, the typical field on a random spin, to where weak bonds hold."""
        squares = self.fields.square().index_add(0, self.matrix.indices()[0], self.matrix.values().square())
        typical = float(squares.mean().sqrt()) or 1.0
        sizes = torch.cat([self.matrix.values(), self.fields]).abs()
        sizes = sizes[sizes > 1e-9 * typical]
        weak = float(sizes.kthvalue(len(sizes) // 10 + 1).values) if len(sizes) else typical
        return 0.8 * typical, min(0.15 * typical, weak)

    @cached_property
    def _arrays(self) -> tuple[Any, ...]:
        rows, columns = self.matrix.indices()
        starts = torch.searchsorted(rows, torch.arange(len(self.fields) + 1, device="cpu")).numpy().astype(np.uint64)
        return starts, columns.numpy().astype(np.uint32), self.matrix.values().numpy(), self.fields.numpy()

    def sweep(self, spins: Tensor, beta: float) -> Tensor:
        """Redraw each spin in turn from its conditional."""
        if not has_float64(spins.device):
            return self.sweep(spins.cpu(), beta).to(spins.device)
        if not spins.is_cpu:
            return self.sweep_by_colours(spins, beta)
        from .cpu import heat_bath

        spins = spins.clone(memory_format=torch.contiguous_format)
        heat_bath(*self._arrays, spins.numpy(), float(beta), _seed())
        return spins

    def sweep_by_colours(self, spins: Tensor, beta: float) -> Tensor:
        """Spins of one colour share no bond, so they can be redrawn together."""
        if spins.device not in self._colours:
            from .cpu import colour

            colours = torch.from_numpy(colour(*self._arrays[:2]))
            groups = colours.argsort().split(colours.bincount().tolist())
            self._colours[spins.device] = [
                (
                    group.to(spins.device),
                    self.matrix.index_select(0, group).coalesce().to(spins.device),
                    self.fields[group, None].to(spins.device),
                )
                for group in groups
            ]
        columns = spins.T.to(torch.float64).contiguous()
        for group, rows, fields in self._colours[spins.device]:
            chances = (2 * beta * (rows @ columns + fields)).sigmoid()
            columns[group] = torch.rand_like(chances).lt_(chances) * 2 - 1
        return columns.T.to(torch.int8)

    def cool(self, spins: Tensor, best: Tensor, temperatures: Tensor) -> Tensor:
        """On a CPU, make a Metropolis sweep at each temperature, in place. Returns the mean value after each."""
        from .cpu import cool

        history = np.empty((len(spins), len(temperatures)))
        values = self.values(spins).numpy()
        best_values = self.values(best).numpy()
        cool(*self._arrays, spins.numpy(), best.numpy(), values, best_values, temperatures.numpy(), history, _seed())
        return torch.from_numpy(history.mean(0))


def _seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
