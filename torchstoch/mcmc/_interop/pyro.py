"""A Pyro model as a target. Pyro is imported only when one is given."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from ..._checks import check_count
from ..._seeds import private_rng, resolve_seed
from .._core.batching import over_chains
from .._core.constraints import describe, is_real, satisfies, transform_of
from .._core.kernel import State
from .._core.positions import apply, choose, first, per_chain, take
from .._core.space import Space
from .._core.target import Target, without_validation
from .._dynamics.integrator import Dynamics
from .validation import argument_checks, is_in_image

Site = dict[str, Any]
Values = dict[str, Tensor]

_START_RADIUS = 2.0  # Starts are uniform within this distance of 0 in free coordinates, as in Stan.
_START_TRIES = 100
_SUPPORT_TRIALS = 8


def from_pyro(model: Callable[..., Any], *args: Any, **kwargs: Any) -> "PyroPosterior":
    """Return the posterior of a Pyro model, for `sample`, `smc` and `anneal`. It needs the extra `torchstoch[pyro]`.

    The unknowns must be continuous, and the same in each run of the model, as must their bounds. A `pyro.param` keeps
    its present value.

    Args:
        model: A function with `pyro.sample` statements, of which the data's have `obs=`.
        *args: The model's arguments.
        **kwargs: Its keyword arguments.
    """
    if not callable(model):
        raise ValueError(f"model must be a function with pyro.sample statements, got {type(model).__name__}")
    return PyroPosterior(lambda: model(*args, **kwargs))


class PyroPosterior:
    """What `from_pyro` returns. Called on a dict with the chains of each unknown, it gives their log-densities.

    Args:
        model: A Pyro model that takes no arguments.

    Attributes:
        constraints: The support of each unknown that has bounds. `sample`, `smc` and `anneal` find them here.
        observed: The data at each observed site.
    """

    def __init__(self, model: Callable[[], Any]) -> None:
        try:
            import pyro
        except ImportError as error:
            raise ImportError("from_pyro needs Pyro; install the extra torchstoch[pyro]") from error
        self._pyro = pyro
        self._model = model
        with private_rng(0, torch.device("cpu")):
            trials = [self._sites(_with_values(model, _random_start)) for _ in range(_SUPPORT_TRIALS)]
        _check_unknowns(trials)
        self._moving_bounds = _changing(
            [{name: site for name, site in each.items() if _is_data(site)} for each in trials]
        )
        unknowns = _unknowns(trials[0])
        self._example: Values = {name: site["value"].detach()[None] for name, site in unknowns.items()}
        supports = {name: site["fn"].support for name, site in unknowns.items()}
        self.constraints: dict[str, Constraint] = {name: each for name, each in supports.items() if not is_real(each)}
        self.observed: Values = {name: site["value"] for name, site in trials[0].items() if _is_data(site)}
        _check_data(trials[0], self._moving_bounds)
        self._mapped: dict[str, Callable[[Values], Any]] = {}

    def __call__(self, values: Values) -> Tensor:
        return self._within_bounds(values, self._over_chains(self._joint_at, values))

    def log_prior(self, values: Values) -> Tensor:
        """Return the log-density of the unknowns alone, of shape (chains,).

        Args:
            values: The chains of each unknown.
        """
        return self._within_bounds(values, self._over_chains(self._prior_at, values))

    def log_likelihood(self, values: Values) -> Tensor:
        """Return the log-density of the data, with any `pyro.factor`, of shape (chains,).

        Args:
            values: The chains of each unknown.
        """
        return self._over_chains(self._likelihood_at, values)

    def pointwise_log_likelihood(self, values: Values) -> Values:
        """Return the log-likelihood of each observation at each observed site, of shape (chains, ...), for `loo`.

        Args:
            values: The chains of each unknown.
        """
        return self._over_chains(self._pointwise_at, values)

    def predict(self, values: Values) -> Values:
        """Return new data for each observed site, and the value of each `pyro.deterministic`, of shape (chains, ...).

        Args:
            values: The chains of each unknown.
        """
        return self._over_chains(self._prediction_at, values)

    def initial(self, chains: int, *, seed: int | None = None) -> Values:
        """Return starts that are uniform in (-2, 2) in free coordinates, with a finite density and gradient.

        Args:
            chains: The number of starts.
            seed: Of their random stream; by default one drawn from PyTorch's global generator.
        """
        example = first(self._example)
        values = take(self._example, example.new_zeros(check_count("chains", chains), dtype=torch.long))
        state = State(Target(self, values, self.constraints), values, example.new_zeros(chains))
        space = Space(state)
        free = space.free(values)
        is_sound = torch.zeros_like(state.log_prob, dtype=torch.bool)
        with private_rng(resolve_seed(seed), example.device):
            for _ in range(_START_TRIES):
                free = choose(is_sound, free, _START_RADIUS * (2 * torch.rand_like(free) - 1))
                is_sound = Dynamics(state, 1.0).evaluate(free).log_prob > -math.inf
                if is_sound.all():
                    return apply(Tensor.contiguous, space.constrain(free)[0])
        raise ValueError(
            f"in {_START_TRIES} tries, no start was found at which the model and its gradient are finite; "
            "start from prior_draws, or from values of your own"
        )

    def prior_draws(self, count: int, *, seed: int | None = None) -> Values:
        """Return independent draws of the unknowns from their prior, for `smc`.

        Args:
            count: The number of draws.
            seed: Of their random stream; by default one drawn from PyTorch's global generator.
        """

        def draw(_: Tensor) -> Values:
            return {name: site["value"] for name, site in _unknowns(self._sites(self._model)).items()}

        rows = first(self._example).new_zeros(check_count("count", count))
        with torch.no_grad(), private_rng(resolve_seed(seed), rows.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # That of vmap, in one call.
            return over_chains(draw, rows, "the model's prior", quiet=True)(rows)

    def _sites(self, model: Callable[[], Any]) -> dict[str, Site]:
        """The sample sites of one run. Validation branches on values, which `vmap` cannot do."""
        poutine = self._pyro.poutine
        with without_validation(), poutine.block():
            trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace())
        return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}

    def _terms(self, point: Values, is_wanted: Callable[[Site], bool]) -> Values:
        sites = self._sites(_with_values(self._model, lambda site: point.get(site["name"])))
        return {name: self._term(site) for name, site in sites.items() if is_wanted(site) and not _is_derived(site)}

    def _term(self, site: Site) -> Tensor:
        with without_validation():
            term = site["fn"].log_prob(site["value"])
        if site["name"] in self._moving_bounds:
            term = term.where(site["fn"].support.check(site["value"]), -math.inf)
        if (is_reached := is_in_image(site["fn"], site["value"])) is not None:
            term = term.where(is_reached, -math.inf)
        for is_valid in argument_checks(site["fn"]):  # NaN makes it a fault, which is counted and reported.
            term = term.where(is_valid, math.nan)
        return self._pyro.distributions.util.scale_and_mask(term, site["scale"], site["mask"])

    def _total(self, point: Values, is_wanted: Callable[[Site], bool]) -> Tensor:
        return sum((term.sum() for term in self._terms(point, is_wanted).values()), first(point).new_zeros(()))

    def _joint_at(self, point: Values) -> Tensor:
        return self._total(point, lambda site: True)

    def _prior_at(self, point: Values) -> Tensor:
        return self._total(point, lambda site: site["name"] in self._example)

    def _likelihood_at(self, point: Values) -> Tensor:
        return self._total(point, lambda site: site["name"] not in self._example)

    def _pointwise_at(self, point: Values) -> Values:
        return self._terms(point, lambda site: site["name"] in self.observed)

    def _prediction_at(self, point: Values) -> Values:
        def redraw(site: Site) -> Tensor | None:
            if site["name"] not in self.observed:
                return point.get(site["name"])
            distribution = site["fn"]  # Without a plate, one distribution can serve many observations.
            batch = site["value"].shape[: site["value"].ndim - len(distribution.event_shape)]
            return distribution.expand(torch.broadcast_shapes(distribution.batch_shape, batch)).sample()

        sites = self._sites(_with_values(self._model, redraw))
        return {name: site["value"] for name, site in sites.items() if name in self.observed or _is_derived(site)}

    def _over_chains(self, function: Callable[[Values], Any], values: Values) -> Any:
        if not isinstance(values, Mapping) or values.keys() != self._example.keys():
            found = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise ValueError(f"the model takes a dict with the chains of {list(self._example)}, got {found}")
        for name, example in self._example.items():
            if values[name].shape[1:] != example.shape[1:] or not values[name].ndim:
                raise ValueError(
                    f"{name} must have a first dimension for the chains and then the shape {tuple(example.shape[1:])}, "
                    f"got {tuple(values[name].shape)}"
                )
        if function.__name__ not in self._mapped:
            with private_rng(0, first(values).device):  # Trying `vmap` must not change what a seed gives.
                self._mapped[function.__name__] = over_chains(function, values, "the model")
        return self._mapped[function.__name__](dict(values))

    def _within_bounds(self, values: Values, log_prob: Tensor) -> Tensor:
        """Without validation, many densities go on past their support."""
        for name, constraint in self.constraints.items():
            log_prob = log_prob.where(per_chain(satisfies(constraint, values[name].detach())).all(1), -math.inf)
        return log_prob


def constraints_of(log_prob: Any, given: Any) -> Any:
    """The constraints that were `given`, or else those of the Pyro model that `log_prob` is, or is a method of."""
    owner = getattr(log_prob, "__self__", log_prob)
    return owner.constraints if given is None and isinstance(owner, PyroPosterior) else given


def _with_values(model: Callable[[], Any], value_of: Callable[[Site], Tensor | None]) -> Callable[[], Any]:
    """`model`, with each sample site set to `value_of(site)` unless that is None."""
    from pyro.poutine.messenger import Messenger

    class Setter(Messenger):
        def _pyro_sample(self, site: Site) -> None:
            if (value := value_of(site)) is not None:
                site["value"] = value

    return Setter()(model)


def _random_start(site: Site) -> Tensor | None:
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
        transform = transform_of(distribution.support)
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
    free = example.new_empty(shape).uniform_(-_START_RADIUS, _START_RADIUS)
    return free if transform is None else transform(free)


def _unknowns(sites: dict[str, Site]) -> dict[str, Site]:
    return {name: site for name, site in sites.items() if not site["is_observed"]}


def _is_derived(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))


def _is_data(site: Site) -> bool:
    return site["is_observed"] and not _is_derived(site) and not site["infer"].get("is_auxiliary")


def _changing(trials: list[dict[str, Site]]) -> list[str]:
    """The sites whose presence, shape or support is not the same in all `trials`."""
    forms = [
        {name: (site["value"].shape, describe(site["fn"].support)) for name, site in each.items()} for each in trials
    ]
    names = {name: None for form in forms for name in form}
    return [name for name in names if any(form.get(name) != forms[0].get(name) for form in forms)]


def _check_data(sites: dict[str, Site], moving_bounds: list[str]) -> None:
    """Pyro's own validation is off, so data that their distribution cannot give are refused here, once."""
    for name, site in sites.items():
        if not _is_data(site) or name in moving_bounds:
            continue
        distribution = site["fn"]
        is_wrong = ~distribution.support.check(site["value"])
        for mask in (site["mask"], getattr(distribution, "_mask", None)):
            is_wrong = is_wrong if mask is None else is_wrong & mask
        if is_wrong.any():
            raise ValueError(
                f"the data of {name!r} have values outside its support, {distribution.support}; mend or mask them"
            )


def _check_unknowns(trials: list[dict[str, Site]]) -> None:
    """Bounds that follow another unknown would be frozen at one of their values, and give a wrong posterior."""
    if not _unknowns(trials[0]):
        raise ValueError("model has no unknowns: no pyro.sample statement without obs=")
    if changing := _changing([_unknowns(sites) for sites in trials]):
        raise ValueError(
            f"the bounds, shape or presence of {changing[0]!r} depend on another unknown; give it a fixed support, as "
            "by sampling a fraction and multiplying that by the bound"
        )
