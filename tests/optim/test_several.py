"""Several optimizers in one wrapper, against the same optimizers stepped side by side."""

import copy
import pickle

import pytest
import torch
from optimizers import assert_identical, loss_of, new_model, outcome, train, weights
from torch.optim import AdamW, Muon, lr_scheduler
from trainer_workers import OPTIMIZERS, assert_is_the_average, run_lightning, run_transformers

from torchstoch.optim import PolyakAveraging, PostHocAveraging


def parts(parameters):
    parameters = list(parameters)
    matrices, rest = ([each for each in parameters if (each.ndim == 2) == wanted] for wanted in (True, False))
    return [Muon(matrices, 0.05), AdamW(rest, 0.02)]


@pytest.mark.filterwarnings("error")
def test_a_scheduler_a_scaler_and_a_copy_see_one_optimizer():
    model, twin = new_model(), new_model()
    optimizer, apart = PolyakAveraging(parts(model.parameters())), parts(twin.parameters())
    schedulers = [lr_scheduler.CosineAnnealingLR(each, 8) for each in (optimizer, *apart)]
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    iterates = []
    for index in range(6):
        for factor in [torch.inf] * (index == 2) + [1]:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, index) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        twin.zero_grad()
        loss_of(twin, index).backward()
        for each in (*apart, *schedulers):
            each.step()
        iterates.append(weights(twin))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_identical(weights(model), iterates[-1])
    means = [sum(each) / 6 for each in zip(*iterates, strict=True)]
    torch.testing.assert_close(outcome(*pickle.loads(pickle.dumps((model, optimizer))))[4:], means)
    assert {"momentum_buffer", "average_aside"} <= set(optimizer.state[model[0].weight])
    assert {"exp_avg", "average_aside"} <= set(optimizer.state[model[0].bias])


def test_a_closure_runs_once_and_a_length_can_be_chosen():
    model = new_model()
    optimizer = PostHocAveraging(parts(model.parameters()))
    calls = []
    train(model, optimizer, range(30), lambda *given: calls.append(1) or loss_of(*given))
    assert len(calls) == 30
    length = optimizer.choose_length(lambda: loss_of(model, 0), model, lengths=[0, 0.1, 0.3])
    with optimizer.averaged(model):
        assert loss_of(model, 0) == optimizer.length_scores[length] == min(optimizer.length_scores.values())


@pytest.mark.filterwarnings("ignore")
def test_both_callbacks_take_them(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    pytest.importorskip("transformers")
    monkeypatch.setitem(OPTIMIZERS, "several", lambda parameters: PolyakAveraging(parts(parameters), eta=2))
    module = run_lightning(tmp_path, "several")
    assert_is_the_average(module.state_dict(), module.iterates)
    trainer = run_transformers(tmp_path, "several")
    assert_is_the_average(trainer.model.state_dict(), trainer.iterates)
    resumed = run_transformers(tmp_path, "several", resume=tmp_path / "checkpoint-4")
    assert_identical(resumed.model.state_dict(), trainer.model.state_dict())


class Counting(torch.optim.SGD):
    """As some libraries' optimizers do, it keeps one count in `state` and adds another to its `state_dict`."""

    count = 0

    def step(self, closure=None):
        self.state["k"] = self.state.get("k", 0) + len(self.param_groups[0]["params"])
        self.count += len(self.param_groups[0]["params"])

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


def test_state_that_belongs_to_no_parameter_goes_back_to_its_own_optimizer():
    first, *rest = new_model().parameters()
    optimizer, resumed = (PolyakAveraging([Counting([first]), Counting(rest)]) for _ in range(2))
    optimizer.step()
    resumed.load_state_dict(optimizer.state_dict())
    assert [(each.state["k"], each.count) for each in resumed.optimizers] == [(1, 1), (3, 3)]


def test_what_is_ambiguous_is_refused():
    model = new_model()
    with pytest.raises(ValueError, match="share a parameter"):
        PolyakAveraging([AdamW(model.parameters()), AdamW(model[0].parameters())])
    optimizer = PolyakAveraging(parts(model[0].parameters()))
    with pytest.raises(ValueError, match="add it to one of them"):
        optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.optimizers[-1].add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(2))
    assert len(optimizer.state) == 4
    with pytest.raises(ValueError, match="cycle_momentum"):  # The two keep their momenta under different names.
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
