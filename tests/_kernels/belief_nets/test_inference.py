"""Pólya-Gamma draws, their sums, and the sampling of a layer's latents, on each back end that has them."""

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised
from polyagamma import polyagamma_cdf, random_polyagamma
from scipy import stats
from scipy.special import log_expit, softmax
from torch import nn

pytestmark = pytest.mark.parametrize(
    "engine", ["numba", "torch", *["torch-cuda"] * torch.cuda.is_available()], indirect=True
)


def draws_at(engine, field, count):
    """With one row, and its one input off, the last of an output's sums is its draw."""
    inference = engine.inference(torch.zeros(count, 1), torch.full((count,), field))
    return array(inference.moments(engine.draw(torch.zeros(1, 1)), engine.draw(torch.zeros(1, count)))[0][:, -1])


def exact_moments(field):
    size = np.maximum(np.abs(field), 1e-2)
    tanh = np.tanh(size / 2)
    return tanh / (2 * size), (2 * tanh - size * (1 - tanh**2)) / (4 * size**3)


@pytest.mark.parametrize("field", [0.0, 0.3, -1.0, 2.5, -8.0, 40.0, 3000.0])
def test_draws_have_the_exact_moments_and_the_law_of_the_polyagamma_package(engine, field):
    draws, (mean, variance) = draws_at(engine, field, 200_000), exact_moments(field)
    for values, truth in [(draws, mean), ((draws - mean) ** 2, variance)]:
        assert abs(values.mean() - truth) < MOST_STANDARD_ERRORS * stats.sem(values)
    if abs(field) < 100:  # Beyond, the package's own series overflow.
        theirs = random_polyagamma(1, field, size=len(draws), method="devroye", random_state=0)
        assert stats.ks_2samp(draws, theirs).pvalue > LEAST_P_VALUE
        assert stats.ks_2samp(draws * 1.05, theirs).pvalue < LEAST_P_VALUE
        assert stats.kstest(draws[:20_000], lambda x: polyagamma_cdf(x, 1, field)).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5000, 37, 45), (2049, 32, 3), (300, 31, 64)])
def test_sums_match_their_definition(engine, rows, inputs, outputs):
    layer = randomised(nn.Linear(inputs, outputs), scale=0.5)
    latents, effects = torch.rand(rows, inputs).round(), torch.rand(rows, outputs).round()
    squares, shifts = engine.inference(layer.weight, layer.bias).moments(engine.draw(latents), engine.draw(effects))
    extended, (later, earlier) = np.column_stack([array(latents), np.ones(rows)]), np.tril_indices(inputs + 1)
    np.testing.assert_array_equal(array(shifts), (array(effects) - 0.5).T @ extended)
    mean, variance = (
        each.T @ (extended[:, later] * extended[:, earlier]) for each in exact_moments(array(layer(latents)))
    )
    assert np.abs((array(squares) - mean) / np.sqrt(variance)).max() < MOST_STANDARD_ERRORS + 1  # Of up to 33,000.


@pytest.mark.parametrize(("beta", "has_gaps", "steep"), [(1, False, 0), (0.3, True, 0), (1, True, 40), (1, False, 14)])
def test_causes_are_drawn_from_their_posterior(engine, beta, has_gaps, steep):
    layer, priors, chains = randomised(nn.Linear(4, 300), scale=0.1).requires_grad_(False), torch.randn(1, 4), 6001
    effect, known = torch.rand(300).round(), (torch.rand(300) < (0.7 if has_gaps else 1)).float()
    if steep:  # These outputs are off whatever the first cause is, yet its tables overflow.
        layer.weight[::32, 0], layer.bias[::32], effect[::32] = steep, -steep - 3, 0
    every = enumeration.states(4)
    log_probs = log_expit((every @ array(layer.weight).T + array(layer.bias)) * (2 * array(effect) - 1)) @ array(known)
    inference, latents = engine.inference(layer.weight, layer.bias), engine.draw(torch.zeros(chains, 4))
    outputs, mask = (engine.draw(each.expand(chains, -1)) for each in (effect, known))
    for _ in range(8):
        latents, reported = inference.resample(latents, engine.cast(priors), outputs, mask if has_gaps else None, beta)
    bits = engine.to_tensor(latents, 4)
    np.testing.assert_allclose(array(reported), log_probs[enumeration.codes(bits)], rtol=1e-5)
    assert enumeration.p_value(bits, softmax(beta * log_probs + every @ array(priors[0]))) > LEAST_P_VALUE
    assert enumeration.p_value(bits, softmax(every @ array(priors[0]))) < LEAST_P_VALUE
