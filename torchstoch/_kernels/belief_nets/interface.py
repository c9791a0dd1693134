"""What a back end provides. Training, sampling and likelihoods are written once, against these classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._processes import ProcessGroup
from ..._units import BINARY, Units

States = Any
"""Rows of units in a back end's own format, which has `len`. Only the plain back end has any but binary ones."""

LearnerState = dict[str, Tensor]
"""What a learner carries from step to step, the same on every back end; see `initial_state`."""


class Step(NamedTuple):
    """The settings of one update.

    With g the gradient of the log-likelihood in centered coordinates, less `weight_decay` times the weights::

        square ← square + square_share · (g² + epsilon² − square)
        parameter ← parameter + rate · g / √square

    which is Adam without momentum. Before that, each unit's offset moves `offset_share` of the way to its mean
    over the data batch. Biases are stored uncentered, so each also takes up the shift that the change of the
    weights makes at the offsets (Melchior, Fischer and Wiskott 2016).
    """

    rate: float
    square_share: float
    offset_share: float
    weight_decay: float
    epsilon: float


Learn = Callable[..., None]
"""One step of training, from a batch, a number of sweeps, the settings, and perhaps the batch's labels."""


def initial_state(
    weight: Tensor, bias: Tensor, input_bias: Tensor | None = None, log_sd: Tensor | None = None
) -> LearnerState:
    """The state of a learner that starts at a `weight` and a `bias`.

    A machine also has an `input_bias`, and with Gaussian inputs their `log_sd`; its state then needs a `least_log_sd`.
    """
    parameters = {"weight": weight, "bias": bias, "input_bias": input_bias, "log_sd": log_sd}
    state = {name: value for name, value in parameters.items() if value is not None}
    state |= {f"{name}_square": torch.ones_like(value) for name, value in state.items()}
    return state | {
        "input_offset": weight.new_zeros(weight.shape[1]),
        "output_offset": torch.zeros_like(bias),
    }


class Layer(ABC):
    """Independent outputs at the fields bias + weight @ inputs. A binary one is on with probability σ(field)."""

    @abstractmethod
    def sample(self, inputs: States) -> States: ...

    @abstractmethod
    def log_prob(self, inputs: States, outputs: States) -> Tensor:
        """log p(outputs | inputs) for each row, in float64."""


class Inference(ABC):
    """What the outputs of a directed layer say about its inputs and its weights."""

    @abstractmethod
    def resample(
        self, inputs: States, priors: Tensor, outputs: States, known: States | None = None, beta: float = 1.0
    ) -> tuple[States, Tensor]:
        """Redraw each input in turn, in proportion to its prior times p(known outputs | inputs) to the power `beta`.

        `priors` are logits, in one row for each example or one for all. Returns the new inputs, and the log of that
        probability at them, in float64.
        """

    @abstractmethod
    def moments(self, inputs: States, outputs: States) -> tuple[Tensor, Tensor]:
        """Draw γ ~ PG(1, field), and return for each output Σ γ h hᵀ and Σ (v − ½) h over the rows.

        h is the inputs followed by a 1, and the first sum is its lower triangle, row by row.
        """


class Machine(ABC):
    """A restricted Boltzmann machine with fixed weights."""

    up: Layer
    down: Layer

    @abstractmethod
    def gibbs(self, visible: States, sweeps: int) -> States: ...

    @abstractmethod
    def free_energy(self, visible: States) -> Tensor:
        """In float64."""

    @abstractmethod
    def anneal(self, visible: States, betas: Tensor, base: Tensor) -> tuple[States, Tensor]:
        """Move chains along the energies (1 − β) E₀ + β E, where E₀ has only the visible biases `base`.

        For each β after the first, a chain's weight is multiplied by the ratio of its unnormalised marginal
        at β to that at the β before, and the chain then makes one sweep at β. Returns the last states and the
        log-weights, in float64.
        """


class Learner(ABC):
    """Weights under training."""

    @abstractmethod
    def sample(self, inputs: States) -> States:
        """Draw the outputs, or a machine's hidden units."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """One entry of the learner's state. It may share memory that the next step changes."""


class LayerLearner(Learner):
    @abstractmethod
    def learn(self, inputs: States, targets: States, step: Step) -> None:
        """Ascend the mean of log p(targets | inputs)."""


class MachineLearner(Learner):
    @abstractmethod
    def sample_inputs(self, hidden: States) -> States: ...

    @abstractmethod
    def learn(self, data: States, hidden: States, sweeps: int, step: Step) -> tuple[States, States]:
        """Advance the chains from `hidden`, then descend mean F(data) − mean F(chains).

        Returns the chains' new visible and hidden states. `hidden` may be overwritten.
        """


class Backend(ABC):
    """Makes layers, machines and learners that share one random stream. Their arguments are never changed."""

    device: torch.device
    dtype: torch.dtype
    processes = ProcessGroup()  # The processes over which learners average their gradients.

    def replayed(self, learn: Learn) -> Learn:
        """`learn`, in the form that is fastest to call many times. It must use only this back end's objects."""
        return learn

    def cast(self, tensor: Tensor) -> Tensor:
        """`tensor`, without its graph, on the device and in the dtype that the back end computes in."""
        return tensor.detach().to(self.device, self.dtype)

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Switch to a private random stream."""

    @abstractmethod
    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> States:
        """Turn each entry of `probabilities[rows]` on with that probability. Zeros and ones stay as they are."""

    @abstractmethod
    def repeat(self, states: States, times: int) -> States:
        """Each row `times` times in succession."""

    @abstractmethod
    def to_tensor(self, states: States, units: int) -> Tensor: ...

    @abstractmethod
    def where(self, mask: States, chosen: States, otherwise: States) -> States: ...

    def join(self, pieces: list[States]) -> States:
        return torch.cat(pieces)

    def states_of(self, values: Tensor, units: Units) -> States:
        """Binary units draw their values as probabilities, and others hold them."""
        return self.draw(values) if units.kind == "binary" else self.cast(values)

    def draw_at(self, fields: Tensor, units: Units) -> States:
        return self.draw(fields.sigmoid())

    @abstractmethod
    def layer(self, weight: Tensor, bias: Tensor, inputs: Units = BINARY, outputs: Units = BINARY) -> Layer: ...

    @abstractmethod
    def machine(
        self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units = BINARY
    ) -> Machine: ...

    @abstractmethod
    def inference(self, weight: Tensor, bias: Tensor, outputs: Units = BINARY) -> Inference: ...

    @abstractmethod
    def layer_learner(self, state: LearnerState, inputs: Units = BINARY, outputs: Units = BINARY) -> LayerLearner: ...

    @abstractmethod
    def machine_learner(self, state: LearnerState, visible: Units = BINARY) -> MachineLearner: ...
