"""Fill the empty cells of a table, or the unknown letters of an alignment, from a saved model.

A gap gets its likeliest category or its expected value, given the rest of its row. With --draw it gets a random
draw, which keeps the spread of the data, as multiple imputation needs. All other cells stay as they are.
"""

import pandas

from .. import alignments, cli, tables
from ..serialization import load


def main() -> None:
    parser = cli.parser("impute", __doc__)
    parser.add_argument("model", help="a model.pt, as train writes it")
    cli.add_file_flags(parser)
    parser.add_argument("--draw", action="store_true", help="fill with random draws, and not with best guesses")
    cli.share_out(parser)
    arguments = parser.parse_args()
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    path = arguments.file
    options = {"draw": arguments.draw, "seed": arguments.seed, "name": str(path)}
    if alignments.is_alignment(path):
        alignment = alignments.read(path, schema)
        known = alignment.known
        letters = schema.decode(alignment.codes)
        if known is not None:
            letters = tables.impute(model, letters.where(known.numpy()), **options)
        alignments.write(arguments.out / "imputed.fasta", schema.encode(letters).values, schema, alignment.names)
        frame = pandas.DataFrame({"name": alignment.names, "sequence": map("".join, letters.to_numpy().tolist())})
    else:
        frame = tables.read(path, separator=arguments.separator, encoding=arguments.encoding, header=arguments.header)
        known = schema.encode(frame, str(path)).known
        frame = tables.impute(model, frame, **options)
    tables.write(frame, arguments.out / "imputed.csv")
    print(f"{0 if known is None else int((~known).sum()):,} gaps are filled in {arguments.out / 'imputed.csv'}")
