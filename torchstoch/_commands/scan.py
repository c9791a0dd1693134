"""Write the effect of every single substitution in a sequence, under a saved model of its family.

The effect is log P(mutant) − log P(sequence), in nats, and the best tolerated come first. Positions count the
sequence's own residues, from 1 or from the start in a title such as P00974/39-91. The sequence may be a row of the
alignment, with its gaps and insertions, or be unaligned.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from numpy.typing import NDArray

from .. import alignments, analysis, tables
from .._data.profiles import align_to_profile
from .._data.reading.alignments import AlignmentFile, Sequence
from .._data.reading.tables import write_frame
from ..serialization import load
from ._files import parser_for_model, report_formulas, result_path

_PROFILE_SAMPLES = 2000
_PROFILE_SWEEPS = 300


def aligned_file(path: Path, model: Any, seed: int) -> AlignmentFile:
    """Return the file, with a sequence that has not as many sites as the model aligned to the model's own profile."""
    file = AlignmentFile.read(path)
    if len(file.places(0)) == model.n_visible:
        return file
    alphabet = "".join(map(str, model.schema.columns[0].labels))
    generator = torch.Generator(model._like.device).manual_seed(seed)
    codes = model.sample(_PROFILE_SAMPLES, _PROFILE_SWEEPS, generator=generator).cpu().numpy()
    counts = np.stack([np.bincount(site, minlength=len(alphabet)) for site in codes.T])
    sequences = []
    for each in file.sequences:
        residues = re.sub(r"[-.~_]", "", each.letters).upper()
        letters = align_to_profile(residues, alignments._code_table(alphabet)[list(residues.encode())], counts)
        if letters is None:
            raise ValueError(f"sequence {each.name!r} of {path} is not like the model's family; check both files")
        print(f"{each.name} is aligned to the model as {letters}")
        sequences.append(Sequence(each.name, letters=letters))
    return AlignmentFile([], sequences)


def substitutions_of(sequence: Sequence, places: NDArray[np.intp], effects: NDArray[Any], alphabet: str) -> Any:
    """Return a frame with a row for each other letter at each site that holds a residue."""
    start = re.match(r"\S+/(\d+)-\d+(\s|$)", sequence.name)
    positions = np.cumsum([letter.isalpha() for letter in sequence.letters]) + (int(start[1]) - 1 if start else 0)
    rows = []
    for site, place in enumerate(places.tolist()):
        old = sequence.letters[place].upper()
        own = int(alignments._code_table(alphabet)[ord(old)])
        for code in [code for code in range(1, len(alphabet)) if code != own and 0 < own < len(alphabet)]:
            new = alphabet[code]
            rows.append((f"{old}{positions[place]}{new}", positions[place], old, new, site + 1, effects[site, code]))
    frame = pandas.DataFrame(rows, columns=["mutation", "position", "wild_type", "substitute", "site", "effect"])
    frame.insert(0, "name", sequence.name)
    return frame.sort_values("effect", ascending=False, kind="stable").round(4)


def main() -> None:
    parser = parser_for_model("scan", __doc__)
    parser.add_argument("file", type=Path, help="a FASTA, A2M or Stockholm file with the sequence")
    arguments = parser.parse_args()
    target = result_path(arguments, "substitutions.csv")
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    if not schema.is_alignment:
        raise ValueError(f"{arguments.model} is a model of a table, and scan needs one of an alignment")
    file = aligned_file(arguments.file, model, arguments.seed)
    alignment = alignments._encode(file, arguments.file, schema)
    codes = alignment.codes
    if alignment.known is not None:  # Other substitutions are judged beside the likeliest letters there.
        codes = model.impute(codes, alignment.known, seed=arguments.seed).mean
    alphabet = "".join(map(str, schema.columns[0].labels))
    frames = []
    for row, sequence in enumerate(file.sequences):
        effects = analysis.substitutions(model, codes[row], seed=arguments.seed).numpy()
        frames.append(substitutions_of(sequence, file.places(row), effects, alphabet))
    result = pandas.concat(frames)
    report_formulas(write_frame(result, target))
    print(f"The effects of {len(result):,} substitutions are in {target}")
