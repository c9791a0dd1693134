"""Draw new rows or sequences from a saved model, in the labels of the file that it was trained on.

Each run draws other rows, unless it is given the --seed that an earlier one printed.
"""

import argparse

from .. import alignments, cli, tables
from .._data.reading.tables import write_frame
from .._data.reading.text import MOST_CELLS
from ..serialization import load
from ._files import add_chain_flags, fresh_seed, parser_for_model, report_formulas, result_path


def _given_cells(pairs: list[str], schema: tables.Schema) -> dict[str, str]:
    """Both a name and a label may hold "=", as in income=<=50K, so the columns' names decide where to part them."""
    given = {}
    for pair in pairs:
        if "=" not in pair:
            raise ValueError(f"--given takes COLUMN=VALUE, got {pair!r}")
        names = [name for name in map(str, schema.names) if pair.startswith(f"{name}=")]
        name = max(names, key=len, default=pair.partition("=")[0])
        if name in given:
            raise ValueError(f"--given names {name!r} twice; draw each of its values in a run of its own")
        given[name] = pair[len(name) + 1 :]
    return given


def parse_arguments() -> argparse.Namespace:
    parser = parser_for_model("sample", __doc__)
    add = parser.add_argument
    add("--count", type=cli.count(1), default=1000, help="how many to draw")
    add("--given", nargs="+", action="extend", default=[], metavar="COLUMN=VALUE", help="cells that all the rows have")
    add_chain_flags(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    path = result_path(arguments, "samples.fasta" if schema.is_alignment else "samples.csv")
    if arguments.count * len(schema.columns) > MOST_CELLS:
        raise ValueError(f"--count {arguments.count} is over the limit of {MOST_CELLS:,} cells; draw them in parts")

    given = _given_cells(arguments.given, schema)
    frame = tables.sample(model, arguments.count, given=given, seed=fresh_seed(arguments.seed), steps=arguments.steps)
    if schema.is_alignment:
        names = [f"sample_{number + 1}" for number in range(len(frame))]
        alignments.write(path, schema.encode(frame).values, schema, names)
    else:
        report_formulas(write_frame(frame, path))
    print(f"{len(frame):,} samples are in {path}")
