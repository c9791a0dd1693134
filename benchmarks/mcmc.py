"""Samplers beside Pyro, BlackJAX and emcee, and annealing beside dwave-samplers. About 8 minutes on two cores.

The measure is the smallest bulk ESS of any coordinate, over all the seconds of a run, warm-up included.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import blackjax
import dimod
import emcee
import jax
import jax.numpy as jnp
import numpy as np
import torch
from arviz_stats.base import array_stats
from dwave.samplers import SimulatedAnnealingSampler
from mcmc_targets import Target, targets
from pyro.infer import MCMC, NUTS
from report import chosen_parts, median_seconds, print_table
from scipy.special import log_expit

from torchstoch import mcmc

CHAINS = {"logistic": 2048, "eight_schools": 2048, "kidiq": 512, "sblrc": 2048, "gauss_mix": 128}

Draws = tuple[np.ndarray, float]
"""Of shape (chains, draws, coordinates), and the seconds of the run that went to compilation."""


def in_torch(target: Target) -> Callable[[Any], Any]:
    return target.bind(
        torch.from_numpy, exp=torch.exp, logaddexp=torch.logaddexp, log_sigmoid=torch.nn.functional.logsigmoid
    )


def starts(target: Target, chains: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (chains, target.size)).astype(np.float32)


def ours(target: Target, kernel: mcmc.Kernel, chains: int, **settings: int) -> Draws:
    initial = torch.from_numpy(starts(target, chains))
    return mcmc.sample(in_torch(target), initial, kernel=kernel, seed=0, progress=False, **settings).draws.numpy(), 0


def pyro_nuts(target: Target, is_dense: bool) -> Draws:
    """One chain, compiled. Its time is halved, as if a second process had scaled perfectly."""
    density = in_torch(target)
    kernel = NUTS(
        potential_fn=lambda x: -density(x["x"]),
        full_mass=is_dense,
        jit_compile=True,
        ignore_jit_warnings=True,
        max_tree_depth=7,
    )
    run = MCMC(kernel, 700, 300, initial_params={"x": torch.from_numpy(starts(target, 1)[0])}, disable_progbar=True)
    run.run()
    return run.get_samples()["x"].numpy()[None], 0


def blackjax_nuts(target: Target, chains: int, draws: int) -> Draws:
    """One chain's window adaptation with a dense metric, shared by all chains, which start where it ended."""
    density = target.bind(jnp.asarray, exp=jnp.exp, logaddexp=jnp.logaddexp, log_sigmoid=jax.nn.log_sigmoid)

    def run(key: Any) -> Any:
        warmup = blackjax.window_adaptation(blackjax.nuts, density, is_mass_matrix_diagonal=False)
        (state, tuned), _ = warmup.run(key, jnp.asarray(starts(target, 1)[0]), 1000)
        step = blackjax.nuts(density, **tuned).step

        def advance(state: Any, key: Any) -> Any:
            state = step(key, state)[0]
            return state, state.position

        keys = jax.random.split(jax.random.fold_in(key, 1), (chains, draws + 10))
        return jax.vmap(lambda own: jax.lax.scan(advance, state, own)[1][10:])(keys)

    started = time.perf_counter()
    compiled = jax.jit(run).lower(key := jax.random.key(0)).compile()
    compiling = time.perf_counter() - started
    return np.asarray(compiled(key)), compiling


def emcee_walkers(target: Target, move: str) -> Draws:
    density = target.bind(np.float64, exp=np.exp, logaddexp=np.logaddexp, log_sigmoid=log_expit)
    moves = getattr(emcee.moves, move)()
    sampler = emcee.EnsembleSampler(
        128, target.size, lambda x: np.nan_to_num(density(x), nan=-np.inf), vectorize=True, moves=moves
    )
    sampler.run_mcmc(starts(target, 128), 5000)
    return sampler.get_chain(discard=1500, thin=5).swapaxes(0, 1), 0


