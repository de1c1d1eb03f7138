"""Runs a search on a model of transformers, with no cache and no compile, and checks that it keeps to `reads.py`."""

import functools
import random

import torch
import transformers

from fusewright.generation.reads import Prompt
from fusewright.generation.search.call import facts_of, prepare
from fusewright.generation.search.settings import entries_of

WORDS = 41


class EagerEngine:
    """Has the `generate` of a Generator. `rounds` has the reads of the latest call."""

    def __init__(self, model, max_length=64, batch_size=3):
        config = model.config
        self.model = model
        self.rounds = []
        self.encoded = 0
        self.facts = {
            "max_length": max_length,
            "batch_size": batch_size,
            "vocabulary": config.vocab_size,
            "config": entries_of(model.generation_config),
            **facts_of(model),
        }
        if model.main_input_name == "input_features":
            self.facts["source"] = {"kind": "features", "shape": [config.num_mel_bins, 2 * config.max_source_positions]}
        elif config.is_encoder_decoder:
            self.facts["source"] = {"kind": "tokens", "max_length": max_length, "vocabulary": config.vocab_size}

    @torch.no_grad()
    def generate(self, inputs=None, attention_mask=None, **arguments):
        call = prepare(self.facts, inputs, attention_mask, arguments)
        search = call.search(call.streamer)
        draw = random.Random(0)
        self.rounds, self.encoded = [], 0
        texts, encodings, logits = [], {}, None
        while True:
            try:
                reads = search.send(logits)
            except StopIteration as stop:
                return stop.value
            assert reads
            self.rounds.append(reads)
            texts = [self._text(read, texts, draw) for read in reads]
            sources = {prompt.source for prompt, _ in texts} - {None}
            encodings = {each: encodings.get(each) or self._encode(each) for each in sources}
            logits = [self._logits(prompt, draft, encodings.get(prompt.source)) for prompt, draft in texts]

    def _text(self, read, texts, draw):
        """The text that a read asks for, and the part of its draft that is read."""
        if isinstance(read, Prompt):
            text, draft = read._replace(tokens=list(read.tokens), mask=list(read.mask or [True] * len(read.tokens))), []
        else:
            before, drafted = texts[read.text]
            assert read.tokens and read.accepted <= len(drafted)
            new = [*drafted[: read.accepted], *read.tokens]
            text = Prompt(before.tokens + new, before.mask + [True] * len(new), before.source)
            draft = list(read.draft)
        assert len(text.tokens) + len(draft) <= self.facts["max_length"]
        assert all(type(each) is int and 0 <= each < self.facts["vocabulary"] for each in text.tokens + draft)
        return text, draft[: draw.randint(0, len(draft))] if draw.random() < 0.2 else draft

    def _encode(self, source):
        self.encoded += 1
        masks = {} if source.mask is None else {"attention_mask": torch.tensor([source.mask]).long()}
        return {"encoder_outputs": self.model.get_encoder()(source.inputs[None], **masks), **masks}

    def _logits(self, text, draft, encoding):
        seen = [token for token, is_seen in zip(text.tokens, text.mask, strict=True) if is_seen]
        name = "input_ids" if encoding is None else "decoder_input_ids"
        result = self.model(**{name: torch.tensor([seen + draft])}, **encoding or {}, use_cache=False)
        logits = result.logits[0, len(seen) - 1 :].numpy()
        logits.flags.writeable = False
        return logits


@functools.cache
def tiny(kind):
    """A model with random weights, and an engine for it."""
    torch.manual_seed(0)
    shared = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": None, "tie_word_embeddings": False}
    if kind == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, n_positions=64, initializer_range=0.4, bos_token_id=2, **shared
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, initializer_factor=2.0, decoder_start_token_id=0, **shared)
        model = transformers.T5ForConditionalGeneration(config)
        model.lm_head.weight = torch.nn.Parameter(torch.randn(WORDS, 16) / 5)
    return model.eval(), EagerEngine(model)


def drawn_from(choices, draw):
    return {name: value for name, values in choices.items() if (value := draw.choice(values)) is not None}


class Stream:
    def __init__(self):
        self.parts = []

    def put(self, tokens):
        self.parts.append(tokens.tolist())

    def end(self):
        self.parts.append("end")
