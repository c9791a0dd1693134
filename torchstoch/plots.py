"""Pictures of data, features and training. Each function returns a Matplotlib figure, and needs no screen."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ._checks import check_count
from ._data.rows import as_tensor
from ._storage.files import PathLike, atomic_write

__all__ = ["history", "images", "save"]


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
    """The history from `fit`: one panel for each stage, and one for each measure that a callback added."""
    if not records:
        raise ValueError("records is empty; pass the history that fit returned")
    scores = {"pseudo_likelihood": "training", "validation_pseudo_likelihood": "validation"}
    panels: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = {}
    for record in records:
        for key in [key for key in record if key not in ("stage", "epoch", "seconds")]:
            measure = "pseudo-likelihood of the RBM (nats)" if key in scores else key.replace("_", " ")
            curves = panels.setdefault((record["stage"], measure), {})
            curves.setdefault(scores.get(key, key), []).append((record["epoch"], record[key]))

    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((3.6 * columns + 0.6, 3.1 * rows), layout="constrained")
    for position, ((stage, measure), curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for label, points in curves.items():
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
        axes.set_title(stage, parse_math=False)
        axes.set_xlabel("epoch")
        axes.set_ylabel(measure, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    return figure
