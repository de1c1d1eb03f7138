"""Sizes that a trace takes not to be 0 or 1 run on a graph that the model's own Python gave for them."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from served_models import assert_same
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.capture.export import cases
from fusewright.capture.export.capture import capture
from fusewright.program.unfused import run_unfused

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


OBSERVING = {
    "shape": scaled,
    "size": lambda x: x * torch.squeeze(input=x, dim=-3).size(1),
    "len": lambda x: x * len(x.squeeze(0).shape),
    "stride": lambda x: x * x.squeeze(0).stride(1),
    "every dimension": lambda x: x * x.squeeze().ndim,
    "several dimensions": lambda x: x * x.squeeze((0, 1)).dim(),
    "in place": lambda x: x * x.clone().squeeze_(0).shape[1],
    "copy": lambda x: x * torch.squeeze_copy(x, 0).dim(),
    "op": lambda x: x * torch.ops.aten.squeeze.dim(x, 0).dim(),
    "a later value": lambda x: x * (x.squeeze(0) + 1).dim(),
    "ellipsis": lambda x: x.squeeze(0)[..., 0],
    "only both": lambda x: x + 1 if x.squeeze().dim() == 1 else x - 1,
    "twice": lambda x: x + 1 if x.squeeze(0).squeeze(0).dim() == 1 else x - 1,
    "only one": lambda x: x + 1 if x.squeeze().dim() == 2 else x - 1,
    "product": lambda x: x * x.flatten(0, 1).squeeze(0).dim(),
    "difference": lambda x: x * x[1:].squeeze(0).dim(),
    "quotient": lambda x: x * x[::2].squeeze(0).dim(),
    "update": updates_its_argument,
    "branch": in_a_branch,
    "rank in a branch": lambda x: torch.cond(x.sum() < 99, lambda x: x * x.squeeze(0).dim(), lambda x: x * 1, (x,)),
    "static size in a branch": lambda x: torch.cond(
        x.sum() < 99, lambda x: x * x.squeeze(2).dim(), lambda x: x * 1, (x[..., :1].clone(),)
    ),
    "layout": lambda x: x + 1 if x[..., :1].is_contiguous() else x - 1,
    "strides handed on": lambda x: x.as_strided(x.shape, x.stride()) * 2,
    "no read": lambda x: x.squeeze(0).flatten(1) * 2,
    "numel": lambda x: (v := x.squeeze(0)).sum() / v.numel(),
    "greater": lambda x: x.cumsum(0) if x.shape[0] > 1 else -x,
    "equal": lambda x: x + 1 if x.shape[1] == 1 else x * 3,
    "nested": lambda x: (x + 1 if x.shape[1] > 1 else x + 2) if x.shape[0] == 1 else x * 3,
    "all elements": lambda x: x + 1 if x[..., 0].numel() == 1 else x * 3,
    "one less": lambda x: x + 1 if x.shape[0] - 1 > 1 else x * 3,
    "literals": lambda x: x * torch.tensor([1.0, 2.0] if x.shape[0] > 1 else [3.0, 4.0]),
    "None or a tensor": lambda x: (x * 2, x.sum() if x.shape[0] > 1 else None),
}
NAMED = ({0: Dim("rows"), 1: Dim("columns", max=9)},)


@pytest.mark.parametrize("name", OBSERVING)
def test_each_size_gets_eagers_answer(name):
    fn = OBSERVING[name]
    # Zeros, and two equal sizes, would each hide the difference from a trial.
    model = capture(fn, (torch.zeros(5, 2, 2),), {}, BOTH)
    for x in (torch.randn(*sizes, 2) for sizes in SIZES):
        expected = fn(own := x.clone())
        assert_same(run_unfused(model, [x], {}), list(expected) if isinstance(expected, tuple) else [expected])
        assert_same(x, own)


@pytest.mark.parametrize("shapes", [BOTH, NAMED], ids=["auto", "named"])
@pytest.mark.parametrize("name", ["shape", "only one", "quotient", "nested", "literals", "None or a tensor"])
def test_versions_are_compiled_and_stored_for_each_graph(name, shapes, tmp_path):
    fn = OBSERVING[name]
    program = fusewright.compile(fn, (torch.zeros(5, 4, 2),), dynamic_shapes=shapes)
    program.save(path := tmp_path / "model.fw")
    for each in (program, fusewright.load(path), fusewright.load(path, recompile=True)):
        for x in (torch.randn(*sizes, 2) for sizes in SIZES):
            assert_same(each(x), fn(x))
        assert each._instance.executables.gap.reason is None


class Masked(nn.Module):
    """One row takes a path with a layer of its own, and ignores the mask."""

    def __init__(self):
        super().__init__()
        self.many, self.one = nn.Linear(128, 64), nn.Linear(128, 64)
        self.register_buffer("single_rows", torch.zeros(()))

    def forward(self, x, mask):
        if x.shape[0] > 1:
            return self.many(x * mask) + self.single_rows
        self.single_rows += 1
        return self.one(x)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_path_for_one_row_has_its_own_weights_and_state(quantize):
    model, rows = Masked(), {0: Dim("rows", min=1)}
    example = torch.randn(4, 128), torch.ones(4, 128).long()
    program = fusewright.compile(model, example, dynamic_shapes=(rows, rows), quantize=quantize)
    assert model.single_rows == 0
    for count in (3, 1, 1, 2):
        call = torch.randn(count, 128), torch.randint(2, (count, 128))
        torch.testing.assert_close(program(*call), model(*call), rtol=0, atol=0.05 if quantize else 1e-5)


def test_a_trace_that_gives_the_same_graph_adds_no_version():
    def attend(x):
        q = x[:, : x.shape[1]].contiguous().view(x.shape[0], 1, x.shape[1], 8)
        return F.scaled_dot_product_attention(q, q, q, is_causal=x.shape[1] > 1 and x.shape[0] != 1 and False)

    shapes = ({0: Dim("batch", min=1), 1: Dim("length", min=1)},)
    instance = fusewright.compile(attend, (torch.randn(3, 5, 8),), dynamic_shapes=shapes)._instance
    assert len(instance.model.cases) == 1
    assert instance.executables.first.checks_arguments
    if torch.__version__ >= (2, 13):  # PyTorch 2.11 traces a batch of one in another way
        assert len(instance.executables.versions) == 1


def test_a_model_is_traced_once_if_no_size_that_it_asks_about_can_be_one(monkeypatch):
    monkeypatch.setattr(cases, "export", None)
    capture(lambda x: x[..., :1].squeeze(-1), (torch.ones(5, 7, 2),), {}, BOTH)
    capture(scaled, (torch.ones(5, 7, 2),), {}, ({0: Dim("rows", min=2)},))


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim("rows")], ids=["auto", "named"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.amax(0) if x.shape[0] else x.new_full((3,), -1.0),
        lambda x: x.mean() if x.numel() > 0 else x.sum(),
        lambda x: x.sum(0) / max(x.shape[0], 1),
        lambda x: x.sum(0) + (x.shape == (0, 3)),
        lambda x: torch.cond(x.sum() < 99, lambda x: x.sum(0) + (1 if x.shape[0] > 0 else 2), lambda x: x.sum(0), (x,)),
        lambda x: torch.ones(x[:1].shape),
        lambda x: x.sum(0) + x[-1:].shape[0] + x.diff(dim=0).size(0),
        lambda x: x.sum(0) + abs(x.shape[0] - 1),
    ],
    ids=["truth", "numel", "max", "shape", "branch", "first row", "parts", "abs"],
)
def test_no_rows(fn, dim):
    program = fusewright.compile(fn, (torch.ones(4, 3),), dynamic_shapes=({0: dim},))
    for x in (torch.randn(rows, 3) for rows in (0, 1, 2)):
        assert_same(program(x), fn(x))


def test_a_model_that_is_exported_only_in_the_usual_way():
    def fn(x):
        if torch.fx.experimental.symbolic_shapes.config.backed_size_oblivious and isinstance(x.shape[0], torch.SymInt):
            raise RuntimeError("not this way")
        return x + 1 if x.shape[0] > 1 else x - 1

    program = fusewright.compile(fn, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("rows")},))
    for x in (torch.randn(rows, 3) for rows in (0, 1, 2)):
        assert_same(program(x), fn(x))


def test_an_example_of_one_row():
    program = fusewright.compile(scaled, (torch.ones(1, 3),), dynamic_shapes=({0: Dim.AUTO},))
    assert_same(program(x := torch.randn(1, 3)), scaled(x))


def changes_its_results(x):
    return (x * 2, x.sum()) if x.shape[0] > 1 else x * 2


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (
            unpacks,
            r"There squeeze at .*test_sizes_of_one.py:\d+ has another answer, and tracing fails there \(ValueError",
        ),
        (changes_its_results, "needs another graph, and .*its results nest in another way"),
    ],
)
def test_what_is_left_is_refused_by_name_wherever_the_program_goes(fn, cause, tmp_path):
    program = fusewright.compile(fn, (torch.randn(5, 7, 2),), dynamic_shapes=({0: Dim("batch"), 1: Dim.AUTO},))
    program.save(path := tmp_path / "model.fw")
    copies = fusewright.load(path), fusewright.load(path, recompile=True), pickle.loads(pickle.dumps(program))
    for each in (program, *copies):
        for x in (torch.randn(*sizes, 2) for sizes in [(2, 1), (9, 4)]):
            assert_same(each(x), fn(x))
        with pytest.raises(fusewright.FusewrightError, match=rf"but got batch = 1 \(size 0 of x\)\. .*{cause}"):
            each(torch.randn(1, 7, 2))
        assert each._instance.executables.first.checks_arguments


def test_past_the_limit_of_traces_sizes_are_refused(monkeypatch):
    monkeypatch.setattr(cases, "MOST_FURTHER_TRACES", 4)
    fn = OBSERVING["every dimension"]
    program = fusewright.compile(fn, (torch.randn(5, 7, 2),), dynamic_shapes=(dict.fromkeys(range(3), Dim.AUTO),))
    for x in (torch.randn(1, 3, 2), torch.randn(2, 3, 1), torch.randn(1, 1, 1)):
        assert_same(program(x), fn(x))
    with pytest.raises(fusewright.FusewrightError, match="limit of 4 further traces"):
        program(torch.randn(1, 1, 2))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_further_traces_take_arguments_of_any_kind(dtype):
    def fn(x, other, scalar, *, mode, count):
        return x.squeeze(0).dim() * scalar + other["a"].to(torch.complex64).sum() + (count if count > 1 else 7)

    args = torch.ones(4, 2, requires_grad=True), {"a": torch.ones(4).to(dtype)}, torch.tensor(2)
    shapes = {"x": {0: Dim.AUTO}, "other": {"a": {0: Dim.AUTO}}, "scalar": None, "count": Dim.DYNAMIC, "mode": None}
    with torch.inference_mode():
        model = capture(fn, args, {"count": 3, "mode": "fixed"}, shapes)
    for rows, count in [(1, 5), (2, 1), (1, 1)]:
        args, kwargs = (torch.ones(rows, 2), *args[1:]), {"mode": "fixed", "count": count}
        assert_same(run_unfused(model, model.signature.flatten(args, kwargs), {}), [fn(*args, **kwargs)])


@pytest.mark.parametrize(
    "fn",
    [OBSERVING["greater"], OBSERVING["no read"], lambda x: x + torch.ones(9, 1, 1)[: x.shape[0]]],
    ids=["branch", "squeeze", "bounded"],
)
def test_an_exported_program_does_what_its_own_module_does(fn):
    class Wrapper(nn.Module):
        def forward(self, x):
            return fn(x)

    exported = torch.export.export(Wrapper(), (torch.ones(4, 3, 2),), dynamic_shapes=({0: Dim.AUTO},))
    program = fusewright.compile(exported)
    for x in (torch.randn(rows, 3, 2) for rows in (1, 2, 5)):
        assert_same(program(x), exported.module()(x))


def test_a_size_that_bounds_another_is_traced_at_one_too():
    def fn(x, picked):
        torch._check(picked.shape[0] <= x.shape[0])
        return x[picked] * (2 if x.shape[0] > 1 else 3)

    sizes = {0: Dim.DYNAMIC(min=1, max=16)}
    program = fusewright.compile(fn, (torch.randn(8), torch.arange(4)), dynamic_shapes=(sizes, sizes))
    for call in [(torch.randn(1), torch.arange(1)), (torch.randn(5), torch.arange(2))]:
        assert torch.equal(program(*call), fn(*call))
