"""The stages of training: one RBM at a time, then up-down training of all layers together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, Layer, Learner, LearnerState, States, Step, initial_state
from .._units import BINARY, GaussianUnits, Units
from ..nn import DBN, RBM
from ..optim._weights import polyak_share
from ._plan import Settings
from ._start import least_log_sd, set_biases

Parameters = dict[str, Tensor]
"""Some of a model's parameters, under the names that a learner gives them."""

_FILLING_SWEEPS = 4  # With the known units clamped, chains forget their start within a few.


def _machines(model: RBM | DBN) -> list[Parameters]:
    """Each pair of adjacent layers, seen as an RBM."""
    top, directed = (model, []) if isinstance(model, RBM) else (model.top, model._directed_layers())
    lower: list[Parameters] = [
        {"weight": up.weight, "bias": up.bias, "input_bias": down.bias} for up, down, _ in directed
    ]
    return [*lower, {"weight": top.weight, "bias": top.hidden_bias, "input_bias": top.visible_bias}]


class Stage(ABC):
    """An RBM under persistent contrastive divergence, perhaps with directed layers that learn beside it.

    Attributes:
        trained: The parameters of each learner, the RBM's first. They hold the averages as of the last `publish`.
        below: The layers that lift data to the RBM's visible units.
        units: The kind of those units.
        labelled: The net, if the RBM is its top and has units for labels.
    """

    trained: list[Parameters]
    below: list[Any]
    units: Units = BINARY
    labelled: DBN | None = None

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings

    @abstractmethod
    def learn(self, data: States, sweeps: int, step: Step, labels: Tensor | None = None) -> None: ...

    @abstractmethod
    def _reconstruct(self, data: States) -> States:
        """Up to the first hidden layer and down again."""

    def read(self, rows: Rows, picks: Tensor) -> States:
        """Some rows, with any gaps filled by the model as it is now."""
        data = rows.draw(self.backend, picks)
        if rows.known is not None:
            known = rows.known.draw(self.backend, picks)
            for _ in range(_FILLING_SWEEPS):
                data = self.backend.where(known, data, self._reconstruct(data))
        return data

    def labels(self, rows: Rows, picks: Tensor) -> list[Tensor]:
        """The labels of some rows in a list, which is empty if they have none or the stage needs none."""
        return [] if self.labelled is None or rows.labels is None else [rows.labels[picks.to(rows.labels.device)]]

    def lift(self, data: States, labels: Tensor | None = None) -> States:
        for layer in self.below:
            data = layer.sample(data)
        return self._joined(data, labels)

    def _joined(self, features: States, labels: Tensor | None) -> States:
        return features if self.labelled is None else self.labelled._top_states(self.backend, features, labels)

    def _initial_states(self, rows: Rows) -> list[LearnerState]:
        return [initial_state(**parameters) for parameters in self.trained]

    def start(self, rows: Rows) -> None:
        """Begin at the model's weights, with chains that start at the data."""
        self._build(self._initial_states(rows))
        starts = rows.spread(self.backend.processes.portion(self.settings.chains))
        self.chains = self.machine.sample(self.lift(self.read(rows, starts), *self.labels(rows, starts)))
        self.averages = [
            {name: self.backend.cast(value).clone() for name, value in parameters.items()}
            for parameters in self.trained
        ]
        self.averaged_blocks = 0

    def _build(self, states: list[LearnerState]) -> None:
        self.state_names = [list(state) for state in states]
        self.machine = self.backend.machine_learner(states[0], self.units)
        self.learners: list[Learner] = [self.machine]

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
            "chains": torch.cat(self.backend.processes.gather(chains)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._build(state["learners"])
        self.averages = [
            {name: self.backend.cast(value) for name, value in averages.items()} for averages in state["averages"]
        ]
        self.averaged_blocks = state["averaged_blocks"]
        self.chains = self.backend.draw(state["chains"].chunk(self.backend.processes.size)[self.backend.processes.rank])


class LayerStage(Stage):
    """Trains one pair of layers as an RBM, on activities drawn afresh from the fixed layers below."""

    below: list[Layer]

    def __init__(self, backend: Backend, settings: Settings, model: RBM | DBN, index: int) -> None:
        super().__init__(backend, settings)
        machines = _machines(model)
        self.trained = [machines[index]]
        samplers = model._samplers(backend)[:index] if isinstance(model, DBN) else []
        self.below = [up for up, _ in samplers]
        self.first_down = samplers[0][1] if index else None
        directed = model._directed_layers() if isinstance(model, DBN) else []
        self.tied_weight = directed[index][1].weight if index < len(directed) else None
        self.units = BINARY if index else model._units
        if isinstance(self.units, GaussianUnits):
            self.trained[0]["log_sd"] = self.units.log_sd
        if isinstance(model, DBN) and model.classes and index == len(directed):
            self.labelled = model

    def _initial_states(self, rows: Rows) -> list[LearnerState]:
        def lifted(picks: Tensor) -> States:
            return self.lift(rows.draw(self.backend, picks), *self.labels(rows, picks))

        machine = self.trained[0]
        if not (machine["bias"].any() or machine["input_bias"].any()):
            set_biases(machine, self.units, rows, lifted, self.backend)
        floor = {"least_log_sd": least_log_sd(rows, self.backend)} if "log_sd" in machine else {}
        return [initial_state(**machine) | floor]

    def _reconstruct(self, data: States) -> States:
        if self.first_down is None:
            return self.machine.sample_inputs(self.machine.sample(data))
        return self.first_down.sample(self.below[0].sample(data))

    def learn(self, data: States, sweeps: int, step: Step, labels: Tensor | None = None) -> None:
        _, self.chains = self.machine.learn(self.lift(data, labels), self.chains, sweeps, step)

    @torch.no_grad()
    def publish(self) -> None:
        super().publish()
        if self.tied_weight is not None:
            self.tied_weight.copy_(self.trained[0]["weight"].T)


class JointStage(Stage):
    """Up-down training: wake-sleep in the directed layers, with the top RBM's persistent chains as the dreams."""

    def __init__(self, backend: Backend, settings: Settings, model: DBN) -> None:
        super().__init__(backend, settings)
        self.model = model
        self.labelled = model if model.classes else None
        directed = [*model.recognition, *model.generative]
        self.trained = [_machines(model)[-1], *(dict(layer.named_parameters()) for layer in directed)]

    def _build(self, states: list[LearnerState]) -> None:
        super()._build(states)
        kinds = [units for _, _, units in self.model._directed_layers()]
        learner = self.backend.layer_learner
        self.below = [learner(state, inputs=units) for state, units in zip(states[1:], kinds, strict=False)]
        self.generative = [
            learner(state, outputs=units) for state, units in zip(states[-len(kinds) :], kinds, strict=True)
        ]
        self.learners += [*self.below, *self.generative]

    def _reconstruct(self, data: States) -> States:
        return self.generative[0].sample(self.below[0].sample(data))

    def learn(self, data: States, sweeps: int, step: Step, labels: Tensor | None = None) -> None:
        layers = list(zip(self.below, self.generative, strict=True))
        for up, down in layers:
            cause = up.sample(data)
            down.learn(cause, data, step)
            data = cause
        cause, self.chains = self.machine.learn(self._joined(data, labels), self.chains, sweeps, step)
        cause = self.model._without_labels(self.backend, cause)
        for up, down in reversed(layers):
            dream = down.sample(cause)
            up.learn(dream, cause, step)
            cause = dream
