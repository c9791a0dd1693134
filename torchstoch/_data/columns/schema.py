"""The names, kinds and categories of a table's columns, which turn users' own labels into numbers and back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..frames import frame_numbers, is_frame, match_columns
from ..rows import Rows, as_mask
from .cells import Cells, Label, unguarded
from .scales import Scale

_LABELS_SHOWN = 8
DAY = 86_400


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: Its header.
        kind: "binary", "categorical" or "gaussian".
        labels: What the codes 0, 1, ... stand for. Without any, the cells are the numbers themselves.
        decimals: For real values, how many decimals the data has, if they are few.
        is_nonnegative: Whether real values that the model makes up should be kept at 0 or above, as the data is.
        scale: For real values that are not modelled as they are, the map to the numbers that the model holds.
        times: For real values that are points in time, "dates", "times" or "times in UTC". They count as the days since
            1970 if they are dates, and otherwise as the seconds.
    """

    name: Label
    kind: str
    labels: tuple[Label, ...] = ()
    decimals: int | None = None
    is_nonnegative: bool = False
    scale: Scale | None = None
    times: str | None = None

    def __str__(self) -> str:
        if not self.labels:
            scale = self.scale or Scale()
            notes = [self.times or ("real" if self.kind == "gaussian" else self.kind)]
            notes += ["on a log scale"] * (scale.width is not None)
            for word, limit, step in (
                ("least", scale.floor, scale.floor_step),
                ("most", scale.ceiling, scale.ceiling_step),
            ):
                notes += [f"at {word} {self._shown(np.array([limit]))[0]}"] if step else []
            return ", ".join(notes)
        if len(self.labels) == 1:
            return f"always {self.labels[0]!r}"
        shown = ", ".join(map(repr, self.labels[:_LABELS_SHOWN])) + ", ..." * (len(self.labels) > _LABELS_SHOWN)
        return f"binary: {shown}" if self.kind == "binary" else f"{len(self.labels)} categories: {shown}"

    def encode(self, series: Any, table: str) -> NDArray[np.float64]:
        """Return the codes or values of a pandas series, with NaN in its gaps."""
        name = f"column {self.name!r} of {table}"
        if not self.labels:
            values = self._numbers(series, name)
            return values if self.scale is None else self.scale.forward(values.astype(np.float64))
        cells = Cells(series, name)
        codes = {str(label): code for code, label in enumerate(self.labels)}
        is_numeric = not any(isinstance(label, str | bool) for label in self.labels)
        found = np.full(len(cells.distinct), np.nan)
        for position, label in enumerate(cells.labels(as_numbers=is_numeric)):
            code = codes.get(str(label), codes.get(unguarded(str(label))))
            if code is None and label is not None:
                raise ValueError(
                    f"{cells.place(position)} has {label!r}, which the model does not know; it has {self}. "
                    "Correct the cell, or leave it empty"
                )
            found[position] = np.nan if code is None else code
        return cells.spread(found)

    def _numbers(self, series: Any, name: str) -> NDArray[Any]:
        if self.times is None and series.dtype.kind != "O":
            return frame_numbers(series, name)
        cells = Cells(series, name)
        if self.times is None:
            return cells.spread(cells.numbers())
        return cells.spread(cells.seconds()) / (DAY if self.times == "dates" else 1)

    def decode(self, values: NDArray[Any]) -> Any:
        """Return the model's codes or numbers, of shape (rows,), as the column's own labels, values or times."""
        if self.labels:
            return np.array(self.labels, dtype=object)[values.round().astype(np.int64)].tolist()
        return self._shown(self._values(values))

    def _values(self, numbers: NDArray[Any]) -> NDArray[Any]:
        values = numbers if self.scale is None else self.scale.backward(numbers.astype(np.float64))
        return values.clip(min=0) if self.is_nonnegative else values

    def _shown(self, values: NDArray[Any]) -> Any:
        if self.times is not None:
            import pandas

            times = values.round().astype(np.int64).astype("M8[D]" if self.times == "dates" else "M8[s]")
            return pandas.to_datetime(times, utc=True) if self.times == "times in UTC" else times
        if self.decimals is None:
            return values
        return values.round().astype(np.int64) if self.decimals == 0 else values.astype(np.float64).round(self.decimals)


