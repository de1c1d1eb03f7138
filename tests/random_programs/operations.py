"""The steps that a random program is made of.

Each step says how it passes on its operands' errors and how much it adds, so every value has a bound
on how far it may be from eager's. A step without a `gain` is given only values that have no error.
"""

import functools
import math
from dataclasses import dataclass

import torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OPERATIONS = []


@dataclass
class Step:
    source: str
    gain: float | None = None  # the most by which it multiplies the sum of its operands' errors
    ulps: float = 0  # its own error, in the precision of the arithmetic
    scale: float = 0  # what `ulps` is relative to, where that exceeds the result
    rounds: bool = True
    is_statement: bool = False
    reads_data: bool = False  # to learn some size, perhaps that of a value within the step
    has_size_from_data: bool = False  # later steps would ask what it is, so the value is only returned


def operation(weight):
    def register(function):
        OPERATIONS.extend([function] * weight)
        return function

    return register


@operation(4)
def unary(p, x):
    if p.chance(0.5):
        return Step(p.pick(f"-{x}", f"{x}.abs()", f"{x}.relu()", f"{x}.clamp(1, 3)", f"F.hardtanh({x})"), 1)
    name = p.pick("floor", "ceil", "round", "trunc", "sign", "frac", "logical_not", "bitwise_not", "square")
    return Step(f"{x}.{name}()")


@operation(3)
def transcendental(p, x):
    if p.chance(0.6):
        name = p.pick("torch.tanh", "torch.sigmoid", "torch.sin", "torch.cos", "torch.erf", "torch.atan", "F.silu")
        name = p.pick(name, name, "F.gelu", "F.softplus", "F.elu")
        # Eager's GELU of infinity is NaN if the tensor is contiguous, and otherwise infinity.
        return None if name == "F.gelu" and not p.is_finite(x) else Step(f"{name}({x})", 1.2, 8, 1)
    name = p.pick("log", "sqrt", "rsqrt", "log1p", "reciprocal", "neg().exp")
    return Step(f"({x}.double().abs() + 1).{p.pick('float', 'double')}().{name}()", 1, 8, 1)


@operation(7)
def binary(p, x):
    y = p.partner(x)
    kind = p.pick("+", "+", "-", "*", "*", "extreme", "compare", "divide", "bits", "where")
    if kind in "+-*":
        return Step(f"{x} {kind} {y}", max(p.largest(x), p.largest(y)) + 1 if kind == "*" else 1)
    if kind == "extreme":
        return Step(f"torch.{p.pick('maximum', 'minimum')}({x}, {y})", 1)
    if kind == "compare":
        return Step(f"{x} {p.pick('<', '<=', '==', '!=', '>', '>=')} {y}")
    if kind == "divide":
        return Step(f"{x} {p.pick('/', '//', '%')} {y}.abs().clamp(min=1)")
    if kind == "bits":
        return Step(f"{x} {p.pick('&', '|', '^')} {y}")
    return Step(f"torch.where({p.partner(x, exact=True)} > 0, {x}, {y})", 1)


@operation(3)
def with_scalar(p, x):
    number = p.pick(2, 3, -3, 0.5, -1.25, 7, 0.1, f"{x}.shape[-1]")
    if p.chance(0.6):
        return Step(p.pick(f"{x} + {number}", f"{number} - {x}", f"{x} * {number}"), p.largest(number) + 1)
    return Step(p.pick(f"{x} > {number}", f"{x} / 4", f"{x} // 3", f"{x} % 3", f"{x}.masked_fill({x} > 1, {number})"))


@operation(3)
def cast(p, x):
    dtype = p.pick(*DTYPES)
    if dtype.is_floating_point:
        return Step(f"{x}.to({dtype})", 1)
    # Converting a float that does not fit is undefined.
    return Step(f"{x}.clamp(0, 100).to({dtype})" if p.tensor(x).is_floating_point() else f"{x}.to({dtype})")


