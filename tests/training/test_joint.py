"""The joint stage of a DBN, against the importance-weighted bound that enumeration and autograd give."""

import itertools

import enumeration
import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised, states
from torch.nn.functional import logsigmoid

from torchstoch.nn import DBN
from torchstoch.nn._labels import COPIES
from torchstoch.training import PCD, fit
from torchstoch.training._stages import Batch, JointStage

ROWS = torch.tensor([[1.0, 0, 1], [0, 0, 1], [1, 1, 0]])
LABELS = torch.tensor([1, 0, 1])
GENERATIVE = ["top.weight", "top.hidden_bias", "generative.0.weight", "generative.0.bias", "generative.1.weight"]


def every_state(units):
    return torch.from_numpy(states(units)).float()


def log_conditional(layer, inputs, outputs):
    logits = layer(inputs)
    return logsigmoid(logits) @ outputs.T + logsigmoid(-logits) @ (1 - outputs).T


def log_joint_and_proposal(dbn, row, label):
    """log P(row, label, latents) and log q(latents | row), for every state of the two layers of latents."""
    first, second = every_state(dbn.sizes[1]), every_state(dbn.sizes[2])
    code = torch.eye(dbn.classes)[label].repeat(COPIES) if dbn.classes else torch.empty(0)
    log_z = (-dbn.top.free_energy(every_state(dbn.top.n_visible))).logsumexp(0)
    log_top = -dbn.top.free_energy(torch.cat([second, code.expand(len(second), -1)], 1)) - log_z
    log_joint = (
        log_conditional(dbn.generative[0], first, row[None]) + log_conditional(dbn.generative[1], second, first).T
    )
    log_proposal = log_conditional(dbn.recognition[0], row[None], first).T
    log_proposal = log_proposal + log_conditional(dbn.recognition[1], first, second)
    return (log_joint + log_top).flatten(), log_proposal.flatten().detach()


def bound(dbn, draws):
    """E log (Σ wₖ / K), summed over every K draws. With None, the likelihood."""
    total = 0
    for row, label in zip(ROWS, LABELS, strict=True):
        log_joint, log_proposal = log_joint_and_proposal(dbn, row, label)
        if draws is None:
            total += log_joint.logsumexp(0)
            continue
        picks = torch.tensor(list(itertools.product(range(len(log_joint)), repeat=draws)))
        total += log_proposal[picks].sum(1).exp() @ (log_joint - log_proposal)[picks].logsumexp(1)
    return total / len(ROWS)


def exact_gradient(dbn, draws):
    slopes = torch.autograd.grad(-bound(dbn, draws), [dbn.get_parameter(name) for name in GENERATIVE])
    return torch.cat([slope.flatten() for slope in slopes])


def sampled_gradients(dbn, draws, backend, repeats=30, copies=500):
    optimizer = torch.optim.SGD(dbn.parameters())
    settings = {"gibbs_steps": 20, "posterior_draws": draws, "weight_decay": 0, "seed": 0, "backend": backend}
    dbn._mark_trained("joint")
    trainer = PCD(dbn, optimizer, stage="joint", **settings)
    gradients = []
    for _ in range(repeats):
        optimizer.zero_grad()
        trainer.backward(trainer.sample(ROWS.repeat(copies, 1), LABELS.repeat(copies) if dbn.classes else None))
        gradients.append(torch.cat([dbn.get_parameter(name).grad.flatten() for name in GENERATIVE]))
    return torch.stack(gradients)


def score(gradients, exact):
    return ((gradients.mean(0) - exact).abs() / gradients.std(0) * len(gradients) ** 0.5).max()


@pytest.mark.parametrize(("draws", "classes"), [(1, 0), (3, 0), (3, 2)])
def test_the_gradient_is_that_of_the_importance_weighted_bound(backend, draws, classes):
    dbn = randomised(DBN([3, 2, 2, 2], classes=classes), scale=0.8)
    gradients = sampled_gradients(dbn, draws, backend)
    assert score(gradients, exact_gradient(dbn, draws)) < MOST_STANDARD_ERRORS
    assert score(gradients, exact_gradient(dbn, 2)) > MOST_STANDARD_ERRORS


def test_with_many_draws_it_is_that_of_the_likelihood():
    dbn = randomised(DBN([3, 2, 2, 2]), scale=0.8)
    gradients = sampled_gradients(dbn, 600, "numba", copies=150)
    assert score(gradients, exact_gradient(dbn, None)) < MOST_STANDARD_ERRORS < score(gradients, exact_gradient(dbn, 3))


def test_every_back_end_picks_latents_by_their_weights(engine):
    dbn = randomised(DBN([3, 2, 2, 2]), scale=0.8).requires_grad_(False)
    log_joint, log_proposal = log_joint_and_proposal(dbn, ROWS[0], None)
    log_weights = (log_joint - log_proposal).double()
    proposal = log_proposal.double().softmax(0)
    law = 2 * proposal * ((log_weights[:, None] - log_weights).sigmoid() @ proposal)
    stage = JointStage(dbn.to(engine.device), engine)
    stage.build_learners()
    _, first, second, _ = stage.posterior(Batch(engine.draw(ROWS[:1].expand(8000, -1))), 2)
    picked = torch.cat([enumeration.bits_of(engine, each, 2) for each in (first, second)], 1)
    assert enumeration.p_value(picked, law.numpy()) > enumeration.LEAST_P_VALUE
    assert enumeration.p_value(picked, proposal.numpy()) < enumeration.LEAST_P_VALUE


@pytest.mark.parametrize("known", [1.0, 0.8])
def test_joint_training_alone_learns_the_teacher_with_or_without_missing_cells(known):
    teacher = enumeration.teacher()
    data = enumeration.draw_rows(teacher, 4000)
    mask = None if known == 1 else torch.rand(data.shape) < known
    fit(dbn := DBN([8, 8, 6]), data, mask=mask, epochs=0, joint_epochs=60, joint_lr=0.04, seed=0, progress=False)
    truth = enumeration.marginal(teacher)
    assert truth @ np.log(truth / enumeration.marginal(dbn)) < 0.1


def test_a_new_net_with_gaussian_units_is_told_that_joint_training_leaves_their_sd():
    with pytest.warns(UserWarning, match="only the first layer's own stage learns the sd"):
        fit(DBN([3, 2, 2], visible="gaussian"), torch.randn(20, 3), epochs=0, joint_epochs=1, progress=False)


def test_a_bad_number_of_draws_is_refused():
    with pytest.raises(ValueError, match=r"posterior_draws .* got 0"):
        fit(DBN([3, 2, 2]), ROWS, posterior_draws=0)
