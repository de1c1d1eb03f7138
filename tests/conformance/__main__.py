import argparse
import sys
from functools import partial

from differences import raised
from long_runs import FAILED, PASSED, add_options, journal_for, prepare_process

from conformance import architectures, known_faults, operators, refusals
from conformance.samples import VARIANTS

_MODEL_TYPES = list(architectures.ARCHITECTURES)
_SHAPES, _BUILT_SHAPES = ("static", "dynamic"), ("built static", "built dynamic")


def _check_architectures(check, variants, names, journal, _):
    for name in names:
        for shapes in variants:
            if journal.is_due(key := f"{name}/{shapes}"):
                journal.begin([key])
                try:
                    check(name, dynamic=shapes.endswith("dynamic"))
                    journal.record([key], PASSED, [])
                except Exception as error:
                    journal.record([key], FAILED, raised(error).message)


# Each has a title, the names in it, what the second part of its keys may be, and a function that checks some names.
_SUITES = {
    "architectures": (
        "Architectures",
        _MODEL_TYPES,
        _SHAPES,
        partial(_check_architectures, architectures.check, _SHAPES),
    ),
    "built": (
        "Architectures, built",
        _MODEL_TYPES,
        _BUILT_SHAPES,
        partial(_check_architectures, architectures.check_built, _BUILT_SHAPES),
    ),
    "errors": ("OpInfo error inputs", refusals.REFUSING_OPS, refusals.WAYS, refusals.check_ops),
    "operators": ("OpInfo samples", operators.in_order(), VARIANTS, operators.check_ops),
}


def _choose(words, parser):
    """For each suite that is to run, its names that are. Suites and names each narrow the choice."""
    suites, names = [word for word in words if word in _SUITES] or _SUITES, {*words} - {*_SUITES}
    chosen = {suite: [name for name in _SUITES[suite][1] if name in names or not names] for suite in suites}
    if unknown := names.difference(*chosen.values()):
        parser.error(f"there is nothing called {', '.join(sorted(unknown))} in {', '.join(suites)}")
    return {suite: own for suite, own in chosen.items() if own}


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description="Compare Fusewright with eager.")
    parser.add_argument("names", nargs="*", help=f"suites ({', '.join(_SUITES)}), OpInfo names and architectures")
    parser.add_argument("--most", type=int, help="at most this many samples of each op and dtype")
    add_options(parser, "conformance")
    options = parser.parse_args()
    chosen, journal = _choose(options.names, parser), journal_for(options)

    def work(share):
        for suite, names in chosen.items():
            _SUITES[suite][3](names[share :: options.jobs], journal, options.most)

    if not options.summary:
        prepare_process()
        journal.run(work, options.jobs)
    unlisted, is_clean = known_faults.settle(journal), True
    for suite, names in chosen.items():
        title, _, variants, _ = _SUITES[suite]
        groups = {(name, variant) for name in names for variant in variants}
        keys = {key for key in journal.outcomes if tuple(key.split("/")[:2]) in groups}
        print(f"{title}:", journal.summary(keys.__contains__), sep="\n")
        is_clean &= FAILED not in map(journal.status, keys) and PASSED in map(journal.status, keys)
    if "operators" in chosen:
        print(operators.coverage(chosen["operators"], journal))
    if unlisted:
        print("If these faults are PyTorch's to fix, add them to conformance/known_faults.txt:", *unlisted, sep="\n")
    return not is_clean


sys.exit(main())
