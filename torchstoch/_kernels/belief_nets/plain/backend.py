"""The back end in plain PyTorch: the reference for the others, and the path for any device and dtype."""

from itertools import pairwise

import torch
from torch import Tensor

from ...._units import BINARY, GaussianUnits, Units, softplus
from ..interface import Backend, Inference, Layer, LayerLearner, Learner, LearnerState, Machine, MachineLearner, Step
from .inference import PlainInference

_FLIPS = 8  # Before each sweep of a machine with Gaussian units.


class PlainBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = generator

    def reseed(self, seed: int) -> None:
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            probabilities = probabilities[rows.to(probabilities.device, non_blocking=True)]
        chances = self.cast(probabilities)
        # A quarter of the cost of torch.bernoulli on a CPU.
        noise = torch.rand(chances.shape, generator=self.generator, device=self.device, dtype=self.dtype)
        return noise.lt_(chances)

    def repeat(self, states: Tensor, times: int) -> Tensor:
        return states.repeat_interleave(times, 0)

    def to_tensor(self, states: Tensor, units: int) -> Tensor:
        return states

    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return chosen.where(mask > 0, otherwise)

    def draw_at(self, fields: Tensor, units: Units) -> Tensor:
        return units.frozen(self.cast).draw(self.cast(fields), self.generator)

    def layer(self, weight: Tensor, bias: Tensor, inputs: Units = BINARY, outputs: Units = BINARY) -> Layer:
        return _Layer(self, weight, bias, inputs, outputs)

    def machine(self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units = BINARY) -> Machine:
        return _Machine(self, weight, hidden_bias, visible_bias, visible)

    def inference(self, weight: Tensor, bias: Tensor, outputs: Units = BINARY) -> Inference:
        return PlainInference(self.cast(weight), self.cast(bias), outputs.frozen(self.cast), self.generator)

    def layer_learner(self, state: LearnerState, inputs: Units = BINARY, outputs: Units = BINARY) -> LayerLearner:
        return _LayerLearner(self, state, inputs, outputs)

    def machine_learner(self, state: LearnerState, visible: Units = BINARY) -> MachineLearner:
        return _MachineLearner(self, state, visible)


