"""Markov chain Monte Carlo and annealing, with all chains in one tensor."""

from ._anneal import Annealed, anneal
from ._flip import SingleFlip
from ._gibbs import Gibbs
from ._hastings import MetropolisHastings
from ._hmc import HMC
from ._kernel import Info, Kernel, State
from ._metropolis import Metropolis
from ._posterior import WeightPosterior
from ._quadratic import Quadratic
from ._sample import sample
from ._tempering import ParallelTempering
from ._trace import Trace

__all__ = [
    "HMC",
    "Annealed",
    "Gibbs",
    "Info",
    "Kernel",
    "Metropolis",
    "MetropolisHastings",
    "ParallelTempering",
    "Quadratic",
    "SingleFlip",
    "State",
    "Trace",
    "WeightPosterior",
    "anneal",
    "sample",
]
