"""Partition functions and test log-likelihoods, in nats."""

from ._estimate import Estimate
from ._estimators import log_likelihood, log_partition
from ._independent import independent_log_likelihood

__all__ = ["Estimate", "independent_log_likelihood", "log_likelihood", "log_partition"]
