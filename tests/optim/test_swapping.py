"""Getting at the average: swapped in, copied out, and with BatchNorm's statistics to match."""

import copy
import itertools
import time
import warnings
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from optimizers import WRAPPERS, assert_identical, loss_of, new_model, outcome, reference, train, weights
from simulated_device import SimulatedDevice, Stream
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.multiprocessing.reductions import StorageWeakRef

from torchstoch.optim import AutoSGD, DecayingSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging

pytestmark = pytest.mark.filterwarnings("error")
AVERAGERS = WRAPPERS | {"AutoSGD": AutoSGD}
INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)) + 3


def trained(name, model=None, steps=8):
    model = model or new_model()
    optimizer = AVERAGERS[name](model.parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


def normalised_model():
    return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))


@pytest.mark.parametrize("name", AVERAGERS)
def test_eval_refreshes_batch_norm_and_train_brings_it_back(name):
    model, optimizer = trained(name, normalised_model())
    before = copy.deepcopy(model.state_dict())
    optimizer.eval(model, (INPUTS + 1).split(16))
    optimizer.eval(model, INPUTS.split(16))
    torch.testing.assert_close(model[1].running_mean, model[0](INPUTS).mean(0))
    optimizer.train()
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("name", AVERAGERS)
@pytest.mark.parametrize("gives_model", [False, True])
def test_stale_statistics_get_one_warning(name, gives_model):
    model, optimizer = trained(name, normalised_model())
    with pytest.warns(UserWarning, match=r"optimizer.eval\(model, batches\)"):
        optimizer.eval(model if gives_model else None)
    optimizer.train()
    optimizer.eval()


def test_layer_norm_and_another_models_batch_norm_get_no_warning():
    _other = trained("Polyak(Adam)", normalised_model())
    _, optimizer = trained("Polyak(Adam)", nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2)))
    optimizer.eval()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = normalised_model()

    def forward(self, left, right, scale=1):
        return self.net((left - right) * scale)


class Record(Pair):
    def forward(self, record):
        return self.net(record["left"] - record["right"])


Batch = namedtuple("Batch", ["left", "right", "label"])


@pytest.mark.parametrize(
    ("kind", "form", "forward"),
    [
        (Pair, lambda left, right: (left, right), None),
        (Pair, lambda left, right: [left, right, 7], None),
        (Pair, lambda left, right: Batch(left, right, 7), None),
        (Pair, lambda left, right: ((left, right), 7), None),
        (Pair, lambda left, right: {"right": right, "left": left, "label": 7}, None),
        (Pair, lambda left, right: ({"right": right, "left": left}, 7), None),
        (Record, lambda left, right: {"right": right, "left": left}, None),
        (Record, lambda left, right: ({"right": right, "left": left}, 7), None),
        (Pair, lambda left, right: (right, left), lambda model, batch: model(batch[1], batch[0])),
    ],
)
def test_batches_of_every_form_refresh(kind, form, forward):
    model = kind()
    _, optimizer = trained("Polyak(Adam)", model.net)
    with optimizer.averaged(model, [form(3 * part, 2 * part) for part in INPUTS.split(16)], forward=forward):
        torch.testing.assert_close(model.net[1].running_mean, model.net[0](INPUTS).mean(0))


