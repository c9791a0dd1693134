"""The sample sites of a Pyro model: which are unknown, data or derived, and what is refused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import TransformedDistribution
from torch.distributions.constraints import Constraint

from .._core.angles import Circular
from .._core.constraints import describe, transform_of
from .masks import Site, with_masked_entries_filled

START_RADIUS = 2.0  # Starts are uniform within this distance of 0 in free coordinates, as in Stan.
_PERIODIC = ("VonMises", "SineBivariateVonMises", "SineSkewed")  # Their `support` claims all real numbers.


def with_values(model: Callable[[], Any], value_of: Callable[[Site], Tensor | None]) -> Callable[[], Any]:
    """`model`, with each sample site set to `value_of(site)` unless that is None."""
    from pyro.poutine.messenger import Messenger

    class Setter(Messenger):
        def _pyro_sample(self, site: Site) -> None:
            if (value := value_of(site)) is not None:
                site["value"] = value

    return Setter()(model)


def random_start(site: Site) -> Tensor | None:
    """A value for an unknown, which is refused unless gradients can move it."""
    from pyro.poutine.util import site_is_subsample

    name = site["name"]
    distribution = site["fn"]
    if site_is_subsample(site):
        if (
            site["value"] is None
            and distribution.subsample_size is not None
            and distribution.subsample_size < distribution.size
        ):
            raise ValueError(f"the plate {name!r} draws a subsample, which makes the density noisy; use all the data")
        return None
    if site["is_observed"]:
        return None
    if distribution.support.is_discrete:
        raise ValueError(
            f"the unknown {name!r} is discrete; sum it out, as MixtureSameFamily does, or write the density yourself "
            "and use Gibbs"
        )
    try:
        transform = transform_of(support_of(site))
    except NotImplementedError:
        raise ValueError(
            f"the support {distribution.support} of {name!r} has no map from the real numbers; "
            "build it from other unknowns"
        ) from None
    try:
        example = distribution.sample()
    except NotImplementedError:  # An improper prior has no draws.
        example = torch.zeros(distribution.shape())
    shape = example.shape if transform is None else transform.inverse_shape(example.shape)
    free = example.new_empty(shape).uniform_(-START_RADIUS, START_RADIUS)
    return free if transform is None else transform(free)


def unknowns_of(sites: dict[str, Site]) -> dict[str, Site]:
    return {name: site for name, site in sites.items() if not site["is_observed"]}


def support_of(site: Site) -> Constraint:
    """The support of an unknown, which for an angle is one turn."""
    inner = site["fn"]
    while inner is not None and not isinstance(inner, TransformedDistribution):
        if any(cls.__name__ in _PERIODIC for cls in type(inner).__mro__):
            return Circular()
        inner = getattr(inner, "base_dist", None) or getattr(inner, "component_distribution", None)
    return site["fn"].support


def is_reparametrised(site: Site) -> bool:
    """Whether `poutine.reparam` computes the site from others. It leaves a point mass that observes its own point."""
    inner = site["fn"]
    while hasattr(inner, "base_dist"):
        inner = inner.base_dist
    is_point_mass = type(inner).__name__ == "Delta" and site["is_observed"] and not is_deterministic(site)
    return is_point_mass and bool((inner.v == site["value"]).all())


def is_deterministic(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_data(site: Site) -> bool:
    return site["is_observed"] and not (
        is_deterministic(site) or is_reparametrised(site) or site["infer"].get("is_auxiliary")
    )


def changing(trials: list[dict[str, Site]]) -> list[str]:
    """The sites whose presence, shape or support is not the same in all `trials`."""
    forms = [
        {name: (site["value"].shape, describe(site["fn"].support)) for name, site in each.items()} for each in trials
    ]
    names = {name: None for form in forms for name in form}
    return [name for name in names if any(form.get(name) != forms[0].get(name) for form in forms)]


def check_data(sites: dict[str, Site], moving_bounds: list[str]) -> None:
    """Pyro's own validation is off, so data that their distribution cannot give are refused here, once."""
    for name, site in sites.items():
        if not is_data(site) or name in moving_bounds:
            continue
        distribution = site["fn"]
        is_left_out = site["mask"] is False or getattr(distribution, "_mask", None) is False
        if not (is_left_out or distribution.support.check(with_masked_entries_filled(site)).all()):
            raise ValueError(
                f"the data of {name!r} have values outside its support, {distribution.support}; mend or mask them"
            )


def check_unknowns(trials: list[dict[str, Site]]) -> None:
    """Bounds that follow another unknown would be frozen at one of their values, and give a wrong posterior."""
    if not unknowns_of(trials[0]):
        raise ValueError("model has no unknowns: no pyro.sample statement without obs=")
    if names := changing([unknowns_of(sites) for sites in trials]):
        raise ValueError(
            f"the bounds, shape or presence of {names[0]!r} depend on another unknown; give it a fixed support, as "
            "by sampling a fraction and multiplying that by the bound"
        )
