"""Keeps a trace free of the guards that do not affect its answer, so that one version serves all sizes.

PyTorch guards on every question that it asks about a size. Some only choose a library for a convolution. Others look
for a shortcut where a size is 1, such as a `reshape` that needs no copy, and the long way is right for that size too.
"""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch.nn.functional as F
from torch import fx

from fusewright.capture.export.squeezes import sizes_from_data
from fusewright.ir.program import leaves
from fusewright.program.aliasing import CONVOLUTIONS, PRODUCTS, Aliases, aten, packet_of
from fusewright.program.layouts import RESHAPES, strides_come_from, with_strides_read
from fusewright.support import torch_private

_MAY_COPY = RESHAPES | {aten.einsum, aten.tensordot}

# Takes a condition on sizes and whether the example meets it.
IsHarmless = Callable[[Any, Any], bool]


@contextlib.contextmanager
def _without_guarding(is_harmless: IsHarmless) -> Iterator[None]:
    """Has tracing answer a harmless question for the example, with no guard and nothing learnt from it."""
    env = torch_private.TracingContext.get().fake_mode.shape_env
    evaluate = env.evaluate_expr

    def suppressing(orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_suppressed = hint is not None and is_harmless(orig_expr, hint)
        with env.suppress_guards() if is_suppressed else contextlib.nullcontext():
            return evaluate(orig_expr, hint, *args, **kwargs)

    with mock.patch.object(env, "evaluate_expr", suppressing):
        yield


def _finds_sizes_unequal(question: Any, answer: Any) -> bool:
    """Whether a question finds two sizes unequal. One about 0 does not count, since a `reshape` may require it."""
    is_comparison = isinstance(question, sympy.Eq | sympy.Ne) and 0 not in question.args
    return is_comparison and bool(answer) == isinstance(question, sympy.Ne)


def _is_no_equation(question: Any, answer: Any) -> bool:
    return not isinstance(question, sympy.Expr) and not isinstance(question, sympy.Eq if answer else sympy.Ne)


def _chooses_layout(question: Any, answer: Any) -> bool:
    """Whether a convolution's question only orders strides, with `<` or `>`. With `>=` it asks if its window fits."""
    is_strict = isinstance(question, sympy.StrictLessThan | sympy.StrictGreaterThan)
    return is_strict or _finds_sizes_unequal(question, answer)


def call_for_export(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Makes one of the model's calls under export, with its harmless guards suppressed.

    A guard of export's refuses sizes for good. One that is suppressed here is asked again when versions are traced.
    """
    if function is F.max_pool1d and _has_dynamic_size(args[0].shape[-1:]):
        # Without indices, it would fix the length.
        return F.max_pool1d_with_indices(*args, **kwargs)[0]
    if function is F.batch_norm and not kwargs["training"] and sizes_from_data(args[0]):
        # It would ask whether the batch is empty.
        affine = kwargs["weight"], kwargs["bias"]
        return aten._native_batch_norm_legit_no_training(args[0], *affine, *args[1:], 0.0, kwargs["eps"])[0]
    if isinstance(function, torch_private.HigherOrderOperator):
        # A body cannot be traced with a real tensor, such as a global that it uses. A view of that is a fake one.
        args = torch_private.tree_map_only(torch.Tensor, _as_fake, args)
    is_harmless = _HARMLESS_IN_EXPORT.get(function)
    if function is F.group_norm and args[0].dim() > 1 and args[0].shape[1] == args[1]:
        is_harmless = None  # it refuses a group of one value
    with contextlib.nullcontext() if is_harmless is None else _without_guarding(is_harmless):
        return function(*args, **kwargs)


def _as_fake(tensor: torch.Tensor) -> Any:
    return aten.alias.default(tensor) if torch_private.has_own_memory(tensor) else tensor


def _has_dynamic_size(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _functions(names: str) -> list[Any]:
    owners = (torch, torch.Tensor, F)
    return [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]


# The shapes of their results follow from those of their arguments in one way, whether or not a size is 1.
_HARMLESS_IN_EXPORT: dict[Any, IsHarmless] = {
    **dict.fromkeys(
        _functions(
            "reshape reshape_as flatten ravel matmul __matmul__ linear einsum layer_norm group_norm "
            "scaled_dot_product_attention multi_head_attention_forward"
        ),
        _finds_sizes_unequal,
    ),
    aten.contiguous.default: _finds_sizes_unequal,
    **dict.fromkeys(
        _functions("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"), _chooses_layout
    ),
}


def _without_shortcuts(op: Any, *args: Any, **kwargs: Any) -> Any:
    with _without_guarding(_finds_sizes_unequal):
        return op(*args, **kwargs)


def _attention(op: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traces attention with no shortcuts, except on a GPU, where some kernels do refuse a single token."""
    return _without_shortcuts(op, query, *args, **kwargs) if query.is_cpu else op(query, *args, **kwargs)


def _convolution(op: Any, x: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traces a convolution with no guards but what it requires: that the image is there, and the window fits it."""
    if any(isinstance(each, torch.SymInt) for each in leaves((*weight.shape, args, kwargs))):
        return op(x, weight, *args, **kwargs)
    with _without_guarding(_is_no_equation):
        result = op(x, weight, *args, **kwargs)
    for size in (*x.shape[2 - weight.dim() :], *result.shape[2 - weight.dim() :]):
        if torch_private.example_of(size) > 0:
            torch_private.check(size > 0)
    return result


def _written_reshape(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traces a reshape whose memory is written, and adds the guard that PyTorch lacks.

    What copies at other sizes may be a view where one is 1, and so pass a write on.
    """
    result = op(x, *args, **kwargs)
    if result is not x and not torch_private.is_view(result):
        for size in x.shape:
            if torch_private.example_of(size) > 1:
                torch_private.check(size != 1)
    return result


def suppress_harmless_guards(module: fx.GraphModule, *, writes_outside: bool = False) -> None:
    """Rewrites a graph before it is traced. Its subgraphs are replaced, not changed. It is not recompiled."""
    graph = module.graph
    aliases = Aliases(module)
    ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    times_seen = Counter(map(aliases.group, ends))
    shows_strides = strides_come_from(graph, [graph.output_node(), *with_strides_read(module)])

    def is_written(node: fx.Node) -> bool:
        return writes_outside or aliases.may_be_written(node)

    def may_copy(node: fx.Node) -> bool:
        """Whether nobody could tell a copy from a view."""
        is_shared = is_written(node) or times_seen[aliases.group(node)] > 1
        return not is_shared and (packet_of(node) is aten.contiguous or node not in shows_strides)

    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(held := operator.attrgetter(node.target)(module), fx.GraphModule):
            inner = fx.Graph()
            inner.output(inner.graph_copy(held.graph, {}))
            copy = fx.GraphModule(held, inner)
            setattr(module, node.target, copy)
            suppress_harmless_guards(copy, writes_outside=writes_outside or bool(aliases.written))
            copy.recompile()
        elif (op := packet_of(node)) in CONVOLUTIONS:
            _call_through(_convolution, node)
        elif op is aten.scaled_dot_product_attention:
            _call_through(_attention, node)
        elif op in PRODUCTS or (op in _MAY_COPY and may_copy(node)):
            _call_through(_without_shortcuts, node)
        elif op in RESHAPES and is_written(node):
            _call_through(_written_reshape, node)


def _call_through(wrapper: Callable[..., Any], node: fx.Node) -> None:
    node.target, node.args = wrapper, (node.target, *node.args)  # type: ignore[arg-type]
