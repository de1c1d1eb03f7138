"""The loop IR as text."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Lookup, Symbol, Symbolic, Var, terms
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.control import ControlFlow
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Stage, Statement
from fusewright.ir.ops import Op
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Call, Definition, Marker, Step
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.compaction import Listing
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, MergedKernel, StripKernel
from fusewright.ir.routines.integer import Filters
from fusewright.ir.routines.operands import Decoded, Quantised, Reinterpreted, RoundedOnce, Transformed
from fusewright.ir.routines.paged import Paged
from fusewright.ir.routines.selection import Selection
from fusewright.ir.steps import AnyKernel, FusedStep

_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_INFIX |= {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="}
_INDEX_INFIX = {IndexOp.FLOOR_DIV: "//", IndexOp.MOD: "%"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Printer:
    """Names loop variables and shared values in order of appearance."""

    def __init__(self, buffer_name: Callable[[Buffer], str] = lambda buffer: buffer.name) -> None:
        self.buffer_name = buffer_name
        self._vars: dict[Var, str] = {}
        self._shared: dict[Expr, str] = {}

    def index(self, index: Index) -> str:
        parts = []
        for monomial, factor in terms(index).items():
            names = sorted(map(self._atom, monomial))
            parts.append((not names, "*".join(names), factor))
        text = ""
        for is_constant, name, factor in sorted(parts):
            size = str(abs(factor)) if is_constant else name if abs(factor) == 1 else f"{abs(factor)}*{name}"
            text += (" - " if factor < 0 else " + ") + size
        return text.removeprefix(" + ").replace(" - ", "-", text.startswith(" - ")) or "0"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return atom.name
        if isinstance(atom, Var):
            return self._vars.setdefault(atom, f"i{len(self._vars)}")
        if isinstance(atom, Lookup):
            return f"checked({self.expr(atom.value)}, {self.index(atom.bound)})"
        assert isinstance(atom, Compound)
        if atom.function not in _INDEX_INFIX:
            return f"{atom.function}({self.index(atom.left)}, {self.index(atom.right)})"
        left, right = (
            self.index(side) if isinstance(side, int | Atom) else f"({self.index(side)})"
            for side in (atom.left, atom.right)
        )
        return f"({left} {_INDEX_INFIX[atom.function]} {right})"

    def indices(self, indices: Iterable[Index]) -> str:
        return ", ".join(map(self.index, indices))

    def expr(self, node: Expr) -> str:
        if node in self._shared:
            return self._shared[node]
        args = [self.expr(arg) for arg in node.args]
        if node.buffer is not None:
            return f"{self.buffer_name(node.buffer)}[{self.index(node.index)}]"
        match node.op:
            case Op.CONST:
                return f"{dtype_name(node.dtype)}({node.number!r})"
            case Op.INDEX:
                return f"index({self.index(node.index)})"
            case Op.NONNEGATIVE:
                return f"({self.index(node.index)} >= 0)"
            case Op.CAST:
                return f"{dtype_name(node.dtype)}({args[0]})"
            case op if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
        return f"{node.op}({', '.join(args)})"

    def header(self, axes: Sequence[Var]) -> str:
        return "for " + ", ".join(f"{self.index(axis)} < {self.index(axis.extent)}" for axis in axes) + ":"

    def nest(self, axes: Sequence[Var], body: Callable[[], list[str]]) -> list[str]:
        return [self.header(axes), *indent(body())] if axes else body()

    def statements(self, statements: Sequence[Statement]) -> list[str]:
        self._shared.clear()
        roots = [statement.value for statement in statements]
        uses = Counter(child for node in expr.walk(roots) for child in node.children) + Counter(roots)
        lines = []
        for statement in statements:
            for node in expr.walk([statement.value]):
                if node.args and uses[node] > 1 and node not in self._shared:
                    lines.append(f"t{len(self._shared)} = {self.expr(node)}")
                    self._shared[node] = f"t{len(self._shared)}"
            place = f"{self.buffer_name(statement.buffer)}[{self.index(statement.index)}]"
            lines.append(f"{place} {_assignment(statement)} {self.expr(statement.value)}")
        return lines

    def stage(self, stage: Stage) -> list[str]:
        return self.nest(stage.axes, lambda: self.statements(stage.statements))

    def contraction(self, contraction: Contraction) -> str:
        rhs = self._rhs(contraction)
        # A rounded format follows from that of the weights.
        is_named = contraction.format.k_step > 1 and not contraction.format.is_rounded
        in_words = f", {contraction.format.name}" if is_named else ""
        name = "depthwise" if contraction.is_depthwise else "contract"
        return f"{name}({self._lhs(contraction)}, {rhs}{in_words}{', may round' * contraction.may_round})"

    def _rhs(self, contraction: Contraction) -> str:
        rhs = contraction.rhs
        text = self.view(rhs) if contraction.packed is None else self._packed(contraction.packed, rhs)
        match contraction.rhs_format:
            case Reinterpreted(source) if contraction.packed is None:
                return f"{text} of {self.buffer_name(source)}"
            case Decoded(value, _, axes):
                return f"{text} as {self.header(axes)} {self.expr(value)}"
            case RoundedOnce(codes):
                return f"{text} and {self.buffer_name(codes)}, rounded once"
            case Transformed(weights, _, square):
                return f"{text} and {self.buffer_name(weights)} for squares of {square}"
            case Quantised(weights, codes, scales):
                return f"{weights.name}({self.view(codes)}, {self.view(scales)})"
            case Filters(short_words=short_words) as filters:
                views = ", ".join(map(self.view, filters.views))
                return f"filters([{self.indices(rhs.sizes)}], {views}, {short_words=})"
        return text

    def _lhs(self, contraction: Contraction) -> str:
        if not (border := contraction.border):
            return self.view(contraction.lhs)
        settings = (f"{name}={[getattr(axis, name) for axis in border]}" for name in ("stride", "dilation", "padding"))
        pixels = self.indices(contraction.row_sizes[1:])
        return f"windows({self.view(contraction.image)}, count=[{pixels}], {', '.join(settings)})"

    def _packed(self, packed: Buffer, rhs: Strided) -> str:
        return f"packed({self.buffer_name(packed)}, {dtype_name(rhs.dtype)}[{self.indices(rhs.sizes)}])"

    def kernel(self, kernel: AnyKernel) -> list[str]:
        """Everything that the kernel's code depends on, so that equal text means equal code."""
        if isinstance(kernel, MergedKernel):
            return [line for part in kernel.parts for line in self.kernel(part)]
        if isinstance(kernel, StripKernel):
            return ["for each strip of rows:", *indent([line for part in kernel.parts for line in self.kernel(part)])]
        if isinstance(kernel, ContractionKernel):
            sums = f"{self.buffer_name(kernel.total)}[0] = {self.contraction(kernel.contraction)}"
            return self.nest(kernel.axes, lambda: [sums, *self.stage(kernel.epilogue)])
        if isinstance(kernel, Attention):
            flags = f"causal={kernel.is_causal}, zeroes_masked_rows={kernel.zeroes_masked_rows}"
            flags += ", partial" if kernel.is_partial else ""
            flags += ", in runs of keys" if kernel.splits_keys else ""
            return [f"attention(scale={kernel.scale!r}, fill={kernel.fill!r}, {flags}):", *self._operands(kernel)]
        if isinstance(kernel, AttentionBackward):
            flags = f"causal={kernel.is_causal}" + ("" if kernel.hidden is None else f", fill={kernel.fill!r}")
            flags += "" if kernel.zeroes_masked_rows else ", masked rows are NaN"
            return [f"attention_backward(scale={kernel.scale!r}, {flags}):", *self._operands(kernel)]
        if isinstance(kernel, Selection):
            flags = f"sorted={kernel.is_sorted}" if kernel.is_topk else f"stable_from={kernel.stable_from}"
            name = "topk" if kernel.is_topk else "sort"
            return [f"{name}(descending={kernel.descending}, {flags}):", *self._operands(kernel)]
        if isinstance(kernel, Listing):
            return [f"{type(kernel).__name__.lower()}:", *self._operands(kernel)]
        if isinstance(kernel, Paged):
            return [f"{type(kernel).__name__.lower()}({kernel.settings}):", *self._operands(kernel)]
        if isinstance(kernel, Ordered):
            stage = Stage(kernel.reduced, (Statement(kernel.buffer, kernel.index, kernel.value, kernel.combine),))
            return self.nest(kernel.axes, lambda: [f"{type(kernel).__name__.lower()}:", *indent(self.stage(stage))])
        return self.nest(kernel.rows, lambda: [line for stage in kernel.stages for line in self.stage(stage)])

    def _operands(self, kernel: Attention | AttentionBackward | Selection | Listing | Paged) -> list[str]:
        lines = [f"{name} = {self.view(view)}" for name, view in kernel.views.items()]
        if isinstance(kernel, Selection | Listing | Paged):
            return indent(lines)
        if kernel.may_round:
            lines.append("may round")
        if kernel.is_packed:
            lines.append(f"most_rows = [{self.indices(kernel.longest)}]")
        if (formulas := kernel.formulas) is not None:
            named = [Statement(Buffer(name, each.dtype, (), ()), 0, each) for name, each in formulas.by_name.items()]
            lines += [f"{', '.join(formulas.by_name)}:", *indent(self.stage(Stage(formulas.axes, tuple(named))))]
        return indent(lines)

    def view(self, view: Strided) -> str:
        layout = f"[{self.indices(view.sizes)}], [{self.indices(view.strides)}], {self.index(view.offset)}"
        return f"view({self.buffer_name(view.buffer)}, {layout})"

    def declaration(self, buffer: Buffer) -> str:
        return f"{self.buffer_name(buffer)}: {dtype_name(buffer.dtype)}[{self.indices(buffer.sizes)}]"

    def argument(self, tree: object) -> str:
        if isinstance(tree, list | tuple):
            return f"[{', '.join(map(self.argument, tree))}]"
        if isinstance(tree, Strided):
            return self.buffer_name(tree.buffer) if tree == tree.buffer.whole else self.view(tree)
        if isinstance(tree, Buffer | Opaque):
            return tree.name
        return self.index(tree) if isinstance(tree, Symbolic) else repr(tree)

    def arguments(self, args: Sequence[object], kwargs: dict[str, object]) -> str:
        named = (f"{name}={self.argument(value)}" for name, value in kwargs.items())
        return ", ".join([*map(self.argument, args), *named])


