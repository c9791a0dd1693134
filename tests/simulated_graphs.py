"""CUDA graphs for the simulated device.

As on a GPU, a capture changes nothing, and a replay repeats the kernels on the same memory with the same numbers.
A graph keeps no tensor alive. Where a GPU would quietly read memory that has been freed, this raises an error.
That includes cuBLAS's workspace, which each stream takes from a graph's pool and keeps until a graph of it ends.
"""

import itertools
import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch

_addresses = itertools.count()
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "addmv_"}


def storage_of(tensor):
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def written_by(operator, arguments, options):
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), arguments, strict=False)) | options
    names = [each.name for each in schema if each.alias_info is not None and each.alias_info.is_write]
    return list(tensors_in([given.get(name) for name in names]))


def _replaced(value, kind, replace):
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {name: _replaced(each, kind, replace) for name, each in value.items()}
    return type(value)(_replaced(each, kind, replace) for each in value) if type(value) in (list, tuple) else value


def _address(storage):
    return vars(storage).setdefault("address", next(_addresses))


class _Pointer(NamedTuple):
    address: int
    dtype: torch.dtype
    layout: tuple


class _Pool:
    """Memory that lasts while a graph or a workspace is in it."""


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.kernels = []
        self.storages = {}  # Weak references, by address.
        self.scratch = set()  # The addresses that were allocated during the capture.
        self.last_use = {}
        self.stream = None
        self.own_pool = None
        self.workspace_pools = []  # Weak references.

    def pool(self):
        return self.own_pool

    def reset(self):
        self.gpu.workspaces.pop(self.stream, None)
        self.stream = None
        self.own_pool = None

    __del__ = reset

    def use(self, operator_name):
        if operator_name in _PRODUCTS:
            self.workspace_pools.append(weakref.ref(self.gpu.workspaces.setdefault(self.stream, self.own_pool)))

    def register_generator_state(self, generator):
        pass

    @contextmanager
    def capturing(self, pool=None, stream="default"):
        """The kernels are run, for the shapes of their results, and afterwards undone."""
        self.gpu.wait()
        self.gpu.graph = self
        self.stream = stream
        self.own_pool = pool or _Pool()
        self.old_values = {}
        self.old_states = {self.gpu.generator: self.gpu.generator.get_state()}
        try:
            yield
        finally:
            self.gpu.graph = None
            with self.gpu.unobserved():
                for storage, values in self.old_values.values():
                    storage.copy_(values)
                for generator, state in self.old_states.items():
                    generator.set_state(state)
            del self.old_values, self.old_states

    def _pointer(self, tensor):
        if tensor.layout != torch.strided:
            return tensor
        storage = storage_of(tensor)
        if not hasattr(storage, "is_simulated"):  # A number on the CPU is recorded by value.
            return tensor.clone()
        address = _address(storage)
        self.storages[address] = weakref.ref(storage)
        self.last_use[address] = len(self.kernels)
        return _Pointer(address, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def record(self, function, arguments, options, written):
        for storage in map(storage_of, () if self.gpu.is_dry else written):
            if (address := _address(storage)) not in self.scratch and address not in self.old_values:
                self.old_values[address] = (storage, storage.clone())
        for generator in (each for each in [*arguments, *options.values()] if isinstance(each, torch.Generator)):
            self.old_states.setdefault(generator, generator.get_state())
        given = _replaced([arguments, options], torch.Tensor, self._pointer)
        results = function(*arguments, **options)
        made = []
        for index, storage in enumerate(map(storage_of, tensors_in(results))):
            if (address := _address(storage)) not in self.storages:
                made.append((index, address))
                self.scratch.add(address)
                self.storages[address] = weakref.ref(storage)
                self.last_use[address] = len(self.kernels)
        self.kernels.append((function, given, made))
        return results

    def replay(self):
        if self.gpu.graph is not None:
            raise RuntimeError("Cannot replay a graph during a capture")
        self.gpu.count("launches")
        self.gpu.count("replays")
        memory = {address: storage for address, weak in self.storages.items() if (storage := weak()) is not None}
        if self.storages.keys() - memory.keys() - self.scratch:
            raise RuntimeError("a graph uses memory that has been freed since its capture")
        if not all(pool() for pool in self.workspace_pools):
            raise RuntimeError("a graph uses a cuBLAS workspace that has been freed since its capture")
        if not self.gpu.is_dry:
            with self.gpu.unobserved(), torch.no_grad():
                self._run(memory)

    def _run(self, memory):
        def tensor_at(pointer):
            return torch.empty(0, dtype=pointer.dtype).set_(memory[pointer.address], *pointer.layout)

        ending = [[] for _ in self.kernels]
        for address, index in self.last_use.items():
            ending[index].append(address)
        for (function, given, made), finished in zip(self.kernels, ending, strict=True):
            arguments, options = _replaced(given, _Pointer, tensor_at)
            results = list(tensors_in(function(*arguments, **options)))
            for index, address in made:
                storage = storage_of(results[index])
                memory[address] = memory[address].copy_(storage) if address in memory else storage
            for address in finished:
                del memory[address]
