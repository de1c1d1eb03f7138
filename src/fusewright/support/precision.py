"""What PyTorch's settings allow of the precision of float32 products on a CPU."""

from typing import Any, NamedTuple

import torch

_REDUCED = ("tf32", "bf16")


class Precision(NamedTuple):
    """For each kind of product, whether an error like TF32's will do."""

    rounds_matmuls: bool = False
    rounds_convolutions: bool = False

    @classmethod
    def in_force(cls) -> "Precision":
        """Reads the `fp32_precision` settings, one of which `set_float32_matmul_precision` sets.

        Convolutions follow matmuls unless they have a setting of their own.
        """
        backend: Any = torch.backends.mkldnn
        matmul = backend.matmul.fp32_precision
        convolution = backend.conv.fp32_precision
        return cls(matmul in _REDUCED, (matmul if convolution == "none" else convolution) in _REDUCED)


HIGHEST = Precision()
