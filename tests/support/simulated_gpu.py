"""A CUDA device for machines that have none. It computes on the CPU, and is as strict as a real one.

It refuses to mix devices, counts launches, copies and waits, forbids waits while a graph is captured, and replays a
graph on the very buffers that it was captured with. A copy that does not wait has not arrived until something does.
"""

import ctypes
import functools
import importlib
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default
# The host must learn a value, or the shape of the result depends on one.
WAITING = "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "repeat_interleave"
RESIZING_FACTORIES = aten.arange.default, aten.arange.start, aten.arange.start_step  # a `DeviceTensor` cannot grow
ALLOCATING = "empty_like", "new_empty", "_unsafe_view"
CUDA, META = 1, 14  # in c10::DeviceType
NOT_ARRIVED = 0x7F  # each byte of a copy to the host, until it is waited for


class SimulatedGpu:
    """`counts` has "launches" (a graph's replay is one), "to device", "to host", "waits" and "fences".

    A wait empties the queue of the device. At a fence, the host waits only for what was queued before some point.
    """

    current = None

    def __init__(self, monkeypatch, total_bytes=2**30, capability=(9, 0)):
        self.counts = Counter()
        self.events = []  # the same, in order
        self.computes = True  # without this, Triton's kernels are only counted, apart from the sampler's
        self.capability = capability
        self.capture = None
        self._forbids_waits = False
        self._pinned = set()
        self._in_flight = []  # what happens when each copy that did not wait arrives
        self._arriving = threading.Lock()  # the KV store's writer waits for copies too
        self._library = torch.library.Library("aten", "IMPL")
        monkeypatch.setattr(SimulatedGpu, "current", self)
        self._patch_torch(monkeypatch, total_bytes)
        self._patch_triton(monkeypatch)

    def close(self):
        torch._C._set_only_lift_cpu_tensors(False)
        self._guards[CUDA] = self._real_guard
        self._library._destroy()

    def note(self, event):
        if event == "waits" and self._forbids_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.capture is None:
            self.counts[event] += 1
            self.events.append(event)
        elif event != "launches":
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({event})")

    def launch(self, operation):
        """Run an operation now, and again whenever the graph that is being captured is replayed."""
        self.note("launches")
        result = operation()
        if self.capture is not None:
            self.capture.append((operation, result))
        return result

    def wait(self, copies=None):
        """Let the copies so far arrive: all of them, or those before an event."""
        self.note("waits" if copies is None else "fences")
        with self._arriving:
            for arrive in list(self._in_flight if copies is None else copies):
                if arrive in self._in_flight:
                    self._in_flight.remove(arrive)
                    arrive()

    def copy(self, target, source, non_blocking):
        """Copy between the host and the device."""
        goes_to_device = isinstance(target, DeviceTensor)
        host = source if goes_to_device else target
        self.note("to device" if goes_to_device else "to host")
        _inner(target).copy_(_inner(source))
        if not (non_blocking and host.untyped_storage().data_ptr() in self._pinned):
            self.wait()
            return
        sent = host.clone()

        def check_unchanged():
            assert torch.equal(host.nan_to_num(), sent.nan_to_num()), "the host overwrote what was still being sent"

        if goes_to_device:
            self._in_flight.append(check_unchanged)
        else:
            host.view(torch.uint8).fill_(NOT_ARRIVED)
            self._in_flight.append(functools.partial(host.copy_, sent))

    def _patch_torch(self, monkeypatch, total_bytes):
        def allocate(size, stride=None, *, dtype=None, **_):
            inner = torch.empty(size, dtype=dtype) if stride is None else torch.empty_strided(size, stride, dtype=dtype)
            return DeviceTensor(inner)

        def make(function, *args, device=None, pin_memory=None, **options):
            return DeviceTensor(self.launch(lambda: function(*args, **options)))

        def pin(tensor):
            self._pinned.add(tensor.untyped_storage().data_ptr())
            return tensor

        def pinning(factory):
            return lambda *args, pin_memory=False, **options: (pin if pin_memory else _same)(factory(*args, **options))

        importlib.import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()  # lists the real functions
        self._guards = _device_guards()
        self._real_guard = self._guards[CUDA]
        self._guards[CUDA] = self._guards[META]  # which does nothing. A build for CPUs has none for CUDA
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then copies to the device where we can see it
        run_thread = threading.Thread.run  # that setting is each thread's own
        monkeypatch.setattr(
            threading.Thread, "run", lambda thread: (torch._C._set_only_lift_cpu_tensors(True), run_thread(thread))
        )
        self._library.impl("empty.memory_format", allocate, "CUDA")
        self._library.impl("empty_strided", allocate, "CUDA")
        for function in RESIZING_FACTORIES:
            self._library.impl(function, functools.partial(make, function), "CUDA")
        monkeypatch.setattr(
            functional, "scaled_dot_product_attention", _with_inner(functional.scaled_dot_product_attention)
        )
        monkeypatch.setattr(torch, "empty", pinning(torch.empty))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pin(tensor.clone()))
        in_cuda = {
            **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "graph_pool_handle"], _nothing),
            **dict.fromkeys(["reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"], lambda _: 0),
            "device_count": lambda: 1,
            "get_device_capability": lambda *_: self.capability,
            "get_device_name": lambda *_: "a simulated GPU",
            "mem_get_info": lambda *_: (total_bytes, total_bytes),
            "set_sync_debug_mode": lambda mode: setattr(self, "_forbids_waits", mode == "error"),
            "synchronize": lambda *_: self.wait(),
            "Stream": _Stream,
            "current_stream": _Stream,
            "stream": lambda _: nullcontext(),
            "Event": _Event,
            "CUDAGraph": _Graph,
        }
        for name, replacement in in_cuda.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.accelerator, "set_device_index", _nothing)
        # A parameter cannot become a `DeviceTensor` in place.
        monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)

    def _patch_triton(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def run_on_device(kernel, *args, **options):
            if any(type(leaf) is torch.Tensor for leaf in tree_leaves((args, options))):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            args, options = tree_map(_inner, (args, options))
            is_read_by_host = kernel.fn.__name__ == "_sample"
            self.launch(lambda: run(kernel, *args, **options) if self.computes or is_read_by_host else None)

        monkeypatch.setattr(InterpretedFunction, "run", run_on_device)
        # The interpreter runs programs one at a time, so there must be few.
        monkeypatch.setattr("worker.kernels.cuda.fused.TILE_HEADS", 32)
        monkeypatch.setattr("worker.kernels.cuda.experts.TILE_ROWS", 64)
        monkeypatch.setattr("worker.kernels.cuda.attention.WANTED_PROGRAMS", 2)
        monkeypatch.setattr("worker.kernels.cuda.backend.PADDED_SIZES", (8, 24))


def as_one_launch(function):
    """Make a double that computes on the CPU act as a library's kernel, if it is given the device's tensors."""

    @functools.wraps(function)
    def launch(*args, **options):
        tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)]
        if not any(isinstance(tensor, DeviceTensor) for tensor in tensors):
            return function(*args, **options)
        assert all(isinstance(tensor, DeviceTensor) for tensor in tensors)
        args, options = tree_map(_inner, (args, options))
        return DeviceTensor(SimulatedGpu.current.launch(functools.partial(function, *args, **options)))

    return launch


