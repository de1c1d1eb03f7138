"""Generated attention on packed rows, against the operators' eager implementations."""

import itertools
import math
import random

import arm
import pytest
import torch
from contraction_checks import RUNNABLE_TARGETS
from helpers import traced
from random_programs.guards import guarded
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.llvm.assemble import object_code
from fusewright.llvm.target import host_target, named_targets
from fusewright.lowering.rules.attention import ragged_attention, ragged_attention_backward
from fusewright.lowering.rules.counted.rows import rows_of
from fusewright.runtime import library

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def _between_guard_pages():
    """Each kernel also runs on poisoned memory that ends where its buffers do, and with several numbers of threads."""
    with guarded():
        yield


def offsets_of(lengths, first=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=torch.int64)


def projected(queries, keys, heads=4, shared=4, depth=24, width=24, dtype=torch.float32):
    """A query, a key, a value and a gradient. The first three are slices of wider rows, as of one fused product."""
    sizes = heads * depth, shared * depth, shared * width
    query, key, value = torch.randn(max(queries, keys), sum(sizes), dtype=dtype).split(sizes, 1)
    return [
        query[:queries].unflatten(1, (heads, depth)),
        key[:keys].unflatten(1, (shared, depth)),
        value[:keys].unflatten(1, (shared, width)),
        torch.randn(queries, heads, width, dtype=dtype),
    ]


def attention(most_queries, most_keys, *, fill=0.0, is_causal=False, zeroes=True, chance=0.0, has_gradients=True):
    def fn(query, key, value, grad, query_offsets, key_offsets, bias=None, hidden=None, query_bits=None, key_bits=None):
        settings = bias, hidden, fill, 0.25, is_causal, zeroes, query_bits, key_bits, chance
        arguments = query, key, value, query_offsets, key_offsets, most_queries, most_keys, *settings
        results = ragged_attention(*arguments)
        return (*results, *ragged_attention_backward(grad, *results, *arguments)) if has_gradients else results

    return fn


def generated(fn, *args, dynamic=False):
    assert not fusewright.explain(fn, *args).fallbacks
    return torch.compile(fn, backend="fusewright", dynamic=dynamic, fullgraph=True)


def assert_same(got, want):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[want[0].dtype]
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(fn, *args):
    assert_same(generated(fn, *args)(*args), fn(*args))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_of_every_kind_of_length(target, is_causal, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    offsets = offsets_of([5, 0, 1, 16, 17, 8, 0, 97, 33, 200, 64], first=3)
    check(attention(200, 200, is_causal=is_causal), *projected(450, 450, shared=2), offsets, offsets)


@pytest.mark.parametrize("seed", range(8))
def test_random_settings(seed):
    rng = random.Random(seed)
    batch, shared, group = rng.randint(1, 5), rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    heads = shared * group
    most_queries, most_keys = rng.choice([1, 7, 40, 130]), rng.choice([1, 9, 70, 130])
    rows = batch * most_queries, batch * most_keys
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    operands = projected(*rows, heads, shared, rng.choice([3, 16, 40]), rng.choice([5, 32]), dtype)

    def mask_shape():
        return *(rng.choice([1, size]) for size in (batch, heads, most_queries)), most_keys

    bias = torch.randn(mask_shape(), dtype=dtype) if rng.random() < 0.6 else None
    hidden = torch.rand(mask_shape()) < 0.3 if rng.random() < 0.4 else None
    has_dropout = rng.random() < 0.4
    bits = [torch.randint(-(2**31), 2**31, (n, heads), dtype=torch.int32) if has_dropout else None for n in rows]
    fill = rng.choice([-math.inf, -3.0])
    fn = attention(most_queries, most_keys, fill=fill, is_causal=rng.random() < 0.4, chance=0.25)
    compiled = None
    for _ in range(6):
        offsets = [offsets_of(rng.randint(0, most + 2) for _ in range(batch)) for most in (most_queries, most_keys)]
        args = *operands, *offsets, bias, hidden, *bits
        compiled = compiled or generated(fn, *args)
        assert_same(compiled(*args), fn(*args))


@pytest.mark.parametrize("most_queries", [1, 20])
def test_any_offsets_are_clamped_as_in_eager(most_queries):
    fn = attention(most_queries, 20, has_gradients=False)
    with_gradients = attention(most_queries, 20)
    operands = projected(50, 60, heads=8, shared=8, depth=64, width=64)
    example = *operands, offsets_of([1] * 5), offsets_of([1] * 5)
    compiled, compiled_with_gradients = (generated(each, *example) for each in (fn, with_gradients))
    rng = random.Random(0)
    choices = [-(2**63), -7, 2**31, 2**63 - 1, *range(0, 70, 3)]
    for _ in range(40):
        offsets = [torch.tensor(rng.choices(choices, k=6)) for _ in range(2)]
        assert_same(compiled(*operands, *offsets), fn(*operands, *offsets))
        # A row of two sequences has the log-sum-exp of only one, so gradients are eager's only for offsets in order.
        assert_same(compiled_with_gradients(*operands, *offsets)[:2], fn(*operands, *offsets))
        offsets = [each.sort().values for each in offsets]
        assert_same(compiled_with_gradients(*operands, *offsets), with_gradients(*operands, *offsets))


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 6, 2), (6, 0, 2), (0, 0, 2), (6, 6, 0)])
@pytest.mark.parametrize("most_queries", [0, 1, 3])
def test_no_rows_or_no_sequences(queries, keys, batch, most_queries):
    offsets = offsets_of([3] * batch).int()
    check(attention(most_queries, 3), *projected(queries, keys), offsets, offsets)


