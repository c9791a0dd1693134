"""Brute-force answers for small models, in NumPy, from the definitions alone."""

import itertools

import numpy as np
import torch

from torchstoch.nn import RBM, SigmoidBeliefNet

# A correct sampler fails one such check in about a million seeds.
MOST_STANDARD_ERRORS = 5
LEAST_P_VALUE = 1e-6


def randomised(model, seed=0, scale=1.0):
    """The model with every parameter, biases included, drawn from a normal law."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(scale * torch.randn(parameter.shape, generator=generator))
    return model


def teacher():
    """An RBM whose units are all on half the time, so that independent columns fall far short of it."""
    rbm = randomised(RBM(8, 4), scale=2)
    rbm.visible_bias.data = -rbm.weight.data.sum(0) / 2
    rbm.hidden_bias.data = -rbm.weight.data.sum(1) / 2
    return rbm


def log_expit(x):
    """This file does without SciPy, so that it runs wherever the library does."""
    return -np.logaddexp(0, -x)


def array(tensor):
    return tensor.detach().double().numpy(force=True)


def states(units):
    """Every binary row, in the order of `codes`."""
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def codes(rows):
    return (array(rows) @ 2 ** np.arange(rows.shape[1])[::-1]).astype(int)


def negative_energies(rbm):
    """−E, indexed by the visible and the hidden state."""
    visible, hidden = states(rbm.n_visible), states(rbm.n_hidden)
    pairs = visible @ array(rbm.weight).T @ hidden.T
    return pairs + (visible @ array(rbm.visible_bias))[:, None] + hidden @ array(rbm.hidden_bias)


def log_partition(rbm):
    return np.logaddexp.reduce(negative_energies(rbm), axis=None)


def joint(rbm):
    return np.exp(negative_energies(rbm) - log_partition(rbm))


def log_conditional(layer):
    """log p(outputs | inputs) of a sigmoid layer, indexed by the input and the output state."""
    logits = states(layer.in_features) @ array(layer.weight).T + array(layer.bias)
    outputs = states(layer.out_features)
    return log_expit(logits) @ outputs.T + log_expit(-logits) @ (1 - outputs).T


def marginal(model):
    """P(v) for every visible state."""
    if isinstance(model, RBM):
        return joint(model).sum(1)
    if isinstance(model, SigmoidBeliefNet):
        top, logits = states(model.sizes[-1]), array(model.top_bias)
        probabilities = np.exp(top @ log_expit(logits) + (1 - top) @ log_expit(-logits))
    else:
        probabilities = marginal(model.top).reshape(2 ** model.sizes[-2], -1).sum(1)  # Over any labels.
    for layer in reversed(model.generative):
        probabilities = probabilities @ np.exp(log_conditional(layer))
    return probabilities


def variational_bound(dbn):
    """E_q[log P(v, h) − log q(h | v)] for every visible state."""
    bound = np.log(marginal(dbn.top))
    for up, down in reversed(list(zip(dbn.recognition, dbn.generative, strict=True))):
        log_q = log_conditional(up)
        bound = (np.exp(log_q) * (bound + log_conditional(down).T - log_q)).sum(1)
    return bound


def p_value(rows, probabilities):
    """Pearson's test that independent `rows` have these probabilities; rare states are pooled."""
    counts, expected = np.bincount(codes(rows), minlength=len(probabilities)), probabilities * len(rows)
    rare = expected <= max(20, expected.min())
    pooled = [np.append(values[~rare], values[rare].sum()) for values in (counts, expected)]
    halves = torch.tensor([len(pooled[0]) - 1, (np.subtract(*pooled) ** 2 / pooled[1]).sum()], device="cpu") / 2
    return float(torch.special.gammaincc(*halves))


def draw_rows(model, count, seed=0):
    """Exact, independent examples from a small model."""
    picks = np.random.default_rng(seed).choice(2**model.n_visible, count, p=marginal(model))
    return torch.from_numpy(states(model.n_visible)[picks]).float()


def bits_of(engine, states, units):
    return engine.to_tensor(states, units).cpu()
