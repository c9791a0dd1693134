"""What an estimator is asked for."""

from typing import NamedTuple

from .._kernels.belief_nets.interface import Backend


class Request(NamedTuple):
    """The arguments of `log_likelihood`, with a back end whose RNG follows from `seed`."""

    backend: Backend
    seed: int
    method: str
    chains: int | None
    steps: int | None
    progress: bool
    samples: int = 1
    latent_steps: int = 0
