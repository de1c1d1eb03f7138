import weakref

import pytest
import torch
from host_programs import planned, second_half, vector, vectors, write

import fusewright
from fusewright.host.ir import CallAten
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding
from fusewright.runtime.interpreter import Interpreter

x, a, b, c, y = vectors("x a b c y")
DATA = torch.arange(16.0)


def run(host, *inputs):
    """The results, then the call's allocations, frees and peak."""
    before = fusewright.stats()
    results = Interpreter(host, {})(inputs)
    after = fusewright.stats()
    assert after["arena_bytes_in_use"] == 0
    counts = (after[key] - before[key] for key in ("allocations", "deallocations"))
    return results, (*counts, after["last_call_peak_bytes"])


def diamond(x, a, b, c, y):
    return write(a, torch.neg, x) + write(b, torch.mul, a, a) + write(c, torch.add, a, b) + write(y, torch.neg, c)


def test_exact_frees_and_peak():
    (result,), counts = run(planned([x], diamond(x, a, b, c, y), [y]), DATA)
    assert torch.equal(result, DATA - DATA * DATA)
    assert counts == (4, 3, 3 * 64)


def test_an_output_that_is_read_again_survives_the_next_call():
    host = planned([x], diamond(x, a, b, c, y), [a, y])
    (first, _), counts = run(host, DATA)
    run(host, DATA + 1)
    assert torch.equal(first, -DATA)
    assert counts == (4, 2, 2 * 64)


def test_a_live_view_is_not_overwritten():
    view, short = second_half(a), vector("short", 8)
    steps = [*write(a, torch.neg, x), view, *write(b, torch.mul, x, x), *write(short, torch.neg, view.result)]
    (result,), counts = run(planned([x], steps, [short]), DATA)
    assert torch.equal(result, DATA[8:])
    assert counts == (3, 2, 2 * 64)


def test_a_returned_view_owns_its_storage():
    view = second_half(a)
    (result,), counts = run(planned([x], [*write(a, torch.neg, x), view], [view.result]), DATA)
    assert torch.equal(result, -DATA[8:])
    assert counts == (1, 0, 0)


def test_an_unused_result_is_gone_before_the_next_instruction():
    unused, seen = [], []

    def pair(tensor):
        results = tensor + 1, tensor + 2
        unused.append(weakref.ref(results[1]))
        return results

    steps = [
        CallAten(pair, (x,), {}, Origin("pair"), results=(a, b)),
        CallAten(lambda: seen.append(unused[0]()), (), {}, Origin("look")),
    ]
    run(planned([x], steps, [a]), DATA)
    assert seen == [None]


def test_an_exception_in_mid_run_frees_everything():
    def fail(*_, out):
        raise KeyError("midway")

    host = planned([x], write(y, torch.neg, x) + write(a, torch.neg, x) + write(b, fail, a), [y])
    before = fusewright.stats()
    with pytest.raises(KeyError, match="midway"):
        Interpreter(host, {})([DATA])
    after = fusewright.stats()
    assert [after[key] - before[key] for key in ("allocations", "deallocations")] == [3, 3]
    assert after["arena_bytes_in_use"] == 0


def test_an_allocate_and_free_loop_ends_at_zero_bytes():
    fusewright.empty_cache()
    steps = [step for number in range(100) for step in write(vector(f"t{number}"), torch.neg, x)]
    assert run(planned([x], steps, []), DATA) == ([], (100, 100, 64))
    assert fusewright.stats()["arena_bytes"] == 64
    fusewright.empty_cache()
    assert fusewright.stats()["arena_bytes"] == 0


def test_one_interpreter_serves_every_size():
    length = Symbol("n", 1, 16)
    buffers = vectors("x a b c y", length)
    host = planned(buffers[:1], diamond(*buffers), buffers[-1:], bindings=(Binding(length, buffers[0], size_of=0),))
    interpreter = Interpreter(host, {})
    for size in (3, 1000, 1000, 3):
        data = torch.arange(float(size))
        assert torch.equal(interpreter([data])[0], data - data * data)
        assert fusewright.stats()["last_call_peak_bytes"] == 3 * 4 * size


@pytest.mark.parametrize("wrong", [DATA[:8], DATA.double(), DATA.to("meta")], ids=["size", "dtype", "device"])
def test_an_input_of_another_kind_is_an_error(wrong):
    with pytest.raises(fusewright.FusewrightError, match=r"traced as torch.float32\[16\] on cpu"):
        run(planned([x], write(y, torch.neg, x), [y]), wrong)
