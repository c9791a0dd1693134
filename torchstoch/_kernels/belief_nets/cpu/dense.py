"""Products for rows in which many units are on, by the method of the Four Russians (Arlazarov and others 1970).

The 16 sums that each four units can make are put in a table, which many rows then share: a word costs eight additions
from the first cache, whatever its bits. Each row chooses its own method, so the threads do not change its rounding.
"""

from ...simd.compiler import inline
from ...simd.lanes import WIDTH, Lanes, full, load, store
from .rounded import is_rounded
from .sparse import Floats, Lists, Panels, Words

_LEAST_ROWS = 32  # Fewer do not pay for the tables.
_DENSE_BITS = 12  # In a word, on average.
TABLE_ROWS = 16 * WIDTH // 4


@inline
def _is_dense(words: Words, lists: Lists, row: int) -> bool:
    return lists[row, -1] > _DENSE_BITS * words.shape[1]


@inline
def unlist_rows(words: Words, lists: Lists) -> bool:
    """Empty the lists of the rows that `add_fields` is to sum, and say whether there are any."""
    has_any = False
    for row in range(len(lists) if len(words) >= _LEAST_ROWS else 0):
        if _is_dense(words, lists, row):
            lists[row, 0] = words.shape[1] * WIDTH * WIDTH
            has_any = True
    return has_any


@inline
def _tabulate(table: Floats, at: int, rest: Lanes, low: Lanes, high: Lanes) -> None:
    store(table, (at,), rest)
    store(table, (at + 1,), rest + low)
    store(table, (at + 2,), rest + high)
    store(table, (at + 3,), rest + (low + high))


@inline
def add_fields(
    panels: Panels, tile: int, words: Words, start: int, lists: Lists, table: Floats, fields: Floats
) -> None:
    """Add Wx to `fields`, for one tile of the dense rows among those from `start` on. `table` is scratch."""
    for word in range(0 if is_rounded(panels) else words.shape[1]):
        for nibble in range(WIDTH // 4):
            first = (word * WIDTH + 4 * nibble) * WIDTH
            low = load(panels, (tile, first))
            high = load(panels, (tile, first + WIDTH))
            third = load(panels, (tile, first + 2 * WIDTH))
            fourth = load(panels, (tile, first + 3 * WIDTH))
            _tabulate(table, 16 * nibble, full(0), low, high)
            _tabulate(table, 16 * nibble + 4, third, low, high)
            _tabulate(table, 16 * nibble + 8, fourth, low, high)
            _tabulate(table, 16 * nibble + 12, third + fourth, low, high)
        for row in range(len(lists)):
            if _is_dense(words, lists, row):
                bits = words[start + row, word]
                field = load(fields, (row,))
                for nibble in range(WIDTH // 4):
                    field += load(table, (16 * nibble + (bits >> 4 * nibble & 15),))
                store(fields, (row,), field)
