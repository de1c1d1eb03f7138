import itertools
import random

import pytest
import torch
from host_programs import launch, planned, program, second_half, vector, vectors, write

from fusewright.host.ir import Allocate, CallAten, Deallocate, Launch
from fusewright.host.passes.lifetimes import place_deallocations
from fusewright.host.passes.memory import ALIGNMENT, peak_live_bytes
from fusewright.ir.algebra.index import Symbol, evaluate
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding

x, a, b, c, y = vectors("x a b c y")


def frees_after_each_step(*parts):
    frees = []
    for instruction in place_deallocations(program(*parts)).instructions:
        if isinstance(instruction, Launch | CallAten):
            frees.append([])
        elif isinstance(instruction, Deallocate):
            frees[-1].append(instruction.value.name)
    return frees


def allocations(host):
    return {each.buffer: each for each in host.instructions if isinstance(each, Allocate)}


def test_frees_right_after_the_last_use():
    steps = launch([x], [a]) + launch([a], [b]) + launch([b], [c]) + launch([a, c], [y])
    assert frees_after_each_step([x], steps, [y]) == [[], [], ["b"], ["a", "c"]]


def test_an_output_that_is_read_again_is_not_freed():
    assert frees_after_each_step([x], launch([x], [a]) + launch([a], [y]), [a, y]) == [[], []]


def test_a_view_keeps_its_buffer_alive():
    view = second_half(a)
    steps = [*launch([x], [a]), view, *launch([a], [b]), *write(y, torch.neg, view.result)]
    assert frees_after_each_step([x], steps, [y]) == [[], ["b"], ["a"]]


def test_an_unused_result_is_freed_at_once():
    sort = CallAten(torch.sort, (x,), {}, Origin("sort"), results=(a, b))
    assert frees_after_each_step([x], [sort, *launch([a], [y])], [y]) == [["b"], ["a"]]


def test_a_chain_takes_two_places():
    host = planned([x], launch([x], [a]) + launch([a], [b]) + launch([b], [c]) + launch([c], [y]), [y])
    assert (host.arena_bytes, peak_live_bytes(host), allocations(host)[y].offset) == (128, 128, None)


def test_a_chain_in_place_takes_one():
    steps = launch([x], [a]) + launch([a], [b], [(a, b)]) + launch([b], [c], [(b, c)]) + launch([c], [y], [(c, y)])
    host = planned([x], steps, [y])
    assert (host.arena_bytes, peak_live_bytes(host)) == (64, 64)
    assert [each.replaces for each in allocations(host).values()] == [None, a, b, None]


def test_neither_an_input_nor_a_buffer_read_later_is_overwritten():
    host = planned([x], launch([x], [a], [(x, a)]) + launch([a], [b], [(a, b)]) + launch([a, b], [y]), [y])
    assert [each.replaces for each in allocations(host).values()] == [None] * 3


def test_only_one_output_takes_an_inputs_place():
    host = planned([x], launch([x], [a]) + launch([a], [b, c], [(a, b), (a, c)]) + launch([b, c], [y]), [y])
    assert host.arena_bytes == 128
    assert allocations(host)[b].offset != allocations(host)[c].offset


def test_what_a_call_may_keep_is_not_in_the_arena():
    keeper = CallAten(print, (a,), {}, Origin("print"), may_keep_arguments=True)
    assert allocations(planned([x], [*launch([x], [a]), keeper], []))[a].offset is None


@pytest.mark.parametrize("seed", range(10))
def test_a_symbolic_plan_holds_far_from_the_typical_sizes(seed):
    choose = random.Random(seed)
    rows, columns = Symbol("rows", 1, 8), Symbol("columns", 1, 100)
    first, second = vector("first", rows), vector("second", columns)
    buffers, steps = [first, second], []
    for number in range(25):
        result = vector(f"t{number}", choose.choice([rows, columns, rows * columns, 3 * rows + 1, 50]))
        steps += launch(choose.sample(buffers[-6:], 2), [result])
        buffers.append(result)
    bindings = Binding(rows, first, size_of=0), Binding(columns, second, size_of=0)
    host = planned([first, second], steps, buffers[-1:], bindings=bindings)
    for values in itertools.product([1, 17, 5000], repeat=2):
        sizes, live = dict(zip((rows, columns), values, strict=True)), {}
        for each in host.instructions:
            if isinstance(each, Deallocate):
                del live[each.value]
            elif isinstance(each, Allocate) and each.offset is not None:
                start = evaluate(each.offset, sizes)
                stop = start + evaluate(each.buffer.nbytes, sizes)
                assert start % ALIGNMENT == 0 and stop <= evaluate(host.arena_bytes, sizes)
                assert all(stop <= low or high <= start for low, high in live.values())
                live[each.buffer] = start, stop