def rates(run: Callable[[], Draws]) -> tuple[float, float]:
    """ESS a second, with and without compilation."""
    started = time.perf_counter()
    draws, compiling = run()
    elapsed = time.perf_counter() - started
    ess = np.nan_to_num(array_stats.ess(draws, chain_axis=0, draw_axis=1)).min()
    return ess / elapsed, ess / (elapsed - compiling)


def sampler_row(target: Target) -> list[str]:
    chains = CHAINS[target.name]
    kernel = mcmc.HMC(target_acceptance=0.75) if target.name == "logistic" else mcmc.HMC()
    hmc = rates(partial(ours, target, kernel, chains, warmup=100, draws=600))[0]
    warmup, thin = (1500, 20) if target.name == "logistic" else (1000, 8)
    walk = rates(partial(ours, target, mcmc.Metropolis(), chains, warmup=warmup, draws=500, thin=thin))[0]
    nuts = [rates(partial(blackjax_nuts, target, *shape)) for shape in [(1, 50_000), (128, 600)]]
    walkers = max(rates(partial(emcee_walkers, target, move))[0] for move in ("StretchMove", "DEMove"))
    pyro = 2 * max(rates(partial(pyro_nuts, target, dense))[0] for dense in {True, target.size < 20})
    return [target.name, *(f"{rate:,.0f}" for rate in (hmc, *np.max(nuts, 0), pyro, walk, walkers))]


def max_cut_rows() -> Iterator[list[str]]:
    """Both run one chain on each core. Ours takes the fewest sweeps that match the peer's mean cut on other seeds."""
    for nodes in (800, 2000):
        pairs = np.column_stack(np.triu_indices(nodes, 1))
        edges = pairs[np.random.default_rng(0).choice(len(pairs), 20_000, replace=False)]
        ising = dimod.BinaryQuadraticModel.from_ising({}, {tuple(edge): 1.0 for edge in edges.tolist()})
        hot, cold = mcmc.Quadratic.max_cut(edges)._couplings.temperatures()

        def peer(ising: Any = ising, **options: Any) -> float:
            def read(seed: int) -> Any:
                return SimulatedAnnealingSampler().sample(ising, num_reads=16, num_sweeps=1000, seed=seed, **options)

            with ThreadPoolExecutor(2) as pool:
                energies = [each.record.energy for each in pool.map(read, (1, 2))]
            return (20_000 - np.mean(energies)) / 2

        def anneal(steps: int, seed: int = 0, edges: Any = edges) -> float:
            model = mcmc.Quadratic.max_cut(edges)
            result = mcmc.anneal(model, torch.zeros(32, model.size), steps=steps, seed=seed, progress=False)
            return result.chain_log_prob.mean().item()

        for label, options in {"default": {}, "our": {"beta_range": (0.5 / hot, 0.5 / cold)}}.items():
            cut = peer(**options)
            efforts = (round(50 * 1.2**rise) for rise in range(40))
            steps = next(steps for steps in efforts if np.mean([anneal(steps, each) for each in (1, 2, 3)]) >= cut)
            theirs, own = median_seconds({"peer": partial(peer, **options), "ours": partial(anneal, steps)}, 3).values()
            yield [
                str(nodes),
                label,
                f"{cut:.0f}",
                f"{theirs:.2f}",
                f"{own:.3f} ({steps} sweeps)",
                f"{theirs / own:.1f}x",
            ]


def main() -> None:
    parts = chosen_parts(
        __doc__, ["samplers", "max-cut"], ["torch", "pyro-ppl", "blackjax", "jax", "emcee", "dwave-samplers"]
    )
    warnings.simplefilter("ignore")
    if "samplers" in parts:
        header = ["Target", "HMC", "BlackJAX", "BlackJAX, compiled before", "Pyro", "Metropolis", "emcee"]
        print_table("Smallest ESS a second", header, map(sampler_row, targets()))
    if "max-cut" in parts:
        header = ["Nodes", "Peer's temperatures", "Its mean cut", "Its seconds", "Ours", "Speed"]
        print_table("32 anneals of max-cut, to the cut of 1,000 sweeps of dwave-samplers", header, max_cut_rows())


if __name__ == "__main__":
    main()
