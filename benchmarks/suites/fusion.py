"""Fused pointwise and reduction kernels against eager and Inductor."""

from torch.utils._pytree import tree_leaves

from benchmarks.compilers import prepare_calls
from benchmarks.fusion_programs import PROGRAMS, SIZES
from benchmarks.harness import race, speedup
from benchmarks.peaks import measured_peaks
from benchmarks.report import SHARE, TIMES, durations, show

PEERS = ("eager", "inductor")
CONTENDERS = (*PEERS, "fusewright")
SECONDS_PER_CASE = 1.5
CASES = {
    f"{program.function.__name__}/{size}": (program, shape)
    for program in PROGRAMS
    for size, shape in zip(SIZES, program.shapes, strict=True)
}


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    if not entrants:
        return
    for case in settings.cases(CASES):
        peaks = measured_peaks()
        (function, make_inputs, _), shape = CASES[case]
        args = make_inputs(*shape)
        expected = function(*args)
        times = race(prepare_calls(entrants, function, args), expected, settings, SECONDS_PER_CASE)
        speedups[case] = speedup(times, "fusewright", PEERS)
        # Compulsory traffic: every input is read once and every output written once.
        read = _bytes(args)
        written = _bytes(expected)
        rated = entrants[-1]
        share = peaks.transfer_seconds(read, written) / times[rated] if "/memory" in case else None
        cells = {
            "shape": "x".join(map(str, args[0].shape)),
            **durations(times, entrants),
            "speed-up": show(speedups[case], TIMES),
            f"{rated} GB/s": f"{(read + written) / times[rated] / 1e9:.1f}",
            "of bandwidth": show(share, SHARE),
        }
        report.row(f"Fusion (peaks: {peaks})", case, cells)
    report.compare("Fused pointwise ops and reductions", "Eager, Inductor", speedups)
    label = "Fusion against the faster of eager and Inductor"
    report.mean_target(label, speedups, at_least=2)
    report.worst_target(label, speedups, at_least=1)
