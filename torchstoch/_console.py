"""The encoding of a command's output."""

import io
import sys


def write_utf8() -> None:
    """Write the standard streams in UTF-8. Windows would send them to a file in a code page that lacks most text."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # A notebook's streams take text as it is.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