def masks_of_every_pattern(length, lowest):
    """Biases that hide nothing, that are causal, and that differ from one of those in a single entry."""
    causal = torch.full((length, length), lowest).triu(1)
    masks = torch.stack([torch.zeros_like(causal)] * 3 + [causal] * 5)
    masks[1, 30, 2] = masks[2, 0, 33] = masks[4, 33, 33] = masks[5, 17, 0] = lowest
    masks[6, 32, 33] = 0
    masks[7, 3, 20] = -2
    return masks[:, None]


def test_biases_that_hide_nothing_or_are_causal_and_lookalikes():
    fn = attention(110, 110)
    compiled = None
    for lowest, lengths in itertools.product([-math.inf, LOWEST], [(34, 34), (110, 101), (40, 110), (1, 2)]):
        offsets = [offsets_of([each] * 8) for each in lengths]
        args = *projected(880, 880, heads=2, shared=1), *offsets, masks_of_every_pattern(110, lowest)
        compiled = compiled or generated(fn, *args)
        assert_same(compiled(*args), fn(*args))


@pytest.mark.parametrize(("fill", "is_causal"), [(-math.inf, False), (-3.0, False), (0.0, False), (LOWEST, True)])
def test_the_same_patterns_of_hidden_scores(fill, is_causal):
    offsets = offsets_of([34] * 8)
    hidden = masks_of_every_pattern(40, -1.0) != 0
    check(attention(40, 40, fill=fill, is_causal=is_causal), *projected(272, 272), offsets, offsets, None, hidden)


def test_a_causal_bias_still_spreads_what_is_not_finite():
    query, key, value, grad = projected(240, 240)
    key[110, 1, 3] = torch.nan
    value[239, 2, 23] = torch.inf
    offsets = offsets_of([120, 120])
    bias = torch.full((1, 1, 120, 120), -math.inf).triu(1)
    check(attention(120, 120, has_gradients=False), query, key, value, grad, offsets, offsets, bias)


@pytest.mark.parametrize("heads", [1, 8])  # the keys of a single head are cut into parts
def test_rows_that_a_softmax_finds_fully_masked(heads):
    fn = attention(20, 600, fill=-1e9, zeroes=False)
    operands = *projected(40, 640, heads, heads), offsets_of([20, 9, 5]), offsets_of([600, 40, 0])
    compiled = None
    for lowest in (LOWEST, -math.inf):
        bias = torch.randn(3, 1, 20, 600)
        hidden = torch.zeros(3, 1, 20, 600, dtype=torch.bool)
        bias[0, 0, 3] = lowest
        hidden[1, 0, 8] = True
        compiled = compiled or generated(fn, *operands, bias, hidden)
        assert_same(compiled(*operands, bias, hidden), fn(*operands, bias, hidden))


