"""How the attributes of an object in an old pickle become those of its class today."""

from collections.abc import Callable
from typing import Any

Attributes = dict[str, Any]


def adding(**defaults: Any) -> Callable[[Attributes], Attributes]:
    """Return the upgrade that gives an object those of the `defaults` that it lacks."""
    return lambda attributes: defaults | attributes


def _rename_targets(attributes: Attributes) -> Attributes:
    return {"rows" if name == "targets" else name: value for name, value in attributes.items()}


# By the old path of a class that has a row in `MOVED`. Several releases may share a path, so an upgrade must leave
# alone what is up to date.
UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "linear._drift:Drift": _rename_targets,
    "mcmc._hmc:HMC": adding(compile=False),
    "mcmc._record:Record": lambda attributes: {"resultants": {}} | attributes,
    "mcmc._tempering:ParallelTempering": adding(_tunes_count=False, _tunes_spacing=False),
    "mcmc._trace:Trace": adding(gradients=0, warmup_gradients=0, _constrained=(), _kernel_problems=(), _derive=None),
}
