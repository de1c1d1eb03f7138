"""Grows a program one step at a time, keeping the steps for which eager has one right answer.

A program has a run for each set of sizes that it is called with. Eager accepts the first two. A dynamic Program has
further runs, at sizes such as 0 and 1, which eager may refuse.
"""

import contextlib
import math
import random
import re
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from random_programs.inputs import Input, make_tensor
from random_programs.kinds import FAMILY, FREEZE, GRADIENTS, SERVED, Kind
from random_programs.operations import DTYPES, FLOATS, OPERATIONS, precondition

_NAME = re.compile(r"\b[xv]\d+\b")
_MOST_ELEMENTS = 1 << 21
_SMALL = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 31, 33]
_LARGE = [(517, 300), (64, 2100), (3, 70001), (140003,), (5, 129, 260), (2, 24, 64, 48), (40000, 4), (256, 512)]
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, AttributeError, ZeroDivisionError)
# Rounding may put an operand on the other side of a kink, or break a tie, and the gradient then jumps.
_KINKED = re.compile(r"abs|relu|clamp|hardtanh|max(?<!softmax)|min|sort|std")
SURE_RUNS, _UNEVEN_RUN = 2, 5


class _RefusingUndefinedCasts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and not result.is_floating_point() and result.dtype != torch.bool:
            if not args[0].isfinite().all():
                raise _UndefinedError
        return result


class _UndefinedError(Exception):
    """Eager gives an answer, but another would be as right."""


def largest_finite(tensor):
    if not tensor.numel():
        return 0
    low, high = (each.item() for each in tensor.detach().aminmax())
    return max(-low, high) if math.isfinite(high - low) else largest_finite(tensor.detach().nan_to_num(0, 0, 0))


def _is_finite(tensor):
    return not (tensor.is_floating_point() and tensor.numel()) or all(map(math.isfinite, tensor.detach().aminmax()))


def _namespace():
    return {"torch": torch, "F": torch.nn.functional, "math": math}


