"""Where the modes of an RBM are: where its data was, and wherever else chains find mass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.belief_nets.interface import States
from .annealing import Annealer, Base, Particles
from .clusters import soften
from .mixture import Mixture, partition

_FAR_FIELD = 10.0
_SCOUT_SWEEPS = 100
_SETTLING_SWEEPS = 10
_CLONES = 8  # Of each scout, from whose spread the width of its mode is seen.
_PILOT_CHAINS = 4  # For each component.
_NEGLIGIBLE = 0.002  # A mode that scouts have found is dropped if it has less of the mass.
_LEAST_KNOWN_SHARE = 0.25  # Of the chains, that start where the data was.


class _Effort(NamedTuple):
    scouts: int
    components: int


_WITH_SUMMARY = _Effort(scouts=64, components=8)
_WITHOUT_SUMMARY = _Effort(scouts=384, components=32)


class Survey(NamedTuple):
    """A `base` that covers the modes, and a test of which states `are_astray`, far from the model's data."""

    base: Base
    are_astray: Callable[[States], Tensor]

    def is_mostly_astray(self, particles: Particles) -> bool:
        """This goes by where the chains end. One that starts far from the data may well come back to it."""
        return bool(particles.log_weights.softmax(0)[self.are_astray(particles.visible)].sum() > 0.5)


def survey(annealer: Annealer, summary: Mixture | None, steps: int) -> Survey:
    """Add to the `summary` of the model's data the modes that scouts find, as AIS of so many `steps` weighs them."""
    backend = annealer.backend
    effort = _WITHOUT_SUMMARY if summary is None else _WITH_SUMMARY
    scouts = annealer.gibbs(_scattered(annealer, effort.scouts, min(steps, _SCOUT_SWEEPS)), min(steps, _SCOUT_SWEEPS))
    if summary is None:
        found = _base_around(annealer, scouts, effort.components)
        shares = _weigh(annealer, found, steps)
        return Survey(_without_negligible(Base(found.fields, (found.shares + shares) / 2), shares), _none_astray)

    known = Base.of(summary, annealer.units, backend)
    typical = annealer.gibbs(annealer.draw_from(known, 2 * effort.scouts)[0], _SETTLING_SWEEPS)
    least_coverage = _coverage(annealer, typical, known).min()

    def are_astray(visible: States) -> Tensor:
        return _coverage(annealer, visible, known) < least_coverage

    is_astray = are_astray(scouts)
    if not is_astray.any():
        return Survey(known, are_astray)
    found = _base_around(annealer, backend.take(scouts, is_astray.nonzero()[:, 0]), effort.components)
    fields = torch.cat([known.fields, found.fields])
    shares = _weigh(annealer, Base(fields, torch.full_like(fields[:, 0], 1 / len(fields))), steps)[len(known.fields) :]
    known_share = max(1 - float(shares.sum()), _LEAST_KNOWN_SHARE)
    base = Base(fields, torch.cat([known.shares * known_share, shares]))
    return Survey(_without_negligible(base, torch.cat([torch.ones_like(known.shares), shares])), are_astray)


def _none_astray(visible: States) -> Tensor:
    return torch.zeros(len(visible), dtype=torch.bool, device="cpu")


def _scattered(annealer: Annealer, count: int, sweeps: int) -> States:
    """Return starts of three kinds: from hidden states of every density, from extremes, and cooled from noise."""
    backend = annealer.backend
    bias = annealer.weights.input_bias
    assert bias is not None
    densities = torch.logspace(0, 1, count // 2, base=annealer.hidden_units, device="cpu") / (annealer.hidden_units + 1)
    from_hidden = annealer.machine.down.sample(backend.draw(densities[:, None].expand(-1, annealer.hidden_units)))
    extremes = torch.stack([bias, -bias, *(torch.full_like(bias, field) for field in (-_FAR_FIELD, 0, _FAR_FIELD))])
    from_extremes, _ = annealer.draw_from(Base(extremes, torch.ones_like(extremes[:, 0])), count // 4)
    noise = Base(torch.stack([bias, torch.zeros_like(bias)]), bias.new_full((2,), 0.5))
    return backend.join([from_hidden, from_extremes, annealer.forward(noise, count // 4, sweeps).visible])


def _coverage(annealer: Annealer, visible: States, base: Base) -> Tensor:
    """Return the log-likelihood of each state under the component that suits it best."""
    activities = annealer.activities(visible)
    log_base = (torch.zeros_like(activities) + annealer.units.log_base(activities)).sum(1)
    return annealer.affinities(visible, base).amax(1) + log_base.cpu()


def _base_around(annealer: Annealer, scouts: States, components: int) -> Base:
    backend = annealer.backend
    activities = annealer.activities(annealer.gibbs(backend.repeat(scouts, _CLONES), _SETTLING_SWEEPS)).cpu()
    units = annealer.units.frozen(Tensor.cpu)
    with torch.autocast("cpu", enabled=False):
        labels = partition(activities, units, min(components, len(scouts)), _CLONES // 2, backend.cpu_generator())
        mixture = soften(Mixture.of(activities, labels), activities.mean(0))
    return Base.of(mixture, annealer.units, backend)


def _weigh(annealer: Annealer, base: Base, steps: int) -> Tensor:
    """Return the model's share at each component."""
    even = Base(base.fields, torch.full_like(base.shares, 1 / len(base.shares)))
    particles = annealer.forward(even, _PILOT_CHAINS * len(base.shares), steps, "looking for modes")
    return annealer.backend.cast(particles.log_shares.exp())


def _without_negligible(base: Base, masses: Tensor) -> Base:
    is_kept = masses > _NEGLIGIBLE
    return Base(base.fields[is_kept], base.shares[is_kept] / base.shares[is_kept].sum())
