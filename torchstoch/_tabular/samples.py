"""New rows for a table, with any of their cells given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._data.columns.cells import Cells
from .._data.columns.schema import Schema
from .._seeds import derive_seed
from .._warn import warn
from ..nn import DBN, RBM

Numbers = NDArray[np.float64]

_PIECE_SAMPLES = 10_000
_CHAINS_OF_A_GIVEN_ROW = 64  # So many share enough draws of the whole model to weigh its modes.


def sample_frame(
    model: RBM | DBN, schema: Schema, count: int, given: Mapping[Any, Any], seed: int, steps: int | None, progress: bool
) -> Any:
    """Return `count` rows as a frame, from the model's distribution given the cells of some columns."""
    row, values = _given_row(schema, given)
    known = ~np.isnan(row)
    options: dict[str, Any] = {"progress": progress} | ({} if steps is None else {"steps": steps})
    pieces = []
    for start in range(0, count, _PIECE_SAMPLES):
        size = min(_PIECE_SAMPLES, count - start)
        piece_seed = derive_seed(seed, "sample", start)
        if known.any():
            rows = np.tile(np.nan_to_num(row), (-(-size // _CHAINS_OF_A_GIVEN_ROW), 1))
            result = model.impute(rows, known, chains=_CHAINS_OF_A_GIVEN_ROW, seed=piece_seed, **options)
            pieces.append(result.draws.transpose(0, 1).flatten(0, 1)[:size].cpu())
        else:
            generator = torch.Generator(model._like.device).manual_seed(piece_seed)
            pieces.append(model.sample(size, generator=generator, **options).cpu())
    numbers = torch.cat(pieces).double().numpy()
    rng = np.random.default_rng(seed)
    frame = schema._decode(schema._repaired(numbers, np.broadcast_to(known, numbers.shape), rng), rng, values)
    for place, value in values.items():
        column, cell = schema.columns[place], np.array([value])
        shown = column._shown(cell) if column.times or value.is_integer() else cell
        frame.isetitem(place, type(frame)({0: shown})[0].repeat(count).to_numpy())
    return frame


def _given_row(schema: Schema, given: Mapping[Any, Any]) -> tuple[Numbers, dict[int, float]]:
    """Return the model's numbers for the given cells, with NaN elsewhere, and by place those that are values."""
    import pandas

    places = {str(name): place for place, name in enumerate(schema.names)}
    row = np.full(len(places), np.nan)
    values = {}
    for name, cell in given.items():
        if str(name) not in places:
            raise ValueError(f"given names {name!r}, which is no column; the model's first ones are {schema.names[:8]}")
        column = schema.columns[place := places[str(name)]]
        cells = Cells(pandas.Series([cell]), f"column {name!r} of given", usual_mark=column.decimal_mark)
        is_empty = column._gaps(cells)[0]
        is_known = not column.labels or None not in column._matches(cells).values()
        if not is_known or (is_empty and not column.can_be_empty):
            raise ValueError(f"given has {cell!r} for {name!r}, which the model does not know; the column is {column}")
        row[place] = column._encode(cells)[0]
        if not (column.labels or is_empty):
            value = values[place] = float(column._values(cells)[0])
            if column.bins is not None and not column.bins.edges[0] <= value <= column.bins.edges[-1]:
                warn(f"given has {cell!r} for {name!r}, so rows are drawn as at the nearer end of its range: {column}")
    for rule in schema.rules:
        if not rule.allows(np.nan_to_num(row).clip(0, 2**30).astype(np.int32), ~np.isnan(row)):
            names = [schema.names[place] for place in rule.columns if not np.isnan(row[place])]
            raise ValueError(f"no row of the model's table is like what is given for {names}; change or drop one")
    return row, values
