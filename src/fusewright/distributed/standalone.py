"""Compiles one op by itself, so that a call in eager runs the same kernels as a call in a graph."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fusewright import loader, pipeline
from fusewright.distributed.plan import Plan
from fusewright.runtime.frozen import Runner
from fusewright.support import torch_private
from fusewright.targets import find_target

_MOST_PROGRAMS = 64
# Distinct, so that tracing gives each its own symbol, and typical, since kernels are scheduled for them.
_TYPICAL = {"batch": 2, "queries": 1024, "keys": 1536}


class _Operand(NamedTuple):
    """The layout of one argument. A size that is a name may be anything from 2 up."""

    sizes: tuple[int | str, ...]
    dtype: torch.dtype
    device: torch.device
    positions_first: bool


def has_positions_first(x: torch.Tensor) -> bool:
    """Whether a tensor is a transposed `[batch, position, head, depth]`, as the projections of a model are."""
    return x.dim() == 4 and bool(x.stride(1) < x.stride(2))


def empty(sizes: Sequence[Any], positions_first: bool, **options: Any) -> torch.Tensor:
    if positions_first:
        return torch.empty(sizes[0], sizes[2], sizes[1], sizes[3], **options).transpose(1, 2)
    return torch.empty(sizes, **options)


def program_for(op: Any, tensors: Sequence[torch.Tensor], settings: tuple[Any, ...], plan: Plan) -> Runner | None:
    """The compiled program for one call of an op, or None if the op is not generated.

    The first batch and length get a program of their own; all others share one.
    """
    exact = tuple(_Operand((*x.shape,), x.dtype, x.device, has_positions_first(x)) for x in tensors)
    is_square = exact[0].sizes[2] == exact[1].sizes[2]
    general = tuple(
        _generalised(x, "keys" if at in (1, 2) and not is_square else "queries") for at, x in enumerate(exact)
    )
    seen = _first_seen(op, general, plan)
    if not seen:
        seen.append(exact)
    return _compiled(op, exact if seen[0] == exact else general, settings, plan)


def _generalised(operand: _Operand, length: str) -> _Operand:
    names = {0: "batch", 2: length}
    sizes = tuple(size if size == 1 else names.get(dim, size) for dim, size in enumerate(operand.sizes))
    return operand._replace(sizes=sizes)


@functools.lru_cache(_MOST_PROGRAMS)
def _first_seen(*_: object) -> list[tuple[_Operand, ...]]:
    return []


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(op: Any, operands: tuple[_Operand, ...], settings: tuple[Any, ...], _: Plan) -> Runner | None:
    with torch_private.disable_current_modes(), torch_private.disable_torch_function():
        mode = torch_private.FakeTensorMode(shape_env=ShapeEnv())
        typical = mode.from_tensor(torch.empty(*_TYPICAL.values(), device="meta"), static_shapes=False)
        named: dict[int | str, Any] = dict(zip(_TYPICAL, typical.shape, strict=True))
        with mode:
            examples = [
                empty([named.get(size, size) for size in x.sizes], x.positions_first, dtype=x.dtype, device=x.device)
                for x in operands
            ]
            graph = make_fx(lambda *tensors: tuple(op(*tensors, *settings)))(*examples)
        compilation = pipeline.compile_graph(graph, find_target())
        return None if compilation.fallbacks else loader.load(compilation, trusts_layouts=False)