class _Layer(Layer):
    def __init__(self, backend: PlainBackend, weight: Tensor, bias: Tensor, inputs: Units, outputs: Units) -> None:
        self.backend = backend
        self.weight = backend.cast(weight)
        self.bias = backend.cast(bias)
        self.inputs = inputs.frozen(backend.cast)
        self.outputs = outputs.frozen(backend.cast)

    def field(self, inputs: Tensor) -> Tensor:
        # `out` keeps a caller's autocast away; half-precision fields would bias the draws.
        fields = inputs.new_empty(len(inputs), len(self.bias))
        return torch.addmm(self.bias, self.inputs.statistic(inputs), self.weight.T, out=fields)

    def expected(self, inputs: Tensor) -> Tensor:
        return self.outputs.expected_statistic(self.field(inputs))

    def sample(self, inputs: Tensor) -> Tensor:
        return self.outputs.draw(self.field(inputs), self.backend.generator)

    def log_prob(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return self.outputs.log_prob(self.field(inputs), outputs).sum(-1, dtype=torch.float64)


class _Machine(Machine):
    up: _Layer
    down: _Layer

    def __init__(
        self, backend: PlainBackend, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units
    ) -> None:
        self.backend = backend
        self.up = _Layer(backend, weight, hidden_bias, visible, BINARY)
        self.down = _Layer(backend, self.up.weight.T, visible_bias, BINARY, visible)
        self.units = self.up.inputs

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        for _ in range(sweeps):
            visible = self.down.sample(self.up.sample(visible))
        return visible

    def free_energy(self, visible: Tensor) -> Tensor:
        visible_terms = self.units.statistic(visible) * self.down.bias + self.units.log_base(visible)
        hidden_terms = softplus(self.up.field(visible))
        return -visible_terms.sum(-1, dtype=torch.float64) - hidden_terms.sum(-1, dtype=torch.float64)

    def anneal(self, visible: Tensor, betas: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        base = self.backend.cast(base)
        bias_gap = self.down.bias - base
        log_weights = visible.new_zeros(len(visible), dtype=torch.float64)
        for before, beta in pairwise(betas.to(visible, non_blocking=True)):
            field = self.up.field(visible)
            tempered = beta * field
            change = softplus(tempered) - softplus(before * field)
            log_weights += change.sum(-1) + (beta - before) * (self.units.statistic(visible) * bias_gap).sum(-1)
            hidden = self.backend.draw(tempered.sigmoid_())
            visible = self.units.draw(base.lerp(self.down.field(hidden), beta), self.backend.generator)
        return visible, log_weights


class _Learner(Learner):
    def __init__(self, backend: PlainBackend, state: LearnerState, inputs: Units, outputs: Units) -> None:
        self.backend = backend
        self.state = {name: backend.cast(value).clone() for name, value in state.items()}
        if isinstance(inputs, GaussianUnits) and "log_sd" in state:
            inputs = GaussianUnits(inputs.center, self.state["log_sd"])
        self.up = _Layer(backend, self.state["weight"], self.state["bias"], inputs, outputs)

    def sample(self, inputs: Tensor) -> Tensor:
        return self.up.sample(inputs)

    def read(self, name: str) -> Tensor:
        return self.state[name]

    def _ascend(self, name: str, gradient: Tensor, step: Step) -> Tensor:
        """Apply the rule in `Step` to one parameter, and return its change."""
        square = self.state[f"{name}_square"].lerp_(gradient.square().add_(step.epsilon**2), step.square_share)
        change = square.rsqrt().mul_(gradient).mul_(step.rate)
        self.state[name].add_(change)
        return change

    def _ascend_layer(self, inputs: Tensor, errors: Tensor, step: Step) -> Tensor:
        """Update the weights and the outputs' biases, and return the change of the weights."""
        offset = self.state["input_offset"]
        error_sums = errors.sum(0)
        gradient = torch.mm(errors.T, inputs - offset, out=torch.empty_like(self.state["weight"]))
        self.backend.processes.average(gradient, error_sums)
        change = self._ascend("weight", gradient.sub_(self.state["weight"], alpha=step.weight_decay), step)
        self._ascend("bias", error_sums, step)
        self.state["bias"].addmv_(change, offset, alpha=-1)
        return change


class _LayerLearner(_Learner, LayerLearner):
    def learn(self, inputs: Tensor, targets: Tensor, step: Step) -> None:
        errors = (self.up.outputs.statistic(targets) - self.up.expected(inputs)) / len(inputs)
        inputs = self.up.inputs.statistic(inputs)
        self.backend.processes.average(input_mean := inputs.mean(0))
        self.state["input_offset"].lerp_(input_mean, step.offset_share)
        self._ascend_layer(inputs, errors, step)


class _MachineLearner(_Learner, MachineLearner):
    def __init__(self, backend: PlainBackend, state: LearnerState, visible: Units) -> None:
        super().__init__(backend, state, visible, BINARY)
        self.down = _Layer(backend, self.state["weight"].T, self.state["input_bias"], BINARY, self.up.inputs)

    def sample_inputs(self, hidden: Tensor) -> Tensor:
        return self.down.sample(hidden)

    def learn(self, data: Tensor, hidden: Tensor, sweeps: int, step: Step) -> tuple[Tensor, Tensor]:
        for _ in range(sweeps):
            visible = self.down.sample(hidden if self.up.inputs.kind == "binary" else self._flip_some(hidden))
            negative = self.up.expected(visible)
            hidden = self.backend.draw(negative)
        positive = self.up.expected(data)
        data = self.up.inputs.statistic(data)
        dreams = self.up.inputs.statistic(visible)
        if "log_sd" in self.state:
            self._ascend_sd(data, positive, step)

        data_mean = data.mean(0)
        positive_mean = positive.mean(0)
        chain_mean = dreams.mean(0)
        self.backend.processes.average(data_mean, positive_mean, chain_mean)
        self.state["input_offset"].lerp_(data_mean, step.offset_share)
        offset = self.state["output_offset"].lerp_(positive_mean, step.offset_share)
        errors = torch.cat([(positive - offset) / len(data), (offset - negative) / len(visible)])
        change = self._ascend_layer(torch.cat([data, dreams]), errors, step)
        self._ascend("input_bias", data_mean - chain_mean, step)
        self.state["input_bias"].addmv_(change.T, offset, alpha=-1)
        return visible, hidden

    def _flip_some(self, hidden: Tensor) -> Tensor:
        """Redraw random hidden units with the Gaussian ones integrated out: P(h) ∝ exp(bᵀh + ½ ‖a + Wᵀh‖²).

        Given v, a flip must climb ½ ‖w‖², so once the sd is small block Gibbs alone would stay in one mode.
        """
        weight, hidden, shape = self.up.weight, hidden.clone(), (_FLIPS, len(hidden), 1)
        couplings = torch.mm(weight, weight.T, out=weight.new_empty(len(weight), len(weight)))
        own = self.up.bias + (weight * (self.down.bias + weight / 2)).sum(1)
        couplings.diagonal().zero_()
        picks = torch.randint(len(weight), shape, generator=self.backend.generator, device=weight.device)
        noise = weight.new_empty(shape).uniform_(generator=self.backend.generator).logit_()
        for units, margins in zip(picks, own[picks] + noise, strict=True):
            pulls = couplings[units[:, 0]].mul_(hidden).sum(1, keepdim=True)
            hidden.scatter_(1, units, pulls.add_(margins).gt_(0))
        return hidden

    def _ascend_sd(self, statistics: Tensor, hidden: Tensor, step: Step) -> None:
        """Z does not depend on the sd, so its gradient needs no chains."""
        gradient = (statistics * (statistics - self.down.field(hidden))).mean(0) - 1
        self.backend.processes.average(gradient)
        self._ascend("log_sd", gradient, step)
        self.state["log_sd"].clamp_(min=self.state["least_log_sd"])
