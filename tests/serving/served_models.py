"""Small models for the tests of the static runtime."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import nn
from torch.export import Dim

BATCH, LENGTH = Dim("batch", max=64), Dim("length", max=128)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclass
class Encoded:
    hidden: torch.Tensor
    extremes: Pair
    note: str | None = None


class Encoder(nn.Module):
    """Has tied weights, attention, a norm, a keyword argument and a structured result."""

    SHAPES = ({0: BATCH, 1: LENGTH}, {0: BATCH, 1: LENGTH})

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        hidden = self.head(self.norm(x + attended.transpose(1, 2).flatten(2)))
        return Encoded(hidden, Pair(hidden.amin(-1), hidden.amax(-1)))


def sentences(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) <= torch.arange(batch)[:, None]


class Decoder(nn.Module):
    """Keeps a cache and a position between calls, and returns a view of the cache."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(6, 8))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(self, x):
        self.cache.index_copy_(0, self.position, self.project(x))
        self.position += 1
        return (x @ self.cache.T).softmax(-1) @ self.cache, self.cache[:2]


class Listener(nn.Module):
    """A convolution and then attention, both of which PyTorch traces in another way at some sizes."""

    SHAPES = ({0: BATCH, 2: Dim("frames", min=1, max=128)},)

    def __init__(self):
        super().__init__()
        self.convolution, self.qkv = nn.Conv1d(2, 8, 3, padding=1), nn.Linear(8, 24)

    def forward(self, sound):
        x = self.convolution(sound).relu().transpose(1, 2)
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Tagger(nn.Module):
    FORMATS: ClassVar = {"embed.weight": "int8", "mix.weight": "int4", "tag.weight": "bfloat16"}

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.tag = nn.Embedding(30, 50), nn.Conv1d(50, 32, 3, padding=1), nn.Linear(32, 5)

    def forward(self, tokens):
        return self.tag(self.mix(self.embed(tokens).T).T)


def with_known_weights(model):
    """They depend on no generator, so a stored file can be checked against the model."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((torch.arange(weight.numel()) * 7 % 11 - 5).view_as(weight) / 16)
    return model


def assert_same(found, expected):
    if isinstance(expected, Encoded):
        assert (type(found), type(found.extremes), found.note) == (Encoded, Pair, None)
        found, expected = (found.hidden, found.extremes), (expected.hidden, expected.extremes)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Particular(nn.Module):
    """Its conditions on sizes need floats, a square root, a remainder and a branch at one row."""

    SHAPES = ({0: Dim.AUTO, 1: Dim.AUTO}, {0: 2 * Dim("half", max=64) + 1})

    def forward(self, x, y):
        side = torch.sym_int(torch.sym_sqrt(x.shape[1]))
        assert side * side == x.shape[1]
        assert torch.sym_int(x.shape[1] * 0.3) < 30
        assert x.shape[0] % 5 != 0
        return (x + x if x.shape[0] > 1 else x * 2).sum(1), y[1:].view(-1, 2)
