"""Has a library try, when a model is opened, each micro-kernel that has never run on real hardware."""

from fusewright.cpu.first_use import MOST_SUMS, Trial
from fusewright.cpu.gemm.microkernels import MICRO_KERNELS, trial_of
from fusewright.cpu.quantised.trials import integer_kernel, trials
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import I32
from fusewright.llvm.target import Target
from fusewright.standalone.weights_file import memory_of


def _untried(target: Target) -> list[Trial]:
    rows = (each for each in MICRO_KERNELS if each.runs_on(target) and not each.has_run)
    quantised = integer_kernel(target)
    return [*map(trial_of, rows), *(() if quantised.has_run else trials(quantised))]


def trial_function(name: str, target: Target) -> Function | None:
    """Emits `int32_t name(void)`, which says whether all untried micro-kernels give the portable one's sums."""
    if not (untried := _untried(target)):
        return None
    builder = Builder(target, name, [], I32)
    own, portable = (builder.stack(I32, MOST_SUMS) for _ in range(2))
    for trial in untried:
        operands = [builder.data(bytes(memory_of(each))) for each in trial.operands()]
        for sample, sums in ((trial.own, own), (trial.portable, portable)):
            with builder.loop(0, MOST_SUMS) as at:
                builder.store(builder.constant(I32, 0), sums.advance(I32, at))
            sample(*operands, sums)  # type: ignore[call-arg]
        with builder.loop(0, MOST_SUMS) as at:
            first, second = (builder.load(I32, each.advance(I32, at)) for each in (own, portable))
            with builder.when(first.ne(second)):
                builder.leave(builder.constant(I32, 0))
    return builder.finish(builder.constant(I32, 1))
