"""`interpolate` as gathers and sums that pick eager's pixels.

Which pixel eager picks depends on how its kernels round, and on which of them it chooses, so this follows ATen's CPU
kernels step by step. What depends on a size is computed with tensors, so that a dynamic one needs no guard.
"""

import functools
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusewright.lowering.table import aten, math_type
from fusewright.support import torch_private

Mode = Literal["nearest", "nearest-exact", "linear", "cubic"]
# For each position along an axis of the result: the pixel that it reads, and the weight of that unless it is 1.
Tap = tuple[Tensor, Tensor | None]

MODES: dict[str, Mode] = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SHARPNESS = -0.75
# Eager finds a pixel in float32, which holds every position and half-position up to here.
_LONGEST_EXACT_SIDE = 1 << 23
# Eager has a general kernel, and a vectorised one for small images and for channels-last images with many channels.
_SMALL_HEIGHT_PLUS_WIDTH = 128
_FEW_CHANNELS = 3


def _multiply_add(x: Tensor, factor: Tensor | float, term: float, *, rounds_once: bool) -> Tensor:
    """`x * factor + term`. With `rounds_once` it is fused, by way of float64, which holds the product exactly."""
    return ((x.double() if rounds_once else x) * factor + term).to(x.dtype)


@dataclass(frozen=True)
class _Axis:
    """One axis of an image, with its length before and after resizing.

    `factor` is the user's, and None if the lengths decide.
    """

    before: Any
    after: Any
    factor: float | None
    aligns_corners: bool
    device: torch.device

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def positions(self, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.arange(self.after, device=self.device).to(dtype)

    def at_most(self, size: Any, limit: Any) -> Tensor:
        """`size <= limit` as a tensor.

        It is a constant where tracing knows the answer, so that kernels hold only the arithmetic that they need.
        """
        known = torch_private.statically_known_true
        holds = known(size <= limit)
        if holds or known(size > limit):
            return self.number(holds, torch.bool)
        return self.number(size) <= self.number(limit)

    def grows(self, times: int) -> Tensor:
        return self.at_most(self.after, self.before * times) & self.at_most(self.before * times, self.after)

    def step(self, dtype: torch.dtype) -> Tensor:
        """The distance in the input between neighbours in the result."""
        if self.aligns_corners:
            return self.number(self.before - 1, dtype) / self.number(self.after - 1, dtype).clamp_min(1)
        if self.factor is not None:
            return self.number(1 / self.factor, dtype)
        return self.number(self.before, dtype) / self.number(self.after, dtype)

    def centres(self, dtype: torch.dtype, *, rounds_once: bool) -> Tensor:
        """Where each position of the result lies in the input."""
        if self.aligns_corners:
            return self.positions(dtype) * self.step(dtype)
        return _multiply_add(self.positions(dtype) + 0.5, self.step(dtype), -0.5, rounds_once=rounds_once)

    def pixel(self, place: Tensor) -> Tensor:
        """The pixel that a place lies in. Eager rounds even a float64 place to float32 first."""
        return torch.minimum(place.float().floor().long(), self.number(self.before - 1))

    def inside(self, pixel: Tensor) -> Tensor:
        return torch.minimum(pixel, self.number(self.before - 1)).clamp_min(0)

    @property
    def repeats(self) -> int | None:
        """How often each pixel is repeated, if every kernel of every device picks the same nearest one."""
        known = torch_private.statically_known_true
        exact = (times for times in (1, 2, 4, 8) if known(self.after == self.before * times))
        return next((times for times in exact if self.factor in (None, times)), None)


def _eager_fuses(device: torch.device, *, is_dispatched: bool = True) -> bool:
    """Whether ATen was built with fused multiply-adds. On x86, only the kernels that it picks by CPU have them."""
    if device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    return is_dispatched and torch.backends.cpu.get_cpu_capability() != "DEFAULT"


@functools.cache
def _linear_kernel_fuses(rank: int, dim: int, *, is_backward: bool, is_vectorised: bool) -> bool:
    """Asks one of eager's CPU kernels whether it finds a centre along `dim` with a fused multiply-add.

    That was up to the compiler of the PyTorch wheel, and differs between kernels and between releases.
    """
    # Under this factor, the weight of this pixel at this position shows how the centre was rounded.
    axis = _Axis(200, 340, 1.7, False, torch.device("cpu"))
    position = 54
    pixel = 32

    def along_dim(own: Any, others: Any) -> list[Any]:
        return [own if each == dim else others for each in range(rank)]

    def impulse(length: int, at: int) -> Tensor:
        image = torch.zeros((1, _FEW_CHANNELS + 1, *along_dim(length, 2)), dtype=torch.float32, device="cpu")
        image.select(2 + dim, at).fill_(1)
        return image.movedim(1, -1).contiguous().movedim(-1, 1) if is_vectorised else image

    name = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")[rank - 1]
    sizes = along_dim(axis.after, 2)
    options = (False, *along_dim(axis.factor, None))
    with torch_private.disable_current_modes():
        image = impulse(axis.before, pixel)
        if is_backward:
            backward = getattr(aten, f"{name}_backward").default
            weights = backward(impulse(axis.after, position), sizes, image.shape, *options).select(2 + dim, pixel)
        else:
            weights = getattr(aten, name).default(image, sizes, *options).select(2 + dim, position)
        return bool(weights.max() == axis.centres(torch.float32, rounds_once=True)[position].frac())


def _linear_centres(
    axes: Sequence[_Axis], dim: int, dtype: torch.dtype, is_vectorised: Tensor, *, is_backward: bool
) -> Tensor:
    """The centres along one axis, rounded as by the kernel that eager chooses."""
    axis = axes[dim]
    if axis.device.type != "cpu":
        return axis.centres(dtype, rounds_once=True)
    fuses = functools.partial(_linear_kernel_fuses, len(axes), dim, is_backward=is_backward)
    general = axis.centres(dtype, rounds_once=fuses(is_vectorised=False))
    if fuses(is_vectorised=True) == fuses(is_vectorised=False):
        return general
    return torch.where(is_vectorised, axis.centres(dtype, rounds_once=fuses(is_vectorised=True)), general)


def _nearest_when_vectorised(axis: _Axis, mode: Mode) -> Tensor:
    """The pixels that eager's vectorised kernel picks. Backward picks these too, whichever kernel ran forward."""
    if mode == "nearest-exact":
        return axis.pixel((axis.positions(torch.float32) + 0.5) * axis.step(torch.float32))
    positions = axis.positions()
    scaled = axis.pixel(axis.positions(torch.float32) * axis.step(torch.float32))
    return torch.where(axis.grows(1), positions, torch.where(axis.grows(2), positions >> 1, scaled))


def _nearest_in_general(axis: _Axis, mode: Mode, dtype: torch.dtype) -> Tensor:
    if mode == "nearest":
        return axis.pixel(axis.positions(dtype) * axis.step(dtype))
    return axis.pixel(axis.centres(dtype, rounds_once=_eager_fuses(axis.device)).clamp_min(0) + 0.5)


def _linear_taps(axis: _Axis, centres: Tensor) -> list[Tap]:
    centres = centres.clamp_min(0)
    is_unchanged = axis.grows(1)
    low = axis.pixel(centres)
    share = torch.where(is_unchanged, 0, (centres - low).clamp(0, 1))
    first, second = (torch.where(is_unchanged, axis.positions(), each) for each in (low, axis.inside(low + 1)))
    return [(first, 1 - share), (second, share)]


def _cubic_taps(axis: _Axis, dtype: torch.dtype, *, rounds_once: bool) -> list[Tap]:
    centres = axis.centres(dtype, rounds_once=rounds_once)
    low = axis.pixel(centres)
    share = (centres - low).clamp(0, 1)

    def near(distance: Tensor) -> Tensor:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        # PyTorch's wheels fuse just this one step. It shows once the weight is rounded to a half type.
        linear = _SHARPNESS * distance - 5 * _SHARPNESS
        return _multiply_add(linear, distance, 8 * _SHARPNESS, rounds_once=rounds_once) * distance - 4 * _SHARPNESS

    weights = far(share + 1), near(share), near(1 - share), far(1 - share + 1)
    return [(axis.inside(low + offset), weight) for offset, weight in enumerate(weights, -1)]


def _is_channels_last(x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """Whether an image is dense and channels-last. One with a single pixel or a single channel always counts."""
    at_most = axes[0].at_most
    layout = layout_of_result(x)
    is_channels_last = layout != torch.contiguous_format and x.is_contiguous(memory_format=layout)
    return at_most(math.prod(x.shape[2:]), 1) | at_most(x.size(1), 1) | is_channels_last


def _is_vectorised(x: Tensor, axes: Sequence[_Axis], mode: Mode) -> Tensor:
    """Whether eager chooses its vectorised kernel."""
    at_most = axes[0].at_most
    if len(axes) == 1 or mode == "cubic":
        return axes[0].number(False, torch.bool)
    channels = x.size(1)
    is_chosen = at_most(_FEW_CHANNELS + 1, channels) & _is_channels_last(x, axes)
    if len(axes) == 2:
        is_chosen = is_chosen | at_most(axes[0].after + axes[1].after, _SMALL_HEIGHT_PLUS_WIDTH)
    if len(axes) == 2 and mode == "linear" and torch.get_num_threads() == 1:
        is_chosen = is_chosen | (at_most(channels, _FEW_CHANNELS) & at_most(_FEW_CHANNELS, channels))
    return is_chosen


def _forward_taps(axes: Sequence[_Axis], dim: int, mode: Mode, stored: torch.dtype, is_vectorised: Tensor) -> list[Tap]:
    axis = axes[dim]
    dtype = math_type(stored) if stored.is_floating_point else torch.float32
    if mode in ("nearest", "nearest-exact"):
        pixels = _nearest_when_vectorised(axis, mode), _nearest_in_general(axis, mode, dtype)
        return [(torch.where(is_vectorised, *pixels), None)]
    if mode == "linear":
        taps = _linear_taps(axis, _linear_centres(axes, dim, dtype, is_vectorised, is_backward=False))
    else:
        taps = _cubic_taps(axis, dtype, rounds_once=_eager_fuses(axis.device))
    if stored == dtype or axis.device.type != "cpu":
        return taps
    # The general kernel keeps its weights in the image's own half type.
    weights: list[Any] = [weight for _, weight in taps]
    rounded = [weight.to(stored) for weight in weights]
    if mode == "linear":
        rounded[0] = 1 - rounded[1]
    chosen = (torch.where(is_vectorised, *pair) for pair in zip(weights, rounded, strict=True))
    return [(at, weight) for (at, _), weight in zip(taps, chosen, strict=True)]


def _backward_taps(axes: Sequence[_Axis], dim: int, mode: Mode, grad: Tensor) -> list[Tap]:
    axis = axes[dim]
    dtype = math_type(grad.dtype)
    if mode == "linear":
        return _linear_taps(axis, _linear_centres(axes, dim, dtype, _is_channels_last(grad, axes), is_backward=True))
    if mode != "cubic":
        return [(_nearest_when_vectorised(axis, mode), None)]
    taps: list[Any] = _cubic_taps(axis, dtype, rounds_once=_eager_fuses(axis.device, is_dispatched=False))
    # Unlike forward, it only copies if the factors change neither side.
    keeps_sizes = functools.reduce(torch.logical_and, (each.grows(1) for each in axes))
    return [
        (torch.where(keeps_sizes, axis.positions(), at), torch.where(keeps_sizes, float(number == 0), weight))
        for number, (at, weight) in enumerate(taps)
    ]


def _along(values: Tensor, later_dims: int) -> Tensor:
    return values[(..., *[None] * later_dims)]


def _blend(x: Tensor, taps: Sequence[list[Tap]], first_dim: int, pixels: Sequence[Tensor] = ()) -> Any:
    """The weighted sum over the taps of each axis that has no pixels chosen yet, innermost first."""
    if len(pixels) == len(taps):
        return aten._unsafe_index(x, [*[None] * first_dim, *pixels])
    terms = []
    later = len(taps) - len(pixels) - 1
    for at, weight in taps[len(pixels)]:
        term = _blend(x, taps, first_dim, [*pixels, _along(at, later)])
        terms.append(term if weight is None else term * _along(weight, x.dim() - first_dim - len(pixels) - 1))
    return functools.reduce(torch.add, terms)


def _blends_rows_first(x: Tensor, axes: Sequence[_Axis], mode: Mode) -> bool:
    """Whether to blend along each row first, and then between rows.

    Only a blend along rows takes gathers. Unless rows are dropped, several rows of the result share each one.
    """
    if len(axes) == 1 or mode.startswith("nearest") or x.device.type != "cpu":
        return False
    keeps_rows = all(torch_private.statically_known_true(axis.before <= axis.after) for axis in axes[:-1])
    return keeps_rows and layout_of_result(x) == torch.contiguous_format


def _axes(mode: Mode, x: Tensor, before: Sequence[Any], after: Sequence[Any], options: Sequence[Any]) -> list[_Axis]:
    """The axes that an op resizes, or none if it is left to ATen. `options` are its last arguments."""
    is_nearest = mode.startswith("nearest")
    known = torch_private.statically_known_true
    aligns_corners, *factors = (False, *options) if is_nearest else options
    # Eager resizes bytes in fixed-point arithmetic, and refuses other integers and empty images.
    if x.dtype not in _FLOATS and not (is_nearest and x.dtype == torch.uint8):
        return []
    if any(known(size <= 0) for size in (x.size(1), *before, *after)):
        return []
    axes = [
        _Axis(old, new, factor if factor and factor > 0 else None, aligns_corners, x.device)
        for old, new, factor in zip(before, after, [*factors, None, None, None], strict=False)
    ]
    # Other devices have shortcuts of their own, for a side that a factor leaves unchanged.
    is_alike = (axis.repeats is not None if is_nearest else not 1 < (axis.factor or 0) < 2 for axis in axes)
    return axes if x.device.type == "cpu" or all(is_alike) else []


def layout_of_result(x: Tensor) -> torch.memory_format:
    """`suggest_memory_format`, without its guards where the tensor is plainly contiguous."""
    known = torch_private.statically_known_true
    if x.dim() < 4 or (known(x.stride(-1) == 1) and known(x.stride(1) == x.size(2) * x.stride(2))):
        return torch.contiguous_format
    layout: torch.memory_format = torch_private.suggest_memory_format(x)
    return layout


def is_one_image_of_bytes(x: Tensor) -> bool:
    """Whether a tensor is a channels-last batch of one image of bytes, as `image.permute(2, 0, 1)[None]` is."""
    known = torch_private.statically_known_true
    if x.dtype != torch.uint8 or x.dim() != 4 or not known(x.size(0) == 1):
        return False
    is_last = known(x.stride(1) == 1) and known(x.stride(3) == x.size(1)) and known(x.size(1) > 1)
    return bool(is_last and known(x.stride(2) >= x.size(3) * x.stride(3)))


@functools.cache
def ignores_batch_stride(name: str) -> bool:
    """Whether an op keeps such an image channels-last, whatever the batch stride. In PyTorch 2.16 the blends do."""
    with torch_private.disable_current_modes():
        image = torch.zeros(2, 2, 3, dtype=torch.uint8, device="cpu").permute(2, 0, 1)[None]
        return "nearest" not in name and not aten.upsample_bilinear2d.default(image, (3, 3), False).is_contiguous()


def _repeated_sizes(axes: Sequence[_Axis], mode: Mode) -> list[Any] | None:
    """Each axis's length and its repeats in turn, if resizing only repeats pixels, which takes no table of them."""
    is_exact = all(torch_private.statically_known_true(axis.after <= _LONGEST_EXACT_SIDE) for axis in axes)
    if not mode.startswith("nearest") or not is_exact or any(axis.repeats is None for axis in axes):
        return None
    return [size for axis in axes for size in (axis.before, axis.repeats)]


def _resize(mode: Mode, x: Tensor, sizes: Sequence[Any], *options: Any) -> Any:
    if not (axes := _axes(mode, x, x.shape[2:], sizes, options)):
        return NotImplemented
    if unproven := [size for size in sizes if not torch_private.statically_known_true(size > 0)]:
        least = functools.reduce(torch.minimum, (torch.full((), size, device="cpu") for size in unproven))
        aten._assert_async.msg(least > 0, "Input and output sizes should be greater than 0")
    if (repeated := _repeated_sizes(axes, mode)) is not None:
        spread = x[(..., *(slice(None), None) * len(axes))].expand(*x.shape[:2], *repeated)
        return spread.reshape(*x.shape[:2], *sizes).clone(memory_format=layout_of_result(x))
    is_vectorised = _is_vectorised(x, axes, mode)
    taps = [_forward_taps(axes, dim, mode, x.dtype, is_vectorised) for dim in range(len(axes))]
    if _blends_rows_first(x, axes, mode):
        resized = _blend(_blend(x, taps[-1:], x.dim() - 1), taps[:-1], 2)
    else:
        resized = _blend(x, taps, 2)
    return resized.to(x.dtype).clone(memory_format=layout_of_result(x))


def _resize_backward(mode: Mode, grad: Tensor, sizes: Sequence[Any], shape: Sequence[Any], *options: Any) -> Any:
    if not (axes := _axes(mode, grad, shape[2:], sizes, options)):
        return NotImplemented
    if (repeated := _repeated_sizes(axes, mode)) is not None:
        spread = grad.reshape(*shape[:2], *repeated).sum(list(range(3, 2 + len(repeated), 2)))
    else:
        spread = _scattered(grad, axes, mode)
    follows_grad = mode == "linear" or (mode != "cubic" and len(axes) == 2)
    return spread.to(grad.dtype).clone(
        memory_format=layout_of_result(grad) if follows_grad else torch.contiguous_format
    )


def _scattered(grad: Tensor, axes: Sequence[_Axis], mode: Mode) -> Tensor:
    # The sums are contiguous, so a channels-last gradient is permuted, and a pixel's channels are added together.
    channels = 1 if layout_of_result(grad) == torch.contiguous_format else grad.dim() - 1
    spread = grad.to(math_type(grad.dtype)).movedim(1, channels)
    for number, axis in enumerate(axes):
        dim = number + (2 if channels == 1 else 1)
        total = spread.new_zeros((*spread.shape[:dim], axis.before, *spread.shape[dim + 1 :]))
        for at, weight in _backward_taps(axes, number, mode, grad):
            total = total.index_add(
                dim, at, spread if weight is None else spread * _along(weight, grad.dim() - dim - 1)
            )
        spread = total
    return spread.movedim(channels, 1)


def resizing_decompositions() -> dict[Any, Any]:
    return {
        getattr(aten, name + ending).default: functools.partial(rewrite, mode)
        for name, mode in MODES.items()
        for ending, rewrite in (("", _resize), ("_backward", _resize_backward))
    }
