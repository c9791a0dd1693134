"""Three ways to weigh iterates that are fixed beforehand."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch

from ..._checks import check_count, check_number
from .._scalars import Scalar, ratio
from .running import Averaging, Device, Optimizers


class PolyakAveraging(Averaging):
    """Averages the iterates of any optimizer: x̄ ← (1 − ρ) x̄ + ρ x, with ρ = η / (k − 1 + η) at the kth.

    Args:
        optimizer: The optimizer to watch, or a list of several that step as one. Use the wrapper from then on.
        eta: 1 gives the uniform mean (Polyak and Juditsky 1992). A larger η remembers about the last 1/η of
            the run, and 4 is the choice of Shamir and Zhang (2013).
        start: Leave out this many steps, for a tail average. Until then the average is the iterate.
        every: Let only every such iterate enter the average, which saves most of its cost.
        device: Where to keep the average, such as "cpu" to spare a GPU's memory; by default beside the parameters.
        dtype: `torch.bfloat16` halves the memory, and rounds at random so that small changes still add up.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. The inner optimizer
            must be capturable too.

    Example:
        >>> import torch
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = PolyakAveraging(torch.optim.SGD([weight], lr=1))
        >>> for _ in range(5):
        ...     weight.grad = -torch.ones(1)
        ...     optimizer.step()
        >>> with optimizer.averaged():
        ...     weight.item()
        3.0
        >>> weight.item()
        5.0
    """

    _settings: ClassVar = ("eta", "start", "every")

    def __init__(
        self,
        optimizer: Optimizers,
        *,
        eta: float = 1,
        start: int = 0,
        every: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(optimizer, every, device, dtype, capturable)
        self.eta = check_number("eta", eta, at_least=1)
        self.start = check_count("start", start, 0)

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
        has_started = step > self.start
        return mass + has_started, [has_started * (self.eta / (mass + self.eta))]


class ExponentialAveraging(Averaging):
    """An average in which each iterate weighs `decay` times as much as the next.

    The weights are normalised, as in Adam, so the initial parameters have none however slow the decay.

    Args:
        optimizer: The optimizer to watch, or a list of several that step as one. Use the wrapper from then on.
        decay: The decay for each step, whatever `every` is. The average remembers about 1 / (1 − decay) steps.
        every: Let only every such iterate enter the average, which saves most of its cost.
        device: Where to keep the average, such as "cpu" to spare a GPU's memory; by default beside the parameters.
        dtype: `torch.bfloat16` halves the memory, and rounds at random so that small changes still add up.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. The inner optimizer
            must be capturable too.

    Example:
        >>> import torch
        >>> optimizer = ExponentialAveraging(torch.optim.Adam(torch.nn.Linear(3, 1).parameters()), decay=0.99)
    """

    _settings: ClassVar = ("decay", "every")

    def __init__(
        self,
        optimizer: Optimizers,
        *,
        decay: float = 0.999,
        every: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(optimizer, every, device, dtype, capturable)
        self.decay = check_number("decay", decay, at_least=0, below=1)

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
        mass = self.decay**self.every * mass + 1
        return mass, [1 / mass]


class WeightedAveraging(Averaging):
    """The average Σ v_k x_k / Σ v_k, with v_k = `weight(k)` ≥ 0 for the iterate after step k = 1, 2, ...

    Args:
        optimizer: The optimizer to watch, or a list of several that step as one. Use the wrapper from then on.
        weight: It is not part of `state_dict`. To weigh by a scheduler's step, return
            `optimizer.param_groups[0]["lr"]`.
        every: Let only every such iterate enter the average, which saves most of its cost.
        device: Where to keep the average, such as "cpu" to spare a GPU's memory; by default beside the parameters.
        dtype: `torch.bfloat16` halves the memory, and rounds at random so that small changes still add up.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. The inner optimizer
            must be capturable too. `weight` is then given k as a tensor, and must not read it.

    Example:
        >>> import torch
        >>> optimizer = WeightedAveraging(torch.optim.SGD(torch.nn.Linear(3, 1).parameters()), lambda k: k**2)
    """

    def __init__(
        self,
        optimizer: Optimizers,
        weight: Callable[[Scalar], Scalar],
        *,
        every: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(optimizer, every, device, dtype, capturable)
        if not callable(weight):
            raise ValueError(f"weight must be a function of the step count, got {weight!r}")
        self.weight = weight

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
        weight = self.weight(step)
        if not self.capturable:
            weight = check_number(f"weight({step})", float(weight), at_least=0)
        total = mass + weight
        return total, [ratio(weight, total)]
