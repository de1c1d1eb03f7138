"""The seam by which a rule learns a size, tried through `rows_of`."""

import pytest
import torch
from helpers import compilation_of
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.host.ir import Allocate, Load
from fusewright.host.scratch import Scratch
from fusewright.ir.routines.compaction import BLOCK
from fusewright.llvm.target import host_target
from fusewright.lowering.rules.counted.rows import rows_of


def masks(length):
    generator = torch.Generator().manual_seed(length)
    some = [torch.rand(length, generator=generator) < share for share in (0, 0.02, 0.5, 1)]
    return [*some, torch.arange(length) == length - 1]


def symbolic_compilation(fn, *args):
    return pipeline.compile_graph(make_fx(fn, tracing_mode="symbolic")(*args), host_target())


def runners(compilation):
    return loader.load(compilation, trusts_layouts=False), loader.interpreter(compilation)


def on_rows(x, weight, mask):
    rows = rows_of(mask)
    hidden = torch.nn.functional.gelu(x[rows] @ weight).softmax(-1)
    return rows, hidden.t() @ hidden, torch.zeros_like(x).index_copy(0, rows, hidden @ weight.t()), hidden.sum(0)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, BLOCK, 3 * BLOCK + 70])
def test_rows_of_lists_the_true_entries_or_else_the_first(length):
    compilation = compilation_of(lambda mask: (rows_of(mask),), masks(length)[0])
    assert not compilation.fallbacks
    for run in runners(compilation):
        for mask in masks(length):
            wanted = [at for at, is_kept in enumerate(mask.tolist()) if is_kept] or [0]
            assert run([mask])[0].tolist() == rows_of(mask).tolist() == wanted


@pytest.mark.parametrize(("compile_", "lengths"), [(compilation_of, [40]), (symbolic_compilation, [2, 40, 2 * BLOCK])])
def test_ops_on_the_rows_are_generated_and_planned_at_the_bound(compile_, lengths):
    weight = torch.randn(16, 24) / 4
    compilation = compile_(on_rows, torch.randn(40, 16), weight, masks(40)[0])
    host = compilation.host
    assert not compilation.fallbacks
    assert [each.symbol.hint for each in host.walk() if isinstance(each, Load)] == [40]
    assert {each.buffer for each in host.walk() if isinstance(each, Allocate) and not each.is_in_arena} <= {
        *host.outputs
    }
    assert Scratch(host).is_planned
    for run in runners(compilation):
        for length in lengths:
            x = torch.randn(length, 16)
            for mask in masks(length):
                torch.testing.assert_close(run([x, weight, mask]), on_rows(x, weight, mask), rtol=1e-4, atol=1e-5)


def test_an_absurd_bound_gets_storage_of_the_real_size():
    def pairs(x):
        kept = x[x.nonzero()[:, 0]].view(-1, 1)
        return ((kept - kept.t()).cumsum(1).sum(),)

    x = torch.zeros(1 << 20)
    x[::50_000] = torch.arange(21.0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(pairs, backend="fusewright", fullgraph=True)
        torch.testing.assert_close(compiled(x), pairs(x))
    assert fusewright.stats()["arena_bytes"] < 1 << 30


def test_backward_expects_as_many_rows_as_the_mask_has(monkeypatch):
    def loss(x, weight, mask):
        return (x[rows_of(mask)] @ weight).tanh().square().sum()

    compilations = []
    compile_graph = pipeline.compile_graph

    def noting(*args, **kwargs):
        compilations.append(compile_graph(*args, **kwargs))
        return compilations[-1]

    monkeypatch.setattr(pipeline, "compile_graph", noting)
    x, weight = torch.randn(300, 16, requires_grad=True), torch.randn(16, 8, requires_grad=True)
    compiled = torch.compile(loss, backend="fusewright", fullgraph=True)
    for mask in masks(300):
        got, wanted = (torch.autograd.grad(each(x, weight, mask), (x, weight)) for each in (compiled, loss))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    forward, backward = compilations
    assert not forward.fallbacks + backward.fallbacks
    assert [(each.symbol.low, each.symbol.hint) for each in backward.host.bindings] == [(1, 300)]
