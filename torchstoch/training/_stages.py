"""The stages of training: one RBM at a time, then up-down training of all layers together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._data.rows import Rows
from .._data.summary import DataSummary, Piece
from .._kernels.belief_nets.interface import (
    Backend,
    Contrast,
    Layer,
    LayerLearner,
    Learner,
    Negatives,
    States,
    widest_float,
)
from .._modes.clusters import LEAST_ROWS, Clustering, find_clusters, pick_rows
from .._modes.jumps import Jumps
from .._modes.mixture import Mixture
from .._modes.pool import Pool
from .._modes.start import embed_clusters, fit_units
from .._units import BINARY, Units, Weights
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT, layer_stage
from ._gaps import Filler, GapChains, needs_pool, pool_of
from ._settings import Constants

EXAMPLES = 4096
"""The rows that are clustered, unless a run is short."""

_CACHED_ENTRIES = 2**18  # Larger pieces cost more in fresh pages of memory than in arithmetic.


class Comparison(NamedTuple):
    """The states from which one learner of a stage finds its gradient.

    Attributes:
        learner: Its place in `Stage.learners`.
        given: For the RBM the data, and for a directed layer its inputs.
        against: For the RBM the negative samples, and for a directed layer its targets.
    """

    learner: int
    given: States
    against: States | Negatives


def stage_names(model: RBM | DBN) -> list[str]:
    """Return the stages that the model can have, in their order."""
    layers = [layer_stage(index) for index in range(len(model.sizes) - 1)]
    return [*layers, JOINT] if len(layers) > 1 else layers


@torch.inference_mode(False)
def working_copy(model: RBM | DBN, backend: Backend) -> RBM | DBN:
    """Return a copy of `model`, of the library's own class, on the back end's device and in its dtype."""
    state = model._plain_state()
    for name, value in state.items():
        state[name] = backend.cast(value).clone(memory_format=torch.contiguous_format)
    twin = model._plain_twin()
    twin.load_state_dict(state, assign=True)
    return twin


def build_stage(name: str, model: RBM | DBN, backend: Backend, constants: Constants) -> "Stage":
    if name == JOINT:
        return JointStage(model, backend, constants)
    return LayerStage(model, backend, constants, stage_names(model).index(name))


class Stage(ABC):
    """An RBM under persistent contrastive divergence, perhaps with directed layers that learn beside it.

    It trains the model's own parameters, in place.

    Attributes:
        name: As in the history.
        weights: Those of each learner, the RBM's first.
        units: The kind of the RBM's visible units, whose own parameters are trained too.
        has_labels: Whether label units are among those.
        has_moving_examples: Whether the layers below the RBM are trained too, so that its data changes.
        chains: The hidden states of the persistent chains.
        lower_limits: For the parameters of `units`, by name.
        depth: The number of directed pairs below the RBM.
        clustering: Of the RBM's visible states for the data, as they were at the start.
    """

    name: str
    weights: list[Weights]
    units: Units = BINARY
    has_labels = False
    has_moving_examples = False
    chains: States = None
    gap_chains: GapChains | None = None
    depth: int
    clustering: Clustering | None = None
    jumps: Jumps

    def __init__(self, model: RBM | DBN, backend: Backend, constants: Constants) -> None:
        self.model = model
        self.stack = model._stack()
        self.backend = backend
        self.constants = constants
        self.lower_limits: dict[str, Tensor] = {}

    def parameters(self) -> list[Tensor]:
        """Return what the stage trains. Checkpoints rely on the order."""
        layers = [tensor for weights in self.weights for tensor in weights if tensor is not None]
        return [*layers, *self.units.parameters()]

    def lr_factor(self) -> float:
        """Return the fraction of the learning rate that suits the units."""
        return self.units.lr_factor(self.weights[0].weight.numel())

    def build_learners(self) -> None:
        """Begin to follow the weights as they are now."""
        self.rbm = self.backend.machine_learner(self.weights[0], self.units)
        self.learners: list[Learner] = [self.rbm]

    def refresh(self) -> None:
        """Read the weights again, after anything but a fused step has changed them."""
        for learner in self.learners:
            learner.refresh()

    @property
    def is_top(self) -> bool:
        """Whether the RBM is the one that the model samples from."""
        return self.depth == len(self.stack.directed)

    @abstractmethod
    def start(self, rows: Rows, examples: int = EXAMPLES) -> None:
        """Set from the data whatever has been neither trained nor set by hand, and cluster so many `examples`."""

    def examples(self, rows: Rows, most: int) -> Tensor:
        """Return the RBM's visible activities for rows of all the processes, on the CPU, by the model as it is now."""
        return self._examples_at(rows, self._pick(rows, most), fills_gaps=True)

    def _examples_at(self, rows: Rows, picks: Tensor, fills_gaps: bool) -> Tensor:
        states = self.read(rows, picks) if fills_gaps else rows.draw(self.backend, picks)
        for pair in self.stack.directed[: self.depth]:
            states = pair.samplers(self.backend).up.sample(states)
        if self.has_labels:
            states = self.stack.with_labels(self.backend, states, self.labels(rows, picks))
        return self._gather(states, self.weights[0].weight.shape[1])

    def _pick(self, rows: Rows, most: int) -> Tensor:
        widest = max(self.model._widths())
        count = self.backend.processes.portion(most)
        generator = self.backend.cpu_generator()
        positions = pick_rows(rows.count, widest, generator, count)
        if rows.repeats is None:
            return positions
        # One offset for all would be in step with any period in the weights.
        return rows.repeats.rows_at(positions, torch.rand(len(positions), generator=generator, device="cpu"))

    def _gather(self, states: States, width: int) -> Tensor:
        return torch.cat(self.backend.processes.gather(self.backend.to_tensor(states, width).cpu()))

    def _find_clusters(self, activities: Tensor, units: Units, repeats: Tensor, are_codes: bool = False) -> Clustering:
        generator = self.backend.cpu_generator()
        return self.backend.processes.from_leader(
            lambda: find_clusters(activities, units, generator, repeats, are_codes)
        )

    def cluster(self, rows: Rows, most: int, fills_gaps: bool) -> Tensor:
        """Set `clustering`, and return the examples. A gap among few rows may be chance, so more must show it."""
        examples = self._cluster_once(rows, most, fills_gaps)
        if self.clustering is not None and self.clustering.has_gaps and most < EXAMPLES:
            return self._cluster_once(rows, EXAMPLES, fills_gaps)
        return examples

    def _cluster_once(self, rows: Rows, most: int, fills_gaps: bool) -> Tensor:
        """Too few rows get no `clustering`, as their mean would give them away."""
        picks, repeats = self._pick(rows, most).unique(return_counts=True)
        repeats = torch.cat(self.backend.processes.gather(repeats))
        examples = self._examples_at(rows, picks, fills_gaps)
        if len(examples) < LEAST_ROWS:
            return examples
        are_codes = False
        if self.depth:
            data = self._gather(rows.draw(self.backend, picks), rows.width)
            are_codes = self._find_clusters(data, self.model._units, repeats).has_gaps
        self.clustering = self._find_clusters(examples, self.units, repeats, are_codes)
        return examples

    def jump(self, data: States, labels: Tensor | None) -> None:
        """Fit the proposal to these data, and offer each chain a jump. `chains` changes in place."""
        machine = self.rbm.machine
        self.jumps.follow(machine.up.sample(self.lift(data, labels)))
        self.chains[:] = self.jumps.jump(machine, self.chains)

    def start_chains(self, rows: Rows, count: int) -> None:
        picks = rows.spread(count)
        self.chains = self.rbm.machine.up.sample(self.lift(self.read(rows, picks), self.labels(rows, picks)))

    def start_gap_chains(self, rows: Rows) -> None:
        """From now on, keep a clamped chain for each of these rows, if they have gaps."""
        self.gap_chains = None if rows.known is None else GapChains.start(rows, self.filler)

    def read(self, rows: Rows, picks: Tensor, advances: bool = False) -> States:
        """Return some rows, with any gaps filled by the model as it is now. A step `advances` their chains."""
        if rows.known is None:
            return rows.draw(self.backend, picks)
        filler = self.filler._replace(pool=self.pool_for(rows))
        if self.gap_chains is not None and self.gap_chains.rows is rows:
            return self.gap_chains.fill(filler, picks, self.constants.filling_sweeps, advances)
        return filler.afresh(rows, picks, self.constants.filling_sweeps)

    def pool_for(self, rows: Rows) -> Pool | None:
        """Return the chains, passed down to the first hidden layer, if there are any and `rows` are mostly gaps.

        The two phases of a step then share their hidden states, and so most of the noise from the gaps cancels.
        """
        if self.chains is None or not needs_pool(rows):
            return None
        if not self.depth:
            weight, _, bias = self.weights[0]
            fields_of = partial(linear, weight=weight.detach().T, bias=bias)
            return Pool(self.backend, self.units, fields_of, self.backend.to_tensor(self.chains, len(weight))[None])
        hidden = self.rbm.machine.down.sample(self.chains)
        if self.has_labels:
            hidden = self.stack.without_labels(self.backend, hidden)
        for layer in reversed(self._generative_layers()[1:]):
            hidden = layer.sample(hidden)
        return pool_of(self.model, self.backend, hidden)

    @abstractmethod
    def _generative_layers(self) -> list[Layer]:
        """Return those below the RBM, from the visible layer up."""

    def labels(self, rows: Rows, picks: Tensor) -> Tensor | None:
        """Return the labels of some rows, if they have any and the stage needs them."""
        return rows.labels[picks.to(rows.labels.device)] if self.has_labels and rows.labels is not None else None

    @abstractmethod
    def lift(self, data: States, labels: Tensor | None = None) -> States:
        """Draw the RBM's visible states for these data."""

    @property
    @abstractmethod
    def filler(self) -> Filler:
        """What goes up to the first hidden layer and down again."""

    @abstractmethod
    def comparisons(self, data: States, sweeps: int, labels: Tensor | None = None) -> Iterator[Comparison]:
        """Advance the chains, and yield what each learner compares. It may take its step before the next is drawn."""

    def _advance(self, sweeps: int) -> Negatives:
        negatives = self.rbm.advance(self.chains, sweeps)
        self.chains = negatives.hidden
        return negatives

    def contrast(self, comparison: Comparison) -> Contrast:
        learner: Any = self.learners[comparison.learner]
        return learner.contrast(comparison.given, comparison.against)

    def complete(self) -> None:
        """Make the rest of the model agree with the trained parameters, and record that they have been trained."""
        self.model._mark_trained(self.name)
        if self.is_top and self.clustering is not None and self.stack.top._summary is not self.clustering.summary:
            self.stack.top._summary = self.clustering.summary


