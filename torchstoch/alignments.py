"""Alignments of proteins or RNA: their files and their weights. docs/your-own-data.md has the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._checks import check_number
from ._data.columns.column import Column
from ._data.columns.schema import Schema
from ._data.near_copies import neighbours
from ._data.reading.alignments import FASTA_SUFFIXES, STOCKHOLM_SUFFIXES, AlignmentFile
from ._data.reading.text import bare_suffix
from ._data.rows import as_mask, as_tensor
from ._storage.files import PathLike, atomic_write

__all__ = ["PROTEIN", "RNA", "Alignment", "is_alignment", "read", "schema_of", "sequence_weights", "write"]

PROTEIN = "-ACDEFGHIKLMNPQRSTVWY"
RNA = "-ACGU"
_DNA = "-ACGT"
_UNKNOWN_RESIDUES = "XBZJUO"
_UNKNOWN_BASES = "NXRYSWKMBDHV"
_UNKNOWN = 254
_INVALID = 255
_MOST_SITES = 2**16 - 1


@dataclass(frozen=True)
class Alignment:
    """Aligned sequences as numbers.

    Attributes:
        names: Each sequence's title.
        codes: Places in the alphabet, of shape (sequences, sites). The gap is a letter, and its code is 0.
        known: False where a letter is unknown, as X is, for `mask=`; or None if all are known.
        schema: The sites and their alphabet, for `tables.build_model`.
    """

    names: list[str] = field(repr=False)
    codes: Tensor
    known: Tensor | None
    schema: Schema = field(repr=False)


def is_alignment(path: PathLike) -> bool:
    """Say whether the suffix of `path` is one of FASTA, A2M or Stockholm."""
    return bare_suffix(Path(path)) in FASTA_SUFFIXES + STOCKHOLM_SUFFIXES


def schema_of(sites: int, alphabet: str = PROTEIN) -> Schema:
    """Return the schema of an alignment with so many `sites`, named from 1, and this `alphabet`."""
    return Schema(tuple(Column(site + 1, "categorical", tuple(alphabet)) for site in range(sites)), is_alignment=True)


def read(path: PathLike, schema: Schema | None = None) -> Alignment:
    """Read a FASTA, A2M, A3M or Stockholm file, plain or gzipped, of up to 10⁸ letters.

    Args:
        path: The file. Stockholm needs the suffix .sto or .stk.
        schema: That of a model which is to take these sequences. Without it, the alphabet is told from the letters.
    """
    return _encode(AlignmentFile.read(Path(path)), Path(path), schema)


def _encode(file: AlignmentFile, path: Path, schema: Schema | None) -> Alignment:
    names = [sequence.name for sequence in file.sequences]
    sequences = file.aligned()
    text = "".join(sequences).replace("?", "X").encode("ascii", "replace")
    letters = np.frombuffer(text, np.uint8).reshape(len(names), -1)
    found = _alphabet_of(letters)
    schema = schema_of(letters.shape[1], found) if schema is None else schema
    if not schema.is_alignment:
        raise ValueError(f"{path} is an alignment, but the model was trained on a table; give it a table")
    if letters.shape[1] != len(schema.columns):
        raise ValueError(
            f"{path} has {letters.shape[1]} sites, but the model has {len(schema.columns)}; "
            "align the sequences to the model's family, with insertions in lower case"
        )
    alphabet = "".join(map(str, schema.columns[0].labels))
    codes = _code_table(alphabet)[letters]
    if (codes == _INVALID).any():
        row, site = np.argwhere(codes == _INVALID)[0]
        raise ValueError(
            f"sequence {names[row]!r} of {path} has {sequences[row][site]!r} at site {site + 1}, which is not in the "
            f"alphabet {alphabet}; correct it, or write X for an unknown letter"
        )
    if (found == PROTEIN) != (alphabet == PROTEIN):
        raise ValueError(f"{path} seems to have the alphabet {found}, but the model has {alphabet}; use another model")
    known = torch.from_numpy(codes != _UNKNOWN)
    return Alignment(names, torch.from_numpy(codes).long() * known, None if known.all() else known, schema)


def _alphabet_of(letters: NDArray[np.uint8]) -> str:
    counts = np.bincount(letters.ravel(), minlength=256)

    def count(some: str) -> int:
        return int(counts[list(some.encode())].sum())

    bases = count("ACGTU")
    total = letters.size - count("-NX")
    # Ambiguous bases are also residues, but a third of a protein is E, F, I, L, P and Q, which are not.
    is_ambiguous = 2 * bases > total and bases + count("RYSWKMBDHV") >= 0.99 * total
    if bases < 0.9 * total and not is_ambiguous:
        return PROTEIN
    return _DNA if count("T") > count("U") else RNA


def _code_table(alphabet: str) -> NDArray[np.uint8]:
    table = np.full(256, _INVALID, np.uint8)
    table[list((_UNKNOWN_RESIDUES if alphabet == PROTEIN else _UNKNOWN_BASES).encode())] = _UNKNOWN
    if alphabet in (RNA, _DNA):
        table[list(b"TU")] = len(alphabet) - 1
    table[list(alphabet.encode())] = range(len(alphabet))
    return table


def write(path: PathLike, codes: Any, schema: Schema, names: Sequence[str] | None = None) -> None:
    """Write rows of `codes` to `path` as FASTA, atomically, in the alphabet of `schema` and with these `names`."""
    sequences = ["".join(row) for row in schema.decode(codes).to_numpy().tolist()]
    names = [f"sequence_{number + 1}" for number in range(len(sequences))] if names is None else names
    with atomic_write(path) as file:
        for name, sequence in zip(names, sequences, strict=True):
            file.write(f">{' '.join(name.splitlines())}\n{sequence}\n".encode())


def sequence_weights(codes: Any, identity: float = 0.9, *, mask: Any = None, progress: bool = True) -> Tensor:
    """Return for each sequence 1 / the number that are like it, itself included, for `fit(sample_weight=)`.

    Args:
        codes: Whole numbers, of shape (sequences, sites). The time grows with the square of the sequences.
        identity: The least fraction of the sites at which two that are alike agree.
        mask: False where a letter is unknown, as `Alignment.known` is. Two sequences are compared where both are known.
        progress: Show a bar for work that takes over a second.

    Example:
        >>> sequence_weights([[1, 2, 3], [1, 2, 0], [4, 4, 4]], identity=0.6).tolist()
        [0.5, 0.5, 1.0]
    """
    letters = _comparable_letters(codes, mask, identity)
    return torch.from_numpy(1 / neighbours(letters, identity, progress, with_groups=False).counts)


def _comparable_letters(codes: Any, mask: Any, identity: float) -> NDArray[np.int16]:
    if check_number("identity", identity, above=0) > 1:
        raise ValueError(f"identity must be a fraction of at most 1, got {identity}")
    given = as_tensor(codes, "codes").detach().cpu()
    known = None if mask is None else as_mask(mask, given.shape).cpu()
    given = given if known is None else given.where(known, 0)
    letters = given.to(torch.int16)
    if letters.ndim != 2 or not 0 < letters.shape[1] <= _MOST_SITES or not (letters == given).all():
        raise ValueError(f"codes must be small whole numbers, in rows of up to {_MOST_SITES:,} sites")
    letters = letters - letters.min().clamp(max=0) if len(letters) else letters
    return (letters if known is None else letters.where(known, -1)).contiguous().numpy()
