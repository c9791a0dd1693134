"""Numbers as people write them: with decimal commas, thousands marks, and signs for currency or percent."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MARKS = {".": "point", ",": "comma"}
"""The decimal marks. Whichever a column does not use for that may part its thousands."""

PLAIN = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
"""A number as a program writes it."""

_CURRENCY = r"(?:[A-Z]{0,2}\$|[¢-¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|zł|Kč)"
_SPACE = r"[ \u00a0\u202f\u2009]"
_SIGN = r"[-+−–]"
_THOUSANDS = {".": r",\d\d(?:,\d\d)*,\d{3}|(?:,\d{3})+", ",": r"(?:\.\d{3})+"}  # The first is India's 12,34,567.


def _pattern(mark: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:{_THOUSANDS[mark]}|(?:(?:{_SPACE}|['’])\d{{3}})+)"
    return re.compile(
        rf"(?P<bracket>\()?(?P<sign>{_SIGN})?(?P<prefix>{_CURRENCY}{_SPACE}?)?(?(sign)|(?P<late_sign>{_SIGN})?)"
        rf"(?=[{mark}]?\d)(?P<whole>{grouped}|\d*)(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?"
        rf"(?P<suffix>{_SPACE}?(?:[%‰]|{_CURRENCY}))?(?(bracket)\))",
        re.ASCII,
    )


_PATTERNS = {mark: _pattern(mark) for mark in MARKS}
_NOT_DIGIT = re.compile(r"\D")
_MOST_DIGITS = 300  # Longer whole numbers are beyond a float.


def parse_number(text: str, mark: str) -> int | float | None:
    """Return the number that `text` spells with this decimal `mark`, or None. 5% is 5, and (5) is −5."""
    if mark == "." and PLAIN.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() and len(text) < _MOST_DIGITS else float(text)
    if (parts := _PATTERNS[mark].fullmatch(text)) is None:
        return None
    is_negative = parts["bracket"] or (parts["sign"] or parts["late_sign"] or "+") != "+"
    plain = "-" * bool(is_negative) + (_NOT_DIGIT.sub("", parts["whole"]).lstrip("0") or "0")
    fraction = "" if parts["fraction"] is None else f".{parts['fraction']}"
    return parse_number(plain + fraction + (parts["exponent"] or ""), ".")


def unit_of(text: str, mark: str) -> str:
    """Return the sign for currency or percent of a number's text, or "" if it has none."""
    parts = None if PLAIN.fullmatch(text) else _PATTERNS[mark].fullmatch(text)
    return "" if parts is None else (parts["prefix"] or parts["suffix"] or "").strip()


def evident_mark(texts: Sequence[str]) -> str | None:
    """Return the decimal mark of a column whose cells are all numbers under both, if only one is plausible.

    Such cells are like 2.016 or 891. A writer that keeps the last 0 of 1.910 would also write 891.000, so beside 891
    that mark parts thousands. So does a comma in dollars or pounds.
    """
    for symbol, other in (".,", ",."):
        marked = [text for text in texts if symbol in text]
        if marked and has_hundreds(texts) and any(re.search(rf"[{symbol}]\d\d0", text) for text in marked):
            return other
    return "." if any(sign in text for text in texts if "," in text for sign in "$£") else None


def has_hundreds(texts: Sequence[str]) -> bool:
    """Say whether any cell has three digits and no mark, as would stand beside those that have thousands."""
    return any(re.fullmatch(r"[^\d.,]*\d{3}[^\d.,]*", text) for text in texts)


@dataclass(frozen=True)
class NumberSpelling:
    """How a column writes its numbers. `decimals` is their least count."""

    mark: str = "."
    thousands: str = ""
    prefix: str = ""
    suffix: str = ""
    decimals: int = 0

    @classmethod
    def of(cls, texts: Sequence[str], mark: str) -> "NumberSpelling":
        """Return the commonest spelling among `texts`."""
        cells = [parts for text in texts if (parts := _PATTERNS[mark].fullmatch(text))]
        if not cells:
            return cls(mark)
        thousands = next((found[0] for parts in cells if (found := _NOT_DIGIT.search(parts["whole"]))), "")
        (prefix, suffix), _ = Counter((each["prefix"] or "", each["suffix"] or "") for each in cells).most_common(1)[0]
        decimals = min(0 if parts["exponent"] else len(parts["fraction"] or "") for parts in cells)
        return cls(mark, thousands, prefix, suffix, decimals)

    def write(self, value: float) -> str:
        size = abs(value)
        if size and not 1e-6 <= size < 1e16:
            digits = repr(float(size)).replace(".", self.mark)
        else:
            whole, _, fraction = np.format_float_positional(size, trim="-").partition(".")
            fraction = fraction.ljust(self.decimals, "0")
            digits = f"{int(whole):,}".replace(",", self.thousands) + self.mark * bool(fraction) + fraction
        return f"{'-' * bool(value < 0)}{self.prefix}{digits}{self.suffix}"
