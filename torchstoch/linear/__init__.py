"""SVMs, regressions and low-rank models on very many examples."""

from ._low_rank.fit import low_rank
from ._models import least_squares, logistic, svm
from ._solutions.modules import LowRank
from ._solutions.solution import Solution
from ._solvers.methods import SAGA, SGD, SVRG, AllReduce

__all__ = ["SAGA", "SGD", "SVRG", "AllReduce", "LowRank", "Solution", "least_squares", "logistic", "low_rank", "svm"]
