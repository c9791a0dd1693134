import copy

import enumeration
import numpy as np
import pytest
import scipy.sparse
import torch
from enumeration import randomised

from torchstoch import datasets
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM
from torchstoch.training import fit
from torchstoch.training._batches import BatchOrder
from torchstoch.training._trainer import Trainer


def divergence(truth, model):
    present = truth > 0
    return truth[present] @ np.log(truth[present] / enumeration.marginal(model)[present])


def independent_log_likelihood(train, test):
    rates = (train.sum(0) + 0.5) / (len(train) + 1)
    return float(torch.distributions.Bernoulli(rates).log_prob(test).sum(1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: RBM(8, 8), lambda: DBN([8, 8, 6, 6])])
def test_a_small_distribution_is_learned(make, backend):
    teacher, model = enumeration.teacher(), make()
    fit(model, enumeration.draw_rows(teacher, 20_000), epochs=15, seed=0, progress=False, backend=backend)
    assert divergence(enumeration.marginal(teacher), model) < 0.05


@pytest.mark.slow
def test_grey_values_are_drawn_afresh_as_probabilities(backend):
    # Bits drawn once from these 20 rows, or grey values used as activities, would give a lumpy law.
    grey, rbm = np.array([0.1, 0.3, 0.5, 0.6, 0.8, 0.5]), RBM(6, 8)
    fit(rbm, np.tile(grey, (20, 1)), epochs=1500, seed=0, progress=False, backend=backend)
    assert divergence(np.where(enumeration.states(6), grey, 1 - grey).prod(1), rbm) < 0.01


@pytest.mark.slow
def test_the_defaults_learn_thirty_bars_and_stripes():
    stripes = torch.tensor(enumeration.states(4)).repeat_interleave(4, 1)
    patterns = torch.cat([stripes, stripes.view(-1, 4, 4).mT.flatten(1)]).unique(dim=0)
    rbm = RBM(16, 16)
    fit(rbm, patterns, seed=0, progress=False)
    assert log_likelihood(rbm, patterns).value > -5.5  # A perfect model has −3.4 and fair coins −11.1.


@pytest.mark.slow
@pytest.mark.parametrize("rows", [48, 1000])
def test_the_defaults_generalise_from_few_digits(digits, rows):
    rbm, test = RBM(784, 16), datasets.binarize(digits[-1000:], seed=0)
    fit(rbm, digits[:rows], seed=0, progress=False)
    assert log_likelihood(rbm, test).value > independent_log_likelihood(digits[:rows], test) + 10


def test_data_sorted_by_class_gives_both_classes_their_share():
    first = torch.tensor([0.9, 0.9, 0.9, 0.1, 0.1, 0.1])
    rbm = RBM(6, 4)
    fit(rbm, torch.stack([first, 1 - first]).repeat_interleave(50_000, 0), epochs=1, seed=0, progress=False)
    assert enumeration.marginal(rbm) @ enumeration.states(6) == pytest.approx([0.5] * 6, abs=0.05)


def test_constant_columns_and_very_sparse_data_stay_finite(backend):
    data = (torch.rand(2000, 60) < 0.01).float()
    data[:, 0], data[:, 1] = 0, 1
    rbm = RBM(60, 8)
    fit(rbm, scipy.sparse.csr_array(data.numpy()), epochs=30, seed=0, progress=False, backend=backend)
    assert rbm.visible_bias[0] < -5 < 5 < rbm.visible_bias[1]
    assert log_likelihood(rbm, data).value > independent_log_likelihood(data, data) - 0.1


@pytest.mark.slow
def test_joint_training_improves_on_pre_training(digits):
    dbn, test = DBN([784, 64, 32, 16]), datasets.binarize(digits[-500:], seed=0)
    fit(dbn, digits[:20_000], epochs=6, joint_epochs=0, seed=0, progress=False)
    torch.testing.assert_close(dbn.generative[0].weight, dbn.recognition[0].weight.T)
    before, parameters = log_likelihood(dbn, test, samples=100), [each.clone() for each in dbn.parameters()]
    fit(dbn, digits[:20_000], epochs=0, joint_epochs=15, seed=0, progress=False)
    after = log_likelihood(dbn, test, samples=100)
    assert after.value - before.value > enumeration.MOST_STANDARD_ERRORS * np.hypot(before.stderr, after.stderr)
    assert not any(torch.equal(*pair) for pair in zip(parameters, dbn.parameters(), strict=True))


def test_a_second_fit_keeps_the_joint_training():
    dbn, data = DBN([6, 5, 4]), torch.rand(2000, 6)
    fit(dbn, data, epochs=1, progress=False)
    with pytest.raises(ValueError, match="epochs=1 would undo this net's joint training"):
        fit(dbn, data, epochs=1)
    assert {record["stage"] for record in fit(dbn, data, joint_epochs=1, progress=False)} == {"joint"}


