"""Categorical and mixed units on every back end, against enumeration."""

import itertools

import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised, states
from scipy import stats
from scipy.special import logsumexp, softmax

import torchstoch
from torchstoch._units import Weights
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM, ContrastiveDivergence
from torchstoch.training import PCD, fit

# None is a binary column. The last layout has a column that straddles two words of bits.
LAYOUTS = {"equal": [3, 3, 3], "unequal": [4, 2, 1, 4], "with binary": [None, 3, None, 2], "wide": [30, 5]}


def options(sizes):
    return {"visible": ["binary" if size is None else "categorical" for size in sizes], "categories": sizes}


def every_row(sizes):
    return np.array(list(itertools.product(*(range(size or 2) for size in sizes))))


def indicators(sizes, rows):
    return np.hstack([rows[:, [at]] if size is None else np.eye(size)[rows[:, at]] for at, size in enumerate(sizes)])


def log_joint(model, sizes):
    """log P(v, h) + log Z for the first hidden layer h, indexed by both."""
    visible = indicators(sizes, every_row(sizes))
    if isinstance(model, RBM):
        hidden = states(model.n_hidden)
        fields = hidden @ array(model.weight) + array(model.visible_bias)
        return visible @ fields.T + hidden @ array(model.hidden_bias)
    hidden, down = states(model.sizes[1]), model.generative[0]
    fields = hidden @ array(down.weight).T + array(down.bias)
    terms = visible @ fields.T
    return terms - logsumexp(terms, 0) + logsumexp(log_joint(model.top, [None] * model.sizes[1]), 1)


def marginal(model, sizes):
    return softmax(logsumexp(log_joint(model, sizes), 1))


def p_value(rows, sizes, probabilities):
    codes = np.ravel_multi_index(array(rows).astype(int).T, [size or 2 for size in sizes])
    counts, expected = np.bincount(codes, minlength=len(probabilities)), probabilities * len(rows)
    rare = expected <= max(20, expected[expected > 0].min())
    return stats.chisquare(*(np.append(each[~rare], each[rare].sum()) for each in (counts, expected))).pvalue


@pytest.fixture(params=LAYOUTS)
def sizes(request):
    return LAYOUTS[request.param]


@pytest.fixture(params=["RBM", "DBN"])
def model(request, sizes):
    net = RBM(len(sizes), 3, **options(sizes)) if request.param == "RBM" else DBN([len(sizes), 3, 2], **options(sizes))
    return randomised(net, scale=0.8)


def test_samples_follow_the_model(model, sizes, backend):
    samples = model.sample(20_000, 40, backend=backend)
    assert samples.dtype == (torch.float32 if None in sizes else torch.int64)
    assert p_value(samples, sizes, marginal(model, sizes)) > LEAST_P_VALUE
    assert p_value(samples, sizes, marginal(randomised(model, seed=1), sizes)) < LEAST_P_VALUE


def test_likelihoods_match(model, sizes, backend):
    truth = np.log(marginal(model, sizes))
    for method in ("exact", "ais"):
        estimate = log_likelihood(model, every_row(sizes), method=method, steps=100, samples=10_000, backend=backend)
        assert abs(estimate.value - truth.mean()) < 1e-5 + MOST_STANDARD_ERRORS * estimate.stderr < 0.2


@pytest.mark.slow
def test_gaps_are_summed_out_and_filled_in(model, sizes, backend):
    rows, known = every_row(sizes), np.arange(len(sizes)) == 1
    matches = rows[:, 1] == 1
    row, truth = np.where(known, 1, np.nan)[None], marginal(model, sizes)
    estimate = log_likelihood(model, row.repeat(50, 0), mask=known, samples=20_000, seed=0, backend=backend)
    assert abs(estimate.value - np.log(truth[matches].sum())) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1

    conditional = truth * matches / truth[matches].sum()
    filled = model.impute(row, known, chains=5000, steps=30, seed=0, backend=backend)
    assert p_value(filled.draws[:, 0], sizes, conditional) > LEAST_P_VALUE
    means = conditional @ indicators(sizes, rows)
    assert np.abs(array(filled.probabilities[0]) - means).max() < MOST_STANDARD_ERRORS * 0.5 / 5000**0.5
    if sizes[0]:
        assert filled.mean[0, 0] == means[: sizes[0]].argmax()


def test_the_gradients_are_autograds(sizes, backend):
    rbm, data = randomised(RBM(len(sizes), 40, **options(sizes))), every_row(sizes)[::2]
    loss = ContrastiveDivergence(rbm, persistent=True, chains=50, backend=backend)
    value = loss(data)
    expected = rbm.free_energy(data).mean() - rbm.free_energy(loss.chain_states).mean()
    gradients = (torch.autograd.grad(each, list(rbm.parameters())) for each in (value, expected))
    torch.testing.assert_close((value, next(gradients)), (expected, next(gradients)), atol=1e-4, rtol=1e-4)

    engine, units = rbm._backend(backend), rbm._units
    weight = (rbm.weight.detach().T * 64).round().contiguous().div(64).requires_grad_()  # No back end rounds these.
    hidden, targets = torch.rand(len(data), 40).round(), torch.from_numpy(indicators(sizes, data)).float()
    learner = engine.layer_learner(Weights(weight, rbm.visible_bias), outputs=units)
    found = learner.gradient(learner.contrast(engine.draw(hidden), engine.draw(targets))).weights.weight
    log_probs = (hidden @ weight.T + rbm.visible_bias) @ torch.from_numpy(indicators(sizes, every_row(sizes))).float().T
    (-log_probs.log_softmax(1)[range(len(data)), range(0, log_probs.shape[1], 2)].mean()).backward()
    torch.testing.assert_close(found, weight.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["RBM", "DBN", "PCD", "gaps"])
