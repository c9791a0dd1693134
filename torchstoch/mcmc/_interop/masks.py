"""The entries of a Pyro site that a mask leaves out of the density."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Independent, constraints
from torch.distributions.constraints import Constraint

from .._core.constraints import transform_of

Site = dict[str, Any]


def counted_entries(site: Site) -> Tensor | None:
    """Whether each entry of the site's value counts, under `poutine.mask` and `.mask`, or None if none masks it."""
    distribution = site["fn"]
    masks = [(site["mask"], len(distribution.event_shape))]
    while isinstance(distribution, Independent) or hasattr(distribution, "_mask"):
        masks.append((getattr(distribution, "_mask", None), len(distribution.event_shape)))
        distribution = distribution.base_dist
    counted = None
    for mask, event_dims in masks:
        if isinstance(mask, Tensor):
            entries = mask.bool().reshape(*mask.shape, *[1] * event_dims)
            counted = entries if counted is None else counted & entries
    return None if counted is None else torch.broadcast_tensors(counted, site["value"])[0]


def unmasked_places(trials: list[Site]) -> Tensor | None:
    """The flat indices of the terms of a site's `log_prob` that count, or None if all do or that varies by trial."""
    masks = [counted_entries(site) for site in trials]
    counted = masks[0]
    if counted is None or counted.all() or not all(mask is not None and mask.equal(counted) for mask in masks):
        return None
    distribution = trials[0]["fn"]
    counted = counted.expand(torch.broadcast_shapes(counted.shape, distribution.batch_shape + distribution.event_shape))
    return counted.reshape(-1, distribution.event_shape.numel()).any(1).nonzero()[:, 0]


def with_masked_entries_filled(site: Site) -> Tensor:
    """The site's value, with a possible one where it is masked. A mask hides a NaN, but not the NaN's gradient."""
    value = site["value"]
    counted = counted_entries(site) if site["is_observed"] else None
    if counted is None:
        return value
    support = site["fn"].support
    if support.is_discrete:
        return value.where(counted, _discrete_point(support, value))
    transform = transform_of(support)
    if transform is None:
        return value.where(counted, 0)
    origin = value.new_zeros(transform.inverse_shape(counted.shape), dtype=torch.result_type(value, 1.0))
    return value.where(counted, transform(origin).detach())


def _discrete_point(support: Constraint, like: Tensor) -> Tensor:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.one_hot:
        return torch.eye(1, like.shape[-1], dtype=like.dtype, device=like.device)[0]
    return like.new_zeros(()) + getattr(support, "lower_bound", 0)


def log_pseudo_prior(value: Tensor, support: Constraint, is_unused: Tensor) -> Tensor:
    """The log-density under which the unused entries of `value` are standard normal in free coordinates.

    They would otherwise have a flat density, and wander off. This one integrates to 1 and involves no other unknown,
    so the rest of the posterior and the evidence stay as they are (Carlin and Chib 1995).
    """
    transform = transform_of(support)
    free = value if transform is None else transform.inv(value)
    terms = -(free.square() + math.log(2 * math.pi)) / 2
    if transform is not None:
        for _ in range(transform.domain.event_dim):
            terms = terms.sum(-1)
        terms = terms - transform.log_abs_det_jacobian(free, value)
        for _ in range(transform.codomain.event_dim):
            is_unused = is_unused.all(-1)
    return terms.where(is_unused, 0).sum()


def with_pseudo_prior_draws(value: Tensor, support: Constraint, is_unused: Tensor) -> Tensor:
    """`value`, with its unused entries drawn from the density of `log_pseudo_prior`."""
    transform = transform_of(support)
    free = value.new_empty(value.shape if transform is None else transform.inverse_shape(value.shape)).normal_()
    return (free if transform is None else transform(free)).where(is_unused, value)
