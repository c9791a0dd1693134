"""Columns that each take one of the same number of categories."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from .base import Units, Weights, check_reals

_SCORED_COLUMNS = 2  # Of each row, for the pseudo-likelihood.
_CHUNK_ENTRIES = 2**22


class Choices(Units):
    """Each column is `size` indicators of which exactly one is on, with the softmax of their fields as its law."""

    holds_bits = True
    is_bounded = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def _by_column(self, by_unit: Tensor) -> Tensor:
        return by_unit.unflatten(-1, (by_unit.shape[-1] // self.size, self.size))

    def width(self, columns: int) -> int:
        return columns * self.size

    def columns(self, width: int) -> int:
        return width // self.size

    def categories(self, columns: int) -> list[int | None]:
        return [self.size] * columns

    def encode(self, values: Tensor) -> Tensor:
        if values.is_floating_point() and self.size - 1 > 2 / torch.finfo(values.dtype).eps:
            raise ValueError(f"{values.dtype} cannot tell {self.size} categories apart; use float32")
        dtype = values.dtype if values.is_floating_point() else torch.float32
        return (values[..., None] == torch.arange(self.size, device=values.device)).flatten(-2).to(dtype)

    def decode(self, activities: Tensor) -> Tensor:
        return self._by_column(activities).argmax(-1).to(activities.dtype)

    def for_each_unit(self, by_column: Tensor) -> Tensor:
        return by_column[..., None].expand(*by_column.shape, self.size).flatten(-2)

    def of_likeliest(self, by_unit: Tensor, means: Tensor) -> Tensor:
        return self._by_column(by_unit).gather(-1, self._by_column(means).argmax(-1, keepdim=True)).squeeze(-1)

    def check(self, values: Tensor, name: str, slack: float = 0.0) -> None:
        check_reals(values, name)
        values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        is_wrong = (values < 0) | (values >= self.size) | (values != values.round())
        if is_wrong.any():
            raise ValueError(
                f"{name} has {values[is_wrong][0]:g} in a column of {self.size} categories, which takes whole numbers "
                f"from 0 to {self.size - 1}; number the categories from 0, and mark gaps with mask="
            )

    def realize(self, activities: Tensor, generator: torch.Generator | None) -> Tensor:
        cumulative = self._by_column(activities).cumsum(-1)
        totals = cumulative[..., -1:]
        noise = torch.rand(totals.shape, generator=generator, device=totals.device, dtype=totals.dtype)
        picks = (cumulative[..., :-1] <= noise * totals).sum(-1, keepdim=True)
        return torch.zeros_like(cumulative).scatter_(-1, picks, 1).flatten(-2)

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return self.for_each_unit(self._by_column(fields).logsumexp(-1) / self.size)

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return self._by_column(fields).softmax(-1).flatten(-2)

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.expected_statistic(fields)
        return probabilities, probabilities * (1 - probabilities)

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.realize(self.expected_statistic(fields), generator)

    def log_prob(self, fields: Tensor, activities: Tensor) -> Tensor:
        return self._by_column(fields).log_softmax(-1).flatten(-2) * activities

    def fields_at(self, means: Tensor, counts: Tensor | float) -> Tensor:
        fields = self._by_column((means * counts + 1 / self.size).log())
        return (fields - fields.mean(-1, keepdim=True)).flatten(-2)

    def zero_sum(self, by_unit: Tensor) -> Tensor:
        by_column = self._by_column(by_unit)
        return (by_column - by_column.mean(-1, keepdim=True)).flatten(-2)

    def pseudo_likelihood(self, activities: Tensor, rbm: Weights, generator: torch.Generator) -> float:
        """A few columns of each row are scored, and each column about equally often."""
        assert rbm.input_bias is not None
        rows, width = activities.shape
        columns = self.columns(width)
        first = int(torch.randint(columns, (), generator=generator, device="cpu"))
        scored = min(_SCORED_COLUMNS, columns)
        scores = torch.arange(rows * scored, device=activities.device)
        weights = rbm.weight.T.unflatten(0, (columns, self.size))
        biases = self._by_column(rbm.input_bias)
        codes = self._by_column(activities).argmax(-1)
        fields = linear(activities, rbm.weight, rbm.bias)
        total = 0.0
        for piece in scores.split(max(1, _CHUNK_ENTRIES // weights[0].numel())):
            row = piece // scored
            column = (first + piece * max(1, columns // len(scores))) % columns
            code = codes[row, column]
            others = fields[row] - weights[column, code]
            logits = biases[column] + softplus(others[:, None] + weights[column]).sum(-1)
            total += float(logits.log_softmax(1).gather(1, code[:, None]).sum())
        return total * columns / len(scores)

    def least_pseudo_likelihood(self, width: int) -> float:
        return -4 * math.log(max(self.size, 2)) * self.columns(width)
