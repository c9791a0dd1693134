"""The picture of a trace."""

from matplotlib.figure import Figure
from torch import Tensor

_CHAINS = 4


def trace_figure(columns: dict[str, Tensor]) -> Figure:
    figure = Figure((9, 0.6 + 1.6 * len(columns)), layout="constrained")
    rows = figure.subplots(len(columns), 2, squeeze=False, sharey="row", width_ratios=[3, 1])
    for (paths, histogram), (label, draws) in zip(rows, columns.items(), strict=True):
        values = draws.detach().cpu().double().numpy()
        paths.plot(values[:_CHAINS].T, linewidth=0.6)
        paths.set_ylabel(label, parse_math=False)
        histogram.hist(values.ravel(), 60, density=True, orientation="horizontal", color="gray")
    rows[-1, 0].set_xlabel("draw")
    rows[-1, 1].set_xlabel("density, all chains")
    return figure
