"""Kinds of visible unit, as exponential families: P(v | field) = base(v) exp(field · x − A(field)), with x = x(v)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid


def softplus(field: Tensor) -> Tensor:
    """log(1 + exp(field)). PyTorch's own turns linear at 20, which is an error of 2e-9 in float64."""
    return -logsigmoid(-field)


class Units(nn.Module, ABC):
    """Every method works on each unit apart."""

    kind: str

    @abstractmethod
    def statistic(self, values: Tensor) -> Tensor:
        """x, which is what the weights see."""

    @abstractmethod
    def log_base(self, values: Tensor) -> Tensor | float: ...

    @abstractmethod
    def log_normalizer(self, fields: Tensor) -> Tensor:
        """A."""

    @abstractmethod
    def expected_statistic(self, fields: Tensor) -> Tensor: ...

    @abstractmethod
    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the values."""

    @abstractmethod
    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor: ...

    @abstractmethod
    def fields_for(self, examples: Tensor) -> Tensor:
        """The finite fields at which independent units have about the means of these rows."""

    @abstractmethod
    def frozen(self, cast: Callable[[Tensor], Tensor]) -> "Units":
        """These units with their tensors cast, and outside any graph."""

    def log_prob(self, fields: Tensor, values: Tensor) -> Tensor:
        return self.log_base(values) + fields * self.statistic(values) - self.log_normalizer(fields)


class BinaryUnits(Units):
    kind = "binary"

    def statistic(self, values: Tensor) -> Tensor:
        return values

    def log_base(self, values: Tensor) -> float:
        return 0.0

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return softplus(fields)

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return fields.sigmoid()

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        chances = fields.sigmoid()
        return chances, chances * (1 - chances)

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        noise = torch.rand(fields.shape, generator=generator, device=fields.device, dtype=fields.dtype)
        return noise.lt_(fields.sigmoid())

    def fields_for(self, examples: Tensor) -> Tensor:
        return torch.logit((examples.sum(0) + 1) / (len(examples) + 2))

    def frozen(self, cast: Callable[[Tensor], Tensor]) -> Units:
        return self

    def log_prob(self, fields: Tensor, values: Tensor) -> Tensor:
        return logsigmoid(fields * (2 * values - 1))


class GaussianUnits(Units):
    """x = (v − center) / sd is N(field, 1), so the weights do not depend on the data's units, nor Z on `sd`."""

    kind = "gaussian"
    center: Tensor

    def __init__(self, center: Tensor, log_sd: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.log_sd = nn.Parameter(log_sd)

    @property
    def sd(self) -> Tensor:
        """The standard deviation of each unit, given the layer above."""
        return self.log_sd.exp()

    def statistic(self, values: Tensor) -> Tensor:
        return (values - self.center) / self.sd

    def log_base(self, values: Tensor) -> Tensor:
        return -self.statistic(values).square() / 2 - self.log_sd - math.log(2 * math.pi) / 2

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return fields.square() / 2

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return fields

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        return self.center + self.sd * fields, self.sd.square().expand_as(fields)

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(fields.shape, generator=generator, device=fields.device, dtype=fields.dtype)
        return self.center + self.sd * (fields + noise)

    def fields_for(self, examples: Tensor) -> Tensor:
        return self.statistic(examples).mean(0)

    def frozen(self, cast: Callable[[Tensor], Tensor]) -> Units:
        return GaussianUnits(cast(self.center), cast(self.log_sd)).requires_grad_(False)


BINARY = BinaryUnits()
