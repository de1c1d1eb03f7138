"""Hugging Face's `generate` on a compiled forward pass."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fusewright import pipeline


@pytest.fixture
def graphs(monkeypatch):
    made, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *a, **k: made.append(compile_graph(*a, **k)) or made[-1])
    return made


@pytest.mark.parametrize(("cache", "freeze", "layers"), [("dynamic", True, 4), ("static", False, 1)])
def test_greedy_tokens_with_a_fixed_number_of_compiles(graphs, cache, freeze, layers):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": layers}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, initializer_range=0.5
    )
    model, prompt = LlamaForCausalLM(config).eval(), torch.randint(99, (1, 7))

    def generate(count):
        return model.generate(prompt, max_new_tokens=count, do_sample=False, cache_implementation=cache)

    expected = generate(90)
    model.forward = torch.compile(model.forward, backend="fusewright", options={"freeze": freeze})
    for count in (4, 9):
        assert torch.equal(generate(count), expected[:, : 7 + count])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(generate(90), expected)
    assert [call.origin for graph in graphs for call in graph.fallbacks] == []
    # Every layer shares one attention kernel, which reads the grouped heads of the cache where they are. If that
    # may be long, threads take runs of its keys, and a second kernel merges them.
    names = [source.handle.name for source in graphs[-1].kernels]
    counts = sum("attention" in name for name in names), sum("clone" in name for name in names)
    assert counts == (2 if cache == "dynamic" else 1, 0)


def test_inputs_of_one_shape_keep_the_ranges_declared_for_them():
    compiled = torch.compile(lambda parts: torch.cat(parts).sin(), backend="fusewright")
    for lengths in ([4] * 8, range(3, 11)):
        parts = [torch.randn(length, 3) for length in lengths]
        for number, part in enumerate(parts):
            torch._dynamo.mark_dynamic(part, 0, min=2, max=10 + 10 * number)
        torch.testing.assert_close(compiled(parts), torch.cat(parts).sin())
