"""The persistent chains of a stage's RBM."""

from typing import Any, Self

from torch import Tensor

from .._kernels.belief_nets.interface import Negatives, States
from .._modes.jumps import Jumps
from ._stages import Stage

_LEAST_ACCEPTANCE = 0.25  # A proposal that fits has over a third accepted.


class Chains:
    """This process's chains, kept as their `hidden` states. Those change in place, so a CUDA graph can hold them.

    While they `are_jumping`, each step offers each of them a jump to another mode.
    """

    def __init__(self, stage: Stage, hidden: States, are_jumping: bool) -> None:
        self.are_jumping = are_jumping
        self.backend = stage.backend
        self.hidden = hidden
        self.hidden_units = len(stage.weights[0].bias)
        self.jumps = Jumps(self.backend, self.hidden_units)

    def __len__(self) -> int:
        return len(self.hidden)

    def state_dict(self) -> dict[str, Any]:
        hidden = self.backend.to_tensor(self.hidden, self.hidden_units).bool().cpu()
        return {"hidden": hidden, "are_jumping": self.are_jumping, "jumps": self.jumps.state_dict()}

    @classmethod
    def read(cls, stage: Stage, state: dict[str, Any]) -> Self:
        chains = cls(stage, stage.backend.draw(state["hidden"]), state["are_jumping"])
        chains.jumps.load_state_dict(state["jumps"])
        return chains

    def advance(self, stage: Stage, sweeps: int) -> Negatives:
        negatives = stage.rbm.advance(self.hidden, sweeps)
        if negatives.hidden is not self.hidden:
            self.hidden[:] = negatives.hidden
        return negatives

    def jump(self, stage: Stage, visible: States) -> None:
        """Fit the proposal to these visible states of data, and offer each chain a jump."""
        machine = stage.rbm.machine
        self.jumps.follow(machine.up.sample(visible))
        self.hidden[:] = self.jumps.jump(machine, self.hidden)

    def end_refused_jumps(self) -> bool:
        """End the jumps if most are refused, as when many hidden units grow dependent, and say whether they just have.

        Chains that have all jumped to one mode and cannot return would push its weight down without end.
        """
        has_ended = self.are_jumping and self.backend.processes.mean(float(self.jumps.acceptance)) < _LEAST_ACCEPTANCE
        self.are_jumping &= not has_ended
        return has_ended

    def visible(self, stage: Stage) -> Tensor:
        """Draw the visible activities of the chains of all the processes, on the CPU."""
        return stage.gather(stage.rbm.machine.down.sample(self.hidden))

    def restart(self, stage: Stage, visible: Tensor) -> None:
        """Go on from this process's part of these activities."""
        processes = self.backend.processes
        own = self.backend.cast(visible[processes.rank :: processes.size])
        self.hidden[:] = stage.rbm.machine.up.sample(self.backend.states_of(own, stage.units))