def test_clusters_are_learned(way, backend, tmp_path):
    sizes, generator = [3, None, 4, 3], np.random.default_rng(0)
    rows = every_row(sizes)
    truth = softmax(
        logsumexp([2 * (rows == center).sum(1) for center in ([0, 0, 0, 0], [1, 1, 2, 2], [2, 0, 3, 1])], 0)
    )
    data = rows[generator.choice(len(rows), 10_000, p=truth)]
    model = DBN([4, 8, 5], **options(sizes)) if way == "DBN" else RBM(4, 8, **options(sizes))
    if way == "PCD":
        trainer = PCD(model, steps=1200, backend=backend)
        for batch in np.split(data, 40) * 30:
            trainer.step(batch)
    else:
        mask = generator.random(data.shape) < 0.7 if way == "gaps" else None
        fit(model, data, mask=mask, epochs=30, seed=0, backend=backend, progress=False)
    torchstoch.save(model, tmp_path / "model.pt")
    independent = np.prod([np.bincount(column, truth)[column] for column in rows.T], 0)
    learned = marginal(torchstoch.load(tmp_path / "model.pt"), sizes)
    assert truth @ np.log(truth / learned) < 0.1 * truth @ np.log(truth / independent)


def test_the_monitor_estimates_the_pseudo_likelihood():
    sizes = [3, None, 4]
    rbm, rows = randomised(RBM(3, 3, **options(sizes))).requires_grad_(False), every_row(sizes)
    table = marginal(rbm, sizes).reshape(3, 2, 4)
    exact = sum(np.log(table / table.sum(axis, keepdims=True)) for axis in range(3)).mean()
    activities = torch.from_numpy(indicators(sizes, rows)).float()
    found = rbm._units.pseudo_likelihood(activities, rbm._stack().top_weights, torch.Generator())
    assert found == pytest.approx(exact, abs=1e-4)


def test_real_columns_mix_with_the_others():
    """Given h the columns are independent, so the model is a mixture with a closed form."""
    rbm = randomised(RBM(3, 3, visible=["categorical", "gaussian", "binary"], categories=[3, None, None]), scale=0.7)
    hidden = states(3)
    fields = hidden @ array(rbm.weight) + array(rbm.visible_bias)
    normalizers = logsumexp(fields[:, :3], 1) + fields[:, 3] ** 2 / 2 + np.logaddexp(0, fields[:, 4])
    log_weights = hidden @ array(rbm.hidden_bias) + normalizers
    weights, sd = softmax(log_weights), rbm.mixed.gaussian.sd.item()
    density = weights * softmax(fields[:, :3], 1)[:, 2] * stats.norm.pdf(0.3, sd * fields[:, 3], sd)
    density /= 1 + np.exp(-fields[:, 4])
    assert log_partition(rbm).value == pytest.approx(logsumexp(log_weights))
    assert log_likelihood(rbm, [[2, 0.3, 1]]).value == pytest.approx(np.log(density.sum()), abs=1e-5)

    learner = rbm._backend("auto").machine_learner(rbm._stack().top_weights, rbm._units)
    for samples in (rbm.sample(10_000, 40), rbm._units.decode(learner.advance(torch.zeros(10_000, 3), 20).visible)):
        cdf = lambda x: stats.norm.cdf(x[:, None], sd * fields[:, 3], sd) @ weights  # noqa: E731
        assert stats.kstest(array(samples[:, 1]), cdf).pvalue > LEAST_P_VALUE
        assert p_value(samples[:, :1], [3], weights @ softmax(fields[:, :3], 1)) > LEAST_P_VALUE


@pytest.mark.slow
def test_a_mixed_table_is_learned_in_its_own_units():
    groups = torch.randint(3, (6000,))
    data = torch.stack([groups, 5e4 + 3e3 * groups + 1e3 * torch.randn(6000), groups == 1], 1)
    rbm = RBM(3, 8, visible=["categorical", "gaussian", "binary"], categories=3)
    fit(rbm, data[1000:], epochs=75, seed=0, progress=False)
    truth = -np.log(3) - stats.norm.entropy(0, 1e3)  # Independent columns are 1.6 nats below it.
    assert log_likelihood(rbm, data[:1000]).value > truth - 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBM(3, 2, visible="categorical"), "need categories="),
        (lambda: RBM(3, 2, categories=4), "categories does not apply"),
        (lambda: RBM(3, 2, visible="categorical", categories=[2, 3]), "categories has 2 entries"),
        (lambda: RBM(3, 2, visible="categorical", categories=10**9), "over the limit"),
        (lambda: RBM(2, 2, visible=["binary", "poisson"]), "visible must be one of"),
        (lambda: fit(RBM(2, 2, visible="categorical", categories=3), [[1, 3]]), "has 3 in a column of 3"),
        (lambda: RBM(2, 2, visible="categorical", categories=3)([[1, 0.5]]), "has 0.5 in a column"),
        (lambda: RBM(2, 2, visible="categorical", categories=3).free_energy([[1, -1]]), "has -1 in a column"),
    ],
)
def test_bad_arguments_and_codes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
