"""The methods that fit a linear model, as settings. What is left at None is found from the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._checks import check_count, check_number


@dataclass(frozen=True)
class SGD:
    """The steps of `optim.DecayingSGD`, lr / (k + offset) ** power, under one of the averages of `optim`.

    Pegasos is `SGD(lr=1 / l2, power=1)`, which `SGD.pegasos` makes. With no setting but `eta`, it is
    `method="sgd"`, which takes proximal steps on centered and scaled columns. With any other, it steps in the units
    of the data, as `optim` does.

    Args:
        lr: Without it, the first step is searched for on a sample, and `power` and `offset` are chosen to suit it.
        power: By default 1/2.
        offset: By default 0.
        batch_size: Examples a step. By default one, on the CPU even for data on a GPU.
        start: The step after which the average begins.
        eta: With `start`, as in `PolyakAveraging`. None keeps the last iterate.
        decay: In their place, as in `ExponentialAveraging`.
        weight: In their place, as in `WeightedAveraging`; it is given a NumPy array of step counts.
        project: As in `optim.Pegasos`. The bias is left out.
    """

    lr: float | None = None
    power: float | None = None
    offset: float | None = None
    batch_size: int | None = None
    eta: float | None = 4
    start: int = 0
    decay: float | None = None
    weight: Callable[[Any], Any] | None = None
    project: bool = False

    def __post_init__(self) -> None:
        _check(self, power={"at_least": 0}, offset={"above": -1}, eta={"at_least": 1}, decay={"above": 0, "below": 1})
        check_count("start", self.start, 0)
        if self.weight is not None and (self.decay is not None or not callable(self.weight)):
            raise ValueError(
                f"weight must be a function of the step counts, with no decay beside it; got {self.weight!r}"
            )

    @classmethod
    def pegasos(cls, l2: float, *, project: bool = False, eta: float | None = 4) -> "SGD":
        """Steps of 1 / (l2 k), which suit a model with no bias."""
        return cls(1 / check_number("l2", l2, above=0), power=1, eta=eta, project=project)


@dataclass(frozen=True)
class _ConstantStep:
    lr: float | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        _check(self)


class SAGA(_ConstantStep):
    """`optim.SAGA` for a smooth loss. Its table is one number for each example and output.

    Args:
        lr: The constant step, in the units of the data. Without it, the columns are centered and scaled.
        batch_size: As for `SGD`.
    """


class SVRG(_ConstantStep):
    """`optim.SVRG` for a smooth loss, with a snapshot at the start of each epoch. Its arguments are those of `SAGA`."""


@dataclass(frozen=True)
class AllReduce:
    """One AdaGrad pass on each process, a weighted average, then L-BFGS (Agarwal et al. 2014), for a smooth loss.

    Under `torchrun`, each process passes its own shard and all get one model; it also runs in a single process.
    An epoch is an iteration of L-BFGS.

    Args:
        warm_start: Make the AdaGrad pass. Without it, L-BFGS starts from zero.
    """

    warm_start: bool = True


Method = SGD | SAGA | SVRG | AllReduce


def _check(method: SGD | _ConstantStep, **limits: dict[str, Any]) -> None:
    for name, limit in (limits | {"lr": {"above": 0}}).items():
        if getattr(method, name) is not None:
            check_number(name, getattr(method, name), **limit)
    if method.batch_size is not None:
        check_count("batch_size", method.batch_size)
