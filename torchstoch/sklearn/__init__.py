"""Estimators for scikit-learn's pipelines and searches. They need the extra `torchstoch[sklearn]`."""

from ._rbm import BernoulliRBM

__all__ = ["BernoulliRBM"]
