"""Bad arguments, ranks that disagree and ranks that die."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import loaded
from ranks import PATIENCE_SECONDS, compiled
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

from fusewright import FusewrightError
from fusewright.distributed import agreement, context_parallel, ring_attention, shard_sequence, unshard_sequence
from fusewright.support import torch_private

raw = torch.ops._c10d_functional


def heads(length=4, count=2, dtype=torch.float64):
    return torch.randn(1, count, length, 4, dtype=dtype, requires_grad=True)


def impatient_group():
    dist.barrier()
    group = dist.new_group()
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    return group


def test_a_process_group_is_needed():
    with pytest.raises(FusewrightError, match="init_process_group"):
        ring_attention(heads(), heads(), heads())


class HiddenFromAutograd(torch.autograd.Function):
    @staticmethod
    def forward(_, q):
        return F.scaled_dot_product_attention(q, q, q)


def check_bad_arguments():
    q, odd, attend = heads(), heads(3), F.scaled_dot_product_attention
    x, layer = torch.randn(4, 1, 8), torch.nn.MultiheadAttention(8, 2)
    for message, call in {
        "length 6 does not divide into the 4 chunks": lambda: shard_sequence(heads(6), 2),
        "length cannot be 3: the whole length must divide by 4": lambda: ring_attention(odd, odd, odd, is_causal=True),
        "length cannot be 3$": lambda: unshard_sequence(odd, 2),
        "unknown layout 'zigzag'.*head_tail, contiguous": lambda: ring_attention(q, q, q, layout="zigzag"),
        "unknown exchange": lambda: context_parallel(exchange="tree"),
        "group must be": lambda: ring_attention(q, q, q, group=2),
        "one floating dtype": lambda: ring_attention(q, q, q.float()),
        "heads of key must divide": lambda: ring_attention(heads(count=3), q, q),
        "as many queries as keys": lambda: ring_attention(heads(6), q, q, is_causal=True),
        "cannot honour attn_mask": lambda: attend(q, q, q, torch.ones(4, 4, dtype=torch.bool)),
        "cannot honour dropout": lambda: attend(q, q, q, dropout_p=0.1),
        "enable_gqa": lambda: attend(heads(count=4), q, q),
        "need_weights=False": lambda: layer(x, x, x),
        "no forward-mode derivatives": lambda: torch.func.jvp(lambda x: attend(q, q, x), (q,), (q,)),
        "such as jvp": lambda: torch.func.jvp(lambda x: unshard_sequence(x, 2), (q,), (q,)),
        "custom autograd.Function": lambda: HiddenFromAutograd.apply(q),
    }.items():
        with context_parallel(), pytest.raises(FusewrightError, match=message):
            call()
    for fullgraph in (True, False):
        with context_parallel(), pytest.raises(RuntimeError, match="cannot honour dropout"):
            compiled(lambda q: attend(q, q, q, dropout_p=0.1), fullgraph=fullgraph)(q)
    for flex in (flex_attention, compiled(flex_attention), compiled(flex_attention, fullgraph=False)):
        with context_parallel(), torch.no_grad(), pytest.raises(RuntimeError, match="cannot shard flex_attention"):
            flex(q.float(), q.float(), q.float())


def test_bad_arguments_name_their_cause(world):
    world(2)(check_bad_arguments)


def check_disagreements():
    odd_one, q = dist.get_rank() == 1, heads()
    longer, single = heads(4 + 2 * odd_one, dtype=torch.float32), q.float() if odd_one else q
    first, second = ring_attention(q, q, q).sum(), ring_attention(q, q, q).sum()
    for message, call in [
        (r"query \[1, 2, 6, 4\]", lambda: compiled(ring_attention)(longer, longer, longer)),
        ("float32", lambda: ring_attention(single, single, single)),
        ("causal", lambda: ring_attention(q, q, q, is_causal=odd_one)),
        ("scale 3.0", lambda: ring_attention(q, q, q, scale=3.0 if odd_one else None)),
        ("unshard_sequence", lambda: unshard_sequence(q, 2) if odd_one else ring_attention(q, q, q)),
        (
            "forward.*backward|backward.*forward",
            lambda: first.backward(retain_graph=True) if odd_one else ring_attention(q, q, q),
        ),
        ("backward of call.*backward of call", lambda: (first if odd_one else second).backward()),
    ]:
        with pytest.raises(FusewrightError, match=f"ranks disagree.*({message})"):
            call()
    whole = unshard_sequence(q, 2)
    assert_close(ring_attention(q, q, q), shard_sequence(F.scaled_dot_product_attention(whole, whole, whole), 2))


def test_every_rank_hears_of_a_disagreement_and_can_go_on(world):
    world(3)(check_disagreements)


def check_agreement_without_a_cpu_backend():
    """As under NCCL, where a collective would have to wait for the GPU."""
    group, q = dist.new_group(), heads()
    with (
        mock.patch.object(torch_private, "serves_cpu", return_value=False),
        mock.patch.object(agreement, "InFlight", None),
    ):
        check_disagreements()
        numbers = [agreement.agree(group.group_name, "the same") for _ in range(3)]
        assert numbers == [0, 1, 2]
        assert not group.get_group_store().check([f"fusewright/agreement/1/{dist.get_rank()}"])
        dist.barrier()
        if dist.get_rank() == 0:
            group.get_group_store().set_timeout(timedelta(seconds=1))
            with pytest.raises(FusewrightError, match="rank 0 of 2 did not hear from all the others"):
                ring_attention(q, q, q, group=group)
            group.get_group_store().set_timeout(timedelta(seconds=PATIENCE_SECONDS))


def test_ranks_without_a_cpu_backend_agree_through_the_store(world):
    world(2)(check_agreement_without_a_cpu_backend)


def check_other_collective(lengths, reductions):
    group, rank = impatient_group(), dist.get_rank()
    x = torch.ones(lengths[rank])
    run = loaded(lambda x: (raw.wait_tensor(raw.all_reduce(x, reductions[rank], group.group_name)),), x)
    dist.barrier()
    with pytest.raises(FusewrightError) as caught:
        run([x])
    return str(caught.value)


@pytest.mark.parametrize(("lengths", "reductions"), [((8, 64), ("sum", "sum")), ((8, 8), ("sum", "max"))])
def test_compiled_collectives_that_differ_raise_on_both_ranks(world, lengths, reductions):
    messages = "\n".join(world(2)(check_other_collective, lengths, reductions))
    assert f"rank 1 runs all_reduce[{reductions[1]}] on {lengths[1]} torch.float32" in messages
    assert "be running other collectives" in messages


def check_absent_rank(dies):
    group, q = impatient_group(), heads()
    result = ring_attention(q, q, q, group=group, is_causal=True)
    if dist.get_rank() != 1:
        with pytest.raises(FusewrightError, match=f"failed on rank {dist.get_rank()} of 3. Another rank may have died"):
            result.sum().backward()
        assert q.grad is None
    elif dies:
        os._exit(1)


def test_a_rank_that_never_comes_is_an_error(world):
    world(3)(check_absent_rank, dies=False)


def test_a_rank_that_dies_is_an_error(world):
    world(3)(check_absent_rank, dies=True, exits=[1])
