"""A counter-based random number generator, which makes 32 numbers at a time.

It has no state to share: a unit's random number is a function of the seed and of which draw it is, so it cannot depend
on the thread that computes it. SplitMix64's finaliser (Steele, Lea and Flood 2014) hashes the counter to 64 bits. Its
two halves are the round keys of MurmurHash3's 32-bit finaliser, which turns a constant of each lane into its number.
The first hash runs on the scalar units, beside the vector work. `benchmarks/rng.py` puts the stream to dieharder.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .lanes import FLOATS, INT32, INTEGERS, WIDTH, broadcast, lanes_type

_INT64 = ir.IntType(64)
_STRIDES = (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xABC98388FB8FAC03)  # Of the tick, the row and the tile.
_SPLITMIX = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_MURMUR = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
# Lanes that differed in few bits would stay related after two rounds. NumPy keeps this stream fixed.
_LANES = np.random.SeedSequence(0).generate_state(WIDTH).tolist()


def _emit_hash(builder: Any, word: Any) -> Any:
    for shift, multiplier in _SPLITMIX:
        word = builder.mul(builder.xor(word, builder.lshr(word, _INT64(shift))), _INT64(multiplier))
    return builder.xor(word, builder.lshr(word, _INT64(31)))


def _each(value: int) -> Any:
    return INTEGERS([value] * WIDTH)


@intrinsic
def uniform(_: Any, seed: Any, tick: Any, row: Any, tile: Any) -> Any:
    """32 uniform numbers of 23 bits, strictly between 0 and 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        seed, *counter = values
        tick, row, tile = (builder.mul(each, _INT64(stride)) for each, stride in zip(counter, _STRIDES, strict=True))
        stream = _emit_hash(builder, builder.add(_emit_hash(builder, seed), tick))
        keys = _emit_hash(builder, builder.add(stream, builder.add(row, tile)))
        bits = INTEGERS(_LANES)
        for key, (shift, multiplier) in zip((keys, builder.lshr(keys, _INT64(32))), _MURMUR, strict=True):
            bits = builder.add(bits, broadcast(builder, builder.trunc(key, INT32), WIDTH))
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _each(shift))), _each(multiplier))
        odd = builder.or_(builder.lshr(bits, _each(8)), _each(1))
        return builder.fmul(builder.sitofp(odd, FLOATS), FLOATS([2.0**-24] * WIDTH))

    return lanes_type(types.int64, types.int64, types.int64, types.int64), generate


class Key(NamedTuple):
    """The seed of a kernel's random numbers, and the first of the ticks that are reserved for it."""

    seed: int
    tick: int


class CounterRNG:
    """A seed, and how many ticks of it have been used. One draw of a layer, on all rows, uses one tick.

    Unless `reseed` gives it one, the seed comes from `generator` when it is first needed.
    """

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
        self.tick = 0
        self.seed: int | None = None

    def reseed(self, seed: int | None) -> None:
        self.seed = seed
        self.tick = 0

    def take(self, ticks: int) -> Key:
        """Reserve so many ticks."""
        if self.seed is None:
            self.seed = int(torch.randint(2**63 - 1, (), generator=self.generator, device="cpu"))
        self.tick += ticks
        return Key(self.seed, self.tick - ticks)
