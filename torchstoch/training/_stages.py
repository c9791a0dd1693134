"""The stages of training: one RBM at a time, then up-down training of all layers together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Backend, Layer, Learner, LearnerState, States, Step, initial_state
from .._rows import Rows
from ..nn import DBN, RBM
from ..optim._weights import polyak_share
from ._plan import Settings

Parameters = dict[str, Tensor]
"""Some of a model's parameters, under the names that a learner gives them."""

_BIAS_ROWS = 20_000  # Enough to place a bias within a few steps of its best value.
_HIDDEN_BIAS = -2.0  # Sparse hidden units learn better features, and make sweeps cheaper.


def _machines(model: RBM | DBN) -> list[Parameters]:
    """Each pair of adjacent layers, seen as an RBM."""
    top, directed = (model, []) if isinstance(model, RBM) else (model.top, model._directed_layers())
    lower: list[Parameters] = [{"weight": up.weight, "bias": up.bias, "input_bias": down.bias} for up, down in directed]
    return [*lower, {"weight": top.weight, "bias": top.hidden_bias, "input_bias": top.visible_bias}]


class Stage(ABC):
    """An RBM under persistent contrastive divergence, perhaps with directed layers that learn beside it.

    Attributes:
        trained: The parameters of each learner, the RBM's first. They hold the averages as of the last `publish`.
        below: The layers that lift data to the RBM's visible units.
    """

    trained: list[Parameters]
    below: list[Any]

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings

    @abstractmethod
    def learn(self, data: States, sweeps: int, step: Step) -> None: ...

    def lift(self, data: States) -> States:
        for layer in self.below:
            data = layer.sample(data)
        return data

    def start(self, rows: Rows) -> None:
        """Begin at the model's weights, with chains that start at the data."""
        self._build([initial_state(**parameters) for parameters in self.trained])
        starts = rows.spread(self.backend.team.portion(self.settings.chains))
        self.chains = self.machine.sample(self.lift(rows.draw(self.backend, starts)))
        self.averages = [
            {name: self.backend.cast(value).clone() for name, value in parameters.items()}
            for parameters in self.trained
        ]
        self.averaged_blocks = 0

    def _build(self, states: list[LearnerState]) -> None:
        self.state_names = [list(state) for state in states]
        self.machine = self.backend.machine_learner(states[0])
        self.directed = [self.backend.layer_learner(state) for state in states[1:]]
        self.learners: list[Learner] = [self.machine, *self.directed]

    def _iterates(self) -> Iterator[tuple[Tensor, Tensor]]:
        for learner, averages in zip(self.learners, self.averages, strict=True):
            yield from ((learner.read(name), average) for name, average in averages.items())

    def average(self) -> None:
        """Add the present iterate to the average. Neighbouring iterates are too alike to be worth adding all."""
        self.averaged_blocks += 1
        for iterate, average in self._iterates():
            average.lerp_(iterate, polyak_share(self.averaged_blocks, self.settings.eta))

    def is_finite(self) -> bool:
        return all(value.sum().isfinite() for averages in self.averages for value in averages.values())

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the averages into the model."""
        for parameters, averages in zip(self.trained, self.averages, strict=True):
            for name, parameter in parameters.items():
                parameter.copy_(averages[name])

    def state_dict(self) -> dict[str, Any]:
        chains = self.backend.to_tensor(self.chains, len(self.trained[0]["bias"])).bool().cpu()
        return {
            "learners": [
                {name: learner.read(name).to("cpu", copy=True) for name in names}
                for learner, names in zip(self.learners, self.state_names, strict=True)
            ],
            "averages": [{name: value.cpu() for name, value in averages.items()} for averages in self.averages],
            "averaged_blocks": self.averaged_blocks,
            "chains": torch.cat(self.backend.team.gather(chains)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._build(state["learners"])
        self.averages = [
            {name: self.backend.cast(value) for name, value in averages.items()} for averages in state["averages"]
        ]
        self.averaged_blocks = state["averaged_blocks"]
        self.chains = self.backend.draw(state["chains"].chunk(self.backend.team.size)[self.backend.team.rank])


class LayerStage(Stage):
    """Trains one pair of layers as an RBM, on activities drawn afresh from the fixed layers below."""

    below: list[Layer]

    def __init__(self, backend: Backend, settings: Settings, model: RBM | DBN, index: int) -> None:
        super().__init__(backend, settings)
        machines = _machines(model)
        self.trained = [machines[index]]
        self.below = [backend.layer(machine["weight"], machine["bias"]) for machine in machines[:index]]
        directed = model._directed_layers() if isinstance(model, DBN) else []
        self.tied_weight = directed[index][1].weight if index < len(directed) else None

    def start(self, rows: Rows) -> None:
        machine = self.trained[0]
        if not (machine["bias"].any() or machine["input_bias"].any()):
            self._set_biases(rows)
        super().start(rows)

    @torch.no_grad()
    def _set_biases(self, rows: Rows) -> None:
        """Start as independent units at the data's rates, smoothed so that a constant column stays finite."""
        machine, backend = self.trained[0], self.backend
        on = backend.cast(torch.zeros_like(machine["input_bias"]))
        for part in rows.chunks(_BIAS_ROWS):
            on += backend.to_tensor(self.lift(rows.draw(backend, part)), len(on)).sum(0)
        seen = min(len(rows), _BIAS_ROWS)
        backend.team.average(rates := (on + 0.5) / (seen + 1))
        machine["input_bias"].copy_(rates.logit())
        machine["bias"].fill_(_HIDDEN_BIAS)

    def learn(self, data: States, sweeps: int, step: Step) -> None:
        _, self.chains = self.machine.learn(self.lift(data), self.chains, sweeps, step)

    @torch.no_grad()
    def publish(self) -> None:
        super().publish()
        if self.tied_weight is not None:
            self.tied_weight.copy_(self.trained[0]["weight"].T)


class JointStage(Stage):
    """Up-down training: wake-sleep in the directed layers, with the top RBM's persistent chains as the dreams."""

    def __init__(self, backend: Backend, settings: Settings, model: DBN) -> None:
        super().__init__(backend, settings)
        directed = [*model.recognition, *model.generative]
        self.trained = [_machines(model)[-1], *(dict(layer.named_parameters()) for layer in directed)]

    def _build(self, states: list[LearnerState]) -> None:
        super()._build(states)
        depth = len(self.directed) // 2
        self.below, self.generative = self.directed[:depth], self.directed[depth:]

    def learn(self, data: States, sweeps: int, step: Step) -> None:
        layers = list(zip(self.below, self.generative, strict=True))
        for up, down in layers:
            cause = up.sample(data)
            down.learn(cause, data, step)
            data = cause
        cause, self.chains = self.machine.learn(data, self.chains, sweeps, step)
        for up, down in reversed(layers):
            dream = down.sample(cause)
            up.learn(dream, cause, step)
            cause = dream
