"""A Program takes a branch on whether data left a tensor empty only if the long way gives the branch's answer."""

import builtins

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import fusewright
from fusewright.support.errors import CaptureError


def returns_nothing(x):
    rows = x[x[:, 0] > 0]
    if len(rows) == 0:
        return x.new_zeros(0, 3), x.sum()
    scaled = rows / rows.max() - rows.min()
    return scaled[scaled[:, 1] < 1][:2], x.sum()


def skips_rows(x):
    found = [x.new_zeros(0)]
    for row in x[:2]:
        if not row[row > 0].numel():
            continue
        found.append(row[row > 0].softmax(0))
    return torch.cat(found)


def asks_twice(x):
    rows = x[x[:, 0] > 0]
    if rows.shape[0] > 0:
        rows = rows.reshape(rows.shape[0], -1) * 2
    if rows.shape[0]:
        rows = rows + len(rows)
    return rows


def skips_an_update(x):
    result = x.clone()
    (places,) = torch.where(x[:, 0] > 0)
    if places.numel() == 0:
        return result
    chosen = x[places]
    chosen[:, 0] += 1
    return result


def asks_of_masks(x):
    first, second = x[0] > 0, x[1] > 0
    return x[0, first] * 2 if first.any() else x[0, :0], x[1, :0] if second.sum() < 1 else x[1, second]


def normalises(x):
    rows = x[x[:, 0] > 0]
    return torch.nn.functional.batch_norm(rows, x[0], x[1].abs(), bias=x[2], eps=0.1)


def counts(x):
    return x.new_ones(len(x[x > 0]))


@pytest.mark.parametrize(
    "model", [returns_nothing, skips_rows, asks_twice, skips_an_update, asks_of_masks, normalises, counts]
)
def test_a_shortcut_is_taken(model):
    length = builtins.len
    x = torch.rand(4, 3) + 0.1
    program = fusewright.compile(model, (x,))
    assert builtins.len is length
    for signs in ([1, 1, 1, 1], [-1, -1, -1, -1], [-1, 1, -1, -1], [1, -1, 1, -1]):
        signed = x * torch.tensor(signs)[:, None]
        assert_close(program(signed), model(signed))


def test_a_shortcut_with_dynamic_sizes():
    program = fusewright.compile(returns_nothing, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("rows")},))
    for x in (torch.randn(9, 3), -torch.ones(5, 3), torch.ones(1, 3), torch.ones(0, 3)):
        assert_close(program(x), returns_nothing(x))


def _unless_empty(x, if_empty, otherwise):
    rows = x[x[:, 0] > 0]
    return if_empty(x) if rows.numel() == 0 else otherwise(x, rows)


def _written(x, row):
    pair = x.new_zeros(3), x.new_zeros(3)
    pair[row][0] = 1
    return pair


@pytest.mark.parametrize(
    ("if_empty", "otherwise", "reason"),
    [
        (lambda x: x.new_zeros(1, 3), lambda x, rows: rows, "different results"),
        (lambda x: x.new_zeros(0, 4), lambda x, rows: rows, "different results"),
        (lambda x: x.new_zeros(0, 3).long(), lambda x, rows: rows, "different results"),
        (lambda x: None, lambda x, rows: rows, "different results"),
        (lambda x: x + 1, lambda x, rows: x + 2, "different results"),
        (lambda x: x.new_zeros(()), lambda x, rows: rows.mean(), "different results"),
        (lambda x: x.new_zeros(()), lambda x, rows: rows.max(), "different results"),
        (lambda x: x[:0], lambda x, rows: x[x[:, 1] > 0], "different results"),
        (lambda x: x[:0], lambda x, rows: (x.add_(1), rows)[1], "different results"),
        (lambda x: x[:0], lambda x, rows: rows + torch.rand(3), "different results"),
        (lambda x: _written(x, 0), lambda x, rows: _written(x, 1), "different results"),
        (lambda x: x[:0], lambda x, rows: rows - rows[0], "needs an element"),
        (lambda x: x[:0], lambda x, rows: rows - rows.amax(0), "needs an element"),
        (lambda x: 1 / 0, lambda x, rows: rows, "ZeroDivisionError"),
    ],
)
def test_any_other_branch_is_refused(if_empty, otherwise, reason):
    with pytest.raises(CaptureError, match=f"test_early_exits.py:.*whether a tensor is empty.*{reason}"):
        fusewright.compile(lambda x: _unless_empty(x, if_empty, otherwise), (torch.randn(4, 3),))


def test_a_branch_that_differs_only_where_two_tensors_are_empty_is_refused():
    def model(x):
        first, second = (row[row > 0] for row in x)
        return first if len(first) or len(second) else x[0]

    with pytest.raises(CaptureError, match="different results"):
        fusewright.compile(model, (torch.randn(2, 3),))


def asks_of_a_mask_that_has_changed(x):
    mask = x > 0
    was_any = mask.any()
    mask.logical_not_()
    return x[mask] if was_any else x[:0]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if len(x[x > 0]) > 1 else -x,
        lambda x: x if (x > 0).sum() > 1 else -x,
        asks_of_a_mask_that_has_changed,
    ],
)
def test_any_other_question_has_no_answer(model):
    with pytest.raises(CaptureError, match="control flow depends on a tensor's values"):
        fusewright.compile(model, (torch.randn(4),))
