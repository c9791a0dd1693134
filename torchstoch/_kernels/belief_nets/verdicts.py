"""What `torchstoch check-gpu` has found on a card, kept in the user's cache."""

import hashlib
import json
import math
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from platformdirs import user_cache_path

from ..._storage.files import atomic_write
from .cuda import LARGE_TILES, SMALL_TILES, Tuning

PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
_PACKAGE = Path(__file__).parents[2]


class Verdict(NamedTuple):
    """What became of one back end.

    Attributes:
        outcome: `PASSED`, `FAILED` or `SKIPPED`.
        reason: Why it did not pass.
        microseconds: What each job that was timed took, by its name.
        tuning: What was chosen for Triton's kernels.
    """

    outcome: str
    reason: str = ""
    microseconds: dict[str, float] = {}  # noqa: RUF012
    tuning: Tuning = Tuning()

    @classmethod
    def read(cls, saved: list) -> "Verdict":
        """Return the verdict that JSON made this of."""
        outcome, reason, microseconds, (small_tile, large_tile, most_looped_weights) = saved
        tuning = Tuning(tuple(small_tile), tuple(large_tile), int(most_looped_weights))
        if tuning.small_tile not in SMALL_TILES or tuning.large_tile not in LARGE_TILES:
            raise ValueError(f"there are no such tiles as {tuning}")
        return cls(outcome, reason, {job: float(time) for job, time in dict(microseconds).items()}, tuning)


_known: dict[Path, dict[str, Verdict]] = {}
_on_trial: ContextVar[Tuning | None] = ContextVar("tuning on trial", default=None)


def _version(*distributions: str) -> str:
    versions = (found.version for name in distributions for found in metadata.distributions(name=name))
    return next(versions, "not installed")


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"


def _source_checksum() -> str:
    """A checkout changes without a new version. Graphs capture code from all over the package, so all of it counts."""
    digest = hashlib.blake2b(digest_size=4)
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def setting(device: torch.device) -> dict[str, str]:
    """Return all that a verdict holds for: the card, and the versions of the software."""
    major, minor = torch.cuda.get_device_capability(device)
    return {
        "card": f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})",
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "triton": _version("triton", "pytorch-triton", "triton-windows"),
        "torchstoch": f"{_version('torchstoch')} ({_source_checksum()})",
    }


def record_path(device: torch.device) -> Path:
    folder = user_cache_path("torchstoch", appauthor=False)
    return folder / f"gpu-{hashlib.blake2b(json.dumps(setting(device)).encode(), digest_size=8).hexdigest()}.json"


def recorded(device: torch.device) -> dict[str, Verdict]:
    """Return the verdict on each back end. A record that is missing or damaged has none."""
    path = record_path(device)
    if path not in _known:
        try:
            saved = dict(json.loads(path.read_bytes())["verdicts"])
            _known[path] = {name: Verdict.read(verdict) for name, verdict in saved.items()}
        except (OSError, ValueError, KeyError, TypeError):
            return {}
    return _known[path]


def record(device: torch.device, verdicts: dict[str, Verdict]) -> None:
    """Keep the verdicts. They serve this process even if their file cannot be written."""
    path = record_path(device)
    _known[path] = verdicts
    with atomic_write(path) as file:
        file.write(json.dumps({"setting": setting(device), "verdicts": verdicts}, indent=2).encode() + b"\n")


@contextmanager
def trying(tuning: Tuning) -> Iterator[None]:
    """Within this block Triton's kernels take this tuning, and not the recorded one."""
    token = _on_trial.set(tuning)
    try:
        yield
    finally:
        _on_trial.reset(token)


def tuning_for(device: torch.device) -> Tuning:
    verdict = recorded(device).get("triton") if device.type == "cuda" else None
    return _on_trial.get() or (Tuning() if verdict is None else verdict.tuning)


def fastest_first(verdicts: dict[str, Verdict]) -> list[str]:
    """Return the back ends that have passed, by the product of their times, which weighs all jobs alike."""
    passed = [name for name, verdict in verdicts.items() if verdict.outcome == PASSED]
    return sorted(passed, key=lambda name: math.prod(verdicts[name].microseconds.values()))
