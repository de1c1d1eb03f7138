#!/usr/bin/env python3
"""Writes docs/operators.md from the tables of rules and decompositions."""

import textwrap
from collections import defaultdict
from pathlib import Path

import torch

import fusewright.lowering  # noqa: F401
from fusewright.capture.passes.decompositions import decompositions
from fusewright.lowering.table import RULES, aten

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
VERSION = "PyTorch " + ".".join(torch.__version__.split(".")[:2])
RULE = "Rule"
VIEW = "View"
SIZE = "Size"
DECOMPOSITION = "Decomposition"
ATEN = "ATen"
_MEANINGS = {
    RULE: "A rule in `lowering/` defines its elements",
    VIEW: "It changes only which elements are addressed",
    SIZE: "The host computes it from sizes",
    DECOMPOSITION: "Tracing rewrites it into ops that are generated",
    ATEN: "PyTorch's own kernel runs, and the report lists it",
}
_SIZES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


def core_ops():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = (
        getattr(getattr(aten, packet), overload or "default")
        for packet, _, overload in (n.partition(".") for n in names)
    )
    return sorted((op for op in ops if torch.Tag.core in op.tags), key=str)


def _is_rewritten(op):
    """Whether an op is rewritten into others before lowering.

    That is by Fusewright's table, by PyTorch's own composite kernel, or into the functional form of an op that writes.
    """
    packet = op.overloadpacket
    functional = getattr(aten, f"{packet.__name__}_functional", packet)
    return (
        op in decompositions()
        or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        or (op._schema.is_mutable and getattr(functional, "default", None) in RULES)
    )


def route(op):
    if op in RULES:
        return RULE
    if op.is_view:
        return VIEW
    if op.overloadpacket in _SIZES:
        return SIZE
    # Its answer is a guard or a constant, but no call reaches a graph that a test could inspect.
    if op.overloadpacket is getattr(aten, "sym_is_contiguous", None):
        return ATEN
    return DECOMPOSITION if _is_rewritten(op) else ATEN


def _paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def _name(op):
    return str(op).removeprefix("aten.").removesuffix(".default")


def _family(rule):
    """The file that defines a rule."""
    return getattr(rule, "func", rule).__module__.removeprefix("fusewright.lowering.rules.").replace(".", "/")


def page():
    core = core_ops()
    by_route = defaultdict(list)
    by_family = defaultdict(list)
    for op in core:
        by_route[route(op)].append(op)
    for op, rule in RULES.items():
        # Fusewright's own ops are internal, and have rules only once `fusewright.distributed` is imported.
        if op.namespace != "fusewright":
            by_family[_family(rule)].append(op.overloadpacket.__name__)
    generated = len(core) - len(by_route[ATEN])
    rewritten = {op.overloadpacket.__name__ for op in decompositions() if op not in RULES}
    parts = [
        "# Operators",
        f"`python tools/operator_table.py` writes this page from the rule tables, here with {VERSION}.",
        _paragraph(
            "Every op works. One that is not generated runs through ATen, as does one whose rule declines its "
            "arguments, such as a complex or sparse tensor. `fusewright.explain` lists each with the reason."
        ),
        "## Core ATen",
        f"{generated} of the {len(core)} ops tagged `core` lower to generated code: {generated / len(core):.1%}.",
        "| Route | Ops | Meaning |\n|---|---|---|\n"
        + "\n".join(f"| {name} | {len(by_route[name])} | {meaning} |" for name, meaning in _MEANINGS.items()),
        *(f"### {name}\n\n{_paragraph(_listed(map(_name, by_route[name])))}" for name in _MEANINGS),
        "## All rules",
        "| File in `lowering/rules/` | Ops |\n|---|---|\n"
        + "\n".join(f"| `{family}.py` | {_listed(names)} |" for family, names in sorted(by_family.items())),
        "## All decompositions",
        "These come on top of the composite ops that PyTorch itself takes apart, such as `linear`.",
        _paragraph(_listed(rewritten)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
