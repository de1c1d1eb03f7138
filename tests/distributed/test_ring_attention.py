"""Outputs and gradients on real processes, against unsharded attention in float64."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import compiled
from torch.testing import assert_close

import fusewright
from fusewright.distributed import context_parallel, portable, ring_attention, shard_sequence, unshard_sequence


def with_gradients(attention, grad, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = attention(*inputs)
    return [result, *torch.autograd.grad(result, inputs, grad)]


def sharded(is_causal, layout, exchange, scale=None):
    def attention(q, k, v):
        if exchange == "ring":
            return ring_attention(q, k, v, is_causal=is_causal, layout=layout, scale=scale)
        with context_parallel(layout=layout, exchange=exchange):
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True)

    return attention


def compare(
    attention,
    is_causal,
    layout,
    dtype=torch.float32,
    half=5,
    batch=2,
    scale=None,
    transposed=False,
    keys=None,
    shared=2,
):
    ranks = dist.get_world_size()
    queries, keys = 2 * half * ranks, 2 * (keys or half) * ranks
    shapes = (4, queries, 24), (4, queries, 16), (shared, keys, 16), (shared, keys, 24)
    whole = [torch.randn(batch, *shape).to(dtype) for shape in shapes]
    reference = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=True)
    exact, eager = with_gradients(reference, *(x.double() for x in whole)), with_gradients(reference, *whole)
    shards = [shard_sequence(x, 2, layout=layout) for x in whole]
    if transposed:
        shards = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in shards]
    for got, wanted, plain in zip(with_gradients(attention, *shards), exact, eager, strict=True):
        assert got.dtype == dtype
        error = (plain - wanted).abs().max().item()
        allowed = 4 * error + 8 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * wanted.abs().max().item()
        assert_close(got.double(), shard_sequence(wanted, 2, layout=layout), rtol=0, atol=allowed)


def check_one(how, is_causal, layout, exchange, **case):
    attention = sharded(is_causal, layout, exchange, case.get("scale"))
    calls = fusewright.stats()["calls"]
    compare(compiled(attention) if how == "compiled" else attention, is_causal, layout, **case)
    assert fusewright.stats()["calls"] == calls + 2


@pytest.mark.parametrize(
    ("ranks", "how", "is_causal", "layout", "exchange", "case"),
    [
        (1, "eager", True, "head_tail", "ring", {}),
        (2, "compiled", True, "head_tail", "all_gather", {"transposed": True}),
        (2, "eager", False, "contiguous", "ring", {"keys": 3, "scale": 4.0}),
        (3, "eager", True, "head_tail", "ring", {"dtype": torch.bfloat16, "transposed": True}),
        (3, "eager", True, "contiguous", "all_gather", {}),
        pytest.param(4, "compiled", True, "head_tail", "ring", {"shared": 4, "batch": 1}, marks=pytest.mark.slow),
        pytest.param(4, "eager", True, "contiguous", "ring", {"shared": 1}, marks=pytest.mark.slow),
    ],
)
def test_generated_kernels_equal_unsharded_attention(world, ranks, how, is_causal, layout, exchange, case):
    world(ranks)(check_one, how, is_causal, layout, exchange, **case)


def check_every_exchange_through_aten():
    with mock.patch.object(portable, "MOST_SCORES", 300):
        for is_causal in (False, True):
            for layout in ("head_tail", "contiguous"):
                for exchange in ("ring", "all_gather"):
                    compare(sharded(is_causal, layout, exchange), is_causal, layout, torch.float64)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_aten_serves_where_no_kernel_is_generated(world, ranks):
    world(ranks)(check_every_exchange_through_aten)


def check_scores_that_overflow(exchange, dtype):
    q, k, v, grad = (torch.randn(1, 1, 12, 4, dtype=dtype) for _ in range(4))
    large = 4 * torch.finfo(dtype).max ** 0.5
    # The even queries score -inf against the first two shards, and query 2 against every key.
    q[..., :2], k[..., :2] = 0, 0
    q[:, :, ::2, 0], k[:, :, :8, 0] = large, -large
    q[:, :, 2, 1], k[:, :, :, 1] = large, -large
    wanted = with_gradients(F.scaled_dot_product_attention, grad, q, k, v)
    assert wanted[0][0, 0].any(-1).tolist() == [position != 2 for position in range(12)]
    shards = [shard_sequence(x, 2, layout="contiguous") for x in (grad, q, k, v)]
    for got, whole in zip(with_gradients(sharded(False, "contiguous", exchange), *shards), wanted, strict=True):
        assert_close(got[..., 2:], shard_sequence(whole, 2, layout="contiguous")[..., 2:])
        assert got.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exchange", ["ring", "all_gather"])
def test_a_shard_whose_scores_are_all_minus_infinity_gets_no_weight(world, exchange, dtype):
    world(3)(check_scores_that_overflow, exchange, dtype)


def check_many_lengths(how):
    attention = sharded(True, "head_tail", "ring")
    attention = compiled(attention, dynamic=True) if how == "compiled" else attention
    for half in (5, 7):
        compare(attention, True, "head_tail", half=half, batch=3)
    with mock.patch("fusewright.pipeline.compile_graph", side_effect=AssertionError("it compiled again")):
        for half, batch in [(3, 2), (50, 5)]:
            compare(attention, True, "head_tail", half=half, batch=batch)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_new_lengths_compile_nothing(world, how):
    world(2)(check_many_lengths, how)


def check_unusual_arguments():
    q, k, v = (torch.randn(2, 3, 2, 8, 4, dtype=torch.float64) for _ in range(3))
    for pick in [
        lambda x, _: x,
        lambda x, _: x[0, 0],
        lambda x, _: x[0, 0, 0],
        lambda x, _: x[0, :0],
        lambda x, _: x.mT.contiguous().mT,
        lambda x, is_query: x if is_query else x[:1, :, :1],
    ]:
        whole = pick(q, True), pick(k, False), pick(v, False)
        result = ring_attention(*(shard_sequence(x, -2) for x in whole), is_causal=True)
        assert_close(unshard_sequence(result, -2), F.scaled_dot_product_attention(*whole, is_causal=True))
    shards = [shard_sequence(x[0].float(), 2) for x in (q, k, v)]
    with torch.inference_mode(), torch.autocast("cpu"):
        result = unshard_sequence(ring_attention(*shards), 2)
        assert_close(result, F.scaled_dot_product_attention(*(x[0].float() for x in (q, k, v))), atol=2e-2, rtol=0)


def test_unusual_ranks_strides_and_modes(world):
    world(2)(check_unusual_arguments)


def check_sharding():
    rank, whole = dist.get_rank(), torch.arange(12)
    assert shard_sequence(whole, 0).tolist() == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]][rank]
    assert shard_sequence(whole, -1, layout="contiguous").tolist() == [*range(4 * rank, 4 * rank + 4)]

    def round_trip(x, layout):
        return unshard_sequence(shard_sequence(x, 1, layout=layout), -2, layout=layout)

    for run, layout in [(round_trip, "head_tail"), (round_trip, "contiguous"), (compiled(round_trip), "head_tail")]:
        x, grad = torch.randn(2, 12, 3, requires_grad=True), torch.randn(2, 12, 3)
        result = run(x, layout)
        assert torch.equal(result, x)
        result.backward(grad * (rank + 1))
        dist.all_reduce(x.grad)
        assert_close(x.grad, grad * 6)


def test_sharding_and_its_inverse(world):
    world(3)(check_sharding)


def check_ignored_result():
    def last_rank_reads(q):
        result = ring_attention(q, q, q)
        return result if dist.get_rank() == 1 else q + 1

    whole = torch.randn(1, 1, 8, 4, dtype=torch.float64)
    wanted = F.scaled_dot_product_attention(whole, whole, whole) if dist.get_rank() == 1 else whole + 1
    assert_close(compiled(last_rank_reads)(shard_sequence(whole, 2)), shard_sequence(wanted, 2))


def test_a_rank_that_ignores_the_result_still_sends_its_keys(world):
    world(2)(check_ignored_result)


def check_program():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    whole = torch.randn(1, 2, 8, 4)
    shard, wanted = shard_sequence(whole, 2), shard_sequence(Attention()(whole), 2)
    with context_parallel():
        program = fusewright.compile(Attention(), (shard,))
    assert_close(program(shard), wanted)


def test_a_program_keeps_the_context_that_it_was_compiled_in(world):
    world(2)(check_program)
