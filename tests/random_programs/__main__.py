import argparse
import faulthandler
import sys
import traceback

from random_programs.compare import check
from random_programs.generate import Program


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description="Compare programs with eager.")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--traceback", action="store_true", help="show where each failure was raised")
    options = parser.parse_args()
    faulthandler.enable()
    failed = []
    for seed in range(options.start, options.start + options.count):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # a crash leaves its seed on the screen
        try:
            check(Program(seed))
        except AssertionError as failure:
            failed.append(seed)
            print("".join(traceback.format_exception(failure)) if options.traceback else failure, "\n", flush=True)
    print(f"{len(failed)} of {options.count} programs failed: {failed}")
    return bool(failed)


sys.exit(main())
