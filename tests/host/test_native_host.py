"""Native host code must agree with the interpreter, counters included."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import compilation_of, loaded
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.host.emit.parallel import ParallelRegion, in_regions
from fusewright.llvm.target import host_target


def only_kernels(x, weight, rows):
    hidden = (x @ weight).softmax(0)
    picked = (hidden @ weight.t())[rows]
    return picked, picked[1:].t(), x[:, ::2], hidden.sum(0), x.shape[0] * 2, None


def with_aten(x, weight, rows):
    hidden = (x @ weight / 16).tanh()
    values, order = torch.ops.aten.kthvalue(hidden[:, 1:], 2, dim=-1, keepdim=True)
    chosen = torch.cat([hidden[rows].relu().cfloat().nonzero(), (hidden[rows] > 0).nonzero()])
    spectrum = torch.fft.rfft(hidden * values, norm="ortho")
    return (chosen * 2).float().softmax(1), hidden[:, 1:].gather(1, order), spectrum.abs() @ weight.t()[:36], spectrum


def arguments(length, row=1):
    return [torch.randn(length, 48), torch.randn(48, 70), torch.tensor([0, row, -1])]


@pytest.fixture(scope="module", params=[only_kernels, with_aten])
def runners(request):
    graph = make_fx(request.param, tracing_mode="symbolic")(*arguments(9))
    compilation = pipeline.compile_graph(graph, host_target())
    native = loader.load(compilation, trusts_layouts=False)
    assert type(native) is type(len)
    return loader.interpreter(compilation), native, request.param


@pytest.fixture(params=[1, 2, 5])
def thread_count(request):
    original = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original)


def counted(runner, args):
    before = fusewright.stats()
    results = runner(args)
    after = fusewright.stats()
    counts = [after[key] - before[key] for key in ("calls", "allocations", "deallocations")]
    return results, counts, after["last_call_peak_bytes"]


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize("length", [9, 2, 9000])
def test_results_and_counters(runners, length):
    args, (*both, eager) = arguments(length), runners
    interpreted, native = (counted(runner, args) for runner in both)
    torch.testing.assert_close(native, interpreted, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(native[0], eager(*args), rtol=1e-4, atol=1e-4)


def test_inputs_in_other_layouts_are_copied(runners):
    x, weight, rows = arguments(9)
    odd = [x.t().contiguous().t(), torch._neg_view(-weight), rows.repeat_interleave(2)[::2]]
    torch.testing.assert_close(runners[1](odd), runners[1]([x, weight, rows]), rtol=0, atol=0)


@pytest.mark.usefixtures("thread_count")
def test_a_fault_names_its_op_and_leaks_nothing(runners):
    args = arguments(9000, row=9000)
    references = list(map(sys.getrefcount, args))
    with pytest.raises(IndexError, match=r"aten\.index"):
        runners[1](args)
    assert fusewright.stats()["arena_bytes_in_use"] == 0
    assert list(map(sys.getrefcount, args)) == references


def test_results_are_held_only_by_the_caller(runners):
    args = arguments(9)
    watched = [weakref.ref(each) for each in runners[1](args) if isinstance(each, torch.Tensor)]
    assert [each() for each in watched] == [None] * 4


@pytest.mark.parametrize("wrong", [[], [1, 2, 3], [torch.ones(3)] * 3, {}, [None] * 3], ids=str)
def test_nonsense_is_an_error(runners, wrong):
    with pytest.raises((TypeError, AttributeError, IndexError, fusewright.FusewrightError)):
        runners[1](wrong)
    assert fusewright.stats()["arena_bytes_in_use"] == 0


def test_freed_storage_is_an_error():
    x = torch.ones(8)[4:]
    compiled = loaded(lambda x: (x + 1,), x)
    x.untyped_storage().resize_(0)
    with pytest.raises(fusewright.FusewrightError, match="storage has been freed"):
        compiled([x])


def chain(x):
    for _ in range(6):
        x = x.softmax(0).t() * 300
    return (x,)


def test_consecutive_kernels_share_a_region():
    regions = [
        each
        for each in in_regions(compilation_of(chain, torch.ones(300, 500)).host.instructions)
        if isinstance(each, ParallelRegion)
    ]
    assert len(regions) == 1
    assert len(regions[0].launches) > 1


@pytest.mark.usefixtures("thread_count")
def test_more_threads_than_cores_keep_kernels_in_order():
    inputs = [torch.randn(300, 500) for _ in range(4)]
    compiled, reference = loaded(chain, inputs[0]), loader.interpreter(compilation_of(chain, inputs[0]))

    def repeat(x):
        (expected,) = reference([x])
        return all(torch.equal(compiled([x])[0], expected) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, inputs))


@pytest.mark.parametrize("rows", [2, 3000])
def test_kernels_show_by_name_in_the_profiler(rows):
    x = torch.randn(rows, 64)
    compiled = torch.compile(lambda x: x.softmax(-1), backend="fusewright")
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert [each.name for each in profile.events() if each.name.startswith("k")] == ["k0_softmax"]


@pytest.mark.parametrize("is_native", [True, False])
def test_a_program_that_owns_its_inputs_frees_each_after_its_last_use(is_native):
    seen = []

    def look(x):
        seen.append([each() is None for each in watched])

    graph = make_fx(lambda x, y, unused: ((x * 2).sum(0) + y.sum(0),), tracing_mode="fake")(
        *torch.ones(3, 4, 4).unbind()
    )
    first_sum = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList)[0]
    with graph.graph.inserting_after(first_sum):
        graph.graph.call_function(look, (first_sum,))
    compilation = pipeline.compile_graph(graph, host_target(), owns_inputs=True)
    run = loader.load(compilation, trusts_layouts=False) if is_native else loader.interpreter(compilation)
    inputs = [torch.ones(4, 4) for _ in range(3)]
    watched = list(map(weakref.ref, inputs))
    assert torch.equal(run(inputs)[0], torch.full((4,), 12.0))
    assert (inputs, seen) == ([], [[True, False, True]])


def test_programs_are_interpreted_where_the_layout_of_objects_is_unknown(monkeypatch):
    monkeypatch.setattr(loader, "find_support", lambda: None)
    args = arguments(9)
    compiled = torch.compile(only_kernels, backend="fusewright")
    torch.testing.assert_close(compiled(*args), only_kernels(*args))
