"""Annealing beside SciPy's dual_annealing and dwave-samplers. About 3 minutes on two cores."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from report import chosen_parts, median_seconds, print_table
from scipy.optimize import dual_annealing
from torch.distributions import constraints

from torchstoch import mcmc

SIZE = 10
SEEDS = 10
CHAINS = 32
TOLERANCE = 1e-3  # Every function has its minimum at 0, and its next lowest above 0.9.


def rastrigin(xp: Any, x: Any) -> Any:
    return (x * x - 10 * xp.cos(2 * np.pi * x)).sum(-1) + 10 * SIZE


def ackley(xp: Any, x: Any) -> Any:
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt((x * x).mean(-1))) - xp.exp(xp.cos(2 * np.pi * x).mean(-1))


def schwefel(xp: Any, x: Any) -> Any:
    return 418.9828872724338 * SIZE - (x * xp.sin(xp.sqrt(abs(x)))).sum(-1)


def ours(function: Callable[..., Any], bound: float, seed: int) -> float:
    initial = torch.from_numpy(np.random.default_rng(seed).uniform(-bound, bound, (CHAINS, SIZE)))
    box = constraints.interval(-bound, bound)
    return -mcmc.anneal(lambda x: -function(torch, x), initial, constraints=box, seed=seed, progress=False).log_prob


def peer(function: Callable[..., Any], bound: float, seed: int) -> float:
    return dual_annealing(partial(function, np), [(-bound, bound)] * SIZE, rng=seed).fun


def continuous_rows() -> Iterator[list[str]]:
    """Both have their defaults, and take turns."""
    for function, bound in [(rastrigin, 5.12), (ackley, 32.768), (schwefel, 500)]:
        runs = np.empty((SEEDS, 2, 2))
        for seed in range(SEEDS):
            for index, minimise in enumerate([ours, peer]):
                started = time.perf_counter()
                is_optimal = minimise(function, bound, seed) < TOLERANCE
                runs[seed, index] = is_optimal, time.perf_counter() - started
        found = runs[..., 0].sum(0)
        own, theirs = np.median(runs[..., 1], 0)
        name = function.__name__.capitalize()
        yield [name, f"{found[0]:.0f}", f"{own:.2f}", f"{found[1]:.0f}", f"{theirs:.2f}", f"{theirs / own:.1f}x"]


def max_cut_rows() -> Iterator[list[str]]:
    """Both run one chain on each core. Ours takes the fewest sweeps that match the peer's mean cut on other seeds."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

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
    parts = chosen_parts(__doc__, ["continuous", "max-cut"], ["torch", "scipy"])
    if "continuous" in parts:
        header = ["Function", "`anneal`: optima of 10", "Seconds", "`dual_annealing`: optima of 10", "Seconds", "Speed"]
        print_table(f"Rugged functions in {SIZE} dimensions", header, continuous_rows())
    if "max-cut" in parts:
        header = ["Nodes", "Peer's temperatures", "Its mean cut", "Its seconds", "Ours", "Speed"]
        print_table("32 anneals of max-cut, to the cut of 1,000 sweeps of dwave-samplers", header, max_cut_rows())


if __name__ == "__main__":
    main()
