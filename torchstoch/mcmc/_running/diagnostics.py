"""Convergence diagnostics (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

Each takes float64 draws of shape (coordinates, chains, draws), and gives NaN for a coordinate that never changed.
"""

import math

import torch
from torch import Tensor

FEWEST_DRAWS = 4


def split(draws: Tensor) -> Tensor:
    """Each half of a chain as a chain, which shows a drift that all chains share."""
    half = draws.shape[-1] // 2
    return torch.cat([draws[..., :half], draws[..., draws.shape[-1] - half :]], 1)


def quantile(draws: Tensor, probabilities: list[float]) -> Tensor:
    """Of shape (coordinates, probabilities). `torch.quantile` refuses more than 16 million values."""
    ordered = draws.flatten(1).sort().values
    places = ordered.new_tensor(probabilities) * (ordered.shape[1] - 1)
    return ordered[:, places.floor().long()].lerp(ordered[:, places.ceil().long()], places.frac())


def _normal_scores(draws: Tensor) -> Tensor:
    """Ties, which every rejection makes, share their mean rank."""
    ordered, order = draws.flatten(1).sort()
    ranks = (torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) + 1).double() / 2
    scores = torch.special.ndtri((ranks - 3 / 8) / (ordered.shape[1] + 1 / 4))
    return torch.empty_like(scores).scatter_(1, order, scores).view(draws.shape)


def rhat_from(means: Tensor, variances: Tensor, length: int) -> Tensor:
    """From each chain's mean and variance, of shape (coordinates, chains)."""
    return (1 - 1 / length + means.var(1) / variances.mean(1)).sqrt()


def plain_rhat(draws: Tensor) -> Tensor:
    return rhat_from(draws.mean(2), draws.var(2), draws.shape[2])


def quick_rhat(draws: Tensor) -> Tensor:
    """`rank_rhat` without the ranks. The distances from the mean show chains that agree on it and differ in spread."""
    halves = split(draws)
    return torch.fmax(plain_rhat(halves), plain_rhat((halves - halves.mean((1, 2), keepdim=True)).abs()))


def rank_rhat(draws: Tensor) -> Tensor:
    """The larger of split R-hat on the ranks, and on the ranks of the distances from the median."""
    halves = split(draws)
    distances = (halves - quantile(halves, [0.5])[..., None]).abs()
    return torch.fmax(plain_rhat(_normal_scores(halves)), plain_rhat(_normal_scores(distances)))


def nested_rhat(draws: Tensor, superchains: int) -> Tensor:
    """Margossian et al. 2024. It needs only one draw a chain."""
    groups = draws.unflatten(1, (superchains, -1))
    means = groups.mean(3)
    within = means.var(2) + (groups.var(3).mean(2) if groups.shape[3] > 1 else 0)
    return (1 + means.mean(2).var(1) / within.mean(1)).sqrt()


def mean_ess(draws: Tensor) -> Tensor:
    """The effective sample size for the mean, with autocorrelations cut by Geyer's initial monotone sequence."""
    halves = split(draws)
    chains, length = halves.shape[1:]
    means = halves.mean(2, keepdim=True)
    spectrum = torch.fft.rfft(halves - means, 2 * length)
    covariances = torch.fft.irfft((spectrum.real.square() + spectrum.imag.square()).mean(1))[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[:, :1] + means.var(1))
    correlations[:, 0] = 1

    even, odd = correlations[:, : 2 * max((length - 1) // 2, 1)].unflatten(1, (-1, 2)).unbind(2)
    pairs = even + odd
    counted = (pairs > 0).cumprod(1)
    counted[:, -1] = 0
    last_even, last_pair = (each.gather(1, counted.sum(1, keepdim=True))[:, 0] for each in (even, pairs))
    time = 2 * (pairs.cummin(1).values * counted).sum(1) - 1 + last_even * ((last_even > 0) | (last_pair >= 0))
    ess = chains * length / time.clamp(min=1 / math.log10(chains * length))
    return ess.where(halves.amax((1, 2)) > halves.amin((1, 2)), math.nan)


def bulk_ess(draws: Tensor) -> Tensor:
    halves = split(draws)  # With an odd length, the middle draw has no rank.
    return mean_ess(torch.cat(_normal_scores(halves).chunk(2, 1), 2))


def tail_ess(draws: Tensor) -> Tensor:
    """The smaller of those for the 5% and the 95% quantile."""
    low, high = quantile(draws, [0.05, 0.95]).T[..., None, None]
    return torch.fmin(mean_ess((draws <= low).double()), mean_ess((draws <= high).double()))