@operation(8)
def view(p, x):
    a, b, rank = p.dim(x), p.dim(x), p.tensor(x).dim()
    before = ":, " * (a % max(rank, 1))
    factor = p.pick(*[n for n in (1, 2, 3, 4, 5, 8) if p.size(x, a) % n == 0][-2:])
    source = p.pick(
        f"{x}.transpose({a}, {b})",
        f"{x}.permute({p.random.sample(range(rank), rank)})",
        f"{x}[{before}{p.slice()}]",
        f"{x}[{before}{p.slice()}]",
        f"{x}.select({a}, {p.pick(0, 1, -1)})",
        f"{x}.unsqueeze({a})",
        f"{x}.squeeze({a})",
        f"{x}.unsqueeze({a}).expand({[3 if at == a % (rank + 1) else -1 for at in range(rank + 1)]})",
        f"{x}.flatten({a})",
        f"{x}.reshape(-1)",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.reshape({p.pick(2, 3, factor)}, -1)",
        f"{x}.unflatten({a}, {p.pick((factor, -1), (-1, factor))})",
        f"{x}.diagonal({p.pick(0, 1, -1)}, {a}, {b})",
        f"{x}.unfold({a}, {p.pick(2, 3)}, {p.pick(1, 2, 3)})",
        f"{x}.chunk({p.pick(2, 3)}, {a})[{p.pick(0, -1)}]",
        f"{x}.contiguous()",
        f"{x}.clone()",
    )
    return Step(source, 1, rounds=False)


@operation(6)
def reduction(p, x):
    dim, keep = p.dim(x), p.chance(0.6)
    dims = p.pick([dim], [dim], [dim, p.dim(x)], list(range(p.tensor(x).dim())))
    terms, largest = p.largest(f"math.prod({x}.shape[dim] for dim in {dims})"), p.largest(x)
    over = f"{dims}, keepdim={keep}"
    match p.pick("sum", "sum", "sum", "mean", "extreme", "position", "truth", "spread", "prod", "other"):
        case "sum":
            absolute = p.largest(f"{x}.double().abs().sum({dims})")
            is_exact = absolute < 2**19 and p.largest(f"({x}.double() * 16).frac()") == 0 and not p.errors[x]
            return Step(f"{x}.sum({over})", terms, 0 if is_exact else 16, absolute)
        case "mean":
            return Step(f"{x}.mean({over})", 1, 16, largest)
        case "extreme":
            return Step(f"{x}.{p.pick('amax', 'amin')}({over})", 1, rounds=False)
        case "position":
            return Step(p.pick(f"{x}.argmax({dim}, {keep})", f"{x}.argmin()", f"{x}.min({dim}, {keep})[1]"))
        case "truth":
            return Step(f"{x}.{p.pick('any', 'all')}({over})")
        case "spread":
            # Eager updates its moments one term at a time, so its own error grows with their number.
            source = f"{x}.{p.pick('var', 'std')}({over}, correction={p.pick(0, 1)})"
            return Step(source, 8 * largest + 2, 16 + math.sqrt(terms), largest)
        case "prod":
            return Step(f"({x}.sign() if {x}.is_floating_point() else {x}).prod({dim}, {keep})")
    return Step(f"{x}.float().logsumexp({over})", 1, 16, largest + 1)


@operation(3)
def normalisation(p, x):
    largest, dim = p.largest(x), p.dim(x)
    shape = f"{x}.shape[{p.pick(-1, -1, -2)}:]"
    # An eps of 1 keeps constant rows well conditioned.
    source = p.pick(
        f"{x}.softmax({dim})",
        f"{x}.softmax(-1)",
        f"{x}.float().log_softmax({dim})",
        f"F.layer_norm({x}, {shape}, eps=1.0)",
        f"F.rms_norm({x}, {shape}, eps=1.0)",
        f"F.group_norm({x}.float(), {p.pick(1, 2, 3)}, eps=1.0)",
        f"F.batch_norm({x}.float(), None, None, training=True, eps=1.0)",
    )
    # Eager's softmax and batch norm add their terms one after another.
    ulps = 16 + math.sqrt(p.largest(f"{x}.numel()"))
    return Step(source, 4 + 2 * largest, ulps, 1 + largest)


