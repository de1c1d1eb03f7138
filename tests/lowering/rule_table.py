"""Compiles many expressions as one function, and compares each with eager."""

import math
import warnings

import torch

import fusewright

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
_SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 3, -7, 20.25, -100, 1e-3]
# Eager keeps channels last in these, but this version of PyTorch does not trace them so.
_TRACED_AS_CONTIGUOUS = {"2.14": ("F.group_norm",)}.get(torch.__version__[:4], ())


def special_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor([*_SPECIAL, torch.finfo(dtype).max], dtype=torch.float64).to(dtype)
    if dtype == torch.bool:
        return torch.arange(19) % 3 == 0
    limits = torch.iinfo(dtype)
    return torch.tensor([*range(-7, 8), 44, 100, limits.min, limits.max]).to(dtype)


def sample(dtype, *shape):
    whole = torch.randint(-12, 13, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (whole / 4 if dtype.is_floating_point else whole > 0 if dtype == torch.bool else whole).to(dtype)


def rows(table):
    return [cell.strip() for line in table.splitlines() for cell in line.split(";") if cell.strip()]


def _function(cases, names):
    scope = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}
    exec(f"def table({', '.join(names)}):\n    return [{', '.join(cases)}]", scope)
    return scope["table"]


def _accepted(case, inputs):
    try:
        _function([case], inputs)(**inputs)
    except (RuntimeError, TypeError):
        return False
    return True


def _difference(got, wanted, exact, signed_zeros):
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    if not exact and wanted.dtype == torch.float64:
        tolerance = {"rtol": 1e-13, "atol": 1e-14}
    try:
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
    except AssertionError as error:
        return " ".join(str(error).split())
    if signed_zeros and not torch.equal(got[wanted == 0].signbit(), wanted[wanted == 0].signbit()):
        return "a zero has the other sign"
    if wanted.numel() and any(
        n > 1 and a != b for n, a, b in zip(got.shape, got.stride(), wanted.stride(), strict=True)
    ):
        return f"strides {got.stride()}, not {wanted.stride()}"
    return None


def check(table, *, exact=False, signed_zeros=False, generated=True, all_accepted=False, dynamic=False, **inputs):
    """Cases are parted by lines and semicolons. Those that eager refuses for these inputs are left out."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in rows(table) if all_accepted or _accepted(case, inputs)]
        assert cases
        function = _function(cases, inputs)
        actual = torch.compile(function, backend="fusewright", fullgraph=True, dynamic=dynamic)(**inputs)
        faults = []
        for case, got, wanted in zip(cases, actual, function(**inputs), strict=True):
            if any(op in case for op in _TRACED_AS_CONTIGUOUS) and got.is_contiguous():
                wanted = wanted.contiguous()
            pairs = zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]
            faults += [f"{case}: {found}" for pair in pairs if (found := _difference(*pair, exact, signed_zeros))]
        if generated:
            faults += sorted({f"{each.op}: {each.reason}" for each in fusewright.explain(function, **inputs).fallbacks})
    assert not faults, "\n".join(faults)
