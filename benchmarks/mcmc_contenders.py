"""Samplers that each run on a target for about so many seconds, with warm-up and compilation."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
import torch
from arviz_stats.base import array_stats
from mcmc_targets import Target
from scipy.special import log_expit

from torchstoch import mcmc

MOST_JUDGED = 2**22  # Values from which an ESS is computed.
MOST_DENSE = 100  # Coordinates for which the peers do better with a dense metric.


class Run(NamedTuple):
    """Draws of shape (chains, draws, coordinates), all the seconds that they took, and those before the first draw."""

    draws: np.ndarray
    seconds: float
    start_up: float


def smallest_ess(draws: np.ndarray) -> float:
    """The smallest bulk ESS of any coordinate. That of very many draws is scaled up from a part of them."""
    _, length, size = draws.shape
    judged = draws[: max(1, MOST_JUDGED // (length * size)), : max(MOST_JUDGED // size, 1000)]
    return np.nan_to_num(array_stats.ess(judged, chain_axis=0, draw_axis=1)).min() * draws.size / judged.size


def in_jax(target: Target) -> Callable[[Any], Any]:
    def scan(advance: Callable[[Any], Any], state: Any, count: int) -> Any:
        return jax.lax.scan(lambda state, _: (advance(state),) * 2, state, None, count)[1]

    functions = {"exp": jnp.exp, "logaddexp": jnp.logaddexp, "log_sigmoid": jax.nn.log_sigmoid, "scan": scan}
    return target.bind(jnp.asarray, take=lambda values, indices: values[indices], swap=jnp.flip, **functions)


def through_jax(target: Target) -> Callable[[torch.Tensor], torch.Tensor]:
    """The density of all chains for PyTorch, with the value and the gradient that JAX computes."""
    compiled = jax.jit(jax.vmap(jax.value_and_grad(in_jax(target))))

    def density(x: torch.Tensor) -> torch.Tensor:
        value, gradient = (torch.from_numpy(np.array(each)) for each in compiled(x.detach().numpy()))
        return value + ((x - x.detach()) * gradient).sum(1)

    return density


def peer_starts(target: Target, chains: int) -> np.ndarray:
    """Two starts in three end in a minor mode of Lotka-Volterra, so there the peers start in the main one."""
    if target.name != "lotka_volterra":
        return target.starts(chains)
    return np.log(np.float32([[each["mean"] for each in target.reference.values()]] * chains))


def ours(target: Target, seconds: float, kernel: mcmc.Kernel, chains: int, **options: Any) -> Run:
    initial = torch.from_numpy(target.starts(chains))
    started = time.perf_counter()
    trace = mcmc.sample(target.in_torch(), initial, kernel=kernel, draws=1, seed=0, progress=False, **options)
    start_up = time.perf_counter() - started
    trace = trace.extend(30)
    elapsed = time.perf_counter() - started
    trace = trace.extend(max(100, int(30 * (seconds - elapsed) / (elapsed - start_up))))
    return Run(trace.draws.numpy(), time.perf_counter() - started, start_up)


def _in_pieces(seconds: float, started: float, step: Callable[..., Any], state: Any, chains: int) -> Run:
    """Run `step(key, state)`, which gives the next state and its position, in compiled pieces. The first is dropped."""
    length = max(20, 1000 // chains)

    def piece(key: Any, state: Any) -> Any:
        return jax.lax.scan(lambda state, key: step(key, state), state, jax.random.split(key, length))

    compiled = jax.jit(piece).lower(jax.random.key(0), state).compile()
    state = jax.block_until_ready(compiled(jax.random.key(0), state)[0])
    start_up = time.perf_counter() - started
    pieces = []
    while len(pieces) < 5 or time.perf_counter() - started < seconds:
        state, positions = compiled(jax.random.key(len(pieces) + 1), state)
        pieces.append(np.asarray(positions).reshape(length, chains, -1))
    return Run(np.concatenate(pieces).swapaxes(0, 1), time.perf_counter() - started, start_up)


def blackjax_nuts(target: Target, seconds: float, chains: int) -> Run:
    """One chain's window adaptation, shared by all chains, which start where it ended."""
    density = in_jax(target)
    start = jnp.asarray(peer_starts(target, 1)[0])
    started = time.perf_counter()
    warmup = blackjax.window_adaptation(blackjax.nuts, density, is_mass_matrix_diagonal=target.size > MOST_DENSE)
    state, tuned = jax.jit(lambda key: warmup.run(key, start, 1000)[0])(jax.random.key(0))
    kernel = blackjax.nuts(density, **tuned)
    if chains > 1:
        state = jax.tree.map(lambda value: jnp.stack([value] * chains), state)

    def step(key: Any, state: Any) -> Any:
        state = (
            kernel.step(key, state)[0]
            if chains == 1
            else jax.vmap(kernel.step)(jax.random.split(key, chains), state)[0]
        )
        return state, state.position

    return _in_pieces(seconds, started, step, state, chains)


