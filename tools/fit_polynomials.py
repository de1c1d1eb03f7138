"""Fits the polynomials and tables of `fusewright.cpu.math` and rewrites its `coefficients.py`."""

import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "src/fusewright/cpu/math/coefficients.py"
SAMPLES = 160
LN2 = mp.log(2)


def rounded(number, bits):
    return float(np.float32(float(number))) if bits == 32 else float(number)


def fit(function, weight, low, high, degree, bits):
    """Coefficients, constant first, that nearly minimise the largest weighted error; and that error."""
    points = [low + (high - low) * mp.sin(mp.pi * (k + 0.5) / SAMPLES / 2) ** 2 for k in range(SAMPLES)]
    columns = mp.matrix([[weight(x) * x**power for power in range(degree, -1, -1)] for x in points])
    wanted = mp.matrix([weight(x) * function(x) for x in points])
    basis, triangle = mp.qr(columns, mode="skinny")
    solution = basis.T * wanted

    # Lawson's reweighting turns least squares into minimax. What is left to correct fits in float64.
    matrix = np.array(basis.tolist(), dtype=float)
    residual = np.array(list(wanted - basis * solution), dtype=float)
    emphasis = np.ones(SAMPLES)
    for _ in range(200):
        root = np.sqrt(emphasis / emphasis.max())
        correction = np.linalg.lstsq(matrix * root[:, None], residual * root)[0]
        emphasis = root**2 * np.abs(residual - matrix @ correction)
    solution += mp.matrix(correction.tolist())

    # Rounding during back substitution lets each coefficient make up for the lower ones.
    found = [0.0] * (degree + 1)
    for row in reversed(range(degree + 1)):
        known = mp.fsum(triangle[row, column] * found[column] for column in range(row + 1, degree + 1))
        found[row] = rounded((solution[row] - known) / triangle[row, row], bits)
    return found[::-1], float(mp.norm(wanted - columns * mp.matrix(found), mp.inf))


def odd_tail(function, high):
    """function(x) = x + x^3 P(x^2)"""
    return (
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        high**2,
    )


def exp_slope(high):
    return lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), -high, high


def erf_tangent(z):
    erf = mp.erf(mp.sqrt(z))
    return erf / mp.sqrt(z * (1 - erf**2))


# The quadrant of a large angle may be slightly off, so the range is a little more than pi / 4.
QUADRANT = mp.pi / 4 * 1.07

# Name: what P is, its degree for each float width, and (function, weight, low, high).
POLYNOMIALS = {
    "EXP": ("exp(r) = 1 + r P(r), |r| <= ln(2) / 2", {32: 5, 64: 10}, exp_slope(LN2 / 2)),
    "EXP_SHORT": ("The same with a term fewer", {32: 4, 64: 10}, exp_slope(LN2 / 2)),
    "EXP_STEP": ("The same for |r| <= ln(2) / 64", {32: 1}, exp_slope(LN2 / 64)),
    "EXPM1": (
        "expm1(r) = r + r^2 P(r), |r| <= ln(2) / 2",
        {32: 4, 64: 10},
        (lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r**2 / mp.expm1(r)), -LN2 / 2, LN2 / 2),
    ),
    "LOG": (
        "log1p(f) = f + f^2 P(f), sqrt(1/2) <= 1 + f <= sqrt(2)",
        {32: 7},
        (lambda f: (mp.log1p(f) - f) / f**2, lambda f: abs(f**2 / mp.log1p(f)), 0.5**0.5 - 1, 2**0.5 - 1),
    ),
    "LOG_STEP": (
        "log1p(r) = r P(r), |r| <= 1 / 30",
        {32: 4},
        (lambda r: mp.log1p(r) / r, lambda r: 1, -mp.mpf(1) / 30, mp.mpf(1) / 30),
    ),
    "ATANH": ("atanh(s) = s + s^3 P(s^2), |s| <= 3 - sqrt(8)", {64: 6}, odd_tail(mp.atanh, 3 - mp.sqrt(8))),
    "SINH": ("sinh(x) = x + x^3 P(x^2), |x| <= 1", {32: 2, 64: 6}, odd_tail(mp.sinh, 1)),
    "TANH_STEP": (
        "d / tanh(d) = 1 + d^2 P(d^2), |d| <= 0.15",
        {32: 1},
        (lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z, lambda z: z, 0, 0.15**2),
    ),
    "SIN": ("sin(r) = r + r^3 P(r^2), |r| <= pi / 4", {32: 2, 64: 5}, odd_tail(mp.sin, QUADRANT)),
    "COS": (
        "cos(r) = 1 + r^2 P(r^2), |r| <= pi / 4",
        {32: 3, 64: 6},
        (lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)), 0, QUADRANT**2),
    ),
    "ASIN": ("asin(x) = x + x^3 P(x^2), |x| <= 1 / 2", {32: 4, 64: 11}, odd_tail(mp.asin, 0.5)),
    "ATAN": ("atan(x) = x + x^3 P(x^2), |x| <= 1", {32: 7, 64: 19}, odd_tail(mp.atan, 1)),
    "ERF_TANGENT": (
        "erf(x) = y / sqrt(1 + y^2) with y = x + x P(x^2), |x| <= 4",
        {32: 8},
        (lambda z: erf_tangent(z) - 1, lambda z: (1 - mp.erf(mp.sqrt(z)) ** 2) / erf_tangent(z), 0, 16),
    ),
    "ERF_EXPONENT": (
        "erf(x) = -expm1(-x - x P(x)), 0 <= x <= 6",
        {64: 21},
        (lambda x: -mp.log(mp.erfc(x)) / x - 1, lambda x: x * mp.erfc(x) / mp.erf(x), 0, 6),
    ),
}


