"""How the attributes of an object in an old pickle become those of its class today."""

from collections.abc import Callable
from typing import Any

Attributes = dict[str, Any]


def adding(**defaults: Any) -> Callable[[Attributes], Attributes]:
    """Return the upgrade that gives an object those of the `defaults` that it lacks."""
    return lambda attributes: defaults | attributes


# By the old path of a class that has a row in `MOVED`. Several releases may share a path, so an upgrade must leave
# alone what is up to date.
UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "mcmc._hmc:HMC": adding(compile=False),
    "mcmc._tempering:ParallelTempering": adding(_tunes_count=False, _tunes_spacing=False),
    "mcmc._trace:Trace": adding(gradients=0, warmup_gradients=0, _constrained=(), _kernel_problems=()),
}
