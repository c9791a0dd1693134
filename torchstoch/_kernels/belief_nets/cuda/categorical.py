"""The kernel that draws categorical columns, which may straddle the tiles of a product and so come after it."""

import triton
import triton.language as tl

from .tiles import Pointer, padded, span, uniform

_FAR_BELOW = tl.constexpr(-1e30)  # Finite, so that it can be subtracted from −∞.


@triton.jit(do_not_specialize=["tick", "n_rows", "n_columns", "n_units", "most_categories"])
def choose(
    fields: Pointer,
    starts: Pointer,
    states: Pointer,
    probabilities: Pointer,
    rng: Pointer,
    tick: int,
    n_rows: int,
    n_columns: int,
    n_units: int,
    most_categories: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each column's softmax and a draw from it, either of which may be None. Their padding is left alone.

    Column c has the units from starts[c] up to starts[c + 1].
    """
    rows = span(0, ROWS)
    columns = span(1, COLUMNS)
    first = tl.load(starts + columns, columns < n_columns, 0)[None, :]
    sizes = tl.where(rows[:, None] < n_rows, tl.load(starts + columns + 1, columns < n_columns, 0)[None, :] - first, 0)
    sources = rows[:, None].to(tl.int64) * n_units + first
    targets = rows[:, None].to(tl.int64) * padded(n_units) + first

    peak = tl.full((ROWS, COLUMNS), _FAR_BELOW, tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    likeliest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for category in range(most_categories):
        field = tl.load(fields + sources + category, category < sizes, float("-inf"))
        likeliest = tl.where(field > peak, category, likeliest)
        higher = tl.maximum(peak, field)
        total = total * tl.exp(peak - higher) + tl.exp(field - higher)
        peak = higher
    total = tl.maximum(total, 1.0)  # It is less only outside the table.

    # The likeliest category comes last in the order, and so takes whatever rounding leaves over.
    left = uniform(rng, tick, rows, tl.program_id(1), COLUMNS)
    chosen = likeliest
    for category in range(most_categories):
        probability = tl.exp(tl.load(fields + sources + category, category < sizes, float("-inf")) - peak) / total
        if probabilities is not None:
            tl.store(probabilities + targets + category, probability.to(tl.float16), category < sizes)
        share = tl.where(likeliest == category, 0.0, probability)
        chosen = tl.where((left >= 0) & (left < share), category, chosen)
        left -= share
    if states is not None:
        for category in range(most_categories):
            tl.store(states + targets + category, (chosen == category).to(tl.float16), category < sizes)
