"""Programs so small that a call's overhead is most of its cost."""

import torch
from torch import nn

from benchmarks.zoo import Workload

WIDE_FEATURES, EMBEDDING, HIDDEN = 50, 32, 64


class Pointwise(nn.Module):
    def forward(self, x, y):
        return torch.relu(x * y + x)


class WideAndDeep(nn.Module):
    """Scores an item for a user from dense features and the pair's embeddings."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(WIDE_FEATURES))
        self.register_buffer("scale", torch.rand(WIDE_FEATURES))
        self.deep = nn.Sequential(nn.Linear(2 * EMBEDDING, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, EMBEDDING), nn.ReLU())
        self.score = nn.Linear(WIDE_FEATURES + 1 + EMBEDDING, 1)

    def forward(self, features, user, item):
        wide = ((features - self.mean) * self.scale).clamp(-10.0, 10.0)
        affinity = (user * item).sum(dim=1, keepdim=True)
        deep = self.deep(torch.cat([user, item], dim=1))
        return torch.sigmoid(self.score(torch.cat([wide, affinity, deep], dim=1)))


def _build(module_class, *shapes):
    # The weights must be the same on every run to match the cached ONNX file.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Workload(module_class().eval(), tuple(torch.randn(shape) for shape in shapes))


SMALL_PROGRAMS = {
    "small-pointwise": lambda: _build(Pointwise, (8, 8), (8, 8)),
    "small-wide-and-deep": lambda: _build(WideAndDeep, (1, WIDE_FEATURES), (1, EMBEDDING), (1, EMBEDDING)),
}
