"""The ops whose sizes come from data, and those that follow them, against eager with none, one and many chosen."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from rule_table import DTYPES, rows, special_values

import fusewright
from fusewright.ir.routines.compaction import BLOCK

GENERATED = {
    "nonzero": """
        m.nonzero(); M.nonzero(); M.t().nonzero(); (x * M).half().argwhere(); torch.where(M); m[0].nonzero()
        M[:, :, None].expand(-1, 5, 3).nonzero(); M[:0].nonzero(); torch.nonzero_static(M, size=7)
        torch.nonzero_static(m, size=12, fill_value=9); torch.nonzero_static(M[:0], size=3)
    """,
    "indexing": """
        x[m]; x[M]; x.t()[:, m]; x.t()[M.t()]; x[m, 2]; x[:, M[0]]; x[None].expand(2, -1, -1)[:, M]; x[m, i[:1]]
        x[m, i[m]]; x[m, i[:, None]]; x[:0][m[:0]]; x[m][x[m] > 0]; x.masked_select(M); x.masked_select(m[:, None])
    """,
    "assignment": """
        x.index_put((m,), x[m] * 2); x.index_put((M,), x[M].flip(0)); x.index_put((m,), w[:, 0])
        x.index_put((M,), x[M], accumulate=True); x.index_put((m, i[m]), x[m, 0]); x.index_put((M,), x[i < 0, 0].sum())
        x.masked_scatter(M, x[M] * 2); x.t().masked_scatter(M.t(), x * 2); x.masked_scatter(m[:, None], x[m])
        x[0, 0].masked_scatter(m[0], x)
    """,
    "unique": """
        i[m].unique(return_inverse=True, return_counts=True); M.unique(return_inverse=True, return_counts=True)
        x.detach().round().t().unique(return_inverse=True); i[0].unique(return_inverse=True); i[:0].unique()
        i[m].unique_consecutive(return_inverse=True, return_counts=True); M.int().unique(dim=1)
        M[m].unique(dim=0, return_inverse=True, return_counts=True); M[:, :2].unique_consecutive(dim=0)
    """,
    "counting": """
        i[m].bincount(); i.bincount(x[:, 0].detach()); i[m].bincount(minlength=2); i.int().bincount(i, 7)
        x.repeat_interleave(i * m, 0); torch.repeat_interleave(m.int() * 20); x[m].repeat_interleave(i[m], 0)
        w.repeat_interleave(torch.tensor([1, 0, 2, 3, 1]), 0, output_size=7)
        torch.searchsorted(x[M].sort()[0], x); torch.searchsorted(x[:, 0], x[M], sorter=x[:, 0].argsort())
        torch.bucketize(0.5, x[m, 0].sort()[0]); torch.searchsorted(i[m].sort()[0], 2, right=True)
    """,
    "reductions": """
        x[m].sum(0); x[m].mean(); x[m].amax(1); x[m].detach().var(0); x[m].norm(dim=1); x[m].softmax(0)
        (x[m] > 0).any(); x[m].std(1)
        (x[m] > 0).all(0); x[m].cumsum(0); F.cross_entropy(x[m], i[m]); F.layer_norm(x[m], (5,)); x[m] - x[m].mean(0)
    """,
    "products": """
        F.linear(x[m], w.t(), w[0]).relu(); x[m].t() @ x[m]; x @ x[m].t(); x[m] @ w[:, 0]; x[m][None] @ w[None]
        F.conv2d(x[m][:, None, None].expand(-1, 2, 4, 5).detach(), w.detach().view(5, 2, 1, 3), padding=1)
    """,
    "movement": """
        torch.cat([x[m], x, x[~m]]); torch.cat([x[m], x[m]], 1); F.pad(x[m], (1, -1, 2, 0)); x[m][1:] * 2; x[m][:2]
        x[m][-2:] * 2; x[M][1:] - x[M][:-1]; x[m][1:8:3] * 2
        x[m].flip(0); m.nonzero().squeeze(1); x[M].sort(); x[m].topk(2, 1); x[m][x[m, 0].argsort()[:3]]
        x[m].slice_scatter(x[m][1:] * 2, 0, 1); x.index_add(0, m.nonzero()[:, 0], x[m]); F.embedding(i[m], w)
    """,
}


@pytest.fixture(autouse=True)
def capturing_sizes():
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def function_of(table):
    return eval(f"lambda x, m, M, i, w: [{', '.join(rows(table))}]", {"torch": torch, "F": F})


def arguments(length, share):
    """A share of None chooses one element of each mask."""
    generator = torch.Generator().manual_seed(length)
    x, w = torch.randn(length, 5, generator=generator), torch.randn(5, 6, generator=generator)
    draws = torch.rand(length, generator=generator), torch.rand(length, 5, generator=generator)
    m, M = (each == each.max() if share is None else each < share for each in draws)
    return x, m, M, torch.randint(0, 4, (length,), generator=generator), w


def calls(*lengths):
    return [arguments(length, share) for length in lengths for share in (0.5, 0, None, 1)]


def compiled(function, **options):
    return torch.compile(function, backend="fusewright", fullgraph=True, **options)


def assert_as_eager(got, wanted):
    torch.testing.assert_close(got, wanted, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", GENERATED)
def test_they_are_generated_under_torch_compile(family):
    function = function_of(GENERATED[family])
    fast = compiled(function)
    for args in calls(9):
        assert_as_eager(fast(*args), function(*args))
    assert not fusewright.explain(function, *args).fallbacks


@pytest.mark.parametrize("family", GENERATED)
def test_they_are_generated_in_a_program_of_any_length(family):
    function = function_of(GENERATED[family])
    length = {0: torch.export.Dim("length", min=3)}
    program = fusewright.compile(function, arguments(9, 0.5), dynamic_shapes=(*[length] * 4, None))
    for args in calls(3, 300):
        assert_as_eager(program(*args), function(*args))
    assert not program.report.fallbacks


@pytest.mark.parametrize("family", ["indexing", "assignment", "products"])
def test_their_gradients_are_eagers(family):
    function = function_of(GENERATED[family])
    fast = compiled(function)
    for x, *others, w in calls(9):
        weights = x.requires_grad_(), w.requires_grad_()
        losses = (sum(each.sin().sum() for each in run(x, *others, w)) + w.sum() for run in (fast, function))
        assert_as_eager(*(torch.autograd.grad(loss, weights) for loss in losses))


def test_those_of_a_fixed_size_need_no_setting():
    def function(x, m, M, i, w):
        x = x.masked_scatter(M, x * 2)
        x[m] = w[:, 0]
        return x, torch.nonzero_static(m, size=4), x[:3].repeat_interleave(i[:3] * 0 + 2, 0, output_size=6)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=False):
        report = fusewright.explain(function, *arguments(9, 0.5))
        fast = torch.compile(function, backend="fusewright")
        for args in calls(9):
            assert_as_eager(fast(*args), function(*args))
    assert not report.fallbacks and not report.graph_breaks


@pytest.mark.parametrize(
    ("case", "share", "message"),
    [
        ("x[m].max()", 0, "non-zero size"),
        ("x[m].amin(0)", 0, "non-zero size|at least 1"),
        ("x[M].norm(float('inf'))", 0, "non-zero size|at least 1"),
        ("x[m][0] * 2", 0, "out of bounds|at least 1"),
        ("x[m][i]", 0, "empty dimension"),
        ("x[M].topk(2)", None, "2"),
        ("x[m][1:] + w[:, :5]", 1, "u0|length 8"),
        ("x[m] + x[~m]", 0.5, "u0|size"),
        ("x.index_put((m,), x[:2])", 1, "2 values cannot be broadcast to 9 places"),
        ("x.masked_scatter(M, w)", 1, "chooses 45 elements, but the source has 30"),
        ("(i - 4 * m).bincount()", None, "non-negative"),
        ("torch.repeat_interleave(i - 4 * m)", None, "can not be negative"),
        ("torch.repeat_interleave(m.long(), output_size=2)", None, "size of 1, where the graph needs 2"),
        ("torch.searchsorted(x[:, 0], w, sorter=i + 9 * m)", None, "index"),
    ],
)
def test_what_eager_refuses_is_an_error(case, share, message):
    function = function_of(case)
    with pytest.raises((RuntimeError, IndexError)):
        function(*arguments(9, share))
    with pytest.raises(fusewright.FusewrightError, match=message):
        compiled(function)(*arguments(9, share))


@pytest.mark.parametrize("case", ["torch.repeat_interleave(i + 2**62)", "(i * 0 + (2**63 - 1)).bincount()"])
def test_a_size_beyond_any_memory_is_an_error(case):
    with pytest.raises(fusewright.FusewrightError, match="too large"):
        compiled(function_of(case))(*arguments(4, 0.5))


def test_one_value_from_data_is_broadcast_to_every_place():
    function = function_of("x.index_put((x > 0,), x[M])")
    assert_as_eager(compiled(function)(*arguments(9, None)), function(*arguments(9, None)))


def test_a_program_selects_more_elements_than_a_broadcast_input_has():
    function = function_of("x[0].masked_select(M); M.unique_consecutive(dim=-1)[0] * 2")
    program = fusewright.compile(function, arguments(9, 0.5))
    for args in calls(9):
        assert_as_eager(program(*args), function(*args))


def test_a_squeeze_that_would_change_the_traced_rank_is_an_error_that_says_what_to_write():
    function = function_of("m.nonzero().squeeze()")
    fast = compiled(function)
    for share in (0, 0.5):
        assert_as_eager(fast(*arguments(9, share)), function(*arguments(9, share)))
    with pytest.raises(RuntimeError, match=r"squeeze\(1\)"):
        fast(*arguments(9, None))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values_of_each_dtype(dtype):
    def function(x):
        return x.nonzero(), x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(return_counts=True)

    x = torch.cat([special_values(dtype), special_values(dtype)[:4].repeat_interleave(2)])
    torch.testing.assert_close(compiled(function)(x), function(x), equal_nan=True, rtol=0, atol=0)


def test_long_random_inputs_on_several_threads():
    def function(keys, mask, repeats):
        found = keys.unique(return_inverse=True, return_counts=True), (keys / 7).unique(return_inverse=True)
        orders = keys.sort(stable=True), (keys / 7).sort(stable=True, descending=True)
        moved = keys[mask], keys.masked_scatter(mask, keys), keys.repeat_interleave(repeats), repeats.bincount()
        return found, orders, moved, torch.searchsorted(found[0][0], keys + 1)

    fast = compiled(function, dynamic=True)
    generator = torch.Generator().manual_seed(0)

    def draw(high):
        return int(torch.randint(0, high, (), generator=generator))

    threads = torch.get_num_threads()
    try:
        for length in (2, 1023, 1024, BLOCK, *(draw(12 * BLOCK) + 2 for _ in range(12))):
            torch.set_num_threads(1 + draw(5))
            reach = 1 << draw(63)
            keys = torch.randint(-reach, reach, (length,), generator=generator) << draw(3)
            mask = torch.rand(length, generator=generator) < draw(11) / 10
            args = keys, mask, torch.randint(0, 1 + draw(20), (length,), generator=generator) * mask
            torch.testing.assert_close(fast(*args), function(*args), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("row_dims", [0, 1, 2])
def test_rows_are_taken_alike_in_eager_and_in_generated_code(row_dims):
    def take(x, positions):
        return torch.ops.fusewright.take_rows(x, positions, row_dims)

    x, positions = torch.randn(2, 3), torch.zeros(4, dtype=torch.int64)
    assert take(x, positions).shape == (4, *x.shape[row_dims:])
    assert torch.equal(torch.compile(take, backend="fusewright", fullgraph=True)(x, positions), take(x, positions))
