"""Sizes that tracing takes, without a guard, not to be 1."""

import itertools
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from served_models import assert_same
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.capture.export import assumptions
from fusewright.capture.export.capture import capture
from fusewright.support.errors import ArgumentError

BOTH = ({0: Dim.AUTO, 1: Dim.AUTO},)
SIZES = list(itertools.product((1, 2, 3), repeat=2))


def scaled(x):
    v = x.squeeze(0)
    return v.sum() * v.shape[0]


def unpacks(x):
    _, _, _ = x.squeeze(0).shape
    return x * 2


def updates_its_argument(x):
    x.mul_(x.squeeze(0).dim())


def in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.squeeze(0)[..., 0].sum(), lambda x: x.sum(), (x,))


def first_is_one(rows, columns):
    return rows == 1


def any_is_one(rows, columns):
    return 1 in (rows, columns)


def both_are_one(rows, columns):
    return rows == columns == 1


def refusals(fn, example, shapes=BOTH):
    signature, found = capture(fn, (example,), {}, shapes).signature, {}
    for sizes in SIZES:
        try:
            signature.check([torch.ones(*sizes, 2)])
        except ArgumentError as error:
            found[sizes] = str(error)
    return found


WRONG = {
    "shape": (scaled, first_is_one),
    "size": (lambda x: x * torch.squeeze(input=x, dim=-3).size(1), first_is_one),
    "len": (lambda x: x * len(x.squeeze(0).shape), first_is_one),
    "stride": (lambda x: x * x.squeeze(0).stride(1), first_is_one),
    "every dimension": (lambda x: x * x.squeeze().ndim, any_is_one),
    "several dimensions": (lambda x: x * x.squeeze((0, 1)).dim(), any_is_one),
    "in place": (lambda x: x * x.clone().squeeze_(0).shape[1], first_is_one),
    "copy": (lambda x: x * torch.squeeze_copy(x, 0).dim(), first_is_one),
    "op": (lambda x: x * torch.ops.aten.squeeze.dim(x, 0).dim(), first_is_one),
    "a later value": (lambda x: x * (x.squeeze(0) + 1).dim(), first_is_one),
    "ellipsis": (lambda x: x.squeeze(0)[..., 0], first_is_one),
    "only both": (lambda x: x + 1 if x.squeeze().dim() == 1 else x - 1, both_are_one),
    "twice": (lambda x: x + 1 if x.squeeze(0).squeeze(0).dim() == 1 else x - 1, both_are_one),
    "only one": (lambda x: x + 1 if x.squeeze().dim() == 2 else x - 1, lambda *sizes: sizes.count(1) == 1),
    "product": (lambda x: x * x.flatten(0, 1).squeeze(0).dim(), both_are_one),
    "difference": (lambda x: x * x[1:].squeeze(0).dim(), lambda rows, _: rows == 2),
    "quotient": (lambda x: x * x[::2].squeeze(0).dim(), lambda rows, _: rows <= 2),
    "eager raises": (unpacks, first_is_one),
    "update": (updates_its_argument, first_is_one),
    "branch": (in_a_branch, first_is_one),
}


@pytest.mark.parametrize("name", WRONG)
def test_just_the_sizes_with_a_wrong_answer_are_refused(name):
    fn, is_wrong = WRONG[name]
    # Zeros, and two equal sizes, would each hide the difference.
    found = refusals(fn, torch.zeros(5, 2, 2))
    assert list(found) == [sizes for sizes in SIZES if is_wrong(*sizes)]
    assert all("There squeeze" in message for message in found.values())


