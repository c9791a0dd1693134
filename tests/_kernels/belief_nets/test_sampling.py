"""Every back end's layers and machines, against enumeration and closed forms."""

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, bits_of, randomised
from scipy import stats

from torchstoch._kernels.belief_nets import select_backend
from torchstoch.nn import RBM

# Within one tile of 32 units, exactly on its edge, and across several.
SHAPES = [(1, 1), (32, 64), (70, 33), (5, 131)]


def machine_of(engine, rbm):
    return engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias)


def assert_rates(bits, chances):
    """Each column's count is binomial; the exact test holds for rare units too."""
    counts, chances = bits.sum(0).numpy(), chances.detach().numpy()
    tails = np.minimum(stats.binom.cdf(counts, len(bits), chances), stats.binom.sf(counts - 1, len(bits), chances))
    assert tails.min() > LEAST_P_VALUE / len(counts)


@pytest.mark.parametrize("units", [1, 31, 32, 33, 100])
def test_bits_survive_a_round_trip(engine, units):
    bits = torch.rand(300, units).round()
    assert torch.equal(bits_of(engine, engine.draw(bits), units), bits)
    rows = torch.tensor([7, 7, 299, 0])
    assert torch.equal(bits_of(engine, engine.draw(bits, rows), units), bits[rows])
    assert torch.equal(bits_of(engine, engine.repeat(engine.draw(bits[:2]), 2), units), bits[[0, 0, 1, 1]])


def test_grey_values_are_probabilities(engine):
    chances = torch.linspace(0, 1, 70)
    assert_rates(bits_of(engine, engine.draw(chances.expand(20_000, -1)), 70), chances)


def test_draws_are_independent_across_units_rows_and_calls(engine):
    coins = torch.full((4001, 96), 0.5)
    first, second = (2 * bits_of(engine, engine.draw(coins), 96) - 1 for _ in range(2))
    columns = torch.cat([first[1:], first[:-1], second[1:]], 1)
    z_scores = (columns.T @ columns).fill_diagonal_(0) / len(columns) ** 0.5
    assert z_scores.abs().max() < stats.norm.isf(LEAST_P_VALUE / z_scores.numel())


def test_conditionals_match_enumeration(engine):
    rbm = randomised(RBM(4, 3))
    joint, machine = enumeration.joint(rbm), machine_of(engine, rbm)
    for layer, table, (inputs, outputs) in [(machine.up, joint, (4, 3)), (machine.down, joint.T, (3, 4))]:
        for given, weights in zip(enumeration.states(inputs), table, strict=True):
            drawn = layer.sample(engine.draw(torch.tensor(given).expand(5000, -1)))
            assert enumeration.p_value(bits_of(engine, drawn, outputs), weights / weights.sum()) > LEAST_P_VALUE


@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("density", [0.0, 0.3, 1.0])
def test_wide_layers_sample_their_sigmoid(engine, inputs, outputs, density):
    rbm = randomised(RBM(inputs, outputs), scale=0.5)
    given = (torch.rand(inputs) < density).float()
    drawn = machine_of(engine, rbm).up.sample(engine.draw(given.expand(5000, -1)))
    assert_rates(bits_of(engine, drawn, outputs), (rbm.weight @ given + rbm.hidden_bias).sigmoid())


@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("scale", [0.1, 1.0, 100.0])
def test_scores_match_float64(engine, inputs, outputs, scale):
    rbm = randomised(RBM(inputs, outputs), scale=scale)
    visible, hidden = torch.rand(301, inputs).round(), torch.rand(301, outputs).round()
    machine = machine_of(engine, rbm)
    log_prob = machine.up.log_prob(engine.draw(visible), engine.draw(hidden)).cpu()
    free_energy = machine.free_energy(engine.draw(visible)).cpu()

    rbm = rbm.double().requires_grad_(False)
    logits = visible.double() @ rbm.weight.T + rbm.hidden_bias
    close = {"rtol": 1e-5, "atol": 1e-4 * max(scale, 1)}
    expected = torch.distributions.Bernoulli(logits=logits).log_prob(hidden.double()).sum(1)
    torch.testing.assert_close(log_prob, expected, **close)
    torch.testing.assert_close(free_energy, rbm.free_energy(visible), **close)


@pytest.mark.parametrize(("outputs", "alike"), [(33, 1), (33, 7), (33, 140), (4500, 50)])
def test_proposals_for_rows_that_are_alike_come_with_their_probabilities(engine, outputs, alike):
    rbm = randomised(RBM(70, outputs), scale=0.02).requires_grad_(False)
    given = (torch.rand(3, 70).round().repeat_interleave(50, 0) - (torch.rand(150, 70) < 0.1).float()).abs()
    drawn, log_probs = machine_of(engine, rbm).up.propose(engine.draw(given), alike)
    bits, law = bits_of(engine, drawn, outputs).double(), torch.distributions.Bernoulli(rbm.double()(given.double()))
    torch.testing.assert_close(log_probs.cpu().double(), law.log_prob(bits).sum(1), rtol=1e-5, atol=1e-4)
    slopes = law.probs - 0.5
    score = ((bits - law.probs) * slopes).sum() / (law.variance * slopes.square()).sum().sqrt()
    assert abs(score) < MOST_STANDARD_ERRORS


def test_dense_and_sparse_rows_in_one_batch_get_their_own_fields(engine):
    rbm = RBM(101, 45).requires_grad_(False)
    rbm.weight.copy_(100 * torch.randint(-3, 4, rbm.weight.shape))
    rbm.hidden_bias.fill_(50)
    given = (torch.rand(300, 101) < torch.rand(300, 1)).float()
    drawn = machine_of(engine, rbm).up.sample(engine.draw(given))
    assert torch.equal(bits_of(engine, drawn, 45), rbm(given).round())


def test_annealing_weights_are_unbiased_even_on_a_coarse_path(engine):
    rbm, base = randomised(RBM(5, 4)), torch.randn(5)
    starts = engine.draw(base.sigmoid().expand(100_000, -1))
    _, log_weights = machine_of(engine, rbm).anneal(
        starts, torch.tensor([0, 0.2, 0.5, 0.8, 1]), base[None], torch.zeros(len(starts), dtype=torch.long)
    )
    base_log_z = np.logaddexp(0, base.numpy()).sum() + 4 * np.log(2)
    ratios = (log_weights + base_log_z - enumeration.log_partition(rbm)).exp()
    assert abs(ratios.mean() - 1) < MOST_STANDARD_ERRORS * ratios.std() / len(ratios) ** 0.5 < 0.05


def test_states_passed_in_are_not_changed(engine):
    machine, bits = machine_of(engine, randomised(RBM(40, 8))), torch.rand(10, 40).round()
    states = engine.draw(bits)
    machine.gibbs(states, 3)
    machine.anneal(states, torch.linspace(0, 1, 3), torch.zeros(1, 40), torch.zeros(len(states), dtype=torch.long))
    assert torch.equal(bits_of(engine, states, 40), bits)


def test_unusable_choices_are_refused():
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'fast'"):
        select_backend("fast", torch.empty(0))
    with pytest.raises(ValueError, match="float32 model on the CPU"):
        select_backend("numba", torch.empty(0, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"generator must be a torch\.Generator, got 0"):
        select_backend("auto", torch.empty(0), 0)
