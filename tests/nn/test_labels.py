"""Labels in the top RBM, and classifiers that are made from a net."""

import copy
from concurrent.futures import ThreadPoolExecutor

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised
from torch import nn
from torch.utils.data import DataLoader

import torchstoch
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN
from torchstoch.training import fine_tune, fit
from torchstoch.training._fine_tune import _made_harder

PATTERNS = torch.eye(3).repeat_interleave(4, 1) * 0.9 + 0.05


def examples(count):
    labels = torch.randint(3, (count,))
    return PATTERNS[labels].bernoulli(), labels


def with_each_label(dbn):
    """P(v, label), from the enumeration of the top RBM."""
    top = enumeration.marginal(dbn.top).reshape(2 ** dbn.sizes[-2], -1)
    codes = enumeration.codes(dbn._stack().labels.encode(torch.arange(dbn.classes)))
    return top[:, codes].T @ np.exp(enumeration.log_conditional(dbn.generative[0]))


@pytest.mark.slow
def test_samples_of_a_label_and_the_likelihood_match_enumeration(device):
    dbn = randomised(DBN([5, 4, 3], classes=2), scale=1.2).to(device)
    dbn.top.weight.data[:, 4:] = 2 * torch.tensor([1.0, -1.0]).repeat(dbn.top.n_visible // 2 - 2)  # Labels that matter.
    joint, wanted = with_each_label(dbn), torch.arange(20_000) % 2
    samples = dbn.sample(20_000, 40, label=wanted).cpu()
    for label, chances in enumerate(joint / joint.sum(1, keepdims=True)):
        assert enumeration.p_value(samples[wanted == label], chances) > LEAST_P_VALUE
        assert enumeration.p_value(samples[wanted != label], chances) < LEAST_P_VALUE
    estimate = log_likelihood(dbn, samples[:50], samples=40_000, method="ais", steps=500, seed=0)
    truth = np.log(joint.sum(0)[enumeration.codes(samples[:50])]).mean()
    assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1


@pytest.mark.slow
def test_a_labelled_net_learns_to_draw_and_to_name_each_class(backend, tmp_path):
    (data, labels), dbn = examples(5000), DBN([12, 10, 12], classes=3)
    fit(dbn, data, labels=labels.numpy(), epochs=40, validation=data, seed=0, progress=False, backend=backend)
    torchstoch.save(dbn, tmp_path / "model.pt")
    dbn = torchstoch.load(tmp_path / "model.pt")
    assert (dbn.label_probabilities(data).argmax(1) == labels).float().mean() > 0.98
    for label, pattern in enumerate(PATTERNS):
        assert (dbn.sample(300, 400, label=label).mean(0) - pattern).abs().max() < 0.2


@pytest.mark.parametrize("options", [{}, {"classes": 3}, {"visible": "gaussian"}])
def test_a_classifier_computes_the_nets_features_from_copies(options, device):
    dbn, images = randomised(DBN([12, 8, 6], **options)).to(device), torch.rand(5, 1, 3, 4, device=device)
    classifier, before = dbn.classifier(4).eval(), array(dbn(images))
    np.testing.assert_allclose(array(classifier[:-1](images)), before, atol=1e-6)
    fine_tune(classifier, images, [0, 1, 2, 3, 0], epochs=2, progress=False)
    np.testing.assert_array_equal(array(dbn(images)), before)


@pytest.mark.slow
def test_fine_tuning_learns_repeatably_from_other_rows(device):
    fit(dbn := DBN([12, 8], device=device), examples(2000)[0], epochs=30, progress=False)
    few, test, state = examples(30), examples(1000), torch.get_rng_state()
    classifiers = [dbn.classifier(3) for _ in range(2)]
    histories = [fine_tune(each, *few, epochs=200, validation=test, seed=0, progress=False) for each in classifiers]
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(*(each.state_dict() for each in classifiers), rtol=0, atol=0)
    error = (classifiers[0](test[0].to(device)).argmax(1).cpu() != test[1]).double().mean()
    assert histories[0][-1]["validation_error"] == error < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(DBN([4, 3, 2]), torch.eye(4), labels=[0, 1, 0, 1]), "labels go with a DBN that has classes"),
        (lambda: fit(DBN([4, 3, 2], classes=2), torch.eye(4)), "labels go with"),
        (lambda: fit(DBN([4, 3, 2], classes=2), torch.eye(4), labels=[1, 2, 1, 2]), "from 0 to 1, but run from 1 to 2"),
        (lambda: DBN([4, 3, 2]).sample(1, label=0), "classes="),
        (lambda: DBN([4, 3], classes=2), "two hidden layers"),
        (lambda: fine_tune(nn.Linear(4, 2), torch.eye(4), [0, 1]), "there are 4 rows"),
        (lambda: fine_tune(nn.Linear(4, 2), DataLoader(torch.eye(4), sampler=[3, 1]), [0, 1]), "cannot be matched"),
        (lambda: fine_tune(nn.Linear(3, 2), torch.eye(4), [0, 1, 0, 1]), "rows of 4 values"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_adversarial_step_crosses_a_linear_boundary_squarely():
    net, rows, labels = torch.nn.Linear(5, 2), torch.randn(4000, 5), torch.randint(2, (4000,))
    moves = _made_harder(net, rows, labels, 3.0) - rows
    toward_first = torch.nn.functional.normalize(net.weight[0] - net.weight[1], dim=0).detach()
    lengths = moves.norm(dim=1)
    torch.testing.assert_close(moves, (lengths * (2 * labels - 1))[:, None] * toward_first, atol=1e-4, rtol=0)
    assert abs(lengths.mean() - 1.5) < 5 * (0.75 / 4000) ** 0.5
    assert net.training
    assert net.weight.grad is None


def test_fine_tuning_in_two_threads_gives_what_it_gives_alone():
    images, labels = examples(200)
    start = nn.Sequential(nn.Dropout(0.2), nn.Linear(12, 3))

    def tuned(seed):
        classifier = copy.deepcopy(start)
        fine_tune(classifier, images, labels, epochs=10, seed=seed, progress=False)
        return classifier[1].weight

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(tuned, range(2)))
    assert all(torch.equal(weight, tuned(seed)) for seed, weight in enumerate(together))
    assert not torch.equal(*together)
