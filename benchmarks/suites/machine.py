"""The bandwidth and FMA peaks that the other suites compare with, by method."""

from benchmarks.peaks import TRIALS, rates_by_method

CONTENDERS = ()
LABELS = {"read_bytes": ("read", "GB/s"), "copy_bytes": ("copy", "GB/s"), "flops": ("fma", "GFLOP/s")}
TITLE = "Machine peaks (best trial; a copy counts bytes read and written)"


def run(settings, report):
    for peak, rates in rates_by_method(settings.rounds or TRIALS).items():
        label, unit = LABELS[peak]
        cases = {f"{label}: {method}": rate for method, rate in rates.items()}
        for case in settings.cases(cases):
            is_peak = cases[case] == max(rates.values())
            report.row(TITLE, case, {"rate": f"{cases[case] / 1e9:.1f} {unit}", "peak": "yes" if is_peak else "-"})