class LayerStage(Stage):
    """Trains one pair of layers as an RBM, on activities drawn afresh from the fixed layers below."""

    def __init__(self, model: RBM | DBN, backend: Backend, constants: Constants, index: int) -> None:
        super().__init__(model, backend, constants)
        self.name = layer_stage(index)
        self.depth = index
        directed = self.stack.directed
        self.pair = directed[index] if index < len(directed) else None
        self.weights = [self.stack.top_weights if self.pair is None else self.pair.as_rbm]
        self.units = BINARY if index else model._units
        self.has_labels = self.pair is None and self.stack.labels is not None
        self.below = [pair.samplers(backend) for pair in directed[:index]]

    @torch.no_grad()
    def start(self, rows: Rows, examples: int = EXAMPLES) -> None:
        _, hidden_bias, visible_bias = self.weights[0]
        assert visible_bias is not None
        is_new = not (self.model._has_trained(self.name) or hidden_bias.any() or visible_bias.any())
        are_units_new = not any(parameter.any() for parameter in self.units.parameters())
        if is_new or next(self.units.parameters(), None) is not None:
            summary = DataSummary(lambda: self._pieces(rows), self.backend.processes)
            if is_new:
                hidden_bias.fill_(self.constants.hidden_bias)
                visible_bias.copy_(self.units.start(summary))
            limits = self.units.lower_limits(summary)
            self.lower_limits = {name: self.backend.cast(limit) for name, limit in limits.items()}
        if not self.constants.crosses_modes:
            return
        activities = self.cluster(rows, examples, fills_gaps=False)
        if is_new and self.clustering is not None and self.clustering.gap > self.constants.distant_gap:
            clusters = Mixture(*map(self.backend.cast, self.clustering.clusters))
            if are_units_new:
                fit_units(self.units, clusters, self.backend.cast(activities), self.lower_limits)
            embed_clusters(self.weights[0], self.units, clusters)

    def _pieces(self, rows: Rows) -> Iterator[Piece]:
        """Real values are all read, for a rare outlier that the scale had missed would be thousands of sd out."""
        backend = self.backend
        holds_bits = self.units.holds_bits
        piece_rows = max(1, _CACHED_ENTRIES // rows.width) if backend.device.type == "cpu" else rows.chunk_rows
        count = min(self.constants.start_rows, rows.count) if holds_bits else rows.count
        for picks in rows.spread(count).split(piece_rows):
            if self.below:
                lifted = self.lift(rows.draw(backend, picks), self.labels(rows, picks))
                yield Piece(backend.to_tensor(lifted, self.weights[0].weight.shape[1]))
            else:
                dtype = backend.dtype if holds_bits else widest_float(backend.device)
                activities = rows.activities(picks).to(dtype).to(backend.device)
                yield Piece(activities, None if rows.known is None else rows.known_units(picks).to(backend.device))

    def lift(self, data: States, labels: Tensor | None = None) -> States:
        for samplers in self.below:
            data = samplers.up.sample(data)
        return self.stack.with_labels(self.backend, data, labels) if self.has_labels else data

    @property
    def filler(self) -> Filler:
        first = self.below[0] if self.below else self.rbm.machine
        return Filler(self.backend, first.up, first.down)

    def _generative_layers(self) -> list[Layer]:
        return [samplers.down for samplers in self.below]

    def comparisons(self, data: States, sweeps: int, labels: Tensor | None = None) -> Iterator[Comparison]:
        yield Comparison(0, self.lift(data, labels), self._advance(sweeps))

    def complete(self) -> None:
        super().complete()
        if self.pair is not None:
            self.pair.generative.weight.detach().copy_(self.pair.recognition.weight.detach().T)


class JointStage(Stage):
    """Up-down training: wake-sleep in the directed layers, which sleep on the top RBM's negative samples."""

    name = JOINT
    has_moving_examples = True

    def __init__(self, model: RBM | DBN, backend: Backend, constants: Constants) -> None:
        super().__init__(model, backend, constants)
        pairs = self.stack.directed
        self.depth = len(pairs)
        self.weights = [self.stack.top_weights, *(pair.upward for pair in pairs), *(pair.downward for pair in pairs)]
        self.has_labels = self.stack.labels is not None

    def build_learners(self) -> None:
        super().build_learners()
        pairs = self.stack.directed
        self.recognition: list[LayerLearner] = []
        self.generative: list[LayerLearner] = []
        for pair in pairs:
            self.recognition.append(self.backend.layer_learner(pair.upward, inputs=pair.units))
            self.generative.append(self.backend.layer_learner(pair.downward, outputs=pair.units))
        self.learners += [*self.recognition, *self.generative]

    def start(self, rows: Rows, examples: int = EXAMPLES) -> None:
        """Layers that have not been pre-trained start from the data as they would have then."""
        for index in range(len(self.stack.directed) + 1):
            if not (self.model._has_trained(JOINT) or self.model._has_trained(layer_stage(index))):
                LayerStage(self.model, self.backend, self.constants, index).start(rows, examples)
        if self.constants.crosses_modes:
            self.cluster(rows, examples, fills_gaps=False)

    def lift(self, data: States, labels: Tensor | None = None) -> States:
        for learner in self.recognition:
            data = learner.layer.sample(data)
        return self.stack.with_labels(self.backend, data, labels)

    @property
    def filler(self) -> Filler:
        return Filler(self.backend, self.recognition[0].layer, self.generative[0].layer)

    def _generative_layers(self) -> list[Layer]:
        return [learner.layer for learner in self.generative]

    def comparisons(self, data: States, sweeps: int, labels: Tensor | None = None) -> Iterator[Comparison]:
        depth = len(self.recognition)
        lower = data
        for index in range(depth):
            upper = self.recognition[index].layer.sample(lower)
            yield Comparison(1 + depth + index, upper, lower)
            lower = upper
        visible = self.stack.with_labels(self.backend, lower, labels)
        negatives = self._advance(sweeps)
        yield Comparison(0, visible, negatives)
        upper = self.stack.without_labels(self.backend, negatives.visible)
        for index in reversed(range(depth)):
            lower = self.generative[index].layer.sample(upper)
            yield Comparison(1 + index, lower, upper)
            upper = lower
