"""Constraints and their maps from the real numbers, where `torch.distributions` has none."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import ExpTransform, StickBreakingTransform, Transform, biject_to, constraints
from torch.distributions.constraints import Constraint
from torch.nn.functional import logsigmoid, pad

from .angles import Circular, WrapTransform

_ROUNDING_ERRORS = 8


class Ordered(Constraint):
    """Vectors that rise strictly along their last dimension, as Stan's `ordered` and `positive_ordered` do.

    Args:
        positive: Whether the first entry must be above 0 too.

    Example:
        >>> Ordered().check(torch.tensor([[-1.0, 2.0], [2.0, -1.0]]))
        tensor([ True, False])
    """

    event_dim = 1

    def __init__(self, *, positive: bool = False) -> None:
        self.positive = bool(positive)

    def __repr__(self) -> str:
        return f"Ordered(positive={self.positive})"

    def check(self, value: Tensor) -> Tensor:
        """Whether each vector in `value`, of shape (..., entries), meets the constraint."""
        rises = (value.diff() > 0).all(-1)
        return rises & (value[..., 0] > 0) if self.positive else rises


class _OrderedTransform(Transform):
    """The free coordinates are the first entry, or its log if it is positive, and the logs of the gaps."""

    bijective = True
    domain = constraints.real_vector

    def __init__(self, constraint: Ordered) -> None:
        super().__init__()
        self.codomain = constraint
        self.unbounded = 0 if constraint.positive else 1  # The number of leading entries that are not logs.

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., : self.unbounded], x[..., self.unbounded :].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        gaps = torch.cat([y[..., :1], y.diff()], -1)
        return torch.cat([gaps[..., : self.unbounded], gaps[..., self.unbounded :].log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., self.unbounded :].sum(-1)


class _CholeskyTransform(Transform):
    """The free coordinates are the logs of a Cholesky factor's diagonal, and then its entries below the diagonal.

    Those are divided by their row's diagonal entry, which makes them independent of the units of a covariance.
    With `squared`, the value is L Lᵀ and not the factor L. The density is over the entries of the lower triangle.
    """

    bijective = True
    domain = constraints.real_vector

    def __init__(self, squared: bool) -> None:
        super().__init__()
        self.codomain = constraints.positive_definite if squared else constraints.lower_cholesky
        self.squared = squared

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def _call(self, x: Tensor) -> Tensor:
        size = _side(x)
        rows, columns = torch.tril_indices(size, size, -1, device=x.device)
        unit = torch.eye(size, dtype=x.dtype, device=x.device).repeat(*x.shape[:-1], 1, 1)
        unit[..., rows, columns] = x[..., size:]
        factor = x[..., :size, None].exp() * unit
        if not self.squared:
            return factor
        product = factor @ factor.mT
        return (product + product.mT) / 2

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(y).L if self.squared else y
        diagonal = factor.diagonal(dim1=-2, dim2=-1)
        rows, columns = torch.tril_indices(y.shape[-1], y.shape[-1], -1, device=y.device)
        return torch.cat([diagonal.log(), (factor / diagonal[..., None])[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        size = _side(x)
        if self.squared:
            # Row i, from 1, brings i powers of its diagonal entry, and squaring brings size − i + 1 more.
            return size * math.log(2) + (size + 1) * x[..., :size].sum(-1)
        return (x[..., :size] * torch.arange(1, size + 1, device=x.device)).sum(-1)


class _StickBreakingTransform(StickBreakingTransform):
    """PyTorch's map onto the simplex, in logs. Its own rounds what is left of the stick to 0 past 10⁻⁷ in float32."""

    def _call(self, x: Tensor) -> Tensor:
        return _log_shares(x).softmax(-1).clamp(min=torch.finfo(x.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        return y[..., :-1].log() - left.log() + _log_pieces_left(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _log_shares(x).sum(-1)


def _log_pieces_left(x: Tensor) -> Tensor:
    """The shift of each coordinate that makes 0 the middle of the simplex."""
    return torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()


def _log_shares(x: Tensor) -> Tensor:
    logits = x - _log_pieces_left(x)
    return pad(logsigmoid(logits), (0, 1)) + pad(logsigmoid(-logits).cumsum(-1), (1, 0))


def _side(triangle: Tensor) -> int:
    """The side of the matrix whose lower triangle has as many entries as the last dimension of `triangle`."""
    return math.isqrt(2 * triangle.shape[-1])


def _unwrapped(constraint: Constraint) -> Constraint:
    """Checks and Jacobians are reduced over each chain anyway, so `independent` adds nothing, nor does a mixture."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if isinstance(constraint, constraints.MixtureSameFamilyConstraint):
        shared = _unwrapped(constraint.base_constraint)
        if not any(isinstance(bound, Tensor) for bound in vars(shared).values()):  # Else each component has its own.
            return shared
    return constraint


def is_real(constraint: Constraint) -> bool:
    """Whether `constraint` allows every real value."""
    return _unwrapped(constraint) is constraints.real


def transform_of(constraint: Constraint) -> Transform | None:
    """The map from free coordinates onto `constraint`, or None for the reals. It may raise NotImplementedError."""
    constraint = _unwrapped(constraint)
    if is_real(constraint):
        return None
    if constraint is constraints.positive or constraint is constraints.nonnegative:
        return ExpTransform()  # PyTorch adds an affine map, which triples the work.
    if isinstance(constraint, Circular):
        return WrapTransform()
    if isinstance(constraint, type(constraints.simplex)):
        return _StickBreakingTransform()
    if isinstance(constraint, Ordered):
        return _OrderedTransform(constraint)
    if isinstance(constraint, type(constraints.positive_definite)):
        return _CholeskyTransform(squared=True)
    if isinstance(constraint, type(constraints.lower_cholesky)):
        return _CholeskyTransform(squared=False)
    return biject_to(constraint)


def satisfies(constraint: Constraint, value: Tensor) -> Tensor:
    """`constraint.check`, which for covariances would stop at the first asymmetric matrix and pass the rest."""
    if isinstance(_unwrapped(constraint), type(constraints.positive_definite)):
        return constraints.symmetric.check(value) & (torch.linalg.cholesky_ex(value).info == 0)
    return constraint.check(value)


class Bound(NamedTuple):
    """A bound at `value`. The dtype holds points well from a `gap` away, on the side whose sign is `inward`."""

    value: Tensor
    inward: int
    gap: Tensor


def bounds_of(constraint: Constraint, like: Tensor) -> list[Bound]:
    """The lower and the upper bound of real numbers such as `like`, as far as `constraint` has them."""
    constraint = _unwrapped(constraint)
    if constraint.is_discrete:
        return []
    given = {1: getattr(constraint, "lower_bound", None), -1: getattr(constraint, "upper_bound", None)}
    ends = {inward: like.new_zeros(()) + end for inward, end in given.items() if end is not None}
    width = (ends[-1] - ends[1]) if len(ends) == 2 else like.new_zeros(())
    rounding = _ROUNDING_ERRORS * torch.finfo(like.dtype).eps
    bounds = []
    for inward, end in ends.items():
        # The map onto an interval reaches its top as a fraction nears 1.
        size = end.abs() if inward == 1 else end.abs().maximum(width)
        gap = (rounding * size).maximum(_least_gap(like) * width.clamp(min=1))
        bounds.append(Bound(end.to(like.dtype), inward, gap.to(like.dtype)))
    return bounds


def _least_gap(like: Tensor) -> float:
    """Nearer to 0 than this, a slope such as 1 / x could overflow."""
    info = torch.finfo(torch.promote_types(like.dtype, torch.float32))
    return max(info.tiny / info.eps, torch.finfo(like.dtype).tiny)


def is_at_rounded_bound(constraint: Constraint, value: Tensor) -> Tensor:
    """Whether each entry is so near a bound that its dtype can hold next to nothing nearer."""
    if isinstance(_unwrapped(constraint), type(constraints.simplex)):
        return value < _least_gap(value)
    is_near = torch.zeros_like(value, dtype=torch.bool)
    for bound in bounds_of(constraint, value):
        is_near |= (value - bound.value).abs() < bound.gap
    return is_near


def describe(constraint: Constraint) -> list[Any]:
    """The kind of `constraint` and its settings as plain values, for the identity of a run."""

    def plain(value: Any) -> Any:
        if isinstance(value, Constraint):
            return describe(value)
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if hasattr(value, "tolist"):
            return value.tolist()
        return value if isinstance(value, int | float | str) else type(value).__name__

    settings = {name: plain(value) for name, value in vars(constraint).items() if not name.startswith("_")}
    return [type(constraint).__name__.lstrip("_"), settings]
