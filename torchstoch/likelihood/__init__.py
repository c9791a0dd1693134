"""Partition functions and test log-likelihoods, in nats."""

from ._estimate import Estimate
from ._likelihood import log_likelihood
from ._partition import log_partition

__all__ = ["Estimate", "log_likelihood", "log_partition"]