def test_the_result_is_the_average_of_the_iterates(monkeypatch):
    iterates, average = [], Trainer.end_block

    def watch(trainer):
        iterates.append(trainer.parameters[0].detach().clone())
        average(trainer)

    monkeypatch.setattr(Trainer, "end_block", watch)
    rbm = RBM(6, 4)
    fit(rbm, torch.rand(50, 6), epochs=4, eta=2, progress=False)
    # With eta = 2, iterate k has the weight k.
    torch.testing.assert_close(rbm.weight, sum(k * iterate for k, iterate in enumerate(iterates, 1)) / 10)
    assert not torch.allclose(rbm.weight, iterates[-1])


def test_a_broken_or_partly_frozen_model_is_refused():
    broken, frozen = randomised(RBM(6, 4), scale=torch.nan), RBM(6, 4)
    for call in (lambda: fit(broken, torch.eye(6)), lambda: broken.gibbs(torch.eye(6)), lambda: broken.sample(1)):
        with pytest.raises(ValueError, match="NaN or infinite parameters"):
            call()
    frozen.weight.requires_grad_(False)
    with pytest.raises(ValueError, match="some frozen parameters"):
        fit(frozen, torch.eye(6))


def test_a_trained_model_goes_on_from_its_biases():
    rbm = randomised(RBM(6, 4))
    before = rbm.visible_bias.clone()
    fit(rbm, torch.rand(20, 6), epochs=1, lr=1e-4, seed=0, progress=False)
    torch.testing.assert_close(rbm.visible_bias, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_models_dtype_is_kept(dtype):
    dbn = DBN([6, 5, 4], dtype=dtype)
    fit(dbn, torch.rand(40, 6), epochs=2, progress=False)
    assert {parameter.dtype for parameter in dbn.parameters()} == {dtype}
    assert all(parameter.requires_grad and parameter.grad is None for parameter in dbn.parameters())


def test_a_seed_repeats_a_run_and_leaves_the_global_stream(backend):
    data, models = torch.rand(50, 10), [randomised(RBM(10, 6), scale=0.1) for _ in range(3)]
    before = torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        fit(model, data, epochs=3, seed=seed, progress=False, backend=backend)
    assert torch.equal(models[0].weight, models[1].weight)
    assert not torch.equal(models[0].weight, models[2].weight)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_history_has_each_epoch_of_each_stage(capsys):
    data, dbn = torch.rand(105, 6), DBN([6, 5, 4])

    def measure(record):
        return {"weight": dbn.top.weight[0, 0].item()}

    history = fit(dbn, data, epochs=2, joint_epochs=3, batch_size=10, validation=data[:9], callback=measure)
    stages = [("layer 1", 2), ("layer 2", 2), ("joint", 3)]
    expected = [(stage, epoch + 1) for stage, epochs in stages for epoch in range(epochs)]
    assert [(record["stage"], record["epoch"]) for record in history] == expected
    assert set(history[0]) == {
        *("stage", "epoch", "seconds", "pseudo_likelihood", "validation_pseudo_likelihood", "share_error", "weight")
    }
    assert history[-1]["weight"] == dbn.top.weight[0, 0].item()
    assert "joint: 100%" in capsys.readouterr().err


def test_the_pseudo_likelihood_matches_enumeration():
    rbm = randomised(RBM(6, 4))
    data, log_marginal = enumeration.draw_rows(rbm, 256), np.log(enumeration.marginal(rbm))
    codes = enumeration.codes(data)[:, None]
    exact = -np.logaddexp(0, log_marginal[codes ^ 2 ** np.arange(6)] - log_marginal[codes]).sum(1).mean()
    # The last record is of the corrected model, so the first of two is taken.
    histories = [fit(copy.deepcopy(rbm), data, epochs=2, lr=1e-9, seed=seed, progress=False) for seed in range(40)]
    scores = np.array([history[0]["pseudo_likelihood"] for history in histories])
    assert abs(scores.mean() - exact) < enumeration.MOST_STANDARD_ERRORS * scores.std() / 40**0.5 < 0.1


def test_each_epoch_sees_every_row_once_in_a_new_order():
    epochs = BatchOrder(25, 10, seed=0).batches(range(5)).view(2, 25)
    assert torch.equal(epochs.sort().values, torch.arange(25).expand(2, -1))
    assert not torch.equal(*epochs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 0}, "epochs .* got 0"),
        ({"epochs": 1.5}, "epochs .* got 1.5"),
        ({"joint_epochs": 2}, "joint_epochs=2 needs a DBN with at least two hidden layers"),
        ({"batch_size": 0}, "batch_size .* got 0"),
        ({"gibbs_steps": 0}, "gibbs_steps .* got 0"),
        ({"chains": True}, "chains .* got True"),
        ({"lr": float("nan")}, "lr .* got nan"),
        ({"weight_decay": -1}, "weight_decay .* got -1"),
        ({"eta": 0.5}, "eta .* at least 1, got 0.5"),
        ({"seed": "a"}, "seed .* got 'a'"),
        ({"callback": 3}, "callback .* got 3"),
        ({"validation": torch.ones(3, 5)}, r"validation has shape \(3, 5\)"),
    ],
)
def test_bad_arguments_are_named_before_anything_changes(arguments, message):
    rbm = RBM(6, 4)
    with pytest.raises(ValueError, match=message):
        fit(rbm, torch.rand(10, 6), **arguments)
    assert not rbm.visible_bias.any()
