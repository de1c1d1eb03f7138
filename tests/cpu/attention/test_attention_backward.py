import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check
from thread_counts import at_thread_counts

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def operands(queries, keys, depth=24, heads=4, shared=4, dtype=torch.float32, batch=2):
    shapes = [(queries, heads), (queries, heads), (keys, shared), (keys, shared)]
    return [torch.randn(batch, *shape, depth, dtype=dtype).transpose(1, 2) for shape in shapes]


def gradients(grad, q, k, v, is_causal=False, **options):
    return flash_backward(grad, q, k, v, *flash(q, k, v, 0.0, is_causal, **options), 0.0, is_causal, **options)


def plain_and_causal(*args):
    return gradients(*args), gradients(*args, is_causal=True)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_gradients_with_masks(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    hidden, bias = (
        torch.zeros(2, 1, 131, 201).masked_fill(torch.rand(2, 1, 131, 201) > 0.5, -torch.inf),
        torch.randn(1, 4, 1, 201),
    )
    hidden[0, 0, 0] = hidden[1, 0, :, 64:128] = -torch.inf

    def fn(hidden, bias, *args):
        return gradients(*args, attn_mask=hidden), gradients(*args, is_causal=True, attn_mask=bias, scale=0.3)

    check(fn, hidden, bias, *operands(131, 201))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 1, 1), (1, 17, 64), (200, 70, 80), (16, 128, 3)])
def test_gradients_of_grouped_heads_and_edge_sizes(queries, keys, depth):
    check(plain_and_causal, *operands(queries, keys, depth, heads=6, shared=2))


def test_half_precision_gradients():
    check(plain_and_causal, *operands(70, 90, dtype=torch.bfloat16, shared=2))


def test_few_heads_are_shared_out_alike_at_any_thread_count():
    args = operands(600, 600, 16, heads=1, shared=1, batch=1)
    check(plain_and_causal, *args)
    compiled = torch.compile(plain_and_causal, backend="fusewright", dynamic=False)
    torch.testing.assert_close(*at_thread_counts(lambda: compiled(*args)), rtol=0, atol=0)


def test_blocks_of_keys_use_the_result_and_log_sum_exp_that_they_are_given():
    def by_blocks(grad, q, k, v):
        merged = flash(q, k, v)
        parts = [
            flash_backward(grad, q, *block, *merged, 0.0, False)
            for block in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        ]
        (first, *left), (second, *right) = parts
        return first + second, *(torch.cat(pair, 2) for pair in zip(left, right, strict=True))

    args = operands(40, 100)
    torch.testing.assert_close(torch.compile(by_blocks, backend="fusewright")(*args), gradients(*args))


def test_autograd_with_symbolic_lengths():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=0.2)

    compiled = torch.compile(fn, backend="fusewright", dynamic=True)
    for length in (75, 7, 150):
        grad, *args = (each.requires_grad_() for each in operands(length, length + 2, heads=6, shared=3))
        torch.testing.assert_close(*(torch.autograd.grad(each(*args), args, grad) for each in (compiled, fn)))
