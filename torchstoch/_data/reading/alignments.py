"""FASTA, A2M and Stockholm files as aligned sequences in upper case, with "-" for a gap."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, TextIO

from .tables import DAMAGED_GZIP, MOST_CELLS, bare_suffix, open_text

STOCKHOLM_SUFFIXES = (".sto", ".stk", ".sth", ".stockholm")
FASTA_SUFFIXES = (".fasta", ".fa", ".fas", ".faa", ".fna", ".afa", ".mfa", ".fst", ".a2m", ".a3m")
_INSERTION = re.compile(r"[a-z.]")
_GAPS = str.maketrans(".~_", "---")


def read_sequences(path: Path) -> tuple[list[str], list[str]]:
    """Return the names and the sequences, without insertions."""
    try:
        from Bio import AlignIO, SeqIO  # noqa: F401
    except ImportError:
        raise ValueError(f"reading {path} needs Biopython; install the extra torchstoch[bio]") from None
    read = _read_stockholm if bare_suffix(path) in STOCKHOLM_SUFFIXES else _read_fasta
    try:
        with open_text(path, "utf-8-sig") as file:
            names, sequences = read(file, path)
    except UnicodeError as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text ({error}); save it as that") from None
    except DAMAGED_GZIP as error:
        raise ValueError(f"{path} is a cut-off or damaged gzip file ({error}); fetch it again") from None
    length = Counter(map(len, sequences)).most_common(1)[0][0]
    for name, sequence in zip(names, sequences, strict=True):
        if len(sequence) != length or not length:
            raise ValueError(
                f"sequence {name!r} of {path} has {len(sequence)} sites, and most have {length}; "
                "align the sequences first, or remove one that is cut off"
            )
    return names, [sequence.upper().translate(_GAPS) for sequence in sequences]


def _read_fasta(file: TextIO, path: Path) -> tuple[list[str], list[str]]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    names = []
    sequences = []
    letters = 0
    for title, text in SimpleFastaParser(line for line in file if not line.startswith((";", "#"))):
        names.append(title.strip())
        sequences.append("".join(text.split()).removesuffix("*"))
        letters += len(text)
        if letters > MOST_CELLS:
            raise ValueError(f"{path} is over the limit of {MOST_CELLS:,} letters; keep fewer sequences")
    if not names:
        raise ValueError(f"{path} has no line that starts with '>', so it is not FASTA; name a Stockholm file .sto")
    # In A2M, what is left without lower case and dots lines up. Otherwise they are ordinary letters and gaps.
    matches = [_INSERTION.sub("", sequence) for sequence in sequences]
    has_upper_case = any(sequence != sequence.lower() for sequence in sequences)
    is_a2m = len(set(map(len, matches))) == 1 or len(set(map(len, sequences))) > 1
    return names, matches if has_upper_case and is_a2m else sequences


def _read_stockholm(file: TextIO, path: Path) -> tuple[list[str], list[str]]:
    from Bio import AlignIO

    try:
        alignment: Any = AlignIO.read(file, "stockholm")
    except UnicodeError:
        raise
    except (ValueError, AssertionError, IndexError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} is not one whole Stockholm alignment ({cause}); export it again") from None
    sequences = [str(record.seq) for record in alignment]
    reference = alignment.column_annotations.get("reference_annotation")
    if reference is not None:
        is_match = [mark not in ".~-_" for mark in reference]
    else:
        sites = map("".join, zip(*sequences, strict=True))
        is_match = [site == site.upper() or site != site.lower() for site in sites]
        if all(sequence == sequence.lower() for sequence in sequences):
            is_match = [True] * len(is_match)
    kept = [site for site, matches in enumerate(is_match) if matches]
    return [record.id for record in alignment], ["".join(map(sequence.__getitem__, kept)) for sequence in sequences]
