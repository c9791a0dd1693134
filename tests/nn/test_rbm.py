import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, array, randomised, states
from scipy.special import logsumexp
from sklearn.neural_network import BernoulliRBM

from torchstoch.nn import RBM


@pytest.fixture
def rbm():
    return randomised(RBM(5, 4))


def test_energies_and_conditionals_match_enumeration(rbm):
    rbm = rbm.double()
    visible, hidden, joint = states(5), states(4), enumeration.joint(rbm)
    negative_energies = enumeration.negative_energies(rbm)
    np.testing.assert_allclose(array(rbm.energy(visible[:, None], hidden)), -negative_energies, atol=1e-12)
    np.testing.assert_allclose(array(rbm.free_energy(visible)), -logsumexp(negative_energies, 1), atol=1e-12)
    np.testing.assert_allclose(array(rbm(visible)), joint @ hidden / joint.sum(1)[:, None])
    np.testing.assert_allclose(array(rbm.visible_probabilities(hidden)), joint.T @ visible / joint.sum(0)[:, None])


def test_features_match_scikit_learn(rbm):
    peer, data = BernoulliRBM(4), torch.rand(10, 5)
    peer.components_, peer.intercept_hidden_ = array(rbm.weight), array(rbm.hidden_bias)
    np.testing.assert_allclose(array(rbm(data)), peer.transform(array(data)), rtol=1e-5)


def test_single_draws_follow_the_conditionals(rbm):
    joint = enumeration.joint(rbm)
    hidden, visible = rbm.sample_hidden(torch.ones(20_000, 5)), rbm.sample_visible(torch.ones(20_000, 4))
    assert enumeration.p_value(hidden, joint[-1] / joint[-1].sum()) > LEAST_P_VALUE
    assert enumeration.p_value(visible, joint[:, -1] / joint[:, -1].sum()) > LEAST_P_VALUE


def test_chains_reach_the_model_and_not_one_with_negated_biases(rbm, backend):
    chains = rbm.gibbs(torch.zeros(40_000, 5), steps=60, backend=backend)
    assert enumeration.p_value(chains, enumeration.marginal(rbm)) > LEAST_P_VALUE
    rbm.hidden_bias.data.neg_()
    assert enumeration.p_value(chains, enumeration.marginal(rbm)) < LEAST_P_VALUE


def test_steps_counts_whole_sweeps(rbm, backend):
    joint = enumeration.joint(rbm)
    sweep = (joint / joint.sum(1)[:, None]) @ (joint / joint.sum(0)).T
    for steps in (1, 2):
        chains = rbm.gibbs(torch.zeros(100_000, 5), steps, backend=backend)
        assert enumeration.p_value(chains, np.linalg.matrix_power(sweep, steps)[0]) > LEAST_P_VALUE
    assert not rbm.gibbs(torch.zeros(3, 5), 0, backend=backend).any()


def test_samples_from_noise_follow_the_model(rbm, backend):
    assert enumeration.p_value(rbm.sample(20_000, 100, backend=backend), enumeration.marginal(rbm)) > LEAST_P_VALUE
    means = rbm.sample(10, 10, probabilities=True, backend=backend)
    assert ((means > 0) & (means < 1)).all()


def test_a_private_stream_repeats_advances_and_leaves_the_global_one(rbm, backend):
    start, global_state = torch.zeros(100, 5), torch.get_rng_state()
    runs = []
    for _ in range(2):
        generator = torch.Generator().manual_seed(3)
        runs.append([rbm.gibbs(start, generator=generator, backend=backend) for _ in range(2)])
    assert torch.equal(runs[0][0], runs[1][0])
    assert torch.equal(runs[0][1], runs[1][1])
    assert not torch.equal(*runs[0])
    assert torch.equal(torch.get_rng_state(), global_state)


def test_the_global_seed_repeats_a_run(rbm, backend):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(rbm.gibbs(torch.zeros(100, 5), backend=backend))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_the_free_energy_and_its_gradient_are_stable_at_huge_fields():
    rbm = RBM(2, 2)
    rbm.weight.data = torch.tensor([[500.0, 500.0], [-500.0, -500.0]])
    free_energy = rbm.free_energy(torch.ones(2))
    free_energy.backward()
    assert free_energy.item() == -1000
    assert rbm.hidden_bias.grad.tolist() == [-1, 0]


def test_features_are_differentiable_and_can_be_vmapped(rbm):
    data = torch.rand(3, 5).round().double()
    assert torch.autograd.gradcheck(rbm.double(), data.requires_grad_())
    torch.testing.assert_close(torch.vmap(rbm)(data), rbm(data))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_results_follow_the_modules_dtype(rbm, dtype):
    rbm, data = rbm.to(dtype), np.ones((3, 5))
    results = [rbm(data), rbm.free_energy(data), rbm.gibbs(data), rbm.sample_hidden(data), rbm.sample(2, 2)]
    assert {result.dtype for result in results} == {dtype}


def test_noise_is_made_on_the_modules_device():
    rbm = RBM(5, 4, device="meta")
    assert rbm.gibbs(torch.ones(3, 5)).is_meta
    assert rbm.sample(2, 4).is_meta


@pytest.mark.parametrize(
    ("shape", "batch"),
    [
        ((36,), ()),
        ((0, 36), (0,)),
        ((2, 3, 36), (2, 3)),
        ((7, 6, 6), (7,)),
        ((7, 1, 6, 6), (7,)),
        ((1, 1, 6, 6), (1,)),
    ],
)
def test_batch_dimensions_are_kept_and_images_flattened(shape, batch, backend):
    rbm, data = RBM(36, 4), torch.rand(shape) < 0.5
    assert rbm(data).shape == (*batch, 4)
    assert rbm.gibbs(data, backend=backend).shape == (*batch, 36)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rbm: RBM(0, 3), "n_visible must be a whole number of at least 1, got 0"),
        (lambda rbm: RBM(3, 2.5), "n_hidden .* got 2.5"),
        (lambda rbm: rbm(torch.ones(3, 6)), r"shape \(3, 6\) but the layer has 5 units"),
        (lambda rbm: rbm(255 * torch.eye(5)), "from 0 to 255; divide"),
        (lambda rbm: rbm.gibbs(torch.eye(5) - 0.5), "from -0.5 to 0.5; undo any standardisation"),
        (lambda rbm: rbm.gibbs(torch.eye(5), -1), "steps .* got -1"),
        (lambda rbm: rbm.sample_visible(torch.full((4,), torch.nan)), "hidden contains NaN"),
        (lambda rbm: rbm.sample(0), "count .* got 0"),
    ],
)
def test_bad_arguments_are_named(rbm, call, message):
    with pytest.raises(ValueError, match=message):
        call(rbm)


def test_a_mask_may_have_the_shape_of_batched_starts():
    starts = torch.rand(4, 5, 6).round()
    mask = torch.rand(4, 5, 6) < 0.5
    ends = RBM(6, 3).gibbs(starts, 3, mask=mask)
    assert torch.equal(ends[mask], starts[mask])
    assert not torch.equal(ends, starts)
