"""Records what AOTAutograd wraps compiled graphs in, and wraps others in the same without tracing.

This uses private parts of AOTAutograd's own cache, whose entries can hold only Inductor's code.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import fx

from fusewright.support import torch_private

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn", "aot_autograd_arg_pos_to_source")
# The fields of a cache entry, each with the name of the argument that has its value.
_FIELDS = {
    "runtime_metadata": "fw_metadata",
    "dispatch_wrappers": "wrappers",
    "maybe_subclass_meta": "maybe_subclass_meta",
    "num_fw_outs_saved_for_bw": "num_fw_outs_saved_for_bw",
    "indices_of_inps_to_detach": "_indices_of_inps_to_detach",
    "saved_symints": "num_symints_saved_for_bw",
}


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Any]]:
    """Fills in a description of the wrappers of the graph that AOTAutograd compiles inside. It can be pickled."""
    found: dict[str, Any] = {}

    def noting(original: Any) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            found.update({field: given.get(name) for field, name in _FIELDS.items()})
            found["config"] = dataclasses.replace(given["aot_config"], decompositions={}, **dict.fromkeys(_COMPILERS))
            return original(*args, **kwargs)

        return note

    with contextlib.ExitStack() as stack:
        for name in ("note_inference_wrappers", "note_training_wrappers"):
            stack.enter_context(torch_private.replacing(name, noting(getattr(torch_private, name))))
        yield found


def stored_graph(module: fx.GraphModule) -> Any:
    """A graph in a form that can be pickled, since compiled autograd asks for a backward's.

    Its `deserialize` gives a graph that can run, but not be compiled.
    """
    return torch_private.SerializedGraphModule(module)


def wrapped(description: dict[str, Any], forward: Any, backward: Any, backward_graph: Any) -> Callable[..., Any]:
    """Wraps compiled graphs as a recorded description says. They, and the result, take one list of arguments."""

    def loaded(function: Any, **more: Any) -> Any:
        torch_private.mark_boxed(function)
        return SimpleNamespace(load=lambda _: function, post_compile=lambda result, _: result, **more)

    counts = {"num_symints_saved_for_bw_": description["saved_symints"], "backward_state_indices": []}
    parts = description | {
        "compiled_fw": loaded(forward),
        "compiled_bw": backward and loaded(backward, **counts),
        "serialized_bw_module": backward_graph,
    }
    kind = torch_private.AutogradResult
    entry = kind(**{each.name: parts.get(each.name) for each in dataclasses.fields(kind)})
    run: Callable[..., Any] = entry.wrap_post_compile([], description["config"], {"cudagraphs": None})
    return run
