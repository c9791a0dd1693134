"""Files of format 1, which every release must open. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import torchstoch
from torchstoch import mcmc, optim
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet
from torchstoch.training import fit

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
DATA = (torch.arange(40)[:, None] * torch.arange(1, 7) % 7 < 3).float()
MODELS = {
    "rbm": lambda: RBM(6, 3),
    "gaussian-rbm": lambda: RBM(6, 3, visible="gaussian"),
    "dbn": lambda: DBN([6, 4, 3], classes=2),
    "sigmoid-belief-net": lambda: SigmoidBeliefNet([6, 4, 3]),
}


def train(name, model, **options):
    labels = DATA[:, 0] if name == "dbn" else None
    return fit(model, DATA, labels=labels, epochs=4, seed=0, progress=False, **options)


def sample(path, draws):
    return mcmc.sample(
        lambda x: -x.square().sum(1), torch.zeros(16, 2), kernel=mcmc.HMC(), draws=draws, warmup=50, checkpoint=path
    )


def averaged_sgd(weight):
    return optim.PolyakAveraging(optim.DecayingSGD([weight], lr=1, power=0))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_likelihood_that_it_gave(name):
    model, expected = (
        torchstoch.load(FOLDER / f"{name}.pt"),
        json.loads((FOLDER / "likelihoods.json").read_bytes())[name],
    )
    estimate = log_likelihood(model, DATA, seed=0)
    assert estimate.value == pytest.approx(expected, abs=1e-5 + 8 * estimate.stderr)


@pytest.mark.parametrize("name", MODELS)
def test_a_half_finished_run_goes_on_to_as_good_an_end(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.checkpoint", tmp_path)
    before, new, model = torch.load(path)["training"]["history"], [], MODELS[name]()
    assert train(name, model, checkpoint=path, callback=new.append) == before + new
    assert min(len(before), len(new)) > 0
    (ended := MODELS[name]()).load_state_dict(torch.load(FOLDER / "resumed.pt")[name])
    now, then = (log_likelihood(each, DATA, seed=0).value for each in (model, ended))
    assert now > then - 0.1


def test_a_sampler_goes_on(tmp_path):
    path = shutil.copy(FOLDER / "sampler.checkpoint", tmp_path)
    before = torch.load(path)["run"][1]["kept"]["position"]
    assert torch.equal(sample(path, 100).draws[:, :20], before)


def test_an_optimizer_goes_on():
    optimizer = averaged_sgd(weight := torch.tensor([4.0], requires_grad=True))
    optimizer.load_state_dict(torch.load(FOLDER / "optimizer.pt"))  # After the iterates 1 to 4.
    weight.grad = -torch.ones(1)
    optimizer.step()
    with optimizer.averaged():
        assert weight.item() == 3


def test_a_pickled_gaussian_model_opens():
    pickled = torch.load(FOLDER / "gaussian-rbm.pickle", weights_only=False)
    assert torch.equal(pickled.free_energy(DATA), torchstoch.load(FOLDER / "gaussian-rbm.pt").free_energy(DATA))


def test_a_pickled_classifier_of_real_values_opens():
    classifier, logits = torch.load(FOLDER / "gaussian-classifier.pickle", weights_only=False)
    torch.testing.assert_close(classifier(DATA), logits)
