"""Proving the fast paths on the user's own card. Each is tried in a child process, where a crash costs nothing."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from .._kernels.belief_nets import cuda, verdicts
from .._kernels.belief_nets.verdicts import FAILED, PASSED, SKIPPED, Verdict
from .._progress import Bar

PATHS = ("torch", "graphs", "triton")
OUT_OF_MEMORY = 75  # The child's exit status. A busy card proves nothing either way.

_CHILD = [sys.executable, "-P", "-m", __name__]
_MOST_SECONDS = 600
_LONGEST_REASON = 300


def check(device: torch.device) -> dict[str, Verdict]:
    """Return the verdict on each path."""
    found = {}
    for name in (bar := Bar(PATHS, "check-gpu", unit="path", leave=False)):
        bar.set_postfix_str(name)
        obstacle = _obstacle_to_triton(device) if name == "triton" else None
        found[name] = _try_in_child(name, device) if obstacle is None else Verdict(SKIPPED, obstacle)
    return found


def _obstacle_to_triton(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < cuda.LEAST_CAPABILITY:
        return "it needs sm_80 or later"
    return "the package triton is not installed" if find_spec("triton") is None else None


def _try_in_child(name: str, device: torch.device) -> Verdict:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "verdict.json")
        command = [*_CHILD, name, str(device), str(result)]
        try:
            child = subprocess.run(command, env=environment, capture_output=True, timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            return Verdict(FAILED, f"it did not end within {_MOST_SECONDS} seconds")
        if child.returncode == OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("the GPU is taken, or has too little free memory; check it when it is idle")
        if child.returncode != 0 or not result.exists():
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return Verdict(FAILED, f"it crashed with status {child.returncode}. {last_words}".strip())
        return Verdict.read(json.loads(result.read_bytes()))


def report(device: torch.device, found: dict[str, Verdict]) -> str:
    """Return the setting, each verdict with its times, and what "auto" makes of them."""
    lines = [f"{name:<12}{value}" for name, value in verdicts.setting(device).items()]
    lines.append("")
    plain_times = found["torch"].microseconds
    for name, verdict in found.items():
        lines.append(f"{name:<12}{verdict.outcome}{': ' * bool(verdict.reason)}{verdict.reason[:_LONGEST_REASON]}")
        for job, time in verdict.microseconds.items():
            gain = f"{plain_times[job] / time:7.1f}x" if job in plain_times else ""
            lines.append(f"  {job:<44}{time:>10,.0f} us{gain}")
        if name == "triton" and verdict.outcome == PASSED:
            lines.append(f"  {verdict.tuning}")
    best = next(iter(verdicts.fastest_first(found)), "torch")
    return "\n".join([*lines, "", f"backend='auto' takes {best!r} on this card."])
