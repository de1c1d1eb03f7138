"""Checks the programs of many seeds, and records who is at fault for each that fails."""

from collections import Counter

from differences import describe, is_same_failure
from long_runs import FAILED, NOT_COMPILED, OUTCOMES, PASSED, SHARED, add_options

from random_programs.compare import judge
from random_programs.generate import Program
from random_programs.kinds import FAMILY, kind_of
from random_programs.known_faults import known_fault

# Indexing by a 0-d tensor reads its value. Users meet a graph break there, which cannot happen without Dynamo.
_NEEDS_GRAPH_BREAK = "GuardOnDataDependentSymNode"


def add_seed_options(parser):
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--show", type=int, metavar="SEED", help="run nothing, and print this seed's program")
    add_options(parser, "random_programs")


def _blame(programs, failures, journal, preface=""):
    """`failures` has one for some of the programs. It is on record before PyTorch alone is tried, which may crash."""
    for program, failure in failures.items():
        journal.record([str(program.seed)], FAILED, f"{preface}{describe(failure)}\n{program}")
    with journal.blaming():
        verdicts = judge(programs, "aot_eager")
    for program, theirs in zip(programs, verdicts, strict=True):
        if program in failures and is_same_failure(failures[program], theirs.failure):
            note = {place: each.message for place, each in failures[program].items()}
            journal.record([str(program.seed)], SHARED, note)


def _check(programs, journal):
    """Returns what compiling or calling them raised, if anything."""
    seeds = [program.seed for program in programs]
    journal.begin(list(map(str, seeds)))
    verdicts = dict(zip(programs, judge(programs), strict=True))
    error = verdicts[programs[0]].error
    if len(programs) == 1 and any(each.message.startswith(_NEEDS_GRAPH_BREAK) for each in error.values()):
        verdicts = dict(zip(programs, judge(programs, through_dynamo=True), strict=True))
        verdicts[programs[0]].remarks.append("needed a graph break, and so went through Dynamo")
    if error and len(programs) > 1:
        journal.postpone(list(map(str, seeds)))
        errors_alone = [_check([program], journal) for program in programs]
        if not any(is_same_failure(error, each) for each in errors_alone):
            innocent = [program for program in programs if journal.status(str(program.seed)) != FAILED]
            _blame(programs, dict.fromkeys(innocent, error), journal, f"only in one graph with {seeds}: ")
        return error
    for program, verdict in verdicts.items():
        if not verdict.failure:
            journal.record([str(program.seed)], PASSED if verdict.was_compiled else NOT_COMPILED, verdict.remarks)
    if failures := {program: verdict.failure for program, verdict in verdicts.items() if verdict.failure}:
        _blame(programs, failures, journal, f"in one graph with {seeds}: " if len(seeds) > 1 else "")
    return error


def check_seeds(seeds, journal):
    graphs = {}
    for seed in (seed for seed in seeds if journal.is_due(str(seed))):
        is_alone = kind_of(seed).dynamic or journal.is_suspect(str(seed))
        graphs.setdefault((seed // FAMILY, seed if is_alone else None), []).append(seed)
    for together in graphs.values():
        journal.rest()
        journal.begin(list(map(str, together)))
        _check([Program(seed, kind_of(seed)) for seed in together], journal)


def summary(seeds, journal):
    """Settles the failures that PyTorch shares, and counts the outcomes of each kind of program."""

    def reason_for(key, messages):
        return known_fault(Program(int(key), kind_of(int(key))), messages) if int(key) in seeds else None

    journal.exclude_known_faults(reason_for)
    counts = Counter((str(kind_of(seed)), journal.status(str(seed))) for seed in seeds)
    lines = [journal.summary(lambda key: int(key) in seeds), "By route:"]
    for kind in sorted({kind for kind, _ in counts}):
        found = (f"{counts[kind, status]:,} {status}" for status in OUTCOMES if counts[kind, status])
        lines.append(f"    {kind}: {', '.join(found) or 'none ran'}")
    return "\n".join(lines)
