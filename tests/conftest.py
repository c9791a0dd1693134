import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from simulated_device import SimulatedDevice

from torchstoch import datasets
from torchstoch._kernels.belief_nets import select_backend
from torchstoch._kernels.belief_nets.graphs.backend import GraphBackend

HAS_CUDA = torch.cuda.is_available()
ON_CUDA = [pytest.param(f"{name}-cuda", marks=pytest.mark.cuda) for name in ("torch", "graphs")]
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
if sys.platform != "win32":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

# The search for doctests would import it, and its device would then stay registered for every other test.
collect_ignore = ["mcmc/on_an_accelerator.py"]


def pytest_addoption(parser):
    add = parser.addoption
    add("--require-cuda", action="store_true", help="stop at once if there is no CUDA GPU")
    add("--only-cuda", action="store_true", help="run the CUDA cases alone, and skip files that lack a package")
    add("--simulate-cuda", action="store_true", help="run the CUDA cases on the simulated device")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a CUDA GPU, or --simulate-cuda")
    if config.getoption("--require-cuda") and not HAS_CUDA:
        raise pytest.UsageError("--require-cuda was given, but PyTorch finds no CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU seldom has the peers that the tests compare with."""
    report = yield
    missing = re.search(r"No module named '(\w+)", str(report.longrepr)) if report.failed else None
    if missing and collector.config.getoption("--only-cuda") and not missing[1].startswith("torch"):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"needs {missing[1]}")
    return report


def pytest_collection_modifyitems(config, items):
    def is_on_cuda(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_triton = "triton_device" in item.fixturenames or parameters.get("engine") == "triton"
        return item.get_closest_marker("cuda") or (is_triton and not config.getoption("--simulate-cuda"))

    if config.getoption("--only-cuda"):
        items[:] = filter(is_on_cuda, items)
    for item in items:
        if item.get_closest_marker("cuda") and not (HAS_CUDA or config.getoption("--simulate-cuda")):
            item.add_marker(pytest.mark.skip("there is no CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def triton_device():
    """A GPU, or else the CPU, where Triton's interpreter runs the kernels."""
    pytest.importorskip("triton")
    return torch.empty(0, device="cuda" if HAS_CUDA else "cpu").device


@pytest.fixture(params=["numba", "torch", pytest.param("triton", marks=pytest.mark.slow), "graphs", *ON_CUDA])
def engine(request):
    """Each back end, on each device that it has."""
    name, _, device = request.param.partition("-")
    if request.param == "graphs":  # With no GPU, its work is launched plainly.
        return GraphBackend(torch.device("cpu"), torch.float32, None)
    device = request.getfixturevalue("triton_device") if name == "triton" else device or "cpu"
    return select_backend(name, torch.empty(0, device=device))


@pytest.fixture(autouse=True)
def _seeded(request):
    is_simulated = request.config.getoption("--simulate-cuda") and request.node.get_closest_marker("cuda")
    with SimulatedDevice() if is_simulated else nullcontext():
        torch.manual_seed(0)
        torch.distributions.Distribution.set_default_validate_args(True)  # `torch.compile` turns it off for good.
        yield


@pytest.fixture(params=["numba", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def digits():
    return datasets.mnist(train=True)[0]


@pytest.fixture(scope="session")
def reference():
    if "TORCHSTOCH_REFERENCE" not in os.environ:
        pytest.skip("TORCHSTOCH_REFERENCE does not name the folder of published results")
    return Path(os.environ["TORCHSTOCH_REFERENCE"])
