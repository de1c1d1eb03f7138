"""`flex_attention`, and attention with dropout."""

import math

import pytest
import torch
from helpers import compilation_of
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fusewright
from fusewright import loader, pipeline
from fusewright.lowering.rules.attention.dropout import dropout_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 217
SLOPES, TABLE = torch.linspace(0.01, 0.1, HEADS), torch.arange(HEADS * 400.0).view(HEADS, 400).sin()
DOCUMENTS = torch.arange(BATCH * KEYS).view(BATCH, KEYS) // 60 % 3
SCORES = {
    None: None,
    "alibi": lambda score, b, h, q, k: score - SLOPES[h] * (q - k).abs(),
    "capped": lambda score, b, h, q, k: 3 * torch.tanh(score / 3),
    "table": lambda score, b, h, q, k: score + TABLE[h, q - k] + TABLE[0, b],
    "causal": lambda score, b, h, q, k: torch.where(q >= k, score, -math.inf),
}
MASKS = {
    None: None,
    "window": lambda b, h, q, k: (q >= k) & (q - k < 20 + h),
    "documents": lambda b, h, q, k: DOCUMENTS[b, q] == DOCUMENTS[b, k],
    "rows of nothing": lambda b, h, q, k: (q % 7 > 0) & (q > 40) & (k > 100),
}


@pytest.fixture
def compilations(monkeypatch):
    made, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *a, **k: made.append(compile_graph(*a, **k)) or made[-1])
    return made


def operands(shared=HEADS, queries=QUERIES, keys=KEYS, **options):
    sizes = (HEADS, queries, 16), (shared, keys, 16), (shared, keys, 24)
    return [torch.randn(BATCH, *each, **options) for each in sizes]


def flex(score, mask):
    blocks = MASKS[mask] and create_block_mask(MASKS[mask], BATCH, HEADS, QUERIES, KEYS, device="cpu")
    return lambda *tensors: flex_attention(*tensors, SCORES[score], blocks, enable_gqa=True)


@pytest.mark.parametrize(
    ("score", "mask", "shared"),
    [
        (None, None, 4),
        ("alibi", "window", 2),
        ("capped", "documents", 4),
        ("table", "rows of nothing", 1),
        ("causal", None, 4),
    ],
)
def test_flex_attention_is_one_kernel_with_eagers_answers(score, mask, shared, compilations):
    function, tensors = flex(score, mask), operands(shared)
    compiled = torch.compile(function, backend="fusewright", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors), function(*tensors), check_stride=True)
    assert not compilations[-1].fallbacks and compilations[-1].host.arena_bytes < QUERIES * KEYS
    tensors[2][1, 0, -1, 3] = math.inf
    torch.testing.assert_close(compiled(*tensors), function(*tensors), equal_nan=True)


def test_flex_attention_in_a_program_and_its_archive(tmp_path):
    function, tensors = flex("table", "documents"), operands()
    (program := fusewright.compile(function, tensors)).save(tmp_path / "flex.fw")
    loaded = fusewright.load(tmp_path / "flex.fw", recompile=True)
    torch.testing.assert_close([program(*tensors), loaded(*tensors)], [function(*tensors)] * 2)
    assert not program.report.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flex_attention_at_any_length_down_to_one_query(dtype, compilations):
    function = flex("alibi", None)
    compiled = torch.compile(function, backend="fusewright", dynamic=True)
    for queries, keys in [(30, 50), (7, 200), (1, 33)]:
        tensors = operands(2, queries, keys, dtype=dtype)
        torch.testing.assert_close(
            compiled(*tensors), function(*tensors), **({"atol": 0.02, "rtol": 0.02} if dtype.itemsize == 2 else {})
        )
    assert [(call.origin.op, call.reason) for each in compilations for call in each.fallbacks] == []


def test_an_index_outside_a_captured_tensor_is_an_error():
    compiled = torch.compile(
        lambda *x: flex_attention(*x, lambda score, b, h, q, k: score + SLOPES[k]), backend="fusewright"
    )
    with pytest.raises(IndexError):
        compiled(*operands())


