"""The stages of training: one RBM at a time, then all layers together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, Contrast, Layer, LayerLearner, Learner, Negatives, Offsets, States
from .._modes.clusters import Clustering
from .._modes.pool import Pool
from .._units import BINARY, Units, Weights
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT, layer_stage
from ..nn._stack import Samplers, propose_latents
from ._missing import Filler, pool_of


class Batch(NamedTuple):
    """States of the model's visible layer, and their labels if the stage needs them."""

    data: States
    labels: Tensor | None = None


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


def build_stage(name: str, model: RBM | DBN, backend: Backend) -> "Stage":
    return JointStage(model, backend) if name == JOINT else LayerStage(model, backend, stage_names(model).index(name))


class Stage(ABC):
    """What is trained at one time: an RBM, perhaps with directed layers that learn beside it.

    Its learners follow the model's own parameters, which change in place. It holds no state of training.

    Attributes:
        name: As in the history.
        weights: Those of each learner, the RBM's first.
        units: The kind of the RBM's visible units, whose own parameters are trained too.
        has_labels: Whether label units are among those.
        depth: The number of directed pairs below the RBM.
    """

    name: str
    weights: list[Weights]
    units: Units = BINARY
    has_labels = False
    depth: int

    def __init__(self, model: RBM | DBN, backend: Backend) -> None:
        self.model = model
        self.stack = model._stack()
        self.backend = backend

    def parameters(self) -> list[Tensor]:
        """Return what the stage trains. Checkpoints rely on the order."""
        layers = [tensor for weights in self.weights for tensor in weights if tensor is not None]
        return [*layers, *self.units.parameters()]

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

    def labels(self, rows: Rows, picks: Tensor) -> Tensor | None:
        """Return the labels of some rows, if they have any and the stage needs them."""
        return rows.labels[picks.to(rows.labels.device)] if self.has_labels and rows.labels is not None else None

    @abstractmethod
    def _upward_layers(self) -> list[Layer]:
        """Return the recognition layers below the RBM, from the visible layer up."""

    @abstractmethod
    def _downward_layers(self) -> list[Layer]:
        """Return the generative ones, in the same order."""

    def _ascend(self, batch: Batch, layers: list[Layer]) -> list[States]:
        """Draw the states of each layer, from the data up to the RBM's visible one, which has any labels."""
        states = [batch.data]
        for layer in layers:
            states.append(layer.sample(states[-1]))
        return [
            *states,
            self.stack.with_labels(self.backend, states[-1], batch.labels) if self.has_labels else states[-1],
        ]

    def lift(self, batch: Batch) -> States:
        """Draw the RBM's visible states for these data."""
        return self._ascend(batch, self._upward_layers())[-1]

    def examples(self, batch: Batch) -> Tensor:
        """Do as `lift` does with no need of learners, and `gather` the result."""
        layers = [pair.samplers(self.backend).up for pair in self.stack.directed[: self.depth]]
        return self.gather(self._ascend(batch, layers)[-1])

    def gather(self, states: States, width: int | None = None) -> Tensor:
        """Return the activities of all the processes, on the CPU. By default they are the RBM's visible ones."""
        activities = self.backend.to_tensor(states, width or self.weights[0].weight.shape[1])
        return torch.cat(self.backend.processes.gather(activities.cpu()))

    def _statistics(self, states: States, width: int, units: Units = BINARY) -> Tensor:
        is_alone = self.backend.processes.size == 1
        activities = self.backend.to_tensor(states, width) if is_alone else self.gather(states, width)
        return units.frozen(self.backend.cast).statistic(self.backend.cast(activities))

    def activities(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """Return what each learner's weight multiplies for these data in all processes: for the RBM, on both sides."""
        return self._activities(self._ascend(batch, self._upward_layers()))

    def _activities(self, states: list[States]) -> list[tuple[Tensor, ...]]:
        hidden_units, width = self.weights[0].weight.shape
        hidden = self.rbm.machine.up.sample(states[-1])
        return [(self._statistics(states[-1], width, self.units), self._statistics(hidden, hidden_units))]

    @property
    def filler(self) -> Filler:
        """What goes up to the first hidden layer and down again."""
        if not self.depth:
            return Filler(self.backend, self.rbm.machine.up, self.rbm.machine.down)
        return Filler(self.backend, self._upward_layers()[0], self._downward_layers()[0])

    def pool(self, hidden: States) -> Pool:
        """Return a pool of these hidden states of the RBM, passed down to the first hidden layer."""
        if not self.depth:
            weight, _, bias = self.weights[0]
            fields_of = partial(linear, weight=weight.detach().T, bias=bias)
            return Pool(self.backend, self.units, fields_of, self.backend.to_tensor(hidden, len(weight))[None])
        hidden = self.rbm.machine.down.sample(hidden)
        if self.has_labels:
            hidden = self.stack.without_labels(self.backend, hidden)
        for layer in reversed(self._downward_layers()[1:]):
            hidden = layer.sample(hidden)
        return pool_of(self.model, self.backend, hidden)

    @abstractmethod
    def comparisons(self, batch: Batch, advance: Callable[[], Negatives], draws: int) -> Iterator[Comparison]:
        """Call `advance` once, and yield what each learner compares. It may take its step before the next is drawn.

        Latents that are trained on are picked from so many `draws` for each row.
        """

    def constrain(self, offsets: list[Offsets]) -> None:
        """Move the weights to the nearest that their units allow, given each learner's mean activities."""
        self.units.constrain(self.weights[0], *offsets[0])

    def contrast(self, comparison: Comparison) -> Contrast:
        learner: Any = self.learners[comparison.learner]
        return learner.contrast(comparison.given, comparison.against)

    def complete(self, clustering: Clustering | None) -> None:
        """Make the rest of the model agree with the trained parameters, and record their training and their data."""
        self.model._mark_trained(self.name)
        if self.is_top and clustering is not None and self.stack.top._summary is not clustering.summary:
            self.stack.top._summary = clustering.summary


class LayerStage(Stage):
    """Trains one pair of layers as an RBM, on activities drawn afresh from the fixed layers below."""

    def __init__(self, model: RBM | DBN, backend: Backend, index: int) -> None:
        super().__init__(model, backend)
        self.name = layer_stage(index)
        self.depth = index
        directed = self.stack.directed
        self.pair = directed[index] if index < len(directed) else None
        self.weights = [self.stack.top_weights if self.pair is None else self.pair.as_rbm]
        self.units = BINARY if index else model._units
        self.has_labels = self.pair is None and self.stack.labels is not None
        self.below = [pair.samplers(backend) for pair in directed[:index]]

    def _upward_layers(self) -> list[Layer]:
        return [samplers.up for samplers in self.below]

    def _downward_layers(self) -> list[Layer]:
        return [samplers.down for samplers in self.below]

    def comparisons(self, batch: Batch, advance: Callable[[], Negatives], draws: int) -> Iterator[Comparison]:
        yield Comparison(0, self.lift(batch), advance())

    def complete(self, clustering: Clustering | None) -> None:
        super().complete(clustering)
        if self.pair is not None:
            self.pair.generative.weight.detach().copy_(self.pair.recognition.weight.detach().T)


class JointStage(Stage):
    """Trains all layers together, by reweighted wake-sleep (Bornschein and Bengio 2015) under an RBM.

    Each row gets K draws hₖ of its latents from the recognition weights q, and one is picked in proportion to its
    weight wₖ = P(v, hₖ) / q(hₖ | v). The generative layers and the top RBM learn from the pick. In expectation that is
    the gradient of E log (Σ wₖ / K), which rises with K from the variational bound to log P(v). The recognition weights
    learn from the top RBM's negative samples, passed down. With K = 1 this is up-down (Hinton, Osindero and Teh 2006).
    """

    name = JOINT

    def __init__(self, model: RBM | DBN, backend: Backend) -> None:
        super().__init__(model, backend)
        pairs = self.stack.directed
        self.depth = len(pairs)
        self.weights = [self.stack.top_weights, *(pair.upward for pair in pairs), *(pair.downward for pair in pairs)]
        self.has_labels = self.stack.labels is not None

    def build_learners(self) -> None:
        super().build_learners()
        self.recognition: list[LayerLearner] = []
        self.generative: list[LayerLearner] = []
        for pair in self.stack.directed:
            self.recognition.append(self.backend.layer_learner(pair.upward, inputs=pair.units))
            self.generative.append(self.backend.layer_learner(pair.downward, outputs=pair.units))
        self.learners += [*self.recognition, *self.generative]

    def _upward_layers(self) -> list[Layer]:
        return [learner.layer for learner in self.recognition]

    def _downward_layers(self) -> list[Layer]:
        return [learner.layer for learner in self.generative]

    def _activities(self, states: list[States]) -> list[tuple[Tensor, ...]]:
        units = [self.model._units, *[BINARY] * self.depth]
        layers = [(self._statistics(*each),) for each in zip(states, self.model._widths(), units, strict=False)]
        return [*super()._activities(states), *layers[:-1], *layers[1:]]

    def posterior(self, batch: Batch, draws: int) -> list[States]:
        """Do as `_ascend` does, by sampling-importance-resampling. Nothing here reads from the device."""
        backend = self.backend
        rows = len(batch.data)
        layers = list(map(Samplers, self._upward_layers(), self._downward_layers()))
        states, log_ratios = propose_latents(layers, backend.repeat(batch.data, draws), draws)
        top = states[-1]
        if batch.labels is not None:
            top = self.stack.with_labels(backend, top, batch.labels.repeat_interleave(draws))
        log_weights = (log_ratios - self.rbm.machine.free_energy(top, draws)).view(rows, draws)
        picks = (log_weights.softmax(1).cumsum(1)[:, :-1] < backend.uniform(rows)[:, None]).sum(1)
        picks += torch.arange(0, rows * draws, draws, device=backend.device)
        return [batch.data, *(backend.take(each, picks) for each in (*states[1:], top))]

    def constrain(self, offsets: list[Offsets]) -> None:
        """The first pair of layers has the model's visible units, on one side in each direction."""
        units = self.model._units
        inputs, outputs = offsets[1]
        units.constrain(self.weights[1], inputs, outputs)
        weight, bias, _ = self.weights[1 + self.depth]
        hidden_means = offsets[1 + self.depth].inputs
        units.constrain(Weights(weight.T, torch.zeros_like(hidden_means), bias), inputs, hidden_means)

    def comparisons(self, batch: Batch, advance: Callable[[], Negatives], draws: int) -> Iterator[Comparison]:
        depth = self.depth
        states = self.posterior(batch, draws)
        for index in range(depth):
            yield Comparison(1 + depth + index, states[index + 1], states[index])
        negatives = advance()
        yield Comparison(0, states[-1], negatives)
        upper = self.stack.without_labels(self.backend, negatives.visible)
        for index in reversed(range(depth)):
            lower = self.generative[index].layer.sample(upper)
            yield Comparison(1 + index, lower, upper)
            upper = lower
