"""Emits a tiled kernel as one Triton function.

    def kernel(inputs, outputs, spilled locals, status, symbols, INDEX, HOLDS_ROWS, ROWS, BLOCK0, BLOCK1, ...)

The capitals are compile-time constants, so one source serves every block size, both index widths and both vendors.
`status` exists only if the kernel can fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fusewright.gpu.codegen import elementwise
from fusewright.gpu.codegen.blocks import UNIT, Extents, SymbolValues
from fusewright.gpu.codegen.expressions import TritonEmitter
from fusewright.gpu.codegen.schedule import GpuSchedule
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Lookup, Symbol, Var, atoms, hint, symbols, variables
from fusewright.ir.buffer import Buffer
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Kernel, Stage, Statement
from fusewright.ir.ops import Op
from fusewright.ir.ordered import Ordered, Scan, Scatter

HEADER = "import triton.language as tl\nfrom triton import jit\nfrom triton.language.extra import libdevice\n"
_WORTH_TWO_BODIES = 1 << 16


@dataclass(frozen=True)
class TritonFunction:
    """One kernel's Triton source, and what a launch must know of its parameters. The source needs `HEADER`."""

    name: str
    text: str
    shape: Extents
    pointers: tuple[torch.dtype, ...]
    walks: tuple[bool, ...]  # for each pointer, whether lanes differ in address, so that its alignment matters
    scratch_bytes: tuple[Index, ...]  # for each spilled local
    reports_faults: bool
    symbols: tuple[Symbol, ...]
    is_repeatable: bool  # whether running it again changes nothing
    described: str  # its ops and the user's lines

    @property
    def pointer_types(self) -> tuple[torch.dtype, ...]:
        return self.pointers + (torch.int32,) * self.reports_faults

    def sizes(self, values: Sequence[int]) -> SymbolValues:
        return dict(zip(self.symbols, values, strict=True))


def pointer_names(kernel: Kernel | Ordered, spilled: Sequence[Buffer]) -> dict[Buffer, str]:
    groups = (("in", kernel.inputs), ("out", kernel.outputs), ("spill", spilled))
    return {buffer: f"{kind}{number}" for kind, buffers in groups for number, buffer in enumerate(buffers)}


def emit_kernel(name: str, kernel: Kernel | Ordered, tiling: GpuSchedule) -> TritonFunction:
    pointers = pointer_names(kernel, tiling.spilled)
    axes = tiling.axes
    shape = Extents(
        rows=tiling.row.extent,
        lengths=tuple(map(tiling.longest, axes)),
        spread=None if tiling.spread is None else axes.index(tiling.spread),
        rows_are_adjacent=tiling.rows_are_adjacent,
        is_ragged=tiling.is_ragged,
        passes=sum(bool(stage.axes) for stage in tiling.stages),
        indices=(),
    )
    roots = [root for stage in tiling.stages for root in stage.roots]
    emitter = _KernelEmitter(
        kernel, tiling, TritonEmitter(pointers, roots, reports_bad_indices=kernel.reports_bad_indices)
    )
    tile = emitter.run(shape)
    constants = ["INDEX", "HOLDS_ROWS", "ROWS", *(f"BLOCK{number}" for number in range(len(axes)))]
    parameters = [
        *pointers.values(),
        *(["status"] if tile.reports_faults else []),
        *(f"size{number}" for number in range(len(kernel.symbols))),
        *(f"{constant}: tl.constexpr" for constant in constants),
    ]
    body = "".join(f"    {line}\n" for line in tile.lines)
    functions = [f"def {name}({', '.join(parameters)}):\n{body}"]
    for helper, text in reversed(elementwise.HELPERS.items()):
        if any(helper in function for function in functions):
            functions.insert(0, text)
    walked = {buffer for stage in tiling.stages for buffer, index in stage.accesses if variables(index)}
    return TritonFunction(
        name=name,
        text="".join(f"\n\n@jit\n{function}" for function in functions),
        shape=replace(shape, indices=tuple(tile.indices)),
        pointers=tuple(buffer.dtype for buffer in pointers),
        walks=tuple(buffer in walked for buffer in pointers),
        scratch_bytes=tuple(tiling.row.extent * local.numel * local.dtype.itemsize for local in tiling.spilled),
        reports_faults=tile.reports_faults,
        symbols=kernel.symbols,
        is_repeatable=not emitter.reads_its_outputs and not (isinstance(kernel, Scatter) and kernel.combine),
        described=", ".join(map(str, kernel.origins)),
    )


