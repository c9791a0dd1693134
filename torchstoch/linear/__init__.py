"""SVMs, regressions and low-rank models on very many examples."""

from ._low_rank import low_rank
from ._methods import SAGA, SGD, SVRG, AllReduce
from ._models import least_squares, logistic, svm
from ._modules import LowRank
from ._solution import Solution

__all__ = ["SAGA", "SGD", "SVRG", "AllReduce", "LowRank", "Solution", "least_squares", "logistic", "low_rank", "svm"]
