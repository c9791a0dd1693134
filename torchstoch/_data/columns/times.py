"""Dates, times and durations as people write them. All count as seconds, from 1970 in UTC where they are dates."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DAY = 86_400
ORDERS = ("dmy", "mdy", "ymd")

_EPOCH = datetime(1970, 1, 1)
_ISO = "%Y-%m-%d"
_DAYS = "%j days"  # It stands for pandas' way of writing a duration.
_WITH_NAMES = ("%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%d%b%Y", "%d. %b %Y", "%b %d, %Y", "%b %d %Y", "%b. %d, %Y")
MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y")

FORMATS: dict[str, str | None] = {
    **dict.fromkeys([_ISO, "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", *_WITH_NAMES, "%d-%b-%y", "%d %b %y"]),
    **dict.fromkeys([each.replace("%b", "%B") for each in _WITH_NAMES]),
    **dict.fromkeys(["%A, %B %d, %Y", "%A, %d %B %Y", "%a, %d %b %Y"]),
    **{f"%d{mark}%m{mark}{year}": "dmy" for mark in "./-" for year in ("%Y", "%y")},
    **{f"%m{mark}%d{mark}{year}": "mdy" for mark in "./-" for year in ("%Y", "%y")},
    **{f"%y{mark}%m{mark}%d": "ymd" for mark in "./-"},
    **dict.fromkeys([*MONTH_FORMATS, _DAYS, ""]),
}
"""The ways to write the date in a cell, each with its order if a cell could also be read in another. "" is for none."""

_CLOCK = re.compile(
    r"(?P<joint>^|T|,? \+?)(?P<hours>\d{1,4}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?"
    r"(?P<half> ?[AP]M)?(?P<zone> ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?))?$",
    re.ASCII | re.IGNORECASE,
)
_LONGEST = 64


class Written(NamedTuple):
    """A cell, parted into the text of its date and its time of day."""

    date: str
    clock: re.Match[str] | None

    @classmethod
    def of(cls, text: str) -> "Written":
        text = text[: _LONGEST + 1].replace("\u202f", " ")
        clock = _CLOCK.search(text)
        return cls(text if clock is None else text[: clock.start()], clock)

    def seconds(self, date_format: str) -> float | None:
        """Return the cell as seconds, or None if its date is not in this format."""
        start = _seconds_of_date(self.date, date_format)
        if start is None or self.clock is None:
            return start if date_format else None
        parts = self.clock
        hours = int(parts["hours"])
        if parts["half"]:
            hours = hours % 12 + 12 * (parts["half"].strip().upper() == "PM")
        ahead = 3600 * int(parts["zone_hours"] or 0) + 60 * int(parts["zone_minutes"] or 0)
        clock = 3600 * hours + 60 * int(parts["minutes"]) + float((parts["seconds"] or "0").replace(",", "."))
        return start + clock - (-ahead if parts["sign"] == "-" else ahead)


@lru_cache(2**16)
def _seconds_of_date(text: str, date_format: str) -> float | None:
    if date_format == _DAYS:
        return float(days[1]) * DAY if (days := re.fullmatch(r"(-?\d{1,9}) days?", text)) else None
    if not date_format:
        return None if text else 0.0
    if date_format == "%Y%m%d" and not re.fullmatch(r"(1[89]|20|99)\d{6}", text):
        return None  # Other numbers of eight digits are not dates, and strptime would take fewer.
    try:
        return (datetime.strptime(text, date_format) - _EPOCH).total_seconds()
    except ValueError:
        return None


@dataclass(frozen=True)
class TimeSpelling:
    """How a column writes its times: the format of the date, and the time of day of one of its cells."""

    date_format: str = _ISO
    clock: re.Match[str] | None = None

    def kind(self, seconds: NDArray[np.float64]) -> str:
        """Return what the column holds, as `Column.times` names it."""
        if self.date_format in (_DAYS, ""):
            return "durations" if self.date_format else "times of day"
        if self.clock is not None and self.clock["zone"]:
            return "times in UTC"
        if np.nansum(seconds % DAY):
            return "times"
        return "months" if self.date_format in MONTH_FORMATS else "dates"

    def write(self, seconds: float) -> str:
        days, rest = divmod(round(seconds), DAY) if self.date_format else (0, round(seconds))
        date = f"{days} days" if self.date_format == _DAYS else (_EPOCH + timedelta(days)).strftime(self.date_format)
        if self.clock is None and not rest:
            return date
        like: Any = self.clock or {"joint": " ", "seconds": "00", "half": None, "zone": None}
        hours = rest // 3600
        half = f" {'AP'[hours >= 12]}M" if like["half"] else ""
        clock = f"{(hours - 1) % 12 + 1 if half else hours:02}:{rest // 60 % 60:02}"
        clock += f":{rest % 60:02}" if like["seconds"] or rest % 60 else ""
        zone = "" if not like["zone"] else "+00:00" if like["sign"] else like["zone"]
        return f"{date}{like['joint']}{clock}{half}{zone}"


def usual_spelling(kind: str) -> TimeSpelling:
    """Return the spelling of ISO 8601 for a kind of time."""
    date_format = {"months": "%Y-%m", "durations": _DAYS, "times of day": ""}.get(kind, _ISO)
    example = {"times": " 00:00:00", "times in UTC": " 00:00:00+00:00", "times of day": "00:00"}.get(kind, "")
    return TimeSpelling(date_format, _CLOCK.search(example))


def to_units(seconds: NDArray[np.float64], kind: str) -> NDArray[np.float64]:
    """Return times in the units in which they are modelled: days for dates, months for months, and else seconds."""
    if kind != "months":
        return seconds / DAY if kind == "dates" else seconds
    months = np.nan_to_num(seconds).astype(np.int64).astype("M8[s]").astype("M8[M]").astype(np.int64)
    return np.where(np.isnan(seconds), np.nan, months)


def to_seconds(values: NDArray[Any], kind: str) -> NDArray[np.int64]:
    """Undo `to_units`, to the nearest whole unit."""
    unit = {"months": "M8[M]", "dates": "M8[D]"}.get(kind, "M8[s]")
    return values.round().astype(np.int64).astype(unit).astype("M8[s]").astype(np.int64)


def as_times(values: NDArray[Any], kind: str) -> Any:
    """Return values in those units as a frame holds them. Months and times of day have no dtype, and are text."""
    import pandas

    seconds = to_seconds(values, kind)
    if kind in ("months", "times of day"):
        return list(map(usual_spelling(kind).write, seconds.tolist()))
    times = seconds.astype("m8[s]" if kind == "durations" else "M8[s]")
    return pandas.to_datetime(times, utc=True) if kind == "times in UTC" else times
