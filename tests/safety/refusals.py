"""Finds sizes and integers that eager refuses but that would reach generated code, and the reverse.

The ATen calls that OpInfo samples make are traced with every size and integer symbolic, and lowered. No kernel is made:
each call is then varied, and eager's verdict is compared with that of tracing's guards and the program's checks.
In `tests/`, `python -m safety.refusals [OPINFO_NAME...]` prints every difference.
"""

import collections
import logging
import os
import random
import sys
import warnings
from dataclasses import dataclass

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.capture.passes.decompositions import decompositions
from fusewright.ir.algebra.index import evaluate
from fusewright.ir.program import Call
from fusewright.ir.safety.accesses import check_accesses
from fusewright.lowering.graph import lower
from fusewright.lowering.table import RULES
from fusewright.runtime.tensors import dimension_of, read_dimension

OPS = {op.full_name: op for op in op_db}
_CALLS_PER_OP, _VARIATIONS = 3, 60


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_ours = (op in RULES or op in decompositions() or op.is_view) and not op._schema.is_mutable
        # `serving/` keeps sizes that are 1 from `squeeze`, which tracing does not guard.
        is_ours &= "backward" not in str(op) and ".squeeze" not in str(op)
        if is_ours and all(each.layout == torch.strided and 0 < each.numel() < 20_000 for each in tensors):
            self.calls[op].append((args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def calls_of(name):
    """For each ATen op, the calls that an OpInfo's samples make. Those of a backward pass get sizes that fit."""
    info, recorder = OPS[name], _Recorder()
    if torch.float32 not in info.supported_dtypes("cpu") or name.startswith("jiterator"):
        return {}
    for sample in list(info.sample_inputs("cpu", torch.float32))[:40]:
        with recorder:
            info.op(sample.input, *sample.args, **sample.kwargs)
    return recorder.calls


class Template:
    """A call whose sizes and `SymInt` arguments are a list of numbers."""

    def __init__(self, op, args, kwargs):
        self.op, self.numbers = op, []
        types = {each.name: str(each.real_type) for each in op._schema.arguments}
        self._args = [self._open(value, kind) for value, kind in zip(args, types.values(), strict=False)]
        self._kwargs = {name: self._open(value, types[name]) for name, value in kwargs.items()}
        self.is_size = [False] * len(self.numbers)
        for leaf in pytree.tree_leaves((self._args, self._kwargs)):
            for place in leaf.places if isinstance(leaf, _Slot) and leaf.dtype else ():
                self.is_size[place] = True

    def _open(self, value, kind):
        def slot(leaf):
            is_tensor = isinstance(leaf, torch.Tensor)
            if not is_tensor and not (type(leaf) is int and "SymInt" in kind and 0 <= leaf < 1000):
                return leaf
            start = len(self.numbers)
            self.numbers += leaf.shape if is_tensor else [leaf]
            return _Slot(leaf.dtype if is_tensor else None, range(start, len(self.numbers)))

        return pytree.tree_map(slot, value)

    def inputs(self, numbers):
        """Zeros, which are valid as indices."""
        slots = [leaf for leaf in pytree.tree_leaves((self._args, self._kwargs)) if isinstance(leaf, _Slot)]
        sized = ((each.dtype, [numbers[at] for at in each.places]) for each in slots)
        return [torch.zeros(sizes, dtype=dtype) if dtype else sizes[0] for dtype, sizes in sized]

    def __call__(self, *inputs):
        given = iter(inputs)
        args, kwargs = pytree.tree_map_only(_Slot, lambda _: next(given), (self._args, self._kwargs))
        return pytree.tree_leaves(self.op(*args, **kwargs))

    def text(self, numbers):
        shown = iter(list(each.shape) if isinstance(each, torch.Tensor) else each for each in self.inputs(numbers))
        args, kwargs = pytree.tree_map_only(_Slot, lambda _: next(shown), (self._args, self._kwargs))
        return f"{self.op} {args} {kwargs or ''}"


@dataclass(frozen=True)
class _Slot:
    dtype: torch.dtype | None
    places: range


class Lowered:
    """A template traced at `example`, with the numbers at `varying` symbolic."""

    def __init__(self, template, example, varying):
        env = symbolic_shapes.ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._symbols, numbers = {}, list(example)
        for at in varying:
            source = ConstantSource(f"n{at}")
            symbol = env.create_symbol(
                example[at], source, symbolic_shapes.DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
            )
            env.constrain_symbol_range(symbol, compiler_min=1, compiler_max=1 << 62)
            self._symbols[symbol], numbers[at] = at, env.create_symintnode(symbol, hint=example[at], source=source)
        with symbolic_shapes.config.patch(backed_size_oblivious=True), torch.no_grad():
            with FakeTensorMode(shape_env=env):
                inputs = template.inputs(numbers)
            graph = make_fx(lambda *inputs: template(*inputs), decompositions(), tracing_mode="symbolic")(*inputs)
        self._guards = [guard.expr for guard in env.guards if guard.expr.free_symbols <= self._symbols.keys()]
        self._program = check_accesses(lower(graph))
        self.is_generated = not any(isinstance(step, Call) for step in self._program.steps)

    def is_traced_for(self, numbers):
        values = {symbol: numbers[at] for symbol, at in self._symbols.items()}
        try:
            return all(values.values()) and all(guard.subs(values) for guard in self._guards)
        except ZeroDivisionError:
            return False

    def shapes(self, inputs):
        """Those of the results, or None if a check fails."""
        given, known = dict(zip(self._program.inputs, inputs, strict=True)), {}
        for each in self._program.bindings:
            source = given[each.value]
            known[each.symbol] = source if type(source) is int else read_dimension(source, dimension_of(each))
        if any(evaluate(check.margin, known) < 0 for check in self._program.checks):
            return None
        return [[evaluate(size, known) for size in each.sizes] for each in self._program.outputs if each is not None]


def _eager_shapes(template, inputs):
    try:
        return [list(each.shape) for each in template(*inputs) if each is not None]
    except (RuntimeError, IndexError, ValueError):
        return None


def _variations(numbers, varying, rng):
    """Each changes one number, or some of those that are equal."""
    for _ in range(_VARIATIONS if varying else 0):
        at = rng.choice(varying)
        new = max(rng.choice([1, 2, numbers[at] - 1, numbers[at] + 1, numbers[at] + 7, numbers[at] // 2]), 0)
        share = rng.choice([0, 0.5, 1])
        changed = {at, *(other for other in varying if numbers[other] == numbers[at] and rng.random() < share)}
        yield tuple(new if other in changed else old for other, old in enumerate(numbers))


def differences(template, rng, counts):
    everything = list(range(len(template.numbers)))
    varying = [at for at in everything if template.numbers[at] > 1]
    sizes = [at for at in varying if template.is_size[at]]
    for chosen in dict.fromkeys(map(tuple, (varying, sizes))):
        lowered = _try_to_lower(template, template.numbers, chosen)
        for numbers in dict.fromkeys(_variations(template.numbers, chosen, rng)) if lowered else ():
            if lowered.is_traced_for(numbers):
                yield from _compare(template, lowered, numbers, "dynamic", counts)
    refused = (
        numbers
        for numbers in dict.fromkeys(_variations(template.numbers, everything, rng))
        if _eager_shapes(template, template.inputs(numbers)) is None
    )
    for numbers, _ in zip(refused, range(10), strict=False):
        if lowered := _try_to_lower(template, numbers, ()):
            yield from _compare(template, lowered, numbers, "static", counts)
        else:
            counts["refused before our checks"] += 1


def _try_to_lower(template, example, varying):
    """None if tracing refuses the call, or ATen will."""
    try:
        lowered = Lowered(template, example, varying)
    except Exception:
        return None
    return lowered if lowered.is_generated else None


def _compare(template, lowered, numbers, kind, counts):
    inputs = template.inputs(numbers)
    ours, eager = lowered.shapes(inputs), _eager_shapes(template, inputs)
    counts["refused" if eager is None else "accepted"] += 1
    if ours != eager:
        yield f"{kind}: {template.text(numbers)} gives {ours}, but in eager {eager}"


def differences_in(name, counts, done):
    """`done` holds the ATen ops that other OpInfos have covered."""
    rng = random.Random(name)
    for op, calls in calls_of(name).items():
        if op not in done:
            done.add(op)
            by_rank = sorted(calls, key=lambda call: -len(Template(op, *call).numbers))[: 4 * _CALLS_PER_OP]
            for call in rng.sample(by_rank, min(len(by_rank), _CALLS_PER_OP)):
                yield from differences(Template(op, *call), rng, counts)


def main(names):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    done, failed = set(), False
    for name in names or OPS:
        try:
            fresh = calls_of(name).keys() - done
        except Exception as error:
            print(f"{name}: its samples fail in eager ({error!r:.60})", flush=True)
            continue
        # Some of ATen's own kernels crash on sizes that they should refuse.
        if fresh and not (child := os.fork()):
            found = list(differences_in(name, collections.Counter(), done))
            for line in found:
                print(line, flush=True)
            os._exit(bool(found))
        if fresh and (status := os.waitpid(child, 0)[1]):
            failed = True
            if os.WIFSIGNALED(status):
                print(f"{name}: eager crashes", flush=True)
        done |= fresh
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