class Encoded(NamedTuple):
    """A table as numbers, of shape (rows, columns). `known` is False in its gaps, or None if it has none."""

    values: Tensor
    known: Tensor | None


@dataclass(frozen=True)
class Schema:
    """What a model remembers of its table: its `columns`, and whether they are the sites of an alignment."""

    columns: tuple[Column, ...]
    is_alignment: bool = False

    def __str__(self) -> str:
        """Return a line for each column, or for each run of columns that are alike."""
        runs: list[list[Column]] = []
        for column in self.columns:
            if runs and str(runs[-1][0]) == str(column):
                runs[-1].append(column)
            else:
                runs.append([column])
        names = [
            f"{run[0].name!r} to {run[-1].name!r} ({len(run)} columns)"
            if len(run) > 4
            else ", ".join(repr(each.name) for each in run)
            for run in runs
        ]
        return "\n".join(f"{name}: {run[0]}" for name, run in zip(names, runs, strict=True))

    @property
    def names(self) -> list[Label]:
        """The header of each column."""
        return [column.name for column in self.columns]

    @property
    def unit_options(self) -> dict[str, Any]:
        """The arguments `visible` and `categories` of a model for these columns."""
        categories = [len(column.labels) if column.kind == "categorical" else None for column in self.columns]
        return {"visible": [column.kind for column in self.columns], "categories": categories}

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

    def encode(self, frame: Any, name: str = "data") -> Encoded:
        """Return a pandas `frame` as numbers. Its columns are matched by name, and messages call it `name`."""
        positions = self.positions_in(frame, name)
        frame = frame.iloc[:, positions]
        has_reals = any(column.kind == "gaussian" for column in self.columns)
        table = np.empty(frame.shape, np.float64 if has_reals else np.float32)
        for position, (column, (_, series)) in enumerate(zip(self.columns, frame.items(), strict=True)):
            table[:, position] = column.encode(series, name)
        values = torch.from_numpy(table)
        known = ~values.isnan()
        return Encoded(values, None if known.all() else known)

    def _encode_masked(self, frame: Any, mask: Any, name: str) -> Encoded:
        """Do as `encode` does, with the gaps of `mask` too, which is laid out as `frame` is."""
        if mask is not None:
            frame = frame.where(as_mask(mask, torch.Size(frame.shape)).cpu().numpy())
        return self.encode(frame, name)

    def decode(self, values: Any) -> Any:
        """Return rows of `values`, as from `sample` or `impute`, as a pandas frame in the table's own labels."""
        import pandas

        table = torch.as_tensor(values).detach().cpu()
        if table.ndim != 2 or table.shape[1] != len(self.columns):
            raise ValueError(f"values has shape {tuple(table.shape)}; give rows of {len(self.columns)} columns")
        by_column = table.to(torch.promote_types(table.dtype, torch.float32)).numpy().T
        frame = pandas.DataFrame(dict(enumerate(map(Column.decode, self.columns, by_column))))
        return frame.set_axis(self.names, axis=1)

    def _log_slopes(self, rows: Rows) -> Tensor:
        """Return for each row what turns the model's log-density into one in the table's own units, on the CPU."""
        slopes = torch.zeros(len(rows), dtype=torch.float64, device="cpu")
        scales = {place: each.scale for place, each in enumerate(self.columns) if each.scale and each.scale.width}
        for picks in rows.pieces() if scales else ():
            numbers = rows.take(picks).cpu().double()
            if rows.known is not None:
                numbers = numbers.where(rows.known.take(picks).cpu(), torch.nan)
            for place, scale in scales.items():
                slopes[picks] += torch.from_numpy(scale.log_slope(numbers[:, place].numpy())).nan_to_num()
        return slopes

    def _as_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        columns = (each | {"scale": each.get("scale") and Scale(**each["scale"])} for each in plain["columns"])
        return cls(tuple(Column(**column) for column in columns), plain["is_alignment"])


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
            labels = [] if cells.is_numeric else cells.sorted_labels()
        if labels and len(labels) != (size or 2):
            raise ValueError(
                f"column {header!r} of {name} has {len(labels)} labels, but the model's has {size or 2}; "
                "let torchstoch.tables.build_model make the model"
            )
        columns.append(Column(header, kind, tuple(labels)))
    return Schema(tuple(columns))
