"""`topk`, `sort`, `histc`, `embedding_bag` and grouped products: eager's very answers, ties included, with no ATen."""

import itertools
import math

import pytest
import torch
from helpers import compilation_of
from torch.export import Dim
from torch.nn.functional import embedding_bag

import fusewright
from fusewright import loader
from fusewright.lowering.rules.experts import grouped_mm


def generated(function, *args):
    compilation = compilation_of(function, *args)
    assert not compilation.fallbacks
    return loader.load(compilation, trusts_layouts=False)


def rows_of_each_kind(length):
    rising, tied = torch.arange(float(length)), torch.randint(3, (4, length)).float()
    odd = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0])[torch.randint(7, (3, length))]
    organ = torch.minimum(rising, rising.flip(0))
    return torch.cat(
        [torch.randn(3, length), tied, odd, torch.stack([rising, -rising, rising * 0, organ, killer(length)])]
    )


def killer(length):
    """Musser's sequence, on which a median of three is always poor, so that the heap takes over."""
    half, values = length // 2, torch.zeros(length)
    for at in range(1, half + 1):
        values[at - 1] = at if at % 2 else half + at - 1
        values[half + at - 1] = 2 * at
    return values


@pytest.mark.parametrize(("largest", "is_sorted"), [*itertools.product([True, False], repeat=2)])
def test_topk_for_every_k_and_length(largest, is_sorted):
    def top(x, k):
        return x.topk(k.shape[0], largest=largest, sorted=is_sorted)

    sizes = ({1: Dim.DYNAMIC(min=1)}, {0: Dim.DYNAMIC(min=1)})
    program = fusewright.compile(top, (rows_of_each_kind(40), torch.empty(5)), dynamic_shapes=sizes)
    for length in (2, 3, 4, 8, 17, 64, 65, 128, 640, 3000):
        x = rows_of_each_kind(length)
        for k in {min(each, length) for each in (1, 2, 3, 10, 18, length // 2, length - 1, length)}:
            torch.testing.assert_close(
                tuple(program(x, torch.empty(k))), tuple(top(x, torch.empty(k))), equal_nan=True, atol=0, rtol=0
            )
    assert not program.report.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("length", [5, 70, 2000])
def test_sort_orders_ties_as_eager_along_any_dimension(dtype, length):
    x = rows_of_each_kind(length)
    x = x.to(dtype) if dtype.is_floating_point else x.nan_to_num(0, 9, -9).long().to(dtype)

    def sorts(x):
        return *x.sort(), *x.T.sort(0, descending=True), x[3].argsort(), *x.sort(stable=True)

    torch.testing.assert_close(generated(sorts, x)([x]), sorts(x), equal_nan=True, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("length", [32767, 32768])
def test_a_long_vector_of_integers_is_sorted_stably_as_in_eager(length):
    x = torch.randint(50, (length,))
    torch.testing.assert_close(generated(lambda x: (*x.sort(),), x)([x]), [*x.sort()])


def test_the_extremes_of_int64_keep_their_order():
    x = torch.tensor([0, -(2**63), 2**63 - 1, -1, 2**63 - 1])
    torch.testing.assert_close(generated(lambda x: (*x.topk(4),), x)([x]), [*x.topk(4)])


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (7, -0.3, 1.1), (100, -2, 2), (1, 0, 1)])
def test_histc_at_the_edges_of_its_bins(bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    x = torch.cat([torch.randn(999), edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), torch.arange(9.0)])
    x[:2] = torch.tensor([math.nan, math.inf])
    assert torch.equal(generated(lambda x: (x.histc(bins, low, high),), x)([x])[0], x.histc(bins, low, high))


@pytest.mark.parametrize(
    ("mode", "padding", "has_last"), [*itertools.product(["sum", "mean", "max"], [None, 2], [False, True])]
)
def test_bags_with_empty_ones_and_padding_and_their_gradients(mode, padding, has_last):
    table, indices = torch.randn(6, 21, requires_grad=True), torch.tensor([2, 2, 0, 5, 2, 1, 1, 4, 3, 2])
    offsets, factors = torch.tensor([0, 0, 2, 5, 5, 10, 10]), torch.randn(10) if mode == "sum" else None

    def bags(table):
        options = {"per_sample_weights": factors, "include_last_offset": has_last, "padding_idx": padding}
        return embedding_bag(indices, table, offsets, mode=mode, **options)

    got, wanted = torch.compile(bags, backend="fusewright")(table), bags(table)
    upstream = torch.randn_like(wanted)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, table, upstream)) for each in (got, wanted)))
    spoilt = table.detach().index_fill(0, torch.tensor([0, 4]), math.nan)
    program = fusewright.compile(bags, spoilt)
    torch.testing.assert_close(program(spoilt), bags(spoilt), equal_nan=True)
    assert not program.report.fallbacks


@pytest.mark.parametrize(("indices", "offsets"), [([0, 9, 1], [0, 1]), ([0, 1, 1], [1, 2]), ([0, 1, 1], [0, 4])])
def test_a_bad_index_or_offset_of_a_bag_is_an_error(indices, offsets):
    layer = torch.nn.EmbeddingBag(3, 4)
    program = fusewright.compile(layer, (torch.tensor([0, 1, 2]), torch.tensor([0, 1])))
    with pytest.raises(IndexError):
        program(torch.tensor(indices), torch.tensor(offsets))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 96, 128))

    def forward(self, x, ends):
        return grouped_mm(x, self.weight.mT, ends)


@pytest.mark.parametrize(("quantize", "most"), [(None, 1e-5), ("int8", 0.02)])
@torch.no_grad()
def test_a_grouped_product_in_planned_memory(quantize, most):
    model, example = Experts(), (torch.randn(9, 128), torch.tensor([1, 4, 4, 9], dtype=torch.int32))
    program = fusewright.compile(model, example, dynamic_shapes=({0: Dim("rows")}, None), quantize=quantize)
    for ends in ([0, 0, 1, 1], [70, 71, 71, 200], [2, 2, 2, 2]):
        x, ends = torch.randn(ends[-1] + 1, 128), torch.tensor(ends, dtype=torch.int32)
        assert (program(x, ends) - model(x, ends)).norm() < most * model(x, ends).norm()
    host = program._instance.executables.first.plan.host
    assert len(host.arena_buffers()) >= 2 and not program.report.fallbacks
    assert any(", int8(" in each.source for each in program.report.kernels) == (quantize == "int8")
    for ends in ([3, 2, 4, 5], [1, 2, 3, 6], [-1, 2, 3, 4]):
        with pytest.raises(ValueError, match=r"offsets must rise|at least 0"):
            program(torch.randn(5, 128), torch.tensor(ends, dtype=torch.int32))


def test_an_expert_with_no_rows_is_never_read():
    weights, x, ends = (
        torch.randn(3, 16, 8, dtype=torch.bfloat16),
        torch.randn(4, 16).bfloat16(),
        torch.tensor([1, 1, 4]).int(),
    )
    weights[1] = math.nan
    (got,) = generated(lambda *args: (torch._grouped_mm(*args),), x, weights, ends)([x, weights, ends])
    torch.testing.assert_close(got, grouped_mm(x, weights, ends))