class _KernelEmitter:
    """Writes the body of a kernel: the lanes of its tile, and then each stage with its loop and stores."""

    def __init__(self, kernel: Kernel | Ordered, tiling: GpuSchedule, tile: TritonEmitter) -> None:
        self._kernel = kernel
        self._tiling = tiling
        self._tile = tile
        self._row = tiling.row
        self._blocks = {axis: f"BLOCK{number}" for number, axis in enumerate(tiling.axes)}
        loaded = {buffer for stage in tiling.stages for buffer, _ in expr.loads(stage.values)}
        self.reads_its_outputs = not loaded.isdisjoint(kernel.outputs)

    def run(self, shape: Extents) -> TritonEmitter:
        tile = self._tile
        spread = self._tiling.spread
        for number, symbol in enumerate(self._kernel.symbols):
            tile.known[symbol] = tile.name(f"size{number}.to(INDEX)", "s")
        program = tile.name("tl.program_id(0).to(INDEX)", "program")
        if spread is None:
            self._enter(self._row, f"{program} * ROWS")
        else:
            block = self._blocks[spread]
            across = tile.name(f"tl.maximum(({tile.named_index(spread.extent)} + {block} - 1) // {block}, 1)", "across")
            self._enter(self._row, f"{program} // {across} * ROWS")
            self._enter(spread, f"{program} % {across} * {block}")
        walked = [length for number, length in enumerate(shape.lengths) if number != shape.spread]
        if not self._blocks and not arith.is_multiple(shape.rows, UNIT) and hint(shape.rows) >= _WORTH_TWO_BODIES:
            # A mask that may end within a vector makes every access a narrow one, so only the last program has it.
            with tile.block(f"if ({program} + 1) * ROWS <= {tile.index(shape.rows)}:"):
                tile.masks.clear()
                self._stages(holds_rows=True)
            with tile.block("else:"):
                self._stages(holds_rows=True)
        elif shape.is_ragged or not any(map(symbols, walked)):
            self._stages(shape.holds_rows([each if isinstance(each, int) else 0 for each in shape.lengths]))
        else:
            with tile.block("if HOLDS_ROWS:"):
                self._stages(holds_rows=True)
            with tile.block("else:"):
                self._stages(holds_rows=False)
        return tile

    def _enter(self, axis: Var, start: str | None) -> None:
        """Defines the lanes of an axis from `start` on, and the mask of those that are in range."""
        tile = self._tile
        is_row = axis is self._row
        lanes = f"tl.arange(0, {'ROWS' if is_row else self._blocks[axis]}).to(INDEX)"
        if self._blocks:
            lanes += "[:, None]" if is_row else "[None, :]"
        tile.known[axis] = tile.name(f"{start} + {lanes}" if start else lanes, "row" if is_row else "column")
        tile.masks[axis] = tile.name(f"{tile.known[axis]} < {tile.index(axis.extent)}", "mask")

    def _shape(self, stage: Stage) -> str:
        if not self._blocks:
            return "[ROWS]"
        return f"[ROWS, {self._blocks[stage.axes[0]] if stage.axes else 1}]"

    def _stages(self, holds_rows: bool) -> None:
        for whole in self._tiling.stages:
            stage = replace(whole, statements=tuple(each for each in whole.statements if not self._is_known(each)))
            if not stage.statements:
                continue
            loops = bool(stage.axes) and stage.axes[0] is not self._tiling.spread and not holds_rows
            if stage.axes and not loops and stage.axes[0] not in self._tile.known:
                self._enter(stage.axes[0], None)
            if isinstance(self._kernel, Scan):
                self._scan(stage, loops)
            else:
                self._stage(stage, loops)
            if any(each.buffer in self._tiling.spilled for each in stage.statements):
                self._tile.line("tl.debug_barrier()")

    def _is_known(self, statement: Statement) -> bool:
        """Whether it is a reduction that an earlier loop has done on its way."""
        return statement.buffer not in self._tile.pointers and self._result(statement) in self._tile.known

    def _result(self, reduction: Statement) -> Expr:
        return expr.load(reduction.buffer, self._row)

    def _sum_of_exponentials(self, largest: Statement, stage: Stage) -> Statement | None:
        """A later `sum(exp(x - largest))`, if `largest` is `max(x)`. One loop can find both."""
        if largest.combine is not Combine.MAX or largest.value.dtype not in (torch.float32, torch.float64):
            return None
        term = expr.apply(Op.EXP, largest.value - self._result(largest))
        later = (each for other in self._tiling.stages if other.axes == stage.axes for each in other.statements)
        return next((each for each in later if each.combine is Combine.SUM and each.value is term), None)

    def _walk(self, stage: Stage, loops: bool, body: Callable[[], None]) -> None:
        """Emits `body` once, or in a loop over the blocks of the stage's axis."""
        if not loops:
            body()
            return
        tile = self._tile
        (axis,) = stage.axes
        stop = tile.named_index(axis.extent)
        if variables(axis.extent):
            stop = tile.name(f"tl.reduce(tl.where({tile.masks[self._row]}, {stop}, 0), None, combine_maximum)", "i")
        with tile.block(f"for start in range(0, {stop}, {self._blocks[axis]}):"):
            self._enter(axis, "start")
            body()

    def _identity(self, statement: Statement) -> str:
        assert statement.combine is not None
        return self._tile.value(statement.combine.identity(statement.value.dtype))

    def _term(self, statement: Statement, stage: Stage) -> str:
        """The value over the whole tile, with the identity beyond the end of its axis."""
        tile = self._tile
        term = f"tl.where({tile.masks[stage.axes[0]]}, {tile.value(statement.value)}, {self._identity(statement)})"
        return tile.name(f"tl.broadcast_to({term}, {self._shape(stage)})")

    def _combined(self, statement: Statement, left: str, right: str) -> str:
        assert statement.combine is not None
        return elementwise.apply(statement.combine.op, statement.value.dtype, [left, right])

    def _stage(self, stage: Stage, loops: bool) -> None:
        tile = self._tile
        reductions = [each for each in stage.statements if each.combine and stage.axes]
        sums = {each: found for each in reductions if loops and (found := self._sum_of_exponentials(each, stage))}
        partials = {
            each: tile.name(f"tl.broadcast_to({self._identity(each)}, {self._shape(stage)})", "partial")
            for each in ((*reductions, *sums.values()) if loops else ())
        }

        def body() -> None:
            for each in reductions:
                term = self._term(each, stage)
                if each in sums:
                    total = partials[sums[each]]
                    tile.line(f"{total} = add_exponential({total}, {partials[each]}, {term})")
                if loops:
                    tile.line(f"{partials[each]} = {self._combined(each, partials[each], term)}")
                else:
                    partials[each] = term
            stores = [(each, tile.value(each.value)) for each in stage.statements if each not in reductions]
            if self.reads_its_outputs:
                tile.line("tl.debug_barrier()")  # several threads may load the element that one of them stores
            for each, value in stores:
                self._store(each, value, stage)

        self._walk(stage, loops, body)
        for each, partial in partials.items():
            assert each.combine is not None
            for largest in (largest for largest, total in sums.items() if total is each):
                partial = f"{partial} * libdevice.exp({partials[largest]} - {tile.known[self._result(largest)]})"
            is_bool = each.value.dtype == torch.bool
            operand = f"{partial}.to(tl.int32)" if is_bool else partial
            result = f"tl.reduce({operand}, 1, combine_{each.combine.op}, keep_dims=True)"
            tile.known[self._result(each)] = tile.name(f"{result} != 0" if is_bool else result)

    def _scan(self, stage: Stage, loops: bool) -> None:
        tile = self._tile
        (statement,) = stage.statements
        (axis,) = stage.axes
        assert statement.combine is not None
        combine = f"combine_{statement.combine.op}"
        dtype = statement.value.dtype
        carried = tile.name(f"tl.broadcast_to({self._identity(statement)}, [ROWS, 1])", "carried") if loops else None

        def body() -> None:
            running = tile.name(f"tl.associative_scan({self._term(statement, stage)}, 1, {combine})")
            if carried is not None:
                running = tile.name(self._combined(statement, carried, running))
                is_last = f"{tile.known[axis]} == start + {self._blocks[axis]} - 1"
                last = f"tl.where({is_last}, {running}, {self._identity(statement)})"
                tile.line(f"{carried} = tl.reduce({last}, 1, {combine}, keep_dims=True)")
            if dtype != statement.buffer.dtype:
                running = tile.name(elementwise.cast(running, dtype, statement.buffer.dtype))
            self._store(replace(statement, combine=None), running, stage)

        self._walk(stage, loops, body)

    def _store(self, statement: Statement, value: str, stage: Stage) -> None:
        tile = self._tile
        axes = {self._row, *stage.axes}
        address = tile.address(statement.buffer, statement.index)
        if not axes <= variables(statement.index):
            address += f" + tl.full({self._shape(stage)}, 0, tl.int32)"
        lookups = [atom for atom in atoms(statement.index) if isinstance(atom, Lookup)]
        mask = tile.mask(axes, *map(tile.validity, lookups)) or "None"
        value = elementwise.to_memory(value, statement.buffer.dtype)
        if statement.combine is None:
            tile.line(f"tl.store({address}, {value}, {mask})")
        else:
            function = "add" if statement.combine is Combine.SUM else statement.combine
            tile.line(f'tl.atomic_{function}({address}, {value}, {mask}, sem="relaxed")')