@operation(6)
def movement(p, x):
    a, b, y = p.dim(x), p.dim(x), p.partner(x)
    padding = [p.pick(0, 1, 2, 3, -1) for _ in range(p.pick(2, 4))]
    cut = p.pick("0, 2, 1", "1, None, 2", "-3, None, 1", "1, -1, 3")
    source = p.pick(
        f"torch.cat([{x}, {y}], {a})",
        f"torch.cat([{x}, {p.value()}, {x}], {a})",
        f"torch.cat({x}.chunk(2, {a})[::-1], {a})",
        f"torch.stack([{x}, {y}], {a})",
        f"F.pad({x}, {padding}, value={p.pick(0, 1)})",
        f"F.pad({x}, {[abs(each) for each in padding]}, mode={p.pick('reflect', 'replicate', 'circular')!r})",
        f"{x}.flip({sorted({a, b})})",
        f"{x}.roll({p.pick(1, -2, 5, 40)}, {p.pick(a, a, [])})",
        f"{x}.repeat({[p.pick(1, 1, 2, 3) for _ in range(p.tensor(x).dim())]})",
        f"{x}.{p.pick('tril', 'triu')}({p.pick(0, 1, -2)})",
        f"{x}.slice_scatter(torch.ops.aten.slice({y}.expand_as({x}), {a}, {cut}).to({x}.dtype), {a}, {cut})",
        f"{x}.select_scatter({x}.select({a}, 0), {a}, {p.pick(1, -1)})",
        f"{x}.diagonal_scatter({x}.diagonal(1, {a}, {b}).flip(-1), 1, {a}, {b})",
        f"{x}[..., :5].diag_embed({p.pick(0, 1, -2)})",
    )
    return Step(source, 1)


def _positions(x, of, dim):
    return f"(({of}.long() * 5 + 1) % {x}.shape[{dim}])"


def _sums_exactly(p, *names):
    return all(
        p.largest(f"({x}.double() * 16).frac()") == 0 and p.largest(f"{x}.double().abs().sum()") < 2**19 for x in names
    )


@operation(3)
def indexing(p, x):
    dim, seed = p.dim(x), p.pick(p.value(exact=True), p.new_input([p.pick(*p.extents)]))
    positions = functools.partial(_positions, x)
    source = p.pick(
        f"{x}.gather({dim}, {positions(f'{p.partner(x, exact=True)}.expand_as({x})', dim)})",
        f"{x}.index_select({dim}, {positions(seed, dim)}.flatten())",
        f"{x}[{positions(seed, 0)} - 1]",
        f"{x}[..., {positions(seed, -1)}]",
        f"{x}[{positions(seed, 0)}, ..., {positions(seed, -1)}]",
        f"F.embedding({positions(seed, 0)}, {x}.flatten(1))",
        f"{x}[torch.arange({x}.shape[0]) // 2]",
    )
    return Step(source, 1, rounds=False)


@operation(3)
def scattering(p, x):
    """Duplicate positions only where the order of the writes cannot matter."""
    dim, y = p.dim(x), p.partner(x, exact=True)
    if p.tensor(x).dtype in (torch.float16, torch.bfloat16):
        x = f"{x}.float()"
    source = f"{y}.expand_as({x}).to({x}.dtype)"
    if not _sums_exactly(p, x, source):
        return None
    everywhere = _positions(x, f"{p.partner(y, exact=True)}.expand_as({x})", dim)
    along = _positions(x, f"torch.arange({x}.shape[{dim}]).div(2)", dim)
    distinct = f"torch.arange({x}.shape[{dim}]).flip(0)"
    return Step(
        p.pick(
            f"{x}.scatter_add({dim}, {everywhere}, {source})",
            f"{x}.scatter({dim}, {everywhere}, 1)",
            f"{x}.scatter_reduce({dim}, {everywhere}, {source}, {p.pick('amax', 'amin', 'sum')!r})",
            f"{x}.index_add({dim}, {along}, {source})",
            f"{x}.index_fill({dim}, {along}, 1)",
            f"{x}.index_copy({dim}, {distinct}, {source})",
            f"{x}.movedim({dim}, 0).index_put([{along}], {source}.movedim({dim}, 0), True)",
            f"{x}.masked_scatter({y} > 0, {source})",
        )
    )


