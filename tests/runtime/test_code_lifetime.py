import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import compilation_of, loaded, settled_stats, traced

from fusewright import loader, pipeline
from fusewright.cpu.codegen import KernelSource
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Kernel
from fusewright.ir.program import Call, Definition, LoopProgram
from fusewright.llvm.builder import Function
from fusewright.llvm.target import host_target

X = torch.arange(37.0)


def adder(amount):
    return lambda x: (x + amount,)


def test_code_is_shared_and_goes_with_its_last_user():
    before = settled_stats()
    first, second = loaded(adder(0.25), X), loaded(adder(0.25), X)
    both = settled_stats()
    assert [both[key] - before[key] for key in ("kernels_compiled", "cache_hits", "kernels_loaded")] == [1, 1, 1]
    del first
    assert settled_stats()["code_bytes"] == both["code_bytes"] > before["code_bytes"]
    assert torch.equal(second([X])[0], X + 0.25)
    del second
    assert settled_stats()["code_bytes"] == before["code_bytes"]


def test_resetting_dynamo_unloads_code():
    before = settled_stats()["code_bytes"]
    torch.compile(adder(0.75), backend="fusewright")(X)
    assert settled_stats()["code_bytes"] > before
    torch.compiler.reset()
    assert settled_stats()["code_bytes"] == before


def test_equal_names_and_dropped_neighbours_do_no_harm():
    graphs = {amount: loaded(adder(amount), X) for amount in range(1, 41)}
    assert len({compilation_of(adder(amount), X).kernels[0].handle.name for amount in (1, 2)}) == 1
    graphs = {amount: graph for amount, graph in graphs.items() if amount % 7 == 0}
    gc.collect()
    for amount, graph in graphs.items():
        assert torch.equal(graph([X])[0], X + amount)


def test_concurrent_compiles():
    amounts = [1 + number // 2 for number in range(32)]
    graphs = [traced(adder(amount), X) for amount in amounts]

    def compile_and_run(graph):
        return loader.load(pipeline.compile_graph(graph, host_target()), trusts_layouts=False)([X])[0]

    with ThreadPoolExecutor(4) as pool:
        for amount, result in zip(amounts, pool.map(compile_and_run, graphs), strict=True):
            torch.testing.assert_close(result, X + amount)


def compiler_objects():
    # Each level of an interned expression keeps the one below in the table until it is collected.
    while gc.collect():
        pass
    kinds = (Expr, Definition, Call, LoopProgram, Kernel, KernelSource, Function, pipeline.Compilation)
    return sum(type(each) in kinds for each in gc.get_objects())


def mixed(x):
    return ((x.softmax(0).cummax(-1).values[x.long()] * 2).exp(),)


def test_only_the_host_program_and_machine_code_outlive_a_compile():
    before, graph = compiler_objects(), traced(mixed, X)
    compiled = loader.load(pipeline.compile_graph(graph, host_target()), trusts_layouts=False)
    graph = weakref.ref(graph.graph)
    assert compiler_objects() == before
    assert graph() is None
    torch.testing.assert_close(compiled([X])[0], mixed(X)[0])


def test_torch_compile_keeps_no_aten_graph_or_loop_ir(monkeypatch):
    graphs, compile_graph, before = [], pipeline.compile_graph, compiler_objects()

    def watched(module, *args, **kwargs):
        graphs.append(weakref.ref(module.graph))
        return compile_graph(module, *args, **kwargs)

    monkeypatch.setattr(pipeline, "compile_graph", watched)
    compiled = torch.compile(mixed, backend="fusewright")
    compiled(X)
    assert compiler_objects() == before
    assert [graph() for graph in graphs] == [None]
