"""The operators of PT2E and torchao as plain ATen, which fuses, and which an archive holds without either library."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.lowering.table import aten
from fusewright.support import torch_private

Decompositions = dict[Any, Callable[..., Any]]


def _as_number(value: Tensor | float, dtype: torch.dtype) -> Tensor | float:
    return value.reshape(()).to(dtype) if isinstance(value, Tensor) else value


def _quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    inverse = _as_number(1 / _as_number(scale, torch.float64), torch.float32)
    rounded = torch.round(x.float() * inverse) + _as_number(zero_point, torch.float32)
    return rounded.clamp(*(_as_number(each, torch.float32) for each in (low, high))).to(dtype)  # type: ignore[arg-type]


def _dequantize_per_tensor(
    x: Tensor, scale: Any, zero_point: Any, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    shifted = x.to(out_dtype or torch.float32) - _as_number(zero_point, torch.float32)
    return (shifted * _as_number(scale, torch.float64)).to(shifted.dtype)


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1 - axis % like.dim()))


def _quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    rounded = torch.round(x.float() * (1 / _along(scales, axis, x))) + _along(zero_points, axis, x)
    return rounded.clamp(low, high).to(dtype)


def _dequantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    if zero_points is not None:
        # The difference of a byte and a wider integer is exact in float32, which is quicker to work in than int64.
        is_exact = x.itemsize == 1 < zero_points.itemsize and scales.dtype in (torch.float32, torch.float64)
        x = x.float() - _along(zero_points, axis, x).float() if is_exact else x - _along(zero_points, axis, x)
    return (x * _along(scales, axis, x)).to(out_dtype or torch.float32)


def _choose_qparams(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> Any:
    if x.dtype != torch.float32 or dtype.is_floating_point:
        return NotImplemented
    least, most = x.amin().clamp_max(0), x.amax().clamp_min(0)
    scale = ((most - least) / float(high - low)).clamp_min(eps)
    zero_point = (low - torch.round(least / scale)).clamp(low, high)
    return scale.double().reshape(1), zero_point.long().reshape(1)


_PT2E: dict[str, Callable[..., Any]] = {
    "quantize_per_tensor": _quantize_per_tensor,
    "dequantize_per_tensor": _dequantize_per_tensor,
    "quantize_per_channel": _quantize_per_channel,
    "dequantize_per_channel": _dequantize_per_channel,
    "choose_qparams": _choose_qparams,
}


def _unpacked_nibbles(packed: Tensor, block: int, has_halves: bool) -> Tensor:
    """The 4-bit codes of a weight that ATen has packed. It keeps `block` rows at a time as `[depth, block / 2]` bytes.

    A byte holds two neighbouring rows, or in a whole block that `has_halves`, a row of each half.
    """
    rows = packed.shape[0]
    depth = 2 * packed.shape[1]
    whole = rows // block * block
    pieces = []
    for part, height, dim in ((packed[:whole], block, 1 if has_halves else 2), (packed[whole:], rows - whole, 2)):
        if len(part):
            pairs = part.view(-1, depth, height // 2).mT
            pieces.append(torch.stack([pairs & 15, pairs >> 4], dim).reshape(-1, depth))
    return torch.cat(pieces)


@functools.cache
def _nibble_layout() -> tuple[int, bool] | None:
    """How ATen packs 4-bit weights. That depends on the CPU and is nowhere promised, so it is found by trial."""
    with torch_private.disable_current_modes():
        codes = torch.randint(
            16, (112, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu"
        )
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        layouts = (64, True), (32, True), (32, False)
        return next((each for each in layouts if torch.equal(_unpacked_nibbles(packed, *each).int(), codes)), None)


def _int4_product(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Any:
    is_usual = packed.is_contiguous() and all(type(size) is int for size in packed.shape) and len(packed) % 16 == 0
    if (layout := _nibble_layout()) is None or not is_usual:
        return NotImplemented
    codes = _unpacked_nibbles(packed, *layout).unflatten(1, (-1, group))
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0)[..., None]
    return (x.float() @ ((codes.float() - 8) * scales + zeros).flatten(1).T).to(x.dtype)


def decompositions_for(module: torch.nn.Module, *, is_frozen: bool) -> Decompositions:
    """The rewrites for a graph's quantised operators. Unpacking weights pays only if it is done once."""
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    found: Decompositions = {aten._weight_int4pack_mm_for_cpu.default: _int4_product} if is_frozen else {}
    for target in {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}:
        packet: Any = getattr(target, "overloadpacket", target)
        namespace, _, name = str(packet).partition(".")
        if isinstance(packet, torch_private.OpOverloadPacket) and namespace == "quantized_decomposed" and name in _PT2E:
            found |= {getattr(packet, overload): _PT2E[name] for overload in packet.overloads()}
    return found


def as_plain_aten(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with its quantised operators rewritten, and each subclass weight replaced by the tensors inside."""
    table = decompositions_for(program.graph_module, is_frozen=True)
    called = {node.target for node in program.graph.nodes if node.op == "call_function"}
    # These are written in ATen. Export keeps them whole, and AOTAutograd does not.
    if composites := [each for each in called if getattr(each, "namespace", None) == "torchao"]:
        defaults = torch.export.default_decompositions()
        table |= {each: defaults[each] for each in composites if each in defaults}
    held = (*program.state_dict.values(), *program.constants.values())
    is_plain = called.isdisjoint(table) and not any(map(torch_private.is_quantised_subclass, held))
    return program if is_plain else program.run_decompositions(table)
