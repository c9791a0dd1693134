"""A GPU that is not there: real values on the CPU, under PyTorch's rules for devices and generators.

A tensor is on the device if its storage has a mark. A function mode sees the calls that Python makes, and so can
translate devices and refuse what a GPU would refuse. A dispatch mode sees the operators behind them, autograd's too,
and so can pass the mark on and count. Each operator counts as one launch.

    with SimulatedDevice() as gpu:
        ...
    gpu.launches, gpu.waits
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from simulated_graphs import Graph, storage_of, tensors_in, written_by
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from torchstoch import _cuda_graphs
from torchstoch.optim import _triton

CPU = torch.device("cpu")
_Generator = torch.Generator

_TAKE_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}
_TAKE_CPU_INDICES = {"__getitem__", "__setitem__", "index_put_", "index_put"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
_FREE = _ALLOCATIONS | {"_unsafe_view", "lift_fresh", "_values", "_indices", "promote_types", "is_same_size"}
_ALSO_WAIT = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "_unique2", "histc", "_to_sparse"}


def is_marked(tensor):
    return hasattr(storage_of(tensor), "is_simulated")


def mark(results):
    for tensor in tensors_in(results):
        storage_of(tensor).is_simulated = True


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """One of the CPU that says it is on any device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class Stream:
    """Work is done at once, so it only notes what it was told to wait for."""

    def __init__(self, gpu):
        self.device = gpu.device
        self.awaited = []

    def wait_stream(self, stream):
        self.awaited.append(stream)

    wait_event = wait_stream

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)


class SimulatedDevice:
    """While this is entered there is one device of this `kind`, which is "cuda", or "mps" and has no float64.

    Attributes:
        launches: Operators, copies, Triton kernels and graphs that the host has launched.
        captured: Those that it has recorded in graphs, which costs it about as much.
        replays: The launches that were graphs.
        waits: How often the host had to wait for the device.
        places: For each of these four, the counts by the line of the project that caused them.
        is_dry: If set, graphs and Triton kernels are counted but not run.
    """

    def __init__(self, kind="cuda", capability=(9, 0), has_kernels=True, is_dry=False):
        self.device = torch.device(kind, 0)
        self.capability = capability
        self.has_kernels = has_kernels
        self.is_dry = is_dry
        self.generator = Generator(self.device)
        self.default_device = None
        self.sync_debug_mode = 0
        self.graph = None  # The one that is being captured.
        self.workspaces = {}  # The pool that holds cuBLAS's, for each stream.
        self.main_stream = Stream(self)
        self.is_placing = False  # Whether the call in progress makes its new tensors on the device.
        self.reset_counts()

    def reset_counts(self):
        self.places = {name: Counter() for name in ("launches", "captured", "replays", "waits")}

    launches = property(lambda self: self.places["launches"].total())
    captured = property(lambda self: self.places["captured"].total())
    replays = property(lambda self: self.places["replays"].total())
    waits = property(lambda self: self.places["waits"].total())

    def count(self, what):
        frame = sys._getframe(1)
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith(("torchstoch.", "__main__")):
            frame = frame.f_back
        self.places[what][frame.f_globals.get("__name__"), frame.f_code.co_name] += 1

    def wait(self):
        if self.graph is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.count("waits")

    def copy_across(self, is_blocking, ends_here=True):
        if not (is_blocking or (ends_here and self.device.type == "cuda")):
            raise RuntimeError("a copy that does not block races with the host, unless it goes to CUDA")
        if self.graph is not None:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        self.count("launches")
        if is_blocking:
            self.wait()

    def launch(self, function, arguments, options, written):
        """Run a kernel, and record it if a graph is being captured."""
        if not self.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        self.count("launches" if self.graph is None else "captured")
        if self.graph is None:
            return function(*arguments, **options)
        return self.graph.record(function, arguments, options, written)

    def with_own_generator(self, operator):
        """Return `operator` as it is when the device's global generator stands in for the CPU's."""

        def run(*arguments, **options):
            before = torch.default_generator.get_state()
            torch.default_generator.set_state(self.generator.get_state())
            try:
                return operator(*arguments, **options)
            finally:
                self.generator.set_state(torch.default_generator.get_state())
                torch.default_generator.set_state(before)

        return run

    @contextmanager
    def unobserved(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    def __enter__(self):
        self._stack = ExitStack()
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(_triton, "_memory", lambda: None)  # The optimizers' kernels wait for `with_optimizer_kernels`.
        patch.setattr(_cuda_graphs, "_capture_stream", cache(_cuda_graphs._capture_stream.__wrapped__))
        patch.setattr(torch, "set_default_device", lambda device: setattr(self, "default_device", device))
        patch.setattr(torch, "get_default_device", lambda: torch.device(self.default_device or "cpu"))
        module = getattr(torch, self.device.type)
        for name, value in (self._cuda() if self.device.type == "cuda" else self._mps()).items():
            patch.setattr(module, name, value)
        stream = SimpleNamespace(is_capturing=lambda: self.graph is not None)
        patch.setattr(torch.accelerator, "current_stream", lambda device=None: stream)
        saving = (0, self._saved_location, self._loaded_storage)
        patch.setattr(torch.serialization, "_package_registry", [saving, *torch.serialization._package_registry])
        self._stack.enter_context(_Operators(self))
        self._stack.enter_context(_Calls(self))
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _saved_location(self, storage):
        return str(self.device) if hasattr(storage, "is_simulated") else None

    def _loaded_storage(self, storage, location):
        if not location.startswith(self.device.type):
            return None
        storage.is_simulated = True
        return storage

    def _mps(self):
        return {
            "manual_seed": self._seed,
            "get_rng_state": lambda device=None: self.generator.get_state(),
            "set_rng_state": lambda state, device=None: self.generator.set_state(state),
            "synchronize": self.wait,
        }

    def _seed(self, seed):
        self.generator.manual_seed((seed + 1) % 2**63)  # A GPU's numbers are not the CPU's for the same seed.

    def _cuda(self):
        return self._mps() | {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "device": _CurrentDevice,
            "get_device_name": lambda device=None: "Simulated",
            "get_device_capability": lambda device=None: self.capability,
            "get_device_properties": lambda device=None: SimpleNamespace(total_memory=2**36),
            "mem_get_info": lambda device=None: (2**36, 2**36),
            "synchronize": lambda device=None: self.wait(),
            "manual_seed_all": self._seed,
            "is_initialized": lambda: True,
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
            "default_generators": (self.generator,),
            "Stream": lambda device=None: Stream(self),
            "current_stream": lambda device=None: self.main_stream,
            "stream": nullcontext,
            "is_current_stream_capturing": lambda: self.graph is not None,
            "CUDAGraph": lambda: Graph(self),
            "graph": lambda graph, *where, **_: graph.capturing(*where),
        }

    @contextmanager
    def with_triton(self):
        """Within this block Triton's interpreter runs on this device."""
        from torchstoch._kernels.belief_nets.cuda.launching import Launcher

        def launch(_, kernel, programs, *arguments, **constants):
            def run(*arguments, **constants):
                if not self.is_dry:
                    kernel[programs](*arguments, **constants)

            with self.unobserved():
                tensors = list(tensors_in([arguments, constants]))
                if not all(map(is_marked, tensors)):
                    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
                if all(programs):
                    self.launch(run, arguments, constants, tensors)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Launcher, "__call__", launch)
            yield self

    @contextmanager
    def with_optimizer_kernels(self):
        """Within this block the optimizers take their Triton kernels, in the interpreter, after their first checks."""
        from torchstoch._kernels.optim.cuda import table

        def launch(kernel, programs, *arguments, **constants):
            def run(*arguments, **constants):
                if not self.is_dry and self.graph is None:  # A capture could not undo what is written through a table.
                    kernel[programs,](*arguments, **constants)

            with self.unobserved():
                tensors = list(tensors_in(arguments))
                if not all(map(is_marked, tensors)):
                    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
                if programs:
                    self.launch(run, arguments, constants, tensors)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table, "launch", launch)
            patch.setattr(_triton, "_memory", lambda: "cpu")
            patch.setattr(_triton, "_can_launch", lambda: True)
            yield self


