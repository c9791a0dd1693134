"""The defaults at any width, and what happens when steps go wrong all the same."""

import copy

import ising
import pytest
import torch
from clustered import Clusters, independent_log_likelihood
from enumeration import draw_rows, teacher

from torchstoch.evaluation import check_samples
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import PCD, _checkpoint, _loop, _settings, fit
from torchstoch.training._chains import Chains
from torchstoch.training._trainer import Trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DATA = draw_rows(teacher(), 1000).float()
QUIET = {"seed": 0, "progress": False}
ROUGH = {"chains": 64, "steps": 500, **QUIET}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "settings", "loss"), [(100, {}, 0.8), (288, {"lr": 0.016, "weight_decay": 1e-5}, 1)]
)
def test_ordered_spins_are_learned_within_each_mode(hidden, settings, loss):
    """Independent spins within each mode would lose 1.5 nats."""
    data, test = ising.draw(8000, 1.8, seed=0), ising.draw(2000, 1.8, seed=1)
    fit(rbm := RBM(144, hidden, visible="spin"), data, **settings, **QUIET)
    assert log_likelihood(rbm, test, **ROUGH).value > ising.log_likelihood(test, 1.8) - loss
    energy, _ = ising.energy_and_heat(rbm.sample(1000, 300, progress=False), 1.8)
    assert energy == pytest.approx(ising.exact_energy_and_heat(1.8)[0], rel=0.02)


def test_chains_whose_jumps_are_refused_stop_jumping_and_are_renewed_at_once(monkeypatch):
    jumps, corrections = [], []
    monkeypatch.setattr(Chains, "jump", lambda chains, *_: jumps.append(chains.jumps.acceptance.mul_(0.9)))
    correct = _loop.correct_iterate
    monkeypatch.setattr(_loop, "correct_iterate", lambda *given: corrections.append(given[0].steps) or correct(*given))
    fit(RBM(40, 4), Clusters.of([0.7, 0.3], 40, 0.02).draw(1000), epochs=1, batch_size=10, **QUIET)
    assert [len(jumps)] == corrections == [32]


@pytest.mark.slow
def test_a_model_that_is_too_small_for_critical_spins_says_so():
    data, test = ising.draw(8000, 2.269, seed=0), ising.draw(2000, 2.269, seed=1)
    fit(rbm := RBM(144, 100, visible="spin"), data, **QUIET)
    check = check_samples(rbm.sample(2000, 300, progress=False), data, test, model=rbm)
    assert check.figures()["samples"]["covariance_correlation"] > 0.8
    assert "add hidden units" in check.verdict


def test_wolffs_draws_have_kaufmans_energy():
    energies = ising.energies(ising.draw(2000, 2.269, seed=0, side=6)) / 36
    exact, _ = ising.exact_energy_and_heat(2.269, side=6)
    assert abs(energies.mean() - exact) < 5 * energies.std() / 2000**0.5


def test_the_defaults_train_a_small_table(capsys):
    data, test = DATA[:100], DATA[100:]
    fit(rbm := RBM(8, 16), data, seed=0)
    assert "chose weight_decay=" in capsys.readouterr().err
    assert log_likelihood(rbm, test).value > independent_log_likelihood(data, test)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [8, 1000])
def test_a_column_of_zeros_with_a_long_tail_does_not_diverge(hidden, capsys):
    data = torch.randn(100, 3)
    data[:, 0] = (2 * data[:, 0]).exp() * (torch.rand(100) < 0.1)
    history = fit(RBM(3, hidden, visible="gaussian"), data, epochs=1000, seed=0)
    assert history[-1]["pseudo_likelihood"] > history[0]["pseudo_likelihood"] + 0.5
    # Among so many units a far mode can open at once. That costs a retreat, and never a warning or the run.
    assert hidden == 1000 or "went wrong" not in capsys.readouterr().err


def spoil_once(monkeypatch, step):
    """The weights turn to NaN at the end of the block of this step, unless the rate has been halved."""
    end_block = Trainer.end_block

    def spoil(trainer):
        if step <= trainer.steps < step + 32 and trainer.schedule.lr > 0.6 * _settings.default_lr(100):
            trainer.parameters[0].detach().fill_(torch.nan)
        end_block(trainer)

    monkeypatch.setattr(Trainer, "end_block", spoil)


def test_steps_that_go_wrong_are_taken_again_more_gently(backend, monkeypatch, capsys, tmp_path):
    def interrupt(record):
        if record["epoch"] == 15:
            raise KeyboardInterrupt

    spoil_once(monkeypatch, 100)
    monkeypatch.setattr(_checkpoint.Checkpoint, "is_due", lambda _: True)
    settings = {"epochs": 20, "batch_size": 100, "seed": 0, "backend": backend}
    history = fit(rbm := copy.deepcopy(resumed := RBM(8, 8)), DATA, **settings)
    assert "goes back to step 90 with half the rate" in capsys.readouterr().err
    assert [record["epoch"] for record in history] == list(range(1, 21))
    assert log_likelihood(rbm, DATA).value > independent_log_likelihood(DATA, DATA)
    with pytest.raises(KeyboardInterrupt):
        fit(resumed, DATA, checkpoint=tmp_path / "run.pt", callback=interrupt, **settings)
    fit(resumed, DATA, checkpoint=tmp_path / "run.pt", **settings)
    torch.testing.assert_close(resumed.state_dict(), rbm.state_dict(), rtol=0, atol=0)


def test_a_default_rate_that_is_far_too_high_is_halved_until_it_serves(monkeypatch):
    monkeypatch.setattr(_settings, "default_lr", lambda *_: 20.0)
    fit(rbm := RBM(8, 8), DATA, epochs=25, batch_size=50, **QUIET)
    assert log_likelihood(rbm, DATA).value > independent_log_likelihood(DATA, DATA) - 1


@pytest.mark.parametrize("steps", [None, 600])
def test_a_loop_over_pcd_goes_back_too(steps, monkeypatch):
    spoil_once(monkeypatch, 520)
    trainer = PCD(rbm := RBM(8, 8), steps=steps, gibbs_steps=1, seed=0)
    for step in range(600):
        trainer.step(DATA[100 * (step % 10) :][:100])
    trainer.finish()
    assert log_likelihood(rbm, DATA).value > independent_log_likelihood(DATA, DATA)
