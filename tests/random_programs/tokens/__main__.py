import argparse
import sys

from long_runs import journal_for, prepare_process

from random_programs.run import add_seed_options
from random_programs.tokens.program import TokenProgram, kind_of
from random_programs.tokens.run import check_seeds


def main():
    parser = argparse.ArgumentParser(
        prog="python -m random_programs.tokens", description="Compare programs on padded tokens with eager."
    )
    add_seed_options(parser)
    parser.add_argument(
        "--no-code", action="store_true", help="run the rewritten graphs through ATen, which is quicker"
    )
    options = parser.parse_args()
    generates_code = not options.no_code
    if options.show is not None:
        print(TokenProgram(options.show, kind_of(options.show, generates_code=generates_code)))
        return False
    options.journals /= "tokens" if generates_code else "tokens-no-code"
    journal, seeds = journal_for(options), range(options.start, options.start + options.count)

    def work(share):
        check_seeds(seeds[share :: options.jobs], journal, generates_code=generates_code)

    if not options.summary:
        prepare_process()
        journal.run(work, options.jobs)
    print(journal.summary(lambda key: int(key) in seeds))
    return not journal.is_clean(map(str, seeds))


sys.exit(main())
