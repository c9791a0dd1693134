"""What a back end provides. Training, sampling and likelihoods are written once, against these classes."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._damping import RANK, Damping
from ..._precision import has_float64
from ..._processes import ProcessGroup
from ..._transfers import send
from ..._units import BINARY, Units, Weights
from .replay import Replayer

_UNIFORM_BITS = 23  # As many as float32 can add without rounding.

States = Any
"""Rows of activities in a back end's own format, which has `len` and can be sliced by row."""

Contrast = Any
"""What a learner has gathered from a batch, in its back end's own format. It is valid until the next one is made."""


class Step(NamedTuple):
    """The settings of one step of `optim.DampedAdam`, which compiled back ends fuse with the gradient.

    Attributes:
        lr: The learning rate.
        square_weight: The weight of the new squared gradient in its running mean.
        offset_weight: The weight of the batch's mean activities in the offsets, which move before the step.
        weight_decay: The L2 penalty on the weights, and not on the biases.
        eps: What is added, in quadrature, to the root of the mean square.
    """

    lr: float
    square_weight: float
    offset_weight: float
    weight_decay: float
    eps: float


class UnitParameter(NamedTuple):
    """A parameter of an RBM's visible units, with its mean square and any value below which it may not fall."""

    value: Tensor
    square: Tensor
    lower_limit: Tensor | None


class Offsets(NamedTuple):
    """Running means of a layer's inputs and outputs, on which its gradient is centered.

    The outputs of a directed layer are not centered, so theirs stay 0.
    """

    inputs: Tensor
    outputs: Tensor


class RuleState(NamedTuple):
    """What `optim.DampedAdam` keeps for one layer. With no damping and an `anchor` of 0 it is `CenteredAdam`.

    Attributes:
        squares: The mean squared gradients.
        inputs: The damping of the side of the inputs, and `outputs` that of the other.
        anchor: The part of the weight that is spared the penalty.
    """

    squares: Weights
    offsets: Offsets
    inputs: Damping
    outputs: Damping
    anchor: Tensor

    @classmethod
    def undamped(cls, squares: Weights, offsets: Offsets) -> "RuleState":
        inputs, outputs = (Damping.identity(len(offset), offset) for offset in offsets)
        return cls(squares, offsets, inputs, outputs, torch.zeros_like(squares.weight))


class Gradient(NamedTuple):
    """The gradient of a batch's mean negative log-likelihood, averaged over the processes.

    Attributes:
        weights: For the layer's weight and biases.
        units: For the parameters of an RBM's visible units, by name.
        means: The batch's mean statistics, toward which the offsets move.
    """

    weights: Weights
    units: dict[str, Tensor]
    means: Offsets


class Negatives(NamedTuple):
    """Where an RBM's chains are after some sweeps. `probabilities` holds P(h | visible), in the back end's format."""

    visible: States
    hidden: States
    probabilities: Any


