"""Calling a program: checks, threads, processes, `run_into` and profiles."""

import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import run_python
from served_models import Decoder, Encoded, Encoder, Pair, assert_same, sentences
from torch.export import Dim

import fusewright


def blend(x, y):
    return torch.relu(x * y + x), (x.t() @ y).view(-1)


@pytest.fixture(scope="module")
def small():
    rows = {0: Dim("rows", min=2, max=4000)}
    return fusewright.compile(blend, (torch.ones(8, 8), torch.ones(8, 8)), dynamic_shapes=(rows, rows))


@pytest.fixture(scope="module")
def encoder():
    model = Encoder()
    return model, fusewright.compile(model, sentences(3, 9), dynamic_shapes=Encoder.SHAPES)


X = torch.arange(64.0).view(8, 8) / 64 - 0.4


def test_a_call_that_fits_runs_no_python():
    program, frames = fusewright.compile(lambda x: x * 2 + 1, (X,)), []
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        result = program(X)
    finally:
        sys.setprofile(None)
    assert frames == []
    assert torch.equal(result, X * 2 + 1)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, X.double()), {}, "y must be torch.float32, but got torch.float64"),
        ((X[0], X), {}, r"x must be of rank 2, but got rank 1, with shape \[8\]"),
        ((X, X[:, :5]), {}, "size 1 of y must be 8 .*, but got 5"),
        ((X, X[:5]), {}, "size 0 of y must be 8, to go with size 0 of x, but got 5"),
        ((X[:1], X[:1]), {}, "size 0 of x must be from 2 to 4000, but got 1"),
        ((torch.ones(4001, 8),) * 2, {}, "size 0 of x must be from 2 to 4000, but got 4001"),
        ((X.to("meta"), X), {}, "x must be on cpu, but got a tensor on meta"),
        ((X, X.to_sparse()), {}, "y must be a strided tensor, but got torch.sparse_coo"),
        ((X, X.numpy()), {}, "y must be a tensor, but got ndarray"),
        ((None, X), {}, "x must be a tensor, but got NoneType"),
        ((X,), {}, r"takes 2 arguments \(x, y\), but got 1: y is missing"),
        ((X, X, X), {}, r"takes 2 arguments \(x, y\), but got 3 by position"),
        ((X, X), {"z": X}, "unknown one, z"),
        ((X,), {"x": X}, "got x twice"),
    ],
    ids=lambda each: each[:25] if isinstance(each, str) else "",
)
def test_a_wrong_call_is_named_before_anything_runs(small, args, kwargs, message):
    calls = fusewright.stats()["calls"]
    with pytest.raises(fusewright.FusewrightError, match=message):
        small(*args, **kwargs)
    assert fusewright.stats()["calls"] == calls
    torch.testing.assert_close(small(X, X), blend(X, X))


def test_fixed_values_and_wrappers_are_checked():
    program = fusewright.compile(lambda x, power: x**power, (X, 2))
    with pytest.raises(fusewright.FusewrightError, match=r"power must be 2, which was fixed .*, but got 3"):
        program(X, 3)
    with pytest.raises(fusewright.FusewrightError, match="x must be a tensor that holds its own data"):
        torch.vmap(lambda x: program(x, 2))(X[None])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "x",
    [X.t(), X[:1].expand(8, 8), torch.randn(16, 17)[::2, 1::2], torch._neg_view(X), X.as_subclass(Subclass)],
    ids=["transposed", "expanded", "gaps", "negated", "subclass"],
)
def test_other_layouts_and_keywords_are_accepted(small, x):
    torch.testing.assert_close(small(y=X, x=x), blend(x.as_subclass(torch.Tensor), X))


def test_a_program_works_after_a_bad_index(encoder):
    (model, program), (tokens, mask) = encoder, sentences(2, 5)
    with pytest.raises(IndexError, match=r"embedding.*served_models.py:\d+"):
        program(tokens + 50, mask)
    assert_same(program(tokens, mask), model(tokens, mask))


def test_many_threads_share_a_program(encoder):
    model, program = encoder
    inputs = [sentences(1 + 9 * number, 128 - 20 * number) for number in range(6)]
    expected = [model(*each) for each in inputs]
    fusewright.empty_cache()

    def serve(number):
        assert_same(program(*inputs[number % 6]), expected[number % 6])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(48)))
    assert 1 <= fusewright.stats()["arenas"] <= 4


def test_calls_that_change_state_take_turns():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(300_000))

        def forward(self, step):
            return self.counts.add_(step).min()

    program = fusewright.compile(Counter(), (torch.ones(1),), threads=1)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(int, pool.map(program, torch.ones(100, 1)))) == list(range(1, 101))


def test_other_threads_run_during_a_call():
    x = torch.randn(600, 600)
    program, ticks, stop = fusewright.compile(lambda x: x @ x @ x, (x,), threads=1), [], threading.Event()

    def tick():
        while not stop.wait(0.0005):
            ticks.append(None)

    interval, ticker = sys.getswitchinterval(), threading.Thread(target=tick)
    ticker.start()
    # This thread now keeps the GIL unless the program itself lets go.
    sys.setswitchinterval(100)
    try:
        ticks.clear()
        for _ in range(50):
            program(x)
        seen = len(ticks)
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        ticker.join()
    assert seen > 0


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_caps_the_workers_of_a_call(threads):
    x, original = torch.randn(256, 512), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        sizes = []
        for limit in (threads, None):
            program = fusewright.compile(lambda x: x @ x.T, (x,), threads=limit)
            fusewright.empty_cache()
            program(x)
            sizes.append(fusewright.stats()["arena_bytes"])
    finally:
        torch.set_num_threads(original)
    # All of this arena is scratch, of which each worker has one share.
    assert sizes[0] * 4 == sizes[1] * threads > 0


