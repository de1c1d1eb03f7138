import argparse
import sys

from long_runs import journal_for, prepare_process

from random_programs.generate import Program
from random_programs.kinds import FAMILY, kind_of
from random_programs.run import add_seed_options, check_seeds, summary


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description="Compare programs with eager.")
    add_seed_options(parser)
    options = parser.parse_args()
    if options.show is not None:
        print(Program(options.show, kind_of(options.show)))
        return False
    journal, seeds = journal_for(options), range(options.start, options.start + options.count)

    def work(share):
        # Targets repeat every four families, and each worker should meet them all.
        check_seeds([seed for seed in seeds if seed // (4 * FAMILY) % options.jobs == share], journal)

    if not options.summary:
        prepare_process()
        journal.run(work, options.jobs)
    print(summary(seeds, journal))
    return not journal.is_clean(map(str, seeds))


sys.exit(main())