class Source:
    """The text of a function, drawn from a seed: its `inputs` by name, its `lines` and its `outputs`."""

    def __init__(self, seed, kind):
        self.seed, self.random, self.kind = seed, random.Random(seed), kind
        self.dynamic, self.is_served = kind.dynamic, kind.route in SERVED
        self.target = ("host", "avx2", "host", "sse2")[seed // FAMILY % 4]
        self.inputs, self.lines, self.outputs, self.weights = {}, [], [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    @property
    def definition(self):
        body = [*self.lines, f"return {', '.join(self.outputs)},"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        scope = _namespace()
        exec(self.definition, scope)
        return scope["program"]

    @property
    def heading(self):
        weights = f", weights {' '.join(self.weights)}" if self.weights else ""
        return f"# seed {self.seed}: {self.kind}{weights}, FUSEWRIGHT_TARGET={self.target}\n"


class Program(Source):
    def __init__(self, seed, kind=None):
        """With no `kind` it goes through the backend, and is dynamic if it is the last of its family."""
        super().__init__(seed, kind or Kind(dynamic=seed % FAMILY == FAMILY - 1))
        self.runs = range(1 if not self.dynamic else _UNEVEN_RUN + 1 if self.is_served else SURE_RUNS)
        self.errors, self._mutates = {}, False
        self._scopes = {run: _namespace() for run in self.runs}  # of the runs that eager has not refused
        others = FLOATS if self.kind.non_finite or self.kind.route == GRADIENTS else DTYPES
        self._dtype = self.pick(torch.float32, torch.float32, self.pick(*FLOATS), self.pick(*others))
        self.extents = self._draw_extents()
        self.values = [self.new_input(self.extents)]
        wanted = self.random.randint(2, 12 if self.chance(0.2) and not self.dynamic else 6)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(10 * wanted):
                if len(self.lines) < wanted:
                    self._try_step()
        read = {name for line in self.lines for name in _NAME.findall(line.partition(" = ")[2])}
        self.outputs += [name for name in self.values if name not in read or self.chance(0.15)]
        self.outputs = self.outputs or self.values[-1:]
        used = set(_NAME.findall(" ".join(self.lines + self.outputs)))
        self.inputs = {name: each for name, each in self.inputs.items() if name in used}
        self.weights = self._draw_weights() if self.is_served or self.kind.route == FREEZE else []
        self.operand_error = max((self.errors[name] for name in read), default=0)
        del self._scopes

    def _draw_extents(self):
        sizes = [self.pick(*_SMALL) for _ in range(self.pick(1, 2, 2, 3, 3, 4))]
        if self.chance(0.2):
            sizes = list(self.pick(*_LARGE))
        elif self.chance(0.06):
            sizes[self.random.randrange(len(sizes))] = 0
        by_run = {size: [size, size if size < 2 else max(size + self.pick(-3, 1, 6, 8), 2)] for size in sizes}
        if self.dynamic and (self.is_served or self.kind.route == FREEZE):
            varying = [size for size in by_run if size > 1 and (size == sizes[0] or self.chance(0.7))]
            one, zero = (self.pick(*varying or [None]) for _ in range(2))
            for size, found in by_run.items():
                small = self.pick(1, 2, 3)
                corners = [1 if size == one else size, 0 if size == zero else size, small, size]
                by_run[size] = found + corners if size in varying else [size] * len(self.runs)
        return [tuple(by_run[size][: len(self.runs)]) for size in sizes]

    def _draw_weights(self):
        """The inputs that are frozen, or held by the model. At least one is left to be passed."""
        if self.is_served and self._mutates:  # a Program would keep what is written to a weight for its next call
            return []
        constant = [name for name, each in self.inputs.items() if not each.varying_dims]
        weights = [name for name in constant if self.chance(0.3 if name == "x0" else 0.8)]
        return weights[len(weights) == len(self.inputs) :]

    def tensor(self, name):
        return self._scopes[0][name]

    def dim(self, name):
        rank = max(self.tensor(name).dim(), 1)
        return self.random.randrange(-rank, rank)

    def size(self, name, dim):
        return self.tensor(name).shape[dim]

    def extent_of(self, name, dim):
        return tuple(self._scopes.get(run, self._scopes[0])[name].shape[dim] for run in self.runs)

    def slice(self):
        return self.pick("1:", ":-1", "::2", "1::3", ":2", "-3:", "1:-1", "2:5")

    def largest(self, source):
        """The largest finite magnitude that an expression has in any run."""
        found = [0]
        for run, scope in self._scopes.items():
            with contextlib.suppress(*_REFUSALS if run >= SURE_RUNS else ()):
                found.append(largest_finite(torch.as_tensor(eval(str(source), scope))))
        return max(found)

    def is_finite(self, *names):
        if not self.kind.non_finite and len(self.runs) <= SURE_RUNS:
            return True
        return all(_is_finite(scope[name]) for scope in self._scopes.values() for name in names)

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
            for scope in self._scopes.values()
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
        if self.kind.non_finite and dtype.is_floating_point and (name == "x0" or self.chance(0.4)):
            layout += " non-finite"
        if self.kind.route == GRADIENTS and dtype.is_floating_point and "expanded" not in layout and self.chance(0.9):
            layout += " trained"
        if _UNEVEN_RUN in self.runs and self.inputs:
            extents = [self._uneven(extent) if self.chance(0.5) else extent for extent in extents]
        made = Input(self.random.randrange(1000), extents, dtype, layout)
        if any(math.prod(made.arguments(run)[1]) > _MOST_ELEMENTS for run in self.runs):
            raise ValueError("too large")
        self.inputs[name], self.errors[name] = made, 0
        for run, scope in self._scopes.items():
            scope[name] = make_tensor(*made.arguments(run))
        return name

    def _uneven(self, extent):
        """In the last run, a dynamic size need not go with those of the other inputs."""
        if isinstance(extent, int) or extent[0] == extent[1]:
            return extent
        return (*extent[:_UNEVEN_RUN], max(extent[_UNEVEN_RUN] + self.pick(-2, -1, 1), 0))

    def _try_step(self):
        name, scopes, step = f"v{len(self.lines)}", dict(self._scopes), None
        try:
            tests_sizes = _UNEVEN_RUN in self.runs and self.chance(0.2)
            step = (precondition if tests_sizes else self.pick(*OPERATIONS))(self, self.value())
            if step is None or not self._is_defined(step, operands := set(_NAME.findall(step.source))):
                return
            line = step.source if step.is_statement else f"{name} = {step.source}"
            self._execute(line, operands)
            if self.kind.route == GRADIENTS:
                self._differentiate(self.values if step.is_statement else [name])
            if not step.is_statement:
                self.errors[name] = self._checked_error(name, step, operands)
                (self.outputs if step.has_size_from_data else self.values).append(name)
        except (*_REFUSALS, _UndefinedError):
            self._scopes = scopes
            if step is not None and step.is_statement:
                self._replay()
            return
        self._mutates |= step.is_statement
        self.lines.append(line)

    def _is_defined(self, step, operands):
        """Whether a correct compiler must come near to eager, as far as that can be told before the step runs."""
        is_inexact = any(self.errors[operand] for operand in operands)
        if is_inexact and step.gain is None:
            return False
        # Infinity times a value near zero depends on how that was rounded.
        if is_inexact and step.gain > 1.2 and not self.is_finite(*operands):
            return False
        if self.kind.route == GRADIENTS and ("topk" in step.source or (is_inexact and _KINKED.search(step.source))):
            return False  # which of equal elements `topk` takes is not specified
        if step.is_statement:
            # A Program copies an argument that has gaps, so there `reshape` may give a view where eager's gives a copy.
            return not self.is_served or all(self.inputs[each].is_dense for each in self._inputs_in_use())
        return self._result_size(step, operands) <= _MOST_ELEMENTS

    def _inputs_in_use(self):
        return self.inputs.keys() & {"x0", *_NAME.findall(" ".join(self.lines))}

    def _execute(self, line, operands):
        with contextlib.nullcontext() if self.is_finite(*operands) else _RefusingUndefinedCasts():
            for run, scope in list(self._scopes.items()):
                try:
                    exec(line, scope)
                except _REFUSALS:
                    if run < SURE_RUNS:
                        raise
                    del self._scopes[run]

    def _differentiate(self, names):
        """Raises if an op has no derivative, or if a tensor that backward needs has been overwritten."""
        for scope in self._scopes.values():
            if total := [scope[name].sum() for name in names if scope[name].requires_grad]:
                leaves = [scope[name] for name in self.inputs if scope[name].is_leaf and scope[name].requires_grad]
                found = torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
                if not all(each is None or _is_finite(each) for each in found):
                    raise _UndefinedError

    def _checked_error(self, name, step, operands):
        largest = self.largest(name)
        error = self._error(name, step, operands, largest)
        # Whether a result overflows can depend on rounding.
        sure = [scope for run, scope in self._scopes.items() if run < SURE_RUNS]
        overflows = any(not _is_finite(each[name]) and all(_is_finite(each[x]) for x in operands) for each in sure)
        is_vague = error > 0.1 * max(largest, 0.1) or (error and not self.tensor(name).is_floating_point())
        if overflows or largest >= 1e9 or is_vague:
            raise _UndefinedError
        return error

    def _result_size(self, step, operands):
        scope = self._scopes[int(self.dynamic)]
        if sum(scope[name].numel() for name in operands) < 1000:
            return 0
        if step.reads_data:  # it cannot be run on meta tensors, but makes few elements of each that it is given
            return 4 * math.prod(torch.broadcast_shapes(*(scope[name].shape for name in operands)))
        return eval(step.source, _namespace() | {name: scope[name].to("meta") for name in operands}).numel()

    def _replay(self):
        """Undoes a mutation that was not kept."""
        for run, scope in self._scopes.items():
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

    def values_in(self, run):
        """Every input and value by name, once eager has run the program."""
        scope = _namespace() | dict(zip(self.inputs, self.arguments(run), strict=True))
        exec("\n".join(self.lines), scope)
        return scope

    def __str__(self):
        calls = (", ".join(f"make_tensor{each.arguments(run)}" for each in self.inputs.values()) for run in self.runs)
        runs = "".join(f"program({call})  # run {run}\n" for run, call in enumerate(calls))
        return self.heading + self.definition + runs
