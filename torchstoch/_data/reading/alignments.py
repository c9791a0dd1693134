"""FASTA, A2M, A3M and Stockholm files, as HMMER, HH-suite and MMseqs2 write them.

Each sequence remembers the lines that it came from, so that a copy of the file can differ in just the filled letters.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._storage.files import atomic_write
from .text import BYTE_ORDER_MARK, bare_suffix, check_size, open_text

STOCKHOLM_SUFFIXES = (".sto", ".stk", ".sth", ".stockholm")
FASTA_SUFFIXES = (".fasta", ".fa", ".fas", ".faa", ".fna", ".afa", ".mfa", ".fst", ".a2m", ".a3m")
_ANNOTATION = re.compile(r"(ss_(pred|conf|dssp)|sa_dssp|aa_(pred|conf|dssp)|Consensus|\S*_consensus)(\s|$)")
_INSERTION = re.compile(r"[a-z.]")
_GAPS = str.maketrans(".~_", "---")
_NOT_A_LETTER = re.compile(r"[\s\0\ufeff]")


@dataclass
class Sequence:
    """A title, and the pieces of its letters: for each, the number of its line from 0, and where in that it starts."""

    name: str
    pieces: list[tuple[int, int]] = field(default_factory=list)
    letters: str = ""


@dataclass
class AlignmentFile:
    """The lines of a file, and its sequences with their insertions.

    Attributes:
        matches: The columns that are sites of the alignment, or None if each sequence marks its own insertions.
    """

    lines: list[str]
    sequences: list[Sequence]
    matches: NDArray[np.intp] | None = None

    @classmethod
    def read(cls, path: Path) -> "AlignmentFile":
        lines = []
        size = 0
        with open_text(path, "utf-8") as text:
            for line in text:
                lines.append(line)
                size += len(line)
                check_size(size, "letters", path)
        is_stockholm = bare_suffix(path) in STOCKHOLM_SUFFIXES
        sequences, reference = _stockholm(lines, path) if is_stockholm else (_fasta(lines, path), "")
        for each in sequences:
            letters = "".join(lines[number][start:] for number, start in each.pieces)
            each.letters = _NOT_A_LETTER.sub("", letters).removesuffix("*")
        letters_of_all = [each.letters for each in sequences]
        if is_stockholm:
            _check_lengths(sequences, letters_of_all, path)
            return cls(lines, sequences, _stockholm_matches(letters_of_all, reference, path))
        has_insertions = _marks_insertions(letters_of_all, bare_suffix(path) in (".a2m", ".a3m"))
        if not has_insertions:
            _check_lengths(sequences, letters_of_all, path)
        file = cls(lines, sequences, None if has_insertions else np.arange(len(letters_of_all[0])))
        _check_lengths(sequences, file.aligned(), path)
        return file

    def places(self, row: int) -> NDArray[np.intp]:
        """Return where each site is among the letters of one sequence."""
        if self.matches is not None:
            return self.matches
        return np.flatnonzero([not _INSERTION.match(letter) for letter in self.sequences[row].letters])

    def aligned(self) -> list[str]:
        """Return the sequences without insertions, in upper case, and with "-" for every gap."""
        texts = [each.letters for each in self.sequences]
        if self.matches is None:
            texts = [_INSERTION.sub("", text) for text in texts]
        elif len(self.matches) < len(texts[0]):
            texts = [row.tobytes().decode() for row in _as_bytes(texts)[:, self.matches]]
        return [text.encode("ascii", "replace").decode().upper().translate(_GAPS) for text in texts]

    def copy(self, target: Path, changes: Mapping[int, Mapping[int, str]]) -> None:
        """Write the file with `changes` to its letters, by sequence and site. Each keeps the case of the old one."""
        lines = list(self.lines)
        for row, letters in changes.items():
            spots = [
                (number, start + offset)
                for number, start in self.sequences[row].pieces
                for offset, letter in enumerate(lines[number][start:])
                if not _NOT_A_LETTER.match(letter)
            ]
            places = self.places(row)
            for site, letter in letters.items():
                number, offset = spots[places[site]]
                line = lines[number]
                lines[number] = (
                    line[:offset] + (letter.lower() if line[offset].islower() else letter) + line[offset + 1 :]
                )
        with atomic_write(target) as file:
            file.write("".join(lines).encode())


def _fasta(lines: list[str], path: Path) -> list[Sequence]:
    sequences: list[Sequence] = []
    for number, line in enumerate(lines):
        text = line.strip(f" \t\r\n\0{BYTE_ORDER_MARK}")
        if text.startswith(">"):
            sequences.append(Sequence(text[1:].strip()))
        elif text and not text.startswith((";", "#")):
            if not sequences:
                raise ValueError(
                    f"line {number + 1} of {path} comes before any that starts with '>', so the file is not FASTA; "
                    "give the first sequence its title, or name a Stockholm file .sto"
                )
            sequences[-1].pieces.append((number, 0))
    sequences = [each for each in sequences if not _ANNOTATION.match(each.name)]
    if not sequences:
        raise ValueError(f"{path} has no sequences, so it is not FASTA; export it again")
    return sequences


def _stockholm(lines: list[str], path: Path) -> tuple[list[Sequence], str]:
    """Return the sequences, and the annotation RF, which marks the columns that are sites."""

    def refuse(cause: str) -> ValueError:
        return ValueError(f"{path} is not one whole Stockholm alignment ({cause}); export it again")

    filled = [number for number, line in enumerate(lines) if _NOT_A_LETTER.sub("", line[:1000])]
    if not filled or "STOCKHOLM" not in lines[filled[0]]:
        raise refuse("it does not start with '# STOCKHOLM 1.0'")
    ends = [number for number in filled if lines[number].strip() == "//"]
    if ends != filled[-1:]:
        raise refuse(f"more follows the '//' at line {ends[0] + 1}" if ends else "it is cut off before its '//'")
    sequences: dict[str, Sequence] = {}
    reference = ""
    for number in filled[1:-1]:
        words = lines[number].split()
        if words[:2] == ["#=GC", "RF"]:
            reference += "".join(words[2:])
        elif not words[0].startswith("#"):
            if len(words) != 2:
                raise refuse(f"line {number + 1} is not a name and its letters")
            start = lines[number].index(words[0]) + len(words[0])
            sequences.setdefault(words[0], Sequence(words[0])).pieces.append((number, start))
    if not sequences:
        raise refuse("it has no sequences")
    return list(sequences.values()), reference


def _check_lengths(sequences: list[Sequence], texts: list[str], path: Path) -> None:
    length = Counter(map(len, texts)).most_common(1)[0][0]
    for sequence, text in zip(sequences, texts, strict=True):
        if len(text) != length or not length:
            raise ValueError(
                f"sequence {sequence.name!r:.80} of {path} has {len(text)} sites, and most have {length}; "
                "align the sequences first, or remove one that is cut off"
            )
        if not text.isascii():
            odd = next(letter for letter in text if not letter.isascii())
            raise ValueError(f"sequence {sequence.name!r:.80} of {path} has {odd!r}, which is no letter; correct it")


def _as_bytes(texts: list[str]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(texts).encode("ascii", "replace"), np.uint8).reshape(len(texts), -1)


def _columns_with(letters: NDArray[np.uint8], first: str, last: str) -> Any:
    return ((letters >= ord(first)) & (letters <= ord(last))).any(0)


def _marks_insertions(texts: list[str], is_named_so: bool) -> bool:
    """Say whether lower case and dots are insertions, as in A2M, or else ordinary letters and gaps."""
    if all(text == text.lower() for text in texts):
        return False
    if len(set(map(len, texts))) > 1:
        return is_named_so or any(text != text.upper() for text in texts)
    if is_named_so and len({len(_INSERTION.sub("", text)) for text in texts}) == 1:
        return True
    letters = _as_bytes(texts)
    has_lower_case = _columns_with(letters, "a", "z")
    is_inserted = has_lower_case | _columns_with(letters, ".", ".")
    is_matched = _columns_with(letters, "A", "Z") | _columns_with(letters, "-", "-")
    return bool(has_lower_case.any() and not (is_inserted & is_matched).any())


def _stockholm_matches(texts: list[str], reference: str, path: Path) -> NDArray[np.intp]:
    if reference and len(reference) != len(texts[0]):
        raise ValueError(
            f"{path} is not one whole Stockholm alignment (its #=GC RF has {len(reference)} columns, and its sequences "
            f"{len(texts[0])}); export it again"
        )
    letters = _as_bytes(texts)
    has_upper_case, has_lower_case = _columns_with(letters, "A", "Z"), _columns_with(letters, "a", "z")
    if reference:
        is_match = np.array([mark not in ".~-_" for mark in reference])
    elif has_upper_case.any():
        is_match = has_upper_case | ~(has_lower_case | (letters == ord(".")).all(0))
    else:
        is_match = np.ones_like(has_upper_case)
    if not is_match.any():
        raise ValueError(f"{path} has only insertions, and no sites; export it again")
    return np.flatnonzero(is_match)
