"""Stochastic gradient Langevin dynamics."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._checks import check_count
from ..._seeds import derive_seed, resolve_seed
from .._base import Group, Rule
from .._shards import sharded_like
from .._tensors import add_scaled_, as_real, dense_gradient, wide_dtype

# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers: its increment, and the shift and the
# multiplier of each round.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


class SGLD(Rule):
    """SGD plus noise, whose iterates are draws from a posterior (Welling and Teh 2011).

    With g the gradient of a batch's *mean* negative log-likelihood::

        θ ← θ − lr (g + weight_decay θ) + √(2 lr temperature / size) ξ,    ξ ~ N(0, I)

    There is no accept test, so the draws are too wide by an amount that shrinks with `lr` and grows with the noise
    of g. Halve `lr` until the answers stop changing, or decay it with `InversePowerLR`.

    Args:
        params: Parameters, or groups of them.
        lr: The step size.
        size: The number of examples in all the data.
        weight_decay: 1 / (size σ²) gives each weight the prior N(0, σ²).
        temperature: 0 turns this into SGD.
        seed: Of a private RNG; by default one drawn from PyTorch's global generator. Under
            DistributedDataParallel, every process needs the same.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. The same seed then
            gives other noise.

    Example:
        >>> optimizer = SGLD(torch.nn.Linear(3, 1).parameters(), lr=1e-3, size=100_000, seed=0)
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"at_least": 0}, "temperature": {"at_least": 0}}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        size: int,
        *,
        weight_decay: float = 0,
        temperature: float = 1,
        seed: int | None = None,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        settings = {"lr": lr, "weight_decay": weight_decay, "temperature": temperature}
        super().__init__(params, settings | {"size": check_count("size", size), "seed": resolve_seed(seed)})

    def _update(self, group: Group) -> None:
        lr = self._learning_rate(group)
        index = next(at for at, each in enumerate(self.param_groups) if each is group)
        spread = (2 * lr * group["temperature"] / group["size"]) ** 0.5
        for position, parameter in enumerate(group["params"]):
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if "step" not in state:
                state["step"] = self._new_count("step", 0, parameter.device)
            state["step"] += 1
            weights = as_real(parameter)
            if self.capturable:
                noise = _counted_noise(weights, derive_seed(group["seed"], index, position), state["step"])
            else:
                noise = _seeded_noise(weights, derive_seed(group["seed"], index, position, state["step"]))
            drift = as_real(dense_gradient(parameter).add(parameter, alpha=group["weight_decay"]))
            weights.add_(add_scaled_(sharded_like(noise, parameter).mul_(spread), drift, -lr))


def _seeded_noise(like: Tensor, seed: int) -> Tensor:
    """Return noise that is a function of the seed alone, so a checkpoint needs no generator and all shards agree."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device=like.device, dtype=wide_dtype(like))


def _counted_noise(like: Tensor, seed: int, step: Tensor) -> Tensor:
    """Return noise that is a hash of the seed, the step and the position. A graph cannot seed a generator."""
    counters = torch.arange(like.numel(), device=like.device) + step.long() * like.numel()
    bits = counters * _INCREMENT + seed % 2**63
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * multiplier
    uniform = (_shifted(bits, 12).double() + 0.5) * 2**-52
    return ((2 * uniform - 1).erfinv() * 2**0.5).to(wide_dtype(like)).view(like.shape)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """Shift right and fill with zeros, as for an unsigned integer."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
