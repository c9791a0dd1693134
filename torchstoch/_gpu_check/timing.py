"""Timing a path, and choosing Triton's tiles by it."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from .._data.rows import Rows
from .._kernels.belief_nets import select_backend
from .._kernels.belief_nets.cuda import LARGE_TILES, SMALL_TILES, Tuning
from .._kernels.belief_nets.replay import LONGEST, capturing_after
from .._kernels.belief_nets.verdicts import trying
from ..nn import RBM
from ..training._schedule import Schedule
from ..training._source import Source
from ..training._stages import build_stage
from ..training._start import Start
from ..training._trainer import Trainer

_SWEEPS = 10
_WARM_UPS = 2  # The first block compiles, and the second captures.
_ROUNDS = 3


class Size(NamedTuple):
    visible: int
    hidden: int
    rows: int

    def __str__(self) -> str:
        return f"{self.visible} x {self.hidden}, {self.rows} rows"


_SMALL = Size(784, 500, 100)
_LARGE = Size(2048, 1024, 2048)
_LOOPED = (Size(200, 200, 256), Size(784, 200, 256), Size(784, 500, 256))


def training_block(name: str, device: torch.device, size: Size) -> Callable[[], object]:
    """Return a function that takes `LONGEST` steps of PCD-10, as `fit` does when it makes no jumps."""
    rbm = RBM(size.visible, size.hidden, device=device)
    rows = Rows(torch.rand(size.rows, size.visible, device=device) / 4, size.visible)
    stage = build_stage("layer 1", rbm, rbm._backend(name))
    trainer = Trainer(stage, Schedule(None, 1e-3, _SWEEPS), weight_decay=1e-4, eta=8)
    source = Source(rows)
    trainer.start(Start(None, {}), source, size.rows)
    picks = torch.randperm(size.rows, device=device)
    trainer.observe(source.read(stage, picks))
    return partial(trainer.run_block, source, picks.repeat(LONGEST, 1))


def _annealing_block(name: str, device: torch.device, size: Size) -> Callable[[], object]:
    rbm = RBM(size.visible, size.hidden, device=device)
    engine = select_backend(name, rbm.weight)
    machine = engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    starts = engine.draw(torch.rand(size.rows, size.visible))
    components = torch.zeros(size.rows, dtype=torch.long)
    return partial(machine.anneal, starts, torch.linspace(0, 1, LONGEST + 1), rbm.visible_bias[None], components)


def _microseconds(block: Callable[[], object], device: torch.device) -> float:
    """Return the time of one of the steps in a block."""
    times = []
    with capturing_after({LONGEST: 1}):
        for _ in range(_WARM_UPS + _ROUNDS):
            started = time.perf_counter()
            block()
            torch.cuda.synchronize(device)
            times.append(time.perf_counter() - started)
    return 1e6 * min(times[_WARM_UPS:]) / LONGEST


def time_jobs(name: str, device: torch.device) -> dict[str, float]:
    jobs = [
        (f"step of PCD-{_SWEEPS}", training_block, _SMALL),
        (f"step of PCD-{_SWEEPS}", training_block, _LARGE),
        ("sweep of AIS", _annealing_block, _LOOPED[-1]),
    ]
    return {f"{job}, {size}": _microseconds(make(name, device, size), device) for job, make, size in jobs}


def tune(device: torch.device) -> Tuning:
    """Return the fastest tiles, and the size up to which a block of sweeps is faster as one kernel."""

    def measure(tuning: Tuning, make: Callable[..., Callable[[], object]], size: Size) -> float:
        with trying(tuning):
            return _microseconds(make("triton", device, size), device)

    best = Tuning(
        small_tile=min(SMALL_TILES, key=lambda tile: measure(Tuning(small_tile=tile), training_block, _SMALL)),
        large_tile=min(LARGE_TILES, key=lambda tile: measure(Tuning(large_tile=tile), training_block, _LARGE)),
    )
    for size in _LOOPED:
        looped = best._replace(most_looped_weights=size.visible * size.hidden)
        if measure(looped, _annealing_block, size) >= measure(best, _annealing_block, size):
            break
        best = looped
    return best
