"""The optimizers' Triton kernels against their plain twins: on a card, or interpreted on the simulated device."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from optimizers import assert_identical, outcome
from simulated_device import SimulatedDevice
from torch import nn

from torchstoch.optim import AutoSGD, DecayingSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging, _triton

pytest.importorskip("triton")
from torchstoch._kernels.optim.cuda import table

pytestmark = pytest.mark.filterwarnings("error:.*Triton")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def launched(triton_device):
    """The names of the kernels that have run on "cuda"."""
    names = []

    def note(kernel, *arguments, **constants):
        names.append(kernel.__name__)
        launch(kernel, *arguments, **constants)

    with ExitStack() as stack:
        if triton_device.type == "cpu":
            stack.enter_context(stack.enter_context(SimulatedDevice()).with_optimizer_kernels())
        launch = table.launch
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(table, "launch", note)
        yield names


@contextmanager
def plainly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_triton, "_memory", lambda: None)
        yield


def awkward_parameters(*dtypes):
    """Several pieces, channels last, an address that is not aligned, a mask, one number and none."""
    torch.manual_seed(0)
    shapes = [(130, 129), (5, 4, 3, 3), (71,), (6,), (), (0,)]
    values = [torch.randn(shape).to("cuda", dtypes[at % len(dtypes)]) for at, shape in enumerate(shapes)]
    values[1] = values[1].contiguous(memory_format=torch.channels_last)
    values[2] = values[2][1:]
    values[3][:2] = -torch.inf
    return nn.ParameterList(values)


def set_gradients(parameters, index):
    generator = torch.Generator().manual_seed(index)
    for parameter in parameters:
        noise = torch.randn(parameter.shape, generator=generator).cuda() * (30 if index == 12 else 0.3)
        parameter.grad = torch.empty_like(parameter).copy_(parameter.detach().float().nan_to_num(0, 0, 0) - 1 + noise)


def run(make, dtypes, steps):
    parameters = awkward_parameters(*dtypes)
    optimizer = make(parameters)
    for index in range(steps):
        set_gradients(parameters, index)
        optimizer.step()
    return parameters, optimizer


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "capturable": True}])
def test_auto_sgd_follows_the_plain_path_through_its_search_and_an_outlier(options, launched):
    make = partial(AutoSGD, **options)
    parameters, optimizer = run(make, [torch.float32], 16)
    assert launched[-6:] == ["measure", "total", "advance", "apply", "total", "finish"]
    assert optimizer.param_groups[0]["misses"] == 3
    with plainly():
        twins, plain = run(make, [torch.float32], 16)
    torch.testing.assert_close(optimizer.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(outcome(parameters, optimizer), outcome(twins, plain), rtol=0, atol=1e-4)
    assert not torch.equal(*outcome(parameters, optimizer)[::6])  # So the kernel's checksum is PyTorch's.


@pytest.mark.slow
def test_auto_sgd_ends_its_search_when_a_clamp_holds_the_weights(launched):
    def step_size():
        weight = torch.full((2,), 0.5, device="cuda")
        optimizer = AutoSGD([weight])
        for _ in range(16):
            weight.grad = weight - 3
            optimizer.step()
            weight.clamp_(0, 1)
        assert optimizer.param_groups[0]["misses"] == 3
        return optimizer.step_size

    found = step_size()
    with plainly():
        assert found == pytest.approx(step_size())


@pytest.mark.slow
def test_auto_sgd_takes_a_group_of_three_dtypes_and_skips_a_step_with_no_rate(launched):
    def exact_weights():
        parameters = awkward_parameters(*DTYPES[::-1], torch.bfloat16)
        optimizer = AutoSGD(parameters)
        for index, lr in enumerate([0, 1, 1, 0, 1]):
            set_gradients(awkward := awkward_parameters(*DTYPES[::-1], torch.bfloat16), index)
            for parameter, other in zip(parameters, awkward, strict=True):
                parameter.grad = other.grad
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        assert optimizer.param_groups[0]["count"] == 3
        return [each.detach().float() + optimizer.state[each].get("residual", 0) for each in parameters]

    found = exact_weights()
    assert launched[-5:] == ["apply", "apply", "apply", "total", "finish"]
    with plainly():
        torch.testing.assert_close(found, exact_weights(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_decaying_sgd_equals_the_plain_path(dtype, capturable, launched):
    make = partial(DecayingSGD, lr=0.3, momentum=0.5, capturable=capturable)
    found = outcome(*run(make, [dtype], 3))
    assert launched[-1] == "descend"
    with plainly():
        torch.testing.assert_close(found, outcome(*run(make, [dtype], 3)), rtol=0, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "dtype", "kept"),
    [
        (PostHocAveraging, torch.float32, None),
        (partial(PolyakAveraging, every=2), torch.float16, None),
        (partial(ExponentialAveraging, decay=0.9), torch.bfloat16, None),
        (partial(ExponentialAveraging, decay=0.9), torch.float32, torch.bfloat16),
    ],
)
def test_averages_equal_the_plain_path_in_one_launch(wrapper, dtype, kept, capturable, launched):
    def averages():
        def make(parameters):
            return wrapper(torch.optim.SGD(parameters, 0.3, foreach=False), dtype=kept, capturable=capturable)

        optimizer = run(make, [dtype], 4)[1]
        entries = optimizer.state_dict()["state"].values()
        values = [each for entry in entries for each in entry.values() if torch.is_tensor(each) and each.ndim]
        return optimizer, torch.cat([each.flatten() for each in values]).nan_to_num(0, 0, 0)

    optimizer, found = averages()
    launched.clear()
    optimizer.update_average()
    optimizer.update_average()
    assert launched == ["blend"] * (2 if capturable or optimizer.every == 1 else 1)
    with plainly():
        expected = averages()[1]
    if kept:  # The noise is the same, so only a last bit of the exact value can tip a rounding.
        assert (found != expected).float().mean() < 1e-3
    torch.testing.assert_close(found, expected, **({"rtol": 2**-6, "atol": 2**-6} if kept else {}))


@pytest.mark.slow
def test_a_graph_replays_the_kernels_with_a_table_of_its_own(launched):
    def final(replays):
        parameters = awkward_parameters(torch.float32)
        lr = torch.ones((), device="cuda")
        optimizer = PostHocAveraging(AutoSGD(parameters, lr=lr, capturable=True), capturable=True)
        graph = torch.cuda.CUDAGraph()
        for index in range(5):
            if index < 2:  # The capture meets gradients at new addresses.
                set_gradients(parameters, index)
            if replays and index == 1:
                launched.clear()
                with torch.cuda.graph(graph):
                    optimizer.step()
                assert {"write", "apply", "blend"} <= set(launched)
                table._sent.cache_clear()
            (graph.replay if replays and index else optimizer.step)()
            lr *= 0.5
        return outcome(parameters, optimizer)

    assert_identical(final(True), final(False))


@pytest.mark.parametrize("fault", ["fails to build", "does nothing"])
@pytest.mark.parametrize(
    ("kernel", "make"),
    [
        ("apply", AutoSGD),
        ("descend", partial(DecayingSGD, lr=0.1)),
        ("blend", lambda parameters: PolyakAveraging(torch.optim.SGD(parameters, 0.1, foreach=False))),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(kernel, make, fault, launched):
    launch = table.launch

    def faulty(function, *arguments, **constants):
        if function.__name__ != kernel:
            launch(function, *arguments, **constants)
        elif fault == "fails to build":
            raise RuntimeError("no C compiler")

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="failed its check") as warnings:  # noqa: PT031
        patch.setattr(table, "launch", faulty)
        patch.setattr(_triton, "_passed", set())
        patch.setattr(_triton, "_failed", set())
        found = outcome(*run(make, DTYPES, 3))
        random_state = torch.get_rng_state()
    assert len([each for each in warnings if "Triton" in str(each.message)]) == 1
    with plainly():
        assert_identical([found, random_state], [outcome(*run(make, DTYPES, 3)), torch.get_rng_state()])


@pytest.mark.slow
def test_every_kernel_builds_and_the_passes_move_four_elements_at_once_with_no_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[2] / "compile_optimizer_kernels.py"]
    built = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert list(built) == ["80", "86", "89", "90", "100", "120"]
    passes = {"measure", "apply", "blend", "descend"}
    for kernels in built.values():
        assert {kernel["name"] for kernel in kernels} == passes | {"total", "advance", "finish", "write"}
        for kernel in (kernel for kernel in kernels if kernel["name"] in passes):
            assert kernel["wide_loads"]
            assert not kernel["spilled_bytes"]
