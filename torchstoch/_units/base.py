"""What a kind of unit provides."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from .._checks import check_choice

_KINDS: dict[str, type["Units"]] = {}


def softplus(field: Tensor) -> Tensor:
    """Return log(1 + exp(field)). PyTorch's own turns linear at 20, which is an error of 2e-9 in float64."""
    return -logsigmoid(-field)


def check_reals(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinite values; drop those rows, or give fit or impute a mask")


def units_of_kind(kind: str) -> type["Units"]:
    """Return the subclass of `Units` that calls itself `kind`."""
    check_choice("visible", kind, tuple(_KINDS))
    return _KINDS[kind]


class Summary(Protocol):
    """The training data, as units see it when training starts. Gaps are left out."""

    @property
    def counts(self) -> Tensor:
        """The number of rows in which each unit is known, of shape (width,)."""

    def mean(self, function: Callable[[Tensor], Tensor] = ...) -> Tensor:
        """Return the mean of `function(activities)`, or of the activities themselves, of shape (width,)."""


class Weights(NamedTuple):
    """The parameters of one layer, whose fields are `bias + weight @ statistic(inputs)`.

    An RBM is such a layer with an `input_bias` too: its inputs are the visible units and its outputs the hidden ones.
    """

    weight: Tensor
    bias: Tensor
    input_bias: Tensor | None = None


class Units(nn.Module, ABC):
    """A layer of independent columns, each from an exponential family.

    P(v | field) = base(v) exp(field · x(v) − A(field)), where x is the statistic and A the log-normalizer.

    Users see *values*, of shape (..., columns). Everything else sees *activities*, of shape (..., width), which
    `encode` makes of them. The two differ only where a column takes several units, as a categorical one does. Methods
    that return a term for each unit then spread a column's term over its units, so sums over whole columns are right.

    A subclass that sets `kind` can be named in `RBM(..., visible=kind)`. Its parameters, if it has any, are trained
    with the first layer. They may enter `statistic` and `log_base`, but not `log_normalizer`.

    Attributes:
        kind: The name of the kind, under which the model also holds these units.
        holds_bits: Whether every activity is 0 or 1, so that back ends may store states as bits.
        is_bounded: Whether finite values can be out of range, so that each batch is worth checking.
        any_value: One that `check` accepts, to stand in where a value does not matter.
    """

    kind: ClassVar[str]
    holds_bits = False
    is_bounded = False
    any_value = 0.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    @classmethod
    def build(cls, columns: int, like: Tensor, **options: Any) -> "Units":
        """Return new units for so many columns, whose tensors are zeros on the device and in the dtype of `like`."""
        cls.refuse_options(options)
        return cls()

    @classmethod
    def refuse_options(cls, options: dict[str, Any]) -> None:
        if options:
            raise ValueError(f"{', '.join(options)} does not apply to visible={cls.kind!r}; leave it out")

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of a model that build these units, as plain values."""
        return {"visible": self.kind}

    def reset_parameters(self) -> None:
        """Put the tensors back as `build` made them."""
        for value in self.state_dict().values():
            nn.init.zeros_(value)

    def frozen(self, cast: Callable[[Tensor], Tensor]) -> Self:
        """Return these units with their tensors cast and outside any graph. They share memory where `cast` does."""
        if not (self._parameters or self._buffers or self._modules):
            return self
        twin = copy.copy(self)
        tensors = {**self._parameters, **self._buffers}
        twin._parameters = {}
        twin._buffers = {name: cast(value) for name, value in tensors.items() if value is not None}
        twin._modules = {name: part.frozen(cast) for name, part in self._modules.items() if isinstance(part, Units)}
        return twin

    # Values and activities.

    def width(self, columns: int) -> int:
        """Return how many units hold so many columns."""
        return columns

    def columns(self, width: int) -> int:
        """Return how many columns so many units hold."""
        return width

    def kinds_of(self, columns: int) -> list[str]:
        """Return the kind of each column."""
        return [self.kind] * columns

    def categories(self, columns: int) -> list[int | None]:
        """Return the number of categories of each column, which is None for one that is not categorical."""
        return [None] * columns

    def encode(self, values: Tensor) -> Tensor:
        return values

    def decode(self, activities: Tensor) -> Tensor:
        return activities

    def values(self, activities: Tensor, dtype: torch.dtype) -> Tensor:
        """Return states as users get them from a model of this `dtype`."""
        return self.decode(activities).to(dtype)

    def as_means(self, activities: Tensor) -> Tensor:
        """Return mean activities on the scale of the values, with an entry for each unit. The map is affine."""
        return activities

    def of_likeliest(self, by_unit: Tensor, means: Tensor) -> Tensor:
        """Return for each column the entry of `by_unit` for its unit with the largest mean."""
        return by_unit

    def for_each_unit(self, by_column: Tensor) -> Tensor:
        """Repeat each entry of a mask, of shape (..., columns), for the units of its column."""
        return by_column

    def check(self, values: Tensor, name: str, slack: float = 0.0) -> None:
        """Refuse rows of values that these units cannot take. `slack` allows for rounding at the ends of a range."""
        check_reals(values, name)

    def check_observed(self, values: Tensor, name: str) -> None:
        """Refuse rows of values that can be trained on but have no likelihood."""

    def realize(self, activities: Tensor, generator: torch.Generator | None) -> Tensor:
        """Turn activities that may be means, as grey pixels and filled gaps are, into states of the units."""
        return activities

    def first_guess(self, means: Tensor) -> Tensor:
        """Return the activities at which gaps start when they are imputed, given the means of the known ones."""
        return means

    # The law.

    def statistic(self, activities: Tensor) -> Tensor:
        """Return x, which is what the weights see."""
        return activities

    def log_base(self, activities: Tensor) -> Tensor | float:
        return 0.0

    @abstractmethod
    def log_normalizer(self, fields: Tensor) -> Tensor:
        """Return A, in the shape of `fields`."""

    @abstractmethod
    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of each activity."""

    @abstractmethod
    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return activities drawn at these fields."""

    @abstractmethod
    def fields_at(self, means: Tensor, counts: Tensor | float) -> Tensor:
        """Return finite fields at which the units have about these mean activities, as seen in `counts` rows."""

    def expected_statistic(self, fields: Tensor) -> Tensor:
        """Return the mean of x. Override this if x is not affine in the activities."""
        return self.statistic(self.moments(fields)[0])

    def log_prob(self, fields: Tensor, activities: Tensor) -> Tensor:
        """Return log P(activities | fields), with a term for each unit."""
        return self.log_base(activities) + fields * self.statistic(activities) - self.log_normalizer(fields)

    def fields_for(self, examples: Tensor) -> Tensor:
        """Return the fields of independent units that fit these activities, of shape (rows, width)."""
        return self.fields_at(examples.mean(0), len(examples))

    def zero_sum(self, by_unit: Tensor) -> Tensor:
        """Return weights or fields less any constant that changes nothing, as one for a categorical column does."""
        return by_unit

    def tempered(self, temperature: float) -> tuple["Units", Tensor | float]:
        """Return the units of the law to the power 1 / `temperature`, and the factor that their fields then take.

        Override this if `log_base` is not constant.
        """
        return self, 1 / temperature

    def binary_digits(self, width: int) -> float:
        """Return n if the states of the layer are all the rows of n bits, so that an exact sum can list them."""
        return math.inf

    # Training.

    def start(self, data: Summary) -> Tensor:
        """Set any tensors that are still as `build` left them from the data, and return the biases to start at."""
        return self.fields_at(data.mean(), data.counts)

    def constrain(self, weights: Weights, input_means: Tensor, output_means: Tensor) -> None:
        """Move the weights of a layer whose inputs are these units to the nearest that they allow, in place.

        As in a centered step, the biases take up what that changes in the fields at these mean activities.
        """

    def lower_limits(self, data: Summary) -> dict[str, Tensor]:
        """Return, by name, the values below which training may not take the parameters."""
        return {}

    def gradients(self, activities: Tensor, fields: Tensor) -> dict[str, Tensor]:
        """Return, by name, the gradient of the mean of −`log_prob` for each parameter."""
        return {}

    def stir(self, hidden: Tensor, rbm: Weights, generator: torch.Generator | None) -> Tensor:
        """Return hidden states after any move that keeps P(h) and that these units make cheap. It precedes a sweep.

        Here and in `pseudo_likelihood`, the hidden bias may have a row for each row.
        """
        return hidden

    @abstractmethod
    def pseudo_likelihood(self, activities: Tensor, rbm: Weights, generator: torch.Generator) -> float:
        """Estimate the mean over rows of Σ log P(column | the other columns). `generator` is on the CPU."""

    def least_pseudo_likelihood(self, width: int) -> float:
        """Return the score below which training has diverged: by default four times the loss of fair coins."""
        return -4 * math.log(2) * width

    def input_layers(self) -> list[nn.Module]:
        """Return the modules with which an ordinary net turns values into the statistic."""
        return [_Statistic(self.frozen(lambda tensor: tensor.detach().clone()))]


class _Statistic(nn.Module):
    def __init__(self, units: Units) -> None:
        super().__init__()
        self.units = units

    def forward(self, values: Tensor) -> Tensor:
        return self.units.statistic(self.units.encode(values))
