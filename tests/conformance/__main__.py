import argparse
import logging
import sys

from long_runs import FAILED, PASSED, Journal, warm_up

from conformance import architectures, operators

_SHAPES = ("static", "dynamic")


def _check_architectures(names, journal):
    for name in names:
        for shapes in _SHAPES:
            if journal.is_due(key := f"{name}/{shapes}"):
                journal.begin([key])
                try:
                    architectures.check(name, dynamic=shapes == "dynamic")
                    journal.record([key], PASSED)
                except Exception as error:
                    journal.record([key], FAILED, operators.brief(error))


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description="Compare the backend with eager.")
    parser.add_argument("names", nargs="*", help="OpInfo names, architectures, 'operators' or 'architectures'")
    parser.add_argument("--most", type=int, help="at most this many samples of each op and dtype")
    parser.add_argument("--journal", default="../build/conformance.jsonl", help="what passed here is not run again")
    parser.add_argument("--summary", action="store_true", help="run nothing, and print what the journal holds")
    options = parser.parse_args()
    suites = {"architectures": architectures.ARCHITECTURES, "operators": operators.in_order()}
    names = {each for name in options.names or suites for each in suites.get(name, [name])}
    models, ops = ([name for name in suite if name in names] for suite in suites.values())
    if unknown := names.difference(models, ops):
        parser.error(f"no op or architecture is called {', '.join(sorted(unknown))}")
    journal = Journal(options.journal)

    def work():
        _check_architectures(models, journal)
        operators.check_ops(ops, journal, options.most)

    if not options.summary:
        logging.disable(logging.CRITICAL)
        warm_up()
        journal.run(work, lambda key: key.partition("/")[0] in names)
    if models:
        print(
            "Architectures, static and dynamic:", journal.summary(lambda key: key.partition("/")[0] in models), sep="\n"
        )
    if ops:
        print("OpInfo samples:", operators.summary(ops, journal), sep="\n")
    return any(key.partition("/")[0] in names for key in journal.with_status(FAILED))


sys.exit(main())
