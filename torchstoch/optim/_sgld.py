"""Stochastic gradient Langevin dynamics."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._checks import check_count
from .._seeds import derive_seed, resolve_seed
from ._base import Group, Rule
from ._tensors import as_real, dense_gradient, wide_dtype


class SGLD(Rule):
    """SGD plus noise, whose iterates are draws from a posterior (Welling and Teh 2011).

    With g the gradient of a batch's *mean* negative log-likelihood::

        θ ← θ − lr (g + weight_decay θ) + √(2 lr temperature / size) ξ,    ξ ~ N(0, I)

    There is no accept test, so the draws are too wide by an amount that shrinks with `lr` and grows with the noise
    of g. Halve `lr` until the answers stop changing, or decay it with `InversePowerLR`.

    Args:
        size: The number of examples in all the data.
        weight_decay: 1 / (size σ²) gives each weight the prior N(0, σ²).
        temperature: 0 turns this into SGD.
        seed: Of a private stream; by default one drawn from PyTorch's global generator. Under
            DistributedDataParallel, every process needs the same.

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
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "temperature": temperature}
        super().__init__(params, settings | {"size": check_count("size", size), "seed": resolve_seed(seed)})

    def _update(self, group: Group) -> None:
        lr = float(group["lr"])
        index = next(at for at, each in enumerate(self.param_groups) if each is group)
        spread = math.sqrt(2 * lr * group["temperature"] / group["size"])
        for position, parameter in enumerate(group["params"]):
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                noise = _noise(parameter, derive_seed(group["seed"], index, position, state["step"]))
                drift = as_real(dense_gradient(parameter).add(parameter, alpha=group["weight_decay"]))
                as_real(parameter).add_(noise.mul_(spread).sub_(drift, alpha=lr))


def _noise(parameter: Tensor, seed: int) -> Tensor:
    """A function of the seed alone, so a checkpoint needs no generator and all shards agree."""
    real = as_real(parameter)
    generator = torch.Generator(parameter.device).manual_seed(seed)
    noise = torch.randn(real.shape, generator=generator, device=real.device, dtype=wide_dtype(real))
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(noise, parameter.device_mesh, parameter.placements, src_data_rank=None)  # type: ignore[attr-defined]
    return noise
