"""What the commands on files share: their flags, their input, and the guard on their results."""

import argparse
import secrets
from collections.abc import Iterable
from pathlib import Path

from .. import cli
from .._data.columns.cells import Options
from .._data.reading.tables import TableFile


def parser_for_model(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return the parser of a command that takes a saved model, and puts its results beside those of others."""
    parser = cli.parser(name, description)
    parser.add_argument("model", type=Path, help="a model.pt, as train writes it")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in --out")
    cli.share_out(parser)
    return parser


def add_chain_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that draws: its seed is fresh unless given, and warnings may ask for more steps."""
    parser.add_argument("--steps", type=cli.count(1), help="the length of the chains; raise it if a warning says so")
    parser.set_defaults(seed=None)


def fresh_seed(given: int | None) -> int:
    """Return the seed of a command that draws, and print it so that the run can be repeated."""
    seed = secrets.randbelow(10**9) if given is None else given
    print(f"Drawing with --seed {seed}")
    return seed


def check_not_input(arguments: argparse.Namespace, names: Iterable[str]) -> None:
    """Refuse an `--out` in which one of these results would replace a file that the command reads, by any link."""
    inputs = [getattr(arguments, each) for each in ("model", "file") if hasattr(arguments, each)]
    for path in [arguments.out / name for name in names]:
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise ValueError(f"{path} is an input, and the result would replace it; choose another --out")


def result_path(arguments: argparse.Namespace, name: str) -> Path:
    """Return where a result goes, if that is neither an input nor, unless `--overwrite` is given, an earlier result."""
    check_not_input(arguments, [name])
    path = arguments.out / name
    if path.exists() and not arguments.overwrite:
        raise ValueError(f"{path} exists already; add --overwrite, or choose another --out")
    return path


def read_table(arguments: argparse.Namespace) -> TableFile:
    options = Options(arguments.separator, arguments.decimal, arguments.dates, tuple(arguments.missing))
    return TableFile.read(arguments.file, options, arguments.encoding, arguments.header)


def report_formulas(count: int) -> None:
    if count:
        print(f"{count:,} cells that a spreadsheet would run as formulas have an apostrophe in front.")
