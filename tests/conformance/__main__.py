import argparse
import logging
import sys

from long_runs import FAILED, Journal, warm_up

from conformance import operators


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description="Compare the backend with eager.")
    parser.add_argument("names", nargs="*", help="OpInfo names; all of them if none is given")
    parser.add_argument("--most", type=int, help="at most this many samples of each op and dtype")
    parser.add_argument("--journal", default="../build/conformance.jsonl", help="what passed here is not run again")
    parser.add_argument("--summary", action="store_true", help="run nothing, and print what the journal holds")
    options = parser.parse_args()
    journal = Journal(options.journal)
    if not options.summary:
        logging.disable(logging.CRITICAL)
        warm_up()
        journal.run(operators.checker(options.names, journal, options.most))
    print(operators.summary(options.names, journal))
    return bool(journal.with_status(FAILED))


sys.exit(main())
