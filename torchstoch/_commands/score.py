"""Give each row or sequence of a file its log-likelihood under a saved model. Low scores mark unusual rows.

Columns are matched by name, and any that the model lacks, such as ids, are copied to the result. A row with gaps
gets the likelihood of its known cells, so it compares only with rows that have the same gaps.
"""

import pandas

from .. import alignments, cli, tables
from ..likelihood import log_likelihood
from ..serialization import load


def main() -> None:
    parser = cli.parser("score", __doc__)
    parser.add_argument("model", help="a model.pt, as train writes it")
    cli.add_file_flags(parser)
    cli.share_out(parser)
    arguments = parser.parse_args()
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    path = arguments.file
    if alignments.is_alignment(path):
        alignment = alignments.read(path, schema)
        values = alignment.codes
        known = alignment.known
        result = pandas.DataFrame({"name": alignment.names})
    else:
        frame = tables.read(path, separator=arguments.separator, encoding=arguments.encoding, header=arguments.header)
        values, known = schema.encode(frame, str(path))
        result = frame.drop(columns=frame.columns[schema.positions_in(frame, str(path))]).reset_index(drop=True)
        result.insert(0, "row", range(1, len(frame) + 1), allow_duplicates=True)

    estimate = log_likelihood(model, values, mask=known, seed=arguments.seed)
    assert estimate.per_example is not None
    if known is not None:
        result.insert(result.shape[1], "gaps", (~known).sum(1).numpy(), allow_duplicates=True)
    result.insert(result.shape[1], "log_likelihood", estimate.per_example.cpu().numpy().round(4), allow_duplicates=True)
    tables.write(result, arguments.out / "scores.csv")
    print(f"The mean log-likelihood of {len(result):,} rows is {estimate}. Each is in {arguments.out / 'scores.csv'}")
