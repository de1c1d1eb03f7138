import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from fusewright import pipeline
from fusewright.host.ir import Allocate
from fusewright.ir.algebra import arith


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is compiled, backward ones included."""
    found, compile_graph = [], pipeline.compile_graph

    def recording(*args, **options):
        found.append(compile_graph(*args, **options))
        return found[-1]

    monkeypatch.setattr(pipeline, "compile_graph", recording)
    return found


def check_gradients(fn, leaves, graphs, *, dynamic=False, **tolerance):
    got, wanted = torch.compile(fn, backend="fusewright", fullgraph=True, dynamic=dynamic)(), fn()
    torch.testing.assert_close(got, wanted, **tolerance)
    seeds = [torch.randn_like(each) for each in wanted]
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, seeds) for each in (got, wanted)), **tolerance)
    assert len(graphs) == 2
    assert not [f"{call.origin}: {call.reason}" for graph in graphs for call in graph.fallbacks]


def leaves_of(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling(layout, graphs):
    x = torch.randn(2, 19, 9, 11, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()

    def fn():
        return [
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool3d(x.contiguous(), 2, 1),
            F.adaptive_max_pool2d(x, (4, 5)),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, (3, 5), (2, 1), 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, 3, divisor_override=5),
            F.avg_pool3d(x.contiguous(), 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (4, 13)),
            F.adaptive_avg_pool3d(x.contiguous(), (5, 3, 2)),
        ]

    check_gradients(fn, [x], graphs)


def test_norms_and_softmax(graphs):
    x, w, b = leaves = leaves_of((4, 6, 6), 6, 6)

    def fn():
        norms = F.layer_norm(x, [6], w, b), F.rms_norm(x, [6], w), F.group_norm(x, 2, w, b)
        return *norms, F.batch_norm(x, None, None, w, b, training=True), x.softmax(1), x.log_softmax(0)

    check_gradients(fn, leaves, graphs)


def test_cross_entropy(graphs):
    x, images = leaves = leaves_of((9, 37), (2, 37, 3, 4))
    labels, pixels, weight = torch.randint(37, (9,)), torch.randint(37, (2, 3, 4)), torch.rand(37).double()
    labels[2] = pixels[0, 1] = -100

    def fn():
        return [
            F.cross_entropy(x, labels),
            F.cross_entropy(x, labels, weight, reduction="none"),
            F.cross_entropy(x, labels, weight, reduction="sum", label_smoothing=0.1),
            F.cross_entropy(images, pixels, weight),
            F.cross_entropy(images, pixels, reduction="none"),
        ]

    check_gradients(fn, leaves, graphs)


def test_a_bad_label_is_reported():
    with pytest.raises(IndexError):
        torch.compile(F.cross_entropy, backend="fusewright")(*leaves_of((2, 3)), torch.tensor([1, 3]))


def test_lookups_and_scatters(graphs):
    table, x = leaves = leaves_of((11, 20), (7, 20))
    at = torch.randint(11, (7,))

    def fn():
        reads = F.embedding(at, table, padding_idx=3), table[at], table.gather(0, at[:, None]), x @ table.T
        return *reads, table.index_add(0, at, x), table.index_select(0, at).cumsum(1)

    check_gradients(fn, leaves, graphs)


SMALL = {
    "vocab_size": 500,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_language_models_step_is_all_generated(name, graphs):
    model, tokens = MODELS[name](), torch.randint(500, (2, 80))
    mask = (torch.arange(80) < torch.tensor([[80], [9]])).long()
    check_gradients(lambda: [model(tokens, mask, labels=tokens).loss], list(model.parameters()), graphs)
    # Forward stores one value with a column for each word, in any shape, and only the rows of it that have a label.
    sizes = [each.buffer.numel for each in graphs[0].host.instructions if isinstance(each, Allocate)]
    (logits,) = [size for size in sizes if arith.is_multiple(size, SMALL["vocab_size"])]
    assert not isinstance(logits, int)


def block(x, w):
    q = F.gelu(F.layer_norm(x @ w, [16])).view(2, -1, 2, 8).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2) @ w


def test_checkpointing_leaves_the_generator_alone(graphs):
    leaves = leaves_of((2, 12, 16), (16, 16), dtype=torch.float32)

    def fn():
        return [checkpoint(block, *leaves, use_reentrant=False)]

    check_gradients(fn, leaves, graphs, rtol=1e-4, atol=1e-3)
    state = torch.get_rng_state()
    torch.compile(fn, backend="fusewright", fullgraph=True, dynamic=False)()
    assert torch.equal(state, torch.get_rng_state())


def test_autocast():
    leaves, results = leaves_of((2, 12, 16), (16, 16), dtype=torch.float32), []
    for fn, is_narrow in ((torch.compile(block, backend="fusewright"), True), (block, True), (block, False)):
        with torch.autocast("cpu", enabled=is_narrow):
            result = fn(*leaves)
        results.append([result, *torch.autograd.grad(result.float().square().sum(), leaves)])
    for got, eagers, exact in zip(*results, strict=True):
        assert got.dtype == eagers.dtype
        assert (got - exact).norm() <= 2 * (eagers - exact).norm()


@pytest.mark.parametrize("dynamic", [False, True])
def test_accumulation_and_retain_graph(dynamic):
    x, w = leaves_of((3, 2, 12, 16), (16, 16), dtype=torch.float32)
    results = []
    for fn in (torch.compile(block, backend="fusewright", dynamic=dynamic), block):
        w.grad = None
        fn(x.detach()[0], w).sum().backward()
        for batch in x.detach():
            result = fn(batch, w)
            result.sum().backward(retain_graph=True)
            result.square().mean().backward()
        results.append(w.grad)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("shape", [(1, 0, 31), (2, 4, 0)], ids=str)
def test_group_norm_of_empty_groups(shape):
    def fn(x, weight, bias):
        return F.group_norm(x, 2, weight, bias).sum()

    leaves = [torch.randn(each, requires_grad=True) for each in (shape, shape[1], shape[1])]
    compiled = torch.compile(fn, backend="fusewright")
    try:
        wanted = torch.autograd.grad(fn(*leaves), leaves)
    except RuntimeError:  # as a newer PyTorch does
        with pytest.raises(RuntimeError, match="greater than 0"):
            compiled(*leaves)
    else:
        torch.testing.assert_close(torch.autograd.grad(compiled(*leaves), leaves), wanted, equal_nan=True)
