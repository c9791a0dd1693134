"""The names, kinds and categories of a table's columns, which turn users' own labels into numbers and back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..._seeds import resolve_seed
from ..frames import frame_numbers, is_frame, match_columns
from ..rows import Rows, as_mask
from .bins import Bins
from .cells import Cells, Label, Table
from .column import Column
from .rules import Rule, repair
from .scales import Scale
from .spans import Span, keep_spans, places_of


class Encoded(NamedTuple):
    """A table as numbers, of shape (rows, columns). `known` is False in its gaps, or None if it has none."""

    values: Tensor
    known: Tensor | None


@dataclass(frozen=True)
class Schema:
    """What a model remembers of its table: its `columns`, whether they are the sites of an alignment, and their rules.

    Attributes:
        rules: What all the training rows keep to, as when one column determines another.
        spans: The pairs of times of which one always follows the other.
        missing: The words that were named as gaps when the table was read. They are gaps in any later table too.
    """

    columns: tuple[Column, ...]
    is_alignment: bool = False
    rules: tuple[Rule, ...] = field(default=(), repr=False)
    spans: tuple[Span, ...] = field(default=(), repr=False)
    missing: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        """Return a line for each column, or for each run of columns that are alike, and one for their rules."""
        runs: list[list[Column]] = []
        for column in self.columns:
            if runs and str(runs[-1][0]) == str(column):
                runs[-1].append(column)
            else:
                runs.append([column])
        lines = [f"{_names(run)}: {run[0]}" for run in runs]
        groups = [_names([self.columns[place] for place in rule.columns], " and ") for rule in self.rules]
        groups += [f"{self.names[span.end]!r} follows {self.names[span.start]!r}" for span in self.spans]
        if groups:
            rest = f"; and {len(groups) - 4} more" * (len(groups) > 4)
            lines.append(f"kept consistent: {'; '.join(groups[:4])}{rest}")
        return "\n".join(lines)

    @property
    def names(self) -> list[Label]:
        """The header of each column."""
        return [column.name for column in self.columns]

    @property
    def unit_options(self) -> dict[str, Any]:
        """The arguments `visible` and `categories` of a model for these columns."""
        kinds = [column.kind for column in self.columns]
        if "ordered" in kinds:  # The Triton kernels take a table only if every column is a choice.
            kinds = ["categorical" if kind == "binary" else kind for kind in kinds]
        categories: list[Any] = []
        for column, kind in zip(self.columns, kinds, strict=True):
            if column.bins is not None:
                categories.append(column.bins.places() + [None] * column.can_be_empty)
            else:
                categories.append(column._size if kind == "categorical" else None)
        return {"visible": kinds, "categories": categories}

    def positions_in(self, frame: Any, name: str = "data") -> list[int]:
        """Return where each column is in a pandas `frame`, which messages call `name`.

        Columns are matched by name, and count by position only if one side has just the numbers 0, 1, 2 and so on.
        """
        if not is_frame(frame):
            raise ValueError(f"{name} must be a pandas.DataFrame, got {type(frame).__name__}")
        # A file has the name 7 as "7".
        by_text = {str(each): each for each in self.names}
        headers = [by_text.get(str(header), header) for header in frame.columns]
        is_numbered = [str(header) for header in headers] == list(map(str, range(len(headers))))
        numbers = range(len(headers))
        places = type(frame)([numbers], columns=numbers if is_numbered else headers)
        positions = match_columns(places, self.names, name).iloc[0].tolist()
        if len(positions) != len(self.columns):
            raise ValueError(f"{name} has {len(positions)} unnamed columns, but the model has {len(self.columns)}")
        return positions

    def _cells(self, frame: Any, name: str) -> Iterator[tuple[Column, Cells]]:
        positions = self.positions_in(frame, name)
        table = Table(frame, name, self.missing)
        for column, position in zip(self.columns, positions, strict=True):
            yield column, table.cells(position, column.decimal_mark)

    def encode(self, frame: Any, name: str = "data") -> Encoded:
        """Return a pandas `frame` as numbers. Its columns are matched by name, and messages call it `name`."""
        positions = self.positions_in(frame, name)
        table = Table(frame, name, self.missing)
        has_reals = any(column.kind == "gaussian" for column in self.columns)
        numbers = np.empty((len(frame), len(positions)), np.float64 if has_reals else np.float32)
        for place, (column, position) in enumerate(zip(self.columns, positions, strict=True)):
            series = frame.iloc[:, position]
            if not (column._size or column.times or column.scale or series.dtype.kind == "O"):
                numbers[:, place] = frame_numbers(series, f"column {column.name!r} of {name}")
            else:
                numbers[:, place] = column._encode(table.cells(position, column.decimal_mark))
        return _with_mask(torch.from_numpy(numbers))

    def _encode_masked(self, frame: Any, mask: Any, name: str) -> Encoded:
        """Do as `encode` does, with the gaps of `mask` too, which is laid out as `frame` is."""
        if mask is None:
            return self.encode(frame, name)
        known = as_mask(mask, torch.Size(frame.shape)).cpu()
        values = self.encode(frame.where(known.numpy()), name).values
        return _with_mask(values.where(known[:, self.positions_in(frame, name)], torch.nan))

    def decode(self, values: Any, *, seed: int | None = None) -> Any:
        """Return rows of `values`, as from `sample`, as a pandas frame in the table's own labels.

        The value within each bin of an ordered column is drawn at random, and a row that breaks one of the `rules`
        becomes the nearest that keeps it. By default the `seed` follows `torch.manual_seed`.
        """
        table = torch.as_tensor(values).detach().cpu()
        if table.ndim != 2 or table.shape[1] != len(self.columns):
            raise ValueError(f"values has shape {tuple(table.shape)}; give rows of {len(self.columns)} columns")
        draws = bool(self.rules) or any(column.bins for column in self.columns)
        rng = np.random.default_rng(resolve_seed(seed) if draws else 0)
        numbers = table.to(torch.promote_types(table.dtype, torch.float32)).numpy()
        return self._decode(self._repaired(numbers, np.zeros(numbers.shape, bool), rng), rng)

    def _decode(self, numbers: Any, rng: np.random.Generator, given: Mapping[int, float] | None = None) -> Any:
        """`given` has, by place, the values that some columns are known to have in all the rows."""
        import pandas

        given = given or {}
        times = {
            place: np.full(len(numbers), given[place])
            if place in given
            else self.columns[place]._drawn(numbers[:, place], rng)
            for place in places_of(self.spans)
        }
        is_fixed = {place: np.full(len(numbers), place in given) for place in times}
        keep_spans(self.spans, self.columns, times, is_fixed, rng)
        cells = {
            place: column._decode(numbers[:, place], rng, times.get(place)) for place, column in enumerate(self.columns)
        }
        return pandas.DataFrame(cells).set_axis(self.names, axis=1)

    def _repaired(self, numbers: Any, is_fixed: Any, rng: np.random.Generator, probabilities: Any = None) -> Any:
        """Return rows that keep the rules, as `repair` makes them."""
        if not self.rules:
            return numbers
        is_coded = np.array([column._size > 0 for column in self.columns])
        codes = np.where(is_coded, numbers, 0).round().astype(np.int32)
        repair(self.rules, codes, is_fixed, rng, probabilities)
        return np.where(is_coded, codes, numbers).astype(numbers.dtype)

    def _log_densities(self, data: Any, rows: Rows) -> Tensor:
        """Return for each row what turns the model's log-probability into a log-density in the table's own units.

        `rows` were made of `data`. Only a frame has the values within bins; codes are left with their probabilities.
        """
        known = None if rows.known is None else rows.known.table.cpu()
        terms = torch.zeros(len(rows), dtype=torch.float64, device="cpu")
        if is_frame(data):
            terms += self._log_densities_in_bins(data, rows.name, known)
        scales = {place: each.scale for place, each in enumerate(self.columns) if each.scale and each.scale.width}
        for picks in rows.pieces() if scales else ():
            numbers = rows.take(picks).cpu().double()
            numbers = numbers if known is None else numbers.where(known[picks], torch.nan)
            for place, scale in scales.items():
                terms[picks] += torch.from_numpy(scale.log_slope(numbers[:, place].numpy())).nan_to_num()
        return terms

    def _log_densities_in_bins(self, frame: Any, name: str, known: Tensor | None) -> Tensor:
        terms = np.zeros(len(frame))
        positions = self.positions_in(frame, name)
        table = Table(frame, name, self.missing)
        for place, column in enumerate(self.columns):
            if column.bins is not None:
                term = column.bins.log_density(column._values(table.cells(positions[place], column.decimal_mark)))
                terms += term if known is None else term * known[:, place].numpy()
        return torch.from_numpy(terms)

    def _as_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        parts = {"scale": Scale, "bins": Bins}
        columns = (
            Column(**each | {name: part(**each[name]) for name, part in parts.items() if each.get(name)})
            for each in plain["columns"]
        )
        rules = tuple(Rule(**rule) for rule in plain["rules"])
        spans = tuple(Span(**span | {"lengths": Bins(**span["lengths"])}) for span in plain.get("spans", ()))
        return cls(tuple(columns), plain["is_alignment"], rules, spans, tuple(plain.get("missing", ())))


def _with_mask(values: Tensor) -> Encoded:
    known = ~values.isnan()
    return Encoded(values, None if known.all() else known)


def _names(columns: Sequence[Column], joint: str = ", ") -> str:
    if len(columns) > 4:
        return f"{columns[0].name!r} to {columns[-1].name!r} ({len(columns)} columns)"
    return joint.join(repr(column.name) for column in columns)


def schema_for_units(frame: Any, kinds: Sequence[str], categories: Sequence[int | None], name: str) -> Schema | None:
    """Return the schema of a frame for a model that was built without one. Numbers are taken as they are."""
    if frame.shape[1] != len(kinds):
        raise ValueError(f"{name} has {frame.shape[1]} columns, but the model has {len(kinds)}")
    columns = []
    for (header, series), kind, size in zip(frame.items(), kinds, categories, strict=True):
        if type(header) not in (str, int, float, bool):
            return None  # A file could not hold such a name, so these columns count by position.
        labels: list[Label] = []
        if series.dtype.kind == "O" and (size is not None or kind == "binary"):
            cells = Cells(series, f"column {header!r} of {name}")
            labels = [] if cells.are_numbers else sorted({cell for cell in cells.distinct if cell is not None}, key=str)
        if labels and len(labels) != (size or 2):
            raise ValueError(
                f"column {header!r} of {name} has {len(labels)} labels, but the model's has {size or 2}; "
                "let torchstoch.tables.build_model make the model"
            )
        columns.append(Column(header, kind, tuple(labels)))
    return Schema(tuple(columns))
