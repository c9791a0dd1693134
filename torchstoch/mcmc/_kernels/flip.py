"""Moves for binary states."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from .._core.kernel import Info, Kernel, State, Tuning, accept, refuse_chains
from .._core.positions import Position, choose, per_chain
from .._core.quadratic import Quadratic
from .._core.target import LogProb
from .metropolis import Metropolis


class SingleFlip(Kernel):
    """Redraws one random bit of each chain from its conditional, or for a `Quadratic` sweeps over all its variables.

    This is the default for a `Quadratic`, and for a tensor of bools.
    """

    def start_tuning(self, state: State) -> Tuning:
        if not isinstance(state.position, Tensor):
            raise ValueError("SingleFlip moves one tensor, and initial is a dict; make it a block of a Gibbs kernel")
        model = quadratic_of(state)
        low = -1 if model is not None and model.spins else 0
        if low and not state.position.dtype.is_signed:
            raise ValueError(f"initial has {state.position.dtype}, which cannot hold a spin of -1; use torch.int8")
        is_binary = (state.position == 1) | (state.position.long() == low) & (state.position == state.position.long())
        refuse_chains(~per_chain(is_binary).all(1), f"at values other than {low} and 1")
        return {}

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        if (model := quadratic_of(state)) is not None:
            spins = model._couplings.sweep(model._to_spins(state.position), state.beta)
            position = model._from_spins(spins, state.position)
            log_prob = model._couplings.values(spins)
            acceptance = torch.ones_like(log_prob)
        else:
            bits = per_chain(state.position)
            picks = torch.randint(bits.shape[1], (len(bits), 1), device=bits.device)
            position = bits.scatter(1, picks, (bits.gather(1, picks) == 0).to(bits.dtype)).view(state.position.shape)
            log_prob = state.target(position, state.position)
            moves, acceptance = accept(torch.nn.functional.logsigmoid(state.beta * (log_prob - state.log_prob)))
            position = choose(moves, position, state.position)
            log_prob = log_prob.where(moves, state.log_prob)
        return replace(state, position=position, log_prob=log_prob, step=state.step + 1), Info(acceptance)

    def _launches(self, state: State) -> Hashable:
        return ()


def quadratic_of(state: State) -> Quadratic | None:
    model = getattr(state.target, "log_prob", None)  # One block of a Gibbs kernel has none.
    return model if isinstance(model, Quadratic) and not state.target.constraints else None


def default_kernel(log_prob: LogProb, initial: Position) -> Kernel:
    is_binary = isinstance(log_prob, Quadratic) or (isinstance(initial, Tensor) and initial.dtype == torch.bool)
    return SingleFlip() if is_binary else Metropolis()