def _one_hot(labels, classes):
    return labels.new_zeros(*labels.shape, classes).scatter_(-1, labels[..., None], 1)


class _CurrentDevice(nullcontext):
    """There is only one to choose."""


class _Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        kind = gpu.device.type
        self.attributes = {"device": gpu.device, "is_cpu": False, "is_cuda": kind == "cuda", "is_mps": kind == "mps"}

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in self.attributes and is_marked(arguments[0]):
                return self.attributes[attribute]
            return function(*arguments)
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *arguments, **options)
        if options.pop("pin_memory", False):
            pinned = self.__torch_function__(function, types, arguments, options)
            vars(storage_of(pinned)).pop("is_simulated", None)
            storage_of(pinned).is_simulated_pinned = True
            return pinned
        tensors = list(tensors_in(arguments[0] if name == "__deepcopy__" else [arguments, options]))
        is_on_device = any(map(is_marked, tensors))
        if is_on_device and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not options.get("force"):
                raise TypeError(f"can't convert {self.gpu.device} device type tensor to numpy. Use Tensor.cpu() first.")
            return function(self._move("cpu", arguments[0]), *arguments[1:], **options)
        if name == "copy_" and is_marked(arguments[0]) != is_marked(arguments[1]):
            is_safe = is_marked(arguments[0]) or hasattr(storage_of(arguments[0]), "is_simulated_pinned")
            self.gpu.copy_across(not options.get("non_blocking"), is_safe)
            with torch._C._DisableTorchDispatch():
                return function(*arguments, **options)
        if is_on_device and name == "one_hot" and len(arguments) == 2:  # Only a CPU reads the labels to check them.
            function = _one_hot
        device = options.get("device")
        if device is None and function in _device._device_constructors() and _device.CURRENT_DEVICE is None:
            device = self.gpu.default_device
        if name in _FROM_HOST_DATA and torch.is_tensor(arguments[0]) and name != "new_tensor":
            return self._move("to", function(*arguments, **options | {"device": None}), device=device)
        if device is not None:
            is_on_device = self._is_ours(device)
            options["device"] = "cpu" if is_on_device else device
        elif is_on_device and name not in _TAKE_ANY_DEVICES:
            self._check_devices(name, tensors, options)
        self._check_generators([*arguments, *options.values()], is_on_device)
        if is_on_device and name in _FROM_HOST_DATA:
            self.gpu.copy_across(True)
        return self._call(function, arguments, options, is_on_device)

    def _is_ours(self, device):
        return isinstance(device, int) or torch.device(device).type == self.gpu.device.type

    def _call(self, function, arguments, options, is_on_device):
        self.gpu.is_placing = is_on_device
        try:
            results = function(*arguments, **options)
        finally:
            self.gpu.is_placing = False
        if is_on_device:
            mark(results)
            if self.gpu.device.type == "mps" and any(each.dtype == torch.float64 for each in tensors_in(results)):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it")
        return results

    def _check_devices(self, name, tensors, options):
        strays = [each for each in tensors if not is_marked(each)]
        if name in _TAKE_CPU_INDICES and is_marked(tensors[0]):
            for _ in (each for each in strays if each.ndim):
                self.gpu.copy_across(True)
            return
        if name == "__setitem__" and [*map(is_marked, tensors)].count(True) == 1 and is_marked(tensors[-1]):
            strays = []  # It may be a copy into a slice, which `_Operators` sees.
        is_in_place = name.endswith("_") and (name.startswith("__i") or not name.startswith("__"))
        target = options.get("out", tensors[0] if is_in_place else None)
        if any(each.ndim or each is target for each in strays):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {self.gpu.device} and cpu"
            )

    def _check_generators(self, arguments, is_on_device):
        wanted = self.gpu.device.type if is_on_device else "cpu"
        for each in arguments:
            if isinstance(each, _Generator) and each.device.type != wanted:
                raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{each.device.type}'")

    def _move(self, name, tensor, *arguments, copy=False, **options):
        was_on_device = is_marked(tensor)
        if name in ("cpu", "cuda"):
            arguments = (name,)
        elif arguments and torch.is_tensor(like := arguments[0]):
            arguments = (self.gpu.device if is_marked(like) else like.device, like.dtype, *arguments[1:])
        device, dtype, is_asynchronous, layout = torch._C._nn._parse_to(*arguments, **options)
        is_on_device = was_on_device if device is None else self._is_ours(device)
        crosses = is_on_device != was_on_device
        options = {
            "device": CPU if is_on_device else device,
            "dtype": dtype,
            "copy": copy or crosses,
            "memory_format": layout or torch.preserve_format,
        }
        if not crosses:
            return self._call(torch.Tensor.to, (tensor,), options, is_on_device)
        self.gpu.copy_across(not is_asynchronous, is_on_device)
        with torch._C._DisableTorchDispatch():
            return self._call(torch.Tensor.to, (tensor,), options, is_on_device)


