import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import interpreted, loaded, run_python

import fusewright
from fusewright.runtime import arenas, threads


def block(x):
    # `cummax` stays in ATen, so its argument lies in the arena.
    return ((x * 2 + 1).cummax(-1).values.tanh(),)


def test_thirty_blocks_share_one_arena():
    fusewright.empty_cache()
    inputs = [torch.randn(rows, 64) for rows in range(2, 32)]
    blocks = [loaded(block, x) for x in inputs]
    for compiled, x in zip(blocks, inputs, strict=True):
        torch.testing.assert_close(compiled([x])[0], block(x)[0])
    stats = fusewright.stats()
    assert (stats["arenas"], stats["arena_bytes"]) == (1, inputs[-1].nbytes)


def test_calls_in_flight_have_arenas_of_their_own():
    fusewright.empty_cache()
    first, second = arenas.acquire(128), arenas.acquire(64)
    fusewright.empty_cache()
    in_use = fusewright.stats()["arena_bytes_in_use"]
    arenas.release(first)
    arenas.release(second)
    assert (in_use, first.address != second.address) == (192, True)
    assert first.address % 64 == second.address % 64 == 0


def test_threads_call_one_graph_at_once():
    fusewright.empty_cache()
    inputs = [torch.randn(4096, 64) for _ in range(4)]
    compiled = loaded(block, inputs[0])
    expected = [compiled([x])[0].clone() for x in inputs]

    def repeat(x, wanted):
        return all(torch.equal(compiled([x])[0], wanted) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, inputs, expected))
    assert fusewright.stats()["arenas"] <= 4
    assert fusewright.stats()["arena_bytes_in_use"] == 0


def test_a_launcher_that_lost_the_race_to_the_cache_stays_loaded(monkeypatch):
    x = torch.randn(8, 64)
    compiled = interpreted(block, x)
    monkeypatch.setattr(threads, "launcher", threads.launcher.__wrapped__)
    torch.testing.assert_close(compiled([x])[0], block(x)[0])


def test_the_thread_count_is_read_at_each_call(monkeypatch):
    x, counts, launch, original = torch.randn(1 << 20), [], threads.launch, torch.get_num_threads()
    compiled = interpreted(lambda x: (x + 1,), x)
    monkeypatch.setattr(threads, "launch", lambda *args: counts.append(args[4]) or launch(*args))
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(compiled([x])[0], x + 1)
    finally:
        torch.set_num_threads(original)
    assert counts == [1, 3]


def test_a_forked_child_runs_on_one_thread():
    run_python("""
import os, signal, torch
from helpers import loaded

torch.set_num_threads(2)
x = torch.randn(1 << 20)
compiled = loaded(lambda x: (x + 1,), x)
expected = compiled([x])[0].numpy().copy()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((compiled([x])[0].numpy() != expected).any()))
assert os.wait()[1] == 0
""")


def test_a_fork_during_another_threads_compile_leaves_the_child_able_to_compile():
    run_python("""
import os, signal, threading, time, torch
from fusewright.llvm import assemble
from fusewright.llvm.target import host_target

inside = threading.Event()
def compile_slowly():
    with assemble._optimised("", host_target()):
        inside.set()
        time.sleep(0.2)
threading.Thread(target=compile_slowly).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    assemble.object_code("", host_target())
    os._exit(0)
assert os.wait()[1] == 0
""")


@pytest.mark.parametrize("rows", [8, 4096], ids=["small", "pooled"])
def test_memory_first_used_in_inference_mode_serves_outside_it(rows):
    fusewright.empty_cache()
    x, compiled = torch.randn(rows, 64), torch.compile(block, backend="fusewright")
    with torch.inference_mode():
        assert compiled(x)[0].is_inference()
    (result,) = compiled(x)
    assert not result.is_inference()
    torch.testing.assert_close(result.add_(1), block(x)[0] + 1)


@pytest.mark.parametrize("rows", [8, 4096], ids=["small", "pooled"])
def test_the_default_device_does_not_move_buffers(rows):
    fusewright.empty_cache()
    x = torch.randn(rows, 64)
    with torch.device("meta"):
        (result,) = torch.compile(block, backend="fusewright")(x)
    torch.testing.assert_close(result, block(x)[0])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast_is_applied_once_and_only_inside_its_context(requires_grad):
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return (x @ w).relu() + 1, exact + 1

    x, w = torch.randn(8, 16), torch.randn(16, 4, requires_grad=requires_grad)
    compiled = torch.compile(fn, backend="fusewright")
    for enabled in (True, False, True):
        with torch.autocast("cpu", enabled=enabled):
            torch.testing.assert_close(compiled(x, w), fn(x, w))


def test_a_float32_backward_may_run_inside_autocast():
    x, w = torch.randn(8, 16), torch.randn(16, 4, requires_grad=True)
    (expected,) = torch.autograd.grad((x @ w).tanh().sum(), w)
    loss = torch.compile(lambda x, w: (x @ w).tanh().sum(), backend="fusewright")(x, w)
    with torch.autocast("cpu"):
        loss.backward()
    torch.testing.assert_close(w.grad, expected, rtol=0.02, atol=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to")
def test_an_arena_that_is_outgrown_gives_its_pages_back():
    arenas.empty_cache()
    small = arenas.acquire(1 << 20)
    contents = small.tensor(torch.uint8, (1 << 20,), (1,), 0).fill_(1)
    arenas.release(small)
    arenas.release(arenas.acquire(1 << 21))
    assert contents.sum() < 1 << 17  # pages that were given back read as zeros
