"""Tile sizes, kernel launches and the RNG."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from . import Tuning, sampling

INTERPRETED = bool(triton.knobs.runtime.interpret)
_MULTIPROCESSORS = 128  # About those of an A100 or an H100.

# A program that owns its chains for a block of sweeps takes the fewest rows that a tensor core does.
_LOOPED_TILE = {"ROWS": 16, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8}

Tile = dict[str, int]


def _interpreted_tile(height: int) -> Tile:
    """In the interpreter each program costs the same, whatever its size."""
    return {"ROWS": min(max(triton.next_power_of_2(height) // 2, 16), 2**14), "COLUMNS": 32, "DEPTH": 32}


def grid(height: int, width: int, tile: Tile) -> tuple[int, int]:
    return triton.cdiv(height, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"])


def flat_tile(height: int) -> Tile:
    """Return the tile of a kernel that has no product."""
    return {"ROWS": _interpreted_tile(height)["ROWS"] if INTERPRETED else 16, "COLUMNS": 32}


def looped_tile(height: int) -> Tile:
    return _interpreted_tile(height) if INTERPRETED else _LOOPED_TILE


class Launcher:
    """Launches kernels on one device, and owns their RNG: a seed and a first tick, in device memory.

    Each launch that draws takes the next ticks as a constant. A graph ends by adding the ticks that it took to the
    first tick, so its next replay draws what the same launches would have drawn without a graph.
    """

    captured_generator = None

    def __init__(self, device: torch.device, generator: torch.Generator | None, tuning: Tuning) -> None:
        self.device = device
        self.generator = generator
        self.tuning = tuning
        self.ticks = 0
        self.rng = torch.zeros(2, dtype=torch.int64, device=device)
        self.is_seeded = False

    def __call__(self, kernel: Any, programs: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(programs):
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                kernel[programs](*arguments, **constants)

    def tile(self, height: int, width: int) -> Tile:
        """Return the tile for a product of this shape."""
        if INTERPRETED:
            return _interpreted_tile(height)
        rows, columns, _, _ = large = self.tuning.large_tile
        fills_the_card = triton.cdiv(height, rows) * triton.cdiv(width, columns) >= _MULTIPROCESSORS
        sizes = large if fills_the_card else self.tuning.small_tile
        return dict(zip(("ROWS", "COLUMNS", "DEPTH", "num_warps"), sizes, strict=True))

    def reseed(self, seed: int | None) -> None:
        """Start the RNG again, in place, at `seed` or at one from the generator."""
        if seed is None:  # A caller's own graph may be capturing, which allows no copy from the host.
            self.rng.zero_()[:1].random_(generator=self.generator)
        else:
            self.rng.copy_(torch.tensor([seed, 0], device="cpu"), non_blocking=True)
        self.ticks = 0
        self.is_seeded = True

    def take_ticks(self, count: int = 1) -> tuple[Tensor, int]:
        """Return the RNG, and the first of so many new ticks."""
        if not self.is_seeded:
            self.reseed(None)
        self.ticks += count
        return self.rng, self.ticks - count

    def commit(self) -> None:
        if not self.is_seeded:  # A graph must not hold the seeding.
            self.reseed(None)
        if self.ticks:
            self(sampling.advance, (1,), self.rng, self.ticks)
            self.ticks = 0
