"""The decay of `DecayingSGD`, for any optimizer."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._checks import check_number


class InversePowerLR(LRScheduler):
    """Sets each group's rate for step k = 1, 2, ... to its initial rate / (k + offset) ** power.

    Call `step` after each of the optimizer's. Like `LambdaLR`, it sets the rate outright, so it can follow another
    scheduler in `SequentialLR` but not multiply one.

    Example:
        >>> import torch
        >>> optimizer = torch.optim.Adam(torch.nn.Linear(3, 1).parameters(), lr=0.1)
        >>> InversePowerLR(optimizer, power=0.5, offset=3).get_last_lr()
        [0.05]
    """

    def __init__(self, optimizer: Optimizer, *, power: float = 0.5, offset: float = 0, last_epoch: int = -1) -> None:
        self.power = check_number("power", power, at_least=0)
        self.offset = check_number("offset", offset, above=-1)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        return [lr / (self.last_epoch + 1 + self.offset) ** self.power for lr in self.base_lrs]
