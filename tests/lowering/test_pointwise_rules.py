import pytest
import torch
from rule_table import DTYPES, FLOATS, check, sample, special_values

SOME_DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int64]


def pairs(dtype):
    values = special_values(dtype)
    return {"x": values.repeat_interleave(len(values)), "y": values.repeat(len(values))}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_operations_on_every_pair_of_special_values(dtype):
    table = """
        x + y; x - y; x * y; x / y; -x; x.abs(); x.sign(); x.floor(); x.ceil(); x.round(); x.trunc()
        x.reciprocal(); x.copysign(y); x == y; x != y; x < y; x >= y; x.isnan(); x.isinf(); x.isfinite(); x.signbit()
        x & y; x | y; x ^ y; ~x; x << y; x >> y; x.logical_and(y); x.logical_xor(y); x.logical_not()
        torch.where(x > y, x, y); x.nan_to_num(); x.masked_fill(y > 0, 1); x.relu()
    """
    check(table, exact=True, signed_zeros=True, **pairs(dtype))


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_extremes_propagate_nan(dtype):
    table = "x.maximum(y); x.minimum(y); x.fmax(y); x.fmin(y); x.clamp(1, 3); x.clamp(y, None); x.clamp(3, 1); x.frac()"
    check(table, exact=True, **pairs(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.int8, torch.int64], ids=str)
def test_rounding_division(dtype):
    x, y = pairs(dtype).values()
    # Eager traps on the smallest integer over -1, and its vector fmod gives NaN where the quotient overflows.
    usable = (x != torch.finfo(dtype).max) if dtype.is_floating_point else (y != 0) & (x != torch.iinfo(dtype).min)
    table = "x // y; x % y; x.fmod(y); x.div(y, rounding_mode='trunc'); x // 3; x % -3; 7 // y; 7 % y; x // 0.3"
    check(table, exact=True, x=x[usable], y=y[usable])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
def test_functions_of_special_values(dtype):
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
    table = "; ".join(f"x.{name}()" for name in [*names.split(), "sqrt", "rsqrt", "sigmoid", "deg2rad"])
    check(f"{table}; x.atan2(y); x ** y; x ** 2; x ** 3; x ** 0; x ** 1.7; 2 ** x", **pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations(dtype):
    table = """
        F.silu(x); F.mish(x); F.hardsigmoid(x); F.hardswish(x); F.leaky_relu(x, 0.1); F.elu(x); F.selu(x); F.celu(x, 2)
        F.softplus(x, 2, 5); F.gelu(x); F.gelu(x, approximate='tanh'); F.relu6(x); F.threshold(x, 0.1, 7)
        F.hardtanh(x, -0.1, 0.1); F.prelu(x, x[7:8]); F.glu(x[:16]); x.lerp(x.flip(0), 0.3); x.addcmul(x, x, value=0.1)
    """
    values = special_values(dtype)
    check(table, x=values[~values.isinf()][:-1].clone())


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_scalars_and_tensors_without_dimensions(dtype):
    table = """
        x * 0.1; x / 0.1; x + 0.1; 0.1 - x; x + 300; x * 70000; x * -1; x + True; x * 1e39; x + -0.0
        x == 0.1; x > 0.1; x <= 0.1; x < 300; x == 300; x > -1; x >= -200; x < 1e39; x == nan; x != 2 ** 40
        x * real; real * x; x + real; x / real; real / x; x == real; x > real; real < x; x.maximum(real)
        x + whole; x * whole; x < whole; x == whole; whole > x; x & whole
        torch.where(x > 1, x, 0.1); torch.where(x > 1, real, x); x.clamp(min=0.1); x.clamp(max=real)
        x * x.new_ones(1, dtype=torch.int32).mul(2049)
    """
    scalars = {"real": torch.tensor(0.1, dtype=torch.float64), "whole": torch.tensor(300)}
    check(table, exact=True, x=special_values(dtype).repeat(64), **scalars)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    to_floats = [f"x.to({each})" for each in (*FLOATS, torch.bool)]
    to_integers = [f"{'small' if dtype.is_floating_point else 'x'}.to({each})" for each in DTYPES[5:]]
    check("; ".join(to_floats + to_integers), exact=True, x=special_values(dtype), small=sample(dtype, 19) + 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=str)
def test_creation(dtype):
    table = """
        torch.zeros_like(x); torch.ones_like(x); torch.full_like(x, 2.7); x.new_full((3, 2), -1); x.new_zeros(())
        torch.arange(3, 40, 7, dtype=x.dtype); torch.arange(9, -4, -2); torch.arange(0.5, 3, 0.25); torch.arange(0)
        torch.eye(3, 5, dtype=x.dtype); torch.full((2,), True); x.clone().fill_(3); x + torch.tensor([1, 2, 3, 4, 5])
    """
    check(table, exact=True, x=sample(dtype, 5, 3).t())
