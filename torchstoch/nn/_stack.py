"""The layers of an RBM or a DBN, as training and likelihoods see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, Layer, Machine, States
from .._modes.annealing import Annealer
from .._modes.clusters import LEAST_ROWS, find_clusters, pick_rows
from .._modes.mixture import Mixture
from .._modes.sampling import quick_draws
from .._units import Units, Weights
from ._labels import Labels


class _Top(Protocol):
    """What a `Stack` asks of the RBM on its top."""

    weight: nn.Parameter
    visible_bias: nn.Parameter
    hidden_bias: nn.Parameter
    _summary: Mixture | None

    @property
    def _units(self) -> Units: ...

    def _machine(self, backend: Backend) -> Machine: ...


Top = TypeVar("Top", bound=_Top)


class Samplers(NamedTuple):
    """The two directions of a `DirectedPair` on a back end."""

    up: Layer
    down: Layer


class DirectedPair(NamedTuple):
    """The weights between two layers below the top RBM, and the `units` of the lower one."""

    recognition: nn.Linear
    generative: nn.Linear
    units: Units

    @property
    def upward(self) -> Weights:
        return Weights(self.recognition.weight, self.recognition.bias)

    @property
    def downward(self) -> Weights:
        return Weights(self.generative.weight, self.generative.bias)

    @property
    def as_rbm(self) -> Weights:
        """The pair as it is pre-trained, when the generative weight is the transpose of the other."""
        return Weights(self.recognition.weight, self.recognition.bias, self.generative.bias)

    def samplers(self, backend: Backend) -> Samplers:
        up = backend.layer(self.recognition.weight, self.recognition.bias, inputs=self.units)
        down = backend.layer(self.generative.weight, self.generative.bias, outputs=self.units)
        return Samplers(up, down)


def propose_latents(layers: Sequence[Samplers], data: States, alike: int) -> tuple[list[States], Tensor]:
    """Draw the layers above `data` by the recognition weights q. `data` repeats each example `alike` times.

    Returns the states from `data` up, and for each row log p(lower layers | the last) − log q(latents | data).
    """
    states = [data]
    terms = []
    for up, down in layers:
        latents, log_proposal = up.propose(states[-1], alike)
        terms.append(down.log_prob(latents, states[-1], alike) - log_proposal)
        states.append(latents)
    return states, sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Stack(Generic[Top]):
    """An RBM on top of any number of directed pairs, which are listed from the visible layer up.

    Attributes:
        labels: The label units among the top RBM's visible ones, if it has any.
    """

    directed: list[DirectedPair]
    top: Top
    labels: Labels | None = None

    @property
    def top_weights(self) -> Weights:
        return Weights(self.top.weight, self.top.hidden_bias, self.top.visible_bias)

    @property
    def top_units(self) -> Units:
        return self.top._units

    def top_machine(self, backend: Backend) -> Machine:
        return self.top._machine(backend)

    def samplers(self, backend: Backend) -> list[Samplers]:
        return [pair.samplers(backend) for pair in self.directed]

    def with_labels(self, backend: Backend, features: States, labels: Tensor | None = None) -> States:
        """Return the top RBM's visible states, from the layer below it and the labels, by default the likeliest."""
        return features if self.labels is None else self.labels.join(backend, features, labels)

    def without_labels(self, backend: Backend, states: States) -> States:
        return states if self.labels is None else self.labels.drop(backend, states)

    def lift(self, backend: Backend, data: States) -> States:
        """Draw the top RBM's visible states for these data, by the recognition weights."""
        for samplers in self.samplers(backend):
            data = samplers.up.sample(data)
        return self.with_labels(backend, data)

    def first_hidden_draws(self, backend: Backend, count: int, steps: int, progress: bool) -> tuple[States, bool]:
        """Return `quick_draws` of the top RBM, passed down to the first hidden layer."""
        with torch.autocast(backend.device.type, enabled=False):
            annealer = Annealer(backend, self.top_weights, self.top_units, progress)
            hidden, is_even = quick_draws(annealer, self.summary(backend), count, steps)
        if self.directed:
            hidden = self.without_labels(backend, annealer.machine.down.sample(hidden))
            for pair in reversed(self.directed[1:]):
                hidden = pair.samplers(backend).down.sample(hidden)
        return hidden, is_even

    def summary(self, backend: Backend, rows: Rows | None = None) -> Mixture | None:
        """Return a summary of the top RBM's visible states: for `rows`, or else the one that it keeps, if it fits."""
        width = self.top.weight.shape[1]
        if rows is None or len(rows) < LEAST_ROWS:
            kept = self.top._summary
            return kept if kept is not None and kept.means.shape[1] == width else None
        generator = backend.cpu_generator()
        picks = pick_rows(len(rows), max(width, rows.width), generator)
        activities = backend.to_tensor(self.lift(backend, rows.draw(backend, picks)), width)
        return find_clusters(activities, self.top_units, generator).summary
