"""Tile sizes, kernel launches, the RNG, and the replay of launches as CUDA graphs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from . import sampling

INTERPRETED = bool(triton.knobs.runtime.interpret)
_MULTIPROCESSORS = 128  # About those of an A100 or an H100.


def tiling(height: int, width: int) -> dict[str, int]:
    """The largest tiles of a product of this shape that still give each multiprocessor one."""
    if INTERPRETED:  # There each program costs the same, whatever its size.
        return {"ROWS": min(max(triton.next_power_of_2(height) // 2, 16), 2**14), "COLUMNS": 32, "DEPTH": 32}
    for rows, columns, warps in ((128, 128, 8), (64, 64, 4), (32, 32, 4)):
        if triton.cdiv(height, rows) * triton.cdiv(width, columns) >= _MULTIPROCESSORS:
            return {"ROWS": rows, "COLUMNS": columns, "DEPTH": 64 if rows < 128 else 32, "num_warps": warps}
    return {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128, "num_warps": 4}


def grid(height: int, width: int, tiles: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(height, tiles["ROWS"]), triton.cdiv(width, tiles["COLUMNS"])


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Launcher:
    """Launches kernels on one device, and owns their RNG: a seed and a first tick, in device memory.

    Each launch that draws takes the next tick as a constant. A graph ends by adding the ticks that it took to the
    first tick, so its next replay draws what the same launches would have drawn without a graph.
    """

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        self.device = device
        self.generator = generator
        self.ticks = 0
        self.rng = torch.zeros(2, dtype=torch.int64, device=device)
        self.is_seeded = False

    def __call__(self, kernel: Any, programs: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(programs):
            with on_device(self.device):
                kernel[programs](*arguments, **constants)

    def reseed(self, seed: int | None) -> None:
        """Start the RNG again, in place, at `seed` or at one from the generator."""
        self.rng.zero_()
        if seed is None:
            self.rng[:1].random_(generator=self.generator)
        else:
            self.rng[:1].fill_(seed)
        self.ticks = 0
        self.is_seeded = True

    def take_tick(self) -> tuple[Tensor, int]:
        if not self.is_seeded:
            self.reseed(None)
        self.ticks += 1
        return self.rng, self.ticks - 1

    def commit_ticks(self) -> None:
        if self.ticks:
            self(sampling.advance, (1,), self.rng, self.ticks)
            self.ticks = 0

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the launches of `work`, which are not run now."""
        if self.device.type != "cuda":
            return work
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache.
        with on_device(self.device), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")  # A DataLoader's threads stay free to use CUDA.
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay


class Replayer:
    """Runs work that only launches kernels, on the same tensors each time that it has the same key.

    The first run with a key compiles the kernels, which a capture may not do. The second captures a graph.
    """

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch
        self.key: Hashable = object()
        self.graph: Callable[[], None] | None = None

    def __call__(self, key: Hashable, work: Callable[[], None]) -> None:
        def work_and_commit() -> None:
            work()
            self.launch.commit_ticks()

        self.launch.commit_ticks()
        if key != self.key:
            self.key = key
            self.graph = None
            work_and_commit()
        else:
            self.graph = self.graph or self.launch.capture(work_and_commit)
            self.graph()
