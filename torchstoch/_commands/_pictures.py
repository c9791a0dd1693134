"""Each column's samples against its data, under its name."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .._data.columns.column import Column
from .._data.columns.times import as_times
from ._training_data import Split

MOST_COLUMNS = 60
_MOST_BARS = 12
_STEPS = 40
_COLORS = {"data": "0.6", "samples": "C3"}


def columns_against_data(split: Split, codes: NDArray[Any], seed: int) -> Figure:
    """Draw the first columns of a table: the shares of their labels, or histograms. `codes` are the samples."""
    columns = split.schema.columns[:MOST_COLUMNS]
    across = min(len(columns), 4 if len(columns) <= 16 else 6)
    down = math.ceil(len(columns) / across)
    figure = Figure((3.3 * across + 0.3, 2.4 * down + 0.4), layout="constrained")
    rng = np.random.default_rng(seed)
    for place, (column, (_, cells)) in enumerate(zip(columns, split.schema._cells(split.frame, "data"), strict=False)):
        axes = figure.add_subplot(down, across, place + 1)
        axes.set_title(str(column.name)[:40], parse_math=False)
        drawn = codes[:, place].astype(np.int64)
        if column.bins is None or column.bins.is_discrete:
            real = split.train.values[:, place].numpy()
            _draw_shares(axes, column, {"data": real[~np.isnan(real)].astype(np.int64), "samples": drawn})
        else:
            real = column._values(cells)[split.rows]
            values = column.bins.draw(drawn[drawn < len(column.bins)], rng)
            _draw_histograms(axes, column, {"data": real[~np.isnan(real)], "samples": values})
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def _draw_shares(axes: Any, column: Column, codes: dict[str, NDArray[np.int64]]) -> None:
    labels = column.labels if column.bins is None else column._shown(column.bins.typical_values())
    names = [*map(str, labels), "(empty)"]
    shares = {name: np.bincount(each, minlength=column._size) / len(each) for name, each in codes.items()}
    shown = np.sort(np.argsort(-shares["data"], kind="stable")[:_MOST_BARS])
    places = np.arange(len(shown))
    for offset, (name, each) in zip((-0.2, 0.2), shares.items(), strict=True):
        axes.barh(places + offset, each[shown], 0.4, color=_COLORS[name], label=name)
    axes.set_yticks(places, [names[code][:20] for code in shown], fontsize=8, parse_math=False)
    axes.invert_yaxis()


def _draw_histograms(axes: Any, column: Column, values: dict[str, NDArray[np.float64]]) -> None:
    assert column.bins is not None
    low, high, step = column.bins.edges[0], column.bins.edges[-1], column.bins.step
    # A bar is a whole number of steps wide, or the bars would differ in how many values they hold.
    width = step * math.ceil((high - low) / step / _STEPS) if step else (high - low) / _STEPS or 1
    edges = low + width * np.arange(max(math.ceil((high - low) / width - 1e-9), 1) + 1)
    tallest = 0.0
    for name, each in values.items():
        shares = np.histogram(each.clip(low, high), edges)[0] / max(len(each), 1)
        axes.stairs(shares, edges, color=_COLORS[name], label=name, fill=name == "data", linewidth=1.5)
        tallest = max(tallest, shares.max())
    if tallest > 0.5:  # Beside a large pile, the rest would not show.
        axes.set_yscale("log")
    if column.times is not None:
        ticks = np.linspace(low, high, 5)[1::2]
        axes.set_xticks(ticks, [str(each).removesuffix("T00:00:00")[:16] for each in as_times(ticks, column.times)])
    else:
        axes.locator_params("x", nbins=4)
