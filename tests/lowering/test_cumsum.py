import pytest
import torch

import fusewright


def counts(mask, numbers):
    return mask.cumsum(-1), numbers.cumsum(0), numbers.t().cumsum(1, dtype=torch.int8)


@pytest.mark.parametrize("dynamic", [False, True])
def test_small_integer_scans_are_generated(dynamic):
    compiled = torch.compile(counts, backend="fusewright", dynamic=dynamic)
    for length in (67, 16, 1, 300):
        args = torch.rand(3, length) > 0.5, torch.randint(-100, 100, (length, 5), dtype=torch.int32)
        torch.testing.assert_close(compiled(*args), counts(*args), check_stride=length > 1)
    assert not fusewright.explain(counts, *args).fallbacks


def test_float_scans_run_in_aten():
    (fallback,) = fusewright.explain(lambda x: x.cumsum(0), torch.randn(9)).fallbacks
    assert "integer" in fallback.reason
