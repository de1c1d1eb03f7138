"""Emits the product of a small constant matrix and some vectors.

Winograd's points come in pairs of opposite sign. The two rows or columns of such a pair share their work.
"""

from collections.abc import Iterator, Sequence

from fusewright.cpu.winograd.algorithms import Matrix
from fusewright.llvm.ssa import Value


def both_ways(matrix: Matrix, rows: Sequence[Sequence[Value]]) -> Iterator[Value]:
    """Transforms down the columns and then along the rows. Each row is made on demand, which saves registers."""
    columns = [transformed(matrix, column) for column in zip(*rows, strict=True)]
    return (each for row in zip(*columns, strict=True) for each in transformed(matrix, row))


def transformed(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    rows, values = _with_sums_and_differences(matrix, values)
    results: list[Value] = []
    while len(results) < len(rows):
        row, *later = rows[len(results) :]
        if later and _are_opposite(row, later[0]):
            even = combination(row[::2], values[::2])
            factor = next(each for each in reversed(row[1::2]) if each)
            odd = combination([each / factor for each in row[1::2]], values[1::2])
            results += [_plus(even, factor, odd), _plus(even, -factor, odd)]
        else:
            results.append(combination(row, values))
    return results


def combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    """The sum of the values times their factors. It starts from a value that needs no multiply, if there is one."""
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, value in others:
        total = _plus(total, factor, value)
    return total


def _plus(total: Value, factor: float, value: Value) -> Value:
    if abs(factor) == 1:
        return total + value if factor == 1 else total - value
    return total.builder.fma(value, factor, total)


def _are_opposite(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two rows or columns are those of a point and of its negation."""
    return any(one[::2]) and any(one[1::2]) and [*other] == [-each if at % 2 else each for at, each in enumerate(one)]


def _with_sums_and_differences(matrix: Matrix, values: Sequence[Value]) -> tuple[Matrix, list[Value]]:
    """The same product, where even rows take the sum of each pair of opposite columns, and odd ones the difference."""
    columns = list(zip(*matrix, strict=True))
    values = list(values)
    for at in range(len(columns) - 1):
        if _are_opposite(column := columns[at], columns[at + 1]):
            values[at : at + 2] = values[at] + values[at + 1], values[at] - values[at + 1]
            columns[at] = tuple(0 if row % 2 else each for row, each in enumerate(column))
            columns[at + 1] = tuple(each if row % 2 else 0 for row, each in enumerate(column))
    return tuple(zip(*columns, strict=True)), values
