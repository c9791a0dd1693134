"""The child process, which tries one path. Its arguments are the path, the device and a file for the verdict."""

import json
import sys
from pathlib import Path

import torch

from .._kernels.belief_nets.cuda import Tuning
from .._kernels.belief_nets.verdicts import FAILED, PASSED, Verdict, trying
from . import OUT_OF_MEMORY, timing, trials


def judge(name: str, device: torch.device) -> Verdict:
    """Triton is tuned first, so that the kernels that are tried are those that will be used."""
    doing = "choosing tiles"
    try:
        tuning = timing.tune(device) if name == "triton" else Tuning()
        with trying(tuning):
            for trial in trials.TRIALS:
                doing = trial.__name__.replace("_", " ")
                trials.run(trial, name, device)
            doing = "timing"
            return Verdict(PASSED, "", timing.time_jobs(name, device), tuning)
    except torch.OutOfMemoryError:
        sys.exit(OUT_OF_MEMORY)
    except Exception as error:  # Compilers and drivers raise errors of every kind.
        return Verdict(FAILED, f"{doing}: {type(error).__name__}: {' '.join(str(error).split())}")


def main() -> None:
    name, device_name, result = sys.argv[1:]
    device = torch.device(device_name)
    torch.cuda.set_device(device)
    Path(result).write_text(json.dumps(judge(name, device)))


if __name__ == "__main__":
    main()
