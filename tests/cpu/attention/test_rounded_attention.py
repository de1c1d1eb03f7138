"""Attention under `set_float32_matmul_precision("high")`. The yardstick is the same algorithm with TF32's products."""

import math
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from random_programs.guards import guarded
from thread_counts import at_thread_counts
from torch.nn.attention.flex_attention import flex_attention

import fusewright
from benchmarks.tf32 import as_tf32
from fusewright.llvm.target import named_targets
from fusewright.lowering.rules.attention import ragged_attention, ragged_attention_backward

INT16_TARGETS = [name for name in ("avx2", "avx512-vnni") if named_targets()[name].runs_here]
pytestmark = pytest.mark.skipif(not INT16_TARGETS, reason="this CPU has no int16 products")

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
NAMES = ("result", "dQ", "dK", "dV")
TOKENS, WIDTH = 200, 64


@pytest.fixture(autouse=True)
def high(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", INT16_TARGETS[-1])
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = "none"


def rounds(report):
    return any("in int16" in kernel.source for kernel in report.kernels)


def operands(queries=TOKENS, keys=TOKENS, width=WIDTH, heads=2):
    """Q, K, V and dO, as projections give them."""
    return [torch.randn(1, rows, heads, width).transpose(1, 2) for rows in (queries, keys, keys, queries)]


def both_passes(q, k, v, grad, bias=None, is_causal=False):
    saved = flash(q, k, v, 0.0, is_causal, attn_mask=bias)
    return saved[0], *flash_backward(grad, q, k, v, *saved, 0.0, is_causal, attn_mask=bias)


def simulated(round_, q, k, v, grad, bias=None, is_causal=False):
    """`both_passes` in float64, with the operands of each product rounded. It gives the two factors of each result."""

    def times(a, b):
        return round_(a) @ round_(b)

    scale = q.shape[-1] ** -0.5
    scores = times(q, k.mT) * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
    weights = scores.softmax(-1).nan_to_num()
    result = times(weights, v)
    ds = weights * (times(grad, v.mT) - (grad * result).sum(-1, keepdim=True)) * scale
    return [(round_(a), round_(b)) for a, b in ((weights, v), (ds, k), (ds.mT, q), (weights.mT, grad))]


def errors(got, *args):
    """For each result, its name, our error, TF32's, and the size of the terms that make it up."""
    exact = simulated(torch.Tensor.double, *args)
    tf32 = simulated(lambda x: as_tf32(x.float()).double(), *args)
    return [
        (name, ours - a @ b, torch.matmul(*theirs) - a @ b, (a.square() @ b.square()).sqrt())
        for name, ours, theirs, (a, b) in zip(NAMES, got, tf32, exact, strict=False)
    ]


def assert_rounded_within_tf32(got, *args):
    for name, ours, tf32, _ in errors(got, *args):
        assert 0.05 * tf32.norm() < ours.norm() <= tf32.norm(), name


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_at_any_thread_count(seed, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", INT16_TARGETS[seed % len(INT16_TARGETS)])
    choose = random.Random(seed)
    queries, keys = (choose.randint(192, 330) for _ in range(2))
    args = *operands(queries, keys, (33, 80, 128, 40)[seed]), None, seed % 2 == 1
    with guarded():
        run = torch.compile(both_passes, backend="fusewright", dynamic=False)
        alone, shared = at_thread_counts(lambda: run(*args), (1, 5))
    assert_rounded_within_tf32(alone, *args)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


def spread(count, decades):
    return 10 ** torch.empty(count).uniform_(-decades, decades)


def _outlier_features(q, k, v, grad, bias):
    q[..., 5] *= 3000
    k[..., 5] /= 3000
    k[..., 9] *= 3000
    q[..., 9] = 0
    v[..., 3] *= 3000
    grad[..., 3] /= 3000


def _lone_outliers(q, k, v, grad, bias):
    k[..., 70, 9] = v[..., 120, 3] = grad[..., 30, 7] = 3000
    q[..., 9] = 0


def _outlier_tokens(q, k, v, grad, bias):
    v[..., ::37, :] *= 3000
    bias[:, ::37] = -12


def _units(q, k, v, grad, bias):
    for first, second in ((q, k), (v, grad)):
        units = spread(WIDTH, 3)
        first *= units
        second /= units


def _rows_of_any_size(q, k, v, grad, bias):
    v *= 1e4 ** torch.randint(-1, 2, (TOKENS, 1))
    grad *= 1e5 ** torch.randint(-1, 2, (TOKENS, 1))
    bias.masked_fill_(torch.eye(TOKENS).roll(1, 0) + torch.eye(TOKENS) == 0, -math.inf)


def _sink(q, k, v, grad, bias):
    bias[:, 0] = 8
    v[..., 0, :] /= 1000


def _small_weights_that_add_up(q, k, v, grad, bias):
    q /= 1000
    bias[:, 0] = 11.2
    v.mul_(0.05).add_(1)


def _hidden_garbage(q, k, v, grad, bias):
    bias[:, 5::3] = -math.inf
    k[..., 5::3, :] *= 1e6
    v[..., 5::3, :] *= 1e12


def _hidden_garbage_in_one_feature(q, k, v, grad, bias):
    is_hidden = torch.arange(TOKENS) % 10 > 0
    bias[:, is_hidden] = -math.inf
    k[..., is_hidden, 4] = v[..., is_hidden, 7] = 1e5


def _mask_as_a_feature(q, k, v, grad, bias):
    q[..., 0] = 1
    k[..., 0] = -1e4
    k[..., ::9, 0] = 0


def _padding(q, k, v, grad, bias):
    bias[:, 150:] = bias[190:] = -math.inf
    for each in (k, v, grad):
        each[..., 150:, :] = 0


def _offsets(q, k, v, grad, bias):
    k += 8 * torch.randn(WIDTH)
    v += 8 * torch.randn(WIDTH)


# Each changes its arguments in place.
HARD_CASES = {
    "outlier features": _outlier_features,
    "lone outliers": _lone_outliers,
    "outlier tokens": _outlier_tokens,
    "features in different units": _units,
    "rows of any size": _rows_of_any_size,
    "heavy tails": lambda q, k, v, grad, bias: (k.pow_(3).div_(4), v.pow_(5), grad.pow_(3)),
    "sparse": lambda q, k, v, grad, bias: (k.relu_(), v.sub_(1).relu_()),
    "a little peaked": lambda q, k, v, grad, bias: q.mul_(4),
    "peaked": lambda q, k, v, grad, bias: q.mul_(7),
    "very peaked": lambda q, k, v, grad, bias: q.mul_(13),
    "nearly one-hot": lambda q, k, v, grad, bias: q.mul_(60),
    "flat": lambda q, k, v, grad, bias: q.zero_(),
    "a sink with no value": _sink,
    "small weights that add up": _small_weights_that_add_up,
    "hidden garbage": _hidden_garbage,
    "hidden garbage in one feature": _hidden_garbage_in_one_feature,
    "a mask as a feature": _mask_as_a_feature,
    "padding": _padding,
    "offsets": _offsets,
    "small gradients": lambda q, k, v, grad, bias: grad.mul_(1e-12),
    "tiny gradients": lambda q, k, v, grad, bias: grad.mul_(1e-25),
    "tiny values": lambda q, k, v, grad, bias: (v.mul_(1e-15), grad.mul_(1e-15)),
    "huge values": lambda q, k, v, grad, bias: (v.mul_(1e22), q.mul_(1e12), k.mul_(1e-12)),
    "the gradient of one token": lambda q, k, v, grad, bias: grad[..., 1:, :].zero_(),
}


@pytest.mark.parametrize("target", INT16_TARGETS)
def test_hard_cases_are_as_precise_as_in_tf32(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    run = fusewright.compile(both_passes, (*operands(), torch.zeros(TOKENS, TOKENS)))
    for case, change in HARD_CASES.items():
        args = *operands(), torch.zeros(TOKENS, TOKENS)
        change(*args)
        for name, ours, tf32, terms in errors(run(*args), *args):
            assert ours.norm() <= tf32.norm(), (case, name)
            # Nor may large features hide the errors of small ones, or large tokens those of others.
            for dim in (-1, -2):
                size = terms.norm(dim=dim, keepdim=True)
                size = size.where(size > 1e-12 * size.max(), math.inf)
                assert (ours / size).norm() <= 3 * (tf32 / size).norm(), (case, name, dim)


def test_special_values_are_where_they_are_in_float32():
    def compiled():
        return fusewright.compile(both_passes, (*operands(), None, True))

    rounded = compiled()
    torch.set_float32_matmul_precision("highest")
    exact = compiled()
    for number in range(4):
        for special in (math.nan, math.inf, 3e38):
            args = operands()
            args[number][0, 1, 130, 7] = special
            got, want = (each(*args, None, True) for each in (rounded, exact))
            for ours, theirs in zip(got, want, strict=True):
                assert torch.equal(ours.isnan(), theirs.isnan()), (number, special)
                torch.testing.assert_close(ours[:, 0], theirs[:, 0], rtol=0, atol=3e-3)
                assert torch.equal(ours.isfinite(), theirs.isfinite()), (number, special)


def test_the_largest_sums_do_not_overflow():
    q, k, v, _ = (torch.full_like(each, 0.7) for each in operands())
    v[..., 1::2] *= -1
    got = fusewright.compile(F.scaled_dot_product_attention, (q, k, v))(q, k, v)
    torch.testing.assert_close(got, v, rtol=2**-11, atol=0)


def test_symbolic_lengths_round_only_when_long():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    tokens = {2: torch.export.Dim("tokens", min=2)}
    run = fusewright.compile(fn, tuple(operands()[:3]), dynamic_shapes=(tokens,) * 3)
    for length in (197, 290):
        args = operands(length, length)
        assert_rounded_within_tf32([run(*args[:3])], *args, None, True)
    short = operands(30, 30)[:3]
    torch.testing.assert_close(run(*short), fn(*short))


def test_packed_sequences_with_dropout():
    def fn(q, k, v, grad, offsets, bits):
        arguments = q, k, v, offsets, offsets, 200, 200, None, None, 0.0, 0.15, True, True, bits, bits, 0.2
        results = ragged_attention(*arguments)
        return results[0], *ragged_attention_backward(grad, *results, *arguments)

    args = *torch.randn(4, 340, 2, 48), torch.tensor([0, 131, 140, 140, 340]), torch.randint(2**31, (340, 2)).int()
    with guarded():
        got = torch.compile(fn, backend="fusewright", dynamic=False)(*args)
    for ours, exact in zip(got, fn(*args), strict=True):
        assert 1e-5 < (ours - exact).norm() / exact.norm() < 3e-4


def test_written_out_and_flex_attention():
    def written_out(q, k, v):
        return (q @ k.mT / 8).masked_fill(torch.ones(TOKENS, TOKENS).triu(1) > 0, -math.inf).softmax(-1) @ v

    def flex(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, row, column: score.where(column <= row, -math.inf))

    args = operands()
    for fn in (written_out, flex):
        assert_rounded_within_tf32([torch.compile(fn, backend="fusewright")(*args[:3])], *args, None, True)


def test_what_is_not_rounded():
    def is_rounded(args, **options):
        return rounds(fusewright.explain(F.scaled_dot_product_attention, *args[:3], **options))

    assert is_rounded(operands())
    assert not is_rounded([each.bfloat16() for each in operands()])
    assert not any(map(is_rounded, (operands(queries=1), operands(keys=20), operands(width=8))))
    assert not any(is_rounded(operands(), target=name) for name in ("avx512", "sse2", "neon"))
    torch.set_float32_matmul_precision("highest")
    assert not is_rounded(operands())


@pytest.mark.slow
def test_archives_and_libraries_round_as_their_program_does(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_TARGET")
    args = [each.contiguous() for each in operands()]
    program = fusewright.compile(F.scaled_dot_product_attention, tuple(args[:3]))
    torch.set_float32_matmul_precision("highest")
    program.save(tmp_path / "model.fw")
    assert torch.equal(fusewright.load(tmp_path / "model.fw", recompile=True)(*args[:3]), program(*args[:3]))
    program.build(tmp_path)
    got = runpy.run_path(str(tmp_path / "model.py"))["load"]()(*(each.numpy() for each in args[:3]))
    if rounds(program.report):
        assert_rounded_within_tf32([torch.from_numpy(got)], *args)
