"""Markov chain Monte Carlo, sequential Monte Carlo and annealing, with all chains in one tensor."""

from ._anneal import Annealed, anneal
from ._constraints import Ordered
from ._flip import SingleFlip
from ._gibbs import Gibbs
from ._hastings import MetropolisHastings
from ._hmc import HMC
from ._kernel import Info, Kernel, State
from ._metropolis import Metropolis
from ._nuts import NUTS
from ._posterior import WeightPosterior
from ._pyro import PyroPosterior, from_pyro
from ._quadratic import Quadratic
from ._sample import sample
from ._smc import Evidence, smc
from ._tempering import ParallelTempering
from ._trace import Trace

__all__ = [
    "HMC",
    "NUTS",
    "Annealed",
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
