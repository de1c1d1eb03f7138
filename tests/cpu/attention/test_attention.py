import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check, kernel_count
from thread_counts import at_thread_counts

import fusewright

sdpa = F.scaled_dot_product_attention


def operands(queries, keys, depth=24, heads=4, shared=4, dtype=torch.float32):
    shapes = [(2, queries, heads, depth), (2, keys, shared, depth), (2, keys, shared, depth)]
    return [torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (131, 201)])
def test_masks(target, queries, keys, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    keep, bias = torch.rand(2, 1, queries, keys) > 0.5, torch.randn(4, 1, keys)
    keep[0, 0, 0] = False
    keep[1, 0, 0, :-1] = False

    def fn(q, k, v, keep, bias):
        return sdpa(q, k, v, is_causal=True), sdpa(q, k, v, keep), sdpa(q, k, v, bias[None], scale=0.3)

    check(fn, *operands(queries, keys), keep, bias)


@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 1, 1), (1, 17, 64), (5, 1, 70), (200, 70, 64), (16, 96, 3)])
def test_grouped_heads_and_edge_sizes(queries, keys, depth):
    def fn(q, k, v):
        return sdpa(q, k, v, enable_gqa=True), sdpa(q, k, v, is_causal=True, enable_gqa=True)

    check(fn, *operands(queries, keys, depth, heads=6, shared=2))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_heads_of_more_queries_than_one_group_holds(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    window = torch.ones(1100, 1100, dtype=torch.bool).tril().triu(-150)

    def fn(q, k, v, window):
        return sdpa(q, k, v), sdpa(q, k, v, is_causal=True), sdpa(q, k, v, window)

    check(fn, *(each[:1] for each in operands(1100, 1100, depth=134, heads=3, shared=3)), window)


@pytest.mark.parametrize("queries", [1, 40])
def test_log_sum_exp_is_an_output(queries):
    bias = torch.randn(queries, 110)
    bias[0] = -torch.inf

    def fn(q, k, v, bias):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v), flash(q, k, v, attn_mask=bias)

    check(fn, *operands(queries, 110), bias)


@pytest.mark.parametrize("queries", [1, 20])
def test_nan_reaches_the_rows_that_see_it(queries):
    q, k, v = operands(queries, 120)
    q[0, 0, 0, 0] = k[1, 1, 100, 3] = v[1, 2, 5, 7] = torch.nan
    check(sdpa, q, k, v)


def test_bfloat16():
    check(sdpa, *operands(33, 50, dtype=torch.bfloat16))


def test_symbolic_lengths():
    compiled = torch.compile(lambda q, k, v: sdpa(q, k, v, is_causal=True), backend="fusewright", dynamic=True)
    for queries, keys in [(9, 11), (150, 260), (3, 5)]:
        q, k, v = operands(queries, keys)
        torch.testing.assert_close(compiled(q, k, v), sdpa(q, k, v, is_causal=True))


def test_gradients_use_the_generated_forward():
    q, k, v = (each.requires_grad_() for each in operands(70, 70))
    compiled = torch.compile(lambda q, k, v: sdpa(q, k, v, is_causal=True), backend="fusewright")
    got, want = (
        torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (compiled(q, k, v), sdpa(q, k, v, is_causal=True))
    )
    torch.testing.assert_close(got, want)


WRITTEN_OUT = {
    "plain": lambda scores, keep, bias: scores,
    "biased": lambda scores, keep, bias: scores / 4 + bias,
    "filled": lambda scores, keep, bias: (scores * 0.2).masked_fill(~keep, -torch.inf),
    "selected": lambda scores, keep, bias: torch.where(keep, scores * 0.2 + bias, -1e4),
}


@pytest.mark.parametrize("form", WRITTEN_OUT)
def test_written_out_attention_stores_no_scores(form):
    def fn(q, k, v, keep, bias):
        return F.dropout(WRITTEN_OUT[form](q @ k.mT, keep, bias).softmax(-1), training=False) @ v

    keep = torch.rand(2, 1, 1, 400) > 0.3
    keep[1] = False
    args = *operands(300, 400), keep, torch.randn(400)
    check(fn, *args)
    assert fusewright.explain(fn, *args).arena_bytes < 2 * 4 * 300 * 400 * 4 // 3


def flat(x):
    return x.flatten(0, 1)