def _assignment(statement: Statement) -> str:
    return "round=" if statement.buffer.rounding else f"{statement.combine or ''}="


def step_text(step: Step | FusedStep) -> str:
    printer = Printer()
    if isinstance(step, ControlFlow):
        index = f"{step.index.name} < " if step.index else ""
        heading = f"{step.function.name.lower()} {index}{printer.argument(step.args[0])}:\n"
        return heading + "\nelse:\n".join(textwrap.indent(steps_text(body.steps), "  ") for body in step.bodies)
    if isinstance(step, Call) and step.function is Marker.LOAD:
        return f"{step.bindings[0].symbol.name} = load({printer.argument(step.args[0])})"
    if isinstance(step, Call):
        return f"{printer.argument(step.results)} = {step.origin.op}({printer.arguments(step.args, step.kwargs)})"
    if isinstance(step, Definition) and not isinstance(step, Ordered):
        statement = Statement(step.buffer, step.index, step.value, step.combine)
        outputs = (step.buffer,)
        body = printer.stage(Stage(step.axes + step.reduced, (statement,)))
        title = printer.declaration(outputs[0])
    elif isinstance(step, Contraction):
        title = printer.declaration(step.result.buffer)
        body = [printer.contraction(step)]
    else:
        title = "kernel " + ", ".join(map(printer.declaration, step.outputs))
        body = printer.kernel(step)
    return "\n".join([f"{title}  # {', '.join(dict.fromkeys(each.op for each in step.origins))}", *indent(body)])


def steps_text(steps: Iterable[Step | FusedStep]) -> str:
    return "\n".join(map(step_text, steps))
