"""How each model would speed up on many threads. Computed from its shares, which run one at a time, and their waits."""

from functools import partial
from unittest import mock

import torch

import fusewright
from benchmarks import real_data
from benchmarks.harness import check_outputs
from benchmarks.report import TIMES, duration
from benchmarks.suites.engine import chat
from benchmarks.suites.threads.playing import play
from benchmarks.suites.threads.timing import overheads, timed_call
from benchmarks.zoo import MODELS, PROMPT_TOKENS
from fusewright.serving.instance import Instance
from fusewright.serving.program import instance_of

CONTENDERS = ("fusewright",)
THREAD_COUNTS = (16, 64)
TARGET_THREADS = 16
TARGET_CASES = ("minilm-sentence", "smollm2-decode", "generator-float32", "generator-int8")
LONG_TEXT = 1000
# As between sockets.
SLOW_HAND_OVER = 1e-6
SHARE = "{:.1%}"


def _call_of_program(case):
    """An executable, its arguments and state, and the results that it should give."""
    workload = MODELS[case]()
    program = fusewright.compile(workload.model, workload.args)
    executable, arguments = instance_of(program).prepare(list(workload.args))
    return executable, arguments, {}, workload.model(*workload.args)


def _step_of_generator(quantize, length):
    """The same, for the step that follows a prompt."""
    trusted_runner = Instance.trusted_runner
    calls = []

    def noting(instance, symbols):
        executable, run = trusted_runner(instance, symbols)

        def note(arguments, *given):
            passed = arguments.copy()
            results = run(arguments, *given)
            calls.append((executable, passed, instance.state, results[0].clone()))
            return results

        return executable, note

    prompt = real_data.passages(chat.MODEL, 1, length)
    with mock.patch.object(Instance, "trusted_runner", noting):
        tokens = chat.with_empty_cache(chat.generator(quantize)).generate(prompt, max_new_tokens=2, **chat.PLAIN)
    chat.check_answer("fusewright", prompt[0].tolist(), tokens[0, length:].tolist())
    return calls[-1]


CASES = {
    **{case: partial(_call_of_program, case) for case in MODELS},
    "generator-float32": partial(_step_of_generator, None, PROMPT_TOKENS),
    "generator-int8": partial(_step_of_generator, "int8", PROMPT_TOKENS),
    "generator-int8-long": partial(_step_of_generator, "int8", LONG_TEXT),
}


def _work(regions):
    return sum(step.seconds.sum() for region in regions for step in region.steps)


def run(settings, report):
    if not settings.entrants(CONTENDERS) or torch.get_num_threads() < 2:
        return
    costs = overheads()
    report.row(
        "Overheads",
        "measured on 2 threads",
        {name.replace("_", "-"): duration(each) for name, each in costs._asdict().items()},
    )
    for case in settings.cases(CASES):
        *call, expected = CASES[case]()
        for count in THREAD_COUNTS:
            results, alone, regions = timed_call(*call, count)
            name = f"{case}, {count} threads"
            check_outputs(name, results, expected)
            played = play(regions, costs)
            slow = play(regions, costs._replace(hand_over=SLOW_HAND_OVER))
            cells = {
                "threads busy": SHARE.format(played.busy / (count * played.elapsed)),
                "serial share": SHARE.format(played.serial / played.elapsed),
                "waiting": SHARE.format(played.waiting / played.elapsed),
                "added work": SHARE.format(_work(regions) / alone - 1),
                "speed-up": TIMES.format(alone / played.elapsed),
                "with no reading ahead": TIMES.format(alone / play(regions, costs, reads_ahead=False).elapsed),
                f"with hand-overs of {duration(SLOW_HAND_OVER)}": TIMES.format(alone / slow.elapsed),
            }
            report.row("Computed scaling", name, cells)
            if count == TARGET_THREADS and case in TARGET_CASES:
                report.target(f"Serial share of {name}", played.serial / played.elapsed, SHARE, at_most=0.05)
                report.target(f"Speed-up of {name}", alone / played.elapsed, TIMES, at_least=11)
