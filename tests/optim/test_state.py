"""What other code does to an optimizer's state and hooks, beside what it does to PyTorch's own."""

import copy
import re
from pathlib import Path

import pytest
import torch
from optimizers import ALL, WRAPPERS, assert_identical, new_model, outcome, reference, train
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchstoch import optim
from torchstoch.optim import DecayingSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging


def get_and_delete(state, key):
    entry = state.get(key)
    del state[key]
    return entry


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("take", [get_and_delete, lambda state, key: state.pop(key)])
def test_state_moves_to_a_new_parameter(name, take):
    model = new_model()
    optimizer = ALL[name](model.parameters())
    train(model, optimizer, range(5))
    entry = take(optimizer.state, model[0].weight)
    assert len(optimizer.state) == 3
    model[0].weight = nn.Parameter(model[0].weight.detach().clone())
    optimizer.param_groups[0]["params"][0] = model[0].weight
    optimizer.state[model[0].weight] = entry
    train(model, optimizer, range(5, 9))
    assert_identical(outcome(model, optimizer), reference(name, 9))


def test_the_average_of_a_resized_parameter_starts_again_with_a_warning():
    old = nn.Parameter(torch.zeros(3))
    old.grad = torch.ones(3)
    optimizer = PolyakAveraging(torch.optim.Adam([old]))
    optimizer.step()
    entry = optimizer.state.pop(old)
    entry.update(exp_avg=entry["exp_avg"][:2], exp_avg_sq=entry["exp_avg_sq"][:2])
    new = nn.Parameter(torch.ones(2))
    new.grad = torch.ones(2)
    optimizer.param_groups[0]["params"] = [new]
    with pytest.warns(UserWarning, match="starts again"):
        optimizer.state[new] = entry
    optimizer.step()
    assert optimizer.state[new]["step"] == 2
    assert_identical(optimizer.state[new]["average_aside"], new.detach())


@pytest.mark.parametrize("name", ALL)
def test_missing_keys_and_keys_that_are_no_parameter(name):
    model = new_model()
    optimizer = ALL[name](model.parameters())
    assert optimizer.state.pop(model[0].weight, 7) == 7
    with pytest.raises(KeyError):
        optimizer.state.pop(model[0].weight)
    optimizer.state["epoch"] = 3
    optimizer.state["notes"]["best"] = torch.ones(5)
    assert optimizer.state.setdefault("seen", [1]) == [1]
    train(model, optimizer, range(2))
    resumed = ALL[name](model.parameters())
    if name == "Polyak(Adam)":  # Adam itself can load no such state.
        assert optimizer.state_dict()["state"]["epoch"] == 3
        return
    resumed.load_state_dict(optimizer.state_dict())
    assert (resumed.state["epoch"], resumed.state["seen"], resumed.state["notes"]["best"].sum()) == (3, [1], 5)


@pytest.mark.parametrize("name", ALL)
def test_global_hooks_fire_once_a_step(name):
    model = new_model()
    optimizer = ALL[name](model.parameters())
    calls = []
    with (
        register_optimizer_step_pre_hook(lambda *_: calls.append("before")),
        register_optimizer_step_post_hook(lambda *_: calls.append("after")),
    ):
        train(model, optimizer, range(2))
    assert calls == ["before", "after"] * 2


@pytest.mark.parametrize(
    ("wrapper", "settings"),
    [
        (ExponentialAveraging, {"decay": 0.5, "every": 2}),
        (PolyakAveraging, {"eta": 3, "start": 5}),
        (PostHocAveraging, {"lengths": (0.3, 0.6), "every": 3}),
    ],
)
def test_a_checkpoint_restores_the_wrappers_settings(wrapper, settings):
    model = new_model()
    optimizer = wrapper(torch.optim.SGD(model.parameters(), 0.1), **settings)
    train(model, optimizer, range(4))
    twin = copy.deepcopy(model)
    resumed = wrapper(torch.optim.SGD(twin.parameters()))
    resumed.load_state_dict(optimizer.state_dict())
    assert {name: getattr(resumed, name) for name in settings} == settings
    assert resumed.param_groups[0].keys() == optimizer.param_groups[0].keys()
    train(model, optimizer, range(4, 12))
    train(twin, resumed, range(4, 12))
    assert_identical(outcome(twin, resumed), outcome(model, optimizer))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_copy_of_an_entry_is_a_plain_dict(name):
    model = new_model()
    optimizer = ALL[name](model.parameters())
    train(model, optimizer, range(2))
    assert_identical(copy.deepcopy(optimizer.state[model[0].weight]), optimizer.state_dict()["state"][0])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("oddity", ["CSR", "negative bit", "infinite"])
def test_odd_tensors_in_a_large_model_take_the_plain_step(oddity, momentum):
    results = []
    for company in (1, 70_000):  # Only a large model is given to the fused kernel.
        weight = torch.eye(40)
        gradient = torch.eye(40)
        if oddity == "CSR":
            weight = weight.to_sparse_csr()
            gradient = gradient.to_sparse_csr()
        elif oddity == "negative bit":
            gradient = torch._neg_view(-gradient)
        else:
            gradient[0, 0] = torch.inf
        parameters = [nn.Parameter(weight), nn.Parameter(torch.zeros(company))]
        parameters[0].grad = gradient
        parameters[1].grad = torch.ones(company)
        DecayingSGD(parameters, 0.25, momentum=momentum).step()
        results.append(parameters[0].detach().to_dense())
    assert_identical(*results)
    assert results[1][1, 1] == 0.75


@pytest.mark.parametrize("name", ["AutoSGD", "CenteredAdam", "Polyak(Adam)"])
def test_state_of_format_2_goes_on(name):
    """It was saved after 30 steps, with any average swapped in, and is never regenerated."""
    saved = torch.load(Path(__file__).parent.parent / "fixtures" / "format-2" / "optimizers.pt")[name]
    model = new_model(seed=1)
    model.load_state_dict(saved["model"])
    optimizer = ALL[name](model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    getattr(optimizer, "train", lambda: None)()
    train(model, optimizer, range(30, 35))
    torch.testing.assert_close(outcome(model, optimizer), saved["outcome"], rtol=0, atol=1e-4)


def test_pytorchs_private_names_are_in_one_module():
    private = re.compile(r"torch(\.\w+)*\._[a-z]|from torch.* import .*\b_|\b_optimizer_\w+_hooks")
    users = {path.name for path in Path(optim.__file__).parent.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {"_pytorch.py"}