# Each takes a query and a key, a bias for each head, and a bias and a boolean mask for each sequence.
SCORES_OF_MODELS = {
    "two biases": lambda q, k, by_head, bias, keep: q @ k.mT / 4 + by_head + bias,
    "bias first": lambda q, k, by_head, bias, keep: by_head + (q @ k.mT * 0.5 / 3),
    "flat bias": lambda q, k, by_head, bias, keep: (
        (flat(q) @ flat(k).mT + flat(by_head + bias)).view(2, 4, 30, 40).masked_fill(~keep, -1e9)
    ),
    "flat softmax": lambda q, k, by_head, bias, keep: flat((flat(q) @ flat(k).mT).view(2, 4, 30, 40) + bias),
    "baddbmm": lambda q, k, by_head, bias, keep: (
        torch.baddbmm(by_head[:, :1].repeat(2, 1, 1), flat(q), flat(k).mT, alpha=0.3).view(2, 4, 30, 40) + bias
    ),
    "baddbmm that ignores its addend": lambda q, k, by_head, bias, keep: torch.baddbmm(
        bias[0] * torch.nan, flat(q), flat(k).mT, alpha=0.3, beta=0
    ),
}
LOOKALIKES = {
    "scaled bias": lambda q, k, by_head, bias, keep: (q @ k.mT + by_head) / 4,
    "weighted addend": lambda q, k, by_head, bias, keep: torch.baddbmm(bias[0], flat(q), flat(k).mT, beta=2),
    "scaled baddbmm": lambda q, k, by_head, bias, keep: torch.baddbmm(bias[0], flat(q), flat(k).mT) / 2,
    "bias after the mask": lambda q, k, by_head, bias, keep: (q @ k.mT).masked_fill(~keep, -2) + by_head,
    "broadcast scores": lambda q, k, by_head, bias, keep: q[:, :1] @ k[:, :1].mT + by_head,
    "two groupings": lambda q, k, by_head, bias, keep: (q @ k.mT + bias).view(4, 2, 30, 40) + by_head[:, None],
}


@pytest.mark.parametrize("form", [*SCORES_OF_MODELS, *LOOKALIKES])
def test_written_out_attention_of_real_models(form):
    def fn(q, k, v, *terms):
        weights = (SCORES_OF_MODELS | LOOKALIKES)[form](q, k, *terms).softmax(-1)
        return weights.view(8, 30, 40) @ flat(v)

    args = *operands(30, 40), torch.randn(4, 30, 40), torch.randn(2, 1, 1, 40), torch.rand(2, 1, 1, 40) > 0.3
    check(fn, *args)
    has_attention = any("attention(" in kernel.source for kernel in fusewright.explain(fn, *args).kernels)
    assert has_attention == (form in SCORES_OF_MODELS)


def test_scores_that_are_returned_are_still_right():
    def fn(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    check(fn, *operands(20, 30))


def test_attention_is_one_kernel_that_stores_only_its_result():
    assert kernel_count(sdpa, *operands(64, 64)) == 1
    assert "log_sum_exp" not in fusewright.explain(sdpa, *operands(64, 64)).kernels[0].source


def test_blocks_that_a_mask_hides_still_spread_what_is_not_finite():
    q, k, v = operands(70, 400, depth=20)
    keep = torch.ones(70, 400, dtype=torch.bool).tril(100)
    keep[40:, 389] = True
    k[0, 1, 200, 19], v[1, 2, 280, 3] = torch.nan, torch.inf
    check(sdpa, q, k, v, keep)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS[-2:])
def test_masks_that_leave_some_keys_alone_and_hide_others(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    q, k, v = operands(70, 330)
    bias = torch.zeros(2, 1, 70, 330)
    run = fusewright.compile(
        lambda q, k, v, bias: (sdpa(q, k, v, bias), sdpa(q, k, v, bias[:, :, :1])), (q, k, v, bias)
    )
    for changed, hidden in torch.randint(331, (12, 2, 2)).tolist():
        bias.fill_(-0.0)
        for each, first, stop in zip(bias, changed, hidden, strict=True):
            each[0, ::23, first : first + 1] = 5
            each[0, :40, stop:] = each[0, 40:, stop // 2 :] = -torch.inf
        want = sdpa(q, k, v, bias), sdpa(q, k, v, bias[:, :, :1])
        for got in at_thread_counts(lambda: run(q, k, v, bias)):
            torch.testing.assert_close(got, want)


def test_a_large_hidden_score_at_the_edge_of_a_block():
    def fn(q, k, v):
        return sdpa(q, k, v, is_causal=True, scale=0.2)[:, :, :-1]

    compiled = torch.compile(fn, backend="fusewright", dynamic=True)
    for keys in (96, 129, 144, 145, 176, 177, 241, 305):
        q, k, v = operands(keys, keys)
        k[:, :, -1] *= 1e4
        torch.testing.assert_close(compiled(q, k, v), fn(q, k, v))
