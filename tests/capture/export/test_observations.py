"""What a model observed while it was traced is a condition of the call, or is right at every call."""

import collections
import pickle

import pytest
import torch
from served_models import assert_same
from torch import nn
from torch.export import Dim

import fusewright


def copies(program, folder):
    program.save(folder / "model.fw")
    return program, fusewright.load(folder / "model.fw", recompile=True), pickle.loads(pickle.dumps(program))


def layouts():
    whole = torch.arange(40.0)
    return whole[:9].view(3, 3), whole[:9].view(3, 3).t(), whole[4:13].view(3, 3), whole[:18].view(3, 6)[:, ::2]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.as_strided((2, 2), (1, 2)) * 1,
        lambda x: x.as_strided((2, 2), (1, 2), 1) * 1,
        lambda x: (x * 2).as_strided((4,), (2,)),
        lambda x: x.contiguous().add_(1).sum() + x,
        lambda x: x.reshape(-1).mul_(2).sum() + x,
        lambda x: torch.cond(x.sum() > 0, lambda x: x.as_strided((4,), (2,)) * 1, lambda x: x.flatten()[:4] * 1, (x,)),
    ],
    ids=["view", "offset", "later value", "contiguous", "reshape", "branch"],
)
def test_an_op_that_reads_strides_reads_the_arguments_own(fn, tmp_path):
    for program in copies(fusewright.compile(fn, (torch.ones(3, 3),)), tmp_path):
        for at in range(4):
            ours, eagers = layouts()[at], layouts()[at]
            assert_same(program(ours), fn(eagers))
            assert_same(ours, eagers)


@pytest.mark.parametrize(
    ("fn", "refused"),
    [
        (lambda x: x * x.stride(0), [1, 3]),
        (lambda x: x + 1 if (x * 2).is_contiguous() else x - 1, [1, 3]),
        (lambda x: x + x[1:].storage_offset(), [1, 2, 3]),
        (lambda x: x * (x @ x).stride(0), []),
        (lambda x: x * x.contiguous().stride(0), []),
        (lambda x: x.t().reshape(-1) * 2, []),
        (lambda x: (x if x.is_contiguous() else x.contiguous()).view(-1) * 2, []),
    ],
    ids=["stride", "is_contiguous", "offset", "of a product", "of a copy", "never asks", "either answer"],
)
def test_strides_that_python_asked_for_are_a_condition(fn, refused, tmp_path):
    for program in copies(fusewright.compile(fn, (torch.ones(3, 3),)), tmp_path):
        for at, x in enumerate(layouts()):
            if at in refused:
                with pytest.raises(fusewright.FusewrightError, match=r"x must be laid out .*test_observations.py:\d+"):
                    program(x)
            else:
                assert_same(program(x), fn(x))


def test_strides_that_a_branch_asked_for_are_a_condition():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x * x.stride(0), lambda x: x * 1, (x,))

    with pytest.raises(fusewright.FusewrightError, match="asks for stride in a branch"):
        fusewright.compile(fn, (torch.ones(3, 3),))(layouts()[1])


def test_only_the_argument_that_was_asked_about_is_bound():
    def fn(x, *, y):
        return x * y.stride(0)

    plain, transposed, *_ = layouts()
    program = fusewright.compile(fn, (), {"y": plain, "x": plain})
    assert_same(program(transposed, y=plain), transposed * 3)
    with pytest.raises(fusewright.FusewrightError, match="y must be laid out"):
        program(plain, y=transposed)


def by_keyword(a, b, c):
    return a - b * c