@pytest.mark.parametrize("has_dropout", [False, True])
def test_rows_that_scaled_dot_product_attention_finds_fully_masked(has_dropout):
    bias = torch.randn(2, 1, 20, 20)
    bias[0, 0, 3] = LOWEST
    bias[0, 0, 4] = -math.inf
    bits = torch.randint(-(2**31), 2**31, (2, 29, 4), dtype=torch.int32) if has_dropout else ()
    offsets = offsets_of([20, 9])
    check(attention(20, 20, chance=0.25), *projected(29, 29), offsets, offsets, bias, None, *bits)


def test_symbolic_sizes():
    def fn(query, key, value, grad, offsets, bias):
        return attention(*bias.shape[2:], is_causal=True)(query, key, value, grad, offsets, offsets, bias)

    compiled = None
    for lengths in ([9, 4, 11], [150, 2], [3, 0, 5, 2, 2]):
        bias = torch.randn(len(lengths), 1, max(lengths), max(lengths))
        args = *(each.contiguous() for each in projected(sum(lengths), sum(lengths))), offsets_of(lengths), bias
        compiled = compiled or generated(fn, *args, dynamic=True)
        assert_same(compiled(*args), fn(*args))


def of_real_tokens(qkv, grad, is_real, bias):
    rows = rows_of(is_real.flatten())
    offsets = torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0))
    length = is_real.shape[1]
    return attention(length, length)(*qkv[rows].unbind(1), grad[rows], offsets, offsets, bias)


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_number_of_rows_that_is_learnt_from_data(mode):
    operands = torch.randn(150, 3, 2, 16), torch.randn(150, 2, 16)
    bias = torch.randn(5, 1, 1, 30)
    graph = make_fx(of_real_tokens, tracing_mode=mode)(*operands, torch.ones(5, 30, dtype=torch.bool), bias)
    compilation = pipeline.compile_graph(graph, host_target())
    assert not compilation.fallbacks
    run = loader.load(compilation, trusts_layouts=False)
    for share in (0, 0.05, 0.5, 1):
        args = [*operands, torch.rand(5, 30) < share, bias]
        assert_same(tuple(run(args)), of_real_tokens(*args))


def with_every_feature():
    offsets = offsets_of([34, 0, 1, 16, 17, 49, 100, 33], first=2)
    bits = torch.randint(-(2**31), 2**31, (2, 260, 2), dtype=torch.int32).unbind()
    operands = (each.contiguous() for each in projected(260, 260, heads=2, shared=1, depth=20, width=40))
    args = [*operands, offsets, offsets.clone(), masks_of_every_pattern(100, -math.inf), None, *map(torch.clone, bits)]
    return attention(100, 100, zeroes=False, chance=0.2), args


@pytest.mark.skipif(not arm.is_emulated(named_targets()["neon"]), reason="it needs QEMU's Arm CPUs")
def test_on_arm():
    fn, args = with_every_feature()
    run = arm.load(pipeline.compile_graph(traced(fn, *args), named_targets()["neon"]))
    assert_same(tuple(run(args)), fn(*args))


@pytest.mark.skipif("avx2" not in RUNNABLE_TARGETS or "avx512" in RUNNABLE_TARGETS, reason="it stands in for AVX-512")
def test_the_tiles_of_avx512_split_for_avx2(monkeypatch):
    targets = named_targets()
    monkeypatch.setattr("fusewright.llvm.target.Target.has_avx512", False)
    monkeypatch.setattr(library, "cached_object", lambda text, *_: (object_code(text, targets["avx2"]), False))
    monkeypatch.setattr("fusewright.llvm.target.Target.runs_here", True)
    fn, args = with_every_feature()
    run = loader.interpreter(pipeline.compile_graph(traced(fn, *args), targets["avx512"]))
    assert_same(tuple(run(args)), fn(*args))
