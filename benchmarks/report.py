"""Prints rows as they are measured, and at the end Markdown tables with figures beside their targets."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import torch

from fusewright.llvm.target import host_target

PACKAGES = (
    "fusewright",
    "torch",
    "llvmlite",
    "transformers",
    "onnxruntime",
    "openvino",
    "ctranslate2",
    "llama-cpp-python",
)
MIB = 2**20
TIMES, SHARE = "{:.2f}x", "{:.0%}"


def _cpu_name():
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_hardware():
    target = host_target()
    return (
        f"{_cpu_name()}, {os.cpu_count()} CPUs, {target.vector_bits}-bit vectors, "
        f"L2 {target.l2_bytes / MIB:g} MiB, L3 {target.l3_bytes / MIB:g} MiB"
    )


def describe_conditions():
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{torch.get_num_threads()} threads, caching malloc, {', '.join(versions)}"


def show(value, form):
    return "-" if value is None else form.format(value)


def duration(seconds):
    if seconds is None:
        return "-"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}" if seconds * scale < 100 else f"{seconds * scale:.0f} {unit}"


def durations(times, names):
    return {name: duration(times.get(name)) for name in names}


def markdown_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Report:
    def __init__(self):
        self.tables = {}
        self.comparisons = []
        self._targets = []

    def row(self, title, case, cells):
        if title not in self.tables:
            print(f"\n{title}")
        self.tables.setdefault(title, []).append({"case": case, **cells})
        measured = (f"{column}: {text}" for column, text in cells.items() if text != "-")
        print(f"  {case:<38}", " | ".join(measured), flush=True)

    def compare(self, work, peers, speedups):
        """Records a line of the published summary. `speedups` are by case, and None where a side did not run."""
        if measured := {case: round(each, 4) for case, each in speedups.items() if each is not None}:
            self.comparisons.append({"work": work, "peers": peers, "speedups": measured})

    def target(self, label, value, form, *, at_least=None, at_most=None):
        """Records a figure beside its bound. None, from a contender that did not run, is left out."""
        if value is None:
            return
        if at_least is not None:
            bound, met = f"at least {form.format(at_least)}", value >= at_least
        else:
            bound, met = f"at most {form.format(at_most)}", value <= at_most
        self._targets.append(
            {"figure": label, "measured": form.format(value), "target": bound, "met": "yes" if met else "NO"}
        )

    def mean_target(self, label, by_case, *, at_least):
        if values := [value for value in by_case.values() if value is not None]:
            label = f"{label}, geometric mean of {len(values)}"
            self.target(label, geometric_mean(values), TIMES, at_least=at_least)

    def worst_target(self, label, by_case, form=TIMES, **bound):
        if measured := {case: value for case, value in by_case.items() if value is not None}:
            worst = (min if "at_least" in bound else max)(measured, key=measured.get)
            self.target(f"{label}, worst ({worst})", measured[worst], form, **bound)

    def results(self, command, conditions):
        """What is stored of this run when it is published."""
        return {
            "command": command,
            "conditions": conditions,
            "targets": self._targets,
            "tables": self.tables,
            "comparisons": self.comparisons,
        }

    def markdown(self):
        tables = {**self.tables, "Summary": self._targets}
        sections = [f"### {title}\n\n{markdown_table(rows)}" for title, rows in tables.items() if rows]
        return "\n\n".join(sections) or "Nothing was measured."
