"""Attention that `context_parallel` cannot redirect is refused, and nothing else is."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from ranks import compiled
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fusewright import FusewrightError
from fusewright.distributed import context_parallel, ring_attention, shard_sequence, unshard_sequence

WRITTEN_OUT, HIDDEN = "written out as matmul and softmax", "inside TorchScript, a custom operator"


def fused(x: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(x, x, x)


def plain(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.mT).softmax(-1) @ x


def masked(x):
    scores = torch.matmul(x, x.transpose(2, 3)) * 0.5
    scores.masked_fill_(torch.ones(x.size(2), x.size(2), dtype=torch.bool).triu(1), -torch.inf)
    return F.dropout(F.softmax(scores, -1, dtype=torch.float64).to(x.dtype), 0.1) @ x


def by_einsum(x):
    scores = torch.einsum("bhqd,bhkd->bhqk", x[:, :, :2], x)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return torch.einsum("bhqk,bhkd->bhqd", weights / weights.sum(-1, keepdim=True), x)


def one_head(x):
    return plain(x[0, 0])


def with_bias(x):
    return torch.bmm(torch.baddbmm(x[0, :, :, :1], x[0], x[0].mT).softmax(-1), x[0])


def in_a_checkpoint(x):
    return checkpoint(plain, x, use_reentrant=False)


def with_a_graph_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return plain(x)


def as_custom_op(name, function):
    op = torch.library.custom_op(f"local_attention::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


def scripted(function):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(function)


class Fused(torch.nn.Module):
    def forward(self, x):
        return fused(x)


def within_context(function, x):
    with context_parallel():
        return function(x)


def shard():
    return shard_sequence(torch.randn(2, 3, 12, 4), 2)


def check_refusal(function, message, *, fullgraph=True):
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(FusewrightError, match=message):
            within_context(function, shard())
    with pytest.raises((FusewrightError, RuntimeError), match=message):
        within_context(compiled(lambda x: function(x + 1) * 2, fullgraph=fullgraph), shard())


def check_written_out():
    for function in (plain, masked, by_einsum, one_head, with_bias, in_a_checkpoint):
        torch.compiler.reset()
        check_refusal(function, WRITTEN_OUT)
    check_refusal(with_a_graph_break, WRITTEN_OUT, fullgraph=False)
    with pytest.raises(RuntimeError, match=WRITTEN_OUT):
        compiled(within_context, dynamic=True)(plain, shard())
    x, fast = shard(), compiled(plain)
    assert_close(fast(x), plain(x))
    with pytest.raises(RuntimeError, match=WRITTEN_OUT):
        within_context(fast, x)


def check_hidden_calls():
    for function, message in ((fused, HIDDEN), (plain, WRITTEN_OUT)):
        torch.compiler.reset()
        op = as_custom_op(function.__name__, function)
        check_refusal(op, message)
        opaque = torch.compiler.allow_in_graph(lambda x, function=function: function(x))
        with pytest.raises(RuntimeError, match=message):
            within_context(compiled(lambda x, opaque=opaque: opaque(x) * 2), shard())
        with pytest.raises(FusewrightError, match=message):
            compiled(within_context)(op, shard())


def check_transformers():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaModel(LlamaConfig(vocab_size=9, num_hidden_layers=1, attn_implementation="eager", **sizes))
    check_refusal(lambda x: llama(x[:, 0, :, 0].long() % 9).last_hidden_state, 'attn_implementation="sdpa"')


@pytest.mark.parametrize("check", [check_written_out, check_hidden_calls, check_transformers])
def test_attention_to_one_shard_is_refused(world, check):
    world(2)(check)


def experts_and_loss(weights, x):
    """Has softmaxes, some of them between products, and mixes no tokens but by attention that is redirected."""
    router, experts, memory, words = weights
    x = fused(x).transpose(1, 2).flatten(2)
    outputs = torch.einsum("btd,edf->btef", x, experts)
    x = x + torch.einsum("bte,btef->btf", F.linear(x, router).softmax(-1), outputs)
    x = x + torch.einsum("bte,btef->btf", torch.einsum("btf,btef->bte", x, outputs).softmax(-1), outputs)
    x = x + (x @ F.normalize(memory).T).softmax(-1) @ memory
    return (x @ words.T).log_softmax(-1)


def over_gathered_keys(x):
    whole = unshard_sequence(x, 2)
    return (x @ whole.mT / 2).softmax(-1) @ whole


def check_no_false_alarms():
    whole = torch.randn(2, 3, 12, 4)
    x, tensors = shard_sequence(whole, 2), [torch.randn(size) / 4 for size in ((5, 12), (5, 12, 12), (7, 12), (9, 12))]
    for weights in (tensors, [*map(torch.nn.Parameter, tensors)]):
        model = functools.partial(experts_and_loss, weights)
        for run in (model, compiled(model)):
            assert_close(within_context(run, x), shard_sequence(model(whole), 1))
    ring, router = (
        as_custom_op("ring", lambda x: ring_attention(x, x, x)),
        as_custom_op("router", lambda x: x.softmax(-1)),
    )
    for function in (over_gathered_keys, ring):
        for run in (function, compiled(function)):
            assert_close(within_context(run, x), shard_sequence(fused(whole), 2))
    assert_close(within_context(router, x), x.softmax(-1))
    assert_close(compiled(within_context)(router, x), x.softmax(-1))


def test_other_softmaxes_and_sharded_attention_pass(world):
    world(2)(check_no_false_alarms)


def check_torchscript():
    for function, message in ((fused, HIDDEN), (plain, WRITTEN_OUT)):
        with pytest.raises(FusewrightError, match=message):
            within_context(scripted(function), shard())
    check_refusal(scripted(Fused()), HIDDEN, fullgraph=False)
    x = shard()
    assert_close(within_context(scripted(torch.nn.Softmax(-1)), x), x.softmax(-1))
    assert_close(scripted(fused)(x), fused(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_only_attention_is_refused_in_torchscript(world):
    world(2)(check_torchscript)
