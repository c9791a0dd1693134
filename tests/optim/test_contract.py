"""What a training loop may assume of every optimizer class."""

import copy
import io
import pickle

import pytest
import torch
from optimizers import (
    ALL,
    PARTS,
    assert_identical,
    batch,
    loss_of,
    new_model,
    outcome,
    prepare,
    reference,
    train,
    weights,
)
from torch import nn
from torch.optim import lr_scheduler

from torchstoch.optim import InversePowerLR, PolyakAveraging

pytestmark = pytest.mark.parametrize("name", ALL)


def build(name, **options):
    model = new_model(**options)
    return model, ALL[name](model.parameters())


def total_loss(model):
    return sum(loss_of(model, index).item() for index in range(PARTS))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_it_learns_in_any_dtype(name, dtype):
    if (name, dtype) == ("Polyak(Adam)", torch.float16):
        pytest.skip("Adam's own epsilon is 0 in float16")
    model, optimizer = build(name, dtype=dtype)
    before = total_loss(model)
    train(model, optimizer, range(100))
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert total_loss(model) < 0.8 * before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [0, 1, 6])
def test_resuming_equals_never_stopping(name, dtype, stop):
    model, optimizer = build(name, dtype=dtype)
    train(model, optimizer, range(stop))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    resumed_model, resumed = build(name, seed=1, dtype=dtype)
    resumed_model.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    if name != "Polyak(Adam)":  # Adam loads its own part in its own way.
        assert_identical(resumed.state_dict()["state"], saved[1]["state"])
    for pair in ((model, optimizer), (resumed_model, resumed)):
        train(*pair, range(stop, 11))
    assert_identical(outcome(resumed_model, resumed), outcome(model, optimizer))


def test_state_is_flat(name):
    model, optimizer = build(name)
    train(model, optimizer, range(3))
    saved = optimizer.state_dict()
    assert set(saved) == {"state", "param_groups"}
    assert [dict(optimizer.state[parameter]).keys() for parameter in model.parameters()] == [
        entry.keys() for entry in saved["state"].values()
    ]
    assert all(isinstance(value, torch.Tensor | int | float) for e in saved["state"].values() for value in e.values())


def test_another_models_state_is_refused(name):
    model, optimizer = build(name)
    train(model, optimizer, range(2))
    with pytest.raises(ValueError, match=r"groups of \[4\] parameters, but this optimizer has \[2\]"):
        ALL[name](nn.Linear(3, 3).parameters()).load_state_dict(optimizer.state_dict())
    if name not in ("Pegasos", "SGLD"):  # They keep no tensor.
        other = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        with pytest.raises(ValueError, match="belongs to another model"):
            ALL[name](other.parameters()).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_trains_alone(name, duplicate):
    model, optimizer = build(name)
    lr_scheduler.StepLR(optimizer, 100)
    train(model, optimizer, range(3))
    twin = duplicate((model, optimizer))
    train(*twin, range(3, 9))
    assert_identical(outcome(*twin), reference(name, 9))
    assert_identical(outcome(model, optimizer), reference(name, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
        lambda optimizer: lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=9, cycle_momentum=bool({"momentum", "betas"} & set(optimizer.defaults))
        ),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), InversePowerLR(optimizer)], [2]
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_scheduler_is_obeyed_even_after_loading(name, make):
    model, optimizer = build(name)
    by_hand_model, by_hand = build(name)
    scheduler = make(optimizer)
    for index in range(8):
        optimizer.load_state_dict(optimizer.state_dict())
        settings = {key: optimizer.param_groups[0][key] for key in {"momentum", "betas"} & set(optimizer.defaults)}
        by_hand.param_groups[0].update(settings, lr=scheduler.get_last_lr()[0])
        train(model, optimizer, [index])
        train(by_hand_model, by_hand, [index])
        scheduler.step()
    assert_identical(outcome(model, optimizer), outcome(by_hand_model, by_hand))
    assert not torch.equal(weights(model)[0], reference(name, 8)[0])


