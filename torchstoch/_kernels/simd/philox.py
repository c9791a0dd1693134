"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw 2011), eight counters at a time.

A counter-based generator has no state to share: a unit's random number is a function of the seed and of
which draw it is, so it cannot depend on the thread that computes it.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .lanes import FLOATS, WIDTH, broadcast, lanes_type, shuffle

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_COUNTERS = WIDTH // 4

# A 32-bit word sits in the low half of a 64-bit lane, where the widening multiplication wants it.
_WORDS = ir.VectorType(ir.IntType(64), _COUNTERS)


def _constant(value: int) -> Any:
    return _WORDS([value] * _COUNTERS)


def _emit_rounds(builder: Any, counter: list[Any], key: list[Any]) -> list[Any]:
    for _ in range(_ROUNDS):
        first, second = (
            builder.mul(builder.and_(word, _constant(0xFFFFFFFF)), _constant(multiplier))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        counter = [
            builder.xor(builder.lshr(second, _constant(32)), builder.xor(counter[1], key[0])),
            second,
            builder.xor(builder.lshr(first, _constant(32)), builder.xor(counter[3], key[1])),
            first,
        ]
        key = [builder.add(word, _constant(step)) for word, step in zip(key, _KEY_INCREMENTS, strict=True)]
    return counter


@intrinsic
def uniform(_: Any, seed: Any, tick: Any, row: Any, tile: Any) -> Any:
    """32 uniform numbers, strictly between 0 and 1, from the top 23 bits of each word.

    Lane 8w + c is word w of the counter (8 tile + c, row, low half of tick, high half of tick).
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        seed, tick, row, tile = (broadcast(builder, value, _COUNTERS) for value in values)
        position = builder.add(builder.mul(tile, _constant(_COUNTERS)), _WORDS(list(range(_COUNTERS))))
        counter = [position, row, tick, builder.lshr(tick, _constant(32))]
        words = _emit_rounds(builder, counter, [seed, builder.lshr(seed, _constant(32))])

        words = [builder.bitcast(word, ir.VectorType(ir.IntType(32), 2 * _COUNTERS)) for word in words]
        low, high = (shuffle(builder, words[at], words[at + 1], range(0, WIDTH, 2)) for at in (0, 2))
        bits = shuffle(builder, low, high, range(WIDTH))
        odd = builder.or_(builder.lshr(bits, bits.type([8] * WIDTH)), bits.type([1] * WIDTH))
        return builder.fmul(builder.sitofp(odd, FLOATS), FLOATS([2.0**-24] * WIDTH))

    return lanes_type(types.int64, types.int64, types.int64, types.int64), generate


class Key(NamedTuple):
    """The seed of a kernel's random numbers, and the first of the ticks that are reserved for it."""

    seed: int
    tick: int


class PhiloxRNG:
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
