"""Gibbs sampling, with other kernels inside it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._checks import check_choice
from ._hastings import for_each_chain
from ._kernel import Info, Kernel, State, Tuning, accept, in_dtype_of
from ._positions import Position, apply, choose
from ._target import Target
from ._tempering import ParallelTempering


class Gibbs(Kernel):
    """Redraws one block after another, each given the newest values of the rest.

    Args:
        blocks: A dict, or a list of pairs, from each block to its update. In a dict state a block is a name or a
            tuple of names. In a tensor it is an index, a slice or a tuple of indices along the first dimension
            after the chains. An update is a kernel, or a conditional: a function from the whole position to the
            block's `torch.distributions` object, or to a draw from it.
        order: "fixed", or "random" for a new permutation at each step.

    Under tempering or annealing, a conditional that requires an argument `beta` must be that of the density to this
    power. One without serves as a proposal there, which is right but mixes less well.

    Example:
        >>> from torch.distributions import Normal
        >>> kernel = Gibbs({0: lambda x: Normal(0.8 * x[:, 1], 0.6), 1: lambda x: Normal(0.8 * x[:, 0], 0.6)})
    """

    def __init__(self, blocks: Mapping[Any, Any] | Iterable[tuple[Any, Any]], *, order: str = "fixed") -> None:
        check_choice("order", order, ("fixed", "random"))
        pairs = list(blocks.items() if isinstance(blocks, Mapping) else blocks if isinstance(blocks, Iterable) else [])
        if not pairs or not all(
            isinstance(pair, tuple) and len(pair) == 2 and (isinstance(pair[1], Kernel) or callable(pair[1]))
            for pair in pairs
        ):
            raise ValueError(f"blocks must map each block to a conditional or a kernel, got {blocks!r}")
        if any(isinstance(update, ParallelTempering) for _, update in pairs):
            raise ValueError(
                "blocks holds a ParallelTempering, whose hot copies need every block; wrap the whole Gibbs"
            )
        self.blocks = pairs
        self.order = order
        self._takes_beta = [callable(update) and _requires_beta(update) for _, update in pairs]

    def __repr__(self) -> str:
        shown = [(key, update if isinstance(update, Kernel) else "conditional") for key, update in self.blocks]
        return f"Gibbs({shown}, order={self.order!r})"

    def start_tuning(self, state: State) -> Tuning:
        _check_cover([key for key, _ in self.blocks], state.position)
        return {
            "blocks": [
                update.start_tuning(_block_state(state, key, {})) if isinstance(update, Kernel) else {}
                for key, update in self.blocks
            ]
        }

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        tunings = list(state.tuning["blocks"])
        infos = []
        count = len(self.blocks)
        drawn = None  # The position after draws from conditionals, whose density is not yet known.
        for index in torch.randperm(count, device="cpu").tolist() if self.order == "random" else range(count):
            key, update = self.blocks[index]
            if isinstance(update, Kernel):
                state = _settled(state, drawn)
                drawn = None
                block, info = update.step(_block_state(state, key, tunings[index]))
                state = replace(state, position=_put(state.position, key, block.position), log_prob=block.log_prob)
                tunings[index] = block.tuning
                infos.append(info)
            elif state.beta == 1 or self._takes_beta[index]:
                options = {"beta": state.beta} if self._takes_beta[index] else {}
                drawn = _redraw(state, state.position if drawn is None else drawn, key, partial(update, **options))
            else:
                state = _settled(state, drawn)
                drawn = None
                proposal = _redraw(state, state.position, key, update)
                log_prob = state.target(proposal, state.position)
                # The proposal's density is the target's own, so the Hastings term takes 1 off beta.
                moves, chances = accept(
                    ((state.beta - 1) * (log_prob - state.log_prob)).where(log_prob > -torch.inf, -torch.inf)
                )
                state = _moved(state, moves, proposal, log_prob)
                infos.append(Info(chances))
        state = replace(_settled(state, drawn), step=state.step + 1, tuning={"blocks": tunings})
        chances = torch.stack([info.acceptance for info in infos]).mean(0) if infos else torch.ones_like(state.log_prob)
        diverged = [info.diverged for info in infos if info.diverged is not None]
        return state, Info(chances, torch.stack(diverged).any(0) if diverged else None)


def _requires_beta(conditional: Callable[..., Any]) -> bool:
    """A `beta` with a default is the user's own constant, such as a prior's rate."""
    beta = inspect.signature(conditional).parameters.get("beta")
    return beta is not None and beta.default is beta.empty


def _moved(state: State, moves: Tensor, position: Position, log_prob: Tensor) -> State:
    return replace(
        state, position=choose(moves, position, state.position), log_prob=log_prob.where(moves, state.log_prob)
    )


def _settled(state: State, drawn: Position) -> State:
    """The state at `drawn`. A chain that its conditionals sent somewhere impossible stays, and counts as a fault."""
    if drawn is None:
        return state
    log_prob = state.target(drawn, state.position, must_be_possible=True)
    return _moved(state, log_prob > -torch.inf, drawn, log_prob)


def _get(position: Position, key: Any) -> Position:
    if isinstance(position, Mapping):
        return {name: position[name] for name in key} if isinstance(key, tuple) else position[key]
    return position[:, list(key) if isinstance(key, tuple) else key]


def _put(position: Position, key: Any, block: Position) -> Position:
    if isinstance(position, Mapping):
        return {**position, **(block if isinstance(key, tuple) else {key: block})}
    position = position.clone()
    position[:, list(key) if isinstance(key, tuple) else key] = block
    return position


def _redraw(state: State, position: Position, key: Any, conditional: Callable[[Position], Any]) -> Position:
    def draw(old: Tensor, answer: Any) -> Tensor:
        new = for_each_chain(answer, old).sample() if isinstance(answer, Distribution) else answer
        if not isinstance(new, Tensor) or new.shape != old.shape:
            found = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"the conditional of block {key!r} must give a law or a draw of shape {tuple(old.shape)}, got {found}"
            )
        return in_dtype_of(old, new, state)

    return _put(position, key, apply(draw, _get(position, key), conditional(position)))


class _BlockTarget(Target):
    """The density as a function of one block. In a tensor, the whole's constraint acts only by rejection."""

    def __init__(self, whole: Target, position: Position, key: Any) -> None:
        self.whole = whole
        self.position = position
        self.key = key
        names = {name: name for name in key} if isinstance(key, tuple) else {key: "x"} if isinstance(key, str) else {}
        self.constraints = {names[name]: each for name, each in whole.constraints.items() if name in names}

    def __call__(self, position: Position, fallback: Position, must_be_possible: bool = False) -> Tensor:
        return self.whole(_put(self.position, self.key, position), self.position, must_be_possible)

    def record_faults(self, mask: Tensor, position: Position) -> None:
        self.whole.record_faults(mask, _put(self.position, self.key, position))


def _block_state(state: State, key: Any, tuning: Tuning) -> State:
    """It has no cache, since the other blocks have moved."""
    target = _BlockTarget(state.target, state.position, key)
    return replace(state, target=target, position=_get(state.position, key), tuning=tuning, cache={})


def _check_cover(keys: list[Any], position: Position) -> None:
    everything: list[Any] = list(position) if isinstance(position, Mapping) else list(range(sum(position.shape[1:2])))
    members = [
        each
        for key in keys
        for each in (everything[key] if isinstance(key, slice) else key if isinstance(key, tuple) else [key])
    ]
    if set(members) != set(everything):
        unknown = [each for each in members if each not in everything]
        missing = sorted(set(everything) - set(members))
        problem = f"the state has no {unknown[:5]}" if unknown else f"{missing[:5]} would never move"
        raise ValueError(f"blocks must cover the state and no more, but {problem}")