def test_a_question_about_layout():
    found = refusals(lambda x: x + 1 if x[..., :1].is_contiguous() else x - 1, torch.zeros(5, 7, 2))
    assert list(found) == [(1, 1)]
    assert "is_contiguous" in found[1, 1]
    assert not refusals(lambda x: x.as_strided(x.shape, x.stride()) * 2, torch.zeros(5, 7, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.squeeze(0).flatten(1) * 2,
        lambda x: (v := x.squeeze()) * v.shape[-1],
        lambda x: (v := x.squeeze(0)).sum() / v.numel(),
    ],
    ids=["no read", "last size", "numel"],
)
def test_a_model_that_is_right_at_size_one_is_served_there(fn):
    program = fusewright.compile(fn, (torch.randn(5, 7, 2),), dynamic_shapes=BOTH)
    for x in (torch.randn(*sizes, 2) for sizes in SIZES):
        assert_same(program(x), fn(x))


def test_differences_that_have_another_cause_refuse_nothing():
    layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True).eval().requires_grad_(False)
    for fn in (
        lambda x: F.dropout(x).squeeze(0),
        lambda x: x.squeeze(0) + random.random(),
        lambda x: layer(x).squeeze(0),
    ):
        assert not refusals(fn, torch.randn(5, 7, 2))


def test_a_model_is_not_run_if_no_squeezed_size_can_be_one(monkeypatch):
    monkeypatch.setattr(assumptions, "agreement", None)
    assert not refusals(lambda x: x[..., :1].squeeze(-1), torch.ones(5, 7, 2))
    capture(scaled, (torch.ones(5, 7, 2),), {}, ({0: Dim("rows", min=2)},))


def test_state_that_keeps_a_traced_rank():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            before = x + self.count
            self.count += x.squeeze(0).dim()
            return before

    assert list(refusals(model := Counter(), torch.ones(5, 7, 2))) == [(1, 1), (1, 2), (1, 3)]
    assert model.count == 0


def test_indices_of_the_example_that_are_out_of_range_at_size_one():
    def fn(x, at):
        return x[at].sum() * x.squeeze(0).dim()

    model = capture(fn, (torch.ones(5, 2), torch.full((9,), 4)), {}, ({0: Dim.AUTO}, None))
    with pytest.raises(ArgumentError, match="squeeze"):
        model.signature.check([torch.ones(1, 2), torch.zeros(9, dtype=torch.int64)])


def test_the_refusal_names_its_cause_wherever_the_program_goes(tmp_path):
    program = fusewright.compile(scaled, (torch.randn(5, 7, 2),), dynamic_shapes=({0: Dim("batch"), 1: Dim.AUTO},))
    program.save(path := tmp_path / "scaled.fw")
    line = scaled.__code__.co_firstlineno + 1
    message = rf"batch != 1, but got batch = 1 \(size 0 of x\)\. There squeeze at .*test_assumptions.py:{line} drops"
    copies = fusewright.load(path), fusewright.load(path, recompile=True), pickle.loads(pickle.dumps(program))
    for each in (program, *copies):
        for x in (torch.randn(*sizes, 2) for sizes in [(2, 1), (0, 3), (9, 4)]):
            assert_same(each(x), scaled(x))
        with pytest.raises(fusewright.FusewrightError, match=message):
            each(torch.randn(1, 7, 2))
        assert each._instance.executables.first.checks_arguments


def test_a_size_from_data_gets_a_warning():
    with pytest.warns(UserWarning, match=r"squeeze at .*test_assumptions.py:\d+ meets a size that depends") as caught:
        fusewright.compile(lambda x: x.nonzero().squeeze(), (torch.ones(3),))
    assert [each.filename for each in caught if "squeeze" in str(each.message)] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "squeeze")
        capture(lambda x: x.nonzero().squeeze(1), (torch.ones(3),), {}, None)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_trials_make_up_arguments_of_any_kind(dtype):
    def fn(x, other, scalar, count, mode):
        return x.squeeze(0).dim() * scalar + other.to(torch.complex64).sum() + count

    args = torch.ones(4, 2, requires_grad=True), torch.ones(4).to(dtype), torch.tensor(2), 3, "fixed"
    with torch.inference_mode():
        model = capture(fn, args, {}, ({0: Dim.AUTO}, {0: Dim.AUTO}, None, Dim.DYNAMIC, None))
    assert len(model.signature.reasons) == 1
