import pytest
from simulated_device import SimulatedDevice

from torchstoch._kernels import belief_nets
from torchstoch._kernels.belief_nets import verdicts


@pytest.fixture(autouse=True)
def _no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # For child processes.
    monkeypatch.setattr(verdicts, "user_cache_path", lambda name, **_: tmp_path / "cache" / name)
    belief_nets._advise_check.cache_clear()
    yield
    verdicts.setting.cache_clear()


@pytest.fixture
def gpu():
    with SimulatedDevice() as simulated:
        yield simulated


@pytest.fixture
def proven_gpu(gpu):
    """One on which "auto" takes the graphs."""
    verdicts.record(gpu.device, {"graphs": verdicts.Verdict(verdicts.PASSED)})
    return gpu
