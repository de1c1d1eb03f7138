"""Tiny random models in folders, as the hub would give them."""

import json
import random
import string

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MAX_LENGTH = 24
_WORDS = ["the", "cat", "sat", "on", "mat", "query", "passage", "berlin"]
_PIECES = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase), *string.punctuation]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS, *_PIECES]
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def tokenizer(**options):
    vocabulary = {token: at for at, token in enumerate(VOCABULARY)}
    return transformers.BertTokenizer(vocab=vocabulary, **{"model_max_length": MAX_LENGTH, **options})


def saved(folder, name="BertModel", **settings):
    """A folder with the model of this class, and a tokenizer."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    usual = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 32, "initializer_range": 0.2, **SIZES}
    model_class(model_class.config_class(**usual | settings)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def sentence_model(folder, *layers, max_seq_length=MAX_LENGTH, **options):
    """A folder as sentence-transformers saves one, with these layers after the transformer."""
    transformer = modules.Transformer(saved(folder), max_seq_length=max_seq_length)
    SentenceTransformer(modules=[transformer, *layers], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


def edit_json(path, edit):
    edit(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def texts(count, seed=0, longest=30):
    """Of every length up to past the limit, with capitals, unknown characters and odd spaces."""
    rng = random.Random(seed)
    words = [*_WORDS, "Cat", "dog", "xy", "?", "東", "  ", "[SEP]"]
    return [" ".join(rng.choices(words, k=rng.randint(0, longest))) for _ in range(count)]
