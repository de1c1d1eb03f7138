"""The yardstick for the "high" precision: eager with its operands rounded as a GPU's TF32 rounds them."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# The positions of the operands that a GPU rounds.
_ROUNDED = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
    aten.convolution_backward.default: (0, 1, 2),
}


def as_tf32(floats):
    """The nearest numbers of 11 bits."""
    return ((floats.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class SimulatedTf32(TorchDispatchMode):
    """Rounds the operands of eager's products. Attention stays exact."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args = list(args)
        for at in _ROUNDED.get(op, ()):
            args[at] = as_tf32(args[at])
        return op(*args, **(kwargs or {}))


@contextmanager
def at_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def relative_error(got, exact):
    got, exact = (torch.cat([torch.as_tensor(each).flatten() for each in tree_leaves(tree)]) for tree in (got, exact))
    return ((got - exact).norm() / exact.norm()).item()


def errors_of(got, model, args):
    """The relative error of a model's result, and that of TF32."""
    exact = model(*args)
    with SimulatedTf32():
        return relative_error(got, exact), relative_error(model(*args), exact)
