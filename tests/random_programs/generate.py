"""Grows a program one step at a time, keeping the steps that eager accepts at every size."""

import math
import random
import re
import warnings
from dataclasses import dataclass

import torch

from random_programs.operations import DTYPES, FLOATS, OPERATIONS

FAMILY = 16  # so many programs in a row share a target, and the last of them has dynamic sizes
_NAME = re.compile(r"\b[xv]\d+\b")
_MOST_ELEMENTS = 1 << 21
_SMALL = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 31, 33]
_LARGE = [(517, 300), (64, 2100), (3, 70001), (140003,), (5, 129, 260), (2, 24, 64, 48), (40000, 4), (256, 512)]


def make_tensor(seed, shape, dtype, layout):
    """Small multiples of a quarter, so that many sums are exact and ties are common."""
    generator, rank = torch.Generator().manual_seed(seed), len(shape)
    order = random.Random(seed).sample(range(rank), rank) if "permuted" in layout else list(range(rank))
    stored = [shape[dim] for dim in order]
    if rank and "sliced" in layout:
        stored[seed % rank] = stored[seed % rank] * 2 + 3
    if rank and "expanded" in layout:
        stored[seed % rank] = 1
    whole = torch.randint(-12, 13, stored, generator=generator)
    tensor = (whole / 4 if dtype.is_floating_point else whole > 0 if dtype == torch.bool else whole).to(dtype)
    if rank and "sliced" in layout:
        tensor = tensor[(*[slice(None)] * (seed % rank), slice(1, None, 1 + seed // 4 % 2))]
        tensor = tensor.narrow(seed % rank, 0, shape[order[seed % rank]])
    tensor = tensor.permute([order.index(dim) for dim in range(rank)])
    return tensor.expand(shape) if "expanded" in layout else tensor


@dataclass(frozen=True)
class Input:
    seed: int
    extents: list  # each a size, or a tuple with one size per run
    dtype: torch.dtype
    layout: str

    def arguments(self, run):
        shape = [extent if isinstance(extent, int) else extent[run] for extent in self.extents]
        return self.seed, shape, self.dtype, self.layout


def _namespace():
    return {"torch": torch, "F": torch.nn.functional, "math": math}


class Program:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.dynamic = seed % FAMILY == FAMILY - 1
        self.target = ("host", "avx2", "host", "sse2")[seed // FAMILY % 4]
        self.runs = range(1 + self.dynamic)
        self.inputs, self.lines, self.errors = {}, [], {}
        self._scopes = [_namespace() for _ in self.runs]
        self._dtype = self.pick(torch.float32, torch.float32, self.pick(*FLOATS), self.pick(*DTYPES))
        sizes = [self.pick(*_SMALL) for _ in range(self.pick(1, 2, 2, 3, 3, 4))]
        if self.chance(0.2):
            sizes = list(self.pick(*_LARGE))
        elif self.chance(0.06):
            sizes[self.random.randrange(len(sizes))] = 0
        others = {size: size if size < 2 else max(size + self.pick(-3, 1, 6, 8), 2) for size in sizes}
        self.extents = [(size, others[size])[: len(self.runs)] for size in sizes]
        self.values = [self.new_input(self.extents)]
        wanted = self.random.randint(2, 12 if self.chance(0.2) and not self.dynamic else 6)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(10 * wanted):
                if len(self.lines) < wanted:
                    self._try_step()
        read = {name for line in self.lines for name in _NAME.findall(line.partition(" = ")[2])}
        self.outputs = [name for name in self.values if name not in read or self.chance(0.15)] or self.values[-1:]
        used = set(_NAME.findall(" ".join(self.lines + self.outputs)))
        self.inputs = {name: each for name, each in self.inputs.items() if name in used}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def tensor(self, name):
        return self._scopes[0][name]

    def dim(self, name):
        rank = max(self.tensor(name).dim(), 1)
        return self.random.randrange(-rank, rank)

    def size(self, name, dim):
        return self.tensor(name).shape[dim]

    def extent_of(self, name, dim):
        return tuple(scope[name].shape[dim] for scope in self._scopes)

    def slice(self):
        return self.pick("1:", ":-1", "::2", "1::3", ":2", "-3:", "1:-1", "2:5")

    def largest(self, source):
        """The largest magnitude that an expression has in any run."""
        found = [torch.as_tensor(eval(str(source), scope)).double() for scope in self._scopes]
        return max((each.abs().max().item() for each in found if each.numel()), default=0)

    def may_overlap_itself(self, name):
        def overlaps(tensor):
            reach = 0
            for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
                if size > 1 and stride <= reach:
                    return True
                reach += stride * max(size - 1, 0)
            return False

        # Functionalisation writes back the whole of a view's base, and goes through the views between.
        return any(
            overlaps(scope[other])
            for scope in self._scopes
            for other in self.errors
            if scope[other].untyped_storage().data_ptr() == scope[name].untyped_storage().data_ptr()
        )

    def value(self, exact=False):
        names = [name for name in self.values if not (exact and self.errors[name])]
        return names[-1] if self.chance(0.55) else self.pick(*names)

    def partner(self, name, exact=False):
        """An earlier value or a new input that broadcasts with `name`."""
        shape = self.tensor(name).shape
        fitting = [
            other
            for other in self.values
            if other != name
            and not (exact and self.errors[other])
            and all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], self.tensor(other).shape[::-1], strict=False))
        ]
        if fitting and self.chance(0.65):
            return self.pick(*fitting)
        dims = range(self.pick(0, 0, self.random.randint(0, len(shape))), len(shape))
        return self.new_input([1 if self.chance(0.15) else self.extent_of(name, dim) for dim in dims])

    def new_input(self, extents, dtype=None):
        name = f"x{len(self.inputs)}"
        layout = self.pick("dense", "dense", "dense", "permuted", "permuted", "sliced", "permuted sliced", "expanded")
        dtype = dtype or (self._dtype if self.chance(0.8) else self.pick(*DTYPES))
        made = Input(self.random.randrange(1000), extents, dtype, layout)
        if any(math.prod(made.arguments(run)[1]) > _MOST_ELEMENTS for run in self.runs):
            raise ValueError("too large")
        self.inputs[name], self.errors[name] = made, 0
        for run, scope in zip(self.runs, self._scopes, strict=True):
            scope[name] = make_tensor(*made.arguments(run))
        return name

    def _try_step(self):
        name, step = f"v{len(self.lines)}", None
        try:
            step = self.pick(*OPERATIONS)(self, self.value())
            if step is None:
                return
            operands = set(_NAME.findall(step.source))
            if step.gain is None and any(self.errors[operand] for operand in operands):
                return
            if not step.is_statement and self._result_size(step, operands) > _MOST_ELEMENTS:
                return
            line = step.source if step.is_statement else f"{name} = {step.source}"
            for scope in self._scopes:
                exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, AttributeError, ZeroDivisionError):
            if step is not None and step.is_statement:
                self._replay()
            return
        if not step.is_statement:
            largest = self.largest(name)
            error = self._error(name, step, operands, largest)
            if not (all(scope[name].isfinite().all() for scope in self._scopes) and largest < 1e9):
                return
            if error > 0.1 * max(largest, 0.1) or (error and not self.tensor(name).is_floating_point()):
                return
            self.errors[name] = error
            self.values.append(name)
        self.lines.append(line)

    def _result_size(self, step, operands):
        scope = self._scopes[-1]
        if sum(scope[name].numel() for name in operands) < 1000:
            return 0
        return eval(step.source, _namespace() | {name: scope[name].to("meta") for name in operands}).numel()

    def _replay(self):
        """Undoes a mutation that only some runs accepted."""
        for run, scope in zip(self.runs, self._scopes, strict=True):
            scope.update({name: make_tensor(*each.arguments(run)) for name, each in self.inputs.items()})
            exec("\n".join(self.lines), scope)

    def _error(self, name, step, operands, largest):
        inherited, dtype = sum(self.errors[operand] for operand in operands), self.tensor(name).dtype
        if not dtype.is_floating_point or not (inherited or step.ulps):
            return inherited
        error = inherited * (step.gain or 0)
        if step.rounds:
            wide = dtype == torch.float64 and "float()" not in step.source
            error += step.ulps * torch.finfo(torch.float64 if wide else torch.float32).eps * max(step.scale, largest)
            converted = max((self.largest(each) for each in operands if self.errors[each]), default=0)
            changes_type = any(self.tensor(each).dtype != dtype for each in operands)
            error += torch.finfo(dtype).eps * (largest + changes_type * converted * (step.gain or 0))
        return error

    def arguments(self, run):
        return [make_tensor(*each.arguments(run)) for each in self.inputs.values()]

    @property
    def definition(self):
        body = [*self.lines, f"return {', '.join(self.outputs)},"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        scope = _namespace()
        exec(self.definition, scope)
        return scope["program"]

    def __str__(self):
        calls = (", ".join(f"make_tensor{each.arguments(run)}" for each in self.inputs.values()) for run in self.runs)
        return (
            f"# seed {self.seed}, FUSEWRIGHT_TARGET={self.target}\n{self.definition}"
            f"compiled = torch.compile(program, backend='fusewright', dynamic={self.dynamic})\n"
            + "".join(f"compiled({call})\n" for call in calls)
        )
