"""A launch waits for all that it conflicts with, and for little else."""

import ctypes
import itertools
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import compilation_of
from host_programs import launch, planned, vector, vectors
from thread_counts import at_thread_counts
from torch import nn

import fusewright
from fusewright import loader
from fusewright.host.emit.parallel import steps_of
from fusewright.host.ir import Allocate, Deallocate, Launch
from fusewright.host.passes.ordering import order_launches
from fusewright.host.printer import host_text
from fusewright.host.scratch import Scratch
from fusewright.host.verify import verify
from fusewright.ir.algebra.index import Symbol, evaluate
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import MOST_SPANS, KernelHandle
from fusewright.ir.program import Binding
from fusewright.runtime import threads
from fusewright.runtime.interpreter import CallState
from fusewright.serving.program import instance_of
from fusewright.support.errors import VerificationError

N, M = Symbol("n", 1, 40), Symbol("m", 1, 7)
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def launches_of(program):
    return [each for each in program.walk() if isinstance(each, Launch)]


def followed(launches):
    """For each launch, the numbers of all that are done when it starts."""
    found = []
    for number, each in enumerate(launches):
        awaited = [number - distance for distance in each.after if distance <= number]
        found.append(set(awaited).union(*(found[at] for at in awaited)))
    return found


def with_kernel(instructions, **fields):
    return [*instructions[:-1], replace(instructions[-1], kernel=KernelHandle("k", **fields))]


def two_launches(race):
    """A program whose last two launches race for something, or with None for nothing."""
    x, y, a, b, c, kept = vectors("x y a b c kept")
    match race:
        case "read after write":
            return planned([x], launch([x], [a]) + launch([a], [b]), [b])
        case "write after read":
            return planned([x], [*launch([x], [a]), *launch([a], [b]), launch([x], [a])[-1]], [a, b])
        case "write after write":
            return planned([x], [*launch([x], [a]), launch([x], [a])[-1]], [a])
        case "a place in the arena":
            return planned([x], launch([x], [a]) + launch([a], [kept]) + launch([x], [b]), [kept])
        case "an input that may be a view of another":
            return planned([x, y], [*launch([x], [a]), launch([], [y])[-1]], [a])
    first, second = {
        "scratch at two pitches": ({"scratch_bytes": 64}, {"scratch_bytes": 5 << 20}),
        "scratch that lanes share": ({"scratch_bytes": 64}, {"scratch_bytes": 64, "shares_scratch": True}),
        None: ({"scratch_bytes": 64}, {"scratch_bytes": 128}),
    }[race]
    return planned([x], with_kernel(launch([x], [a]), **first) + with_kernel(launch([x], [c]), **second), [a, c])


@pytest.mark.parametrize(
    "race",
    [
        "read after write",
        "write after read",
        "write after write",
        "a place in the arena",
        "an input that may be a view of another",
        "scratch at two pitches",
        "scratch that lanes share",
    ],
)
def test_a_race_gets_a_wait_and_the_verifier_misses_it_otherwise(race):
    program = order_launches(two_launches(race))
    verify(program)
    last = launches_of(program)[-1]
    assert last.after == (1,)
    with pytest.raises(VerificationError, match="races"):
        verify(program.mapped(lambda each: replace(each, after=()) if each is last else each))


def test_launches_with_nothing_in_common_run_at_once():
    program = order_launches(two_launches(None))
    verify(program)
    assert "Launch k(x) -> c; at once" in host_text(program)


@pytest.mark.parametrize("seed", range(30))
def test_launches_that_may_run_at_once_share_no_byte_at_any_size(seed):
    rng = random.Random(seed)
    x = vector("x", N * M)
    made, instructions = [x], []
    for number in range(50):
        new = vector(f"v{number}", rng.choice([16, 16, 48, N, N, 3 * N, M, N * M] if seed % 3 else [16, 16, 48, 200]))
        sources = list(dict.fromkeys(rng.choice(made[-8:]) for _ in range(rng.randint(0, 2))))
        instructions += launch(sources, [new], [(each, new) for each in sources if rng.random() < 0.5])
        made.append(new)
    program = order_launches(planned([x], instructions, made[-1:], bindings=(Binding(N, x, 0), Binding(M, x, 0))))
    verify(program)
    launches = launches_of(program)
    done = followed(launches)
    at_once = [(launches[a], launches[b]) for a, b in itertools.combinations(range(50), 2) if a not in done[b]]
    assert at_once
    offsets = {each.buffer: each.offset for each in program.walk() if isinstance(each, Allocate) and each.is_in_arena}
    for sizes in ({N: n, M: m} for n in (1, 17, 40, 999) for m in (1, 7, 300)):
        starts = {each: evaluate(offset, sizes) for each, offset in offsets.items()}
        ends = {each: start + evaluate(each.nbytes, sizes) for each, start in starts.items()}
        for one, other in (*at_once, *map(reversed, at_once)):
            for written, used in itertools.product(one.outputs, other.inputs + other.outputs):
                assert written is not used
                if written in starts and used in starts:
                    assert ends[written] <= starts[used] or ends[used] <= starts[written]


