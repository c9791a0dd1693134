"""What the validation of `torch.distributions` would refuse, as masks. Without it, many densities go on regardless."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution, constraints

from .._core.constraints import is_real


def argument_checks(distribution: Distribution) -> Iterator[Tensor]:
    """For each bounded argument of `distribution` and of those within it, whether all its entries are in bounds."""
    try:
        bounds = distribution.arg_constraints
    except NotImplementedError:  # A user's own distribution need not declare them.
        bounds = {}
    for name, constraint in bounds.items():
        value = vars(distribution).get(name)
        if not isinstance(value, Tensor) or constraints.is_dependent(constraint) or is_real(constraint):
            continue
        if isinstance(constraint, type(constraints.simplex)):  # The distribution itself has made the sum 1.
            yield (value >= 0).all()
        elif constraint.event_dim == 0 and not constraint.is_discrete:
            yield constraint.check(value).all()
    for part in vars(distribution).values():
        if isinstance(part, Distribution):
            yield from argument_checks(part)


def is_in_image(distribution: Distribution, value: Tensor) -> Tensor | None:
    """Whether a transformed distribution can give each event in `value`, or None if its `support` tells as much.

    That `support` is only the last transform's, so a shifted exponential claims all real numbers.
    """
    has_own_density = type(distribution).log_prob is not TransformedDistribution.log_prob
    if isinstance(distribution, TransformedDistribution) and not has_own_density:
        support = distribution.base_dist.support
        if support is None or is_real(support):
            return None
        base = value
        for transform in reversed(distribution.transforms):
            base = transform.inv(base)
        return _for_events(support.check(base), len(distribution.event_shape) - len(distribution.base_dist.event_shape))
    if isinstance(distribution, Independent) and (is_inside := is_in_image(distribution.base_dist, value)) is not None:
        return _for_events(is_inside, distribution.reinterpreted_batch_ndims)
    mask = getattr(distribution, "_mask", None)  # That of Pyro's `distribution.mask`.
    if mask is not None and (is_inside := is_in_image(vars(distribution)["base_dist"], value)) is not None:
        return is_inside | ~torch.as_tensor(mask, device=value.device)
    return None


def _for_events(is_inside: Tensor, dimensions: int) -> Tensor:
    return is_inside.flatten(-dimensions).all(-1) if dimensions > 0 else is_inside
