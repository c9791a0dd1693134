"""log Z as a finite sum."""

import torch

from .._precision import precise
from .._progress import Bar
from .._units import BINARY
from ..nn import RBM

AUTOMATIC_UNITS = 20
MOST_UNITS = 30
_CHUNK_ENTRIES = 2**17  # Small enough to stay in cache.


def summed_units(rbm: RBM) -> int:
    """Return the size of the smaller binary layer."""
    width, hidden = rbm._widths()
    return int(min(rbm._units.binary_digits(width), hidden))


def exact_log_partition(rbm: RBM, progress: bool) -> float:
    """Sum over every state of the smaller binary layer, in float64."""
    weight = precise(rbm.weight.detach())
    listed_bias = precise(rbm.hidden_bias.detach())
    summed_bias = precise(rbm.visible_bias.detach())
    summed = rbm._units.frozen(precise)
    units = summed_units(rbm)
    if units < rbm.n_hidden:
        weight = weight.T
        listed_bias, summed_bias = summed_bias, listed_bias
        summed = BINARY
    if units > MOST_UNITS:
        raise ValueError(
            f"method='exact' needs a layer of at most {MOST_UNITS} units, and the smaller has {units}; use method='ais'"
        )

    # The states of the low units are tabulated once, and the high units shift the whole table.
    low = min(units, max(1, _CHUNK_ENTRIES // len(summed_bias)).bit_length() - 1)
    positions = torch.arange(units, device=weight.device)
    table = (torch.arange(2**low, device=weight.device)[:, None] >> positions & 1).double()
    low_fields = table @ weight + summed_bias
    low_terms = table @ listed_bias
    log_z = weight.new_tensor(-torch.inf)
    for code in Bar(range(0, 2**units, 2**low), "exact log Z", delay=1, leave=False, disable=not progress):
        high = (code >> positions & 1).double()
        terms = low_terms + high @ listed_bias + summed.log_normalizer(low_fields + high @ weight).sum(1)
        log_z = log_z.logaddexp(terms.logsumexp(0))
    return float(log_z)
