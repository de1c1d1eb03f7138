"""Results whose strides PyTorch's tracing gets wrong. They decide whether a later `reshape` copies."""

import pytest
import torch
from rule_table import check, sample
from torch.testing._internal.two_tensor import TwoTensor


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_floor_division_follows_its_operands(dtype, dynamic):
    table = """
        (a // t) * 2; (t // a) * 2; (t // a[0]) * 2; (t // a[0, 0]) * 2; (t // 2) * 2; t // a; a // t
        torch.div(t, a, rounding_mode='floor') * 2; (t.long() // a.long()) * 2
    """
    a, t = sample(dtype, 5, 7).abs() + 1, sample(dtype, 7, 5).abs().t() + 1
    check(table, exact=True, generated=False, all_accepted=True, dynamic=dynamic, a=a, t=t)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_pads_keep_channels_last(mode):
    table = f"""
        F.pad(x, (1, 1, 2, 1), mode='{mode}'); F.pad(x, (1,) * 6, mode='{mode}') * 2
        F.pad(x[0], (1,) * 4, mode='{mode}')
        F.pad(volume, (1,) * 6, mode='{mode}'); F.pad(volume.contiguous(), (1,) * 6, mode='{mode}')
    """
    x, volume = (sample(torch.float32, *sizes).movedim(-1, 1) for sizes in ((2, 5, 6, 4), (2, 3, 5, 6, 4)))
    check(table, exact=True, all_accepted=True, x=x, volume=volume)


def test_a_tensor_subclass_passes_through():
    def function(x):
        return x // 2, torch.nn.functional.pad(x, (1,) * 4, mode="reflect")

    x = sample(torch.float32, 2, 5, 6, 4).movedim(-1, 1)
    got = torch.compile(function, backend="fusewright", fullgraph=True)(TwoTensor(x, -x))
    torch.testing.assert_close([[each.a for each in got], [each.b for each in got]], [function(x), function(-x)])
