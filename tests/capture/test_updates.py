"""Updates in place that PyTorch's tracing gets wrong by itself."""

import zipfile

import pytest
import torch
import torch.nn.functional as F
from frontend_checks import compiled
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import fusewright


@torch.library.custom_op("updates::count", mutates_args=["x"])
def count(x: torch.Tensor) -> None:
    x.add_(torch.arange(1.0, x.numel() + 1).view(x.shape))


@torch.library.custom_op("updates::scale", mutates_args=["parts", "last"])
def scale(parts: list[torch.Tensor], last: torch.Tensor | None) -> None:
    for factor, part in enumerate([*parts, *([] if last is None else [last])], 2):
        part.mul_(factor)


def of_an_intermediate(x):
    y = x + 1
    count(y[1:, 1])
    x.copy_(y)


UPDATES = {
    "whole": count,
    "rows": lambda x: count(x[1:3]),
    "columns": lambda x: count(x[:, 1:3]),
    "a transposed corner": lambda x: count(x[1:, 2:].T),
    "twice": lambda x: (count(x[1]), count(x[:, 1])),
    "views that overlap": lambda x: scale([x[:2], x[1:3]], x[:, 0]),
    "an intermediate": of_an_intermediate,
}


@pytest.mark.parametrize("route", ["static", "dynamic", "inference", "archive"])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_custom_op_updates_a_view_of_an_input_at_any_offset(update, route, tmp_path):
    def function(x):
        update(x)
        return x * 1

    def at(offset):
        memory = torch.arange(40.0)
        return memory, memory[offset : offset + 20].view(4, 5)

    if route == "archive":
        fusewright.compile(function, (at(5)[1],)).save(tmp_path / "model.fw")
        assert "code/plan.json" in zipfile.ZipFile(tmp_path / "model.fw").namelist()
        fast = fusewright.load(tmp_path / "model.fw")
    else:
        fast = compiled(function, fullgraph=True, dynamic=route == "dynamic")
    # Dynamo does not guard the offset, so one graph meets them all.
    for offset in (5, 0, 7, 10):
        with torch.inference_mode(route == "inference"):
            (ours, x), (eagers, y) = at(offset), at(offset)
            assert_close((fast(x), ours), (function(y), eagers))


DROPOUTS = {
    "evaluating": lambda x: F.dropout(x, 0.5, training=False),
    "of nothing": lambda x: F.dropout(x, 0.0),
    "by channel": lambda x: F.dropout1d(x, 0.5, training=False),
    "alpha": lambda x: F.alpha_dropout(x, 0.5),
    "alpha by channel": lambda x: F.feature_alpha_dropout(x, 0.5),
}


@pytest.mark.parametrize("route", ["backend", "program"])
@pytest.mark.parametrize("dropout", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_that_drops_nothing_returns_its_input(dropout, route):
    def function(x):
        y = x * 2
        dropout(y).add_(1)
        dropout(x).neg_()
        return y

    ours, eagers = torch.ones(2, 3, 4), torch.ones(2, 3, 4)
    fast = compiled(function) if route == "backend" else fusewright.compile(function, (ours.clone(),))
    assert_close((fast(ours), ours), (function(eagers), eagers))


FOREACH = {
    "a swap": lambda a, b: torch._foreach_copy_([a, b], [b, a]),
    "a chain": lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
    "one tensor twice": lambda a, b: torch._foreach_mul_([a, a, b], [2.0, 3.0, 5.0]),
    "views": lambda a, b: torch._foreach_addcmul_([a[:2], a[1:]], [b[1:], b[:2]], [b[:2], b[:2]], [2.0, 3.0]),
    "a shared factor": lambda a, b: torch._foreach_mul_([a, b], a[0].clone()),
}


@pytest.mark.parametrize("route", ["backend", "program"])
@pytest.mark.parametrize("update", FOREACH.values(), ids=FOREACH)
def test_a_foreach_op_whose_lists_share_tensors_goes_in_order(update, route):
    def function(a, b):
        update(a, b)
        return a + b

    ours, eagers = ([torch.arange(2.0, 5), torch.arange(7.0, 10)] for _ in range(2))
    fast = compiled(function) if route == "backend" else fusewright.compile(function, [torch.ones(3), torch.ones(3)])
    assert_close((fast(*ours), ours), (function(*eagers), eagers))


@pytest.mark.parametrize("writes_the_subclass", [False, True])
def test_a_subclass_and_an_input_that_it_wraps_see_each_others_updates(writes_the_subclass):
    def function(x, pair):
        (pair if writes_the_subclass else x).add_(1)
        return x * 2, pair * 2

    fast = compiled(function)
    for is_shared in (False, True):
        results = []
        for each in (fast, function):
            x = torch.arange(3.0)
            doubled, pair = each(x, TwoTensor(x if is_shared else x.clone(), torch.zeros(3)))
            results.append((x, doubled, pair.a, pair.b))
        assert_close(*results)


@pytest.mark.parametrize("factorise", [torch.linalg.inv, torch.linalg.cholesky, lambda x: torch.linalg.solve(x, x)])
def test_linear_algebra_refuses_a_singular_matrix(factorise):
    with pytest.raises(RuntimeError, match=r"singular|positive-definite"):
        compiled(lambda x: factorise(x) + 1)(torch.zeros(3, 3))
