"""The paths for tensors beyond the cache, reached by describing a CPU with tiny caches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import traced

import fusewright
from fusewright import loader, pipeline
from fusewright.cpu.families import FAMILIES
from fusewright.llvm.target import Target, host_target

TINY_CACHES = replace(host_target(), l3_bytes=1 << 16)
PROGRAMS = {
    "pointwise": lambda x, y: (F.gelu(x + y[0]),),
    "outputs that align differently": lambda x, y: (x + y, x > y, (x * y).double()),
    "rows": lambda x, y: (F.layer_norm(x + y, x.shape[1:]), (x * 2).softmax(1)),
    "transposed": lambda x, y: (x + y.reshape(x.shape[::-1]).t(),),
    "joined": lambda x, y: (torch.cat([x, y], 1),),
}


@pytest.mark.parametrize("shape", [(130, 1021), (256, 512)])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_streamed_stores_and_prefetches(name, shape, family, monkeypatch):
    monkeypatch.setattr(Target, "family", family)
    args = [torch.randn(shape), torch.randn(shape)]
    compilation = pipeline.compile_graph(traced(PROGRAMS[name], *args), TINY_CACHES)
    source = "".join(kernel.text for kernel in compilation.kernels)
    assert "llvm.prefetch" in source
    assert ("nontemporal" in source) == TINY_CACHES.is_x86
    torch.testing.assert_close(tuple(loader.load(compilation, trusts_layouts=True)(args)), PROGRAMS[name](*args))


@pytest.mark.parametrize("offset", [0, 3])
def test_short_rows_of_whole_cache_lines_are_streamed_at_any_address(offset):
    def fn(x, y):
        y[:, :32] = x * 2
        return (torch.cat([x, -x], 1),)

    args = [torch.randn(4000, 32), torch.zeros(4000 * 48 + offset)[offset:].view(4000, 48)]
    compilation = pipeline.compile_graph(traced(fn, *args), TINY_CACHES)
    assert any("streaming" in kernel.text for kernel in compilation.kernels) == TINY_CACHES.is_x86
    (joined,) = loader.load(compilation, trusts_layouts=True)(args)
    assert torch.equal(joined, torch.cat([args[0], -args[0]], 1))
    assert torch.equal(args[1], torch.cat([args[0] * 2, torch.zeros(4000, 16)], 1))


def test_a_long_next_row_is_prefetched_as_several_streams(monkeypatch):
    x, target, prefetches = torch.randn(9, 10_007), replace(TINY_CACHES, l2_bytes=1 << 20), {}
    for family in ("intel", "zen"):
        monkeypatch.setattr(Target, "family", family)
        compilation = pipeline.compile_graph(traced(lambda x: (x.softmax(1),), x), target)
        torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)([x])[0], x.softmax(1))
        prefetches[family] = compilation.kernels[0].text.count("llvm.prefetch")
    assert prefetches["intel"] > prefetches["zen"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_tall_column_reductions_go_by_bands(dynamic):
    def fn(x):
        return (x - x.mean(0)) / x.std(0), x.argmax(0)

    compiled = torch.compile(fn, backend="fusewright", dynamic=dynamic)
    for shape in [(4099, 1031), (70, 9)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), fn(x))


@pytest.mark.skipif(not TINY_CACHES.is_x86, reason="only x86 streams")
@pytest.mark.parametrize(("columns", "streams"), [(320, True), (336, True), (333, False)])
def test_a_product_streams_a_large_result_wherever_that_starts(columns, streams, monkeypatch):
    def fn(x, weight):
        return torch.nn.functional.linear(x, weight).relu()

    monkeypatch.setattr("fusewright.serving.program.find_target", lambda: TINY_CACHES)
    args = torch.randn(301, 24), torch.randn(columns, 24)
    program, memory = fusewright.compile(fn, args), torch.empty(301 * columns + 16)
    assert ("nontemporal" in program.report.kernels[0].source) == streams
    for start in (0, 1, 8, 16):
        torch.testing.assert_close(program.run_into(memory[start:][: 301 * columns].view(301, -1), *args), fn(*args))