@pytest.mark.parametrize(("shared", "is_causal", "is_masked"), [(4, False, True), (2, True, False)])
def test_dropout_and_its_gradients_follow_the_written_out_form(shared, is_causal, is_masked):
    tensors, upstream = operands(shared), torch.randn(BATCH, HEADS, QUERIES, 24)
    mask = torch.randn(BATCH, 1, QUERIES, KEYS).index_fill(2, torch.tensor(3), torch.finfo(torch.float32).min)
    mask = mask.expand(-1, HEADS, -1, -1) if is_masked else None
    bits = [torch.randint(-(2**31), 2**31, (BATCH, HEADS, length), dtype=torch.int32) for length in (QUERIES, KEYS)]

    def attention(query, key, value):
        return dropout_attention(query, key, value, mask, *bits, 0.3, is_causal, 0.25)[0]

    # Values that pick out each weight show which were kept, and autograd then gives the true gradients.
    kept = attention(tensors[0] * 0, tensors[1], torch.eye(KEYS).expand(BATCH, shared, -1, -1)) > 0

    def written_out(query, key, value):
        key, value = (each.repeat_interleave(HEADS // shared, 1) for each in (key, value))
        hidden = torch.full((QUERIES, KEYS), -math.inf).triu(1) if is_causal else mask
        return (query @ key.mT / 4 + hidden).softmax(-1) * kept / 0.7 @ value

    def with_gradients(function):
        inputs = [each.clone().requires_grad_() for each in tensors]
        return (result := function(*inputs)), torch.autograd.grad(result, inputs, upstream)

    for function in (attention, torch.compile(attention, backend="fusewright", fullgraph=True)):
        torch.testing.assert_close(with_gradients(function), with_gradients(written_out), atol=2e-5, rtol=1e-4)


def test_dropout_stores_no_scores_and_drops_each_weight_by_itself(compilations):
    length, chance = 256, 0.25
    query, value = torch.zeros(2, 3, length, 8, requires_grad=True), torch.eye(length).expand(2, 3, -1, -1)
    compiled = torch.compile(lambda q, v: scaled_dot_product_attention(q, q, v, dropout_p=chance), backend="fusewright")
    torch.manual_seed(1)
    first, second = compiled(query, value), compiled(query, value)
    torch.manual_seed(1)
    assert torch.equal(compiled(query, value), first) and not torch.equal(first, second)
    torch.testing.assert_close(first.detach().unique(), torch.tensor([0, 1 / length / (1 - chance)]))
    dropped = ((first == 0).float() - chance) / math.sqrt(chance * (1 - chance))
    neighbours = [dropped * dropped.roll(1, dim) for dim in range(1, 4)]
    corners = neighbours[1] * neighbours[1].roll(1, 3)
    assert all(abs(each.mean()) < 4 / math.sqrt(dropped.numel()) for each in (dropped, *neighbours, corners))
    first.sum().backward()
    assert not any(each.fallbacks for each in compilations)
    assert all("softmax" not in source.handle.name for each in compilations for source in each.kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("heads", "shared"), [(9, 3), (8, 1), (5, 1), (12, 12)])
def test_one_query_over_a_cache_of_any_length(heads, shared, dtype):
    def decode(query, key, value, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask)

    for length in (3, 301):
        query, key, value = (
            torch.randn(1, *each, 40).to(dtype) for each in [(heads, 1), (shared, length), (shared, length)]
        )
        mask = torch.zeros(1, heads, 1, length, dtype=dtype)
        mask[:, 0], mask[:, 1, :, : length // 2] = -math.inf, -math.inf
        run = loader.load(compilation_of(decode, query, key, value, mask), trusts_layouts=False)
        wanted = decode(*(each.float() for each in (query, key, value, mask)))
        torch.testing.assert_close(run([query, key, value, mask]), [wanted[0].to(dtype), wanted[1]])
