"""The places in which Triton kernels run in these tests, and how much of each table CI takes."""

import contextlib
import ctypes
import os
import random
from types import SimpleNamespace

import numpy
import pytest
import torch

from fusewright.capture.dynamo.backend import backend
from fusewright.gpu import targets
from fusewright.gpu.codegen.blocks import UNIT
from fusewright.gpu.codegen.variants import variant_for
from fusewright.gpu.device import binaries, driver, kernels, runner
from fusewright.ir.algebra.index import evaluate

VENDORS = targets.GpuTarget("cuda:sm_90"), targets.GpuTarget("hip:gfx942")
RUNS_EVERYTHING = os.environ.get("FUSEWRIGHT_TEST_ALL") == "1"
needs_triton = pytest.mark.skipif(not targets.has_triton(), reason="Triton is not installed")
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]

if "fusewright" not in torch.compiler.list_backends():  # a checkout that is not installed
    torch._dynamo.register_backend(backend, name="fusewright")


def slice_of(cases, count):
    """The same few of them each time, or all with FUSEWRIGHT_TEST_ALL=1."""
    cases = list(cases)
    return cases if RUNS_EVERYTHING else random.Random(0).sample(cases, min(count, len(cases)))


def placed(cases, count, on_gpu=None):
    """Pairs a slice of the cases with the interpreter, and as many as `on_gpu`, or all, with a GPU."""
    cases = list(cases)
    mirrored = slice_of(cases, on_gpu or len(cases)) if torch.cuda.is_available() else []
    interpreted = [("interpreter", case) for case in slice_of(cases, count)]
    return interpreted + [pytest.param("mirror", case, marks=needs_gpu) for case in mirrored]


def assert_compile(variants):
    jobs = [(function, variant, target) for function, variant in variants for target in VENDORS]
    assert all(binary.code.startswith(b"\x7fELF") for binary in binaries.binaries(jobs))


@contextlib.contextmanager
def through_triton(place="interpreter", *, compiles=RUNS_EVERYTHING, device="cuda:0"):
    """Sends CPU tensors through Triton, and yields the variants that run. With `compiles` both vendors must take them.

    In the place "mirror" each launch runs on `device`, on copies, so a table written for the CPU checks real binaries.
    """
    launched, sizes, twins, launch = [], [], {}, runner.GpuCall._launch_on_gpu

    def spy(call, instruction, kernel):
        values = tuple(map(call.size, instruction.symbols))
        if (entry := (kernel.function, variant_for(kernel.function, values, is_aligned=True))) not in launched:
            launched.append(entry)
        sizes[:] = [call.size(each.nbytes) for each in instruction.inputs + instruction.outputs]
        if place == "mirror":
            if kernel not in twins:
                source = SimpleNamespace(function=kernel.function, device=torch.device(device))
                twins[kernel] = kernels.GpuKernel(source, targets.target_of(source.device), autotunes=False)
            kernel.launch = lambda _, *arguments: _mirror(twins[kernel], sizes, len(instruction.inputs), *arguments)
        launch(call, instruction, kernel)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_TARGET", "triton-interpreter")
        patch.setattr(runner.GpuCall, "_launch_on_gpu", spy)
        if place == "interpreter":
            _check_accesses(patch, sizes)
        yield launched
    if compiles and place == "interpreter":
        assert_compile(launched)


def _check_accesses(patch, sizes):
    """Every lane that is not masked must stay in a buffer, and every other must get rubbish, as it may on a GPU."""
    from triton.runtime import interpreter

    from fusewright.gpu.device import interpret

    builder, run, spans = interpreter.interpreter_builder, interpret.run, []
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def watched(function, variant, programs, words):
        known = function.sizes(words[len(function.pointer_types) :])
        lengths = [*sizes, *(evaluate(each, known) for each in function.scratch_bytes), *[4] * function.reports_faults]
        spans[:] = [(start, start + length) for start, length in zip(words, lengths, strict=False)]
        run(function, variant, programs, words)

    def checked(pointers, mask):
        used = pointers.data[numpy.broadcast_to(mask.data != 0, pointers.data.shape)]
        assert not used.size or any(start <= used.min() and used.max() < stop for start, stop in spans), "out of bounds"
        return pointers

    def poisoned(pointers, mask, *rest):
        loaded = load(checked(pointers, mask), mask, *rest)
        loaded.data.view(f"u{loaded.data.itemsize}")[mask.data == 0] -= 1
        return loaded

    patch.setattr(interpret, "run", watched)
    patch.setattr(builder, "create_masked_load", poisoned)
    patch.setattr(
        builder, "create_masked_store", lambda at, value, mask, *rest: store(checked(at, mask), value, mask, *rest)
    )
    patch.setattr(
        builder,
        "create_atomic_rmw",
        lambda op, at, value, mask, *rest: atomic(op, checked(at, mask), value, mask, *rest),
    )


def _mirror(twin, sizes, inputs, addresses, status, values):
    stream, pairs = twin.current_stream(), []
    for address, size in zip(addresses, sizes, strict=True):
        own = torch.empty(0, dtype=torch.uint8)
        if size:
            own = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        copy = torch.empty(size + UNIT, dtype=torch.uint8, device=twin.device)[address % UNIT :][:size]
        pairs.append((own, copy.copy_(own)))
    word = stream.host_words(1)
    twin.launch(stream, [copy.data_ptr() for _, copy in pairs], word.data_ptr(), values)
    stream.mark()()
    for own, copy in pairs[inputs:]:
        own.copy_(copy)
    if word.item():
        ctypes.c_int32.from_address(status).value = word.item()


@contextlib.contextmanager
def faked(vendor, cache):
    from fake_gpu import FakeGpu

    def forget():
        driver.driver_for.cache_clear()
        targets.target_of.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_CACHE_DIR", str(cache))
        forget()
        try:
            yield (gpu := FakeGpu(patch, vendor))
        finally:
            forget()
    assert not gpu.errors


class Transformer(torch.nn.Module):
    """Embeddings, both kinds of norm and of attention, and rotary positions."""

    def __init__(self, words=50, width=32, heads=4):
        super().__init__()
        nn = torch.nn
        self.heads, self.embedding = heads, nn.Embedding(words, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])
        self.projections = nn.ModuleList(nn.Linear(width, 3 * width) for _ in self.norms)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        x, length = self.embedding(tokens), tokens.shape[1]
        places = torch.arange(length, device=tokens.device)
        for number, (norm, projection) in enumerate(zip(self.norms, self.projections, strict=True)):
            q, k, v = projection(norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            if number:
                mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                q = q * places[:, None].cos() + torch.cat(q.chunk(2, -1)[::-1], -1) * places[:, None].sin()
                mixed = (q @ k.mT / 3).masked_fill(places[:, None] < places, -torch.inf).softmax(-1) @ v
            x = x + mixed.transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))