def erf_pieces():
    """The first piece passes through zero and the last is exactly one."""
    reach = mp.mpf(1) / 16
    pieces = [[0.0, *fit(lambda d: mp.erf(d) / d, lambda d: 1, 0, reach, 3, 32)[0]]]
    for k in range(1, 31):
        pieces.append(fit(lambda d, k=k: mp.erf(k / 8 + d), lambda d: 1, -reach, reach, 4, 32)[0])
    return [*pieces, [1.0, 0.0, 0.0, 0.0, 0.0]]


def log_steps():
    """Reciprocals near 1 / (1 + k / 15), nudged until minus their logarithm is all but a float32."""
    steps = [(1.0, 0.0)]
    for k in range(1, 15):
        nearby = (np.float32(15 / (15 + k)).view(np.int32) + np.arange(-300, 300, dtype=np.int32)).view("f4")
        # Just below 1 the exponent adds minus a rounded ln(2), whose error must cancel.
        logarithms = -np.log(nearby.astype(float)) + (float(rounded(LN2, 32) - LN2) if k > 6 else 0)
        best = np.abs(logarithms - logarithms.astype("f4")).argmin()
        steps.append((nearby[best], logarithms[best]))
    return [*steps, (0.5, LN2)]


def split(number, *widths):
    """Terms that add up to `number`, with so many significant bits each."""
    terms = []
    for width in widths:
        with mp.workprec(width):
            terms.append(float(+number))
        number -= terms[-1]
    return terms


def listed(numbers, bits, indent):
    text = " ".join(f"{np.float32(float(n)) if bits == 32 else float(n)!s}," for n in numbers)
    inner = " " * (indent + 4)
    return f"(\n{textwrap.fill(text, 108, initial_indent=inner, subsequent_indent=inner)}\n{' ' * indent})"


def by_width(name, comment, lists):
    rows = "".join(f"    {bits}: {listed(numbers, bits, 4)},\n" for bits, numbers in lists.items())
    return f"# {comment}\n{name}: dict[int, tuple[float, ...]] = {{\n{rows}}}\n"


def table(name, comment, numbers, bits=32):
    return f"# {comment}\n{name} = {listed(numbers, bits, 0)}\n"


def sections():
    yield '"""Written by tools/fit_polynomials.py. Keys are float widths; constant terms come first."""\n'
    yield "# fmt: off\n"
    for name, (comment, degrees, problem) in POLYNOMIALS.items():
        fits = {bits: fit(*problem, degree, bits) for bits, degree in degrees.items()}
        print(name, *(f"float{bits}: {error:.1e}" for bits, (_, error) in fits.items()))
        yield by_width(name, comment, {bits: found for bits, (found, _) in fits.items()})
    for name, comment, number, single, double in (
        ("LN2", "ln(2); the first term times an exponent is exact", LN2, (16, 24), (40, 53)),
        ("LOG10_2", "log10(2), likewise", mp.log10(2), (16, 24), (40, 53)),
        ("LOG2_E", "log2(e) as a sum", 1 / LN2, (24, 24), (53, 53)),
        ("LOG10_E", "log10(e) as a sum", 1 / mp.log(10), (24, 24), (53, 53)),
        ("HALF_PI", "pi / 2 as a sum", mp.pi / 2, (24, 24, 24), (53, 53, 53)),
    ):
        yield by_width(name, comment, {32: split(number, *single), 64: split(number, *double)})
    yield table("HALF_PI_SHORT", "pi / 2 in terms with 20 bits to spare", split(mp.pi / 2, 33, 33, 33, 53), 64)
    yield table("EXP_TABLE", "2^(k / 32)", [2 ** (k / 32) for k in range(32)])
    yield table("TANH_TABLE", "tanh(k 19 / 64)", [mp.tanh(k * 19 / 64) for k in range(32)])
    reciprocals, logarithms = zip(*log_steps(), strict=True)
    yield table("LOG_RECIPROCALS", "About 1 / (1 + k / 15)", reciprocals)
    yield table("LOG_TABLE", "Minus their logarithms", logarithms)
    rows = "".join(f"    {listed(row, 32, 4)},\n" for row in zip(*erf_pieces(), strict=True))
    yield f"# erf(k / 8 + d) = P(d), |d| <= 1 / 16; a row for each power of d\nERF_PIECES = (\n{rows})\n"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(sections()))
