"""Fill the empty cells of a table, or the unknown letters of an alignment, from a saved model.

A gap gets its likeliest category or its expected value, given the rest of its row. With --draw it gets a random
draw, which keeps the spread of the data, as multiple imputation needs. All other cells stay as they are.
"""

import argparse
from typing import Any

import pandas
from torch import Tensor

import torchstoch
from torchstoch import alignments, cli, tables

PIECE_CELLS = 10**6


def fill(model: Any, values: Tensor, known: Tensor | None, arguments: argparse.Namespace) -> Tensor:
    values = values.nan_to_num()
    if known is None:
        return values
    incomplete = (~known).any(1).nonzero()[:, 0]
    for number, rows in enumerate(incomplete.split(max(1, PIECE_CELLS // values.shape[1]))):
        result = model.impute(values[rows], known[rows], seed=arguments.seed * len(values) + number)
        values[rows] = values[rows].where(known[rows], (result.draws[0] if arguments.draw else result.mean).to(values))
    return values


def main() -> None:
    parser = cli.parser("impute", __doc__)
    parser.add_argument("model", help="a model.pt, as train writes it")
    cli.add_file_flags(parser)
    parser.add_argument("--draw", action="store_true", help="fill with random draws, and not with best guesses")
    cli.share_out(parser)
    arguments = parser.parse_args()
    model = torchstoch.load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    path = arguments.file
    if alignments.is_alignment(path):
        alignment = alignments.read(path, schema)
        known = alignment.known
        codes = fill(model, alignment.codes, known, arguments)
        alignments.write(arguments.out / "imputed.fasta", codes, schema, alignment.names)
        sequences = map("".join, schema.decode(codes).to_numpy().tolist())
        frame = pandas.DataFrame({"name": alignment.names, "sequence": sequences})
    else:
        frame = tables.read(path, separator=arguments.separator, encoding=arguments.encoding, header=arguments.header)
        values, known = schema.encode(frame, str(path))
        filled = schema.decode(fill(model, values, known, arguments))
        for column, position in enumerate([] if known is None else schema.positions_in(frame, str(path))):
            cells = frame.iloc[:, position].astype(object)
            assert known is not None
            frame.isetitem(position, cells.where(known[:, column].numpy(), filled.iloc[:, column].to_numpy(object)))
    tables.write(frame, arguments.out / "imputed.csv")
    print(f"{0 if known is None else int((~known).sum()):,} gaps are filled in {arguments.out / 'imputed.csv'}")


if __name__ == "__main__":
    cli.run(main)
