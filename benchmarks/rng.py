"""Put the random numbers of the CPU kernels to dieharder, which must be installed. It takes about ten minutes.

The stream is in the order of a kernel's work: the lanes of a tile, 25 tiles a row, 250 rows a tick. Each number gives
its top 16 bits, or with `--parts low` its last 16. `--parts lane` keeps one lane, as one unit sees the stream.
"""

import subprocess
from collections import Counter
from contextlib import suppress
from itertools import count

import numba
import numpy as np
from numpy.typing import NDArray
from report import chosen_parts, print_table

from torchstoch._kernels.simd.lanes import WIDTH, store
from torchstoch._kernels.simd.rng import uniform

ROWS = 250
TILES = 25
# The Diehard and STS tests that dieharder rates as good, and its own tests of bytes, of the DCT and of monobits.
TESTS = (0, 1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 15, 16, 100, 101, 102, 205, 206, 209)
STREAMS = {"high": (7, WIDTH), "low": (0, WIDTH), "lane": (7, 1)}  # The bits to drop, and the lanes to keep.


@numba.njit
def words_of(tick: int, shift: int, lanes: int) -> NDArray[np.uint16]:
    numbers = np.empty(WIDTH, np.float32)
    words = np.empty((ROWS, TILES, lanes), np.uint16)
    for row in range(ROWS):
        for tile in range(TILES):
            store(numbers, (0,), uniform(0, tick, row, tile))
            for lane in range(lanes):
                words[row, tile, lane] = np.int32(numbers[lane] * 2**23) >> shift
    return words


def assessments(stream: str, test: int) -> list[str]:
    """A weak result is run again with more samples, until it passes or fails."""
    command = ["dieharder", "-g", "200", "-d", str(test), "-k", "2", "-Y", "1", "-D", "test_name", "-D", "assessment"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as battery:
        with suppress(BrokenPipeError):
            for tick in count():
                battery.stdin.write(words_of(tick, *STREAMS[stream]))
        return [line.rpartition("|")[2].strip() for line in battery.stdout.read().decode().splitlines()]


def row(stream: str) -> list[object]:
    found = Counter(verdict for test in TESTS for verdict in assessments(stream, test))
    return [stream, len(TESTS), found["PASSED"], found["WEAK"], found["FAILED"]]


def main() -> None:
    parts = chosen_parts(__doc__, STREAMS, ["numba"])
    print_table("dieharder", ["Stream", "Tests", "Passed", "Weak, and run again", "Failed"], map(row, parts))


if __name__ == "__main__":
    main()
