"""`PCD` in a user's loop, and `fit` with a user's optimizer."""

import copy
import io

import enumeration
import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS, randomised

from torchstoch.nn import DBN, RBM, ContrastiveDivergence, SigmoidBeliefNet
from torchstoch.optim import SGLD, AutoSGD, CenteredAdam, DecayingSGD, PolyakAveraging
from torchstoch.training import PCD, _checkpoint, fit
from torchstoch.training._trainer import Trainer

TEACHER = enumeration.teacher()
DATA = enumeration.draw_rows(TEACHER, 4000)
OPTIMIZERS = {
    "averaged SGD": lambda parameters: PolyakAveraging(DecayingSGD(parameters, lr=0.5, power=0), eta=8),
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.02),
    "AutoSGD": AutoSGD,
    "averaged CenteredAdam": lambda parameters: PolyakAveraging(CenteredAdam(parameters), eta=8),
    "averaged SGLD": lambda parameters: PolyakAveraging(SGLD(parameters, 0.5, 10**6), eta=8),
}


def gap(model):
    """The divergence from the teacher, as a fraction of that of independent columns."""
    truth, rows = enumeration.marginal(TEACHER), enumeration.states(8)
    rates = truth @ rows
    independent = rows @ np.log(rates) + (1 - rows) @ np.log(1 - rates)
    return truth @ np.log(truth / enumeration.marginal(model)) / (truth @ (np.log(truth) - independent))


def batches(steps, start=0):
    return (DATA[100 * (step % 40) :][:100] for step in range(start, start + steps))


def assert_identical(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 1500])
def test_a_loop_learns_the_teacher(backend, steps):
    trainer = PCD(rbm := RBM(8, 8), steps=steps, backend=backend)
    for batch in batches(1500):
        trainer.step(batch)
    iterate = rbm.weight.clone()
    with trainer.averaged():
        average = rbm.weight.clone()
    assert torch.equal(rbm.weight, iterate)
    trainer.finish()
    assert torch.equal(rbm.weight, average)
    assert not torch.equal(average, iterate)
    assert gap(rbm) < 0.1


@pytest.mark.slow
def test_one_trainer_after_another_takes_a_dbn_through_its_stages():
    dbn, stages = DBN([8, 8, 6]), []
    for _ in range(4):
        trainer = PCD(dbn, steps=800)
        for batch in batches(800):
            trainer.step(batch)
        stages.append(trainer.stage)
        assert torch.equal(dbn.generative[0].weight, dbn.recognition[0].weight.T) == (trainer.stage != "joint")
    assert stages == ["layer 1", "layer 2", "joint", "joint"]
    assert gap(dbn) < 0.1
    with pytest.raises(ValueError, match="would undo this net's joint training"):
        PCD(dbn, stage="layer 1")


def test_the_gradient_is_that_of_the_exact_likelihood(backend):
    rbm, chains = randomised(RBM(8, 4), seed=1), 40_000
    trainer = PCD(
        rbm, torch.optim.SGD(rbm.parameters()), chains=chains, gibbs_steps=30, weight_decay=0.1, backend=backend
    )
    trainer.backward(trainer.sample(DATA))
    log_z = rbm.free_energy(enumeration.states(8)).neg().logsumexp(0)
    loss = rbm.free_energy(DATA).mean() + log_z + 0.05 * rbm.weight.square().sum()
    for parameter, exact in zip(rbm.parameters(), torch.autograd.grad(loss, list(rbm.parameters())), strict=True):
        assert (parameter.grad - exact).abs().max() < MOST_STANDARD_ERRORS * 0.5 / chains**0.5 < exact.abs().max()


def test_the_fused_step_equals_its_three_parts():
    fused, split = RBM(8, 40), RBM(8, 40)
    split.load_state_dict(fused.state_dict())
    whole, parts = PCD(fused, seed=0, lr=0.5), PCD(split, seed=0, lr=0.5)
    for batch in batches(3):
        whole.step(batch)
        assert fused.weight.grad is None
        parts.backward(parts.sample(batch))
        parts.update()
    torch.testing.assert_close(fused.state_dict(), split.state_dict())


@pytest.mark.parametrize("value", [-0.01, 1.01, float("nan"), float("inf")])
def test_a_later_batch_is_checked_and_read_like_the_first(value):
    models = [copy.deepcopy(start := RBM(40, 4)), start]
    trainers, loss, grey = [PCD(each, seed=0) for each in models], ContrastiveDivergence(RBM(40, 4)), torch.rand(9, 40)
    spoilt = grey.clone()
    spoilt[-1, -1] = value
    for _ in range(3):
        trainers[0].step(grey)
        trainers[1].step(grey.numpy())
        for call in (trainers[0].step, loss):
            with pytest.raises(ValueError, match=r"batch (must lie in|contains NaN)"):
                call(spoilt)
    assert_identical(*models)


def test_a_users_centered_adam_is_fused_and_seen_by_its_scheduler(monkeypatch):
    monkeypatch.delattr(Trainer, "backward")
    optimizer = CenteredAdam((rbm := RBM(8, 4)).parameters())
    scheduler, trainer = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0), PCD(rbm, optimizer)
    weights = [rbm.weight.clone()]
    for batch in batches(3):
        trainer.step(batch)
        scheduler.step()
        weights.append(rbm.weight.clone())
    assert [torch.equal(*weights[index : index + 2]) for index in range(3)] == [False, False, True]


