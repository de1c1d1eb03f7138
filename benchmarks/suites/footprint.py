"""What a live graph costs beyond its machine code, and what a dropped one leaves behind."""

from benchmarks.probes.process import run_probe

CONTENDERS = ()
CYCLES = 1024
LIVE_GRAPHS = 128
KIB = "{:.2f} KiB"


def run(settings, report):
    growth = run_probe("footprint", CYCLES, LIVE_GRAPHS)
    cases = {
        f"each of {LIVE_GRAPHS} live graphs": growth["live"],
        f"each of {CYCLES} dropped graphs": growth["dropped"],
    }
    for case, by_kind in cases.items():
        report.row("Memory per graph", case, {kind: KIB.format(nbytes / 1024) for kind, nbytes in by_kind.items()})
    overhead = growth["live"]["resident"] - growth["live"]["code"]
    report.target("Resident memory per live graph, beyond its code", overhead / 1024, KIB, at_most=100)
    report.target("Resident memory left by a compile and drop", growth["dropped"]["resident"] / 1024, KIB, at_most=1)
