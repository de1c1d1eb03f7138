"""Runs a sharded attention through ATen, for the devices and dtypes that have no generated kernels."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusewright.distributed.plan import Plan
from fusewright.ir.collective import Kind
from fusewright.runtime.collectives import InFlight

# Queries are taken a strip at a time, so that memory stays proportional to the length.
MOST_SCORES = 1 << 24


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_group(x: Tensor, key: Tensor) -> Tensor:
    """Groups query heads by the key head that they share: `[batch, shared head, head of its group, position, ...]`."""
    return torch.unflatten(_wide(x), 1, (key.size(1), x.size(1) // key.size(1)))


def _shift(logs: Tensor) -> Tensor:
    """What to subtract from scores. A row whose scores are all -inf then gets no weight, instead of NaN."""
    return logs.masked_fill(logs.isneginf(), 0)


class Portable:
    """The `Machine` that runs each operation through ATen at once."""

    def __init__(self, plan: Plan, results: list[Tensor]) -> None:
        self._plan = plan
        self._results = results

    def sizes(self, x: Tensor) -> Sequence[int]:
        return x.shape

    def narrow(self, x: Tensor, dim: int, start: int, count: int) -> Tensor:
        return x.narrow(dim, start, count)

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return x.permute(*dims)

    def zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))

    def results(self) -> list[Tensor]:
        return self._results

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def add(self, target: Tensor, source: Tensor) -> None:
        target.add_(source)

    def _strips(self, query: Tensor, key: Tensor, is_causal: bool) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yields, for each strip of grouped queries, its rows, the keys that it may see, and its scores."""
        height = max(MOST_SCORES // max(query.shape[:3].numel() * key.size(2), 1), 1)
        for first in range(0, query.size(3), height):
            rows = slice(first, first + height)
            columns = slice(first + height if is_causal else None)
            scores = torch.einsum("bhgqd,bhkd->bhgqk", query[:, :, :, rows], key[:, :, columns]) * self._plan.scale
            if is_causal:
                scores.masked_fill_(scores.new_ones(scores.shape[3:], dtype=torch.bool).triu_(first + 1), -torch.inf)
            yield rows, columns, scores

    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> list[Tensor]:
        query, key, value = _by_group(query, key), _wide(key), _wide(value)
        result = query.new_empty(*query.shape[:4], value.size(3))
        logs = query.new_empty(query.shape[:4])
        for rows, columns, scores in self._strips(query, key, is_causal):
            logs[:, :, :, rows] = scores.logsumexp(-1)
            weights = scores.softmax(-1).masked_fill_(logs[:, :, :, rows, None].isneginf(), 0)
            result[:, :, :, rows] = torch.einsum("bhgqk,bhkd->bhgqd", weights, value[:, :, columns])
        return [result.flatten(1, 2), logs.flatten(1, 2)]

    def attend_backward(
        self, query: Tensor, key: Tensor, value: Tensor, saved: Sequence[Tensor], is_causal: bool
    ) -> list[Tensor]:
        query, grad, result, logs = (_by_group(x, key) for x in (query, *saved))
        key, value = _wide(key), _wide(value)
        grad_query, grad_key, grad_value = map(self.zeros, (query, key, value))
        mean_grad = (grad * result).sum(-1, keepdim=True)
        for rows, columns, scores in self._strips(query, key, is_causal):
            weights = scores.sub_(_shift(logs[:, :, :, rows, None])).exp_()
            grads = grad[:, :, :, rows]
            grad_value[:, :, columns] += torch.einsum("bhgqk,bhgqd->bhkd", weights, grads)
            grad_scores = torch.einsum("bhgqd,bhkd->bhgqk", grads, value[:, :, columns])
            grad_scores.sub_(mean_grad[:, :, :, rows]).mul_(weights).mul_(self._plan.scale)
            grad_query[:, :, :, rows] = torch.einsum("bhgqk,bhkd->bhgqd", grad_scores, key[:, :, columns])
            grad_key[:, :, columns] += torch.einsum("bhgqk,bhgqd->bhkd", grad_scores, query[:, :, :, rows])
        return [grad_query.flatten(1, 2), grad_key, grad_value]

    def merge(self, total: Sequence[Tensor], part: Sequence[Tensor]) -> None:
        result, logs = total
        new_result, new_logs = part
        result.lerp_(new_result, torch.sigmoid(new_logs - logs).masked_fill_(new_logs.isneginf(), 0).unsqueeze(-1))
        logs.copy_(torch.logaddexp(logs, new_logs))

    def start(self, kind: Kind, sources: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        plan = self._plan
        sent = [x.contiguous() for x in sources]
        targets = [x.new_empty(plan.received_sizes(kind, x.shape)) for x in sent]
        in_flight = InFlight(plan.collective(kind), sent, targets)

        def arrival() -> list[Tensor]:
            in_flight.wait()
            sent.clear()
            return targets

        return arrival

    def repeat(self, count: int) -> Iterator[None]:
        return itertools.repeat(None, count)

    def iterations(self, count: int) -> Iterator[int]:
        return iter(range(count))
