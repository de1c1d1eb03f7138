"""Emits scalar expressions, loads and stores for a tile, as lines of Triton source."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fusewright.gpu.codegen import elementwise
from fusewright.gpu.codegen.guards import find_guards, unclamped
from fusewright.ir import expr
from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.emission import may_be_zero, terms_oldest_first
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Lookup, Var, terms, variables
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Fault, Op


class TritonEmitter:
    """Collects the lines of a kernel, and names every value once.

    A value is as wide as the axes that it depends on, and Triton broadcasts the rest.

    Lanes beyond the end of an axis compute rubbish, so loads, stores and reports are masked, and nothing else may trap.
    """

    def __init__(self, pointers: Mapping[Buffer, str], roots: Sequence[Expr], *, reports_bad_indices: bool) -> None:
        """Starts an empty body. `roots` are all the values that it will be asked for."""
        self.pointers = pointers
        self._guards = find_guards(roots)
        self._reports_bad_indices = reports_bad_indices
        self.lines: list[str] = []
        self.known: dict[Expr | Atom, str] = {}
        self.masks: dict[Var, str] = {}
        self.indices: dict[Index, None] = {}
        self.reports_faults = False
        self._validity: dict[Lookup, str] = {}
        self._numbers = itertools.count()
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, text: str, prefix: str = "t") -> str:
        """Assigns an expression to a fresh variable, unless it is one already, and returns that."""
        if text.isidentifier():
            return text
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Indents the lines under `header`. What they name is forgotten at the end."""
        saved = dict(self.known), dict(self.masks)
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.known, self.masks = saved

    def mask(self, used: Iterable[Var], *others: str) -> str:
        """The source of the mask for an access along the axes `used`. It is empty if there is nothing to mask."""
        used = set(used)
        return " & ".join([*(mask for axis, mask in self.masks.items() if axis in used), *others])

    def index(self, index: Index) -> str:
        """The source of an index: an expression of type INDEX, or a literal."""
        self.indices[index] = None
        parts = []
        for monomial, factor in terms_oldest_first(index):
            scale = [] if abs(factor) == 1 and monomial else [str(abs(factor))]
            parts.append(("- " if factor < 0 else "+ ") + " * ".join([*map(self._atom, monomial), *scale]))
        return " ".join(sorted(parts, key=lambda part: part[0] == "-")).removeprefix("+ ") or "0"

    def named_index(self, index: Index) -> str:
        text = self.index(index)
        return self.name(f"tl.full([], {text}, INDEX)" if isinstance(index, int) else text, "i")

    def _atom(self, atom: Atom) -> str:
        if atom not in self.known:
            assert isinstance(atom, Compound | Lookup), "a variable or symbol is used outside its scope"
            self.known[atom] = self.name(self._lookup(atom) if isinstance(atom, Lookup) else self._compound(atom), "i")
        return self.known[atom]

    def _compound(self, atom: Compound) -> str:
        left = self.named_index(atom.left)
        right = self.index(atom.right) if isinstance(atom.right, int) else self.named_index(atom.right)
        if atom.function in (IndexOp.MIN, IndexOp.MAX):
            return f"tl.{atom.function}imum({left}, {right})"
        if may_be_zero(atom.right):
            right = self.name(f"tl.maximum({right}, 1)", "i")
        if nonnegative(atom.left):
            return f"{left} {'%' if atom.function is IndexOp.MOD else '//'} {right}"
        left = self.name(f"opaque({left})", "i")
        rest = self.name(f"{left} % {right}", "i")
        if atom.function is IndexOp.MOD:
            return f"tl.where({rest} < 0, {rest} + {right}, {rest})"
        return f"{left} // {right} - ({rest} < 0).to(INDEX)"

    def _lookup(self, atom: Lookup) -> str:
        position = self.value(atom.value)
        valid = self.name(f"({position} >= 0) & ({position} < {self.index(atom.bound)})")
        self._validity[atom] = valid
        if self._reports_bad_indices:
            self._report(Fault.BAD_INDEX, f"~{valid}", atom.variables)
        return f"tl.where({valid}, {position}, 0).to(INDEX)"

    def validity(self, lookup: Lookup) -> str:
        self._atom(lookup)
        return self._validity[lookup]

    def _report(self, fault: Fault, failed: str, used: Iterable[Var]) -> None:
        self.reports_faults = True
        failed = self.name(self.mask(used, failed))
        self.line(f"tl.store(status + {failed}.to(tl.int32) * 0, {int(fault)}, {failed})")

    def value(self, root: Expr) -> str:
        if root not in self.known:
            for node in expr.walk([root]):
                if node not in self.known:
                    self.known[node] = self.name(self._compute(node))
        return self.known[root]

    def _compute(self, node: Expr) -> str:
        if node.buffer is not None:
            return self._load(node, node.buffer)
        args = [self.known[arg] for arg in node.args]
        match node.op:
            case Op.CONST:
                return elementwise.constant(node.number, node.dtype)
            case Op.INDEX:
                return f"{self.named_index(node.index)}.to(tl.int64)"
            case Op.NONNEGATIVE:
                # Triton sees that neighbouring lanes agree only if the index rises with them.
                if all(factor < 0 for monomial, factor in terms(node.index).items() if any(map(variables, monomial))):
                    return f"{self.named_index(-1 - node.index)} < 0"
                return f"{self.named_index(node.index)} >= 0"
            case Op.CAST:
                return elementwise.cast(args[0], node.args[0].dtype, node.dtype)
            case Op.NONZERO_DIVISOR:
                self._report(Fault.ZERO_DIVISOR, f"({args[0]} == 0)", node.variables)
                return args[0]
        return elementwise.apply(node.op, node.args[-1].dtype, args)

    def _load(self, node: Expr, buffer: Buffer) -> str:
        # A guard on other axes would have every lane load what one load serves.
        guards = [each for each in self._guards[node] if each.test.variables <= node.variables]
        index = unclamped(node.index, guards)
        if index == node.index or variables(index) != node.variables:
            guards = []
            index = node.index
        tests = [("" if each.holds else "~") + self.value(each.test) for each in guards]
        arguments = self.address(buffer, index), self.mask(node.variables, *tests)
        return elementwise.from_memory(f"tl.load({', '.join(filter(None, arguments))})", node.dtype)

    def address(self, buffer: Buffer, index: Index) -> str:
        offset = self.index(index)
        return f"{self.pointers[buffer]} + " + (f"({offset})" if " " in offset else offset)
