"""Estimators for scikit-learn's pipelines and searches. They need the extra `torchstoch[sklearn]`."""

from ._linear import LinearSVC, LogisticRegression, Ridge
from ._rbm import BernoulliRBM

__all__ = ["BernoulliRBM", "LinearSVC", "LogisticRegression", "Ridge"]