def test_a_refresh_leaves_frozen_and_unused_layers_and_other_buffers_alone():
    model = nn.Sequential(*normalised_model(), nn.utils.spectral_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    model[0].unused = nn.BatchNorm1d(2)
    model[0].unused.running_mean += 1
    _, optimizer = trained("Polyak(Adam)", model)
    model[3].eval()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    optimizer.eval(model, INPUTS.split(16))
    changed = {name for name, buffer in model.named_buffers() if not torch.equal(buffer, before[name])}
    assert changed == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


@pytest.mark.parametrize("nested", [True, False])
def test_no_order_of_swaps_loses_the_iterate_or_an_average(nested):
    model = new_model()
    fast = ExponentialAveraging(torch.optim.SGD(model.parameters(), 0.1), decay=0.5)
    slow = PolyakAveraging(fast if nested else torch.optim.SGD(model.parameters(), 0.1))
    for index in range(6):
        train(model, slow if index % 2 else fast, [index])
    expected = {each: outcome(model, each) for each in (fast, slow)}
    for calls in itertools.product(itertools.product([fast, slow], ["eval", "train"]), repeat=4):
        for optimizer, method in calls:
            getattr(optimizer, method)()
        fast.train()
        slow.train()
        assert_identical([outcome(model, each) for each in expected], list(expected.values()))
    with slow.averaged():
        with fast.averaged():
            assert_identical(weights(model), expected[fast][4:])
        assert_identical(weights(model), expected[slow][4:])


@pytest.mark.parametrize("name", AVERAGERS)
def test_weights_loaded_over_the_average_are_kept_with_a_warning(name):
    model, optimizer = trained(name)
    loaded = new_model(seed=1)
    optimizer.eval()
    model.load_state_dict(loaded.state_dict())
    with pytest.warns(UserWarning, match="4 parameters were changed .* training goes on from them"):
        optimizer.train()
    assert_identical(outcome(model, optimizer), 2 * weights(loaded))


@pytest.mark.parametrize("name", AVERAGERS)
def test_a_block_and_a_checkpoint_always_give_the_iterate_back(name):
    model, optimizer = trained(name)
    with pytest.warns(UserWarning, match="the iterate has replaced them"), optimizer.averaged():  # noqa: PT031
        saved = copy.deepcopy(optimizer.state_dict())
        model[0].weight.data.zero_()
    assert_identical(outcome(model, optimizer), reference(name, 8))
    optimizer.load_state_dict(saved)
    with pytest.warns(UserWarning, match="the iterate has replaced them"):
        optimizer.train()
    assert_identical(outcome(model, optimizer), reference(name, 8))


@pytest.mark.parametrize("name", AVERAGERS)
def test_copies_hold_the_average_and_do_not_follow_training(name):
    model, optimizer = trained(name)
    loss = loss_of(model, 0)
    teacher = optimizer.averaged_module(model)
    loss.backward()  # It would raise if the weights had been written to.
    exported = optimizer.averaged_state_dict(model)
    optimizer.zero_grad()
    train(model, optimizer, range(8, 12))
    assert_identical([weights(teacher), list(exported.values())], 2 * [reference(name, 8)[4:]])
    assert not teacher.training
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    assert optimizer.averaged_module(model, out=teacher) is teacher
    assert_identical(weights(model) + weights(teacher), reference(name, 12))
    with pytest.raises(ValueError, match="out has other parameters"):
        optimizer.averaged_module(model, out=nn.Linear(2, 2))


def test_copies_have_fresh_statistics_and_the_model_keeps_its_own():
    model, optimizer = trained("Polyak(Adam)", normalised_model())
    before = copy.deepcopy(model.state_dict())
    teacher = optimizer.averaged_module(model, INPUTS.split(16))
    torch.testing.assert_close(teacher[1].running_mean, teacher[0](INPUTS).mean(0))
    assert_identical(optimizer.averaged_state_dict(model, INPUTS.split(16)), teacher.state_dict())
    assert_identical(model.state_dict(), before)
    assert not teacher[1].training


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this PyTorch has no CUDA support")
@pytest.mark.parametrize("wrapper", [PolyakAveraging, PostHocAveraging])
def test_an_average_stays_on_its_own_device(wrapper):
    with FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        weight = torch.zeros(3, device="cuda")
        weight.grad = torch.ones_like(weight)
        optimizer = wrapper(DecayingSGD([weight], 0.1), device="cpu")
        optimizer.step()
        entry = optimizer.state[weight]
        for disturb in [
            optimizer.step,
            optimizer.eval,
            lambda: optimizer.load_state_dict(optimizer.state_dict()),
            optimizer.train,
            lambda: entry.update({key: value.to("cuda") for key, value in entry.items() if torch.is_tensor(value)}),
        ]:
            disturb()
            held = {value.device.type for value in optimizer.state[weight].values() if torch.is_tensor(value)}
            assert held == {"cpu"}


@pytest.mark.parametrize("wrapper", [PolyakAveraging, PostHocAveraging])
def test_an_average_on_the_cpu_equals_one_beside_the_weights(wrapper, device):
    results = []
    for home in (None, "cpu"):
        model = new_model().to(device)
        optimizer = wrapper(torch.optim.SGD(model.parameters(), 0.1), device=home)
        train(model, optimizer, range(20))
        results.append(outcome(model, optimizer))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", AVERAGERS)
def test_a_model_that_the_optimizer_does_not_train_is_refused(name):
    model, optimizer = trained(name)
    with pytest.raises(ValueError, match="none of this optimizer's parameters"), optimizer.averaged(new_model()):
        pass
    assert_identical(outcome(model, optimizer), reference(name, 8))


@pytest.mark.parametrize("name", AVERAGERS)
@pytest.mark.parametrize("count", [4, 2])  # Mixed precision needs no master for a parameter in float32.
def test_copies_in_place_of_the_models_parameters_are_refused_before_the_first_step(name, count):
    model = new_model()
    optimizer = AVERAGERS[name](model.parameters())
    masters = optimizer.param_groups[0]["params"]
    masters[-count:] = [each.detach().clone() for each in masters[-count:]]
    for master in masters:
        master.grad = torch.ones_like(master)
    with pytest.raises(ValueError, match="would never reach the model"):
        optimizer.step()
    assert_identical(masters, weights(model))


@pytest.mark.parametrize("length", [6, 2**16])  # Only a large model is given to the kernels.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Exponential(SGD)", "Weighted(DecayingSGD)", "PostHoc(DecayingSGD)", "AutoSGD"])
def test_a_parameter_that_holds_infinities_keeps_them(name, dtype, length):
    results = []
    for masked in (-torch.inf, 0):
        weight = nn.Parameter(torch.ones(length, dtype=dtype))
        weight.data[0] = masked
        optimizer = AVERAGERS[name]([weight])
        for _ in range(12):
            weight.grad = weight.detach().nan_to_num(neginf=0)
            optimizer.step()
        with optimizer.averaged():
            assert weight[0] == masked
            results.append(weight.detach()[1:].clone())
    assert_identical(*results)
    assert results[0][0] < 1


@pytest.mark.parametrize("wrapper", [ExponentialAveraging, PostHocAveraging])
@pytest.mark.parametrize("has_closure", [False, True])
def test_an_average_on_the_cpu_is_copied_on_a_second_stream_and_the_host_never_waits(wrapper, has_closure):
    def run(**options):
        model = new_model().cuda()
        optimizer = wrapper(torch.optim.SGD(model.parameters(), 0.1, foreach=False), **options)

        def closure():
            awaited.append(len(gpu.main_stream.awaited))
            for parameter in model.parameters():
                parameter.grad = parameter.detach().sin()

        for index in range(6):
            if index == 1:
                gpu.reset_counts()
            optimizer.step(closure if has_closure else closure())
        return gpu.waits, outcome(model, optimizer)

    with SimulatedDevice() as gpu:
        awaited = []
        waits, found = run(device="cpu")
        assert waits == 0
        assert awaited == [0, 0, 1, 2, 3, 4]  # The device waits for a copy only after the next gradient.
        torch.testing.assert_close(found, run()[1])


@pytest.mark.parametrize("disturbance", ["an inner swap", "new memory"])
def test_a_late_copy_to_the_cpu_still_reads_the_iterate(disturbance, monkeypatch):
    def copy_late():
        time.sleep(0.1)
        seen.append((weight._version, memory.expired()))

    monkeypatch.setattr(Stream, "record_event", lambda _: SimpleNamespace(synchronize=copy_late))
    with SimulatedDevice():
        model = new_model().cuda()
        weight, seen = model[0].weight, []
        inner = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.1, foreach=False))
        outer = ExponentialAveraging(inner, device="cpu")
        train(model, inner, range(3))
        memory = StorageWeakRef(weight.untyped_storage())
        outer.step()
        version = weight._version
        if disturbance == "an inner swap":
            inner.eval(model)
        else:
            weight.data = weight.data.clone()
        outer.state_dict()
    assert seen == [(version, False)]


@pytest.mark.parametrize("wrapper", [ExponentialAveraging, PostHocAveraging])
def test_an_average_on_the_cpu_resumes_from_a_full_state_dict_and_stays_there(wrapper):
    def build():
        model = new_model().cuda()
        return model, wrapper(torch.optim.SGD(model.parameters(), 0.1, 0.5, foreach=False), device="cpu")

    with SimulatedDevice():
        (model, optimizer), (resumed_model, resumed) = build(), build()
        train(model, optimizer, range(4))
        resumed_model.load_state_dict(model.state_dict())
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
        set_optimizer_state_dict(resumed_model, resumed, saved, options=StateDictOptions(full_state_dict=True))
        entry = resumed.state[resumed_model[0].weight]
        assert {key for key, each in entry.items() if torch.is_tensor(each) and each.is_cuda} == {"momentum_buffer"}
        for pair in ((model, optimizer), (resumed_model, resumed)):
            train(*pair, range(4, 7))
        assert_identical(outcome(resumed_model, resumed), outcome(model, optimizer))
