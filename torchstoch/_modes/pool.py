"""Moves between modes for chains whose known values are clamped. Nothing here reads from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._kernels.belief_nets.interface import Backend, States
from .._units import Units

SWEEPS_BETWEEN_CHOICES = 10
_LEAST_LOG_WEIGHT = -60.0  # Below the best one. Smaller weights would be subnormal, which is slow.


class Pool:
    """Hidden states drawn from a model with nothing clamped, among which a clamped chain may choose.

    When most of a row is missing, the filled values outvote the known ones, and Gibbs sampling stays in the mode where
    it began. A chain that picks among its own state and the pool's, in proportion to P(known values | hidden state),
    has the gaps summed out. With a fresh pool that leaves its posterior as it is (iterated importance resampling,
    Andrieu, Doucet and Holenstein 2010), and is accepted most often just where Gibbs sampling is slowest. A pool that
    is used again offers the same draws, so it cannot bring a chain to a mode too rare to be among them.

    Args:
        backend: That of the states.
        units: The kind of the visible units.
        fields_of: From hidden activities to the fields of the visible units.
        hidden: The draws, of shape (groups, draws, hidden units). The rows are cut into as many equal runs, and each
            run chooses within its own group.

    Attributes:
        acceptance: The fraction of the rows that left their own state at the latest choice, with no dimensions.
    """

    def __init__(self, backend: Backend, units: Units, fields_of: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        self.backend = backend
        self.units = units.frozen(backend.cast)
        self.fields_of = fields_of
        self.hidden = hidden
        self.acceptance = hidden.new_zeros(())
        self._fields, self._normalizers = self._law(hidden)

    def _law(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(hidden.device.type, enabled=False):
            fields = self.backend.cast(self.fields_of(hidden))
        return fields, self.units.log_normalizer(fields)

    def redraw(self, hidden: States, data: States, known: States) -> States:
        """Return the `hidden` states of rows after one choice each. Only the `known` part of their `data` is read."""
        backend = self.backend
        groups, draws, hidden_units = self.hidden.shape
        width = self._fields.shape[2]
        own = backend.to_tensor(hidden, hidden_units).unflatten(0, (groups, -1))
        is_known = backend.to_tensor(known, width).unflatten(0, (groups, -1))
        statistics = self.units.statistic(backend.to_tensor(data, width)).view_as(is_known) * is_known
        fields, normalizers = self._law(own)
        of_own = (statistics * fields - is_known * normalizers).sum(2, keepdim=True)
        with torch.autocast(own.device.type, enabled=False):
            of_pool = statistics @ self._fields.mT - is_known @ self._normalizers.mT
        log_weights = torch.cat([of_pool, of_own], 2)
        cumulative = (log_weights - log_weights.amax(2, keepdim=True)).clamp(min=_LEAST_LOG_WEIGHT).exp().cumsum(2)
        thresholds = backend.uniform(len(hidden)).view(groups, -1, 1) * cumulative[..., -1:]
        choices = (cumulative[..., :-1] < thresholds).sum(2, keepdim=True)
        stays = choices == draws
        self.acceptance = (~stays).to(own).mean()
        chosen = self.hidden.gather(1, choices.clamp(max=draws - 1).expand_as(own))
        return backend.draw(own.where(stays, chosen).flatten(0, 1))
