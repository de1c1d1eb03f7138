from functools import partial

import pytest
import torch
from rule_table import check, sample
from thread_counts import at_thread_counts

import fusewright

SCATTERS = """
    x.scatter(0, e, v); x.scatter(1, e, v); x.scatter(-1, e[:2, :3], 1); x.scatter_add(0, e, v); x.scatter_add(1, e, v)
    x.t().scatter(0, e.t(), v.t(), reduce="multiply"); x[0, 0].scatter_add(0, i[0] * 0, v[0, 0]); x.scatter(0, e[:0], v)
    x.scatter_reduce(0, e, v, "amax", include_self=False); x.scatter_reduce(1, e, v, "amin")
    x.scatter_reduce(0, e, v, "mean"); x.scatter_reduce(1, e, v, "mean", include_self=False)
    x.index_add(0, i, v[:1].expand(7, -1)); x.index_add(1, i.int(), v[:, :7], alpha=2); x.index_copy(1, i, v[:, :7])
    x.index_fill(0, i - 5, 1); x.index_fill(1, i, v[0, 0]); x.index_reduce(1, i, v[:, :7], "prod", include_self=False)
    x.index_put((i - 2,), v[0]); x.index_put((i, i), v[0, :7], accumulate=True); x.index_put((e, e[0]), v)
    aten.index_put(x, [None, i], v[:, :1], True); x.index_put((e > 2,), v[0, 0])
    x.index_put((e[:, 0] > 2,), v[0, 0], True)
    x.expand(2, 5, 37).index_put((i % 2,), v, True); aten.index_put(x.expand(3, 5, 37), [i % 3, None, i], v[:, 0], True)
    x.index_add(0, i[:5], v).index_fill(1, i[:1], 0).index_put((i[:1],), v[0]) * x
"""
SCANS = """
    x.cumsum(0); x.cumsum(1); x.cumsum(-1); x.permute(2, 0, 1).cumsum(1); x[:, :1].cumsum(1); x[0, 0, 0].cumsum(0)
    x[:0].cumsum(1); (x != 0).cumsum(2) - 1; x.cumsum(1, dtype=torch.int8); x.cumsum(0, dtype=torch.float64)
    x.cumprod(0); x[..., :4].cumprod(2); x.flatten().cumsum(0); x.flip(1).cumsum(1).flip(1)
"""
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]


def places(*shape):
    return torch.randint(5, shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scatters_with_duplicate_indices(dtype):
    check(SCATTERS, x=sample(dtype, 5, 37), v=sample(dtype, 5, 38)[:, :37], e=places(5, 37), i=places(7))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scans(dtype):
    check(SCANS, exact=True, x=sample(dtype, 3, 5, 37))


def test_a_long_float_scan_is_as_accurate_as_eagers():
    check("x.cumsum(0)", exact=True, x=torch.rand(100_000))


def test_embedding_gradient():
    table = "aten.embedding_dense_backward(g, i, 5, -1, False); aten.embedding_dense_backward(g, i.int(), 9, 2, True)"
    check(table, g=torch.randn(3, 11, 70), i=places(3, 11))


def test_symbolic_sizes_and_any_thread_count():
    def fn(x, i, v):
        return x.index_add(0, i, v), x.index_put((i,), v), x.scatter_add(0, i[:, None].expand_as(v), v), v.cumsum(0)

    compiled = torch.compile(fn, backend="fusewright", dynamic=True)
    for count, width in ((900, 301), (6, 3), (2000, 64)):
        args = torch.randn(5, width), places(count), torch.randn(count, width)
        expected = at_thread_counts(partial(fn, *args), [1])
        torch.testing.assert_close(at_thread_counts(partial(compiled, *args)), expected * 2, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_fill_(0, i, 1),
        lambda x, i: x.scatter_(0, i[:, None].repeat(1, 20) + x[:1].long(), 1),
        lambda x, i: x.copy_(x * x[i]),
    ],
)
def test_a_bad_index_is_reported_and_writes_nothing(write, rows):
    x = torch.zeros(rows, 20)
    with pytest.raises(IndexError) as caught:
        torch.compile(write, backend="fusewright")(x, torch.tensor([rows]))
    assert isinstance(caught.value, fusewright.FusewrightError)
    assert not x.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_half_precision_duplicates_add_up_as_in_eager(dtype):
    def fn(x, at):
        rows, zeros = at[:, 0], torch.zeros_like(x)
        return (
            zeros.scatter_add(0, at, x),
            zeros.scatter(0, at, 1, reduce="add"),
            *(zeros.scatter_reduce(0, at, x, kind, include_self=False) for kind in ("sum", "mean")),
            zeros.index_add(0, rows, x),
            zeros.index_add(0, rows, x, alpha=2),
            zeros[:, 0].index_add(0, rows, x[:, 0]),
            zeros.index_put((rows,), x, accumulate=True),
        )

    args = torch.ones(6000, 4, dtype=dtype), torch.zeros(6000, 4, dtype=torch.int64)
    torch.testing.assert_close(torch.compile(fn, backend="fusewright")(*args), fn(*args), atol=0, rtol=0)
