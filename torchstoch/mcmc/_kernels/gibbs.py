"""Gibbs sampling, with other kernels inside it."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..._checks import check_choice
from .._core.kernel import Info, Kernel, State, TrajectoryInfo, Tuning, accept, in_dtype_of, statistics_of
from .._core.positions import Position, apply, choose
from .._core.target import Target
from .hastings import for_each_chain
from .tempering import ParallelTempering


class Gibbs(Kernel):
    """Redraws one block after another, each given the newest values of the rest.

    Args:
        blocks: A dict, or a list of pairs, from each block to its update. In a dict state a block is a name or a
            tuple of names. In a tensor it is an index, a slice or a tuple of indices along the first dimension
            after the chains. An update is a kernel, or a conditional: a function from the whole position to the
            block's `torch.distributions` object, or to a draw from it.
        order: "fixed", or "random" for a new permutation at each step.

    Under tempering or annealing, a conditional that requires an argument `beta` must be that of the density to this
    power. One without serves as a proposal there, which is right but mixes less well. Under `smc`, every
    conditional requires `beta`, which there is the power of the likelihood alone.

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
        if any(getattr(update, "compile", False) is True for _, update in pairs):
            raise ValueError("blocks holds a kernel with compile=True, but a block's density changes at every step")
        self.blocks = pairs
        self.order = order
        self._takes_beta = [callable(update) and _requires_beta(update) for _, update in pairs]

    def __repr__(self) -> str:
        shown = [(key, update if isinstance(update, Kernel) else "conditional") for key, update in self.blocks]
        return f"Gibbs({shown}, order={self.order!r})"

    def settings(self) -> dict[str, Any]:
        """The order, and each block with its kernel. Conditionals, like the density, cannot be compared."""
        settings = super().settings() | {"number of blocks": len(self.blocks)}
        for index, (key, update) in enumerate(self.blocks):
            settings[f"block {index}"] = str(key)
            settings[f"update {index}"] = update if isinstance(update, Kernel) else "conditional"
        return settings

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`, which is refused unless the blocks cover it."""
        _check_cover([key for key, _ in self.blocks], state.position)
        return {
            "blocks": [
                update.start_tuning(_block_state(state, key, {})) if isinstance(update, Kernel) else {}
                for key, update in self.blocks
            ]
        }

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        """Update every block of `state` once, and return the new state with a report on all blocks."""
        tunings = list(state.tuning["blocks"])
        infos = []
        count = len(self.blocks)
        drawn = None  # The position after draws from conditionals, whose density is not yet known.
        for index in torch.randperm(count, device="cpu").tolist() if self.order == "random" else range(count):
            key, update = self.blocks[index]
            if not isinstance(update, Kernel) and (state.beta == 1 or self._takes_beta[index]):
                options = {"beta": state.beta} if self._takes_beta[index] else {}
                drawn = _redraw(state, state.position if drawn is None else drawn, key, partial(update, **options))
                continue
            state = _settled(state, drawn)
            drawn = None
            if isinstance(update, Kernel):
                block, info = update.step(_block_state(state, key, tunings[index]))
                state = replace(state, position=_put(state.position, key, block.position), log_prob=block.log_prob)
                tunings[index] = block.tuning
            else:
                state, info = _propose(state, key, update)
            infos.append(info)
        state = replace(_settled(state, drawn), step=state.step + 1, tuning={"blocks": tunings})
        return state, _report(infos, state)

    def _free_parts(self, state: State) -> set[str]:
        keys = [key for key, update in self.blocks if isinstance(update, Kernel) and update._moves_freely]
        names = {name for key in keys for name in (key if isinstance(key, tuple) else [key]) if isinstance(name, str)}
        return names & state.target.constraints.keys()

    def _launches(self, state: State) -> Hashable:
        keys = [
            update._launch_key(replace(state, tuning=tuning)) if isinstance(update, Kernel) else ()
            for (_, update), tuning in zip(self.blocks, state.tuning["blocks"], strict=True)
        ]
        return None if self.order == "random" or None in keys else tuple(keys)

    def _fit_to_population(self, state: State) -> Tuning:
        return {
            "blocks": [
                update._fit_to_population(_block_state(state, key, tuning)) if isinstance(update, Kernel) else tuning
                for (key, update), tuning in zip(self.blocks, state.tuning["blocks"], strict=True)
            ]
        }

    def _take_chains(self, tuning: Tuning, sources: Tensor) -> Tuning:
        return {
            "blocks": [
                update._take_chains(own, sources) if isinstance(update, Kernel) else own
                for (_, update), own in zip(self.blocks, tuning["blocks"], strict=True)
            ]
        }

    def _for_likelihood_power(self, beta: float) -> Kernel:
        blocks: list[tuple[Any, Any]] = []
        for (key, update), takes_beta in zip(self.blocks, self._takes_beta, strict=True):
            if isinstance(update, Kernel):
                blocks.append((key, update._for_likelihood_power(beta)))
            elif takes_beta:
                blocks.append((key, partial(update, beta=beta)))
            else:
                raise ValueError(
                    f"under smc, the conditional of block {key!r} must take an argument beta, and be that of the prior "
                    "times the likelihood to the power beta; add it, or give the block a kernel"
                )
        return Gibbs(blocks, order=self.order)


def _propose(state: State, key: Any, conditional: Callable[[Position], Any]) -> tuple[State, Info]:
    """Use a conditional of the density itself as a proposal for the tempered density."""
    proposal = _redraw(state, state.position, key, conditional)
    log_prob = state.target(proposal, state.position)
    # The proposal's density is the target's own, so the Hastings term takes 1 off beta.
    log_ratio = (state.beta - 1) * (log_prob - state.log_prob)
    moves, acceptance = accept(log_ratio.where(log_prob > -torch.inf, -torch.inf))
    return _moved(state, moves, proposal, log_prob), Info(acceptance)


def _report(infos: list[Info], state: State) -> Info:
    """One report for the blocks that can reject: their mean acceptance, any divergence, and all their gradients."""
    if not infos:
        return Info(torch.ones_like(state.log_prob))
    diverged = [info.diverged for info in infos if info.diverged is not None]
    gradients = [statistics_of(info)["n_steps"] for info in infos if "n_steps" in statistics_of(info)]
    return TrajectoryInfo.of(
        torch.stack([info.acceptance for info in infos]).mean(0),
        torch.stack(diverged).any(0) if diverged else None,
        {"n_steps": torch.stack(gradients).sum(0)} if gradients else {},
    )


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


@cache
def _index(key: tuple[int, ...], device: torch.device) -> Tensor:
    """A list would be copied to the device at each step, which waits for it, and which no graph can hold."""
    with torch.inference_mode(False):
        return torch.tensor(key, device=device)


def _get(position: Position, key: Any) -> Position:
    if isinstance(position, Mapping):
        return {name: position[name] for name in key} if isinstance(key, tuple) else position[key]
    return position[:, _index(key, position.device) if isinstance(key, tuple) else key]


def _put(position: Position, key: Any, block: Position) -> Position:
    if isinstance(position, Mapping):
        return {**position, **(block if isinstance(key, tuple) else {key: block})}
    position = position.clone()
    position[:, _index(key, position.device) if isinstance(key, tuple) else key] = block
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
