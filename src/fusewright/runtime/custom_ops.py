"""Runs a custom op that updates views of its operands, as `capture/tracing/updates.py` describes them."""

from typing import Any

from fusewright.support import torch_private

OFFSET = "_storage_offset"


def auto_functionalized_at_offsets(op: Any, **arguments: Any) -> Any:
    """Runs a custom op on views of copies of its bases, and returns the copies too."""
    for name, offset in list(arguments.items()):
        if name.startswith("_") and name.endswith(OFFSET):
            base = arguments["_all_bases"][arguments[name.removesuffix(OFFSET) + "_base_index"]]
            arguments[name] = offset + base.storage_offset()
    return torch_private.functional_custom_op(op, **arguments)
