import os
from pathlib import Path

import pytest
import torch

from torchstoch import datasets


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
