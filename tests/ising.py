"""The Ising model on a periodic square lattice: draws by Wolff's method, and Kaufman's exact partition function."""

import math

import numba
import numpy as np
import torch

SIDE = 12
_FLIPS_BETWEEN_DRAWS = 15


@numba.njit(cache=False)
def _wolff(rows, side, temperature, generator):
    spins = np.ones(side * side, np.int8)
    draws = np.empty((rows, side * side), np.int8)
    pending = np.empty(side * side, np.int64)
    bond = 1 - math.exp(-2 / temperature)
    for row in range(-50, rows):
        # A cluster is small at a high temperature, so more are flipped there.
        for _ in range(_FLIPS_BETWEEN_DRAWS * (1 if temperature < 2.5 else 6)):
            pending[0] = int(generator.random() * side * side)
            sign = spins[pending[0]]
            spins[pending[0]] = -sign
            count = 1
            while count:
                count -= 1
                y, x = divmod(pending[count], side)
                for dy, dx in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                    site = (y + dy) % side * side + (x + dx) % side
                    if spins[site] == sign and generator.random() < bond:
                        spins[site] = -sign
                        pending[count] = site
                        count += 1
        sign = 1 if generator.random() < 0.5 else -1
        for site in range(side * side):
            draws[max(row, 0), site] = sign * spins[site]
    return draws


def draw(rows, temperature, seed, side=SIDE):
    """Rows of -1 and 1."""
    return torch.from_numpy(_wolff(rows, side, float(temperature), np.random.default_rng(seed))).float()


def energies(spins):
    lattice = spins.double().view(len(spins), math.isqrt(spins.shape[1]), -1)
    return -(lattice * (lattice.roll(1, 1) + lattice.roll(1, 2))).sum((1, 2))


def log_partition(beta, side=SIDE):
    """Kaufman (1949). `beta` is a tensor, so that autograd gives the energy and the specific heat."""
    angles = torch.arange(2 * side, dtype=torch.float64) * math.pi / side
    cosh_gammas = (2 * beta).cosh() / (2 * beta).tanh() - angles[1:].cos()
    gammas = torch.cat([(2 * beta + beta.tanh().log())[None], cosh_gammas.acosh()]) * side / 2
    products = sum((2 * each(gammas[first::2])).prod() for each in (torch.cosh, torch.sinh) for first in (0, 1))
    return (products / 2).log() + side**2 / 2 * (2 * (2 * beta).sinh()).log()


def log_likelihood(spins, temperature):
    log_z = log_partition(torch.tensor(1 / temperature, dtype=torch.float64), math.isqrt(spins.shape[1]))
    return float(-energies(spins).mean() / temperature - log_z)


@torch.enable_grad()
def exact_energy_and_heat(temperature, side=SIDE):
    """For each spin."""
    beta = torch.tensor(1 / temperature, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(log_partition(beta, side), beta, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, beta)
    return -slope.item() / side**2, curvature.item() / (temperature * side) ** 2


def energy_and_heat(spins, temperature):
    values = energies(spins)
    return float(values.mean()) / spins.shape[1], float(values.var()) / temperature**2 / spins.shape[1]