class DeviceTensor(torch.Tensor):
    """Says that it is on the device, and keeps its numbers in `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), options=None):
        gpu = SimulatedGpu.current
        options = dict(options or {})
        name = function.overloadpacket.__name__
        target_device = options.pop("device", None)
        if name == "_to_copy" and target_device and target_device.type == "cpu":
            host = torch.empty(args[0].shape, dtype=options.get("dtype") or args[0].dtype)
            gpu.copy(host, args[0], non_blocking=False)
            return host
        if name == "copy_" and type(args[0]) is not type(args[1]):
            gpu.copy(args[0], args[1], non_blocking=args[2:] == (True,))
            return args[0]
        _check_devices(gpu, function, args, options)
        if name in WAITING:
            gpu.wait()

        inner_args, inner_options = tree_map(_inner, (args, options))
        operation = functools.partial(function, *inner_args, **inner_options)
        result = operation() if function.is_view or name in ALLOCATING else gpu.launch(operation)
        wrapped = tree_map(lambda leaf: cls(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
        return return_and_correct_aliasing(function, args, options, wrapped)


class _Stream:
    """All streams are one queue here."""

    def __init__(self, device=None):
        self.device = device


class _Event:
    def record(self, stream):
        self._copies = list(SimulatedGpu.current._in_flight)

    def synchronize(self):
        SimulatedGpu.current.wait(self._copies)


class _Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert SimulatedGpu.current.capture is None
        self._operations = SimulatedGpu.current.capture = []

    def capture_end(self):
        SimulatedGpu.current.capture = None

    def replay(self):
        SimulatedGpu.current.note("launches")
        for operation, captured in self._operations:
            for old, new in zip(tree_leaves(captured), tree_leaves(operation()), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def _device_guards():
    """Return c10's table of the objects that select each type of device."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    return (ctypes.c_void_p * (META + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")


def _check_devices(gpu, function, args, options):
    """Allow only numbers from the host, and indices, which torch copies and waits for."""
    tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if function in INDEXING else []
    for tensor in tensors:
        is_index = any(tensor is index for index in indices)
        if is_index and tensor.dtype == torch.bool:
            gpu.wait()
        if isinstance(tensor, DeviceTensor) or tensor.dim() == 0:
            continue
        if not (is_index and isinstance(args[0], DeviceTensor)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} found cuda:0 and cpu")
        gpu.note("to device")
        gpu.wait()


def _with_inner(function):
    """Wrap a function that would look for a real CUDA kernel before it gets to `__torch_dispatch__`."""

    def wrapped(first, *args, **options):
        if not isinstance(first, DeviceTensor):
            return function(first, *args, **options)
        gpu = SimulatedGpu.current
        _check_devices(gpu, function, (first, *args), options)
        args, options = tree_map(_inner, ((first, *args), options))
        return DeviceTensor(gpu.launch(lambda: function(*args, **options)))

    return wrapped


def _inner(value):
    return value.inner if isinstance(value, DeviceTensor) else value


def _same(value):
    return value


def _nothing(*_):
    return None