def branches(x, w, table, rows):
    """Chains that have nothing to do with each other, of kernels with and without scratch."""
    chains = [
        F.layer_norm(x @ w, (96,)).softmax(0),
        table[rows].cumsum(0).tanh() @ w,
        F.scaled_dot_product_attention(*[x.view(1, -1, 4, 24).transpose(1, 2)] * 3).sum(2),
        (x.T @ x).log_softmax(1),
        x.sort(1).values.var(0),
    ]
    return *chains, torch.cat([chains[0], chains[1]]).amax(0)


def arguments_of_branches():
    return [torch.randn(150, 96), torch.randn(96, 96) / 10, torch.randn(50, 96), torch.randint(50, (70,))]


@pytest.mark.parametrize("seed", range(4))
def test_any_order_that_the_waits_allow_gives_the_same_bytes(seed):
    args = arguments_of_branches()
    compilation = compilation_of(branches, *args)
    launches = launches_of(compilation.host)
    done = followed(launches)
    order = []
    while ready := [at for at, before in enumerate(done) if at not in order and before <= {*order}]:
        order.append(random.Random(seed * len(order)).choice(ready) if seed else ready[-1])
    assert order != sorted(order)
    interpreter = loader.interpreter(compilation)
    expected = interpreter(args)
    others = [each for each in compilation.host.instructions if not isinstance(each, Launch | Deallocate)]
    interpreter.program = replace(compilation.host, instructions=(*others, *(launches[at] for at in order)))
    with mock.patch.object(CallState, "close"):
        torch.testing.assert_close(interpreter(args), expected, atol=0, rtol=0)


def test_branches_give_the_same_bytes_on_more_threads_than_cores():
    args = arguments_of_branches()
    program = fusewright.compile(branches, args)
    alone, *shared = at_thread_counts(lambda: program(*args), (1, *[2, 3, 4, 7, 16] * 8))
    torch.testing.assert_close(alone, branches(*args), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(shared, [alone] * len(shared), atol=0, rtol=0)


def test_a_bad_index_stops_a_later_update_that_does_not_read_it():
    def step(table, rows, counter):
        found = (table[rows] @ table.T).softmax(1)
        counter.add_(1)
        return found

    table, rows, counter = torch.randn(300, 300), torch.arange(300), torch.zeros(4)
    program = fusewright.compile(step, (table, rows, counter))
    rows[-1] = 300
    counter.zero_()

    def fail():
        with pytest.raises(IndexError):
            program(table, rows, counter)

    at_thread_counts(fail, (1, *[2, 5, 16] * 5))
    assert not counter.any()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(704, columns, bias=False) for columns in (330, 100, 129))
        self.parts[1].weight.data = self.parts[1].weight.data.bfloat16().float()

    def forward(self, x):
        return [each(x) for each in self.parts]


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("kind", ["frozen", "int8", "int4", "live"])
def test_the_spans_of_a_products_shares_are_its_weights_and_no_more(kind, rows):
    model, args = Projections().requires_grad_(False), [torch.randn(rows, 704)]
    if kind == "live":
        model, args = F.linear, [*args, model.parts[0].weight]
    program = fusewright.compile(model, args, quantize=kind if "int" in kind else None)
    executable, arguments = instance_of(program).prepare(args)
    host = executable.plan.host
    tensors = dict(zip(host.inputs, [*arguments, *executable._with_state({})], strict=True))
    (product,) = (each for each in launches_of(host) if each.kernel.lists_spans)
    weights = [tensors[each] for each in product.inputs if each in host.inputs[1:]]
    passed = []
    with mock.patch.object(threads, "launch", lambda kernel, words, *_: passed.append((kernel, words))):
        executable.interpret(arguments, {}, 1)
    kernel, words = passed[launches_of(host).index(product)]
    for shares in (1, 2, 5, 16):
        covered = {each.data_ptr(): torch.zeros(each.nbytes, dtype=torch.bool) for each in weights}
        for share in range(shares):
            spans = (ctypes.c_int64 * (2 * MOST_SPANS))()
            count = KERNEL(kernel)((ctypes.c_int64 * len(words))(*words), spans, share, -shares)
            for start, stop in zip(spans[: 2 * count : 2], spans[1 : 2 * count : 2], strict=True):
                (base,) = (at for at, flags in covered.items() if at <= start < stop <= at + len(flags))
                covered[base][start - base : stop - base] = True
        assert all(flags[64:].all() for flags in covered.values())  # a packed weight has a header
    alone, *shared = at_thread_counts(lambda: program(*args), (1, 2, 5, 16))
    torch.testing.assert_close(shared, [alone] * len(shared), atol=0, rtol=0)


def test_an_empty_input_is_not_read_ahead():
    """Its strides span some bytes, but it has no memory."""
    empty, small, result = Buffer("empty", torch.float32, (5, 0), (7, 1)), vector("small"), vector("result")
    program = planned([empty, small], launch([empty, small], [result]), [result])
    (step,), captures = steps_of(launches_of(program), {}, Scratch(program))
    assert [captures[at] for at in step.spans] == [small, small.nbytes]
