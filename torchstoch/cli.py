"""What every recipe shares: its standard flags, its metrics file and one-line errors."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from ._progress import Bar
from ._storage.files import PathLike, atomic_write

__all__ = [
    "add_resume_flags",
    "check_earlier_run",
    "count",
    "forget_earlier_run",
    "is_leader",
    "parser",
    "progress",
    "run",
    "write_metrics",
    "write_weights",
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def count(minimum: int) -> Callable[[str], int]:
    """An argparse type for a whole number of at least `minimum`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, got {text!r}")
        return int(text)

    return parse


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, got {name!r}")
    index = index or os.environ.get("LOCAL_RANK", "")  # Under torchrun, each process takes its own GPU.
    if int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(
            f"{name} is not there, as PyTorch finds {torch.cuda.device_count()} CUDA GPUs; use --device cpu"
        )
    return torch.device(f"cuda:{int(index)}" if index else kind)


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for the recipe `name`, with `--out`, `--seed` and `--device`."""
    result = _Parser(
        f"torchstoch {name}", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    result.add_argument("--out", type=Path, default=Path("runs", name), metavar="DIR", help="folder for the results")
    result.add_argument("--seed", type=count(0), default=0, help="seed of every random choice")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    result.add_argument("--device", type=_device, default=device, help="cpu, cuda or cuda:N")
    return result


def add_resume_flags(parser: argparse.ArgumentParser, resume: bool = True) -> None:
    """`--overwrite` and, for a recipe with checkpoints, `--resume`."""
    flags = parser.add_mutually_exclusive_group()
    flags.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    if resume:
        flags.add_argument("--resume", action="store_true", help="go on with the run in --out")


def check_earlier_run(arguments: argparse.Namespace, checkpoints: Sequence[str]) -> None:
    """Refuse to replace a `model.pt` or one of these checkpoints in `--out` unasked."""
    found = [name for name in ("model.pt", *checkpoints) if (arguments.out / name).exists()]
    resumes = getattr(arguments, "resume", False)
    flags = "--resume or --overwrite" if checkpoints else "--overwrite"
    if found and not (resumes or arguments.overwrite):
        raise ValueError(f"{arguments.out} holds an earlier run; add {flags}, or choose another --out")
    if resumes and found and checkpoints[0] not in found:
        raise ValueError(f"{arguments.out} holds a model but no checkpoint to resume; choose another --out")


def forget_earlier_run(arguments: argparse.Namespace, checkpoints: Sequence[str]) -> None:
    """With `--overwrite`, delete these checkpoints. Call it once the input has been checked."""
    for name in checkpoints if arguments.overwrite and is_leader() else []:
        (arguments.out / name).unlink(missing_ok=True)


def is_leader() -> bool:
    """Whether this process is the one to write results: rank 0 under `torchrun`, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    """Yield `items` under a bar with this `label`. A log that is not a terminal gets a line now and then."""
    return Bar(items, label, leave=False)


def write_metrics(folder: PathLike, metrics: Mapping[str, Any]) -> None:
    """Write `folder/metrics.json`, atomically."""
    with atomic_write(Path(folder, "metrics.json")) as file:
        file.write(json.dumps(metrics, indent=2).encode() + b"\n")


def write_weights(path: PathLike, module: torch.nn.Module) -> None:
    """Write a module's `state_dict`, atomically."""
    with atomic_write(path) as file:
        torch.save(module.state_dict(), file)


def run(main: Callable[[], None]) -> None:
    """Call a recipe's `main`, and end with one line in place of a traceback on bad input or Ctrl-C."""
    try:
        main()
    except (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
