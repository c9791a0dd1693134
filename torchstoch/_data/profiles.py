"""Aligning one sequence to the letter frequencies of a family."""

import math

import numpy as np
from numpy.typing import NDArray

_INSERTION_OPENS = 4.0  # In nats.
_INSERTION_GROWS = 0.5
_DELETION_GROWS = 0.7
_LEAST_SURPRISE = 3.0
_MATCH, _DELETION, _INSERTION = range(3)


def align_to_profile(residues: str, codes: NDArray[np.uint8], counts: NDArray[np.int64]) -> str | None:
    """Return the best alignment as a row of A2M, by Viterbi's algorithm, or None if chance would give one as good.

    All the sites are used, and residues before and after them are free, so a domain is found within a whole protein.

    Args:
        residues: The sequence, in upper case and without gaps.
        codes: Their places in the alphabet. Any beyond its end is unknown.
        counts: How often each site has each letter, of shape (sites, letters). Letter 0 is the gap.
    """
    sites, letters = counts.shape
    shares = (counts + 0.05 * counts.sum(1, keepdims=True) / letters) / (1.05 * counts.sum(1, keepdims=True))
    background = shares[:, 1:].sum(0) / shares[:, 1:].sum()
    odds = np.zeros((sites, 256))
    odds[:, 1:letters] = np.log(shares[:, 1:] / background)
    steps = _INSERTION_GROWS * np.arange(len(codes) + 1)

    # best[site, state, used] is the score of the first sites with the first `used` residues.
    best = np.full((sites + 1, 3, len(codes) + 1), -np.inf)
    best[0, _MATCH] = 0
    for site in range(1, sites + 1):
        before = best[site - 1]
        deletion = math.log(shares[site - 1, 0])
        best[site, _MATCH, 1:] = before.max(0)[:-1] + odds[site - 1, codes]
        best[site, _DELETION] = np.maximum(before.max(0) + deletion, before[_DELETION] - _DELETION_GROWS)
        opened = np.maximum.accumulate(best[site, :_INSERTION].max(0) + steps)
        best[site, _INSERTION, 1:] = opened[:-1] - steps[1:] - _INSERTION_OPENS
    state, used = map(int, np.unravel_index(best[sites].argmax(), best[sites].shape))
    if best[sites, state, used] < math.log(len(codes) + 1) + _LEAST_SURPRISE:
        return None

    pieces = [residues[used:].lower()]
    site = sites
    while site:
        if state == _INSERTION:
            start = int((best[site, :_INSERTION, :used].max(0) + steps[:used]).argmax())
            pieces.append(residues[start:used].lower())
            used, state = start, int(best[site, :_INSERTION, start].argmax())
            continue
        pieces.append(residues[used - 1] if state == _MATCH else "-")
        used -= state == _MATCH
        grows = state == _DELETION and best[site, state, used] == best[site - 1, state, used] - _DELETION_GROWS
        site -= 1
        state = _DELETION if grows else int(best[site, :, used].argmax())
    return residues[:used].lower() + "".join(reversed(pieces))