def test_a_dropped_program_frees_its_code_and_weights_at_once():
    model, x = torch.nn.Linear(64, 48), torch.randn(3, 64)
    gc.collect()
    before = fusewright.stats()
    program = fusewright.compile(model, (x,))
    clone = program.clone()
    gc.collect()
    gc.disable()
    try:
        del program
        torch.testing.assert_close(clone(input=x), model(x))
        assert fusewright.stats()["packed_weight_bytes"] > before["packed_weight_bytes"]
        del clone
        after = fusewright.stats()
    finally:
        gc.enable()
    assert [after[key] - before[key] for key in ("packed_weight_bytes", "code_bytes")] == [0, 0]


def test_a_pickled_program_carries_its_state():
    model, steps = Decoder(), torch.randn(2, 1, 8)
    program = fusewright.compile(model, (steps[0],))
    first = program(steps[0])
    copy = pickle.loads(pickle.dumps(program))
    assert_same(copy(steps[1]), program(steps[1]))
    assert_same(copy.clone()(steps[0]), first)


def test_spawned_and_forked_workers(tmp_path):
    (script := tmp_path / "serve.py").write_text("""
import multiprocessing, torch, fusewright

def answer(program, x):
    return (program or shared)(x).numpy()

if __name__ == "__main__":
    torch.set_num_threads(2)
    model, x = torch.nn.Linear(512, 512), torch.randn(256, 512)
    shared = fusewright.compile(model, (x,))
    expected = shared(x).numpy()
    for method, program in (("fork", None), ("fork", shared), ("spawn", shared)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert (pool.apply_async(answer, (program, x)).get(120) == expected).all()
""")
    run_python(f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}], check=True)")


def test_run_into_writes_straight_into_the_callers_tensors(small):
    outputs = torch.empty(8, 8), torch.empty(64)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert small.run_into(outputs, X, y=X) is outputs
    torch.testing.assert_close(outputs, blend(X, X))
    assert not [each.name for each in profile.events() if each.name == "aten::copy_"]
    assert outputs[0]._version > 0


def test_run_into_other_strides_structures_and_the_arguments_themselves(small, encoder):
    x, outputs = X.clone(), (torch.empty(8, 8).t(), torch.empty(128)[::2])
    small.run_into(outputs, X, X)
    torch.testing.assert_close(outputs, blend(X, X))
    y = X.clone()
    small.run_into([x, y.view(-1)], x, y)
    torch.testing.assert_close((x, y.view(-1)), blend(X, X))
    (model, program), inputs = encoder, sentences(2, 5)
    columns = torch.empty(2, 5, 2)
    result = Encoded(torch.empty(2, 5, 50), Pair(*columns.unbind(-1)))
    assert_same(program.run_into(result, *inputs), model(*inputs))


SHARED = torch.empty(100)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([torch.empty(8, 8)], "outputs must hold 2 tensors"),
        ([torch.empty(8, 7), torch.empty(64)], r"outputs\[0\] must have shape \[8, 8\], but got \[8, 7\]"),
        ([torch.empty(8, 8), torch.empty(64).double()], r"outputs\[1\] must be torch.float32"),
        ([torch.empty(8, 8), None], r"outputs\[1\] must be a tensor"),
        ([torch.empty(8).expand(8, 8), torch.empty(64)], "expanded"),
        ([torch.empty(8, 8, requires_grad=True), torch.empty(64)], "gradients"),
        ([SHARED[:64].view(8, 8), SHARED[36:]], "must not share memory"),
    ],
    ids=lambda each: each[-20:] if isinstance(each, str) else "",
)
def test_run_into_checks_first(small, outputs, message):
    calls = fusewright.stats()["calls"]
    with pytest.raises(fusewright.FusewrightError, match=message):
        small.run_into(outputs, X, X)
    assert fusewright.stats()["calls"] == calls


def test_run_into_with_a_size_that_depends_on_data():
    program = fusewright.compile(lambda x: x[x > 0] * 2, (X,))
    assert torch.equal(program.run_into(torch.empty(38), X), X[X > 0] * 2)
    with pytest.raises(fusewright.FusewrightError, match=r"must have shape \[38\], but got \[5\]"):
        program.run_into(torch.empty(5), X)


def test_a_profile_has_each_instruction_with_its_rates_and_line(small):
    x = torch.randn(1000, 8)
    profile = small.profile(x, x)
    assert [row.instruction for row in profile] == [each.strip() for each in small.report.host_ir.splitlines()[3:-1]]
    assert sum(row.share for row in profile) == pytest.approx(1)
    (pointwise,) = (row for row in profile if "relu" in row.name)
    (product,) = (row for row in profile if "mm" in row.name)
    assert pointwise.gbps * pointwise.seconds * 1e9 == pytest.approx(3 * x.nbytes)
    assert product.gflops * product.seconds * 1e9 == pytest.approx(2 * 8 * 8 * 1000)
    assert product.source == f"test_calls.py:{blend.__code__.co_firstlineno + 1}"
    assert all(text in str(profile) for text in ("GFLOP/s", "GB/s", product.name, product.source))