@pytest.mark.parametrize("name", [None, "averaged SGD", "averaged CenteredAdam"])
def test_a_loop_resumes_exactly_and_a_look_changes_nothing(backend, name):
    def build(model, **options):
        return PCD(model, name and OPTIMIZERS[name](model.parameters()), backend=backend, **options)

    first, file = RBM(8, 4), io.BytesIO()
    unbroken = copy.deepcopy(first)
    trainer, reference = build(first, seed=1), build(unbroken, seed=1)
    for batch in batches(45):
        trainer.step(batch)
        with trainer.averaged():
            pass
    torch.save([first.state_dict(), trainer.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    trainer = build(resumed := RBM(8, 4))
    trainer.load_state_dict(state)
    resumed.load_state_dict(weights)
    for batch in batches(45, 45):
        trainer.step(batch)
    for batch in batches(90):
        reference.step(batch)
    trainer.finish()
    reference.finish()
    assert_identical(resumed, unbroken)


def test_weights_that_are_changed_between_steps_are_seen(backend):
    trainer = PCD(rbm := RBM(8, 4), weight_decay=0, backend=backend)
    trainer.step(DATA)
    with torch.no_grad():
        rbm.visible_bias.fill_(50)
    trainer.backward(trainer.sample(DATA))
    torch.testing.assert_close(rbm.visible_bias.grad, 1 - DATA.mean(0))
    rbm.weight = torch.nn.Parameter(torch.zeros(4, 8))
    with pytest.raises(ValueError, match="replaced, resized or moved"):
        trainer.step(DATA)


def test_a_frozen_parameter_stays(backend):
    rbm = randomised(RBM(8, 4))
    before = copy.deepcopy(rbm)
    rbm.hidden_bias.requires_grad_(False)
    PCD(rbm, backend=backend).step(DATA)
    assert torch.equal(rbm.hidden_bias, before.hidden_bias)
    assert not torch.equal(rbm.weight, before.weight)


def test_misuse_is_refused():
    rbm = RBM(8, 4)
    trainer = PCD(rbm, steps=1)
    for call, message in [
        (lambda: PCD(SigmoidBeliefNet([8, 4])), "use fit"),
        (lambda: PCD(RBM(8, 4).bfloat16()), "round most steps away"),
        (lambda: PCD(rbm, torch.optim.SGD(RBM(8, 4).parameters())), "lacks some of the parameters"),
        (lambda: PCD(rbm, torch.optim.LBFGS(rbm.parameters())), "needs no closure"),
        (lambda: PCD(rbm, torch.optim.SGD(rbm.parameters()), lr=1), "lr is a setting of the default"),
        (lambda: fit(rbm, DATA, optimizer=torch.optim.SGD(rbm.parameters())), "must be a function"),
        (lambda: fit(rbm, DATA, optimizer=AutoSGD, eta=2), "eta is a setting of the default"),
        (lambda: trainer.step(255 * DATA), "batch must lie in"),
        (lambda: trainer.step(DATA[:, :7]), "batch has shape"),
        (trainer.update, "no gradient"),
        (lambda: trainer.backward([trainer.sample(DATA), trainer.sample(DATA)][0]), "latest call"),
        (lambda: [trainer.step(DATA) for _ in range(2)], "all of steps=1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with trainer.averaged(), pytest.raises(RuntimeError, match="holds its average"):
        trainer.step(DATA)


def test_divergence_is_reported():
    def make(parameters):
        return torch.optim.SGD(parameters, 1e4)

    trainer = PCD(rbm := RBM(8, 4), make(rbm.parameters()), steps=20)
    with pytest.raises(FloatingPointError, match="the learning rate, so lower it"):
        list(map(trainer.step, batches(20)))
    with pytest.raises(FloatingPointError, match="the optimizer's learning rate"):
        fit(RBM(8, 4), DATA, optimizer=make, epochs=2, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fit_learns_with_any_optimizer(name):
    fit(dbn := DBN([8, 8, 6]), DATA, optimizer=OPTIMIZERS[name], epochs=50, batch_size=250, seed=0, progress=False)
    assert gap(dbn) < 0.1


def test_fit_keeps_a_wrappers_average():
    iterates = []

    def make(parameters):
        optimizer = torch.optim.SGD(parameters, 0.5)
        optimizer.register_step_post_hook(lambda *_: iterates.append(parameters[0].detach().clone()))
        return PolyakAveraging(optimizer)

    fit(rbm := RBM(8, 4), DATA, optimizer=make, epochs=3, batch_size=250, progress=False)
    assert len(iterates) == 48
    torch.testing.assert_close(rbm.weight, torch.stack(iterates).mean(0))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fit_resumes_exactly_with_any_optimizer(name, tmp_path, monkeypatch):
    def interrupt_every_other_record(_):
        records.append(None)
        if len(records) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(_checkpoint.Checkpoint, "is_due", lambda _: True)
    settings = {"optimizer": OPTIMIZERS[name], "epochs": 2, "seed": 0, "progress": False}
    resumed, records, path = DBN([8, 5, 4]), [], tmp_path / "run.pt"
    fit(unbroken := copy.deepcopy(resumed), DATA, **settings)
    for attempt in range(20):
        torch.manual_seed(attempt)
        try:
            fit(resumed, DATA, checkpoint=path, callback=interrupt_every_other_record, **settings)
            break
        except KeyboardInterrupt:
            pass
    assert attempt == 5
    assert_identical(resumed, unbroken)
    for other in (None, lambda parameters: torch.optim.Adam(parameters, 0.021)):
        with pytest.raises(ValueError, match="its optimizer is"):
            fit(DBN([8, 5, 4]), DATA, checkpoint=path, **settings | {"optimizer": other})
