import os
import sys
from pathlib import Path

import pytest
import torch

from torchstoch import datasets
from torchstoch._kernels.belief_nets import select_backend

HAS_CUDA = torch.cuda.is_available()
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="there is no CUDA GPU")
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="stop at once if there is no CUDA GPU")


def pytest_configure(config):
    if config.getoption("--require-cuda") and not HAS_CUDA:
        raise pytest.UsageError("--require-cuda was given, but PyTorch finds no CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def triton_device():
    """A GPU, or else the CPU, where Triton's interpreter runs the kernels."""
    pytest.importorskip("triton")
    return torch.empty(0, device="cuda" if HAS_CUDA else "cpu").device


@pytest.fixture(params=["numba", "torch", "triton", pytest.param("torch-cuda", marks=NEEDS_CUDA)])
def engine(request):
    """Each back end, on each device that it has."""
    name, _, device = request.param.partition("-")
    device = request.getfixturevalue("triton_device") if name == "triton" else device or "cpu"
    return select_backend(name, torch.empty(0, device=device))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
