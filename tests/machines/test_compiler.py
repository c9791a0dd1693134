"""Compiled kernels on macOS, in forks, and with a cache that is damaged or full. Each case is a new process."""

import os
import subprocess
import sys

import pytest
import torch

from torchstoch._kernels.simd import compiler
from torchstoch.nn import RBM

CHAINS = """
import sys, numba, torch

def chains(_=None, backend="auto"):
    from torchstoch.nn import RBM
    torch.manual_seed(0)
    return RBM(40, 20).gibbs(torch.zeros(301, 40), 5, backend=backend).sum(0).tolist()
"""
SMALL_KERNEL = """
from torchstoch._kernels.simd.compiler import serial

@serial
def double(number):
    return 2 * number
"""
needs_unix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no forks and no file-size limits")


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture
def expected():
    return str(RBM(40, 20).gibbs(torch.zeros(301, 40), 5).sum(0).tolist())


@pytest.mark.slow
def test_macos_gets_the_workqueue_and_the_same_bits(expected):
    code = """
import torchstoch._kernels.belief_nets.cpu.backend
torch.set_num_threads(2)
sys.platform = "darwin"
print(chains(), numba.threading_layer(), sep="\\n")
"""
    assert run_python(CHAINS + code, NUMBA_NUM_THREADS="2") == [expected, "workqueue"]


@needs_unix
@pytest.mark.slow
def test_a_fork_after_other_numba_work_can_be_the_first_to_sample(expected):
    code = """
import multiprocessing, os
numba.njit(parallel=True)(lambda values: values.sum())(torch.ones(1000).numpy())

worker = multiprocessing.get_context("fork").Process(target=lambda: print(chains(), flush=True))
worker.start()
worker.join()

import torchstoch
if os.fork() == 0:
    print(chains(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(CHAINS + code, NUMBA_NUM_THREADS="2") == [expected, expected]


@pytest.mark.slow
def test_without_the_compiler_the_error_has_a_remedy_that_works():
    code = """
from torchstoch.optim import AutoSGD, DecayingSGD, PolyakAveraging
try:
    chains()
except ValueError as error:
    print(error)
print(len(chains(backend="torch")))

weight = torch.zeros(2**20, requires_grad=True)
weight.grad = torch.ones_like(weight)
optimizer = PolyakAveraging(DecayingSGD([weight], lr=1, power=0))
for _ in range(3):
    optimizer.step()
print(weight.mean().item())
AutoSGD([weight]).step()
print(weight.max().item() < -3)
"""
    error, *results = run_python(CHAINS + code, NUMBA_DISABLE_JIT="1")
    assert "NUMBA_DISABLE_JIT is set" in error
    assert "unset it, or pass backend='torch'" in error
    assert results == ["40", "-3.0", "True"]


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Defines a small kernel afresh, as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (path := tmp_path / "kernel.py").write_text(SMALL_KERNEL)

    def define():
        exec(compile(SMALL_KERNEL, path, "exec"), names := {"__name__": __name__})
        return names["double"]

    return define


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[: len(whole) // 2], lambda whole: bytes(len(whole))],
    ids=["emptied", "cut", "zeroed"],
)
def test_a_damaged_cache_mends_itself(new_kernel, tmp_path, suffix, damage):
    new_kernel()(1)
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    for hits in (0, 1):
        kernel = new_kernel()
        assert kernel(21) == 42
        assert kernel.stats.cache_hits.total() == hits


@needs_unix
def test_a_cache_without_room_costs_only_a_warning(new_kernel, file_size_limit):
    kernel = new_kernel()
    with pytest.warns(UserWarning, match="File too large.*set NUMBA_CACHE_DIR"), file_size_limit(2000):
        assert kernel(21) == 42


def test_compiling_a_kernel_leaves_the_options_of_the_next(monkeypatch):
    given = []
    monkeypatch.setattr(compiler, "_kernel", lambda _, parallel=None: given.append(parallel))
    compiler.threaded(lambda threads: None)
    given[-1].clear()  # As Numba does.
    compiler.threaded(lambda threads: None)
    assert given[-1]["fusion"] is False
