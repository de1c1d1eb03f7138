"""Each way of tiling a kernel, and each scalar operation, against eager."""

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import RUNS_EVERYTHING, Transformer, assert_compile, needs_triton, placed, through_triton
from helpers import traced
from lowering.rule_table import DTYPES, check, sample, special_values
from torch import randn

from fusewright import pipeline
from fusewright.gpu.codegen.variants import typical_variant, variant_for
from fusewright.gpu.targets import INTERPRETER

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore")]


def places(bound, *shape):
    return torch.randint(bound, shape)


def butterflies(x):
    x = x - x.mean(-1, keepdim=True)
    for step in range(5):
        x = (x + x.roll(1 << step, -1)).tanh()
    return x


def long_logits():
    x = randn(8, 17000) * 5
    x[1], x[2, :9000], x[3, 5], x[4, 16999], x[5] = -torch.inf, -torch.inf, torch.inf, torch.nan, x[5] * 1e30
    x[6] = torch.linspace(-30, 30, 17000)
    return x


def scaled_rows(x, w):
    return x * w.softmax(-1).amax(-1, keepdim=True)


# A function, its arguments, and a piece of the source that shows that it takes the path in question.
SCHEDULES = {
    "flat": (lambda x, b: F.gelu(x + b), lambda: (randn(70, 33), randn(33)), "tl.arange(0, ROWS).to(INDEX)\n"),
    "flat with a tail": (lambda x, i: x[i] * 2, lambda: (randn(9, 33), places(9, 2001)), "else:"),
    "transposed": (lambda x, y: x + y.transpose(1, 2), lambda: (randn(3, 70, 90), randn(3, 90, 70)), "across"),
    "held rows": (lambda x: F.layer_norm(x.softmax(-1), (300,)), lambda: (randn(21, 300),), "combine_maximum"),
    "long rows": (lambda x: x.log_softmax(-1), lambda: (long_logits(),), "add_exponential"),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), lambda: (randn(300, 70),), "BLOCK0"),
    "split columns": (lambda x: x.sum(0), lambda: (sample(torch.float32, 3001, 40),), "None, combine_maximum"),
    "split total": (lambda x: (x.sum(), x.amax()), lambda: (sample(torch.float32, 70001),), "None, combine_maximum"),
    "windows": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), lambda: (randn(2, 3, 17, 29),), "combine_add"),
    "spread rows": (scaled_rows, lambda: (randn(3, 17000), randn(3, 40)), "across"),
    "spilled": (butterflies, lambda: (randn(9, 64),), "spill0"),
    "gathered": (lambda x, i: x[i - 9].sum(1), lambda: (randn(9, 40), places(18, 5, 7)), "status"),
    "summed scatter": (lambda x, i: x.index_add(0, i, x.flip(0)), lambda: (randn(9, 40), places(4, 9)), "atomic_add"),
    "one place": (lambda x, i: x.index_add(0, i, x[:1]), lambda: (randn(9, 40), places(9, 1)), "atomic_add"),
    "largest scatter": (
        lambda x, i: x.scatter_reduce(1, i, x.flip(0), "amax"),
        lambda: (places(99, 9, 40), places(4, 9, 40)),
        "atomic_max",
    ),
    "held scan": (lambda x: (x.cumsum(1), x.cumprod(0)), lambda: (randn(7, 50),), "associative_scan"),
    "long scan": (lambda x: x.cumsum(1), lambda: (places(9, 3, 5000),), "carried"),
    "in place": (lambda x, y: x.mul_(y).add_(1) * 2, lambda: (randn(7, 9), randn(9)), "debug_barrier"),
    "negative dividends": (
        lambda x: (torch.arange(-2048, 2048).div(4, rounding_mode="trunc") + x, torch.arange(-2048, 2048) % 16 + x),
        lambda: (places(9, 4096),),
        "opaque",
    ),
    "joined": (lambda x, y: torch.cat([x, y.cos(), x], 1), lambda: (randn(9, 40), randn(9, 7)), " & ~t"),
    "padded": (lambda x: F.pad(x, (2, 3, 1, 0), value=7).softmax(-1), lambda: (randn(9, 40),), "mask2 & mask4 & "),
    "guarded and not": (
        lambda x: F.pad(x, (1, 0)) + F.pad(x, (1, 0), mode="replicate"),
        lambda: (randn(9, 40),),
        "tl.maximum",
    ),
    "half": (lambda x: (x.softmax(-1), x.half() * 3), lambda: (randn(7, 50).bfloat16(),), "tl.bfloat16"),
    "indices": (lambda x: (x.argmax(1), (x > 0).all(0), x.prod(1)), lambda: (randn(7, 5),), "combine_mul"),
}


@pytest.mark.parametrize(("place", "name"), placed(SCHEDULES, len(SCHEDULES)))
def test_schedule(place, name):
    fn, make, sign = SCHEDULES[name]
    args = make()
    own = [each.clone() for each in args]
    with through_triton(place, compiles=True) as launched:
        torch.testing.assert_close(
            (torch.compile(fn, backend="fusewright")(*own), own), (fn(*args), list(args)), equal_nan=True
        )
    assert any(sign in function.text for function, _ in launched)


