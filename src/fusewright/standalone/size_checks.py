"""Writes the C that checks a call's sizes and finds its version, from the rules that `Signature.check` follows."""

from collections.abc import Iterator, Sequence

from fusewright.program import formulas
from fusewright.program.regions import Region
from fusewright.program.signature import FixedSlot, Signature, SizeRule
from fusewright.standalone.c_formulas import c_condition, c_value

_PLAIN = frozenset(range(ord(" "), ord("~") + 1)) - {*b'"\\?'}
_LARGEST = 2**63 - 1


def c_string(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


class _Number(str):
    """A C expression whose value is a part of a message."""


class _Text(str):
    """A C expression for a string that is a part of a message."""


def _failure(status: str, *parts: str) -> str:
    pattern, values = "", []
    for part in parts:
        if isinstance(part, _Number | _Text):
            pattern += "%lld" if isinstance(part, _Number) else "%s"
            values.append(f"(long long){part}" if isinstance(part, _Number) else part)
        else:
            pattern += part.replace("%", "%%")
    return f"return fw_fail({', '.join([status, c_string(pattern), *values])});"


def _within(value: str, low: int, high: int | None) -> str:
    return f"{value} >= {max(low, -_LARGEST)}" + ("" if high is None or high >= _LARGEST else f" && {value} <= {high}")


class SizeChecks:
    """The body of `choose_version`, whose parameters are `arguments`, `symbols` and `version`."""

    def __init__(self, signature: Signature, regions: Sequence[Region]) -> None:
        self._signature, self._regions = signature, regions
        self._symbols = {name: f"symbols[{at}]" for at, name in enumerate(signature.dimensions)}
        passed = (at for at, slot in enumerate(signature.slots) if not isinstance(slot, FixedSlot))
        self._arguments = {leaf: f"arguments[{at}]" for at, leaf in enumerate(passed)}

    def __iter__(self) -> Iterator[str]:
        signature = self._signature
        for rule in signature.size_rules:
            yield from self._size(rule)
        for condition in signature.conditions:
            before, after = signature.refusal(condition)
            failure = _failure("FW_BAD_ARGUMENT", before, *self._values(sorted(formulas.names_in(condition))), after)
            yield f"if (!{c_condition(condition, self._symbols)}) {failure}"
        for number, region in enumerate(self._regions):
            tests = [_within(self._symbols[name], *limits) for name, limits in region.ranges.items()]
            tests += [c_condition(each, self._symbols) for each in region.conditions]
            yield f"if ({' && '.join(tests) or 'true'}) return *version = {number}, FW_OK;"
        lacking = "the library has no code for these sizes, which the model refuses or needs PyTorch for: "
        yield _failure("FW_BAD_SIZES", lacking, *self._values(list(signature.dimensions)))

    def _values(self, names: Sequence[str]) -> Iterator[str]:
        for at, name in enumerate(names):
            yield f"{', ' * (at > 0)}{self._signature.spelt(name)} = "
            yield _Number(self._symbols[name])
            yield f" ({self._signature.source_of(name)})"

    def _size(self, rule: SizeRule) -> Iterator[str]:
        argument, size = self._arguments[rule.leaf], c_value(rule.size, self._symbols)
        came: list[str] = [_Number("found")]
        if rule.dim is None:
            yield f"memcpy(&found, fw_data(&{argument}), sizeof found);"
        else:
            yield f"found = {argument}.shape[{rule.dim}];"
            came += [", with shape ", _Text(f"fw_shape_text({argument}.ndim, {argument}.shape).text")]
        fits = f"found == {size}"
        if rule.learns is not None:
            symbol, dimension = self._symbols[rule.learns], self._signature.dimensions[rule.learns]
            yield f"{symbol} = {self._solution(rule, rule.learns)};"
            fits = f"{fits} && {_within(symbol, dimension.low, dimension.high)}"
        expected = [_Number(size), rule.expected] if rule.is_computed else [rule.expected]
        failure = _failure("FW_BAD_ARGUMENT", f"{rule.place} must be ", *expected, ", but got ", *came, rule.declared)
        yield f"if (!fw_holds(&undefined, {fits})) {failure}"

    def _solution(self, rule: SizeRule, name: str) -> str:
        """A size is linear in the symbol that it teaches."""
        if rule.size == name:
            return "found"
        start, second = (c_value(rule.size, self._symbols | {name: value}) for value in "01")
        return c_value("(found - start) // (second - start)", {"found": "found", "start": start, "second": second})
