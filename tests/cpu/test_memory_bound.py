"""The paths for tensors beyond the cache, reached by describing a CPU with tiny caches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import traced

from fusewright import loader, pipeline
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
@pytest.mark.parametrize("prefetches_into_l1", [False, True])
def test_streamed_stores_and_prefetches(name, shape, prefetches_into_l1, monkeypatch):
    monkeypatch.setattr(Target, "prefetches_into_l1", prefetches_into_l1)
    args = [torch.randn(shape), torch.randn(shape)]
    compilation = pipeline.compile_graph(traced(PROGRAMS[name], *args), TINY_CACHES)
    source = "".join(kernel.text for kernel in compilation.kernels)
    assert "llvm.prefetch" in source
    assert ("nontemporal" in source) == TINY_CACHES.is_x86
    torch.testing.assert_close(tuple(loader.load(compilation, trusts_layouts=True)(args)), PROGRAMS[name](*args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_tall_column_reductions_go_by_bands(dynamic):
    def fn(x):
        return (x - x.mean(0)) / x.std(0), x.argmax(0)

    compiled = torch.compile(fn, backend="fusewright", dynamic=dynamic)
    for shape in [(4099, 1031), (70, 9)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), fn(x))
