"""Context parallelism: speed on two ranks, memory on four, and compile time on 32."""

import tempfile
from statistics import median

from benchmarks.harness import DEFAULT_ROUNDS
from benchmarks.probes.process import run_probe
from benchmarks.probes.ranks import CASES, on_ranks
from benchmarks.report import MIB, SHARE, TIMES, duration, durations

CONTENDERS = ()
TOKENS = 8192
TOKENS_PER_FAKE_RANK = 128
# Otherwise glibc keeps freed tensors, and resident memory says more about it than about us.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


def _scaling(case, settings, report):
    times = on_ranks("scaling", 2, case, TOKENS, settings.rounds or DEFAULT_ROUNDS)[0]
    ours = times["alone"] / times["sharded"]
    ceiling = 2 * times["alone"] / times["independent"]
    cells = {
        **durations(times, times),
        "speed-up": TIMES.format(ours),
        "of independent processes": TIMES.format(ceiling),
    }
    report.row(f"Two ranks of one thread at {TOKENS} causal tokens", case, cells)
    return ours / ceiling


def _memory(case, report):
    alone, sharded = (max(on_ranks("memory", n, case, TOKENS, environment=RETURN_FREED_MEMORY)) for n in (1, 4))
    cells = {
        "one process": f"{alone / MIB:.0f} MiB",
        "largest of 4 ranks": f"{sharded / MIB:.0f} MiB",
        "ratio": TIMES.format(sharded / alone),
    }
    report.row(f"Peak memory beyond weights and inputs at {TOKENS} tokens", case, cells)
    return sharded / alone


def _cold_seconds(ranks):
    """Times compiling on a middle rank, which attends to earlier and later keys and so has the most code."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks // 2, ranks, TOKENS_PER_FAKE_RANK
        return run_probe("ranks", "compile_time", *arguments, environment={"FUSEWRIGHT_CACHE_DIR": folder})


def _compile_time(settings, report):
    rounds = [{ranks: _cold_seconds(ranks) for ranks in (2, 32)} for _ in range(settings.rounds or 3)]
    few, many = (median(each[ranks] for each in rounds) for ranks in (2, 32))
    cells = {"2 ranks": duration(few), "32 ranks": duration(many), "ratio": TIMES.format(many / few)}
    report.row("Cold compile time with a fake process group", CASES[-1], cells)
    return many / few


def run(settings, report):
    def chosen(figure, cases):
        return [case for case in cases if settings.cases([f"{figure}: {case}"])]

    shares = {case: _scaling(case, settings, report) for case in chosen("speed", CASES)}
    report.worst_target("Speed-up on 2 ranks against independent processes", shares, SHARE, at_least=0.9)
    ratios = {case: _memory(case, report) for case in chosen("memory", CASES[1:])}
    report.target("Activation memory of the Llama on each of 4 ranks", ratios.get(CASES[-1]), TIMES, at_most=0.35)
    if chosen("compile time", CASES[-1:]):
        report.target("Compile time on 32 ranks against 2", _compile_time(settings, report), TIMES, at_most=1.5)
