"""Markov chain Monte Carlo, sequential Monte Carlo and annealing, with all chains in one tensor."""

from ._annealing.anneal import Annealed, anneal
from ._core.angles import Circular
from ._core.constraints import Ordered
from ._core.kernel import Info, Kernel, State
from ._core.quadratic import Quadratic
from ._interop.modules import WeightPosterior
from ._interop.pyro import PyroPosterior, from_pyro
from ._kernels.flip import SingleFlip
from ._kernels.gibbs import Gibbs
from ._kernels.hastings import MetropolisHastings
from ._kernels.hmc import HMC
from ._kernels.metropolis import Metropolis
from ._kernels.nuts import NUTS
from ._kernels.tempering import ParallelTempering
from ._running.sample import sample
from ._running.trace import Trace
from ._smc.sampler import Evidence, smc

__all__ = [
    "HMC",
    "NUTS",
    "Annealed",
    "Circular",
    "Evidence",
    "Gibbs",
    "Info",
    "Kernel",
    "Metropolis",
    "MetropolisHastings",
    "Ordered",
    "ParallelTempering",
    "PyroPosterior",
    "Quadratic",
    "SingleFlip",
    "State",
    "Trace",
    "WeightPosterior",
    "anneal",
    "from_pyro",
    "sample",
    "smc",
]
