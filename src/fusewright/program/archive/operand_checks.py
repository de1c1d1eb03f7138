"""The checks that some of ATen's kernels leave to their callers, which an untrusted graph cannot be relied on to make.

Each becomes a node before the op. Tracing runs it on symbolic sizes, and the last resort on the real tensors.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from fusewright.program.archive.allowed_ops import name_of
from fusewright.support import torch_private

# Takes the op's arguments, as attributes with the names in its schema.
Check = Callable[[Any], None]
_CHECKS: dict[str, Check] = {}
_LSTM_GATES = 4
_BAG_MODES = (0, 1, 2)
# The kernel for int8 weights loads so many terms at once, and has no tail.
_INT8_TERMS = 16


def has_check(op: Any) -> bool:
    return isinstance(op, torch_private.OpOverload) and op.namespace == "aten" and name_of(op) in _CHECKS


def insert_before(node: fx.Node) -> None:
    """Adds the check for a call, if its op has one."""
    op: Any = node.target
    if has_check(op):
        with node.graph.inserting_before(node):
            node.graph.call_function(check_operands, (op, *node.args), node.kwargs).meta = dict(node.meta)


def check_operands(op: Any, /, *args: Any, **kwargs: Any) -> None:
    parameters = torch_private.schema(op).arguments
    defaults = {each.name: each.default_value for each in parameters}
    by_position = dict(zip(defaults, args, strict=False))
    _CHECKS[name_of(op)](SimpleNamespace(**(defaults | by_position | kwargs)))


def _check_of(*names: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


def _require(holds: Any, message: str) -> None:
    """Fails the call unless a truth about sizes, or a tensor of truths about values, `holds`."""
    if isinstance(holds, torch.Tensor):
        torch.ops.aten._assert_async.msg(holds.all(), message)
        return
    if isinstance(holds, torch.SymBool) and torch_private.symbolic_parts(holds)[2] is None:
        # A size from data has no example. Tracing would take it on trust, so the call must test it.
        torch.ops.aten._assert_scalar.default(holds, message)
    elif not holds:
        raise RuntimeError(message)


def _require_shape(tensor: torch.Tensor, shape: tuple[Any, ...], what: str) -> None:
    _require(tensor.dim() == len(shape), f"{what} has the wrong rank")
    for found, wanted in zip(tensor.shape, shape, strict=True):
        _require(found == wanted, f"{what} has the wrong shape")


@_check_of(
    "native_batch_norm",
    "_batch_norm_no_update",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
)
def _batch_norm(given: Any) -> None:
    uses_statistics = not getattr(given, "training", False)
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (tensor := getattr(given, name, None)) is not None:
            _require_shape(tensor, (given.input.shape[1],), f"batch norm's {name}")
        elif name.startswith("running"):
            _require(not uses_statistics, f"batch norm needs its {name}")


@_check_of("_weight_norm", "_weight_norm_interface")
def _weight_norm(given: Any) -> None:
    # -1 stands for the norm of the whole weight, which takes no special kernel.
    if given.dim != -1:
        _require(given.g.numel() == given.v.shape[given.dim], "weight norm needs one magnitude for each slice")


@_check_of("scaled_dot_product_attention")
def _attention(given: Any) -> None:
    _require(given.key.shape[-2] == given.value.shape[-2], "attention needs as many values as keys")
    if given.enable_gqa:
        _require((given.key.shape[-3] > 0) & (given.value.shape[-3] > 0), "grouped attention needs a head")


@_check_of("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
def _fused_attention(given: Any) -> None:
    heads = given.num_heads if hasattr(given, "num_heads") else given.num_head
    _require(heads > 0, "attention needs a head")
    _require(given.qkv_bias.dtype == given.qkv_weight.dtype, "attention needs a bias of its weight's dtype")


@_check_of("lstm")
def _lstm(given: Any) -> None:
    """Checks what `nn.LSTM` does. A layer's weights are those of input and hidden, biases, and any projection."""
    _require(given.input.dim() == 3 and len(given.hx) == 2, "an LSTM needs a batch of sequences and two states")
    hidden, cell = given.hx
    directions = 1 + bool(given.bidirectional)
    runs = given.num_layers * directions
    batch = given.input.shape[0 if given.batch_first else 1]
    width = hidden.shape[-1]
    cell_width = cell.shape[-1]
    _require_shape(hidden, (runs, batch, width), "an LSTM's hidden state")
    _require_shape(cell, (runs, batch, cell_width), "an LSTM's cell state")
    gates = _LSTM_GATES * cell_width
    biases = [(gates,), (gates,)] if given.has_biases else []
    projection = [(width, cell_width)] if width != cell_width else []
    _require(len(given.params) == runs * (2 + len(biases) + len(projection)), "an LSTM has the wrong count of weights")
    weights = iter(given.params)
    for run in range(runs):
        depth = given.input.shape[2] if run < directions else width * directions
        for shape in ((gates, depth), (gates, width), *biases, *projection):
            _require_shape(next(weights), shape, "a weight of an LSTM")


