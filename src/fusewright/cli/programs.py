"""What the commands do with exported models and archives."""

import ctypes
import math
import os
import re
import statistics
import sys
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.hub.tasks.task import stored_facts
from fusewright.program.archive.container import GRAPH
from fusewright.program.signature import Signature, TensorSlot, made_up
from fusewright.program.sizes import Symbols, evaluate
from fusewright.report.profile import duration
from fusewright.report.wording import counted, size_text
from fusewright.runtime import threads
from fusewright.serving import files as archive
from fusewright.serving.program import Program, instance_of
from fusewright.support.errors import ArgumentError, FusewrightError, KernelIndexError
from fusewright.targets import find_target

_FEWEST_CALLS = 5


def check_input(path: Path) -> None:
    """Refuses an input that is missing or cannot be read, before anything else gets the blame."""
    if not path.exists():
        raise FusewrightError(f"{path}: No such file; the input does not exist")
    path.open("rb").close()


def check_destination(path: Path, source: Path | None = None) -> None:
    """Refuses a place that a result cannot be written to, before any long work is done."""
    if path.is_dir() or not path.parent.is_dir():
        raise FusewrightError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))
    if source is not None and path.exists() and path.samefile(source):
        raise FusewrightError(f"cannot write {path}: it is the input")


def name_for(path: Path) -> str:
    """The archive's name, as far as C allows."""
    name = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    return name if name[:1].isalpha() else f"model_{name}"


def is_archive(path: Path) -> bool:
    """Whether a file is meant as an archive, and not as an exported model. A damaged one counts by its name."""
    if not zipfile.is_zipfile(path):
        return path.suffix == ".fw"
    with zipfile.ZipFile(path) as zipped:
        return GRAPH in zipped.namelist()


def describe(program: Program, path: Path, *, trust: bool) -> dict[str, str]:
    instance = instance_of(program)
    signature = instance.model.signature
    weights = instance.model.weights.slots
    nbytes = sum(slot.nbytes for slot in weights.values())
    sizes = [
        f"{signature.spelt(name)}: {each}, compiled for {each.example}" for name, each in signature.dimensions.items()
    ]
    with archive.opened(path) as reader:
        about_file = archive.describe(reader, find_target(), trust=trust)
    facts = {
        **about_file,
        **_about_task(program),
        "Files": ", ".join(f"{name} ({size_text(len(content))})" for name, content in instance.model.files.items()),
        "Arguments": "\n".join(f"{name}: {slot}" for name, slot in zip(signature.names, signature.slots, strict=True)),
        "Dynamic sizes": "\n".join([*sizes, *(signature.spelt(each.text) for each in signature.conditions)]),
        "Results": ", ".join(signature.results.paths("result")),
        "Weights": f"{counted(len(weights), 'tensor')}, {size_text(nbytes)}",
        "State": ", ".join(instance.state),
        "Threads": f"at most {instance.threads}" if instance.threads else "",
    }
    return {label: text for label, text in facts.items() if text}


def _about_task(program: Program) -> dict[str, str]:
    facts = stored_facts(program)
    return {"Task": str(facts.get("task")), "Model": str(facts.get("name"))} if isinstance(facts, dict) else {}


def _symbols(signature: Signature, assignments: Sequence[str]) -> tuple[Symbols, dict[str, str]]:
    """The sizes that `--size` asks for, and what to call each. One answers to its `Dim`'s name or its symbol."""
    symbols = signature.examples
    names = {symbol: signature.spelt(symbol) for symbol in symbols}
    by_name = {symbol: symbol for symbol in symbols} | {name: symbol for symbol, name in names.items()}
    for name, _, value in (each.partition("=") for each in assignments):
        if name not in by_name or not value.isdecimal():
            known = (
                f"its symbols are {', '.join(map(signature.spelt, symbols))}" if symbols else "it has no dynamic sizes"
            )
            raise ArgumentError(f"--size takes SYMBOL=N, not {name}={value}; {known}")
        symbol = by_name[name]
        if int(value) not in signature.dimensions[symbol]:
            raise ArgumentError(f"{name} must be {signature.dimensions[symbol]}, but got {value}")
        symbols[symbol] = int(value)
        names[symbol] = name
    return symbols, names


def _memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _check_memory(signature: Signature, symbols: Symbols) -> None:
    """The system may grant more than it has, and then kill the process that fills it."""
    needed = sum(
        slot.dtype.itemsize * math.prod(evaluate(size, symbols) for size in slot.sizes)
        for slot in signature.slots
        if isinstance(slot, TensorSlot) and slot.device.type == "cpu"
    )
    if needed > (memory := _memory_bytes()):
        raise ArgumentError(f"inputs of these sizes do not fit in this machine's {size_text(memory)}; lower a --size")


def _with_random_floats(leaf: Any) -> Any:
    return leaf.copy_(torch.rand(leaf.shape)) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf


def _arguments(program: Program, symbols: Symbols) -> dict[str, Any]:
    """A made-up call. Ones suit masks and divisors, but are no index into a table of one row."""
    signature = instance_of(program).model.signature

    def filled_with(integer: int) -> dict[str, Any]:
        leaves = (_with_random_floats(made_up(slot, symbols, integer)) for slot in signature.slots)
        arguments = {name: tree.unflatten(leaves) for name, tree in signature.parameters.items()}
        program.clone()(**arguments)
        return arguments

    try:
        return filled_with(1)
    except KernelIndexError:
        return filled_with(0)


def measure(program: Program, assignments: Sequence[str], seconds: float) -> tuple[dict[str, str], dict[str, Any]]:
    """What was measured, by label, and the arguments that it was measured with."""
    instance = instance_of(program)
    signature = instance.model.signature
    times = list[float]()
    symbols, names = _symbols(signature, assignments)
    _check_memory(signature, symbols)
    arguments = _arguments(program, symbols)
    args = [*arguments.values()][: signature.positional]
    kwargs = dict([*arguments.items()][signature.positional :])
    is_asynchronous = any(isinstance(slot, TensorSlot) and slot.device.type != "cpu" for slot in signature.slots)
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
        # A cache would run full.
        fresh = program.clone() if instance.state else program
        start = time.perf_counter()
        fresh(*args, **kwargs)
        if is_asynchronous:
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    facts = {
        "Sizes": ", ".join(f"{names[symbol]} = {value}" for symbol, value in symbols.items()),
        "Threads": str(threads.available(instance.threads)),
        "Calls": f"{len(times):,}, {len(times) / sum(times):,.1f} per second",
        "Median": duration(percentiles[49]),
        "Fastest": duration(min(times)),
        "99th percentile": duration(percentiles[98]),
    }
    return {label: text for label, text in facts.items() if text}, arguments
