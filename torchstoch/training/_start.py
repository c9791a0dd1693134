"""What a stage takes from its data before the first step: biases, scales and clusters."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._data.summary import DataSummary, Piece
from .._kernels.belief_nets.interface import widest_float
from .._modes.clusters import LEAST_ROWS, Clustering, find_clusters
from .._modes.mixture import Mixture
from .._modes.start import embed_clusters, fit_units
from .._units import Units
from .._warn import warn
from ..nn._belief_net import JOINT, layer_stage
from ._source import Source
from ._stages import Batch, LayerStage, Stage

EXAMPLES = 4096
"""The rows that are clustered, unless a run is short."""

_HIDDEN_BIAS = -2.0  # Sparse units learn better features, and make sweeps cheaper.
# In standard deviations. A hidden unit for each of two nearer clusters would wall off the rows that lie between them.
_DISTANT_GAP = 10.0
_MOST_ROWS = 20_000  # From which the biases of binary units are set.
_CACHED_ENTRIES = 2**18  # Larger pieces cost more in fresh pages of memory than in arithmetic.


class Start(NamedTuple):
    """The `clustering` of the RBM's visible states, and by name the `lower_limits` of its units' parameters."""

    clustering: Clustering | None
    lower_limits: dict[str, Tensor]


@torch.no_grad()
def start_stage(stage: Stage, rows: Rows, most: int = EXAMPLES) -> Start:
    """Set from the data whatever has been neither trained nor set by hand, and cluster at `most` so many rows."""
    model = stage.model
    if stage.name != JOINT:
        return _start_layer(stage, rows, most)
    for index in range(stage.depth + 1):  # Layers that have not been pre-trained start as they would have then.
        if not (model._has_trained(JOINT) or model._has_trained(layer_stage(index))):
            _start_layer(LayerStage(model, stage.backend, index), rows, most)
            if index == 0 and next(model._units.parameters(), None) is not None:
                warn("only the first layer's own stage learns the sd of Gaussian units; give it some epochs")
    return Start(_cluster_unfilled(stage, rows, most)[0], {})


def _start_layer(stage: Stage, rows: Rows, most: int) -> Start:
    backend = stage.backend
    units = stage.units
    _, hidden_bias, visible_bias = stage.weights[0]
    assert visible_bias is not None
    is_new = not (stage.model._has_trained(stage.name) or hidden_bias.any() or visible_bias.any())
    are_units_new = not any(parameter.any() for parameter in units.parameters())
    lower_limits = {}
    if is_new or next(units.parameters(), None) is not None:
        summary = DataSummary(lambda: _pieces(stage, rows), backend.processes)
        if is_new:
            hidden_bias.fill_(_HIDDEN_BIAS)
            visible_bias.copy_(units.start(summary))
        lower_limits = {name: backend.cast(limit) for name, limit in units.lower_limits(summary).items()}
    clustering, examples = _cluster_unfilled(stage, rows, most)
    if is_new and clustering is not None and clustering.gap > _DISTANT_GAP:
        clusters = Mixture(*map(backend.cast, clustering.clusters))
        if are_units_new:
            fit_units(units, clusters, backend.cast(examples), lower_limits)
        embed_clusters(stage.weights[0], units, clusters)
    return Start(clustering, lower_limits)


def _pieces(stage: Stage, rows: Rows) -> Iterator[Piece]:
    """Real values are all read, for a rare outlier that the scale had missed would be thousands of sd out."""
    backend = stage.backend
    holds_bits = stage.units.holds_bits
    piece_rows = max(1, _CACHED_ENTRIES // rows.width) if backend.device.type == "cpu" else rows.chunk_rows
    for picks in rows.spread(min(_MOST_ROWS, rows.count) if holds_bits else rows.count).split(piece_rows):
        if stage.depth:
            lifted = stage.lift(Batch(rows.draw(backend, picks), stage.labels(rows, picks)))
            yield Piece(backend.to_tensor(lifted, stage.weights[0].weight.shape[1]))
        else:
            dtype = backend.dtype if holds_bits else widest_float(backend.device)
            activities = rows.activities(picks).to(dtype).to(backend.device)
            yield Piece(activities, None if rows.known is None else rows.known_units(picks).to(backend.device))


def _cluster_unfilled(stage: Stage, rows: Rows, most: int) -> tuple[Clustering | None, Tensor]:
    """Missing cells are drawn at their columns' means. A gap among few rows may be chance, so more must show it."""

    def read(picks: Tensor) -> Batch:
        return Batch(rows.draw(stage.backend, picks), stage.labels(rows, picks))

    clustering, examples = cluster(stage, Source(rows), read, most)
    if clustering is not None and clustering.is_multimodal and most < EXAMPLES:
        return cluster(stage, Source(rows), read)
    return clustering, examples


def cluster(
    stage: Stage, source: Source, read: Callable[[Tensor], Batch], most: int = EXAMPLES
) -> tuple[Clustering | None, Tensor]:
    """Return the clustering of the RBM's visible activities for some rows, and those activities.

    Too few rows get no clustering, as their mean would give them away.
    """
    processes = stage.backend.processes
    picks, repeats = source.pick(stage, most).unique(return_counts=True)
    repeats = torch.cat(processes.gather(repeats))
    batch = read(picks)
    examples = stage.examples(batch)
    if len(examples) < LEAST_ROWS:
        return None, examples

    def find(activities: Tensor, units: Units, are_codes: bool = False) -> Clustering:
        generator = stage.backend.cpu_generator()
        return processes.from_leader(lambda: find_clusters(activities, units, generator, repeats, are_codes))

    are_codes = stage.depth > 0 and find(stage.gather(batch.data, source.rows.width), stage.model._units).is_multimodal
    return find(examples, stage.units, are_codes), examples
