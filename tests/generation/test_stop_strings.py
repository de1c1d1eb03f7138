"""`stop_strings` against transformers' criterion, with each kind of tokenizer."""

import functools
import random

import pytest
import tokenizers
import torch
import transformers
from eager_engine import tiny

from fusewright.generation.search.stop_strings import StopStrings

TEXT = "abcdef the café said: stop, stop!\n\nUser: naïve 日本語 <end> and then the end"


@functools.cache
def tokenizer_of(kind):
    """A tokenizer with so few tokens that some hold part of a character."""
    decoders, splitters = tokenizers.decoders, tokenizers.pre_tokenizers
    if kind == "byte_fallback":
        names = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefhnopst", "▁t", "he", "st"]
        merges = [("▁", "t"), ("h", "e"), ("s", "t")]
        model = tokenizers.models.BPE({name: at for at, name in enumerate(names)}, merges, byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = splitters.Metaspace()
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        is_bytes = kind == "byte_level"
        backend.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False) if is_bytes else splitters.Metaspace()
        backend.decoder = decoders.ByteLevel() if is_bytes else decoders.Metaspace()
        backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=50, show_progress=False))
    backend.add_special_tokens(["<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "metaspace"])
def test_a_text_stops_where_transformers_stops_it(kind):
    tokenizer, draw = tokenizer_of(kind), random.Random(0)
    tokens = tokenizer(TEXT)["input_ids"]
    tokens = [*tokens, len(tokenizer) + 3, *draw.choices(tokens, k=20)]
    for _ in range(25):
        strings = [TEXT[at : at + draw.randint(1, 7)] for at in draw.sample(range(len(TEXT)), 2)]
        own, criterion = StopStrings(strings, tokenizer), transformers.StopStringCriteria(tokenizer, strings)
        texts = [tokens[: at + 1] for at in range(len(tokens))]
        wanted = [criterion(torch.tensor([text]), None).item() for text in texts]
        assert [own.is_met(text[-own.reach :]) for text in texts] == wanted, strings
        assert any(wanted)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"eos_token_id": 40}])
def test_generate_ends_rows_at_stop_strings(settings):
    model, engine = tiny("gpt2")
    prompts = torch.tensor([[4, 8, 9], [6, 2, 3]])
    tokenizer = tokenizer_of("metaspace")
    unstopped = engine.generate(prompts, **settings)
    arguments = {"stop_strings": [tokenizer.decode(row[4:6]).strip() for row in unstopped], "tokenizer": tokenizer}
    got = engine.generate(prompts, **arguments, **settings)
    assert torch.equal(got, model.generate(prompts, **arguments, **settings))
    assert not torch.equal(got, unstopped)
