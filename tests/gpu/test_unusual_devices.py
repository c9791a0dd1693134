"""Every kind of work with belief nets, with CUDA as the default device and on a device with no float64."""

import enumeration
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised
from simulated_device import SimulatedDevice

import torchstoch
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM, ContrastiveDivergence, SigmoidBeliefNet
from torchstoch.training import PCD, fine_tune, fit

pytestmark = pytest.mark.filterwarnings("ignore:the plain path is in use")
QUIET = {"seed": 0, "progress": False}


@pytest.fixture(params=["default cuda", "mps"])
def place(request):
    with SimulatedDevice(request.param.split()[-1]) as gpu:
        if request.param == "default cuda":
            torch.set_default_device("cuda")
        yield gpu.device


def two_clusters(rows=80):
    return (torch.rand(rows, 12) < 0.03 + 0.94 * (torch.arange(rows) % 2)[:, None]).float()


@pytest.mark.slow
@pytest.mark.parametrize(
    "units",
    [{}, {"visible": "gaussian"}, {"visible": ["categorical", "binary", "gaussian"] * 4, "categories": 2}],
    ids=["binary", "gaussian", "mixed"],
)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_dbn_is_trained_scored_sampled_and_imputed(place, units, has_gaps, tmp_path):
    data = two_clusters()
    known = torch.rand(data.shape) < 0.9
    mask = known if has_gaps else None
    dbn = DBN([12, 5, 4], **units).to(place)
    weights = torch.rand(len(data)) + 0.5
    settings = {"validation": data, "sample_weight": weights, "checkpoint": tmp_path / "run.pt", "mask": mask}
    fit(dbn, data, epochs=2, batch_size=40, **settings, **QUIET)
    loaded = torchstoch.load(tmp_path / "run.pt", device=place)
    assert log_likelihood(loaded, data[:9], mask=mask[:9] if has_gaps else None, samples=5, **QUIET).value < 1e3
    assert dbn.sample(5, 10).device == dbn.impute(data[:4], known[:4], steps=4, **QUIET).mean.device == place


@pytest.mark.parametrize("method", ["exact", "ais", "reverse"])
def test_log_z_is_right(place, method):
    rbm = RBM(5, 4)
    with torch.no_grad():
        rbm.weight.normal_()
    truth = enumeration.log_partition(rbm.cpu())
    rows = rbm.gibbs(torch.rand(300, 5).cpu(), 20, backend="torch")
    estimate = log_partition(rbm.to(place), rows, method=method, steps=30, **QUIET)
    assert estimate.value == pytest.approx(truth, abs=1e-6 + MOST_STANDARD_ERRORS * estimate.stderr)
    assert log_likelihood(rbm, rows[:3], mask=torch.eye(3, 5) < 1, **QUIET).value < 0


def test_a_sigmoid_belief_net_is_trained_and_scored(place, tmp_path):
    data = two_clusters(20)
    net = SigmoidBeliefNet([12, 2]).to(place)
    for _ in range(2):  # The second call reads the checkpoint.
        fit(net, data, epochs=2, checkpoint=tmp_path / "run.pt", **QUIET)
    exact = log_likelihood(net, data, **QUIET)
    annealed = log_likelihood(net, data, method="ais", steps=10, chains=200, **QUIET)
    assert annealed.value == pytest.approx(exact.value, abs=MOST_STANDARD_ERRORS * annealed.stderr)
    assert net.sample(3).device == place


@pytest.mark.slow
def test_labels_and_fine_tuning(place):
    data = two_clusters()
    labels = torch.arange(len(data)) % 2
    dbn = DBN([12, 5, 4], classes=2).to(place)
    fit(dbn, data, labels=labels, epochs=1, **QUIET)
    assert dbn.sample(2, 5, label=1).device == place
    assert log_likelihood(dbn, data[:3], samples=3, **QUIET).value < 0
    classifier = DBN([12, 8]).to(place).classifier(2)
    history = fine_tune(classifier, data, labels, epochs=30, lr=0.05, validation=(data, labels), **QUIET)
    assert history[-1]["validation_error"] < 0.05


def test_loops_of_ones_own(place):
    rbm = RBM(12, 4).to(place)
    data = two_clusters().to(place)
    ContrastiveDivergence(rbm, persistent=True)(data).backward()
    assert rbm.weight.grad.device == place
    trainer = PCD(rbm, seed=0)
    trainer.step(data)
    trainer.load_state_dict(trainer.state_dict())
    trainer.step(data)
    assert trainer.steps_taken == 2


def test_a_model_on_the_cpu_is_trained_whatever_the_default(gpu):
    data = two_clusters()
    models = [randomised(RBM(12, 4)) for _ in range(2)]
    for model, default in zip(models, (None, "cuda"), strict=True):
        torch.set_default_device(default)
        fit(model, data, epochs=2, **QUIET)
        assert log_likelihood(model, data, method="ais", steps=10, **QUIET).value < 0
        assert model.sample(3, 5).is_cpu
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
