"""A GPU made of the CPU, for the device layer: the driver's C interface, streams, events and graphs.

Tensors stay on the CPU and count as the GPU's. The driver is real C function pointers that decode a launch and hand it
to Triton's interpreter. It refuses what a real one refuses, and a kernel's fault shows only after a wait.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import threading
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint, c_void_p
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusewright.gpu import targets
from fusewright.gpu.device import binaries, cuda_graphs, driver, interpret, streams
from fusewright.support import torch_private

INVALID_VALUE, INVALID_CONTEXT = 1, 201
_OUT = POINTER(c_void_p)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_int64)), c_void_p)


class _Recorder(TorchDispatchMode):
    """Records ATen ops during a capture. None of them may take effect, and their memory stays reserved."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.kept = steps, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = functools.partial(op, *args, **kwargs or {})
        if op._schema.is_mutable:
            self.steps.append(call)
            return kwargs["out"] if kwargs and "out" in kwargs else args[0]
        with torch.random.fork_rng([]):
            self.kept.append(results := call())
        if not op.is_view and "empty" not in op.__name__:
            self.steps.append(lambda: [a.copy_(b) for a, b in zip(*map(tree_leaves, (results, call())), strict=True)])
        return results


class _Torch(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(torch, name)


class FakeGpu:
    def __init__(self, patch, vendor):
        gpu = self
        self.local, self.jobs, self.streams = threading.local(), [], {}
        self.launches, self.waits, self.errors, self.pinned = [], [], [], []
        self.captures = self.replays = self.synchronisations = self.clock = 0
        self.launch_error, self.capture_error = 0, None
        self.cost, self.shared_bytes = lambda variant: 1, lambda variant: 0
        self._needs_context, handles = vendor == "cuda", itertools.count(1 << 40)

        class Stream:
            def __init__(self, handle=None):
                self.cuda_stream, self.recorded, self.unseen = next(handles) if handle is None else handle, None, []
                gpu.streams[self.cuda_stream] = self

            def record_event(self, event=None):
                event = event or Event()
                event.time, event.stream, event.unseen = gpu.clock, self, list(self.unseen)
                return event

            def synchronize(self):
                self.record_event().synchronize()

            def wait_stream(self, other):
                gpu.waits.append((self, other))

        class Event:
            def __init__(self, device=None, enable_timing=False):
                pass

            def record(self):
                gpu.current().record_event(self)

            def synchronize(self):
                assert gpu.current().recorded is None, "waited during a capture"
                gpu.synchronisations += 1
                for report in self.unseen:
                    self.stream.unseen.remove(report)
                    c_int32.from_address(report[0]).value = report[1]

            def elapsed_time(self, later):
                return later.time - self.time

        class Graph:
            def capture_begin(self, capture_error_mode):
                assert gpu.current().cuda_stream, "the default stream cannot be captured"
                gpu.captures += 1
                gpu.current().recorded = self.steps = []
                self.recorder = _Recorder(self.steps).__enter__()

            def capture_end(self):
                self.recorder.__exit__(None, None, None)
                gpu.current().recorded = None
                if gpu.capture_error:
                    raise gpu.capture_error

            def replay(self):
                gpu.replays += 1
                for step in self.steps:
                    step()

        self.default = Stream(0)
        self.properties = SimpleNamespace(major=9, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
        self.cuda = SimpleNamespace(
            current_device=lambda: None,
            current_stream=lambda device=None: self.current(),
            is_current_stream_capturing=lambda: self.current().recorded is not None,
            get_device_properties=lambda device: self.properties,
            get_device_name=lambda device: "fake",
            stream=self.on,
            Stream=Stream,
            ExternalStream=Stream,
            Event=Event,
            CUDAGraph=Graph,
        )
        self._functions = self._cuda_functions(handles) if vendor == "cuda" else self._hip_functions(handles)
        # Only the device layer sees it, since Dynamo asks `torch.cuda` questions of its own.
        seen = _Torch(cuda=self.cuda, Event=Event, version=SimpleNamespace(hip="7.0" if vendor == "hip" else None))
        for module in (streams, cuda_graphs, targets):
            patch.setattr(module, "torch", seen)
        patch.setitem(vars(torch_private), "current_gpu", self.cuda.current_device)
        patch.setitem(vars(torch_private), "current_stream_handle", lambda index: self.current().cuda_stream)
        patch.setattr(driver, "open_library", lambda backend: {vendor: self}[backend])
        patch.setattr(binaries, "_entry", self._compile)
        patch.setattr(targets, "is_gpu", lambda device: True)
        patch.setattr(streams, "_FLUSH_BYTES", 16)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pinned.append(tensor) or tensor)
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    def current(self):
        return getattr(self.local, "stream", self.default)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.local.stream = self.current(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def _compile(self, job):
        self.jobs.append(job)
        facts = {"name": job[0].name, "threads": job[1].blocks.threads, "shared_bytes": self.shared_bytes(job[1])}
        return f"{json.dumps(facts)}\n{self.jobs.index(job) + 1}".encode()

    def __getitem__(self, name):
        """As a shared library gives it: with no types declared."""
        return ctypes.CDLL(None)._FuncPtr(ctypes.cast(self._functions[name], c_void_p).value)

    def _c_function(self, types, function, result=c_int):
        def guarded(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:  # ctypes would swallow it
                self.errors.append(error)
                return INVALID_VALUE

        return ctypes.CFUNCTYPE(result, *types)(guarded)

    def _common_functions(self, prefix):
        def load(module, image):
            module[0] = int(image)
            return self._context_error()

        def find(function, module, name):
            assert self.jobs[module - 1][0].name == name.decode()
            function[0] = module

        return {
            f"{prefix}ModuleLoadData": self._c_function((_OUT, c_char_p), load),
            f"{prefix}ModuleGetFunction": self._c_function((_OUT, c_void_p, c_char_p), find),
        }

    def _cuda_functions(self, handles):
        table = {
            "cuLaunchKernel": (_LAUNCH, self._launch),
            "cuInit": ((c_uint,), lambda flags: flags),
            "cuDeviceGet": ((POINTER(c_int), c_int), lambda out, index: out.__setitem__(0, index)),
            "cuDevicePrimaryCtxRetain": ((_OUT, c_int), lambda out, device: out.__setitem__(0, 1 << 41)),
            "cuCtxGetCurrent": ((_OUT,), lambda out: out.__setitem__(0, getattr(self.local, "context", None))),
            "cuCtxSetCurrent": ((c_void_p,), lambda context: setattr(self.local, "context", context)),
            "cuStreamCreate": ((_OUT, c_uint), lambda out, flags: out.__setitem__(0, next(handles))),
            "cuGetErrorString": ((c_int, _OUT), lambda code, out: out.__setitem__(0, ctypes.addressof(_MESSAGE))),
        }
        return self._common_functions("cu") | {name: self._c_function(*entry) for name, entry in table.items()}

    def _hip_functions(self, handles):
        table = {
            "hipModuleLaunchKernel": (_LAUNCH, self._launch),
            "hipStreamCreateWithFlags": ((_OUT, c_uint), lambda out, flags: out.__setitem__(0, next(handles))),
            "hipGetErrorString": ((c_int,), lambda code: ctypes.addressof(_MESSAGE), c_void_p),
        }
        return self._common_functions("hip") | {name: self._c_function(*entry) for name, entry in table.items()}

    def _context_error(self):
        return INVALID_CONTEXT if self._needs_context and getattr(self.local, "context", None) != 1 << 41 else 0

    def _launch(self, handle, programs, y, z, threads, thread_y, thread_z, shared, stream, parameters, extra):
        function, variant, _ = self.jobs[handle - 1]
        assert programs and (y, z, threads, thread_y, thread_z, extra) == (1, 1, variant.blocks.threads, 1, 1, None)
        assert shared == self.shared_bytes(variant) <= 64 << 10
        if code := self.launch_error or self._context_error():
            return code
        count = len(function.pointer_types) + len(function.symbols)
        words = [parameters[number][0] for number in range(count + 2)]
        assert words[count:] == [0, 0]
        assert not variant.is_aligned or not any(word % 16 for word in itertools.compress(words, function.walks))
        sizes = words[len(function.pointer_types) : count]
        assert not any(promised and size % 16 for promised, size in zip(variant.multiples, sizes, strict=True))
        self.launches.append(SimpleNamespace(name=function.name, variant=variant, stream=stream or 0))
        run = functools.partial(self._run, function, variant, programs, words[:count])
        if (recorded := self.streams[stream or 0].recorded) is not None:
            recorded.append(run)
        else:
            assert self.streams[stream or 0] is self.current()
            run()

    def _run(self, function, variant, programs, words):
        self.clock += self.cost(variant)
        status, at, words = c_int32(), len(function.pointers), list(words)
        if function.reports_faults:
            address, words[at] = words[at], ctypes.addressof(status)
        interpret.run(function, variant, programs, words)
        if status.value and any(0 <= address - each.data_ptr() < each.nbytes for each in self.pinned):
            self.current().unseen.append((address, status.value))
        elif status.value:  # in the device's memory, where later kernels see it at once
            c_int32.from_address(address).value = status.value


_MESSAGE = ctypes.create_string_buffer(b"too many resources requested")
