"""Pictures of data, features and training. Each function returns a Matplotlib figure, and needs no screen."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ._checks import check_count
from ._data.rows import as_tensor
from ._storage.files import PathLike, atomic_write
from .evaluation import SampleCheck

__all__ = ["history", "images", "samples_against_data", "save"]

_MOST_DOTS = 20_000


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure atomically, in the format that the file's suffix names."""
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=110)


def images(
    pictures: Any,
    *,
    shape: Sequence[int] | None = None,
    columns: int = 20,
    title: str = "",
    signed: bool = False,
) -> Figure:
    """A grid with one cell for each row of `pictures`.

    Args:
        pictures: Values in [0, 1], one picture a row.
        shape: The height and width of a cell; by default as square as the row's length allows.
        columns: Cells across.
        title: Text above the grid.
        signed: For weights: red is positive and blue negative, scaled in each cell to its largest value.
    """
    cells = as_tensor(pictures, "pictures").detach().to("cpu", torch.float32)
    if cells.ndim < 2 or cells.numel() == 0:
        raise ValueError(f"pictures must have one picture a row, got shape {tuple(cells.shape)}")
    cells = cells.flatten(1)
    count, size = cells.shape
    side = math.ceil(math.sqrt(size))
    height, width = (math.ceil(size / side), side) if shape is None else shape
    if shape is not None and height * width != size:
        raise ValueError(f"shape {tuple(shape)} does not hold the {size} values of a picture")
    if signed:
        cells = cells / cells.abs().amax(1, keepdim=True).clamp(min=1e-12)

    columns = min(check_count("columns", columns), count)
    rows = math.ceil(count / columns)
    pad = torch.nn.functional.pad
    cells = pad(cells, (0, height * width - size, 0, rows * columns - count), value=math.nan)
    framed = pad(cells.view(rows, columns, height, width), (0, 1, 0, 1), value=math.nan)
    grid = framed.transpose(1, 2).reshape(rows * (height + 1), -1)[:-1, :-1]

    inches = min(10, 0.6 * columns + 2)
    aspect = min(grid.shape[0] / grid.shape[1], 3)
    figure = Figure((inches, inches * aspect + 0.45), layout="constrained")
    axes = figure.subplots()
    axes.imshow(grid.numpy(), "RdBu_r" if signed else "gray", vmin=-1 if signed else 0, vmax=1)
    axes.set_axis_off()
    axes.set_title(title, parse_math=False)
    return figure


def history(records: Sequence[Mapping[str, Any]]) -> Figure:
    """The history from `fit`: a panel for each stage and measure, with those that a callback added."""
    if not records:
        raise ValueError("records is empty; pass the history that fit returned")
    scores = {"pseudo_likelihood": "training", "validation_pseudo_likelihood": "validation"}
    panels: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = {}
    for record in records:
        for key in [key for key in record if key not in ("stage", "epoch", "seconds", "kept_epoch", "weight_decay")]:
            measure = "pseudo-likelihood (nats)" if key in scores else key.replace("_", " ")
            curves = panels.setdefault((record["stage"], measure), {})
            curves.setdefault(scores.get(key, key), []).append((record["epoch"], record[key]))

    columns = min(len(panels), 4 if len(panels) > 6 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((3.6 * columns + 0.6, 3.1 * rows), layout="constrained")
    for position, ((stage, measure), curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for label, points in curves.items():
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
        axes.set_title(stage, parse_math=False)
        axes.set_xlabel("epoch")
        axes.set_ylabel(measure, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    return figure


def samples_against_data(check: SampleCheck) -> Figure:
    """Draw column means, pair covariances, nearest distances and principal components, of samples and of real rows.

    Args:
        check: What `evaluation.check_samples` returned.
    """
    if not isinstance(check, SampleCheck):
        raise ValueError(f"check must be what evaluation.check_samples returned, got {type(check).__name__}")
    figure = Figure((12, 7.4), layout="constrained")
    (means, covariances, distances), (first, second, histogram) = figure.subplots(2, 3)
    colors = {"data": "0.55", "held out": "C0", "samples": "C3"}
    colors = {name: color for name, color in colors.items() if name in check.means}
    figures = check.figures()
    for axes, values, title, key in (
        (means, check.means, "column means", "mean_correlation"),
        (covariances, check.covariances, "pair covariances", "covariance_correlation"),
    ):
        shown = slice(None, None, len(values["data"]) // _MOST_DOTS + 1)
        for name in list(colors)[1:]:
            label = f"{name}, r = {figures[name][key]:.3f}"
            axes.plot(values["data"][shown], values[name][shown], ".", ms=3, alpha=0.4, color=colors[name], label=label)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.6)
        axes.set(title=title, xlabel="in the data")
        axes.legend(markerscale=3)
    for axes, index in ((first, 0), (second, 2)):
        for name in ("data", "samples"):
            axes.plot(*check.components[name][:, index : index + 2].T, ".", ms=3, alpha=0.4, color=colors[name])
        axes.set(xlabel=f"principal component {index + 1}", ylabel=f"principal component {index + 2}")
    first_components = {name: points[:, 0] for name, points in check.components.items()}
    for axes, values, label in (
        (distances, check.distances, "squared distance to the nearest training row"),
        (histogram, first_components, "principal component 1"),
    ):
        edges = np.histogram_bin_edges(torch.cat(list(values.values())).numpy(), 40)
        for name, color in colors.items():
            fractions = np.histogram(values[name].numpy(), edges)[0] / len(values[name])
            axes.stairs(fractions, edges, color=color, label=name, fill=name == "data", alpha=0.7, linewidth=1.5)
        axes.set(xlabel=label, ylabel="fraction of the rows")
        axes.legend()
    return figure
