"""Small encoders, their masks, and a count of the work that a rewritten graph does."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fusewright.capture.dynamo.backend import Compiled, capture
from fusewright.demand import NOTES, skip_unread_rows

WIDTH, HEADS, WORDS = 16, 2, 23
BATCH, LENGTH = 6, 12


def masks(batch=BATCH, length=LENGTH):
    """Each keeps half of its tokens, and some of each sequence."""
    lengths = torch.tensor([length // 4, length - length // 4] * (batch // 2))
    right = (torch.arange(length) < lengths[:, None]).long()
    order = torch.rand(batch, length, generator=torch.Generator().manual_seed(1)).argsort(1)
    return {"right": right, "left": right.flip(1), "scattered": right.gather(1, order)}


def odd_masks():
    right = masks()["right"]
    return {
        "full": torch.ones_like(right),
        "empty": right * 0,
        "one empty": right * (torch.arange(BATCH) != 2)[:, None],
    }


def words(batch=BATCH, length=LENGTH):
    return torch.randint(WORDS, (batch, length), generator=torch.Generator().manual_seed(2))


def by_name(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())


def causal(q, k, v, mask):
    earlier = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool() & earlier)


def written_out(hide):
    return lambda q, k, v, mask: hide(q @ k.mT / math.sqrt(q.shape[-1]), mask[:, None, None]).softmax(-1) @ v


def filled(value):
    return written_out(lambda scores, mask: scores.masked_fill(mask == 0, value))


def added(value):
    return written_out(lambda scores, mask: scores + (1.0 - mask) * value)


def _distances(scores):
    places = torch.arange(scores.shape[-1])
    return (places - places[:, None]).abs() * torch.arange(1, HEADS + 1)[:, None, None] / -4


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "by name": by_name,
    "causal": causal,
    "filled with -inf": filled(-math.inf),
    "filled with -1e9": filled(-1e9),
    "the lowest float added": added(LOWEST),
    "-10000 added": added(-1e4),
    "position bias": written_out(lambda scores, mask: scores + _distances(scores) + (1.0 - mask) * LOWEST),
    "position bias and -10000": written_out(lambda scores, mask: scores + _distances(scores) / 3 + (1.0 - mask) * -1e4),
    "capped scores": written_out(lambda scores, mask: (scores.tanh() * 5).masked_fill(mask == 0, LOWEST)),
    "subtracted": written_out(lambda scores, mask: scores - 1e9 * (1.0 - mask)),
    "integers added": written_out(lambda scores, mask: scores + (1 - mask) * -10000),
    "scaled later": written_out(lambda scores, mask: scores.masked_fill(mask == 0, LOWEST) / 4),
    "chosen": written_out(lambda scores, mask: torch.where(mask.bool(), scores, torch.full_like(scores, -math.inf))),
    "pairs masked": written_out(lambda scores, mask: scores.masked_fill(mask * mask.mT == 0, LOWEST)),
}


def mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


POOLINGS = {
    "mean": mean,
    "maximum": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "product": lambda x, mask: torch.einsum("btd,bt->bd", x, mask.float()),
    "repeated": lambda x, mask: (x * mask[..., None].repeat(1, 1, WIDTH)).sum(1),
    "infinity added": lambda x, mask: (x + torch.where(mask.bool(), 0, -math.inf)[..., None]).amax(1),
    "assigned": lambda x, mask: x.index_put([mask == 0], torch.tensor(-1e9)).amax(1),
    "scored": lambda x, mask: F.cross_entropy(x.mT, mask, reduction="none") * mask,
    "masked": lambda x, mask: x * mask[..., None],
    "selected": lambda x, mask: torch.where(mask[..., None].bool(), x, 1.0),
    "weighted": lambda x, mask: (x[..., :1].masked_fill(mask[..., None] == 0, -math.inf).softmax(1) * x).sum(1),
}


class Layer(nn.Module):
    def __init__(self, attend, width):
        super().__init__()
        self.attend = attend
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.feed = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x, mask):
        q, k, v = self.project(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


class Encoder(nn.Module):
    def __init__(self, attend=by_name, pool=mean, width=WIDTH):
        super().__init__()
        self.pool = pool
        self.embed = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(Layer(attend, width) for _ in range(2))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask)
        return self.pool(x, mask)


def _counted(call):
    """The result, and the operations in products with weights."""
    with FlopCounterMode(display=False) as counter:
        result = call()
    counts = counter.get_flop_counts().get("Global", {})
    return result, sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


def with_gradients(call, model, *args):
    result = call(*args)
    slopes = torch.linspace(1, 2, result.numel()).view(result.shape)
    return result, *(torch.autograd.grad(result, list(model.parameters()), slopes) if result.requires_grad else ())


class Rewritten:
    """A model as Fusewright traces and rewrites it, run through ATen so that its work can be counted."""

    def __init__(self, model, *, dynamic=False):
        self._model = model
        self._dynamic = dynamic
        self._work = 0
        self.call = self.compile(model)

    def compile(self, model):
        return torch.compile(model, backend=lambda *given: capture(*given, self._rewrite), dynamic=self._dynamic)

    def _rewrite(self, graph, *_):
        graph = graph if NOTES in graph.meta else skip_unread_rows(graph).module

        def run(inputs):
            results, work = _counted(lambda: graph.forward(*inputs))
            self._work += work
            return results

        return Compiled(run)

    def work(self, *args):
        """Also checks the call against eager."""
        self._work = 0
        got, wanted = (with_gradients(call, self._model, *args) for call in (self.call, self._model))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
        return self._work

    def share_of_work(self, *args):
        return self.work(*args) / _counted(lambda: with_gradients(self._model, self._model, *args))[1]