@cache
def _traits(operator):
    name = operator.overloadpacket.__name__
    tags = set(operator.tags)
    return SimpleNamespace(
        name=name,
        is_composite=operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
        is_free=operator.is_view or torch.Tag.inplace_view in tags or name in _FREE or operator.namespace != "aten",
        is_random=torch.Tag.nondeterministic_seeded in tags,
        waits=bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & tags) or name in _ALSO_WAIT,
    )


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, arguments, options or {})

    def _run(self, operator, arguments, options):
        gpu = self.gpu
        traits = _traits(operator)
        tensors = list(tensors_in([arguments, options]))
        if not (any(map(is_marked, tensors)) if tensors else gpu.is_placing):
            return operator(*arguments, **options)
        if traits.is_composite:  # Inference mode leaves these whole.
            with self:
                return operator.decompose(*arguments, **options)
        if traits.name in ("index", "index_put_"):
            is_masked = any(each is not None and each.dtype == torch.bool for each in arguments[1])
            if is_masked and (traits.name == "index" or arguments[2].ndim):
                gpu.wait()
        elif traits.waits and options.get("output_size") is None:
            gpu.wait()
        if traits.name == "copy_" and not is_marked(arguments[0]):
            gpu.copy_across(True)
            return operator(*arguments, **options)
        if gpu.graph is not None:
            gpu.graph.use(traits.name)
        function = operator
        if traits.is_random and not any(isinstance(each, _Generator) for each in [*arguments, *options.values()]):
            function = gpu.with_own_generator(operator)
        if not traits.is_free:
            written = () if gpu.graph is None else written_by(operator, arguments, options)
            results = gpu.launch(function, arguments, options, written)
        elif gpu.graph is not None and traits.name in _ALLOCATIONS:
            results = gpu.graph.record(function, arguments, options, ())
        else:
            results = function(*arguments, **options)
        if gpu.is_dry and "empty" in traits.name:
            results.zero_()
        mark(results)
        return results
