"""Compiles the pieces that Dynamo cuts a graph into under `DistributedDataParallel`.

There is a piece for each bucket of gradients, so that a bucket is sent while the earlier layers' backward runs.
Dynamo's `DDPOptimizer` hands them over one at a time, with fake inputs, and gets the next one's inputs in either of
two ways. If it sees that AOTAutograd ran, it calls the compiled piece, whose first call must return fake tensors.
Otherwise it runs the piece's own graph on the fake inputs. Only the second way suits every piece, since one may come
from the disk cache, or run unfused, or need no wrapper of AOTAutograd's.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.passes.unfused import Reporter
from fusewright.ir.origin import Origin
from fusewright.support import torch_frames, torch_private

_REMEMBERED_SIZES = 256


def compile_piece(
    module: fx.GraphModule, inputs: Sequence[Any], compile_graph: Callable[[], Callable[..., Any]], report: Reporter
) -> Callable[..., Any]:
    """Compiles one piece, and gives the function that runs it. `compile_graph` treats it as a whole graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, example in zip(placeholders, inputs, strict=True):
        # Dynamo's own example of an intermediate shows it as it was at the end of the whole graph.
        node.meta["example_value"] = example
    with torch_frames.hidden_from_ddp_optimizer():
        compiled = compile_graph()
    # Dynamo guards the layouts of the frame's own tensors, but not of those that an earlier piece made.
    unguarded = [at for at, node in enumerate(placeholders) if not torch_frames.is_frame_input(node)]
    is_as_traced = _layout_test(inputs, unguarded)
    cause = "an earlier bucket's result has other strides than were traced, so this bucket's graph runs unfused"
    note = functools.cache(lambda: report(Origin("DistributedDataParallel"), cause))

    def run(*arguments: Any) -> Any:
        if is_as_traced(arguments):
            return compiled(*arguments)
        note()
        return module.forward(*arguments)

    return run


def _layout_test(examples: Sequence[Any], positions: Sequence[int]) -> Callable[[Sequence[Any]], bool]:
    """A function that says of a call whether the tensors at these positions have the strides that tracing gave."""
    tensors = [at for at in positions if torch_private.storage_of(examples[at]) is not None]
    integers = [at for at, each in enumerate(examples) if isinstance(each, torch.SymInt)]
    traced_integers = [_formula(examples[at]) for at in integers]
    traced_sizes = [_formula(size) for at in tensors for size in examples[at].shape]
    traced_strides = [_formula(stride) for at in tensors for stride in examples[at].stride()]

    @functools.lru_cache(_REMEMBERED_SIZES)
    def matches(numbers: tuple[int, ...], sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        known = dict(zip([*traced_strides, *traced_sizes, *traced_integers], [*strides, *sizes, *numbers], strict=True))
        symbols = {each: value for each, value in known.items() if getattr(each, "is_Symbol", False)}
        dimensions = zip(sizes, strides, traced_strides, strict=True)
        return all(size < 2 or _may_equal(traced, stride, symbols) for size, stride, traced in dimensions)

    def is_as_traced(arguments: Sequence[Any]) -> bool:
        numbers = tuple(arguments[at] for at in integers)
        sizes = tuple(size for at in tensors for size in arguments[at].shape)
        strides = tuple(stride for at in tensors for stride in arguments[at].stride())
        return matches(numbers, sizes, strides)

    return is_as_traced


def _formula(number: int | torch.SymInt) -> Any:
    return number if isinstance(number, int) else torch_private.symbolic_parts(number)[0]


def _may_equal(formula: Any, stride: int, symbols: Mapping[Any, int]) -> bool:
    """Whether a stride agrees with its traced formula.

    A stride that no size determines is read off the tensor by the compiled code too.
    """
    if isinstance(formula, int):
        return formula == stride
    return not formula.free_symbols <= symbols.keys() or int(formula.subs(symbols)) == stride
