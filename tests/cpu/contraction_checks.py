import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fusewright
from fusewright.llvm.target import named_targets

# The other targets differ from these only in their integer and bfloat16 instructions.
RUNNABLE_TARGETS = [name for name in ("sse2", "avx2", "avx512", "neon") if named_targets()[name].runs_here]


def kernel_count(fn, *args):
    return fusewright.explain(fn, *args).host_ir.count("Launch ")


def check(fn, *args):
    """Generated code alone gives eager's layout and special values, and an error of the same order as eager's."""
    assert not fusewright.explain(fn, *args).fallbacks
    exact = fn(*tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args))
    results = torch.compile(fn, backend="fusewright", dynamic=False)(*args), fn(*args), exact
    for got, want, truth in zip(*map(tree_leaves, results), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert all(
            a == b for a, b, n in zip(got.stride(), want.stride(), want.shape, strict=True) if n > 1 and want.numel()
        )
        finite = want.isfinite() & want.is_floating_point()  # all others must be equal
        torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
        if finite.any():
            ours, eagers = ((each - truth)[finite].abs().max() for each in (got, want))
            assert ours <= 4 * eagers + 4 * torch.finfo(want.dtype).eps * truth[finite].abs().max()
