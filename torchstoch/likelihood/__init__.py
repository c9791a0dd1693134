"""Partition functions and test log-likelihoods, in nats."""

from ._estimate import Estimate
from ._estimators import log_likelihood, log_partition

__all__ = ["Estimate", "log_likelihood", "log_partition"]