class Layer(ABC):
    """Independent outputs at the fields bias + weight @ inputs. A binary one is on with probability σ(field)."""

    @abstractmethod
    def sample(self, inputs: States) -> States:
        """Draw the outputs for each row."""

    @abstractmethod
    def log_prob(self, inputs: States, outputs: States, alike: int = 1) -> Tensor:
        """Return log p(outputs | inputs), of shape (rows,), in float64.

        If the inputs come in runs of so many `alike` rows, as the draws for one example do, that may save work.
        """

    def propose(self, inputs: States, alike: int = 1) -> tuple[States, Tensor]:
        """Draw the outputs, and return them with their `log_prob`."""
        outputs = self.sample(inputs)
        return outputs, self.log_prob(inputs, outputs, alike)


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
    """A restricted Boltzmann machine."""

    up: Layer
    down: Layer

    @abstractmethod
    def gibbs(self, visible: States, sweeps: int) -> States:
        """Return the visible states after so many sweeps from `visible`."""

    @abstractmethod
    def free_energy(self, visible: States, alike: int = 1) -> Tensor:
        """Return F(v), of shape (rows,), in float64. `alike` is as for `Layer.log_prob`."""

    @abstractmethod
    def hidden_free_energy(self, hidden: States) -> Tensor:
        """Return F(h), with the visible units summed out, of shape (rows,), in float64."""

    @abstractmethod
    def anneal(self, visible: States, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[States, Tensor]:
        """Move chains along the energies (1 − β) E₀ + β E, where E₀ has only visible biases.

        Those of chain i are `bases[components[i]]`. `components` is on the CPU.

        For each β after the first, a chain's weight is multiplied by the ratio of its unnormalised marginal
        at β to that at the β before, and the chain then makes one sweep at β. Returns the last states and the
        log-weights, in float64.
        """


class Learner(ABC):
    """Follows weights that are being trained. They stay the caller's own tensors, and change in place."""

    @abstractmethod
    def refresh(self, weights: Weights | None = None) -> None:
        """Read the weights again, after anything but `descend` has changed them, or follow others of their shape.

        Only a learner that does not round can be given others.
        """

    @abstractmethod
    def gradient(self, contrast: Contrast, weight_decay: float = 0.0) -> Gradient:
        """Return the gradient, in new tensors, with that of an L2 penalty on the weights."""

    def descend(self, contrast: Contrast, state: RuleState, step: Any) -> None:
        """Move the offsets and take a step of `optim.DampedAdam`, with no call of an optimizer.

        The weights, and the squares and offsets of `state`, change in place. Only a back end that `is_fused` has this.
        `step` is a `Step`, or for a back end with a `replayer` also a tensor of its numbers, on the device.
        """
        raise NotImplementedError


class LayerLearner(Learner):
    """Raises the mean of log p(targets | inputs) in a directed layer.

    Attributes:
        layer: The layer at the weights as they are now.
    """

    layer: Layer

    @abstractmethod
    def contrast(self, inputs: States, targets: States) -> Contrast:
        """Compare the targets with what the layer predicts."""


class MachineLearner(Learner):
    """Lowers mean F(data) − mean F(chains) in an RBM.

    Attributes:
        machine: The RBM at the weights as they are now.
    """

    machine: Machine

    def follow_units(self, parameters: dict[str, UnitParameter]) -> None:
        """Let `descend` step these too. Only a back end that `fuses_units` has this."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, hidden: States, sweeps: int) -> Negatives:
        """Run the chains for at least one sweep from `hidden`, which may be overwritten."""

    @abstractmethod
    def contrast(self, data: States, negatives: Negatives) -> Contrast:
        """Compare the data with the negative samples."""

    def divergence(self, data: States, starts: States, sweeps: int) -> tuple[Tensor, States, Contrast]:
        """Run chains from visible `starts`, and return mean F(data) − mean F(ends), the ends, and their contrast."""
        machine = self.machine
        negatives = self.advance(machine.up.sample(starts), sweeps)
        value = machine.free_energy(data).mean() - machine.free_energy(negatives.visible).mean()
        return value, negatives.visible, self.contrast(data, negatives)


class Backend(ABC):
    """Makes layers, machines and learners that share one RNG, and checks the shapes of what it is given.

    Attributes:
        is_fused: Whether its learners have `descend`.
        fuses_units: Whether `descend` can also step the parameters of the visible units.
        processes: Those over which its learners average their gradients.
    """

    is_fused: ClassVar[bool] = False
    fuses_units: ClassVar[bool] = False
    device: torch.device
    dtype: torch.dtype
    processes = ProcessGroup()

    def replayer(self) -> Replayer | None:
        """Return a new replayer for work on this back end's objects, if it can be captured as CUDA graphs."""
        return None

    def cast(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, without its graph, on the device and in the dtype that the back end computes in."""
        return send(tensor.detach(), self.device, self.dtype)

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Switch to a private RNG with this seed."""

    @abstractmethod
    def reseed_from(self, generator: torch.Generator | None) -> None:
        """Go on with random numbers that follow from the present state of `generator`, or of the global one."""

    @abstractmethod
    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> States:
        """Turn each entry of `probabilities[rows]` on with that probability. Zeros and ones stay as they are."""

    def uniform(self, count: int) -> Tensor:
        """Return so many numbers in (0, 1), made of the back end's own random bits."""
        coins = torch.full((count, _UNIFORM_BITS), 0.5, device=self.device, dtype=self.dtype)
        place_values = torch.logspace(-1, -_UNIFORM_BITS, _UNIFORM_BITS, 2, device=self.device, dtype=self.dtype)
        return (self.to_tensor(self.draw(coins), _UNIFORM_BITS) * place_values).sum(1) + place_values[-1] / 2

    def cpu_generator(self) -> torch.Generator:
        """Return a new generator for work on the CPU, seeded from the back end's RNG."""
        return torch.Generator().manual_seed(int(self.uniform(1) * 2**_UNIFORM_BITS))

    def draw_at(self, fields: Tensor, units: Units) -> States:
        """Draw states of `units` at these fields, of shape (rows, width)."""
        return self.draw(fields.sigmoid())

    def states_of(self, activities: Tensor, units: Units) -> States:
        """Return states of `units` from activities that may be means, as `Units.realize` does."""
        return self.draw(activities)

    def read(self, table: Tensor, rows: Tensor, units: Units) -> States:
        """Return states of `units` from some rows of a dense table of values."""
        if type(units) is type(BINARY):
            return self.draw(table, rows)
        return self.states_of(units.encode(table[send(rows, table.device)]), units)

    def read_if_sound(self, batch: Any, width: int, units: Units) -> States | None:
        """Return states of a user's unchecked `batch`, if one pass can vouch for it and draw them, or else None."""
        return None

    @abstractmethod
    def to_tensor(self, states: States, width: int) -> Tensor:
        """Return the activities, of shape (rows, width)."""

    def repeat(self, states: States, times: int) -> States:
        """Return each row `times` times in succession."""
        return states.repeat_interleave(times, 0)

    def take(self, states: States, rows: Tensor) -> States:
        """Return some rows, by their indices."""
        return states[send(rows, self.device)]

    def put(self, states: States, rows: Tensor, new: States) -> None:
        """Overwrite some rows. Of several for one index the last is kept, and on a GPU any one of them."""
        states[send(rows, self.device)] = new

    def where(self, mask: States, chosen: States, otherwise: States) -> States:
        return chosen.where(mask > 0, otherwise)

    def join(self, pieces: list[States]) -> States:
        return torch.cat(pieces)

    def layer(self, weight: Tensor, bias: Tensor, inputs: Units = BINARY, outputs: Units = BINARY) -> Layer:
        return self._layer(check_weights(Weights(weight, bias)), inputs, outputs)

    def machine(self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units = BINARY) -> Machine:
        return self._machine(check_weights(Weights(weight, hidden_bias, visible_bias)), visible)

    def inference(self, weight: Tensor, bias: Tensor, outputs: Units = BINARY) -> Inference:
        return self._inference(check_weights(Weights(weight, bias)), outputs)

    def layer_learner(self, weights: Weights, inputs: Units = BINARY, outputs: Units = BINARY) -> LayerLearner:
        """Return a learner that may sample with rounded weights, if that is faster."""
        return self._layer_learner(check_weights(weights), inputs, outputs)

    def machine_learner(self, weights: Weights, visible: Units = BINARY, *, rounds: bool = True) -> MachineLearner:
        """Return a learner that, if it `rounds`, may sample with rounded weights. Only such a one can `descend`."""
        return self._machine_learner(check_weights(weights), visible, rounds)

    @abstractmethod
    def _layer(self, weights: Weights, inputs: Units, outputs: Units) -> Layer: ...

    @abstractmethod
    def _machine(self, weights: Weights, visible: Units) -> Machine: ...

    @abstractmethod
    def _inference(self, weights: Weights, outputs: Units) -> Inference: ...

    @abstractmethod
    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner: ...

    @abstractmethod
    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner: ...


def widest_float(device: torch.device) -> torch.dtype:
    """Return the dtype of sums that stay on `device`. Where this module says float64, Apple's GPUs give float32."""
    return torch.float64 if has_float64(device) else torch.float32


def row_sums(terms: Tensor) -> Tensor:
    return terms.sum(-1, dtype=widest_float(terms.device))


def check_weights(weights: Weights) -> Weights:
    """Refuse mismatched shapes, with which a compiled kernel would read or write foreign memory."""
    weight, bias, input_bias = weights
    fits_inputs = input_bias is None or input_bias.shape == weight.shape[1:]
    if weight.ndim != 2 or weight.numel() == 0 or bias.shape != weight.shape[:1] or not fits_inputs:
        biases = " and ".join(str(tuple(each.shape)) for each in (bias, input_bias) if each is not None)
        raise ValueError(
            f"a weight of shape {tuple(weight.shape)} does not fit biases of shape {biases}; "
            "a weight has a row for each output or hidden unit, and a column for each input or visible unit"
        )
    return weights


def check_bases(bases: Tensor, components: Tensor, width: int, chains: int) -> None:
    """Refuse the bases of annealing unless each chain has one of the right width."""
    is_listed = bool(((components >= 0) & (components < len(bases))).all())
    if bases.shape[1:] != (width,) or components.shape != (chains,) or not is_listed:
        raise ValueError(f"bases of shape {tuple(bases.shape)} do not give {width} biases to each of {chains} chains")


def check_in_place(learned: Weights, state: RuleState, device: torch.device) -> None:
    """Refuse tensors that a fused step could not change in place."""
    outputs, inputs = learned.weight.shape
    shapes = [(outputs, inputs), (outputs,), (inputs,)] * 2 + [(inputs,), (outputs,)]
    shapes += [(RANK, inputs), (RANK,), (1,), (RANK, outputs), (RANK,), (1,), (outputs, inputs)]
    tensors = [*learned, *state.squares, *state.offsets, *state.inputs, *state.outputs, state.anchor]
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype != torch.float32 or tensor.device != device:
            raise ValueError(
                f"the state of training has a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}, "
                f"where the model needs float32 of shape {shape} on {device}; it belongs to another model"
            )
        if not tensor.is_contiguous():
            raise ValueError("the state of training has a tensor that is not contiguous; call .contiguous() on it")
