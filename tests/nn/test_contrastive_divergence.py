import io

import enumeration
import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, array, randomised, states

from torchstoch.nn import DBN, RBM, ContrastiveDivergence

CHAINS = 50_000


def statistics(rbm, probabilities):
    """E[h vᵀ], E[v] and E[h], for visible states with these probabilities and h drawn given v."""
    joint, visible, hidden = enumeration.joint(rbm), states(rbm.n_visible), states(rbm.n_hidden)
    pairs = probabilities[:, None] * joint / joint.sum(1)[:, None]
    return np.concatenate([(hidden.T @ pairs.T @ visible).ravel(), pairs.sum(1) @ visible, pairs.sum(0) @ hidden])


def assert_gradient(rbm, loss, data_law, chain_law):
    gradient = array(torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(rbm.parameters()))]))
    error = gradient - (statistics(rbm, chain_law) - statistics(rbm, data_law))
    assert np.abs(error).max() < MOST_STANDARD_ERRORS * 0.5 / CHAINS**0.5


@pytest.fixture
def problem():
    data = torch.tensor([[1.0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1], [1, 1, 0, 0]])
    return (
        randomised(RBM(4, 3), scale=1.5),
        data,
        np.bincount(enumeration.codes(data), minlength=16) / len(data),
    )


@pytest.mark.parametrize("steps", [1, 3])
def test_cd_has_the_expected_gradient(problem, steps, backend):
    rbm, data, law = problem
    joint = enumeration.joint(rbm)
    sweep = (joint / joint.sum(1)[:, None]) @ (joint / joint.sum(0)).T
    loss = ContrastiveDivergence(rbm, steps, chains=CHAINS, backend=backend)
    loss(1 - data)
    assert_gradient(rbm, loss(data), law, law @ np.linalg.matrix_power(sweep, steps))


def test_pcd_reaches_the_likelihood_gradient_whatever_the_batch_sizes(problem, backend):
    rbm, data, law = problem
    loss = ContrastiveDivergence(rbm, persistent=True, chains=CHAINS, backend=backend)
    for _ in range(60):
        loss(data[:2])
    assert_gradient(rbm, loss(data), law, enumeration.marginal(rbm))


def test_grey_values_are_drawn_not_used_as_activities(problem):
    rbm, grey = problem[0], np.array([0.2, 0.5, 0.7, 0.9])
    law = np.where(states(4), grey, 1 - grey).prod(1)
    loss = ContrastiveDivergence(rbm, 60, chains=2 * CHAINS)(np.tile(grey, (2 * CHAINS, 1)))
    assert_gradient(rbm, loss, law, enumeration.marginal(rbm))


@pytest.mark.parametrize(("rows", "chains"), [(5, 5), (150, 37)])
def test_the_value_and_each_backward_pass_are_autograds(rows, chains):
    rbm, data = randomised(RBM(70, 40), scale=0.3), torch.rand(rows, 70).round()
    loss, parameters = ContrastiveDivergence(rbm, persistent=True, chains=chains), list(rbm.parameters())
    value = loss(data)
    expected = rbm.free_energy(data).mean() - rbm.free_energy(loss.chain_states).mean()
    torch.testing.assert_close(value, expected, rtol=1e-5, atol=1e-5)
    gradient = torch.autograd.grad(expected, parameters)
    factors = torch.tensor([1.0, -2.0])
    batched = torch.autograd.grad(value, parameters, factors, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batched, [torch.stack([each, -2 * each]) for each in gradient])
    for factor in (3, 1, 1, 2):
        (factor * value).backward(retain_graph=True)
    torch.testing.assert_close([each.grad / 7 for each in parameters], gradient)


def test_any_optimizer_learns_a_small_distribution():
    teacher, rbm = randomised(RBM(6, 3), scale=2), RBM(6, 6)
    loss, optimizer = ContrastiveDivergence(rbm, 5, persistent=True), torch.optim.Adam(rbm.parameters(), 0.02)
    for batch in enumeration.draw_rows(teacher, 120_000).split(200):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
    truth = enumeration.marginal(teacher)
    assert truth @ np.log(truth / enumeration.marginal(rbm)) < 0.05


def test_state_dict_resumes_the_chains_and_evaluation_leaves_them(problem):
    rbm, data, _ = problem
    loss, file = ContrastiveDivergence(rbm, persistent=True, chains=64), io.BytesIO()
    loss(data)
    torch.save(loss.state_dict(), file)
    loss.eval()(data)
    resumed = ContrastiveDivergence(RBM(4, 3), persistent=True)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    values = []
    for each in (loss.train(), resumed):
        torch.manual_seed(1)
        values.append(each(data).item())
    assert values[0] == values[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ContrastiveDivergence(DBN([3, 2])), "rbm must be an RBM"),
        (lambda: ContrastiveDivergence(RBM(3, 2), 0), "steps .* got 0"),
        (lambda: ContrastiveDivergence(RBM(3, 2), chains=-1), "chains .* got -1"),
        (lambda: ContrastiveDivergence(RBM(3, 2))(torch.ones(0, 3)), "batch has no rows"),
        (lambda: ContrastiveDivergence(RBM(3, 2))(255 * torch.eye(3)), "from 0 to 255"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
