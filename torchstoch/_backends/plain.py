"""The back end in plain PyTorch: the reference for the others, and the path for any device and dtype."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .interface import Backend, Layer, LayerLearner, Learner, LearnerState, Machine, MachineLearner, Step


def softplus(field: Tensor) -> Tensor:
    """log(1 + exp(field)). PyTorch's own turns linear at 20, which is an error of 2e-9 in float64."""
    return -logsigmoid(-field)


class PlainBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        self.device, self.dtype, self.generator = device, dtype, generator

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

    def layer(self, weight: Tensor, bias: Tensor) -> Layer:
        return _Layer(self, weight, bias)

    def machine(self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> Machine:
        return _Machine(self, weight, hidden_bias, visible_bias)

    def layer_learner(self, state: LearnerState) -> LayerLearner:
        return _LayerLearner(self, state)

    def machine_learner(self, state: LearnerState) -> MachineLearner:
        return _MachineLearner(self, state)


class _Layer(Layer):
    def __init__(self, backend: PlainBackend, weight: Tensor, bias: Tensor) -> None:
        self.backend, self.weight, self.bias = backend, backend.cast(weight), backend.cast(bias)

    def field(self, inputs: Tensor) -> Tensor:
        # `out` keeps a caller's autocast away; half-precision fields would bias the draws.
        return torch.addmm(self.bias, inputs, self.weight.T, out=inputs.new_empty(len(inputs), len(self.bias)))

    def probabilities(self, inputs: Tensor) -> Tensor:
        return self.field(inputs).sigmoid_()

    def sample(self, inputs: Tensor) -> Tensor:
        return self.backend.draw(self.probabilities(inputs))

    def log_prob(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return logsigmoid(self.field(inputs) * (2 * outputs - 1)).sum(-1, dtype=torch.float64)


class _Machine(Machine):
    up: _Layer
    down: _Layer

    def __init__(self, backend: PlainBackend, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> None:
        self.backend = backend
        self.up = _Layer(backend, weight, hidden_bias)
        self.down = _Layer(backend, self.up.weight.T, visible_bias)

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        for _ in range(sweeps):
            visible = self.down.sample(self.up.sample(visible))
        return visible

    def free_energy(self, visible: Tensor) -> Tensor:
        hidden_part = softplus(self.up.field(visible)).sum(-1, dtype=torch.float64)
        return -(visible * self.down.bias).sum(-1, dtype=torch.float64) - hidden_part

    def anneal(self, visible: Tensor, betas: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        base = self.backend.cast(base)
        bias_gap = self.down.bias - base
        log_weights = visible.new_zeros(len(visible), dtype=torch.float64)
        for before, beta in pairwise(betas.to(visible, non_blocking=True)):
            field = self.up.field(visible)
            tempered = beta * field
            change = softplus(tempered) - softplus(before * field)
            log_weights += change.sum(-1) + (beta - before) * (visible * bias_gap).sum(-1)
            hidden = self.backend.draw(tempered.sigmoid_())
            visible = self.backend.draw(base.lerp(self.down.field(hidden), beta).sigmoid_())
        return visible, log_weights


class _Learner(Learner):
    def __init__(self, backend: PlainBackend, state: LearnerState) -> None:
        self.backend = backend
        self.state = {name: backend.cast(value).clone() for name, value in state.items()}
        self.up = _Layer(backend, self.state["weight"], self.state["bias"])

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
        offset, error_sums = self.state["input_offset"], errors.sum(0)
        gradient = torch.mm(errors.T, inputs - offset, out=torch.empty_like(self.state["weight"]))
        self.backend.team.average(gradient, error_sums)
        change = self._ascend("weight", gradient.sub_(self.state["weight"], alpha=step.weight_decay), step)
        self._ascend("bias", error_sums, step)
        self.state["bias"].addmv_(change, offset, alpha=-1)
        return change


class _LayerLearner(_Learner, LayerLearner):
    def learn(self, inputs: Tensor, targets: Tensor, step: Step) -> None:
        self.backend.team.average(input_mean := inputs.mean(0))
        self.state["input_offset"].lerp_(input_mean, step.offset_share)
        self._ascend_layer(inputs, (targets - self.up.probabilities(inputs)) / len(inputs), step)


class _MachineLearner(_Learner, MachineLearner):
    def __init__(self, backend: PlainBackend, state: LearnerState) -> None:
        super().__init__(backend, state)
        self.down = _Layer(backend, self.state["weight"].T, self.state["input_bias"])

    def learn(self, data: Tensor, hidden: Tensor, sweeps: int, step: Step) -> tuple[Tensor, Tensor]:
        for _ in range(sweeps):
            visible = self.down.sample(hidden)
            negative = self.up.probabilities(visible)
            hidden = self.backend.draw(negative)
        positive = self.up.probabilities(data)

        data_mean, positive_mean, chain_mean = data.mean(0), positive.mean(0), visible.mean(0)
        self.backend.team.average(data_mean, positive_mean, chain_mean)
        self.state["input_offset"].lerp_(data_mean, step.offset_share)
        offset = self.state["output_offset"].lerp_(positive_mean, step.offset_share)
        errors = torch.cat([(positive - offset) / len(data), (offset - negative) / len(visible)])
        change = self._ascend_layer(torch.cat([data, visible]), errors, step)
        self._ascend("input_bias", data_mean - chain_mean, step)
        self.state["input_bias"].addmv_(change.T, offset, alpha=-1)
        return visible, hidden
