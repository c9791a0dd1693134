"""Units that are −1 or 1."""

from typing import Any

from torch import Tensor, nn

from .base import Units, check_reals
from .binary import BinaryUnits


class SpinUnits(BinaryUnits):
    """A spin s is held as the bit (s + 1) / 2, which is what the weights see. So it has the law and kernels of bits."""

    kind = "spin"
    any_value = 1.0

    @property
    def options(self) -> dict[str, Any]:
        return {"visible": self.kind}

    def encode(self, values: Tensor) -> Tensor:
        return (values + 1) / 2

    def decode(self, activities: Tensor) -> Tensor:
        return 2 * activities - 1

    def as_means(self, activities: Tensor) -> Tensor:
        return self.decode(activities)

    def check(self, values: Tensor, name: str, slack: float = 0.0) -> None:
        check_reals(values, name)
        is_other = (values.float().abs() - 1).abs() > slack
        if is_other.any():
            raise ValueError(
                f"{name} must be -1 or 1 for spin units, but has {values[is_other][0].item():.7g}; "
                "for zeros and ones, build the model with visible='binary'"
            )

    def check_observed(self, values: Tensor, name: str) -> None:
        """Every row that `check` accepts has a likelihood."""

    def input_layers(self) -> list[nn.Module]:
        return Units.input_layers(self)
