import copy

import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS
from optimizers import WRAPPERS, assert_identical, loss_of, new_model, outcome, reference, train, weights
from torch import nn

from torchstoch.optim import DecayingSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging, WeightedAveraging


def average_of(iterates, wrap, dtype=torch.float64):
    weight = nn.Parameter(torch.tensor(100.0, dtype=dtype))
    optimizer = wrap(torch.optim.SGD([weight]))
    for value in iterates:
        weight.data.fill_(value)
        optimizer.step()
    optimizer.eval()
    return weight.item()


@pytest.mark.parametrize(
    ("wrap", "shares"),
    [
        (PolyakAveraging, [1, 1, 1, 1, 1]),
        (lambda inner: PolyakAveraging(inner, eta=2), [1, 2, 3, 4, 5]),
        (lambda inner: PolyakAveraging(inner, eta=4), [1, 4, 10, 20, 35]),
        (lambda inner: PolyakAveraging(inner, start=2), [0, 0, 1, 1, 1]),
        (lambda inner: PolyakAveraging(inner, start=9), [0, 0, 0, 0, 1]),
        (lambda inner: ExponentialAveraging(inner, decay=0.5), [1, 2, 4, 8, 16]),
        (lambda inner: ExponentialAveraging(inner, decay=0), [0, 0, 0, 0, 1]),
        (ExponentialAveraging, 0.999 ** -np.arange(5)),
        (lambda inner: WeightedAveraging(inner, lambda k: (k - 1) % 3), [0, 1, 2, 0, 1]),
        (lambda inner: PostHocAveraging(inner, lengths=[0.5]), [1, 3, 5, 7, 9]),
        (lambda inner: PolyakAveraging(inner, eta=2, every=2), [0, 1, 0, 2, 0]),
        (lambda inner: PolyakAveraging(inner, start=2, every=2), [0, 0, 0, 1, 0]),
        (lambda inner: PolyakAveraging(inner, every=8), [0, 0, 0, 0, 1]),
        (lambda inner: ExponentialAveraging(inner, decay=0.5, every=2), [0, 1, 0, 4, 0]),
        (lambda inner: WeightedAveraging(inner, lambda k: k**2, every=2), [0, 4, 0, 16, 0]),
        (lambda inner: PostHocAveraging(inner, lengths=[0.5], every=2), [0, 1, 0, 3, 0]),
    ],
)
def test_each_iterate_has_its_stated_weight(wrap, shares):
    for iterates in ([1, 2, 3, 4, 5], np.random.default_rng(0).normal(size=5)):
        assert average_of(iterates, wrap) == pytest.approx(np.average(iterates, weights=shares), abs=1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_weight_has_a_single_precision_average(dtype):
    iterates = [1] * 3000 + [2] * 1000
    expected = np.average(iterates, weights=0.999 ** -np.arange(4000))
    assert average_of(iterates, ExponentialAveraging, dtype) == pytest.approx(expected, abs=torch.finfo(dtype).eps)


def test_mixed_dtypes_keep_their_own():
    parameters = [nn.Parameter(torch.zeros(2, dtype=dtype)) for dtype in (torch.bfloat16, torch.float64, torch.cfloat)]
    optimizer = PolyakAveraging(torch.optim.SGD(parameters, lr=1))
    for _ in range(5):
        for parameter in parameters:
            parameter.grad = -torch.ones_like(parameter)
        optimizer.step()
    kept = [optimizer.state[parameter]["average_aside"] for parameter in parameters]
    assert [value.dtype for value in kept] == [torch.float32, torch.float64, torch.cfloat]
    assert all((value == 3).all() for value in kept)


@pytest.mark.parametrize("inner", [torch.optim.Adam, lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3)])
def test_the_average_only_watches(inner):
    model, twin, iterates = new_model(), new_model(), []
    optimizer, alone = PolyakAveraging(inner(model.parameters())), inner(twin.parameters())
    for index in range(6):
        train(model, optimizer, [index])
        train(twin, alone, [index])
        iterates.append(weights(twin))
        assert_identical(outcome(model, optimizer)[:4], iterates[-1])
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(outcome(model, optimizer)[4:], [sum(each) / 6 for each in zip(*iterates, strict=True)])


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_checkpoint_of_the_averaged_weights_resumes_exactly(name):
    model, resumed_model = new_model(), new_model(seed=1)
    optimizer, resumed = WRAPPERS[name](model.parameters()), WRAPPERS[name](resumed_model.parameters())
    train(model, optimizer, range(5))
    with optimizer.averaged():
        resumed.load_state_dict(optimizer.state_dict())
        resumed_model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        resumed.step()
    resumed.train()
    resumed.train()
    train(resumed_model, resumed, range(5, 9))
    assert_identical(outcome(resumed_model, resumed), reference(name, 9))


