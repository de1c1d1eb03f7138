import argparse
import logging
import sys

from long_runs import EXCLUDED, FAILED, PASSED, Journal, error_of, excuses, warm_up

from random_programs.compare import check, check_together
from random_programs.generate import FAMILY, Program


def _check_alone(program, journal):
    keys = [str(program.seed)]
    journal.begin(keys)
    if (fault := error_of(check, program)) is None:
        journal.record(keys, PASSED)
        return
    journal.begin(keys, on_crash=EXCLUDED)
    if excuses(error_of(check, program, "aot_eager"), fault):
        journal.record(keys, EXCLUDED, f"aot_eager gets it wrong: {fault}")
    else:
        journal.record(keys, FAILED, str(fault))


def _check(seeds, journal):
    keys = list(map(str, seeds))
    journal.begin(keys, on_crash=EXCLUDED)
    programs = list(map(Program, seeds))
    journal.begin(keys)
    if (fault := error_of(check_together, programs)) is None:
        journal.record(keys, PASSED)
        return
    for program in programs:
        _check_alone(program, journal)
    all_passed = all(journal.outcomes[key][0] == PASSED for key in keys)
    if all_passed and not excuses(error_of(check_together, programs, "aot_eager"), fault):
        journal.record(keys, FAILED, f"only as one graph with {seeds}: {fault!r}")


def _work(seeds, journal):
    graphs = {}
    for seed in (seed for seed in seeds if journal.is_due(str(seed))):
        is_alone = seed % FAMILY == FAMILY - 1 or journal.is_suspect(str(seed))
        graphs.setdefault((seed // FAMILY, seed if is_alone else None), []).append(seed)
    for together in graphs.values():
        journal.rest()
        _check(together, journal)


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description="Compare programs with eager.")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--journal", default="../build/random_programs.jsonl", help="what passed here is not run again")
    parser.add_argument("--summary", action="store_true", help="run nothing, and print what the journal holds")
    options = parser.parse_args()
    journal, seeds = Journal(options.journal), range(options.start, options.start + options.count)
    if not options.summary:
        logging.disable(logging.CRITICAL)
        warm_up()
        journal.run(lambda: _work(seeds, journal), lambda key: int(key) in seeds)
    print(journal.summary(lambda key: int(key) in seeds))
    return any(int(key) in seeds for key in journal.with_status(FAILED))


sys.exit(main())
