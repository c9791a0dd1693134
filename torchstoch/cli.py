"""What every recipe shares: its standard flags, its metrics file and one-line errors."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch

from . import _gpu_check
from ._console import write_utf8
from ._data.columns.numbers import MARKS
from ._data.columns.times import ORDERS
from ._kernels.belief_nets import verdicts
from ._progress import Bar
from ._storage import folders
from ._storage.files import PathLike, atomic_write

__all__ = [
    "add_file_flags",
    "add_resume_flags",
    "check_earlier_run",
    "check_gpu",
    "count",
    "forget_earlier_run",
    "is_leader",
    "parser",
    "prepare_gpu",
    "progress",
    "run",
    "share_out",
    "write_metrics",
    "write_weights",
]


_runs: list[ExitStack] = []  # What each call of `run` that is under way must let go of.


class _Parser(argparse.ArgumentParser):
    shares_out = False

    def parse_known_args(self, *given: Any, **options: Any) -> Any:
        arguments, rest = super().parse_known_args(*given, **options)
        if _runs and is_leader() and getattr(arguments, "out", None) is not None:
            held = _runs[-1]
            held.close()  # A recipe may parse its flags twice.
            held.enter_context(folders.writable(out := Path(arguments.out)))
            if not self.shares_out:
                name = self.prog.removeprefix("torchstoch ")
                held.enter_context(folders.claimed(out, name, getattr(arguments, "overwrite", False)))
        return arguments, rest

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
    if name != "auto":
        return _named_device(name)
    try:
        return _named_device("cuda" if torch.cuda.is_available() else "cpu")
    except _UnusableCard as error:
        print(f"using the CPU, as {error}", file=sys.stderr)
        return torch.device("cpu")


class _UnusableCard(argparse.ArgumentTypeError):
    pass


def _named_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, or auto, got {name!r}")
    index = index or os.environ.get("LOCAL_RANK", "")  # Under torchrun, each process takes its own GPU.
    if int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(
            f"{name} is not there, as PyTorch finds {torch.cuda.device_count()} CUDA GPUs; use --device cpu"
        )
    device = torch.device(f"cuda:{int(index)}" if index else kind)
    try:  # A card is "available" even if this build of PyTorch has no kernels for it.
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise _UnusableCard(
            f"PyTorch {torch.__version__} cannot run on this GPU ({cause}); free the card, or install a build for it"
        ) from None
    return device


def parser(
    name: str, description: str | None, *, device: str = "auto", has_results: bool = True
) -> argparse.ArgumentParser:
    """A parser for the recipe `name`, with `--device` and, if it `has_results`, `--out` and `--seed`.

    `device` is the default. "auto" is a CUDA GPU if one works; a recipe of many tiny steps is faster with "cpu".
    """
    result = _Parser(
        f"torchstoch {name}", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = result.add_argument
    if has_results:
        add("--out", type=Path, default=Path("runs", name), metavar="DIR", help="folder for the results")
        add("--seed", type=count(0), default=0, help="seed of every random choice")
    add("--device", type=_device, default=device, help="cpu, cuda, cuda:N, or auto for a GPU if one works")
    return result


def check_gpu(device: torch.device) -> bool:
    """Try the fast paths of belief nets on `device`, print and record the verdicts, and say whether none failed."""
    if device.type != "cuda":
        print("There is no CUDA GPU in use, so there is nothing to check.")
        return True
    device = torch.empty(0, device=device).device
    found = _gpu_check.check(device)
    print(_gpu_check.report(device, found))
    try:
        verdicts.record(device, found)
    except OSError as error:
        print(f"the verdict could not be kept ({error}); set XDG_CACHE_HOME to a folder of yours", file=sys.stderr)
    return all(verdict.outcome != verdicts.FAILED for verdict in found.values())


def prepare_gpu(device: torch.device, backend: str = "auto") -> None:
    """Call `check_gpu` if this `backend` would be chosen by a verdict on `device`, and there is none yet."""
    if device.type != "cuda" or backend != "auto" or verdicts.recorded(device):
        return
    print("This GPU has not been checked with these versions, so that comes first.", file=sys.stderr)
    try:
        check_gpu(device)
    except torch.OutOfMemoryError as error:
        print(f"going on with the plain path, as {error}", file=sys.stderr)


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the argument `file`, for a table or an alignment, and the options of `tables.read`."""

    def separator(text: str) -> str:
        return "\t" if text in ("tab", "\\t") else text

    add = parser.add_argument
    add("file", type=Path, help="a table (.csv, .tsv, .xlsx, .parquet, .npy) or an alignment (.fasta, .a3m, .sto)")
    add("--separator", type=separator, help="between a table's cells; if not given, the one that parts the lines alike")
    add("--encoding", help="of a table's text, such as cp1252; if not given, UTF-8")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a table's first row names its columns")
    add("--decimal", choices=MARKS, metavar="MARK", help=". or , for columns in which it could also part thousands")
    add("--dates", choices=ORDERS, help="the order of day, month and year, for columns that leave it open")
    add("--missing", nargs="+", action="extend", default=[], metavar="WORD", help="cells that stand for gaps, as -999")


def add_resume_flags(parser: argparse.ArgumentParser, resume: bool = True) -> None:
    """`--overwrite` and, for a recipe with checkpoints, `--resume`."""
    flags = parser.add_mutually_exclusive_group()
    flags.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    if resume:
        flags.add_argument("--resume", action="store_true", help="go on with the run in --out")


def share_out(parser: argparse.ArgumentParser) -> None:
    """Let a recipe that writes no metrics and no model put its files in the `--out` of another."""
    vars(parser)["shares_out"] = True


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
    """With `--overwrite`, delete the metrics, the model and these checkpoints. Call it once the input has been checked.

    They go in that order, so that a kill leaves no metrics without their model and no model without its checkpoint.
    """
    for name in (folders.METRICS, "model.pt", *checkpoints) if arguments.overwrite and is_leader() else []:
        (arguments.out / name).unlink(missing_ok=True)


def is_leader() -> bool:
    """Whether this process is the one to write results: rank 0 under `torchrun`, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    """Yield `items` under a bar with this `label`. A log that is not a terminal gets a line now and then."""
    return Bar(items, label, leave=False)


def write_metrics(folder: PathLike, metrics: Mapping[str, Any]) -> None:
    """Write `folder/metrics.json`, atomically. JSON has no NaN or infinity, so those become null."""
    write_json(Path(folder, folders.METRICS), metrics)


def write_json(path: PathLike, values: Mapping[str, Any]) -> None:
    """Write `values` to `path`, as `write_metrics` does."""
    plain = json.loads(json.dumps(values), parse_constant=lambda _: None)
    with atomic_write(path) as file:
        file.write(json.dumps(plain, indent=2).encode() + b"\n")


def write_weights(path: PathLike, module: torch.nn.Module) -> None:
    """Write a module's `state_dict`, atomically and with its tensors on the CPU, so that it loads anywhere."""
    state = module.state_dict()
    state.update({name: value.cpu() for name, value in state.items() if torch.is_tensor(value)})
    with atomic_write(path) as file:
        torch.save(state, file)


def run(main: Callable[[], None]) -> None:
    """Call a recipe's `main`, and end with one line in place of a traceback on bad input or Ctrl-C.

    When `main` parses its flags, `--out` is refused if it cannot be written to, another run is writing to it, or it
    holds another recipe's metrics.
    """
    write_utf8()
    with_source_line = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        with ExitStack() as held:
            _runs.append(held)
            try:
                main()
            finally:
                _runs.pop()
    except (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    finally:
        warnings.formatwarning = with_source_line
