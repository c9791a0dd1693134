"""Metropolis-Hastings jumps between the modes of an RBM. Nothing here reads from the device."""

import torch
from torch import Tensor

from .._kernels.belief_nets.interface import Backend, Machine, States
from .._units import BINARY
from .mixture import affinities

_COMPONENTS = 16
_DECAY = 0.7  # Of the proposal's memory at each batch. The weights move fast, so it must be short.
_SMOOTHING = 0.125  # Rows with each unit on, and as many with it off, that are added to each component.
_STARVED = 0.05  # A component with less than this fraction of an even share is used to cover something else.
_ACCEPTANCE_WEIGHT = 0.05
_LEAST_AFFINITY = -60.0  # Below the best one. Smaller weights would be subnormal, which is slow.


class Jumps:
    """Proposes hidden states that do not depend on a chain's own, and accepts them with the visible layer summed out.

    The proposal is a mixture of independent bits, which online EM fits to the hidden states of the data. Given a
    cluster, hidden units are far closer to independent than visible ones, and so it is accepted far more often than a
    mixture of visible units. However it fits, a jump leaves P(h) as it is.

    Attributes:
        counts: The recent rows in each component, of shape (components,).
        sums: The sum of their hidden states, of shape (components, hidden units).
        acceptance: The recent fraction of the jumps that were accepted, with no dimensions.
    """

    def __init__(self, backend: Backend, hidden_units: int) -> None:
        self.backend = backend
        self.counts = torch.zeros(_COMPONENTS, device=backend.device, dtype=backend.dtype)
        self.sums = self.counts.new_zeros(_COMPONENTS, hidden_units)
        self.acceptance = self.counts.new_ones(())
        self._indices = torch.arange(_COMPONENTS, device=backend.device)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("counts", "sums", "acceptance")}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            getattr(self, name).copy_(value)

    def _tensor(self, hidden: States) -> Tensor:
        return self.backend.to_tensor(hidden, self.sums.shape[1])

    def _fields(self) -> Tensor:
        off = (self.counts[:, None] - self.sums).clamp(min=0)
        return ((self.sums + _SMOOTHING) / (off + _SMOOTHING)).log()

    def _log_joint(self, hidden: Tensor, fields: Tensor) -> Tensor:
        """Return log q(h, component), up to a constant, of shape (rows, components)."""
        return affinities(hidden, fields, BINARY) + (self.counts + _SMOOTHING).log()

    def follow(self, hidden: States) -> None:
        """Move the proposal toward these hidden states of data. All processes keep the same one."""
        bits = self._tensor(hidden)
        with torch.autocast(bits.device.type, enabled=False):
            log_joint = self._log_joint(bits, self._fields())
            best = log_joint.amax(1, keepdim=True)
            responsibilities = (log_joint - best).clamp(min=_LEAST_AFFINITY).softmax(1)

            # The weakest component starts again at the row that is covered worst, so no cluster stays left out.
            is_starved = (self._indices == self.counts.argmin()) & (self.counts <= _STARVED * self.counts.mean())
            is_worst = torch.zeros_like(best).scatter_(0, best.argmin(0, keepdim=True), 1.0)
            responsibilities = torch.where(is_starved, is_worst, responsibilities)
            counts = responsibilities.sum(0)
            sums = responsibilities.T @ bits
        self.backend.processes.add(counts, sums)
        memory = _DECAY * ~is_starved
        self.counts.mul_(memory).add_(counts)
        self.sums.mul_(memory[:, None]).add_(sums)

    def jump(self, machine: Machine, hidden: States) -> States:
        """Return the hidden states after one proposal for each chain."""
        backend = self.backend
        chains = len(hidden)
        fields = self._fields()
        choices, thresholds = backend.uniform(2 * chains).view(2, chains)
        cumulative = (self.counts + _SMOOTHING).cumsum(0)
        components = torch.searchsorted(cumulative[:-1], choices * cumulative[-1])
        both = backend.join([hidden, backend.draw(fields.sigmoid(), components)])
        bits = self._tensor(both)
        with torch.autocast(bits.device.type, enabled=False):
            log_joint = self._log_joint(bits, fields)
        best = log_joint.amax(1, keepdim=True)
        log_proposal = best[:, 0] + (log_joint - best).clamp(min=_LEAST_AFFINITY).exp().sum(1).log()
        current, proposed = (-machine.hidden_free_energy(both) - log_proposal).view(2, chains)
        is_accepted = thresholds.log() < proposed - current
        self.acceptance.lerp_(is_accepted.to(self.acceptance).mean(), _ACCEPTANCE_WEIGHT)
        return backend.draw(torch.where(is_accepted[:, None], bits[chains:], bits[:chains]))
