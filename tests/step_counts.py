"""What a step of an optimizer costs on the simulated device: launches, passes over memory, and temporary memory."""

import weakref
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
from simulated_device import SimulatedDevice
from simulated_graphs import storage_of, tensors_in, written_by
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_ONLY_WRITE = {"copy_", "_foreach_copy_", "zero_", "fill_"}


def gpt2_shapes(shrink=1):
    """The 148 tensors of the smallest GPT-2, with each side divided by `shrink`."""
    width = 768 // shrink
    norm = [(width,), (width,)]
    layers = [(1, 3), (1, 1), (1, 4), (4, 1)]
    linears = [shape for ins, outs in layers for shape in [(ins * width, outs * width), (outs * width,)]]
    return [(50_257 // shrink, width), (1024 // shrink, width), *(2 * norm + linears) * 12, *norm]


class Idle(torch.optim.SGD):
    """An inner optimizer that costs nothing, so that a wrapper's own work is counted."""

    def step(self, closure=None):
        pass


class Counts(NamedTuple):
    """Passes and temporary memory are in float32 copies of the weights."""

    launches: int
    waits: int
    passes: float
    temporary: float


class _Memory(TorchDispatchMode):
    """Adds up the bytes that operators read and write, and finds the most that their new results hold at once."""

    def __init__(self):
        super().__init__()
        self.moved = self.held = self.peak = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._count(operator, arguments, options or {}, results)
        return results

    def _count(self, operator, arguments, options, results):
        name = operator.overloadpacket.__name__
        given = list(tensors_in([arguments, options]))
        old = {id(storage_of(each)) for each in given}
        new = [each for each in tensors_in(results) if id(storage_of(each)) not in old]
        for storage in map(storage_of, new):
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        written = written_by(operator, arguments, options)
        if (new or written) and "empty" not in name:
            read = [] if name.startswith("new_") or name.endswith("_like") else given
            read = read[len(written) :] if name in _ONLY_WRITE else read
            self.moved += sum(each.nbytes for each in [*{id(each): each for each in read}.values(), *written, *new])

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    @contextmanager
    def with_interpreter(self):
        """Count each element that a kernel loads or stores, too."""
        from triton.runtime.interpreter import InterpreterBuilder as Builder

        def counted(method, mask_at):
            def run(builder, pointers, *arguments):
                self.moved += int(arguments[mask_at].data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8
                return method(builder, pointers, *arguments)

            return run

        load, store = counted(Builder.create_masked_load, 0), counted(Builder.create_masked_store, 1)
        with mock.patch.multiple(Builder, create_masked_load=load, create_masked_store=store):
            yield


def count_step(make, shapes, dtype=torch.float32, uses_kernels=True, runs_kernels=True, prepare=lambda _: None):
    """Count the second step. Unless it `runs_kernels`, they are launched dry, and their passes are not counted."""
    with SimulatedDevice() as gpu, gpu.with_optimizer_kernels() if uses_kernels else nullcontext():
        if uses_kernels:  # The checks at first use must really run.
            warm = nn.Parameter(torch.ones(1, device="cuda", dtype=dtype))
            warm.grad = torch.ones_like(warm)
            make([warm]).step()
        parameters = [nn.Parameter(torch.ones(shape, device="cuda", dtype=dtype)) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer = make(parameters)
        gpu.is_dry = True
        optimizer.step()
        prepare(optimizer)
        gpu.is_dry = not runs_kernels
        gpu.reset_counts()
        with _Memory() as memory, memory.with_interpreter() if uses_kernels else nullcontext():
            optimizer.step()
        copy = 4 * sum(each.numel() for each in parameters)
        return Counts(gpu.launches, gpu.waits, memory.moved / copy, memory.peak / copy)


def end_search(optimizer):
    """Put `AutoSGD` where it is after about ten steps."""
    optimizer.param_groups[0]["misses"].fill_(3)