def numpyro_nuts(target: Target, seconds: float) -> Run:
    """One chain, by the kernel itself, which spares it `MCMC`'s second compilation. Its first piece is the warm-up."""
    density = in_jax(target)
    start = jnp.asarray(peer_starts(target, 1)[0])
    started = time.perf_counter()
    kernel = numpyro.infer.NUTS(potential_fn=lambda x: -density(x), dense_mass=target.size <= MOST_DENSE)
    state = jax.jit(lambda key: kernel.init(key, 1000, start, (), {}))(jax.random.PRNGKey(0))

    def step(_: Any, state: Any) -> Any:
        state = kernel.sample(state, (), {})
        return state, state.z

    return _in_pieces(seconds, started, step, state, 1)


def numpyro_efficiency(target: Target, draws: int, is_dense: bool) -> float:
    """The smallest ESS of four chains for each gradient after warm-up."""
    density = in_jax(target)
    kernel = numpyro.infer.NUTS(potential_fn=lambda x: -density(x), dense_mass=is_dense)
    run = numpyro.infer.MCMC(
        kernel, num_warmup=1000, num_samples=draws, num_chains=4, chain_method="vectorized", progress_bar=False
    )
    run.run(jax.random.PRNGKey(0), init_params=jnp.asarray(peer_starts(target, 4)), extra_fields=["num_steps"])
    return smallest_ess(np.asarray(run.get_samples(group_by_chain=True))) / int(
        run.get_extra_fields()["num_steps"].sum()
    )


def nutpie_nuts(target: Target, seconds: float) -> Run:
    """One chain on the gradient that JAX compiles, as its JAX back end has it, with the low-rank metric."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    start = peer_starts(target, 1)[0].astype(np.float64)
    started = time.perf_counter()
    compiled = jax.jit(jax.value_and_grad(in_jax(target))).lower(start.astype(np.float32)).compile()
    draws = []
    times = []

    def log_prob(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compiled(x.astype(np.float32))
        return float(value), np.asarray(gradient, np.float64)

    def keep(x: np.ndarray) -> dict[str, np.ndarray]:
        draws.append(x.copy())
        times.append(time.perf_counter() - started)
        return {"x": draws[-1]}

    form = ([np.dtype("float64")], [(target.size,)], ["x"])
    model = from_pyfunc(target.size, lambda: log_prob, lambda *_: keep, *form, make_initial_point_fn=lambda _: start)
    options = {
        "low_rank_modified_mass_matrix": target.size <= MOST_DENSE,
        "progress_bar": False,
        "return_raw_trace": True,
    }
    sampler = nutpie.sample(model, draws=10**6, tune=800, chains=1, seed=0, blocking=False, **options)
    while len(times) < 1000 or times[-1] < seconds:
        time.sleep(0.2)
    sampler.cancel()
    count = len(times)
    return Run(np.stack(draws[800:count])[None], times[count - 1], times[800])


def pyro_nuts(target: Target, seconds: float) -> Run:
    """One chain with its JIT, and a fixed number of draws."""
    from pyro.infer import MCMC, NUTS

    density = target.in_torch()
    started = time.perf_counter()
    options = {"full_mass": True, "jit_compile": True, "ignore_jit_warnings": True, "max_tree_depth": 7}
    kernel = NUTS(potential_fn=lambda x: -density(x["x"]), **options)
    run = MCMC(
        kernel, 700, 300, initial_params={"x": torch.from_numpy(peer_starts(target, 1)[0])}, disable_progbar=True
    )
    run.run()
    return Run(run.get_samples()["x"].numpy()[None], time.perf_counter() - started, 0)


def emcee_walkers(target: Target, seconds: float) -> Run:
    """Vectorised, with differential evolution. The first third of the steps are dropped."""
    import emcee

    density = target.bind(np.float64, exp=np.exp, logaddexp=np.logaddexp, log_sigmoid=log_expit)
    started = time.perf_counter()
    sampler = emcee.EnsembleSampler(128, target.size, density, vectorize=True, moves=emcee.moves.DEMove())
    sampler.run_mcmc(peer_starts(target, 128), 100, thin_by=5)
    while time.perf_counter() - started < seconds:
        sampler.run_mcmc(None, 100, thin_by=5)
    return Run(sampler.get_chain(discard=sampler.iteration // 3).swapaxes(0, 1), time.perf_counter() - started, 0)
