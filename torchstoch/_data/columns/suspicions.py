"""Warnings of cells that can be read, but may not mean what they say."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._warn import warn
from .binning import FEW_VALUES, LEAST_ROWS
from .cells import GAPS_IN_NUMBERS, Cells, Label
from .column import OTHER
from .numbers import MARKS

_TOTAL_WORDS = {"total", "totals", "grand total", "sum"}
_LONE_NUMBER = re.compile(r"(^|\s)\d")
_GAP_CODE = re.compile(r"-1|-9+|99+")
_GAP_CODE_DISTANCE = 3  # From the nearest other value, in the sds of the others.
_GAP_DATES = np.array(["0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "2999-12-31"], "M8[s]")
_YEAR_9000 = np.datetime64("9000-01-01", "s").astype(float)
_IF_A_GAP = "if it marks a gap, say so (--missing)"


def _plain(label: Any) -> str:
    """Return a label without the differences that typing and exports bring in."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return " ".join(text.replace("\u200b", "").split()).strip(".:\0")


def warn_of_labels(cells: Cells, labels: set[Label]) -> None:
    """Warn of categories that look like gaps, or like each other."""
    ordered = sorted(labels, key=str)
    if suspects := [label for label in ordered if str(label).lower() in GAPS_IN_NUMBERS - {"-"}]:
        warn(f"{cells.name} has {suspects[0]!r}, which is read as a category; {_IF_A_GAP}")
    seen: dict[str, Label] = {}
    for label in ordered:
        is_genotype = len(plain := _plain(label)) == 2 and plain[0] == plain[1]  # Aa and aa differ on purpose.
        if not is_genotype and seen.setdefault(plain, label) != label:
            warn(
                f"{cells.name} has {seen[plain]!a} and {label!a}, which are read as two categories; "
                "if they are one, spell them alike"
            )
            return
    _warn_of_lost_order(cells, labels)
    if cells.are_numbers and cells.twin_decimals:
        first, second = cells.twin_decimals
        warn(f"{cells.name} has {first!r} and {second!r}, which are read as two codes; if they are one, make it real")


def _warn_of_lost_order(cells: Cells, labels: set[Label]) -> None:
    """Warn of categories that may be numbers or dates. Digits of one length are plainly codes."""
    words = min(map(cells.words, MARKS), key=len)
    if words and len(cells.present) >= 4 * len(words):
        warn(f"{cells.place(words[0])} among numbers, so they are read as categories with no order; {_IF_A_GAP}")
    elif len(labels) > FEW_VALUES and (words or len({len(str(label)) for label in labels}) > 1):
        numbered = [position for position, text in cells.texts.items() if _LONE_NUMBER.search(text)]
        if 2 * len(numbered) > len(labels):
            warn(
                f"{cells.place((cells.zero_padded or numbered)[0])}, so the column is read as {len(labels):,} "
                "categories with no order; if they are numbers or dates, write them plainly, as 5 or 2021-12-31, "
                "and otherwise make it categorical"
            )


def warn_of_pooling(cells: Cells, counts: Mapping[Label, int], kept: list[Label]) -> None:
    """Warn if most rows lose their label."""
    total = sum(counts.values())
    pooled = total - sum(counts[label] for label in kept)
    if 2 * pooled > total > FEW_VALUES:
        warn(
            f"{cells.name} has labels of under {LEAST_ROWS} rows in {pooled / total:.0%} of its cells, which all "
            f"become {OTHER!r}; drop it (--drop), or let the model keep rare labels (--keep-rare)"
        )


def warn_of_twins(cells: Cells) -> None:
    if cells.twin_decimals:
        first, second = cells.twin_decimals
        warn(f"{cells.name} has {first!r} and {second!r}, which are read as one number; if not, make it categorical")


def _is_far(value: float, values: NDArray[np.float64]) -> bool:
    others = values[values != value]
    with np.errstate(over="ignore", invalid="ignore"):
        return len(others) > FEW_VALUES and abs(others - value).min() > _GAP_CODE_DISTANCE * others.std()


def warn_of_gap_codes(cells: Cells, values: NDArray[np.float64]) -> None:
    """Warn of an outlying −1, −999 or the like."""
    for end in {values.min(), values.max()} if len(values) else ():
        is_lone_negative = end < 0 and (values >= 0).sum() == (values != end).sum() > FEW_VALUES
        is_rating = end == -1 and len(np.unique(values)) <= FEW_VALUES and (values.max() == 1 or 0 in values)
        if _GAP_CODE.fullmatch(f"{end:.15g}") and not is_rating and (is_lone_negative or _is_far(end, values)):
            warn(f"{cells.name} has {end:.15g}, which is read as a value; {_IF_A_GAP}")


def warn_of_times(cells: Cells, seconds: NDArray[np.float64]) -> None:
    """Warn of dates that databases use for "never" or "unknown", and of years without a century."""
    known = seconds[~np.isnan(seconds)]
    for end in {known.min(), known.max()} if cells.dtype.kind != "m" else ():
        is_zero_of_clock = not cells.time_spelling().date_format or "days" in cells.time_spelling().date_format
        if end > _YEAR_9000 or (end in _GAP_DATES.astype(float) and not is_zero_of_clock and _is_far(end, known)):
            warn(
                f"{cells.name} has {np.datetime64(int(end), 's').astype('M8[D]')}, which is read as a date; {_IF_A_GAP}"
            )
    if cells.dtype.kind not in "Mm" and "%y" in cells.date_format:
        row = int(np.nanargmax(seconds))
        date = np.datetime64(int(seconds[row]), "s").astype("M8[D]")
        warn(
            f"{cells.place(cells.positions[row])}, which is read as {date}; if that is wrong, give the order (--dates) "
            "or write years with four digits"
        )


def warn_of_last_row(frame: Any, name: str) -> None:
    """Warn of a last row that adds up the others."""
    firsts = frame.iloc[:, 0]
    filled = firsts[firsts.notna() & (firsts.astype(object) != "")]
    if len(filled) and _plain(last := filled.iloc[-1]) in _TOTAL_WORDS and filled.isin([last]).sum() == 1:
        warn(f"the last row of {name} begins with {last!r}, and is read as data; if it adds up the others, remove it")
