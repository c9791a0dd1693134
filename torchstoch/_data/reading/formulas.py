"""Text that a spreadsheet would run, and the apostrophe that makes it show the text instead."""

import re

# After +, - or @, only a function, another sheet or another program can do harm: +44 20 or -5% stay as they are.
_FORMULA = re.compile(r"\s*(=.|[-+@].*([A-Za-z][\w.]*\s*\(|[|!]))", re.DOTALL)
_LONGEST_FORMULA = 8192  # Excel's limit.


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text[:_LONGEST_FORMULA]) else text


def unguarded(text: str) -> str:
    return text[1:] if guarded(text[1:]) == text else text
