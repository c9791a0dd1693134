"""A Pyro model as a target. Pyro is imported only when one is given."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from ..._checks import check_count
from ..._seeds import private_rng, resolve_seed
from .._core.batching import over_chains
from .._core.constraints import is_real, satisfies
from .._core.kernel import State
from .._core.positions import apply, choose, first, per_chain, take
from .._core.space import Space
from .._core.target import Target, without_validation
from .._dynamics.integrator import Dynamics
from .masks import (
    Site,
    counted_entries,
    log_pseudo_prior,
    unmasked_places,
    with_masked_entries_filled,
    with_pseudo_prior_draws,
)
from .sites import (
    START_RADIUS,
    changing,
    check_data,
    check_unknowns,
    is_data,
    is_deterministic,
    is_reparametrised,
    random_start,
    support_of,
    unknowns_of,
    with_values,
)
from .validation import argument_checks, is_in_image

Values = dict[str, Tensor]

_START_TRIES = 100
_SUPPORT_TRIALS = 8


def from_pyro(model: Callable[..., Any], *args: Any, **kwargs: Any) -> "PyroPosterior":
    """Return the posterior of a Pyro model, for `sample`, `smc` and `anneal`. It needs the extra `torchstoch[pyro]`.

    The unknowns must be continuous, and the same in each run of the model, as must their bounds. A `pyro.param` keeps
    its present value. The sites of `pyro.deterministic`, and those that `poutine.reparam` replaces, are *derived*.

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
            trials = [self._sites(with_values(model, random_start)) for _ in range(_SUPPORT_TRIALS)]
        check_unknowns(trials)
        self._moving_bounds = changing(
            [{name: site for name, site in each.items() if is_data(site)} for each in trials]
        )
        unknowns = unknowns_of(trials[0])
        self._example: Values = {name: site["value"].detach()[None] for name, site in unknowns.items()}
        self._supports = {name: support_of(site) for name, site in unknowns.items()}
        self.constraints: dict[str, Constraint] = {
            name: each for name, each in self._supports.items() if not is_real(each)
        }
        self.observed: Values = {name: site["value"] for name, site in trials[0].items() if is_data(site)}
        check_data(trials[0], self._moving_bounds)
        self._reparametrised = [name for name, site in trials[0].items() if is_reparametrised(site)]
        self._unused = self._unused_entries(trials)
        places = {name: unmasked_places([sites[name] for sites in trials if name in sites]) for name in self.observed}
        self._unmasked = {name: each for name, each in places.items() if each is not None}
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

        A site with a mask gives only the observations that count, in one dimension.

        Args:
            values: The chains of each unknown.
        """
        return self._over_chains(self._pointwise_at, values)

    def predict(self, values: Values) -> Values:
        """Return new data for each observed site, and the value of each derived one, of shape (chains, ...).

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
                free = choose(is_sound, free, START_RADIUS * (2 * torch.rand_like(free) - 1))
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
            values = {name: site["value"] for name, site in unknowns_of(self._sites(self._model)).items()}
            for name, is_unused in self._unused.items():
                values[name] = with_pseudo_prior_draws(values[name], self._supports[name], is_unused)
            return values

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

    def _unused_entries(self, trials: list[dict[str, Site]]) -> dict[str, Tensor]:
        """The masked entries of the unknowns on which nothing depends, as `obs_mask` leaves where there are data."""
        points = [{name: site["value"] for name, site in unknowns_of(sites).items()} for sites in trials]
        unused = {}
        for name, site in unknowns_of(trials[0]).items():
            counted = counted_entries(site)
            if counted is None or counted.all() or counted.shape != site["value"].shape:
                continue
            pairs = [(one, one | {name: one[name].where(counted, other[name])}) for one, other in pairwise(points)]
            totals = torch.stack([self._total(point, lambda site: True) for pair in pairs for point in pair])
            if totals[::2].allclose(totals[1::2], rtol=0, atol=0, equal_nan=True):
                unused[name] = ~counted
        return unused

    def _terms(self, point: Values, is_wanted: Callable[[Site], bool]) -> Values:
        sites = self._sites(with_values(self._model, lambda site: point.get(site["name"])))
        return {
            name: self._term(site) for name, site in sites.items() if is_wanted(site) and not is_deterministic(site)
        }

    def _term(self, site: Site) -> Tensor:
        value = with_masked_entries_filled(site)
        with without_validation():
            term = site["fn"].log_prob(value)
        if site["name"] in self._moving_bounds:
            term = term.where(site["fn"].support.check(value), -math.inf)
        if (is_reached := is_in_image(site["fn"], value)) is not None:
            term = term.where(is_reached, -math.inf)
        for is_valid in argument_checks(site["fn"]):  # NaN makes it a fault, which is counted and reported.
            term = term.where(is_valid, math.nan)
        return self._pyro.distributions.util.scale_and_mask(term, site["scale"], site["mask"])

    def _total(self, point: Values, is_wanted: Callable[[Site], bool]) -> Tensor:
        return sum((term.sum() for term in self._terms(point, is_wanted).values()), first(point).new_zeros(()))

    def _pseudo_prior_at(self, point: Values) -> Tensor | int:
        return sum(log_pseudo_prior(point[name], self._supports[name], mask) for name, mask in self._unused.items())

    def _is_of_prior(self, site: Site) -> bool:
        """A reparametrised site may carry a Jacobian."""
        return site["name"] in self._example or site["name"] in self._reparametrised

    def _joint_at(self, point: Values) -> Tensor:
        return self._total(point, lambda site: True) + self._pseudo_prior_at(point)

    def _prior_at(self, point: Values) -> Tensor:
        return self._total(point, self._is_of_prior) + self._pseudo_prior_at(point)

    def _likelihood_at(self, point: Values) -> Tensor:
        return self._total(point, lambda site: not self._is_of_prior(site))

    def _pointwise_at(self, point: Values) -> Values:
        terms = self._terms(point, lambda site: site["name"] in self.observed)
        return terms | {name: terms[name].flatten()[places] for name, places in self._unmasked.items()}

    def _reparametrised_at(self, point: Values) -> Values:
        sites = self._sites(with_values(self._model, lambda site: point.get(site["name"])))
        return {name: sites[name]["value"] for name in self._reparametrised}

    def _prediction_at(self, point: Values) -> Values:
        def redraw(site: Site) -> Tensor | None:
            if site["name"] not in self.observed:
                return point.get(site["name"])
            distribution = site["fn"]  # Without a plate, one distribution can serve many observations.
            batch = site["value"].shape[: site["value"].ndim - len(distribution.event_shape)]
            return distribution.expand(torch.broadcast_shapes(distribution.batch_shape, batch)).sample()

        sites = self._sites(with_values(self._model, redraw))
        wanted = {*self.observed, *self._reparametrised}
        return {name: site["value"] for name, site in sites.items() if name in wanted or is_deterministic(site)}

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


def derived_posterior(log_prob: Any) -> Callable[[Values], Values] | None:
    """The function that gives the unknowns which `poutine.reparam` has replaced, if `log_prob` is such a Pyro model."""
    if isinstance(log_prob, PyroPosterior) and log_prob._reparametrised:
        return partial(log_prob._over_chains, log_prob._reparametrised_at)
    return None
