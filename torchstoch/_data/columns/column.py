"""One column of a table, which turns its own labels and values into a model's numbers and back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._seeds import resolve_seed
from ..._warn import warn
from .bins import Bins
from .cells import GAPS_IN_TEXT, Cells, Label, composed
from .scales import Scale
from .times import as_times, to_units

OTHER = "(other)"
"""The label that stands for all the rare ones."""

_LABELS_SHOWN = 8


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: Its header.
        kind: "binary", "categorical", "ordered" or "gaussian".
        labels: What the codes 0, 1, ... stand for. Without labels or bins, the cells are the numbers themselves.
        decimals: For Gaussian values, how many decimals the data has, if they are few.
        is_nonnegative: Whether Gaussian values that the model makes up should be kept at 0 or above, as the data is.
        scale: For Gaussian values in a model from version 0.1, the map to the numbers that the model holds.
        times: "dates", "months", "times", "times in UTC", "times of day" or "durations", for values that are such.
            Dates count as the days since 1970, months as the months, and the others as seconds.
        bins: For an ordered column, the intervals that its codes stand for.
        can_be_empty: Whether an empty cell is a value, with the last code, and not a gap.
        decimal_mark: That of the table from which the column was inferred.
    """

    name: Label
    kind: str
    labels: tuple[Label, ...] = ()
    decimals: int | None = None
    is_nonnegative: bool = False
    scale: Scale | None = None
    times: str | None = None
    bins: Bins | None = field(default=None, repr=False)
    can_be_empty: bool = False
    decimal_mark: str = field(default=".", compare=False, repr=False)

    def __str__(self) -> str:
        return self._description() + ", or empty" * self.can_be_empty

    def _description(self) -> str:
        if self.bins is not None and self.bins.is_discrete:
            values = map(str, self._shown(self.bins.typical_values()))
            return f"{len(self.bins)} ordered {self.times or 'values'}: {_abridged(list(values))}"
        if self.bins is not None:
            low, high = self._shown(self.bins.rounded(np.array([-np.inf, np.inf])))
            return f"{self.times or 'real'}, from about {low} to {high}".replace("T00:00:00", "")
        if not self.labels:
            return self.times or self.kind
        shown = _abridged(list(map(repr, self.labels)))
        if len(self.labels) == 1:
            return f"always {shown}"
        return f"binary: {shown}" if self.kind == "binary" else f"{len(self.labels)} categories: {shown}"

    @property
    def _size(self) -> int:
        """The number of codes, or 0 if the cells are taken as they are."""
        return len(self.bins or self.labels) + self.can_be_empty

    @property
    def _empty_code(self) -> int | None:
        return self._size - 1 if self.can_be_empty else None

    @property
    def _pooled_code(self) -> int | None:
        return self.labels.index(OTHER) if OTHER in self.labels else None

    @property
    def _has_numeric_labels(self) -> bool:
        return not any(
            isinstance(label, str | bool) for label in [each for each in self.labels if each != OTHER] or [OTHER]
        )

    # From cells.

    def encode(self, series: Any, table: str) -> NDArray[np.float64]:
        """Return the codes or values of a pandas series, with NaN in its gaps. Messages call its frame `table`."""
        return self._encode(Cells(series, f"column {self.name!r} of {table}", usual_mark=self.decimal_mark))

    def _encode(self, cells: Cells) -> NDArray[np.float64]:
        if self.labels:
            numbers = self._codes_of_labels(cells)
        elif self.bins is not None:
            numbers = self.bins.codes(self._values(cells))
        else:
            numbers = self._values(cells) if self.scale is None else self.scale.forward(self._values(cells))
        return np.where(self._gaps(cells), self._size - 1, numbers) if self.can_be_empty else numbers

    def _values(self, cells: Cells) -> NDArray[np.float64]:
        return cells.numbers() if self.times is None else to_units(cells.seconds(), self.times)

    def _as_labels(self, cells: Cells) -> dict[int, Label]:
        """Return by position the distinct cells that are not gaps."""
        if self._has_numeric_labels:
            return cells.as_numbers
        gaps = {None, *GAPS_IN_TEXT} - set(self.labels)
        return {position: cell for position, cell in enumerate(cells.distinct) if cell is not None and cell not in gaps}

    def _gaps(self, cells: Cells) -> NDArray[np.bool_]:
        """Return which rows are empty, or hold a word for that."""
        return ~np.isin(cells.positions, list(self._as_labels(cells) if self.labels else cells.present))

    def _matches(self, cells: Cells) -> dict[int, int | None]:
        """Return by position the code of each distinct cell that is no gap, or None if it is none of the labels.

        `tables.write` may have put an apostrophe before a label, and a spreadsheet saves True as TRUE.
        """
        known = {composed(str(label)): code for code, label in enumerate(self.labels)}
        truths = {text.lower(): code for text, code in known.items() if text.lower() in ("true", "false")}
        texts = {position: str(label) for position, label in self._as_labels(cells).items()}
        return {
            position: known.get(text, known.get(text.removeprefix("'"), truths.get(text.lower())))
            for position, text in texts.items()
        }

    def _codes_of_labels(self, cells: Cells) -> NDArray[np.float64]:
        codes = np.full(len(cells.distinct), np.nan)
        unknown = []
        for position, match in self._matches(cells).items():
            code = self._pooled_code if match is None else match
            if code is None:
                unknown.append(position)
            else:
                codes[position] = code
        if unknown:
            count = int(cells.counts()[unknown].sum())
            warn(
                f"{cells.place(unknown[0])}, which the model does not know, so it counts as missing"
                f"{f', as do {count - 1:,} more such cells' * (count > 1)}; the column is {self}"
            )
        return codes[cells.positions]

    # To cells.

    def decode(self, values: NDArray[Any]) -> Any:
        """Return the model's codes or numbers, of shape (rows,), as the column's own labels, values or times.

        The value within a bin is drawn at random, following `torch.manual_seed`.
        """
        return self._decode(values, np.random.default_rng(resolve_seed(None)))

    def _as_codes(self, numbers: NDArray[Any]) -> NDArray[np.int64]:
        if not ((numbers > -0.5) & (numbers < self._size - 0.5)).all():
            raise ValueError(f"column {self.name!r} takes codes from 0 to {self._size - 1}; give the model's own rows")
        return numbers.round().astype(np.int64)

    def _drawn(self, numbers: NDArray[Any], rng: np.random.Generator) -> NDArray[np.float64]:
        """Return a value within each of these bins, or NaN for the code of an empty cell."""
        assert self.bins is not None
        codes = self._as_codes(numbers)
        return np.where(codes < len(self.bins), self.bins.draw(codes.clip(max=len(self.bins) - 1), rng), np.nan)

    def _decode(self, numbers: NDArray[Any], rng: np.random.Generator, drawn: NDArray[Any] | None = None) -> Any:
        import pandas

        if not self._size:
            return self._shown(self._unscaled(numbers))
        codes = self._as_codes(numbers)
        if self.bins is None:
            labels = np.array([*self.labels, None], dtype=object)[codes]
            # From a list of mixed types, pandas would make the label 1 into 1.0.
            return labels if self.can_be_empty or len(set(map(type, self.labels))) > 1 else labels.tolist()
        shown = self._shown(np.nan_to_num(self._drawn(codes, rng) if drawn is None else drawn))
        if not self.can_be_empty:
            return shown
        series = pandas.Series(shown)
        return series.astype("Int64" if series.dtype.kind == "i" else series.dtype).mask(codes == self._empty_code)

    def _unscaled(self, numbers: NDArray[Any]) -> NDArray[Any]:
        values = numbers if self.scale is None else self.scale.backward(numbers.astype(np.float64))
        return values.clip(min=0) if self.is_nonnegative else values

    def _shown(self, values: NDArray[Any]) -> Any:
        """Return values as a frame holds them: as times, as whole numbers, or with the data's decimals."""
        if self.times is not None:
            return as_times(values, self.times)
        if self.decimals is not None:
            values = values.astype(np.float64).round(self.decimals)
        is_whole = self.decimals == 0 if self.bins is None else self.bins.step > 0 and self.bins.step.is_integer()
        return values.astype(np.int64) if is_whole and (abs(values) < 2**53).all() else values


def _abridged(words: list[str]) -> str:
    return ", ".join(words[:_LABELS_SHOWN]) + ", ..." * (len(words) > _LABELS_SHOWN)