ORDER_SHOWS = {
    "values": lambda d: torch.cat(list(d.values())),
    "keys": lambda d: d[next(iter(d))] * 2,
    "middle": lambda d: list(d.values())[1] * 2,
    "result": lambda d: {key: value * 2 for key, value in d.items()},
    "copy": lambda d: torch.cat(list(dict(d).values())),
    "pytree": lambda d: torch.cat(torch.utils._pytree.tree_leaves(d)),
    "exact type": lambda d: torch.cat(list(d.values())) if type(d) in (dict, collections.OrderedDict) else d["a"] * 1,
}
ORDER_IS_HIDDEN = {
    "lookups": lambda d: d["a"] - d.get("b") * len(d) + ("c" in d),
    "sorted": lambda d: torch.cat([d[key] for key in sorted(d)]),
    "unpacked": lambda d: by_keyword(**d),
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("name", ORDER_SHOWS | ORDER_IS_HIDDEN)
def test_the_order_of_a_dict_is_a_condition_only_if_it_shows(name, kind):
    fn = (ORDER_SHOWS | ORDER_IS_HIDDEN)[name]
    example = kind(zip("abc", torch.randn(3, 2), strict=True))
    program = fusewright.compile(lambda pair: fn(pair[1]), ([None, example],))
    program = pickle.loads(pickle.dumps(program))
    assert_same(program([None, example]), fn(example))
    other = kind((key, example[key]) for key in "bac")
    if name in ORDER_SHOWS:
        with pytest.raises(fusewright.FusewrightError, match=r"iterates over pair\[1\].*\['a', 'b', 'c'\]"):
            program([None, other])
    else:
        assert_same(program([None, other]), fn(other))


def test_a_large_dict_that_is_only_looked_into_stays_free_beside_one_that_is_iterated():
    def fn(table, parts):
        return torch.cat(list(parts.values())) * table["c"]

    table, parts = dict(zip("abcdefgh", torch.randn(8), strict=True)), {"x": torch.zeros(1), "y": torch.ones(1)}
    program = fusewright.compile(fn, (table, parts))
    assert_same(program(dict(reversed(table.items())), parts), fn(table, parts))
    with pytest.raises(fusewright.FusewrightError, match="iterates over parts"):
        program(table, dict(reversed(parts.items())))


def test_the_order_of_keyword_arguments():
    a, b = torch.zeros(2), torch.ones(2)
    program = fusewright.compile(lambda x, **rest: x * rest["a"] - rest["b"], (), {"a": a, "x": b, "b": b})
    assert_same(program(b=b, a=a, x=b), -b)
    program = fusewright.compile(lambda x, **rest: torch.cat([x, *rest.values()]), (), {"a": a, "x": b, "b": b})
    assert_same(program(x=b, a=a, b=b), torch.cat([b, a, b]))
    with pytest.raises(fusewright.FusewrightError, match="iterates over its keyword arguments"):
        program(b, b=b, a=a)


def test_many_keyword_arguments_that_are_only_looked_up_come_in_any_order():
    given = dict(zip("abcdefgh", torch.randn(8), strict=True))
    program = fusewright.compile(lambda **rest: rest["a"] - rest.get("h"), (), given)
    assert_same(program(**dict(reversed(given.items()))), given["a"] - given["h"])


def writes_into_a_view(x):
    x = x.clone()
    x[hits(x)].add_(1)
    return x


def reads_a_view_later(x):
    x = x.clone()
    chosen = x[hits(x)]
    x.zero_()
    return chosen.sum()


def hits(x):
    return (x[:, 0] > 0).nonzero().squeeze()


def with_hits(count):
    return torch.rand(4, 2) + 0.1 - 2 * (torch.arange(4) >= count)[:, None]


class Experts(nn.Module):
    """Counts its calls before it meets a size from data, and updates its argument."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x.mul_(1.5)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = (x[:, 0] > number / 4).nonzero().squeeze()
            result[chosen] += expert(x[chosen])
        return result.view(result.shape[0], -1) * self.calls


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    "fn", [lambda x: x[hits(x)].sum(0), hits, lambda x: x.index_select(0, hits(x))], ids=["sum", "result", "select"]
)
def test_a_squeeze_drops_a_size_from_data_that_is_one(fn, is_exported, tmp_path):
    class Wrapper(nn.Module):
        def forward(self, x):
            return fn(x)

    source = torch.export.export(Wrapper(), (with_hits(3),)) if is_exported else fn
    for program in copies(fusewright.compile(source, (with_hits(3),)), tmp_path):
        for x in map(with_hits, (2, 1, 0, 4)):
            assert_same(program(x), fn(x))


def test_a_call_that_meets_another_rank_makes_its_updates_once():
    model = Experts()
    program = fusewright.compile(model, (with_hits(3),), dynamic_shapes=({0: Dim("rows", min=2)},))
    for x in map(with_hits, (1, 4, 2, 1)):
        assert_same(program(ours := x.clone()), model(x))
        assert_same(ours, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * hits(x).dim(),
        lambda x: x[hits(x)][..., 0],
        lambda x: (v := x[hits(x)]).sum() / v.shape[0],
        lambda x: torch.cond(x.sum() < 99, lambda x: x[hits(x)][..., 0].sum(), lambda x: x.sum(), (x,)),
        writes_into_a_view,
        reads_a_view_later,
    ],
    ids=["dim", "ellipsis", "shape", "branch", "written view", "stale view"],
)
def test_a_rank_from_data_that_python_relied_on_is_a_condition(fn, tmp_path):
    for program in copies(fusewright.compile(fn, (with_hits(3),)), tmp_path):
        with pytest.raises(fusewright.FusewrightError, match=r"squeeze at .*test_observations.py:\d+ meets a size"):
            program(with_hits(1))
        assert_same(program(x := with_hits(2)), fn(x))


def test_a_dict_that_makes_its_values_at_each_look_up_is_left_as_it_was():
    class Makers(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    makers = Makers(relu=torch.nn.ReLU)
    x = torch.randn(4)
    program = fusewright.compile(lambda x: makers["relu"](x), (x,))
    assert torch.equal(program(x), x.relu())
    assert dict.__getitem__(makers, "relu") is torch.nn.ReLU
