"""The contract of every average, in every setting.

Scoring or saving it changes neither training nor a frozen weight; what is scored is what is saved; resuming is exact.
"""

import copy
import gc
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from layers import Merging, Model, awkward_model
from optimizers import assert_identical, batch, loss_of
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from torchstoch.optim import AutoSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging, WeightedAveraging

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is", "ignore:BatchNorm's statistics")


def adam(parameters):
    return torch.optim.Adam(parameters, 0.05)


def muon_and_adamw(parameters):
    matrices, rest = ([each for each in parameters if (each.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, 0.05), torch.optim.AdamW(rest, 0.05)]


def adagrad_and_adam(parameters):
    """Only the first has a state before its first step."""
    return [torch.optim.Adagrad(parameters[:2], 0.1), adam(parameters[2:])]


WRAPPERS = {
    "Polyak": partial(PolyakAveraging, eta=2),
    "Exponential": partial(ExponentialAveraging, decay=0.8),
    "Weighted": partial(WeightedAveraging, weight=abs),
    "PostHoc": PostHocAveraging,
}
SETTINGS = {
    "plain": (adam, {}),
    "every": (adam, {"every": 2}),
    "bfloat16": (adam, {"dtype": torch.bfloat16}),
    "cpu": (adam, {"device": "cpu"}),
    "capturable": (adam, {"capturable": True}),
    "several": (muon_and_adamw, {}),
    "Adagrad": (partial(torch.optim.Adagrad, lr=0.1), {}),
    "AutoSGD": (AutoSGD, {}),
}


def wrapped(wrapper, inner, options, parameters):
    return wrapper(inner(parameters), **options)


CASES = {
    f"{name}-{setting}": partial(wrapped, wrapper, *SETTINGS[setting])
    for name, wrapper in WRAPPERS.items()
    for setting in SETTINGS
}
CASES["Exponential-Adagrad and Adam"] = partial(wrapped, WRAPPERS["Exponential"], adagrad_and_adam, {})
CASES |= {"AutoSGD": AutoSGD, "AutoSGD-capturable": partial(AutoSGD, capturable=True)}
SHARED_CODE = ("Polyak", "Weighted")  # They differ from the exponential average in one formula.
DISTINCT = [name for name in CASES if not name.startswith(SHARED_CODE)]
HALF = ["Exponential-plain", "PostHoc-bfloat16", "AutoSGD"]
BATCHES = [batch(index)[0] for index in range(2)]


def cases(names):
    pairs = [(name, torch.float32) for name in names] + [(name, torch.bfloat16) for name in HALF]
    return pytest.mark.parametrize(("name", "dtype"), pairs, ids=lambda value: str(value).removeprefix("torch."))


def build(name, dtype, seed=0):
    model = awkward_model(seed, dtype)
    return model, CASES[name]([each for each in model.parameters() if each.requires_grad])


def train(model, optimizer, steps, between=lambda: None):
    for index in steps:
        model.train()
        optimizer.zero_grad()
        loss_of(model, index).backward()
        optimizer.step()
        between()


def everything(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], optimizer.averaged_state_dict(model)])


@torch.no_grad()
def score(model):
    return loss_of(model.eval(), 0)


@cases(CASES)
def test_scoring_and_saving_change_neither_training_nor_a_frozen_weight(name, dtype):
    batches = [each.to(dtype) for each in BATCHES]

    def look():
        with optimizer.averaged(model, batches):
            score(model)
            optimizer.state_dict()
        model.train()
        optimizer.eval()  # In the order of Transformers' Trainer with the callback, which passes no model.
        score(model)
        model.train()
        optimizer.train()
        score(optimizer.averaged_module(model, batches))
        optimizer.averaged_state_dict(model, batches)
        if name.startswith("PostHoc"):
            optimizer.choose_length(lambda: score(model), model, batches, lengths=[optimizer.length])
        model.train()

    results = []
    for between in (look, lambda: None):
        model, optimizer = build(name, dtype)
        frozen = model[0].base.weight.clone()
        train(model, optimizer, range(5), between)
        assert_identical(model[0].base.weight.data, frozen)
        results.append(everything(model, optimizer))
    assert_identical(*results)


