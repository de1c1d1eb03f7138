"""Streams, faults, variants, Programs and graphs: on a fake GPU, and on a real one where there is one."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import Transformer, faked, needs_gpu, needs_triton, through_triton
from helpers import compilation_of, loaded

import fusewright
from fusewright import loader
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.device.sites import LaunchSite
from fusewright.host.ir import For, Launch

pytestmark = needs_triton


@pytest.fixture(params=["fake", pytest.param("real", marks=needs_gpu)])
def gpu(request, tmp_path):
    """`fake` is None on a real one."""
    if request.param == "real":
        yield SimpleNamespace(device="cuda:0", cuda=torch.cuda, fake=None)
        torch.cuda.synchronize()
        return
    with faked("cuda", tmp_path / "cache") as fake:
        yield SimpleNamespace(device="cpu", cuda=fake.cuda, fake=fake)


@pytest.fixture
def fake(tmp_path):
    with faked("cuda", tmp_path / "cache") as made:
        yield made


def compiled(fn, **options):
    return torch.compile(fn, backend="fusewright", fullgraph=True, **options)


def chain(x, w):
    return ((x.softmax(-1) @ w).tanh() @ w).sum(0)


def operands(gpu):
    return torch.randn(20, 32, device=gpu.device), torch.randn(32, 32, device=gpu.device) / 6


def lookup(table, indices, divisor):
    return table[indices].sum(-1) + indices // divisor


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            *(each for _ in range(3) for each in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
        )
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        y = self.layers(x) + self.total
        self.total += x.sum(0)
        return y, y[1:, ::2]


def test_calls_on_several_streams_and_threads_do_not_disturb_each_other(gpu):
    # On PyTorch 2.11, `fullgraph` calls from several threads can turn off Dynamo's graph breaks for the whole process.
    fn = torch.compile(chain, backend="fusewright", fullgraph=torch.__version__ >= (2, 13))
    calls = [operands(gpu) for _ in range(4)]
    fn(*calls[0])
    gpu.cuda.current_stream().synchronize()

    def on_own_stream(args):
        with gpu.cuda.stream(stream := gpu.cuda.Stream()):
            results = [fn(*args) for _ in range(2 if gpu.fake else 50)]
        stream.synchronize()
        return stream.cuda_stream, results

    with ThreadPoolExecutor(4) as pool:
        handles, outcomes = zip(*pool.map(on_own_stream, calls), strict=True)
    for args, results in zip(calls, outcomes, strict=True):
        close(results, [chain(*args)] * len(results))
    if gpu.fake:
        assert {each.stream for each in gpu.fake.launches} == {0, *handles}


def test_a_fault_raises_in_its_own_call_and_leaves_the_device_usable(gpu):
    fn, table = compiled(lookup), torch.randn(5, 8, device=gpu.device)
    good, bad, two, zero = (torch.tensor(each, device=gpu.device) for each in ([1, 4], [1, 5], [2, 2], [2, 0]))
    with pytest.raises(IndexError, match=r"index out of range in .*test_device_layer\.py"):
        fn(table, bad, two)
    close(fn(table, good, two), lookup(table, good, two))
    with pytest.raises(ZeroDivisionError):
        fn(table, good, zero)
    close(fn(table, good, two), lookup(table, good, two))


def test_misaligned_inputs_and_odd_sizes_get_variants_of_their_own(gpu):
    fn, memory = compiled(lambda x: x * 2 + 1, dynamic=True), torch.randn(5000, device=gpu.device)
    for x in (memory[:4096].clone(), memory[:4095].clone(), memory[1:4097].detach(), memory[:4096].clone()):
        close(fn(x), x * 2 + 1)
    if gpu.fake:
        seen = [(each.variant.is_aligned, each.variant.multiples) for each in gpu.fake.launches]
        assert seen == [(True, (True,)), (True, (False,)), (False, (True,)), (True, (True,))]


def test_a_seed_at_an_odd_place_does_not_cost_a_kernel_its_alignment(fake):
    compiled(lambda x, y: (F.dropout(x), F.dropout(y)))(torch.ones(64), torch.ones(32))
    assert [each.variant.is_aligned for each in fake.launches] == [True, True]


def test_frozen_weights(gpu):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).eval()
    model.to(gpu.device)[1].running_var.uniform_(1, 2)
    x = torch.randn(2, 3, 8, 8, device=gpu.device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, options={"freeze": True})(x), model(x), rtol=2e-3, atol=2e-3)


def test_a_program_replays_and_never_overwrites_an_earlier_result(gpu):
    model = Transformer().to(gpu.device).eval()
    calls = [torch.randint(50, (1, 12), device=gpu.device) for _ in range(3)]
    program = fusewright.compile(model, (calls[0],))
    with torch.inference_mode():
        results = [program(calls[0])]
    results += map(program, calls[1:])
    with pytest.raises(IndexError):
        program(calls[0] + 50)
    results.append(program.run_into(torch.empty_like(results[-1]), calls[0]))
    with torch.no_grad():
        close(results, [model(tokens) for tokens in (*calls, calls[0])])
    assert program._instance._runners[program._instance.executables.first]._captured is not None
    assert not gpu.fake or gpu.fake.replays == 5


def test_graphs_are_captured_ahead_of_calls_and_leave_no_trace(fake, tmp_path):
    model, x = Counter(), torch.randn(4, 8)
    model.register_forward_hook(lambda module, _, results: (results[0] + module.total.add_(1), results[1]))
    (program := fusewright.compile(model, (x,))).save(tmp_path / "model.fw")
    programs = [program, program.clone(), fusewright.load(tmp_path / "model.fw"), copy.deepcopy(program)]
    assert (fake.captures, fake.replays) == (4, 0)
    close([each(x) for each in programs], [model(x)] * 4)
    assert (fake.captures, fake.replays) == (4, 4)


def test_the_run_before_a_capture_hides_its_faults_and_random_numbers(fake):
    def fn(x, w, divisor):
        return chain(F.dropout(x, training=True), w) + chain(x, w.t()) + 7 // divisor

    args = torch.zeros(20, 32), torch.randn(32, 32), torch.tensor([2])
    program, before = fusewright.compile(fn, args), torch.get_rng_state()
    clone = program.clone()
    assert fake.captures == 2 and torch.equal(torch.get_rng_state(), before)
    assert not fake.replays and not fake.default.unseen
    assert clone(*args).shape == (32,)


def test_a_program_has_its_binaries_before_any_call(fake):
    def fn(x):
        return x.softmax(-1), x.sum(0)

    sizes = {0: torch.export.Dim("rows", min=1), 1: torch.export.Dim("columns", min=1)}
    program, binaries = fusewright.compile(fn, (torch.randn(16, 32),), dynamic_shapes=(sizes,)), len(fake.jobs)
    misaligned = torch.randn(513)[1:].view(16, 32)
    for x in (torch.randn(16, 32), misaligned, torch.randn(1, 1), torch.randn(15, 31), torch.randn(3, 2500)):
        close(program(x), fn(x))
    assert len(fake.jobs) == binaries


def test_replays_keep_state_and_aliasing_across_streams(gpu):
    model, x = Counter().to(gpu.device), torch.randn(4, 8, device=gpu.device)
    program, side = fusewright.compile(model, (x,)), gpu.cuda.Stream()
    side.wait_stream(gpu.cuda.current_stream())
    results = [program(x), program(x)]
    with gpu.cuda.stream(side):
        results.append(program(x))
    results.append(program(x))
    side.synchronize()
    with torch.no_grad():
        close(results, [model(x) for _ in results])
    assert all(whole.untyped_storage().data_ptr() == part.untyped_storage().data_ptr() for whole, part in results)
    close(program.clone()(x), results[0])
    if gpu.fake:
        assert gpu.fake.replays == 5
        assert gpu.fake.waits.count((gpu.fake.default, side)) == 1


def test_versions_wait_for_each_other_across_streams(fake):
    model, x, side = Counter(), torch.randn(4, 8), fake.cuda.Stream()
    program = fusewright.compile(lambda x: model(x)[0], (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    with fake.cuda.stream(side):
        results = [program(x)]
    results += program(x[:0]), program(x)
    close(results, [model(each)[0] for each in (x, x[:0], x)])
    assert fake.waits == [(side, fake.default), (fake.default, side)]


def test_archives_profiles_and_reports(gpu, tmp_path):
    model, x = Counter().to(gpu.device), torch.randn(4, 8, device=gpu.device)
    program = fusewright.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", min=3)},))
    program.save(tmp_path / "model.fw")
    compiles, x = fusewright.stats()["kernels_compiled"], torch.randn(7, 8, device=gpu.device)
    restored = [fusewright.load(tmp_path / "model.fw"), pickle.loads(pickle.dumps(program))]
    assert fusewright.stats()["kernels_compiled"] == compiles
    for each in restored:
        close(each(x), copy.deepcopy(model)(x))
    names = {kernel.name for kernel in program.report.kernels}
    assert names and names == {row.name for row in program.profile(x) if row.gbps}


def test_autotuning_keeps_results_and_is_remembered(gpu):
    x = torch.randn(300, 1000, device=gpu.device)
    if gpu.fake:
        gpu.fake.cost = lambda variant: 1 if variant.blocks.threads == 256 else 2
        x = x[:, :2].repeat(1, 8192)[:16].contiguous()
    counts = []
    for _ in range(2):
        torch.compiler.reset()
        close(compiled(lambda x: x.softmax(-1), mode="max-autotune")(x), x.softmax(-1))
        counts.append(len(gpu.fake.launches) if gpu.fake else 0)
    if gpu.fake:
        assert counts[0] > 1 and counts[1] == counts[0] + 1
        assert gpu.fake.launches[-1].variant.blocks.threads == 256


def test_autotuning_never_repeats_a_kernel_that_updates_its_input(fake):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusewright.gpu.device.kernels._WORTH_TUNING", 1)
        compiled(lambda x: x.add_(1), mode="max-autotune")(x := torch.zeros(300))
    assert x.eq(1).all() and len(fake.launches) == 1


@pytest.mark.parametrize("mode", ["default", "max-autotune"])
def test_a_tile_shrinks_until_it_fits_shared_memory(fake, mode, monkeypatch):
    monkeypatch.setattr("fusewright.gpu.device.kernels._WORTH_TUNING", 1)
    monkeypatch.setattr("fusewright.gpu.device.streams._TIMED_RUNS", 1)
    fake.shared_bytes, x = lambda variant: variant.blocks.rows * (12 << 10), torch.randn(40, 16)
    close(compiled(lambda x: x.softmax(0), mode=mode)(x), x.softmax(0))
    assert max(each.variant.blocks.rows for each in fake.launches) == 4


def test_a_launch_may_have_more_than_4_kib_of_parameters(fake):
    x = torch.randn(4)
    results = loaded(lambda x: [x.clone() for _ in range(520)], x)([x])
    assert len(fake.launches) == 1 and torch.equal(torch.stack(results), x.expand(520, 4))


def test_only_a_graph_that_can_fault_waits(fake):
    compiled(chain)(torch.randn(20, 32), torch.randn(32, 32))
    assert fake.launches and not fake.synchronisations
    compiled(lookup)(torch.randn(5, 8), torch.tensor([1]), torch.tensor([2]))
    assert fake.synchronisations == 1


def test_a_callers_own_graph_can_capture_a_program(gpu):
    table, indices, divisor = (
        each.to(gpu.device) for each in (torch.randn(5, 8), torch.tensor([1]), torch.tensor([2]))
    )
    program, graph, side = (
        fusewright.compile(lookup, (table, indices, divisor)),
        gpu.cuda.CUDAGraph(),
        gpu.cuda.Stream(),
    )
    program(table, indices, divisor)
    side.wait_stream(gpu.cuda.current_stream())
    with gpu.cuda.stream(side):
        graph.capture_begin(capture_error_mode="global")
        result = program(table, indices, divisor)
        graph.capture_end()
    gpu.cuda.current_stream().wait_stream(side)
    indices.fill_(3)
    graph.replay()
    close(result, lookup(table, indices, divisor))


@pytest.mark.parametrize(("index", "divisor"), [(5, 2), (1, 0)])
def test_a_fault_in_a_callers_own_graph_asserts_on_the_device(fake, index, divisor):
    """On the fake GPU, ATen's assertion is the CPU's error. A real one would be of no use to later tests."""
    arguments = torch.randn(5, 8), torch.tensor([1]), torch.tensor([2])
    run, graph = fusewright.compile(lookup, arguments), fake.cuda.CUDAGraph()
    run(*arguments)
    with fake.cuda.stream(fake.cuda.Stream()):
        graph.capture_begin(capture_error_mode="global")
        try:
            run(*arguments)
        finally:
            graph.capture_end()
    graph.replay()
    arguments[1].fill_(index)
    arguments[2].fill_(divisor)
    with pytest.raises(IndexError, match="out of range"):
        graph.replay()


def test_a_failed_capture_warns_once_and_runs_without_a_graph(fake):
    fake.capture_error, model, x = RuntimeError("not permitted"), Counter(), torch.randn(4, 8)
    with pytest.warns(UserWarning, match="without a CUDA graph.*not permitted") as caught:
        program = fusewright.compile(model, (x,))
        results = [program(x), program(x)]
    close(results, [model(x), model(x)])
    assert len(caught) == 1 and not fake.replays


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (chain(x, w), chain(x * 2, w), x[0]),
        lambda x, w: chain(x.mul_(2), w) + chain(x, w.t()),
        lambda x, w: chain(x, torch.matrix_exp(w - 2)) + chain(x, w.t()),
    ],
    ids=["returns an argument", "changes an argument", "has an op that may wait"],
)
def test_some_programs_are_not_replayed(fake, fn):
    x, w = torch.randn(20, 32), torch.eye(32) * 2
    program = fusewright.compile(fn, (x.clone(), w))
    for _ in range(2):
        close(program(x.clone(), w), fn(x.clone(), w))
    assert not fake.replays


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_each_driver_launches_and_explains_its_errors(vendor, tmp_path):
    with faked(vendor, tmp_path) as fake:
        model, x = Counter(), torch.randn(4, 8)
        program = fusewright.compile(model, (x,))
        close([program(x), program(x)], [model(x), model(x)])
        assert fake.replays == 2
        assert {target.name for _, _, target in fake.jobs} == {"cuda:sm_90" if vendor == "cuda" else "hip:gfx942"}
        fake.launch_error = 701
        with pytest.raises(fusewright.FusewrightError, match=r"launching g0_\w+ failed: too many resources.*701"):
            program.clone()


def test_the_mirror_runs_cpu_tensors_on_the_gpu(gpu):
    table, indices, divisor = torch.randn(5, 8), torch.tensor([1, 4]), torch.tensor([2, 2])
    with pytest.MonkeyPatch.context() as patch, through_triton("mirror", device=gpu.device):
        patch.setattr("fusewright.gpu.targets.is_gpu", lambda device: device.type == "cuda")
        close(compiled(lookup)(table, indices, divisor), lookup(table, indices, divisor))
        with pytest.raises(IndexError):
            compiled(lookup)(table, indices + 1, divisor)
    assert not gpu.fake or len(gpu.fake.launches) == 2


def test_native_host_code_plans_again_only_for_new_sizes_or_alignment(gpu, monkeypatch):
    def fn(x):
        x = x - x.mean(-1, keepdim=True)
        for step in range(5):  # each reads its neighbours, so the row is spilled
            x = (x + x.roll(1 << step, -1)).tanh()
        return x

    plans, replan = [], LaunchSite.replan
    monkeypatch.setattr(LaunchSite, "replan", lambda site, at: (plans.append(site), replan(site, at)))
    monkeypatch.setattr(GpuInterpreter, "__call__", None)
    run, memory, counts = compiled(fn), torch.randn(1000, device=gpu.device), []
    for start, rows in ((0, 9), (0, 9), (0, 5), (0, 5), (1, 5), (1, 5)):
        x = memory[start:][: rows * 64].view(rows, 64).detach()
        torch._dynamo.mark_dynamic(x, 0)
        plans.clear()
        close(run(x), fn(x))
        counts.append(len(plans))
    assert counts == [1, 0] * 3


def test_native_host_code_checks_what_it_is_given(gpu):
    x, w = operands(gpu)
    run = loaded(lambda x, w: (chain(x, w),), x, w)
    close(run([x.t().contiguous().t(), w]), [chain(x, w)])
    with pytest.raises(fusewright.FusewrightError, match="but it was traced as"):
        run([x.to("meta" if gpu.fake else "cpu"), w])
    x.untyped_storage().resize_(0)
    with pytest.raises(fusewright.FusewrightError, match="storage has been freed"):
        run([x, w])


def test_a_fault_is_raised_though_a_later_kernel_that_can_fault_never_runs(fake):
    args = [torch.randn(5, 4), torch.tensor([0, 99]), torch.tensor([0, 1, 2])]
    compilation = compilation_of(lambda table, first, second: (table[first], table[second].sum(0)), *args)
    *_, last = (each for each in compilation.host.instructions if isinstance(each, Launch))
    skipping = tuple(For(0, (each,)) if each is last else each for each in compilation.host.instructions)
    run = loader.load(replace(compilation, host=replace(compilation.host, instructions=skipping)), trusts_layouts=True)
    with pytest.raises(IndexError):
        run(args)


def test_the_profiler_names_each_launch(gpu):
    fn, args = compiled(chain), operands(gpu)
    fn(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    assert [each.name for each in profile.events() if each.name[:3] in ("g0_", "g1_")] == ["g0_softmax", "g1_tanh"]