def test_a_step_with_no_rate_moves_nothing(name):
    model, optimizer = build(name)
    before = weights(model)
    optimizer.param_groups[0]["lr"] = 0.0
    loss_of(model, 0).backward()
    optimizer.step()
    assert_identical(weights(model), before)
    assert len(optimizer.state) == 4


def test_the_closure_runs_once_and_its_loss_is_returned(name):
    model, optimizer = build(name)
    losses = []

    def closure():
        losses.append(loss_of(model, 0))
        losses[-1].backward()
        return losses[-1]

    prepare(optimizer, 0, lambda index: loss_of(model, index))
    with torch.no_grad():
        assert optimizer.step(closure=closure) is losses[-1]
    assert len(losses) == (2 if name == "SVRG" else 1)


def test_hooks_fire_once_under_a_subclass(name):
    model, optimizer = build(name)

    class Subclass(type(optimizer)):
        def step(self, closure=None):
            return super().step(closure)

    optimizer.__class__ = Subclass
    optimizer._patch_step_function()
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("loaded"))
    train(model, optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["before", "after", "before", "after", "saved", "loaded"]


def test_frozen_unused_and_late_parameters(name):
    model, unused = new_model(), nn.Parameter(torch.ones(3))
    model[0].bias.requires_grad_(False)
    optimizer, before = ALL[name]([*model[0].parameters(), unused]), weights(model)
    train(model, optimizer, range(5))
    assert_identical(weights(model)[1:], before[1:])
    assert not optimizer.state.get(model[0].bias)
    model.zero_grad()
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(5, 12))
    for values in torch.tensor(range(len(outcome(model, optimizer)))).split(4):
        after = [outcome(model, optimizer)[index] for index in values]
        assert [torch.equal(*pair) for pair in zip(after, before, strict=True)] == [False, True, False, False]
    assert unused.isfinite().all()


def test_sparse_gradients_act_as_dense_ones(name):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(7, 3, sparse=sparse)
        optimizer = ALL[name](table.parameters())
        if name == "Polyak(Adam)":  # Adam refuses them. Both Adams agree where every row is used at each step.
            optimizer = PolyakAveraging((torch.optim.SparseAdam if sparse else torch.optim.Adam)(table.parameters()))
        train(
            table,
            optimizer,
            range(6),
            lambda model, index: (
                model(torch.tensor([index % PARTS, 5, 5, *range(7 * ("Adam" in name))])).square().mean()
            ),
        )
        results.append(outcome(table, optimizer))
    torch.testing.assert_close(*results)


def test_a_step_that_overflows_leaves_no_trace(name):
    results = []
    for overflows in (False, True):
        model, optimizer = build(name)
        if name == "Polyak(Adam)":
            optimizer = PolyakAveraging(torch.optim.Adam(model.parameters(), 0.05, fused=True))
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for index, factor in [(0, 1), (1, 1), *[(2, torch.inf)] * overflows, (2, 1), (3, 1)]:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, index)
            scaler.scale(loss * factor).backward()
            if name == "SVRG":
                with pytest.raises(RuntimeError, match=r"needs a closure.*GradScaler"):
                    scaler.step(optimizer)
                return
            if factor == 1 or name != "DampedAdam":  # What it is told to observe is no part of a step.
                prepare(optimizer, index, None)
            scaler.step(optimizer)
            scaler.update()
        results.append(outcome(model, optimizer))
    assert_identical(*results)


def test_a_compiled_step_is_the_same_and_is_not_compiled_again(name):
    torch.compiler.reset()
    model, optimizer = build(name)

    @torch.compile(backend="aot_eager")
    def step(inputs, targets):
        def closure():
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()

        optimizer.step(closure)

    for index in range(12):
        prepare(optimizer, index, lambda part: loss_of(model, part))
        with torch.compiler.set_stance("fail_on_recompile" if index > 3 else "default"):
            step(*batch(index))
    torch.testing.assert_close(outcome(model, optimizer), reference(name, 12))
