"""The defaults on public tables that have clusters or few rows."""

import itertools
import math

import numpy as np
import pytest
import torch
from clustered import exact_draws, shares_nearest
from enumeration import MOST_STANDARD_ERRORS

from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import RBM
from torchstoch.training import fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

QUIET = {"seed": 0, "progress": False}


def read(reference, name, *splits):
    with np.load(reference / "tables" / f"{name}.npz") as table:
        return [torch.from_numpy(table[split]).float() for split in splits]


@pytest.fixture
def genomes(reference):
    """The training rows, and the mean of each continental group."""
    (data,) = read(reference, "genomes", "train")
    with np.load(reference / "tables" / "genomes.npz") as table:
        groups = table["train_group"]
    return data, torch.stack([data[groups == group].mean(0) for group in np.unique(groups)])


def test_samples_and_ais_of_genomes_agree_with_enumeration(genomes):
    data, centers = genomes
    fit(rbm := RBM(805, 20), data, epochs=90, **QUIET)
    exact = shares_nearest(centers, exact_draws(rbm, 20_000))
    errors = shares_nearest(centers, rbm.sample(500)) - exact
    assert (errors.abs() < MOST_STANDARD_ERRORS * (exact * (1 - exact) / 500).sqrt()).all()
    log_z = log_partition(rbm).value
    usual = log_partition(rbm, method="ais", seed=0)
    assert abs(usual.value - log_z) < MOST_STANDARD_ERRORS * usual.stderr
    # The usual chains leave a standard error of about 0.1, which could hide a bias of half a nat.
    precise = log_partition(rbm, method="ais", chains=1024, seed=1)
    assert abs(precise.value - log_z) < MOST_STANDARD_ERRORS * precise.stderr < 0.5


def test_three_seeds_of_ais_agree_on_mushrooms(reference):
    data, test = read(reference, "mushrooms", "train", "test")
    fit(rbm := RBM(112, 100), data, **QUIET)
    estimates = [log_likelihood(rbm, test, chains=1024, seed=seed) for seed in range(3)]
    for first, second in itertools.combinations(estimates, 2):
        assert abs(first.value - second.value) < MOST_STANDARD_ERRORS * math.hypot(first.stderr, second.stderr) < 1
    assert min(estimate.value for estimate in estimates) > -10.7


def test_the_defaults_reach_the_best_published_likelihood_of_nips(reference):
    data, validation, test = read(reference, "nips", "train", "valid", "test")
    fit(rbm := RBM(500, 100), data, validation=validation, **QUIET)
    assert log_likelihood(rbm, test, steps=1000, seed=0).value > -272.4


@pytest.mark.xfail(reason="the model has so many narrow modes that sample() warns of uneven weights", strict=False)
def test_samples_of_silhouettes_are_whole_and_varied_shapes(reference):
    data, test = read(reference, "silhouettes", "train", "test")
    fit(rbm := RBM(784, 200), data, **QUIET)
    samples = rbm.sample(200)
    # Samples have a few dozen specks, but a fragment would be hundreds of pixels from any shape.
    ours, held_out = (torch.cdist(rows, data).amin(1).square().median() for rows in (samples, test))
    assert ours < 1.5 * held_out
    assert abs(samples.mean() - data.mean()) < 0.1
    assert torch.pdist(samples).square().median() > 0.75 * torch.pdist(test[:1000]).square().median()