def test_blocks_nest_and_survive_an_error():
    model = new_model()
    optimizer = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.1))
    with optimizer.averaged():
        assert_identical(weights(model), weights(new_model()))
    train(model, optimizer, range(3))
    both = outcome(model, optimizer)
    with pytest.raises(KeyError), optimizer.averaged():  # noqa: PT012
        with optimizer.averaged():
            pass
        assert_identical(weights(model), both[4:])
        raise KeyError
    assert_identical(outcome(model, optimizer), both)


def test_memory_is_one_copy_and_one_more_while_swapped():
    model = new_model()
    optimizer = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.1))

    def copies():
        held = [value for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)]
        return sum(value.nbytes for value in held) / sum(value.nbytes for value in model.parameters())

    train(model, optimizer, range(3))
    with optimizer.averaged():
        assert copies() == 2
    assert copies() == 1


def test_the_state_of_a_bare_optimizer_can_be_loaded():
    model = new_model()
    bare = torch.optim.Adam(model.parameters())
    train(model, bare, range(3))
    optimizer = PolyakAveraging(torch.optim.Adam(model.parameters()))
    optimizer.load_state_dict(bare.state_dict())
    train(model, optimizer, [3])
    assert optimizer.state[model[0].bias]["step"] == 4
    assert_identical(outcome(model, optimizer)[4:], weights(model))


def test_autocast_does_not_keep_the_other_weights():
    model = new_model()
    optimizer = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.3))
    train(model, optimizer, range(8))
    with torch.autocast("cpu"):
        of_iterate = loss_of(model, 0)
        with optimizer.averaged():
            assert loss_of(model, 0) != of_iterate
        assert loss_of(model, 0) == of_iterate


def test_batch_norm_is_refreshed_for_the_average_and_then_restored():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout())
    optimizer, inputs = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.3)), torch.randn(64, 4) + 3
    train(model, optimizer, range(8))
    model[2].eval()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with optimizer.averaged(model, torch.utils.data.DataLoader([(row, 0) for row in inputs], 16, shuffle=True)):
        torch.testing.assert_close(model[1].running_mean, model[0](inputs).mean(0))
    assert_identical(model.state_dict(), before)
    assert_identical(torch.get_rng_state(), random_state)
    assert (model[1].training, model[1].momentum, model[2].training) == (True, 0.1, False)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_fused_kernel_equals_pytorchs_operations_in_every_layout(momentum, set_threads):
    starts = [
        torch.randn(301, 257),
        torch.randn(5, 4, 3, 3).contiguous(memory_format=torch.channels_last),
        torch.randn(8, 6)[:, ::2],
        torch.randn(()),
        torch.randn(0),
        torch.randn(7, dtype=torch.float64),
    ]

    def run(dtype, threads, wrap=lambda inner: PolyakAveraging(inner, eta=2)):
        set_threads(threads)
        torch.manual_seed(0)
        parameters = nn.ParameterList(copy.deepcopy(start).to(dtype or start.dtype) for start in starts)
        optimizer = wrap(DecayingSGD(parameters, 0.1, momentum=momentum, weight_decay=0.3))
        for index in range(9):
            for parameter in parameters:  # The layout of a gradient need not be that of its parameter.
                noise = torch.randn(parameter.shape)
                parameter.grad = torch.empty_like(parameter).copy_(noise) if index % 2 else noise.to(parameter.dtype)
            stale = parameters[0].square().sum()
            optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return outcome(parameters, optimizer)

    fused = run(None, 2)
    torch.testing.assert_close(fused, run(torch.float64, 2), check_dtype=False, rtol=0, atol=3e-6)
    assert_identical(fused, run(None, 1))
    assert_identical(fused[: len(starts)], run(None, 2, lambda inner: inner))


