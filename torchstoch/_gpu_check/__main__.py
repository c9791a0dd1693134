"""The child process, which tries one path. Its arguments are the path, the device and a file for the verdict."""

import json
import sys
from pathlib import Path

import torch

from .._kernels.belief_nets.cuda import Tuning
from .._kernels.belief_nets.verdicts import FAILED, PASSED, Verdict, trying
from . import OUT_OF_MEMORY, timing, trials

# The driver and cuBLAS report these as plain errors. A verdict on them would outlast the other job.
_SIGNS_OF_A_BUSY_CARD = ("out of memory", "ALLOC_FAILED", "busy or unavailable")


def judge(name: str, device: torch.device) -> Verdict:
    """Triton is tuned first, so that the kernels that are tried are those that will be used."""
    doing = "starting"
    try:
        torch.cuda.set_device(device)
        doing = "choosing tiles"
        tuning = timing.tune(device) if name == "triton" else Tuning()
        with trying(tuning):
            for trial in trials.TRIALS:
                doing = trial.__name__.replace("_", " ")
                trials.run(trial, name, device)
            doing = "timing"
            return Verdict(PASSED, "", timing.time_jobs(name, device), tuning)
    except Exception as error:  # Compilers and drivers raise errors of every kind.
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_A_BUSY_CARD):
            sys.exit(OUT_OF_MEMORY)
        return Verdict(FAILED, f"{doing}: {type(error).__name__}: {' '.join(str(error).split())}")


def main() -> None:
    name, device_name, result = sys.argv[1:]
    Path(result).write_text(json.dumps(judge(name, torch.device(device_name))))


if __name__ == "__main__":
    main()
