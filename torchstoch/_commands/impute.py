"""Fill the empty cells of a table, or the unknown letters of an alignment, from a saved model.

A gap gets its likeliest category or its expected value, given the rest of its row. With --draw it gets a random
draw, which keeps the spread of the data; each run draws anew, as multiple imputation needs. The result is a copy of
the file in which only the gaps differ.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas

from .. import alignments, cli, tables
from .._data.columns.filling import with_cells
from .._data.reading.alignments import STOCKHOLM_SUFFIXES, AlignmentFile
from .._data.reading.tables import suffix_of_copy, write_frame
from .._data.reading.text import bare_suffix
from .._tabular.gaps import GapFiller
from ..serialization import load
from ._files import add_chain_flags, fresh_seed, parser_for_model, read_table, report_formulas, result_path


def fill_table(arguments: argparse.Namespace, filler: GapFiller) -> tuple[int, Path]:
    target = result_path(arguments, f"imputed{suffix_of_copy(arguments.file)}")
    file = read_table(arguments)
    changes = filler.new_cells(file.frame, str(arguments.file))
    if file.places:
        report_formulas(file.copy(target, changes))
    else:
        report_formulas(write_frame(with_cells(file.frame, changes), target))
    return sum(map(len, changes.values())), target


def fill_alignment(arguments: argparse.Namespace, filler: GapFiller) -> tuple[int, Path]:
    """Letters such as U or R, which say something that the model has no code for, stay."""
    target = result_path(
        arguments, "imputed.sto" if bare_suffix(arguments.file) in STOCKHOLM_SUFFIXES else "imputed.fasta"
    )
    table_target = result_path(arguments, "imputed.csv")
    schema = filler.schema
    file = AlignmentFile.read(arguments.file)
    alignment = alignments._encode(file, arguments.file, schema)
    sequences = list(map(list, file.aligned()))
    unknown = "X?" if "".join(map(str, schema.columns[0].labels)) == alignments.PROTEIN else "NX?"
    changes: dict[int, dict[int, str]] = {}
    if alignment.known is not None:
        rows = np.flatnonzero(~alignment.known.all(1).numpy())
        frame = schema.decode(alignment.codes[rows]).where(alignment.known[rows].numpy())
        for site, letters in filler.new_cells(frame, str(arguments.file)).items():
            for row, letter in zip(rows[letters.index].tolist(), letters, strict=True):
                if sequences[row][site] in unknown:
                    sequences[row][site] = changes.setdefault(row, {})[site] = letter
    file.copy(target, changes)
    table = pandas.DataFrame({"name": alignment.names, "sequence": list(map("".join, sequences))})
    report_formulas(write_frame(table, table_target))
    return sum(map(len, changes.values())), target


def main() -> None:
    parser = parser_for_model("impute", __doc__)
    cli.add_file_flags(parser)
    parser.add_argument("--draw", action="store_true", help="fill with random draws, and not with best guesses")
    add_chain_flags(parser)
    arguments = parser.parse_args()
    model = load(arguments.model, device=arguments.device)
    seed = fresh_seed(arguments.seed) if arguments.draw else arguments.seed or 0
    filler = GapFiller(model, tables.schema_of(model), arguments.draw, seed, arguments.steps, progress=True)
    count, target = (fill_alignment if alignments.is_alignment(arguments.file) else fill_table)(arguments, filler)
    print(f"{count:,} gaps are filled in {target}")