def test_the_kernel_runs_and_reads_no_memory_that_is_not_there(monkeypatch):
    from torchstoch._kernels.optim import descent

    launches, descend = [], descent.descend
    monkeypatch.setattr(descent, "descend", lambda tensors, *rest: launches.append(tensors) or descend(tensors, *rest))
    masked, flat = nn.Parameter(torch.full((70_000,), -torch.inf)), nn.Parameter(torch.ones(100))
    optimizer = PolyakAveraging(DecayingSGD([masked, flat], 0.1))
    masked.grad = torch.zeros_like(masked)
    flat.sgn().sum().backward()  # Its gradient is a tensor of zeros with no memory.
    optimizer.step()
    assert launches[0][:, [1, 4]].tolist() == [[masked.data_ptr()] * 2]
    assert (masked == -torch.inf).all()


def test_a_first_step_with_no_rate_is_not_counted():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = PolyakAveraging(DecayingSGD([weight], 1, power=1))
    for lr in (0, 1, 2):
        weight.grad, optimizer.param_groups[0]["lr"] = -torch.ones(()), lr
        optimizer.step()
    with optimizer.averaged():
        assert weight == 1.5


def test_a_failed_refresh_leaves_batch_norm_as_it_was():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval()
    model.register_buffer("constant", torch.ones(1).expand(3))
    optimizer = PolyakAveraging(torch.optim.SGD(model.parameters(), 0.3))
    for batches, message in [(iter([]), "is empty"), ([{"pixels": torch.ones(3, 4)}], "pass forward=")]:
        with pytest.raises(ValueError, match=message), optimizer.averaged(model, batches):
            pass
        assert (model[1].momentum, model[1].training) == (0.1, False)


@pytest.mark.parametrize("name", ["Polyak(Adam)", "PostHoc(DecayingSGD)", "Polyak(Exponential(SAGA))"])
def test_update_average_after_the_rules_step_equals_the_wrappers_step(name):
    model = new_model()
    optimizer = rule = WRAPPERS[name](model.parameters())
    while hasattr(rule, "optimizer"):
        rule = rule.optimizer
    for index in range(8):
        train(model, rule, [index])
        optimizer.update_average()
    assert_identical(outcome(model, optimizer), reference(name, 8))


def test_a_bfloat16_average_is_half_the_size_and_does_not_stall():
    weight = nn.Parameter(torch.ones(20_000))
    optimizer = ExponentialAveraging(torch.optim.SGD([weight]), decay=0.9999, dtype=torch.bfloat16)
    optimizer.step()
    entry = optimizer.state[weight]
    entry["average_mass"] = 1e4  # As after a long run, so each change is 1/78 of the gap between two numbers.
    weight.data.fill_(2)
    random_state = torch.get_rng_state()
    for _ in range(1000):
        optimizer.step()
    average = entry["average_aside"]
    assert average.nbytes == weight.nbytes / 2
    error = average.double() - (2 - 0.9999**1000)
    assert error.mean().abs() < MOST_STANDARD_ERRORS * error.std() / len(error) ** 0.5 < 0.001
    assert_identical(torch.get_rng_state(), random_state)


def test_rounding_does_not_depend_on_how_a_tensor_is_cut_into_chunks():
    results = []
    for company in (1, 3_000_000):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(2, 300, 301).permute(1, 2, 0))
        optimizer = PolyakAveraging(torch.optim.SGD([weight, nn.Parameter(torch.zeros(company))]), dtype=torch.bfloat16)
        optimizer.step()
        results.append(optimizer.state[weight]["average_aside"])
    assert_identical(*results)
    assert 0.2 < (results[0] != weight.bfloat16()).float().mean() < 0.3  # A quarter go to the farther neighbour.
