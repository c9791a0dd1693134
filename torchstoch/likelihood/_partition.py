"""The log partition function, by whichever method suits the model."""

import math
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_count, check_finite, memory_advice
from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, States
from .._seeds import derive_generator, derive_seed, resolve_seed
from .._warn import warn
from ..nn import DBN, RBM, SigmoidBeliefNet
from ..nn._belief_net import BeliefNet
from ..serialization import describe
from ._annealing import REVERSE_CHAINS_PER_ROW, Annealer
from ._estimate import Estimate
from ._exact import AUTOMATIC_UNITS, exact_log_partition, summed_units

_CHAINS = 256
_STEPS = 10_000
_BASE_ROWS = 2000
_FEWEST_BASE_ROWS = 100  # Fewer rows say less about the model's rates than its biases do.
_UNTRUSTED_STDERR = 1.0
_MISSED_MODE = 1.0


@memory_advice("chains")
def log_partition(
    model: RBM | DBN | SigmoidBeliefNet,
    data: Any = None,
    *,
    method: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "auto",
) -> Estimate:
    """log Z of an RBM, or of the top RBM of a DBN. That of a SigmoidBeliefNet is 0.

    AIS tends to come out low, which flatters a model, and reverse AIS high, but they are no guaranteed bracket:
    the reverse one bounds the likelihood of the annealing process, which only approaches the model. If the two
    are far apart, raise `steps`. A standard error above 1 nat gets a warning, because by then it is itself
    unreliable. Both can miss a mode far from the data, so a few chains search for one; if it outweighs the rest,
    the result comes from AIS into that mode, with a warning.

    Args:
        data: Rows like those the model was trained on, in any form that `fit` takes. AIS starts from independent
            units at their rates, or without them at the visible biases. Reverse AIS starts at the rows.
        method: "exact" sums over the smaller layer, of at most 30 units. "ais" and "reverse" anneal. "auto" is
            exact up to 20 units and AIS beyond.
        chains: The number of annealing runs; by default 256.
        steps: The temperatures in each run, with one Gibbs sweep at each; by default 10,000.
        seed: For a repeatable estimate; by default one is drawn from PyTorch's global generator.
        progress: Show a bar for work that takes over a second.
        backend: As for `RBM.gibbs`.

    Example:
        >>> rbm = RBM(30, 8)
        >>> exact = log_partition(rbm)
        >>> annealed = log_partition(rbm, method="ais", steps=100, seed=0)
        >>> exact.method, abs(annealed.value - exact.value) < 0.01
        ('exact', True)
    """
    engine, seed = prepare(model, backend, seed)
    if isinstance(model, SigmoidBeliefNet):
        return Estimate(0.0, 0.0, "exact")
    rows = None if data is None else model._rows(data)
    return estimate_log_partition(model, rows, engine, method, chains, steps, seed, progress)


def top_of(model: RBM | DBN) -> RBM:
    return model if isinstance(model, RBM) else model.top


def prepare(model: BeliefNet, backend: str, seed: int | None) -> tuple[Backend, int]:
    """Check the model, and return a back end on a private random stream, with the seed of that stream."""
    describe(model)
    check_finite(model)
    seed = resolve_seed(seed)
    engine = model._backend(backend)
    engine.reseed(derive_seed(seed, "likelihood"))
    return engine, seed


def estimate_log_partition(
    model: RBM | DBN,
    rows: Rows | None,
    backend: Backend,
    method: str,
    chains: int | None,
    steps: int | None,
    seed: int,
    progress: bool,
) -> Estimate:
    check_choice("method", method, ("auto", "exact", "ais", "reverse"))
    chains = _CHAINS if chains is None else check_count("chains", chains, 2)
    steps = _STEPS if steps is None else check_count("steps", steps)
    rbm = top_of(model)
    if method == "auto":
        method = "exact" if summed_units(rbm) <= AUTOMATIC_UNITS else "ais"
    if method == "exact":
        return Estimate(exact_log_partition(rbm, progress), 0.0, method)
    if method == "reverse" and rows is None:
        raise ValueError("method='reverse' starts its chains at data; pass some rows as data=")

    def lifted(picks: Tensor) -> States:
        assert rows is not None
        states = rows.draw(backend, picks)
        if isinstance(model, RBM):
            return states
        for up, _ in model._samplers(backend):
            states = up.sample(states)
        return model._top_states(backend, states)

    # A base that was fitted to the rows where reverse chains start would flatter them.
    shuffle = torch.randperm(0 if rows is None else len(rows), generator=derive_generator(seed, "examples"))
    starts = max(2, chains // REVERSE_CHAINS_PER_ROW) if method == "reverse" else 0
    base = rbm.visible_bias.detach()
    base_rows = shuffle[starts : starts + _BASE_ROWS]
    if len(base_rows) >= _FEWEST_BASE_ROWS:
        base = rbm._units.frozen(backend.cast).fields_for(backend.to_tensor(lifted(base_rows), rbm.n_visible))
    annealer = Annealer(rbm, base, backend, chains, steps, progress)
    if method == "ais":
        value, stderr = annealer.forward()
    else:
        value, stderr = annealer.reverse(lifted(shuffle[torch.arange(starts) % len(shuffle)]))

    # An AIS run overshoots log Z by b nats with probability under exp(-b), so a higher one is worth a full run.
    scout = annealer.scout()
    if scout.forward()[0] > value + _MISSED_MODE + stderr:
        other, other_stderr = Annealer(rbm, scout.base, backend, chains, steps, progress).forward()
        if other > value + _MISSED_MODE / 2 + 3 * math.hypot(stderr, other_stderr):
            # The second run may or may not have seen the first one's mode, so that share is also uncertain.
            share = math.log1p(math.exp(value - other))
            other = other + share
            other_stderr = math.hypot(other_stderr, share)
            warn(
                f"the model puts most of its mass in a mode far from where annealing began, so log Z is {other:.1f} "
                f"and not {value:.1f}; look at model.sample(), and train with more weight_decay or gibbs_steps"
            )
            value = other
            stderr = other_stderr
            method = "ais"
    if stderr > _UNTRUSTED_STDERR:
        warn(f"log Z has a standard error of {stderr:.1f} nats and may be off by more; raise steps={steps}")
    return Estimate(value, stderr, method)
