"""Geweke's test of the whole sweep: alternated with new data, it must leave the joint distribution as it is.

Each short chain starts at its own exact draw, so the chains are independent and the standard errors exact.
"""

import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, array
from scipy import stats
from scipy.special import expit, logit

from torchstoch._kernels.belief_nets import select_backend
from torchstoch.training._sbn.chain import Chain
from torchstoch.training._sbn.conditionals import LayerDraw

SIZES, ROWS, SWEEPS = (6, 2, 2), 6, 3


def weights_from_the_prior(random, outputs, inputs):
    omega = random.gamma(0.5)
    phi = random.gamma(0.5, 1 / omega, inputs)
    zeta = random.gamma(0.5, 1 / random.gamma(0.5, 1 / phi, (outputs, inputs)))
    values = np.column_stack([random.normal(0, np.sqrt(zeta)), random.normal(0, 3, outputs)])
    return LayerDraw(*(torch.tensor(each, dtype=torch.float64) for each in (values, 1 / zeta, phi, omega)))


def below(random, weights, causes):
    return 1.0 * (random.random((ROWS, len(weights.values))) < expit(fields(weights, causes)))


def fields(weights, causes):
    return causes @ array(weights.layer[0]).T + array(weights.layer[1])


def statistics(chain):
    """Bounded functions, as the prior has no mean. Several tie the weights to the states."""
    layers = [array(chain.backend.to_tensor(*each)) for each in zip([chain.visible, *chain.hidden], SIZES, strict=True)]
    rates = array(chain.top_bias.sigmoid())
    values = [layers[-1].mean(), ((layers[-1] - 0.5) * (rates - 0.5)).mean(), ((rates - 0.5) ** 2).mean()]
    for weights, effects, causes in zip(chain.weights, layers, layers[1:], strict=False):
        weight, bias = map(array, weights.layer)
        scales = (weight**2, weight**2 * array(weights.precisions), bias**2 / 9, array(weights.precisions))
        scales += (
            array(weights.unit_scales),
            array(weights.layer_rate),
            array(weights.unit_scales * weights.precisions),
        )
        values += [(each / (1 + each)).mean() for each in scales]
        values += [expit(fields(weights, causes) * (2 * effects - 1)).mean(), (causes.std(0) > 0).mean()]
    return np.array(values)


def largest_drift(backend, chains):
    random, generator, changes = np.random.default_rng(0), torch.Generator().manual_seed(0), []
    engine = select_backend(backend, torch.empty(0, dtype=torch.float64 if backend == "torch" else torch.float32))
    for _ in range(chains):
        weights = [weights_from_the_prior(random, *SIZES[index : index + 2]) for index in range(2)]
        rates = random.random(SIZES[-1])
        top = 1.0 * (random.random((ROWS, SIZES[-1])) < rates)
        first = below(random, weights[1], top)
        visible, *hidden = (engine.draw(torch.tensor(each)) for each in (below(random, weights[0], first), first, top))
        chain = Chain(engine, visible, weights, torch.tensor(logit(rates)), hidden)
        before = statistics(chain)
        for sweep in range(SWEEPS):
            if sweep:
                causes = array(engine.to_tensor(chain.hidden[0], SIZES[1]))
                chain.visible = engine.draw(torch.tensor(below(random, chain.weights[0], causes)))
            chain.sweep(generator)
        changes.append(statistics(chain) - before)
    return np.abs(np.mean(changes, 0) / stats.sem(changes)).max()


@pytest.mark.slow
def test_the_sweep_keeps_the_joint_distribution(backend):
    assert largest_drift(backend, 600) < MOST_STANDARD_ERRORS


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["prior", "rate"])
def test_a_wrong_sweep_fails(fault, monkeypatch):
    if fault == "prior":
        monkeypatch.setattr("torchstoch.training._sbn.conditionals.BIAS_SD", 2.0)
    else:
        gamma = torch._standard_gamma
        monkeypatch.setattr(torch, "_standard_gamma", lambda shape, generator: gamma(shape + 0.5, generator))
    assert largest_drift("numba", 200) > MOST_STANDARD_ERRORS
