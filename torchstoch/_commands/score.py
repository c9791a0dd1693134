"""Give each row or sequence of a file its log-likelihood under a saved model. Low scores mark unusual rows.

Columns are matched by name, and any that the model lacks, such as ids, are copied to the result. A row with gaps
gets the likelihood of its known cells, so it compares only with rows that have the same gaps.
"""

import pandas
import torch

from .. import alignments, cli, tables
from .._data.columns.column import OTHER
from .._data.reading.tables import write_frame
from .._warn import warn
from ..likelihood import log_likelihood
from ..serialization import load
from ._files import parser_for_model, read_table, report_formulas, result_path


def _warn_of_pooled_cells(schema: tables.Schema, values: torch.Tensor) -> None:
    codes = {place: code for place, column in enumerate(schema.columns) if (code := column._pooled_code) is not None}
    counts = {schema.names[place]: int((values[:, place] == code).sum()) for place, code in codes.items()}
    if found := ", ".join(f"{count:,} in {name!r}" for name, count in counts.items() if count):
        warn(f"cells with labels that the model does not know, or saw seldom, count as {OTHER!r}: {found}")


def main() -> None:
    parser = parser_for_model("score", __doc__)
    cli.add_file_flags(parser)
    arguments = parser.parse_args()
    target = result_path(arguments, "scores.csv")
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    name = str(arguments.file)
    in_bins: torch.Tensor | float = 0.0
    if alignments.is_alignment(arguments.file):
        alignment = alignments.read(arguments.file, schema)
        values, known = alignment.codes, alignment.known
        result = pandas.DataFrame({"name": alignment.names})
    else:
        frame = read_table(arguments).frame
        values, known = schema.encode(frame, name)
        _warn_of_pooled_cells(schema, values)
        in_bins = schema._log_densities_in_bins(frame, name, known)
        result = frame.drop(columns=frame.columns[schema.positions_in(frame, name)]).reset_index(drop=True)
        result.insert(0, "row", range(1, len(frame) + 1), allow_duplicates=True)

    estimate = log_likelihood(model, values, mask=known, seed=arguments.seed)
    assert estimate.per_example is not None
    scores = estimate.per_example.cpu() + in_bins
    if known is not None:
        result.insert(result.shape[1], "gaps", (~known).sum(1).numpy(), allow_duplicates=True)
    result.insert(result.shape[1], "log_likelihood", scores.numpy().round(4), allow_duplicates=True)
    report_formulas(write_frame(result, target))
    mean = f"{scores.mean():.2f} ± {estimate.stderr:.2f} nats"
    print(f"The mean log-likelihood of {len(result):,} rows is {mean}. Each is in {target}")
