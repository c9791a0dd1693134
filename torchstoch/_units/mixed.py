"""Tables whose columns are of several kinds, or have different numbers of categories."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._checks import check_count
from .base import Summary, Units, Weights, units_of_kind
from .choices import Choices
from .ordered import Scores, Smoother, check_scores
from .partition import Partition

MOST_CATEGORIES = 10_000
_CATEGORICAL = "categorical"
_ORDERED = "ordered"


def _for_each_column(name: str, value: Any, columns: int) -> list[Any]:
    """Return a list with `value` for each column, or `value` itself if it has an entry for each."""
    value = value.tolist() if hasattr(value, "tolist") else value
    listed = [value] * columns if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if len(listed) != columns:
        raise ValueError(
            f"{name} has {len(listed)} entries, but there are {columns} columns; give one, or one for each"
        )
    return listed


def _check_size(size: Any) -> int:
    if size is None:
        raise ValueError("categorical units need categories=, the number of categories in each column")
    if check_count("categories", size) > MOST_CATEGORIES:
        raise ValueError(f"categories={size} is over the limit of {MOST_CATEGORIES:,} a column; merge the rare ones")
    return int(size)


class _PartSummary:
    """The `Summary` of one group of units."""

    def __init__(self, whole: Summary, partition: Partition, index: int) -> None:
        self.whole = whole
        self.partition = partition
        self.index = index
        self.counts = partition.split(whole.counts)[index]

    def mean(self, function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        def on_this_part(activities: Tensor) -> Tensor:
            assert function is not None
            pieces = list(self.partition.split(activities))
            pieces[self.index] = function(pieces[self.index])
            return self.partition.merge(pieces)

        return self.partition.split(self.whole.mean() if function is None else self.whole.mean(on_this_part))[
            self.index
        ]


class MixedUnits(Units):
    """Each column has its own kind. Columns that are alike form a part, which is a submodule.

    The units stay in the order of their columns, and those of a categorical column in that of its categories. An
    ordered column is a categorical one whose weights training keeps smooth, so it has the same law and kernels.

    Attributes:
        scores: By ordered column, the place of each of its categories on the line.
    """

    kind = "mixed"
    is_bounded = True
    scores: Mapping[int, Scores] = MappingProxyType({})

    def __init__(self, kinds: list[str], sizes: list[int | None], like: Tensor, scores: Mapping[int, Scores]) -> None:
        super().__init__()
        self.scores = scores
        self.kinds = kinds
        self.sizes = sizes
        names = [kind if size is None else f"of_{size}" for kind, size in zip(kinds, sizes, strict=True)]
        for name, size in dict(zip(names, sizes, strict=True)).items():
            self.add_module(name, units_of_kind(name).build(names.count(name), like) if size is None else Choices(size))
        positions = {name: position for position, name in enumerate(self._modules)}
        groups = [positions[name] for name in names]
        widths = [part.width(1) for part in self.parts]
        self.by_column = Partition(groups)
        self.by_unit = Partition([group for group in groups for _ in range(widths[group])])
        self.holds_bits = all(part.holds_bits for part in self.parts)
        starts = [0, *accumulate(widths[group] for group in groups)]
        self._smoother = Smoother({starts[column]: each for column, each in scores.items()})

    @classmethod
    def build(cls, columns: int, like: Tensor, **options: Any) -> Units:
        kinds = _for_each_column("visible", options.pop("kinds", cls.kind), columns)
        given = options.pop("categories", None)
        cls.refuse_options(options)
        if "spin" in kinds:
            raise ValueError("visible='spin' is for all the columns or none; among other kinds, give spins as 0 and 1")
        if MixedUnits.kind in kinds:
            raise ValueError("visible='mixed' does not say what the columns are; give a list with the kind of each")
        ordered = [column for column, kind in enumerate(kinds) if kind == _ORDERED]
        kinds = [_CATEGORICAL if kind == _ORDERED else kind for kind in kinds]
        if _CATEGORICAL not in kinds and given is not None and any(_for_each_column("categories", given, columns)):
            raise ValueError("categories is given, but no column is categorical; leave it out")
        entries = _for_each_column("categories", given, columns)
        listed = {column: len(entries[column]) for column in ordered if isinstance(entries[column], Sized)}
        sizes = [
            _check_size(listed.get(column, entry)) if kind == _CATEGORICAL else None
            for column, (kind, entry) in enumerate(zip(kinds, entries, strict=True))
        ]
        return cls(kinds, sizes, like, {column: check_scores(entries[column]) for column in ordered})

    @property
    def options(self) -> dict[str, Any]:
        scores = self.scores
        return {
            "visible": [_ORDERED if column in scores else kind for column, kind in enumerate(self.kinds)],
            "categories": [
                list(scores[column]) if column in scores else size for column, size in enumerate(self.sizes)
            ],
        }

    @property
    def parts(self) -> list[Units]:
        return [part for part in self._modules.values() if isinstance(part, Units)]

    def _each(self, method: str, source: Partition, *tensors: Tensor, **others: Any) -> list[Any]:
        """Return what a method of each part makes of its own piece of each tensor."""
        pieces = zip(self.parts, *map(source.split, tensors), strict=True)
        return [getattr(part, method)(*own, **others) for part, *own in pieces]

    def _unitwise(self, method: str, *tensors: Tensor, **others: Any) -> Tensor:
        return self.by_unit.merge(self._each(method, self.by_unit, *tensors, **others))

    def width(self, columns: int) -> int:
        return len(self.by_unit.order)

    def columns(self, width: int) -> int:
        return len(self.kinds)

    def kinds_of(self, columns: int) -> list[str]:
        return list(self.kinds)

    def categories(self, columns: int) -> list[int | None]:
        return list(self.sizes)

    def encode(self, values: Tensor) -> Tensor:
        return self.by_unit.merge(self._each("encode", self.by_column, values))

    def decode(self, activities: Tensor) -> Tensor:
        return self.by_column.merge(self._each("decode", self.by_unit, activities))

    def as_means(self, activities: Tensor) -> Tensor:
        return self._unitwise("as_means", activities)

    def for_each_unit(self, by_column: Tensor) -> Tensor:
        return self.by_unit.merge(self._each("for_each_unit", self.by_column, by_column))

    def of_likeliest(self, by_unit: Tensor, means: Tensor) -> Tensor:
        return self.by_column.merge(self._each("of_likeliest", self.by_unit, by_unit, means))

    def check(self, values: Tensor, name: str, slack: float = 0.0) -> None:
        self._each("check", self.by_column, values, name=name, slack=slack)

    def check_observed(self, values: Tensor, name: str) -> None:
        self._each("check_observed", self.by_column, values, name=name)

    def realize(self, activities: Tensor, generator: torch.Generator | None) -> Tensor:
        return self._unitwise("realize", activities, generator=generator)

    def first_guess(self, means: Tensor) -> Tensor:
        return self._unitwise("first_guess", means)

    def statistic(self, activities: Tensor) -> Tensor:
        return activities if self.holds_bits else self._unitwise("statistic", activities)

    def log_base(self, activities: Tensor) -> Tensor | float:
        if self.holds_bits:
            return 0.0
        pieces = zip(self.parts, self.by_unit.split(activities), strict=True)
        return self.by_unit.merge([torch.zeros_like(piece) + part.log_base(piece) for part, piece in pieces])

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return self._unitwise("log_normalizer", fields)

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*self._each("moments", self.by_unit, fields), strict=True)
        return self.by_unit.merge(list(means)), self.by_unit.merge(list(variances))

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        return self._unitwise("draw", fields, generator=generator)

    def fields_at(self, means: Tensor, counts: Tensor | float) -> Tensor:
        return self._unitwise("fields_at", means, torch.zeros_like(means).add(counts))

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return self._unitwise("expected_statistic", fields)

    def log_prob(self, fields: Tensor, activities: Tensor) -> Tensor:
        return self._unitwise("log_prob", fields, activities)

    def zero_sum(self, by_unit: Tensor) -> Tensor:
        return self._unitwise("zero_sum", by_unit)

    def tempered(self, temperature: float) -> tuple[Units, Tensor | float]:
        if self.holds_bits:
            return super().tempered(temperature)
        parts, factors = zip(*(part.tempered(temperature) for part in self.parts), strict=True)
        twin = copy.copy(self)
        twin._modules = dict(zip(self._modules, parts, strict=True))
        like = next(iter(self.state_dict().values()), torch.empty(0))
        pieces = [like.new_ones(size) * factor for size, factor in zip(self.by_unit.sizes, factors, strict=True)]
        return twin, self.by_unit.merge(pieces)

    def _summaries(self, data: Summary) -> Iterator[tuple[Units, Summary]]:
        return ((part, _PartSummary(data, self.by_unit, index)) for index, part in enumerate(self.parts))

    def _by_full_name(self, results: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
        named = zip(self._modules, results, strict=True)
        return {f"{part}.{name}": value for part, result in named for name, value in result.items()}

    def start(self, data: Summary) -> Tensor:
        return self.by_unit.merge([part.start(summary) for part, summary in self._summaries(data)])

    @torch.no_grad()
    def constrain(self, weights: Weights, input_means: Tensor, output_means: Tensor) -> None:
        if not self.scores:
            return
        weight, bias, input_bias = weights
        with torch.autocast(weight.device.type, enabled=False):
            rough = weight - self._smoother(weight)
            weight.sub_(rough)
            bias.add_(rough @ input_means.to(rough))
            if input_bias is not None:
                input_bias.add_(output_means.to(rough) @ rough)

    def lower_limits(self, data: Summary) -> dict[str, Tensor]:
        return self._by_full_name(part.lower_limits(summary) for part, summary in self._summaries(data))

    def gradients(self, activities: Tensor, fields: Tensor) -> dict[str, Tensor]:
        return self._by_full_name(self._each("gradients", self.by_unit, activities, fields))

    def _conditionals(self, activities: Tensor, rbm: Weights) -> Iterator[tuple[Units, Tensor, Weights]]:
        """Yield each part, its activities, and its RBM given the other parts, with a hidden bias for each row."""
        assert rbm.input_bias is not None
        fields = linear(self.statistic(activities), rbm.weight, rbm.bias)
        pieces = map(self.by_unit.split, (activities, rbm.weight, rbm.input_bias))
        for part, own, weight, bias in zip(self.parts, *pieces, strict=True):
            yield part, own, Weights(weight, fields - linear(part.statistic(own), weight), bias)

    def stir(self, hidden: Tensor, rbm: Weights, generator: torch.Generator | None) -> Tensor:
        """The Gaussian part is integrated out, given a draw of the others."""
        if "gaussian" not in self._modules:
            return hidden
        with torch.autocast(hidden.device.type, enabled=False):
            visible = self.draw(linear(hidden, rbm.weight.T, rbm.input_bias), generator)
            part, _, conditional = list(self._conditionals(visible, rbm))[list(self._modules).index("gaussian")]
        return part.stir(hidden, conditional, generator)

    def pseudo_likelihood(self, activities: Tensor, rbm: Weights, generator: torch.Generator) -> float:
        conditionals = self._conditionals(activities, rbm)
        return sum(part.pseudo_likelihood(own, weights, generator) for part, own, weights in conditionals)

    def least_pseudo_likelihood(self, width: int) -> float:
        return sum(
            part.least_pseudo_likelihood(size) for part, size in zip(self.parts, self.by_unit.sizes, strict=True)
        )


class CategoricalUnits(MixedUnits):
    """Every column is categorical, and its values are whole numbers."""

    kind = _CATEGORICAL

    @property
    def options(self) -> dict[str, Any]:
        if self.scores:
            return super().options
        return {"visible": self.kind, "categories": self.sizes[0] if len(self.parts) == 1 else list(self.sizes)}

    def values(self, activities: Tensor, dtype: torch.dtype) -> Tensor:
        return self.decode(activities.float()).long()


def build_units(visible: Any, categories: Any, columns: int, like: Tensor) -> Units:
    """Return the units that a model's arguments `visible` and `categories` ask for."""
    options = {} if categories is None else {"categories": categories}
    if not isinstance(visible, Iterable) or (isinstance(visible, str) and visible != _ORDERED):
        return units_of_kind(visible).build(columns, like, **options)
    kinds = _for_each_column("visible", visible, columns)
    if _ORDERED in kinds and set(kinds) <= {_ORDERED, _CATEGORICAL}:
        return CategoricalUnits.build(columns, like, kinds=kinds, **options)
    if len(set(kinds)) > 1:
        return MixedUnits.build(columns, like, kinds=kinds, **options)
    has_sizes = kinds[0] == _CATEGORICAL or any(_for_each_column("categories", categories, columns))
    return build_units(kinds[0], categories if has_sizes else None, columns, like)
