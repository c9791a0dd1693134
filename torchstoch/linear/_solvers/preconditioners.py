"""Approximate inverses of the Hessian, from its diagonal to all of it, and the choice of the best that is affordable.

All center the columns on their means under the curvature, which parts the weights from the bias, and none depends on
the columns' units. Costs are counted in the multiply-adds of a matrix product.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._problems.moments import Moments
from .._problems.products import Products
from .expansions import Expansion, SoftmaxExpansion

_MOST_ENTRIES = 2**25  # Of the matrices that a preconditioner holds.
_LEAST_ROWS_A_COLUMN = 3  # For a sample of the rows to be worth its Hessian.
_JITTER = 1e-12
_SAMPLE_JITTER = 1e-5  # A sample's Hessian is summed in float32.
_PANELS = 4


@dataclass
class Hessian:
    """The Hessian of the objective at one point.

    Attributes:
        shift: What is added to the loss's Hessian along the diagonal, of shape (columns + 1,): the penalty, and a trace
            of damping, without which it could be singular.
        is_free: Whether each of those coefficients is fitted.
        row_weights: The curvature of each row, with a column for each output, or a single one if they all share it.
    """

    products: Products
    expansion: Expansion
    shift: Tensor
    is_free: Tensor
    row_weights: Tensor

    def moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the columns' center under `weights`, and the diagonal of the loss's Hessian after centering."""
        problem = self.products.problem
        moments = Moments.of(problem, weights).gathered(self.products.processes)
        diagonal = moments.mass * torch.cat([moments.spread(problem.bias), moments.mean.new_ones(1)])
        return moments.mean * problem.bias, diagonal

    def centered_rows(self, rows: Tensor, center: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pieces of `rows`, each with its features less `center` and then a column of ones."""
        design = self.products.problem.design
        for chunk in rows.split(max(256, len(design.chunks()[0]))):
            features = center.new_ones(len(chunk), design.columns + 1)
            torch.sub(design.take(chunk), center, out=features[:, :-1])
            yield chunk, features


class Preconditioner(ABC):
    """The inverse of one block of the Hessian, which is that of one output or is shared by several.

    Attributes:
        doubt: By how many times rᵀ H⁻¹ r is taken to exceed rᵀ `solve(r)` at most.
    """

    doubt: float
    center: Tensor

    def solve(self, residual: Tensor) -> Tensor:
        """Return about H⁻¹ `residual`, in the shape of coefficients."""
        centered = residual.clone()
        centered[:, :-1] -= residual[:, -1:] * self.center
        step = self._solve_centered(centered)
        step[:, -1] -= step[:, :-1] @ self.center
        return step

    @abstractmethod
    def _solve_centered(self, residual: Tensor) -> Tensor:
        pass


class Diagonal(Preconditioner):
    """The loss's part is played down, which suits text, where the penalty bunches many eigenvalues."""

    doubt = 1e4
    _LOSS_FRACTION = 0.01

    def __init__(self, hessian: Hessian, weights: Tensor) -> None:
        self.center, diagonal = hessian.moments(weights)
        self.inverse = hessian.is_free / (diagonal + hessian.shift / self._LOSS_FRACTION)

    def _solve_centered(self, residual: Tensor) -> Tensor:
        return residual * self.inverse


class ByColumns(Preconditioner):
    """A Cholesky factor of the Hessian of all rows, or of about `sample_size` drawn by their curvature."""

    def __init__(self, hessian: Hessian, weights: Tensor, sample_size: int | None, generator: torch.Generator) -> None:
        self.doubt = 10.0 if sample_size is None else 100.0
        self.center, diagonal = hessian.moments(weights)
        self.scale = hessian.is_free * (diagonal + hessian.shift).rsqrt()
        if sample_size is not None:
            chances = (weights * (sample_size / hessian.products.total(weights))).clamp(max=1)
            draws = torch.rand(len(weights), generator=generator, dtype=weights.dtype, device="cpu")
            weights = (weights / chances).where(draws.to(chances.device) < chances, 0)
        dtype = torch.float64 if sample_size is None else torch.float32
        matrix = weights.new_zeros(len(diagonal), len(diagonal), dtype=dtype)
        for rows, features in hessian.centered_rows(weights.nonzero()[:, 0], self.center):
            _add_lower_gram(matrix, features.mul_(self.scale).mul_(weights[rows, None].sqrt()).to(dtype))
        hessian.products.processes.add(matrix)
        # What a sample missed of a rare or heavy-tailed column is made up on the diagonal.
        matrix.diagonal().copy_((matrix.diagonal() + hessian.shift * self.scale.square()).clamp(min=1))
        self.factor = _cholesky(matrix.double(), _JITTER if sample_size is None else _SAMPLE_JITTER)

    def _solve_centered(self, residual: Tensor) -> Tensor:
        return _solve_factored(self.factor, (residual * self.scale).T).T * self.scale


class ByRows(Preconditioner):
    """The inverse by Woodbury's identity, where fewer rows have any curvature than there are columns."""

    doubt = 1e3
    _LEAST_SHIFT = 1e-7  # As a fraction of the diagonal. Below it, the identity would cancel to rounding errors.

    def __init__(self, hessian: Hessian, weights: Tensor) -> None:
        self.center, diagonal = hessian.moments(weights)
        shift = hessian.shift + self._LEAST_SHIFT * diagonal
        self.scale = hessian.is_free * shift.rsqrt()
        rows = weights.nonzero()[:, 0]
        self.features = torch.cat([features for _, features in hessian.centered_rows(rows, self.center)])
        self.features.mul_(self.scale).mul_(weights[rows, None].sqrt())
        matrix = weights.new_ones(len(rows)).diag()
        _add_lower_gram(matrix, self.features.T)
        self.factor = _cholesky(matrix, _JITTER)

    def _solve_centered(self, residual: Tensor) -> Tensor:
        scaled = residual * self.scale
        return (scaled - _solve_factored(self.factor, self.features @ scaled.T).T @ self.features) * self.scale


class AllClasses(Preconditioner):
    """A Cholesky factor of a softmax's whole Hessian, which ties the classes together."""

    doubt = 10.0

    def __init__(self, hessian: Hessian) -> None:
        expansion = hessian.expansion
        assert isinstance(expansion, SoftmaxExpansion)
        weights = expansion.curvature.sum(1)
        self.center = hessian.moments(weights)[0]
        classes = expansion.curvature.shape[1]
        width = len(hessian.shift)
        matrix = weights.new_zeros(classes * width, classes * width)
        own_blocks = weights.new_zeros(classes, width, width)
        for rows, features in hessian.centered_rows(weights.nonzero()[:, 0], self.center):
            factors = expansion.weights[rows].sqrt() * expansion.probabilities[rows]
            _add_lower_gram(matrix, (factors[:, :, None] * features[:, None]).flatten(1))
            own_blocks += (expansion.curvature[rows].T[:, None] * features.T) @ features
        matrix.neg_().view(classes, width, classes, width).diagonal(0, 0, 2).copy_(own_blocks.permute(1, 2, 0))
        hessian.products.processes.add(matrix)
        matrix.diagonal().add_(hessian.shift.repeat(classes))
        self.scale = hessian.is_free.repeat(classes) * matrix.diagonal().rsqrt()
        self.factor = _cholesky(matrix.mul_(self.scale).mul_(self.scale[:, None]).fill_diagonal_(1), _JITTER)

    def _solve_centered(self, residual: Tensor) -> Tensor:
        step = _solve_factored(self.factor, (residual.flatten() * self.scale)[:, None])
        return (step[:, 0] * self.scale).view_as(residual)


@dataclass
class Plan:
    """A way to precondition. `build` returns one block for each output, or one for all."""

    cost: float
    is_exact: bool
    build: Callable[[], list[Preconditioner]]


def best_plan(hessian: Hessian, active: int, budget: float, generator: torch.Generator) -> Plan:
    """Choose for a Hessian to which each block has at most `active` rows, at a cost of at most `budget`."""
    width = len(hessian.shift)
    blocks = hessian.row_weights.shape[1]
    is_softmax = isinstance(hessian.expansion, SoftmaxExpansion)

    def by_block(make: Callable[[Hessian, Tensor], Preconditioner]) -> Callable[[], list[Preconditioner]]:
        return lambda: [make(hessian, weights) for weights in hessian.row_weights.T]

    plans = []
    if is_softmax:
        plans.append(Plan(_factor_cost(active, blocks * width), True, lambda: [AllClasses(hessian)]))
    exact = by_block(partial(ByColumns, sample_size=None, generator=generator))
    plans.append(Plan(blocks * _factor_cost(active, width, blocks), not is_softmax, exact))
    if 0 < active < width and hessian.products.processes.size == 1 and blocks * active * width <= _MOST_ENTRIES:
        plans.append(Plan(blocks * _factor_cost(width, active, blocks), False, by_block(ByRows)))
    sample_size = int(min(2 * budget / (blocks * width**2), active))
    if sample_size >= _LEAST_ROWS_A_COLUMN * width and blocks * width**2 <= _MOST_ENTRIES:
        sampled = by_block(partial(ByColumns, sample_size=sample_size, generator=generator))
        plans.append(Plan(budget, False, sampled))
    return next((plan for plan in plans if plan.cost <= budget), Plan(0.0, False, by_block(Diagonal)))


def _factor_cost(terms: int, size: int, copies: int = 1) -> float:
    """Return the cost of summing outer products into a matrix of this `size`, and of factoring it."""
    return (terms + size / 3) * size**2 if copies * size**2 <= _MOST_ENTRIES else math.inf


def _add_lower_gram(matrix: Tensor, features: Tensor) -> None:
    """Add featuresᵀ features to at least the lower triangle of `matrix`, which is all that Cholesky's method reads."""
    size = max(128, -(-len(matrix) // _PANELS))
    for start in range(0, len(matrix), size):
        matrix[start:, start : start + size].addmm_(features[:, start:].T, features[:, start : start + size])


def _cholesky(matrix: Tensor, jitter: float) -> Tensor:
    """Factor `matrix` in place of the nearest one that rounding has left positive definite."""
    while True:
        matrix.diagonal().mul_(1 + jitter)
        factor, failure = torch.linalg.cholesky_ex(matrix)
        if not failure:
            return factor
        if jitter > 1:
            raise FloatingPointError("the Hessian overflowed; divide the largest columns of X by a power of 10")
        jitter *= 100


def _solve_factored(factor: Tensor, right_sides: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right_sides, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)
