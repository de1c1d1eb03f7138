"""A result that is a view of a mutated input holds the same elements as in eager, however the input lies."""

import pytest
import torch

import fusewright

UPDATES = {
    "whole": lambda x: x.mul_(2),
    "part": lambda x: x[1:, -3:].mul_(2),
    "copy": lambda x: x.copy_(x.flip(0)),
}
LAYOUTS = {"offset": lambda x: x[1:], "gaps": lambda x: x[1:, 1:6], "transposed": lambda x: x[1:].t()}


def views(x):
    return x.chunk(3)[-1], x[2 : x.shape[0] - 1, 1:], x[:3].unbind()[1], x.t().expand(2, *x.t().shape)[1, 1:]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("update", UPDATES)
def test_views_with_symbolic_sizes(update, layout):
    def fn(x):
        UPDATES[update](x)
        return views(x)

    compiled = torch.compile(fn, backend="fusewright", dynamic=True, fullgraph=True)
    for rows in (10, 13):
        ours, eagers = (torch.arange(rows * 8.0).view(rows, 8) for _ in range(2))
        got, wanted = compiled(LAYOUTS[layout](ours)), fn(LAYOUTS[layout](eagers))
        torch.testing.assert_close((ours, got), (eagers, wanted))
        assert [each.storage_offset() for each in got] == [each.storage_offset() for each in wanted]


def test_gradients_through_such_a_view():
    def fn(x, weight):
        x.mul_(weight)
        return x[2 : x.shape[0] - 1, 1:], x.sum(0)

    leaves, found = [torch.randn(10, 8, requires_grad=True), torch.randn(5, requires_grad=True)], []
    for each in (torch.compile(fn, backend="fusewright", dynamic=True), fn):
        results = each((leaves[0] * 1)[1:, 1:6], leaves[1])
        found.append((results, torch.autograd.grad(sum(result.square().sum() for result in results), leaves)))
    torch.testing.assert_close(*found)


def test_returning_part_of_a_cache_does_not_copy_it():
    def fn(cache, key):
        cache[:, 5] = key
        return cache[:, :6]

    cache = torch.zeros(4, 64, 8)
    report = fusewright.explain(fn, cache, torch.ones(4, 8))
    assert "own storage" not in report.host_ir and report.arena_bytes < cache.nbytes // 8