@pytest.mark.parametrize(("place", "dim"), placed([-1, 0], 2))
def test_one_source_serves_short_long_and_empty_sizes(place, dim):
    def fn(x):
        return x.softmax(dim) + x.mean(dim, keepdim=True), x.t() * 2 + 1

    with through_triton(place, compiles=dim == -1) as launched:
        compiled = torch.compile(fn, backend="fusewright", dynamic=True)
        for shape in ((5, 48), (3, 16500), (1100, 7), (0, 4)):
            x = randn(shape)
            torch.testing.assert_close(compiled(x), fn(x))
    kinds = {variant.blocks.holds_rows for function, variant in launched if "if HOLDS_ROWS" in function.text}
    assert kinds == {True, False}


def test_indices_are_wide_only_where_32_bits_could_overflow():
    def function_of(fn, *shapes):
        with torch._subclasses.FakeTensorMode():
            args = [torch.empty(shape, dtype=torch.uint8) for shape in shapes]
        return pipeline.compile_graph(traced(fn, *args), INTERPRETER).gpu_kernels[0].function

    narrow = function_of(lambda x: (x + 1,), (2**15, 2**15))
    wide = [
        function_of(lambda x: (x + 1,), (2**16, 2**15)),
        function_of(lambda x: (x[:: 2**14, :3] + 1,), (2**16, 2**16)),
        function_of(lambda x, i: (x[i.long()].amax(1),), (2**20, 2**12), (5,)),
    ]
    assert not typical_variant(narrow).is_wide
    assert all(typical_variant(each).is_wide for each in wide)
    assert_compile([(wide[-1], typical_variant(wide[-1]))])


@pytest.mark.parametrize(("place", "_"), placed([0], 1))
def test_an_index_beyond_32_bits_is_computed_exactly(place, _):
    def fn(x):
        return torch.arange(0, x.shape[0] << 30, 1 << 30) // 3 + x

    with through_triton(place):
        compiled = torch.compile(fn, backend="fusewright", dynamic=True)
        for length in (5, 40):
            assert torch.equal(compiled(x := places(9, length)), fn(x))


def test_a_dynamic_kernel_widens_when_its_sizes_grow():
    with through_triton(compiles=False) as launched:
        torch.compile(lambda x: x.t() + x.sum(1), backend="fusewright", dynamic=True)(randn(5, 7))
    for function, variant in launched:
        assert not variant.is_wide
        assert variant_for(function, [1 << 16] * len(function.symbols), is_aligned=True).is_wide


EXACT = """
    x + y; x - y; x * y; x / y; -x; x.abs(); x.sign(); x.floor(); x.ceil(); x.round(); x.trunc(); x.copysign(y)
    x == y; x != y; x < y; x >= y; x.isnan(); x.signbit(); x & y; x | y; x ^ y; ~x; x << y; x >> y; x + -0.0
    torch.where(x > y, x, y); x.bool(); x.double(); x.half(); x.bfloat16(); small.to(torch.int8); small.long()
"""
ROUNDED = """
    x.maximum(y); x.minimum(y); x // divisor; x % divisor; x.fmod(divisor); small ** y; x.sqrt(); x.sigmoid(); x.erf()
    x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); x.sin(); x.cos(); small.tan(); x.tanh()
    x.asin(); x.acos(); x.atan(); x.atan2(y); x.sinh(); x.cosh(); x.asinh(); x.acosh(); x.atanh()
    x.view(19, 18).amax(0); x.view(19, 18).amin(1); small.view(19, 18).sum(1)
"""


@pytest.mark.parametrize(("place", "dtype"), placed(DTYPES, 2), ids=str)
def test_scalar_operations_on_pairs_of_special_values(place, dtype):
    values = special_values(dtype)
    x, y = values.repeat_interleave(18), values[:18].repeat(19)
    small = sample(dtype, 342)
    with through_triton(place, compiles=True):
        check(EXACT, exact=True, signed_zeros=True, generated=False, x=x, y=y, small=small)
        divisor = torch.where(small.abs() > 1 if dtype != torch.bool else small, small, 3).to(dtype)
        tame = x.clamp(max=1e4) if dtype.is_floating_point else x
        check(ROUNDED, generated=False, x=tame, y=y, small=small, divisor=divisor)


@pytest.mark.parametrize(("place", "_"), placed([0], 1))
def test_random_ops_draw_what_the_cpu_back_end_draws(place, _):
    def draws():
        torch.compiler.reset()
        torch.manual_seed(3)
        fn = torch.compile(lambda x: (F.dropout(x, 0.3), torch.randint(9, (99,)), randn(99)), backend="fusewright")
        return fn(torch.ones(40, 50))

    expected = draws()
    with through_triton(place, compiles=True):
        torch.testing.assert_close(draws(), expected)


@pytest.mark.parametrize(("place", "dynamic"), placed([False, True][: 1 + RUNS_EVERYTHING], 2))
def test_a_transformer_and_its_gradients(place, dynamic):
    model, tokens = Transformer(), places(50, 2, 12)

    def step(run):
        loss = F.cross_entropy(run(tokens).flatten(0, 1), tokens.flatten())
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    with through_triton(place, compiles=True):
        torch.testing.assert_close(step(torch.compile(model, backend="fusewright", dynamic=dynamic)), step(model))