@operation(2)
def scan(p, x):
    dim = p.dim(x)
    if p.chance(0.3):
        return Step(f"({x}.sign() if {x}.is_floating_point() else {x}).cumprod({dim})")
    terms, absolute = p.largest(f"{x}.shape[{dim}]"), p.largest(f"{x}.double().abs().sum({dim})")
    return Step(f"{x}.cumsum({dim})", terms, 0 if _sums_exactly(p, x) and not p.errors[x] else 16, absolute)


@operation(1)
def ordering(p, x):
    dim, descending = p.dim(x), p.chance(0.5)
    return p.pick(
        Step(f"{x}.sort(dim={dim}, descending={descending}, stable=True)[1]"),
        Step(f"{x}.sort({dim}, {descending})[0]", 1, rounds=False),
        Step(f"{x}.topk({p.pick(1, 2, 3)}, {dim}, {descending})[0]", 1, rounds=False),
    )


@operation(3)
def counting(p, x):
    """Ops whose results have sizes that depend on data. Half of the steps go on to a size that does not."""
    if not p.is_finite(x) or not p.tensor(x).dim():  # where `unique` puts a NaN is not specified
        return None
    y, dim, threshold = p.partner(x, exact=True), p.dim(x), p.pick(0, 0, 2, -100, 100)
    everywhere = f"({y}.expand_as({x}) > {threshold})"
    rows = f"({y}.expand_as({x}).unsqueeze(-1).flatten(1)[:, 0] > {threshold})"
    counts = f"({x}.clamp(0, 100).long() % {p.pick(2, 4, 50)}).flatten()"
    repeats = f"((torch.arange({x}.shape[{dim}]) + ({y} > 0).sum()) % 3)"
    if p.chance(0.5):
        source = p.pick(
            f"{x}.nonzero()",
            f"{everywhere}.nonzero(as_tuple=True)[-1]",
            f"{x}[{everywhere}]",
            f"{x}[{everywhere}].abs() + 1",
            f"{x}[{rows}]",
            f"{x}.movedim(0, -1)[..., {rows}]",
            f"{x}.masked_select({y} > {threshold})",
            f"{x}.unique()",
            f"{x}.unique(return_counts=True)[1]",
            # Each column takes several launches, and guarding those is slow.
            f"{x}.unsqueeze(-1).flatten(1)[:, :8].unique(dim=0)",
            f"{x}.unique_consecutive()",
            f"{x}.repeat_interleave({repeats}, {dim})",
            f"{counts}.bincount(minlength={p.pick(0, 3)})",
        )
        return Step(source, reads_data=True, has_size_from_data=True)
    source = p.pick(
        f"({x}[{everywhere}] > 1).sum()",
        f"({x}[{rows}] > 1).sum(0)",
        f"{everywhere}.nonzero().sum(0)",
        f"{x}.index_put([{everywhere}], -{x}[{everywhere}])",
        f"{x}.index_put([{rows}], {x}[{rows}].flip(0))",
        f"{x}.masked_scatter({everywhere}, {x}.masked_select({everywhere}).abs())",
        f"{x}.nonzero_static(size={p.pick(1, 5, 40)})",
        f"{x}.unique(return_inverse=True)[1]",
        f"({x}.repeat_interleave({repeats}, {dim}) > 0).sum({dim})",
        f"({counts}.bincount() % 5).sum()",
        f"torch.searchsorted({x}.sort()[0].contiguous(), {x}.contiguous(), right={p.chance(0.5)})",
        f"torch.searchsorted({x}.flatten().sort()[0], {y}.to({x}.dtype).contiguous())",
    )
    return Step(source, reads_data=True)


