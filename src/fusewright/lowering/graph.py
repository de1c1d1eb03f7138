"""Lowers an ATen FX graph node by node: by a rule, as a view, or as a call of ATen."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Symbolic, symbols
from fusewright.ir.buffer import Buffer, Opaque, Strided, may_overlap
from fusewright.ir.expr import Expr, apply
from fusewright.ir.ops import Op
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Call, LoopProgram, Value, leaves, map_leaves, values_in
from fusewright.ir.safety.checks import SizeCheck, equal
from fusewright.lowering.control import Block, Condition
from fusewright.lowering.dtypes import require_eager_dtypes
from fusewright.lowering.layout import Layouts
from fusewright.lowering.learning import LEARNING_RULES, Learning
from fusewright.lowering.nodes import example_of, in_schema_order, origin_of
from fusewright.lowering.preconditions import checks_for, checks_of_rank
from fusewright.lowering.repeated_ops import RuleResults
from fusewright.lowering.rules.attention.written_out import lower_written_out, match_written_out
from fusewright.lowering.rules.slice_updates import REGION_RULES, copies_of_mutated_inputs
from fusewright.lowering.seeds import (
    Replay,
    save_seed,
    seed_in,
    state_buffer,
    unwrap_replay,
)
from fusewright.lowering.sizes import Sizes
from fusewright.lowering.subgraphs import Subgraphs, subgraph_op
from fusewright.lowering.table import (
    RULES,
    RULES_BY_NAME,
    Lowering,
    Products,
    Unsupported,
    assuming_elements,
    aten,
    require,
    slice_range,
)
from fusewright.lowering.whole_graph import Coverage, WholeGraph, obstacle_in
from fusewright.lowering.without_python import Numbers, Real
from fusewright.support import torch_dispatcher, torch_private
from fusewright.support.errors import CompileError
from fusewright.support.precision import HIGHEST, Precision
from fusewright.support.torch_private import storage_of

_UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
# These address the storage itself, so they see its offset and gaps.
_STORAGE_READERS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_TAKES_A_FLOAT = "it takes a float that is computed from sizes"
_NO_CODE_FOR_EMPTY = "these sizes leave a dimension empty, which a built library has no code for"
_OUT_VARIANTS = {packet.default: packet.out for packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)}


def lower(
    module: fx.GraphModule,
    checks: Mapping[str, Coverage] | None = None,
    *,
    multiplies_bfloat16: bool = False,
    has_aten: bool = True,
    precision: Precision = HIGHEST,
) -> LoopProgram:
    """Turns a graph into a loop program, with code for the CPU and for the types of device in `checks`."""
    every_device = {"cpu": lambda op, steps: None, **(checks or {})}
    products = Products(multiplies_bfloat16, has_aten, is_for_cpu=not checks, precision=precision)
    whole = WholeGraph(every_device, products)
    return _GraphLowering(module, whole, Sizes(), Block()).run()


def _is_empty_with(count: Index, size: Index) -> bool:
    """Whether `count` is 0 whenever `size` is."""
    if isinstance(size, Symbol):
        return arith.substitute(count, {size: 0}) == 0
    return arith.exact_quotient(count, size) is not None


def _is_only_returned(node: fx.Node) -> bool:
    return all(
        user.op == "output"
        or user.target is aten.sym_size.int
        or (user.target is operator.getitem and _is_only_returned(user))
        for user in node.users
    )


class _GraphLowering:
    def __init__(self, module: fx.GraphModule, whole: WholeGraph, sizes: Sizes, block: Block) -> None:
        self._module = module
        self._whole = whole
        self._sizes = sizes
        self._block = block
        self._checks = whole.checks
        self._products = whole.products
        self._seeds = whole.seeds
        self._steps = block.steps
        self._size_checks = block.checks
        self._values: dict[fx.Node, Any] = {}
        self._generated: set[Buffer] = set()
        self._subgraphs = Subgraphs(whole, sizes, block, self._lower_body)
        self._layouts = Layouts(self._steps)
        self._rules = RuleResults()
        self._numbers = Numbers(sizes, block)
        self._written_back = copies_of_mutated_inputs(module.graph)
        self._read_as_storage = {
            storage_of(example_of(node.args[0])) for node in module.graph.nodes if node.target in _STORAGE_READERS
        }

    def run(self) -> LoopProgram:
        bindings: list[Binding] = []
        placeholders = self._module.graph.find_nodes(op="placeholder")
        inputs = {}
        # Integers first, so that sizes made of them are known as such.
        for node in sorted(placeholders, key=lambda node: not isinstance(example_of(node), torch.SymInt)):
            inputs[node], self._values[node] = self._receive(node.name, example_of(node), bindings)
        outputs = tuple(self._numbers.in_tensors(self._module.graph.output_node(), self._lower_nodes()))
        ordered = tuple(inputs[node] for node in placeholders)
        steps = self._seeds.drawn_before(self._steps)
        used = {*values_in(outputs), *(value for step in steps for value in step.reads)}
        constants = {value: each for value, each in self._whole.constants.items() if value in used}
        return LoopProgram(ordered, tuple(bindings), steps, outputs, constants, tuple(self._size_checks))

    def _lower_nodes(self) -> list[Any]:
        for node in self._module.graph.nodes:
            try:
                if node.op == "get_attr":
                    self._values[node] = self._constant(node)
                elif node.op == "call_function":
                    self._values[node] = self._call(node)
            except Exception as error:
                if isinstance(error, CompileError) or (isinstance(error, Unsupported) and self._block.is_body):
                    raise
                raise CompileError(f"cannot lower {origin_of(node)}: {error!r}") from error
        returned = self._module.graph.output_node().args[0]
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        return list(self._as_in_eager(self._resolve(results)))

    def _lower_body(self, module: fx.GraphModule, sizes: Sizes, block: Block, inputs: dict[fx.Node, Any]) -> list[Any]:
        inner = _GraphLowering(module, self._whole, sizes, block)
        inner._values = inputs
        return inner._lower_nodes()

    def _as_in_eager(self, tree: Any) -> Any:
        return map_leaves(self._layouts.as_in_eager, tree)

    def _resolve(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._values[leaf] if isinstance(leaf, fx.Node) else leaf, tree)

    def _constant(self, node: fx.Node) -> object:
        constant = operator.attrgetter(str(node.target))(self._module)
        value, seen_as = self._receive(node.name, constant, [])
        self._whole.constants[value] = constant
        return seen_as

    def _receive(
        self, name: str, example: object, bindings: list[Binding], *, as_it_comes: bool = False
    ) -> tuple[Value, object]:
        """The value that stands for something made elsewhere, and the form in which rules see it."""
        if isinstance(example, torch.SymInt):
            number = Opaque(name)
            if self._sizes.find(example) is None:
                bindings.append(Binding(self._sizes.learn(example, is_extent=False), number))
            return number, self._sizes.find(example)
        if not isinstance(example, torch.Tensor) or storage_of(example) is None:
            opaque = Opaque(name)
            return opaque, opaque
        learnt: list[tuple[Symbol, dict[str, int]]] = []
        for kind, numbers in (("size_of", example.shape), ("stride_of", example.stride())):
            for dim, size in enumerate(numbers):
                if isinstance(size, torch.SymInt) and self._sizes.find(size) is None:
                    learnt.append((self._sizes.learn(size, is_extent=True), {kind: dim}))
        value = (
            Opaque(name) if as_it_comes or obstacle_in(example, self._checks) else self._sizes.buffer_for(name, example)
        )
        bindings.extend(Binding(symbol, value, **source) for symbol, source in learnt)
        return value, value.whole if isinstance(value, Buffer) else value

    def _call(self, node: fx.Node) -> object:
        args = self._resolve(tuple(node.args))
        kwargs = self._resolve(node.kwargs)
        example = example_of(node)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if isinstance(example, int | torch.SymInt) and (known := self._sizes.find(example)) is not None:
            return known
        if node.target is aten._assert_tensor_metadata.default:
            return None
        if (on_sizes := self._subgraphs.on_sizes(node, args)) is not NotImplemented:
            return on_sizes
        if not self._products.has_aten:
            if (number := self._numbers.lower(node, args)) is not NotImplemented:
                return number
            args = self._numbers.as_operands(node, args)
        try:
            require(not any(isinstance(leaf, Real) for leaf in leaves((args, kwargs))), _TAKES_A_FLOAT)
            if (name := subgraph_op(node)) is not None:
                return self._subgraphs.lower(node, name, self._as_in_eager(args))
            return self._generate(node, args, kwargs)
        except Unsupported as refusal:
            args = map_leaves(self._as_object, args)
            return self._fall_back(node, self._as_in_eager(args), self._as_in_eager(kwargs), str(refusal))

    def _as_object(self, leaf: object) -> object:
        if not isinstance(leaf, Condition):
            return leaf
        truth = Opaque("condition")
        self._steps.append(Call(operator.ge, (leaf.margin, 0), {}, truth, Origin("ge"), None))
        return truth

    def _generate(self, node: fx.Node, args: Any, kwargs: Any) -> object:
        examples = [example for example in leaves(example_of(node)) if example is not None]
        opaque = [source for source in node.all_input_nodes if isinstance(self._values[source], Opaque)]
        for example in (*map(example_of, opaque), *examples):
            if (obstacle := obstacle_in(example, self._checks)) is not None:
                raise Unsupported(obstacle)
        require(not kwargs.get("pin_memory"), "its result must be in pinned memory")
        require(not opaque, "takes a value that only ATen can read")
        require(not any(isinstance(leaf, complex) for leaf in leaves((args, kwargs))), "a scalar is complex")
        if node.target is aten.alias.default:  # it sees no layout, as other views do
            return args[0]
        if node.target not in RULES and (getattr(node.target, "is_view", False) or node.target in _UNMARKED_VIEWS):
            source = self._as_in_eager(args[0])
            views = map_leaves(lambda example: self._view(node, source, example), example_of(node))
            if isinstance(first := next(leaves(views), None), Strided):
                arguments = in_schema_order(node.target, (source, *args[1:]), kwargs)
                self._size_checks += checks_for(node.target, first, *arguments, origin_of(node))
                self._size_checks += checks_of_rank(node.target, args, self._sizes.from_data, origin_of(node))
            return views
        if (replay := unwrap_replay(node, args)) is not None:
            return self._replay(node, replay, kwargs)
        return self._apply_rule(node, node.target, example_of(node), args, kwargs)

    def _replay(self, node: fx.Node, replay: Replay, kwargs: Any) -> object:
        """Lowers a random op that activation checkpointing runs twice. The state between the two carries the seed."""
        devices = {each.device.type for each in leaves(example_of(node)) if isinstance(each, torch.Tensor)}
        require(devices == {"cpu"}, "the generator's state is on another device")
        if replay.state is not None:
            return self._apply_rule(node, replay.op, example_of(node), replay.args, kwargs, seed_in(replay.state))
        state = state_buffer(f"{node.name}.state", example_of(node)[0])
        example = example_of(node)[1]
        seed = self._seeds.draw(origin_of(node), example)
        saving = Lowering(state.name, origin_of(node), [state])
        start = len(self._steps)
        results = self._apply_rule(node, replay.op, example, replay.args, kwargs, seed)
        # Attention counts as random even without dropout, and must then leave the generator alone.
        is_random = any(seed.buffer in step.reads for step in self._steps[start:])
        saved = save_seed(saving, seed if is_random else seed.like(0))
        self._steps += saving.steps
        return [saved, results]

    def _view(self, node: fx.Node, source: Strided, example: Any) -> Strided:
        """Lowers any view op, from eager's metadata of which elements the view holds."""
        assert isinstance(node.args[0], fx.Node)
        viewed = example_of(node.args[0])
        # The partitioner merges and repeats nodes, so a true view may have been traced on another storage.
        require(
            storage_of(example) == storage_of(viewed) or not torch_dispatcher.is_composite(node.target), "it copies"
        )
        require(example.dtype == source.dtype, "it reinterprets the dtype")
        if node.target in _STORAGE_READERS:
            require(source.buffer in self._generated, "it addresses storage that Fusewright does not own")
        if node.target is aten.select.int and self._sizes.find(example.storage_offset()) is None:
            self._place_row(node, source, example.storage_offset(), viewed.storage_offset())
        if node.target is aten.slice.Tensor:
            self._place_slice(node, source, example, viewed.storage_offset())
        (shift,) = self._sizes.find_all([example.storage_offset() - viewed.storage_offset()])
        sizes = self._sizes.find_all(example.shape)
        strides = self._sizes.find_all(example.stride())
        return Strided(source.buffer, sizes, strides, source.offset + shift)

    def _place_row(self, node: fx.Node, source: Strided, offset: torch.SymInt, base: Any) -> None:
        """Finds the offset of a row whose index is from data and may count from the end, which tracing cannot."""
        _, dim, index = self._resolve(tuple(node.args))
        if (start := self._sizes.find(base)) is not None and isinstance(index, int | Symbolic):
            self._sizes.assume(offset, start + arith.mod(index, source.sizes[dim]) * source.strides[dim])

    def _place_slice(self, node: fx.Node, source: Strided, example: Any, base: Any) -> None:
        """Finds the length and offset that tracing makes up for a slice, where it cannot compare bounds and sizes."""
        (_, dim, *bounds), _ = in_schema_order(node.target, self._resolve(tuple(node.args)), self._resolve(node.kwargs))
        traced = example.shape[dim], example.storage_offset()
        is_counted = not self._sizes.from_data.isdisjoint(symbols(source.sizes[dim]))
        has_fixed_bounds = not any(isinstance(each, Symbolic) for each in bounds)
        if None not in map(self._sizes.find, traced) and not (is_counted and has_fixed_bounds):
            return
        first, length = slice_range(source.sizes[dim], *bounds)
        (start,) = self._sizes.find_all([base])
        for made_up, found in zip(traced, (length, start + first * source.strides[dim]), strict=True):
            if self._sizes.find(made_up) is None:
                self._sizes.assume(made_up, found)
        # Tracing may have gone on to take a length that it made up as equal to another.
        (taken,) = self._sizes.find_all(traced[:1])
        message = "a slice has length {}, where the graph needs {}"
        self._size_checks.append(SizeCheck(equal(length, taken), message, (length, taken), origin_of(node)))

    def _apply_rule(
        self, node: fx.Node, op: Any, example: Any, args: Any, kwargs: Any, seed: Expr | None = None
    ) -> object:
        lower_op = RULES.get(op) or RULES_BY_NAME.get(str(op))
        if lower_op is None:
            raise Unsupported("no lowering rule")
        tensors = [each.buffer for each in leaves((args, kwargs)) if isinstance(each, Strided)]
        devices = {each.device for each in (*tensors, *leaves(example)) if isinstance(each, Buffer | torch.Tensor)}
        require(len(devices) <= 1, "its tensors are on different devices")
        check = self._checks[devices.pop().type if devices else "cpu"]
        check(op, ())
        schema = torch_private.schema(op)
        is_list = isinstance(example, list | tuple)

        def make_results(sizes: Sizes) -> list[Buffer | None]:
            results: list[Buffer | None] = []
            for number, part in enumerate(example if is_list else [example]):
                name = f"{node.name}[{number}]" if is_list else node.name
                results.append(None if part is None else sizes.buffer_for(name, part))
                if (buffer := results[-1]) is not None and not schema.is_mutable:
                    self._check_layout(buffer, part)
                    self._generated.add(buffer)
                    results[-1] = self._layouts.choose(buffer, node, (args, kwargs), origin_of(node))
            return results

        lowering: Lowering
        if lower_op in LEARNING_RULES:
            lowering = Learning(node.name, origin_of(node), self._products, example, self._sizes, make_results)
        else:
            lowering = Lowering(node.name, origin_of(node), make_results(self._sizes), self._products)
        positional, named = in_schema_order(op, args, kwargs)
        require_eager_dtypes(op, args, kwargs)
        first = next((buffer.whole for buffer in lowering.results if buffer is not None), None)
        size_checks = checks_for(op, first, positional, named, origin_of(node)) if first else []
        if torch.Tag.nondeterministic_seeded in op.tags:
            seed = self._seeds.draw(lowering.origin, example) if seed is None else seed
            # Each iteration of a loop draws other numbers.
            lowering.seed = functools.reduce(functools.partial(apply, Op.RANDOM_BITS), self._block.iterations, seed)
        with assuming_elements(functools.partial(self._may_assume_elements, lowering)):
            if (found := match_written_out(node)) is not None:
                # The steps before it are lowered as usual, and then found dead.
                scores = self._values[found.scores].sizes
                lower_written_out(lowering, found, scores, args[1], *self._resolve(found.operands))
            elif node in self._written_back and op in REGION_RULES:
                self._rules.apply(REGION_RULES[op], lowering, positional, named)
            elif isinstance(lowering, Learning):
                lower_op(lowering, *positional, **named)
            else:
                self._rules.apply(lower_op, lowering, positional, named)
        check(op, lowering.steps)
        self._steps += lowering.steps
        self._size_checks += [*size_checks, *lowering.checks]
        if isinstance(lowering, Learning):
            self._sizes.adopt(lowering.sizes)
        if schema.is_mutable:
            return args[0]
        views = [buffer and buffer.whole for buffer in lowering.results]
        return views if is_list else views[0]

    def _may_assume_elements(self, op: Lowering, size: Index) -> bool:
        """Whether a rule may take a size to be at least 1. It may if there is otherwise nothing to compute."""
        counted = symbols(size) & (op.sizes if isinstance(op, Learning) else self._sizes).from_data
        results = [each for each in op.results if each is not None]
        if counted and results and all(_is_empty_with(each.numel, size) for each in results):
            return True
        # Without ATen, it is better to refuse the rare call that has an empty dimension than to refuse them all.
        if not self._products.has_aten:
            op.demand(size - 1, _NO_CODE_FOR_EMPTY)
        return not self._products.has_aten

    def _check_layout(self, buffer: Buffer, example: torch.Tensor) -> None:
        require(buffer.is_dense or not may_overlap(buffer.sizes, buffer.strides), "elements of its result overlap")
        if storage_of(example) in self._read_as_storage:
            plain = buffer.is_dense and self._sizes.find(example.storage_offset()) == 0
            require(plain, "as_strided reads the storage round its result")

    def _fall_back(self, node: fx.Node, args: Any, kwargs: Any, reason: str) -> object:
        example = example_of(node)
        schema = torch_private.schema(node.target)
        bindings: list[Binding] = []
        seen_as: dict[Value, object] = {}
        # Tracing is sometimes wrong about a layout, dtype or size. That matters only to what reads the result.
        is_read = node.target in _OUT_VARIANTS or self._block.is_body or not _is_only_returned(node)
        parts = list(leaves(example))
        is_flat = isinstance(example, list | tuple) and len(parts) == len(example)
        picks = is_flat and not self._block.is_body and all(user.target is operator.getitem for user in node.users)
        read = {user.args[1] for user in node.users if not _is_only_returned(user)} if picks else range(len(parts))

        def receive(part: object) -> Value:
            name = f"{node.name}[{len(seen_as)}]" if isinstance(example, list | tuple) else node.name
            is_needed = is_read and (len(seen_as) in read or len(seen_as) - len(parts) in read)
            value, seen = self._receive(name, part, bindings, as_it_comes=not is_needed)
            seen_as[value] = seen
            return value

        results = map_leaves(receive, example)
        examples = [*leaves(example), *map(example_of, node.all_input_nodes)]
        storages = {storage_of(part) for part in leaves(example)} - {None}
        is_pure_aten = (
            getattr(node.target, "namespace", None) in ("aten", "prims")
            and all(returned.alias_info is None for returned in schema.returns)
            and storages.isdisjoint(storage_of(example_of(source)) for source in node.all_input_nodes)
        )
        into_results = node.target in _OUT_VARIANTS and isinstance(results, Buffer) and not bindings
        computes = any(isinstance(part, torch.Tensor) for part in examples)
        function: Any = _OUT_VARIANTS[node.target] if into_results else node.target
        self._steps.append(
            Call(
                function,
                args,
                kwargs,
                results,
                origin_of(node),
                reason if computes else None,
                tuple(bindings),
                mutates=tuple(values_in(_written_arguments(schema, args, kwargs))),
                may_keep_arguments=not is_pure_aten or node.target in _STORAGE_READERS,
                writes_into_results=into_results,
            )
        )
        return map_leaves(lambda value: seen_as[value], results)  # type: ignore[index]


def _written_arguments(schema: Any, args: Any, kwargs: Any) -> list[object]:
    return [
        args[number] if number < len(args) else kwargs.get(argument.name)
        for number, argument in enumerate(schema.arguments if schema else ())
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
