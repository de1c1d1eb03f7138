"""The architectures of transformers, as their users call them."""

import pytest
import torch
import transformers
from padded import BATCH, LENGTH, WORDS, Rewritten, masks, mean, odd_masks, words
from torch import nn

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
LLAMA = SIZES | {"num_key_value_heads": 2}
ENCODERS = {
    "bert": SIZES | NO_DROPOUT,
    "mpnet": SIZES | NO_DROPOUT,
    "deberta-v2": SIZES | NO_DROPOUT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": SIZES | TOKENS | {"local_attention": 4, "global_attn_every_n_layers": 2},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4, "dropout_rate": 0},
    "llama": LLAMA | {"use_cache": False},
}


class Called(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *args):
        return self.call(self.model, *args)


def model_of(name, kind, settings):
    return kind.from_config(transformers.AutoConfig.for_model(name, vocab_size=WORDS, **settings))


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_an_encoder_skips_its_padding(name):
    kind = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    model = Called(model_of(name, kind, ENCODERS[name]), lambda model, ids, mask: mean(model(ids, mask)[0], mask))
    compiled = Rewritten(model.eval())
    full = compiled.work(words(), odd_masks()["full"])
    # DeBERTa also projects its relative positions, which are no tokens.
    wanted = pytest.approx(0.5, abs=0.4 * (name == "deberta-v2"))
    assert compiled.work(words(), masks()["right"]) / full == wanted
    for mask in (masks()["left"], odd_masks()["one empty"]):
        assert compiled.work(words(), mask) < full


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("is_loss_inside", [True, False])
def test_fine_tuning_skips_padding_and_prompts(attention, is_loss_inside):
    llama = model_of("llama", transformers.AutoModelForCausalLM, LLAMA | {"attn_implementation": attention})
    compiled = Rewritten(Called(llama, lambda model, ids, mask, labels: model(ids, mask, labels=labels).loss))
    if not is_loss_inside:  # the logits and the cache are then results of the graph
        inner = compiled.compile(llama)
        compiled.call = lambda ids, mask, labels: inner(ids, mask, labels=labels).loss
    mask = masks()["right"]
    labels = words().masked_fill((mask == 0) | (torch.arange(LENGTH).expand(BATCH, -1) < 2), -100)
    assert compiled.share_of_work(words(), mask, labels) < (0.42 if is_loss_inside else 0.62)