@operation(2)
def pooling(p, x):
    if p.tensor(x).dim() == 2:
        x = f"{x}[None]"
    size = p.pick(2, 3, (1, 2), (4, 3))
    window = f"{size}, {p.pick(1, 2, 3)}, {p.pick(0, 1)}, ceil_mode={p.chance(0.5)}"
    return p.pick(
        Step(f"F.max_pool2d({x}, {window})", 1, rounds=False),
        Step(f"F.max_pool2d({x}, {window}, return_indices=True)[1]"),
        Step(f"F.avg_pool2d({x}, {window}, count_include_pad={p.chance(0.5)})", 1, 16, p.largest(x)),
        Step(f"F.adaptive_avg_pool2d({x}.float(), {size})", 1, 64, p.largest(x)),
        Step(f"F.interpolate({x}, scale_factor={p.pick(2, 3)})", 1, rounds=False),
        Step(f"F.interpolate({x}.float(), scale_factor={p.pick(0.5, 2)}, mode='bilinear')", 1, 16, p.largest(x)),
    )


@operation(5)
def contraction(p, x):
    shape, dtype = p.tensor(x).shape, p.tensor(x).dtype
    width, last = p.pick(*p.extents), p.extent_of(x, -1)
    kind = p.pick("matmul", "linear", "linear", "gram", "einsum", "addmm", "convolution", "attention")
    if kind == "attention":
        if shape[-2] > 600:
            return None
        keys = p.pick(x, f"{x}.flip(-2)", f"{x}[..., ::2, :]")
        extra = p.pick("", ", is_causal=True", f", {x}[..., :1] >= {keys}[..., :1].mT")
        # Whether zero times a hidden NaN shows depends on the size of the tiles, in eager too.
        if extra and not p.is_finite(x):
            return None
        largest, depth = p.largest(x) + 1, p.largest(f"{x}.shape[-1]")
        ulps = 16 + largest**2 * math.sqrt(depth)
        # Eager rounds the weights of half types before it applies them.
        cast = "" if dtype == torch.float64 else ".float()"
        return Step(
            f"F.scaled_dot_product_attention({x}{cast}, {keys}{cast}, {keys}{cast}{extra})", None, ulps, largest
        )
    if kind == "convolution":
        rank, channels = max(len(shape) - 2, 1), shape[-max(len(shape) - 1, 2)]
        groups = p.pick(1, 1, channels) or 1
        filters, window = groups * p.pick(1, 2, 5, 16), [p.pick(1, 2, 3) for _ in range(rank)]
        stride, padding, dilation = p.pick(1, 1, 2), p.pick(0, 1, 2), p.pick(1, 1, 2)
        if p.chance(0.3):
            name, sizes = "conv_transpose", [channels, filters // groups]
            geometry = f"{stride}, {padding}, {p.pick(0, stride - 1)}, {groups}, {dilation}"
        else:
            name, sizes, geometry = "conv", [filters, channels // groups], f"{stride}, {padding}, {dilation}, {groups}"
        weight, bias = p.new_input([*sizes, *window], dtype), p.new_input([filters], dtype)
        if name == "conv_transpose" and not p.is_finite(weight):  # its zero border would turn into NaN
            return None
        source = f"F.{name}{rank}d({x}, {weight}, {p.pick(bias, None)}, {geometry})"
        terms = channels // groups * math.prod(window)
    else:
        terms = p.largest(f"{x}.shape[-1]")
        if kind == "gram":
            weight, source = x, f"{x} @ {x}.mT"
        elif kind == "einsum":
            weight = p.new_input([width, 2, last], dtype)
            source = f"torch.einsum('...k,nmk->m...n', {x}, {weight})"
        elif kind == "addmm":
            weight, added = p.new_input([last, width], dtype), p.new_input([width], dtype)
            source = (
                f"torch.addmm({added}, {x}.flatten(0, -2), {weight}, beta={p.pick(0, 1, 2)}, alpha={p.pick(1, -1)})"
            )
        elif kind == "matmul":
            batch = [p.extent_of(x, dim) for dim in range(len(shape) - 2)] if p.chance(0.5) else []
            weight = p.new_input([*batch, last, width], dtype)
            source = f"{x} @ {weight}"
        else:
            weight = p.new_input([width, last], dtype)
            source = f"F.linear({x}, {weight}, {p.pick(p.new_input([width], dtype), None)})"
    gain = terms * (p.largest(weight) + 1)
    # Eager rounds a half-precision product before it adds the bias, for some layouts.
    ulps = max(4, torch.finfo(dtype).eps / torch.finfo(torch.float32).eps / 4) if dtype.is_floating_point else 0
    return Step(source, 2 * gain, ulps, gain * (p.largest(x) + 1))


@operation(4)
def mutation(p, x):
    # PyTorch's functionalisation zeroes what an unfolded view leaves out, whatever the backend.
    if p.may_overlap_itself(x) or any(".unfold(" in line for line in p.lines):
        return None
    y, part = p.partner(x, exact=True), p.pick("...", "...", "0", f"..., {p.slice()}", p.slice())
    source = p.pick(
        f"{x}.add_({y}.clone())",
        f"{x}[{part}].mul_(2)",
        f"{x}[{part}] = 1",
        f"{x}[{part}] = {x}[{part}].flip(0)",
        f"{x}.copy_({y} > 1)",
        f"{x}.masked_fill_({y} > 0, 3)",
        f"{x}[1:] = {x}[:-1].clone()",
        f"{x}.mT.sub_({y}.expand_as({x}).mT.clone())",
        f"{x}.diagonal().fill_(2)",
        f"{x}[{y}.expand_as({x}) > 0] = 1",
        f"{x}[torch.arange({x}.shape[0])[::2]] = {x}[::2].flip(0)",
        f"{x}.index_copy_(-1, torch.arange({x}.shape[-1])[-2:], {x}[..., :2].clone())",
        f"{x}.scatter_(-1, {_positions(x, f'{y}.expand_as({x})', -1)}, 3)",
    )
    # Indexing by a mask with no dimensions reads its value in Python, which cannot be traced.
    return None if source.endswith("> 0] = 1") and not p.tensor(x).dim() else Step(source, is_statement=True)


def precondition(p, x):
    """Steps that eager accepts only if the sizes of two inputs go together, for Programs to be called where not."""
    dim, rank = p.dim(x), p.tensor(x).dim()
    extents = [p.extent_of(x, each) for each in range(rank)]
    like_x, along = p.new_input(extents, p.tensor(x).dtype), p.new_input([extents[dim]])
    across = p.new_input([each for at, each in enumerate(extents) if at != dim % rank], p.tensor(x).dtype)
    size = f"{along}.shape[0]"
    source = p.pick(
        f"{x}.select({dim}, {p.pick(f'{size} - 1', f'-{size}', 1)})",
        f"{x}.narrow({dim}, 1, {size} - 1)",
        f"{x}.select_scatter({across}, {dim}, {p.pick(0, f'{size} - 1')})",
        f"{x}.slice_scatter({like_x}, {dim})",
        f"{x}.flatten().clone().as_strided([{like_x}.numel()], [1])",
        f"{x}.reshape({like_x}.shape)",
        f"{x}.index_select({dim}, torch.arange({size}))",
        f"{x}.gather({dim}, torch.zeros_like({like_x}, dtype=torch.int64))",
        f"{x}.index_copy({dim}, torch.arange({size}), {like_x})",
        f"{x}.unfold({dim}, {size}, 2)",
        f"torch.cat([{x}, {like_x}], {dim})",
    )
    return Step(source, 1, rounds=False)
