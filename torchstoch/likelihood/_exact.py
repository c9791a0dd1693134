"""log Z as a finite sum."""

import torch
from tqdm.auto import tqdm

from ..nn import RBM

AUTOMATIC_UNITS = 20
MOST_UNITS = 30
_CHUNK_ENTRIES = 2**17  # Small enough to stay in cache.


def summed_units(rbm: RBM) -> int:
    """The size of the smaller binary layer."""
    return min(rbm.sizes) if rbm._units.kind == "binary" else rbm.n_hidden


def exact_log_partition(rbm: RBM, progress: bool) -> float:
    """Sum over every state of the smaller binary layer, in float64."""
    weight, listed_bias, summed_bias = (x.detach().double() for x in (rbm.weight, rbm.hidden_bias, rbm.visible_bias))
    if (units := summed_units(rbm)) < rbm.n_hidden:
        weight, listed_bias, summed_bias = weight.T, summed_bias, listed_bias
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
    for code in tqdm(range(0, 2**units, 2**low), "exact log Z", delay=1, leave=False, disable=not progress):
        high = (code >> positions & 1).double()
        terms = low_terms + high @ listed_bias + rbm._units.log_normalizer(low_fields + high @ weight).sum(1)
        log_z = log_z.logaddexp(terms.logsumexp(0))
    return float(log_z)