@_check_of("_weight_int4pack_mm_for_cpu")
def _int4_product(given: Any) -> None:
    depth = given.self.shape[-1]
    columns = given.mat2.shape[0]
    _require(depth % given.qGroupSize == 0, "a product of int4 needs whole groups")
    _require_shape(given.mat2, (columns, depth // 2), "a packed int4 weight")
    _require_shape(given.qScaleAndZeros, (depth // given.qGroupSize, columns, 2), "the scales of an int4 weight")
    is_plain = given.qScaleAndZeros.is_contiguous() and given.qScaleAndZeros.dtype == given.self.dtype
    _require(is_plain, "the scales of an int4 weight must be contiguous, and of the input's dtype")


@_check_of("_weight_int8pack_mm")
def _int8_product(given: Any) -> None:
    _require(given.self.shape[-1] % _INT8_TERMS == 0, f"a product of int8 needs a multiple of {_INT8_TERMS} terms")
    _require(given.scales.is_contiguous(), "the scales of an int8 weight must be contiguous")


@_check_of("_fft_c2c", "_fft_r2c", "_fft_c2r")
def _fft(given: Any) -> None:
    dims = list(given.dim)
    are_distinct = len(dims) == len(set(dims)) > 0
    _require(are_distinct and all(0 <= dim < given.self.dim() for dim in dims), "an FFT has bad dimensions")
    if (length := getattr(given, "last_dim_size", None)) is not None:
        _require(given.self.shape[dims[-1]] == length // 2 + 1, "an inverse FFT needs half of the spectrum")


@_check_of("repeat_interleave")
def _repeat_interleave(given: Any) -> None:
    # Without `output_size`, ATen makes this check itself.
    if isinstance(given.repeats, torch.Tensor) and given.output_size is not None:
        in_range = (given.repeats >= 0) & (given.repeats <= given.output_size)
        _require(in_range, "repeats must be from 0 to output_size")


@_check_of("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(given: Any) -> None:
    _require(given.mode in _BAG_MODES, "an embedding bag needs sum, mean or max as its mode")
    offsets = given.offsets
    count = given.indices.numel()
    _require((offsets.numel() > 0) | (count == 0), "an embedding bag needs an offset")
    previous = torch.nn.functional.pad(offsets, (1, 0))[:-1]
    _require((previous <= offsets) & (offsets <= count), "the offsets of an embedding bag must rise within its indices")


@_check_of("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
def _antialiased(given: Any) -> None:
    # The overload that lacks these takes either sizes or scales, and works out the others.
    for dim, name in ((-2, "scales_h"), (-1, "scales_w")):
        if scale := getattr(given, name, None):
            _require(given.output_size[dim] <= given.self.shape[dim] * scale, "an image's scale needs a smaller result")


@_check_of("lu_unpack")
def _lu_unpack(given: Any) -> None:
    *batch, rows, columns = given.LU_data.shape
    if given.unpack_pivots:
        _require_shape(given.LU_pivots, (*batch, torch.sym_min(rows, columns)), "the tensor of pivots")


@_check_of("linalg_eigvals", "linalg_eig")
def _eigenvalues(given: Any) -> None:
    _require(given.self.isfinite(), "a matrix must be finite to have eigenvalues")


@_check_of("_trilinear")
def _trilinear(given: Any) -> None:
    """Allows only the form that `bilinear` decomposes to."""
    dims = [list(each) for each in (given.expand1, given.expand2, given.expand3, given.sumdim)]
    _require(dims == [[1, 3], [0], [1, 2], [2, 3]] and given.unroll_dim == 1, "a trilinear product has bad dimensions")
    _require(given.i2.dim() == 3, "a bilinear weight has the wrong rank")
    _require_shape(given.i1, (given.i1.shape[0], given.i2.shape[1]), "a bilinear product's first input")
    _require_shape(given.i3, (given.i1.shape[0], given.i2.shape[2]), "a bilinear product's second input")


@_check_of("rrelu_with_noise_functional")
def _randomised_relu(given: Any) -> None:
    _require_shape(given.noise, given.self.shape, "the noise of rrelu")
    _require(not given.training or given.noise.is_contiguous(), "the noise of rrelu must be contiguous")
