"""Intel CPUs crawl on subnormal numbers. Any CPU's underflow flag tells whether a kernel made one."""

import ctypes
import ctypes.util
import platform

import pytest
import torch
import torch.nn.functional as F
from lane_harness import one_thread  # noqa: F401

from fusewright.llvm.target import host_target

FE_UNDERFLOW = 0x10 if platform.machine() == "x86_64" else 0x08
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))

pytestmark = pytest.mark.usefixtures("one_thread")


def underflows(call):
    call()  # compiling may underflow as it likes
    LIBM.feclearexcept(FE_UNDERFLOW)
    call()
    return bool(LIBM.fetestexcept(FE_UNDERFLOW))


def test_the_flag_sees_a_kernel_underflow():
    square, x = torch.compile(lambda x: x * x, backend="fusewright"), torch.full((64,), 1e-20)
    assert underflows(lambda: square(x))


@pytest.mark.skipif(not host_target().has_fma, reason="a product by itself underflows")
def test_functions_of_tiny_numbers():
    def fn(x):
        return x.tanh(), x.erf(), x.sin(), x.cos(), x.tan(), x.asin(), x.atan(), x.sinh(), x.expm1()

    x, compiled = torch.logspace(-30, -5, 256), torch.compile(fn, backend="fusewright")
    assert not underflows(lambda: compiled(x))
    torch.testing.assert_close(compiled(x), fn(x), atol=0, rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 128])
def test_attention_with_vanishing_weights(queries):
    # Scores fall evenly through the range in which their exponentials are subnormal, and begin again.
    bias = -(torch.arange(256.0) % 128).expand(1, 1, queries, 256).contiguous()
    inputs = [torch.randn(1, 2, length, 32, requires_grad=True) for length in (queries, 256, 256)]
    upstream = torch.randn(1, 2, queries, 32) * 1e-6

    def step(attend):
        result = attend(*inputs, bias)
        return result, torch.autograd.grad(result, inputs, upstream)

    compiled = torch.compile(lambda *args: F.scaled_dot_product_attention(*args), backend="fusewright")
    assert not underflows(lambda: step(compiled))
    (got, gradients), (want, wanted_gradients) = step(compiled), step(F.scaled_dot_product_attention)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(gradients, wanted_gradients, atol=1e-11, rtol=1e-5)
