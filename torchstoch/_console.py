"""Output in an encoding such as cp1252, which Windows uses when it goes to a file."""

import codecs
import io
import sys
import unicodedata
from typing import Any

_SPELLINGS = {"−": "-", "√": "sqrt ", "→": "->", "λ": "lambda"}


def _spell_out(error: Any) -> tuple[str, int]:
    """Stand in for a character that the output's encoding lacks."""
    character = error.object[error.start]
    name = unicodedata.name(character, "")
    plain = name.split()[-1].lower() if name.startswith("GREEK SMALL") else ascii(character)[1:-1]
    return _SPELLINGS.get(character, plain), error.start + 1


def spell_out_missing_characters() -> None:
    """Make the standard output write "eta" for η, and so on, where it would otherwise raise an error."""
    if isinstance(sys.stdout, io.TextIOWrapper) and codecs.lookup(sys.stdout.encoding).name != "utf-8":
        codecs.register_error("torchstoch.spell_out", _spell_out)
        sys.stdout.reconfigure(errors="torchstoch.spell_out")
