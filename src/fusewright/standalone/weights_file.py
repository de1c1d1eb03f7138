"""Writes the file of weights, which `c/weights.c` maps and checks, and which kernels read where it lies.

    header | the state | each part | padding | the offset of each part, as `layout.py` numbers them

Each part starts on a cache line, and equal contents are stored once. The checksum covers all but the header, each field
of which the library compares.
"""

import functools
import hashlib
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from fusewright import loader
from fusewright.llvm.builder import CACHE_LINE
from fusewright.program.model import Model
from fusewright.program.plan import VersionPlan
from fusewright.program.weights import Weights
from fusewright.runtime import library
from fusewright.runtime.frozen import Packing, pack_view
from fusewright.runtime.threads import fork_safe
from fusewright.standalone.checksum import STRIPE_BYTES, checksum_of
from fusewright.standalone.layout import STATE_PART, Layout

_MAGIC = b"FWEIGHTS"
# The magic, the library's identity, the file's size, the number of parts and the checksum.
_HEADER = struct.Struct("<8s32sQQQ")


class Binder(NamedTuple):
    """A version's plan, with the kernels that fold its weights on this machine."""

    plan: VersionPlan
    kernel_names: Sequence[str]
    code: bytes

    def bind(self, model: Model) -> dict[Any, Any]:
        """Maps each constant and each input that no call passes to its tensor, or to a function that makes that."""
        plan = self.plan
        kernels = library.kernels_from_object(self.code, self.kernel_names)
        folding = loader.LoadedProgram(plan.freezing.folding, kernels, None, trusts_layouts=False, may_be_native=False)
        bound = plan.bind(_OnDemand(model.weights), folding.interpreted())
        return dict(zip(plan.host.inputs[model.passed :], bound, strict=True)) | plan.host.constants


class _OnDemand:
    """A store of weights that keeps none, so that they pass through memory one at a time."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.slots = weights.slots

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._weights[name]

    def kept(self, name: str) -> Callable[[], torch.Tensor]:
        return functools.partial(self.__getitem__, name)

    def packed(self, name: str, how: Packing, *, is_only_use: bool) -> Callable[[], torch.Tensor]:
        return lambda: pack_view(self[name], how)


def write_weights(path: Path, model: Model, binders: Sequence[Binder], identity: bytes) -> None:
    """Binds the model's weights to each version's plan. Only a library with this `identity` will open the file."""
    layout = Layout(model, [each.plan for each in binders])
    with path.open("w+b") as file, fork_safe():
        file.write(bytes(_HEADER.size))
        offsets = _write_parts(file, model, binders, layout)
        table = struct.pack(f"<{len(offsets)}Q", *offsets)
        file.write(bytes((_HEADER.size - file.tell() - len(table)) % STRIPE_BYTES))
        file.write(table)
        nbytes = file.tell()
        file.seek(_HEADER.size)
        checksum = checksum_of(file)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, identity, nbytes, len(offsets), checksum))


def _write_parts(file: BinaryIO, model: Model, binders: Sequence[Binder], layout: Layout) -> list[int]:
    """Writes the state and all other parts, and returns the offset of each."""
    offsets = {STATE_PART: file.tell()}
    for name in layout.state_offsets:
        _append(file, memory_of(model.weights[name]))
    assert file.tell() == offsets[STATE_PART] + layout.state_bytes
    by_digest: dict[bytes, int] = {}
    for binder, places in zip(binders, layout.places, strict=True):
        bound = binder.bind(model)
        for value, number in places.parts.items():
            if number in offsets:
                continue
            tensor = bound.pop(value)
            content = memory_of(tensor() if callable(tensor) else tensor)
            assert len(content) in layout.parts[number].forms.values(), layout.parts[number]
            digest = hashlib.sha256(content).digest()
            if digest not in by_digest:
                by_digest[digest] = _append(file, content)
            offsets[number] = by_digest[digest]
    return [offsets[number] for number in range(len(layout.parts))]


def _append(file: BinaryIO, content: memoryview) -> int:
    offset = file.tell()
    file.write(content)
    file.write(bytes(-len(content) % CACHE_LINE))
    return offset


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor, from its first element to its last."""
    if not tensor.numel():
        return memoryview(b"")
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span], [1]).view(torch.uint8).numpy().data