@cases(CASES)
def test_what_is_scored_is_what_is_saved(name, dtype):
    batches = [each.to(dtype) for each in BATCHES]
    model, optimizer = build(name, dtype)
    train(model, optimizer, range(3))
    teacher = optimizer.averaged_module(model)
    score(teacher)  # It now holds a merged weight and a cache.
    train(model, optimizer, range(3, 12))
    loaded = awkward_model(1, dtype)
    loaded.load_state_dict(optimizer.averaged_state_dict(model, batches))
    copies = [loaded, optimizer.averaged_module(model, batches), optimizer.averaged_module(model, batches, out=teacher)]
    with optimizer.averaged(model, batches):
        scored = score(model)
    # A copy has been merged and unmerged, which rounds.
    torch.testing.assert_close([score(each) for each in copies], [scored] * 3)
    assert score(model) != scored


@cases(HALF)
def test_a_frozen_weight_stays_even_if_the_optimizer_was_given_it(name, dtype):
    model = awkward_model(0, dtype)
    optimizer = CASES[name](model.parameters())
    frozen = model[0].base.weight.clone()

    def look():
        with optimizer.averaged(model):
            score(model)

    train(model, optimizer, range(8), look)
    assert_identical(model.train()[0].base.weight, frozen)


@pytest.mark.parametrize("order", [1, -1])
def test_another_optimizers_weights_are_not_taken_for_frozen_ones(order):
    model = Model(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).bfloat16()
    optimizers = [PolyakAveraging(torch.optim.SGD(layer.parameters(), 0.01)) for layer in model]
    for optimizer in optimizers:
        train(model, optimizer, range(4))
    before = copy.deepcopy(model.state_dict())
    for optimizer in optimizers:
        optimizer.eval(model)
    for optimizer in optimizers[::order]:
        optimizer.train(model)
    assert_identical(model.state_dict(), before)


def scored_without_the_model(model, optimizer):
    """Return the score of the average, with the calls in the order in which Transformers' Trainer makes them."""
    model.eval()
    optimizer.eval()
    scored = score(model)
    model.train()
    optimizer.train()
    return scored


def test_layers_are_found_in_a_program_that_has_frozen_its_heap():
    model, optimizer = build("Polyak-plain", torch.float32)
    train(model, optimizer, range(8))
    expected = score(optimizer.averaged_module(model))
    gc.freeze()
    try:
        torch.testing.assert_close(scored_without_the_model(model, optimizer), expected)
    finally:
        gc.unfreeze()


def test_a_layer_that_is_added_after_a_swap_is_found():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    optimizer = CASES["Polyak-plain"](model.parameters())
    train(model, optimizer, range(2))
    scored_without_the_model(model, optimizer)
    model.append(Merging(2, 2))
    optimizer.add_param_group({"params": model[1].parameters()})
    train(model, optimizer, range(8))
    expected = score(optimizer.averaged_module(model))
    torch.testing.assert_close(scored_without_the_model(model, optimizer), expected)


def through_a_file(model, optimizer, resumed_model, resumed, _):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed_model.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])


def distributed(model, optimizer, resumed_model, resumed, folder, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(dict(enumerate(get_state_dict(model, optimizer, options=options))), checkpoint_id=folder)
    dcp.load(
        saved := dict(zip("01", get_state_dict(resumed_model, resumed, options=options), strict=True)),
        checkpoint_id=folder,
    )
    set_state_dict(resumed_model, resumed, model_state_dict=saved["0"], optim_state_dict=saved["1"], options=options)


@cases(DISTINCT)
@pytest.mark.parametrize(
    ("carry", "is_swapped"),
    [(through_a_file, False), (through_a_file, True), (distributed, True), (partial(distributed, flatten=True), False)],
    ids=["file", "file, swapped", "distributed, swapped", "flattened"],
)
def test_resuming_is_exact(name, dtype, carry, is_swapped, tmp_path):
    model, optimizer = build(name, dtype)
    train(model, optimizer, range(7))
    if name.startswith("PostHoc"):
        optimizer.length = 0.2
    keys = [set(entry) for entry in optimizer.state_dict()["state"].values()]
    resumed_model, resumed = build(name, dtype, seed=1)
    with optimizer.averaged(model) if is_swapped else nullcontext():
        assert [set(entry) for entry in optimizer.state_dict()["state"].values()] == keys
        carry(model, optimizer, resumed_model, resumed, tmp_path)
    resumed.train()
    results = []
    for pair in ((model, optimizer), (resumed_model, resumed)):
        torch.manual_seed(0)
        train(*pair, range(7, 10))
        results.append(everything(*pair)[::2])
    assert_identical(*results)
