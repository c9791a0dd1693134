import numpy as np
import pytest
import torch

from torchstoch.linear._problems.problem import Problem


@pytest.fixture(params=["dense", "sparse", "batched", "batched sparse"])
def form(request, device, monkeypatch):
    """Turns a NumPy table into each form of input. The batched loops are those of a GPU."""
    if "batched" in request.param:
        monkeypatch.setattr(Problem, "is_compiled", False)
    elif device.type != "cpu":
        pytest.skip("the compiled loops are for CPUs")
    if request.param == "sparse":
        return pytest.importorskip("scipy.sparse").csr_array  # `make test-cuda` must not need SciPy.
    return lambda table: (torch.tensor(table).to_sparse() if "sparse" in request.param else torch.tensor(table)).to(
        device
    )


@pytest.fixture
def data():
    """90 rows that are 40% zeros, with real targets, two classes and three."""
    random = np.random.default_rng(0)
    table = random.normal(size=(90, 6)) * (random.random((90, 6)) < 0.6)
    values = table[:, :3] + 0.7 * random.normal(size=(90, 3)) + 0.5
    return table, {"real": values, "two": (values[:, 0] > 0) * 1, "three": values.argmax(1)}
