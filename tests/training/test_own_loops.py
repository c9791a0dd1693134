"""What people do around the steps of `PCD` takes effect, or is reported."""

import copy

import enumeration
import numpy as np
import pytest
import torch

from torchstoch.nn import DBN, RBM
from torchstoch.optim import CenteredAdam, PolyakAveraging
from torchstoch.training import PCD, fit

BATCH = enumeration.draw_rows(enumeration.teacher(), 100)


def test_a_step_follows_a_penaltys_gradient_too(backend):
    def stepped(penalty):
        rbm = copy.deepcopy(start)
        rbm.weight.sum().backward()  # What is left from before the trainer does not count.
        trainer = PCD(rbm, torch.optim.SGD(rbm.parameters(), 0.1), seed=0, backend=backend)
        if penalty:
            (penalty * rbm.weight.sum()).backward()
        trainer.step(BATCH)
        return rbm.weight

    start = RBM(8, 4)
    torch.testing.assert_close(stepped(3), stepped(0) - 0.3)


def test_the_optimizers_own_step_is_refused_in_place_of_update():
    optimizer = PolyakAveraging(torch.optim.Adam((rbm := RBM(8, 4)).parameters()))
    trainer = PCD(rbm, optimizer)
    trainer.backward(trainer.sample(BATCH))
    with pytest.raises(RuntimeError, match=r"update\(\) in its place"):
        optimizer.step()
    trainer.update()
    assert trainer.steps_taken == 1


@pytest.mark.parametrize("hidden", [4, 400])
def test_a_mask_acts_alike_through_data(backend, hidden):
    def masked(view):
        trainer = PCD(rbm := copy.deepcopy(start), lr=5, seed=0, backend=backend)
        for _ in range(5):
            trainer.step(BATCH)
            view(rbm.weight).mul_(mask)
        return rbm.weight

    start = RBM(8, hidden)
    mask = torch.rand(hidden, 8) < 0.5
    assert torch.equal(masked(lambda weight: weight.data), masked(torch.Tensor.detach))


def test_a_warm_up_may_start_at_a_learning_rate_of_zero(backend):
    optimizer = CenteredAdam((rbm := RBM(8, 4)).parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    trainer = PCD(rbm, optimizer, backend=backend)
    before = rbm.weight.clone()
    trainer.step(BATCH)
    assert torch.equal(rbm.weight, before)
    scheduler.step()
    trainer.step(BATCH)
    assert 0 < (rbm.weight - before).abs().max() <= 0.016


@pytest.mark.parametrize("steps", [None, 20])
def test_divergence_is_reported_by_update_or_else_by_finish(steps):
    def train():
        for _ in range(20):
            trainer.backward(trainer.sample(BATCH))
            trainer.update()
        if steps is None:
            trainer.finish()

    trainer = PCD(rbm := RBM(8, 4), torch.optim.SGD(rbm.parameters(), 1e4), steps=steps)
    with pytest.raises(FloatingPointError, match="diverged"):
        train()


@pytest.mark.filterwarnings("error")
def test_an_average_of_a_whole_dbn_serves_one_stage():
    optimizer = PolyakAveraging(torch.optim.SGD((dbn := DBN([8, 6, 4])).parameters(), 0.1))
    trainer = PCD(dbn, optimizer)
    for _ in range(5):
        trainer.step(BATCH)
    with trainer.averaged():
        assert torch.equal(dbn.generative[0].weight, dbn.recognition[0].weight.T)
    trainer.finish()
    assert torch.equal(dbn.generative[0].weight, dbn.recognition[0].weight.T)
    with pytest.warns(UserWarning, match="a new optimizer for each stage"):
        PCD(dbn, optimizer).step(BATCH)


@pytest.mark.filterwarnings("error")
def test_scales_from_one_batch_bring_a_warning():
    data = torch.randn(100, 3)
    with pytest.warns(UserWarning, match=r"call start\(data\)"):
        PCD(RBM(3, 4, visible="gaussian")).step(data[:10])
    trainer = PCD(RBM(3, 4, visible="gaussian"))
    trainer.start(data)
    trainer.step(data[:10])


def test_the_state_of_another_optimizer_is_refused():
    rbm = RBM(8, 4)
    trainer = PCD(rbm, PolyakAveraging(torch.optim.Adam(rbm.parameters())))
    trainer.step(BATCH)
    with pytest.raises(ValueError, match="from PolyakAveraging of Adam, and this optimizer is Adam"):
        PCD(rbm, torch.optim.Adam(rbm.parameters())).load_state_dict(trainer.state_dict())


def scheduled(parameters):
    optimizer = torch.optim.SGD(parameters, 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [(scheduled, "has a scheduler"), (lambda each: torch.optim.SGD(each, np.float64(0.1)), "lr is a numpy.float64")],
)
def test_an_optimizer_that_could_not_resume_is_refused_before_training(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(RBM(8, 4), BATCH, optimizer=make, checkpoint=tmp_path / "run.pt")
