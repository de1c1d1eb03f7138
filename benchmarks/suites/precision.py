"""What `torch.set_float32_matmul_precision("high")` gains, and its error beside that of a simulation of TF32."""

from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

import fusewright
from benchmarks.harness import speedup, take_turns
from benchmarks.report import TIMES, durations, show
from benchmarks.suites.matmul import CASES as MATMULS
from benchmarks.tf32 import SimulatedTf32, at_precision, errors_of, relative_error
from benchmarks.trainers import STEPS_TO_COMPILE, TASKS, Trainer
from benchmarks.zoo import MODELS
from fusewright.llvm.target import host_target

CONTENDERS = ("highest", "high", "inductor")
SERVED = ("minilm-batch", "distilgpt2-prefill", "vit-base", "resnet50")
FEWEST_ROWS = 128
CURVE_STEPS = 40
ERROR = "{:.1e}"
# Training is chaotic: one run's losses are a random draw, even for float32 summed in another order.
SEEDS = range(4)


def _served(title, case, model, args, settings, report, seconds):
    """Times a Program at both settings. Gives the speed-up, and its error over TF32's."""
    calls = {}
    for setting in ("highest", "high"):
        with at_precision(setting):
            calls[setting] = partial(fusewright.compile(model, args), *args)
    error, of_tf32 = errors_of(calls["high"](), model, args)
    times = take_turns(calls, settings, seconds)
    gain = speedup(times, "high", ["highest"])
    errors = {"error": ERROR.format(error), "TF32's": ERROR.format(of_tf32)}
    report.row(title, case, {**durations(times, calls), "speed-up": show(gain, TIMES), **errors})
    return gain, error / of_tf32


def _matmuls(settings, report):
    gains = {}
    errors = {}
    for case in settings.cases(case for case, (rows, _, _) in MATMULS.items() if rows >= FEWEST_ROWS):
        rows, depth, columns = MATMULS[case]
        args = (torch.randn(rows, depth),)
        gains[case], errors[case] = _served("Matmul", case, nn.Linear(depth, columns), args, settings, report, 1.5)
    has_vnni = bool({"avx512vnni", "avxvnni"} & host_target().features)
    report.mean_target('Matmul under "high" against "highest"', gains, at_least=1.7 if has_vnni else 1.4)
    report.worst_target("Error of a matmul over TF32's", errors, at_most=1)


def _models(settings, report):
    errors = {}
    for case in settings.cases(SERVED):
        workload = MODELS[case]()
        _, errors[case] = _served("Served models", case, workload.model, workload.args, settings, report, 5)
    report.worst_target("Error of a model over TF32's", errors, at_most=1)


def _learning(trainer, mode):
    """The gradients of the first step, and the losses of all."""
    with mode:
        losses = [trainer.step()]
        gradients = [each.grad.clone() for each in trainer.model.parameters() if each.grad is not None]
        losses += [trainer.step() for _ in range(CURVE_STEPS - 1)]
    return gradients, losses


def _errors_of_training(model_class):
    """Those of the gradients and of the losses, each over TF32's."""
    ratios = []
    for seed in SEEDS:
        exact = _learning(Trainer("eager", model_class, seed), nullcontext())
        of_tf32 = _learning(Trainer("eager", model_class, seed), SimulatedTf32())
        ours = _learning(Trainer("fusewright", model_class, seed), at_precision("high"))
        each = zip(ours, of_tf32, exact, strict=True)
        ratios.append([relative_error(got, wanted) / relative_error(other, wanted) for got, other, wanted in each])
        torch.compiler.reset()
    return map(geometric_mean, zip(*ratios, strict=True))


def _training(settings, report):
    for task in settings.cases(f"{task}-training" for task in TASKS):
        torch.compiler.reset()
        model_class = TASKS[task.removesuffix("-training")]
        of_gradients, of_losses = _errors_of_training(model_class)
        with at_precision("high"):
            trainers = {"inductor": Trainer("inductor", model_class), "high": Trainer("fusewright", model_class)}
            for trainer in list(trainers.values()) * STEPS_TO_COMPILE:
                trainer.step()
            times = take_turns({name: each.step for name, each in trainers.items()}, settings, 10)
        gain = speedup(times, "high", ["inductor"])
        errors = {"gradients' error over TF32's": TIMES.format(of_gradients), "losses'": TIMES.format(of_losses)}
        report.row("A training step", task, {**durations(times, trainers), "speed-up": show(gain, TIMES), **errors})
        report.target(f'Training under "high" against Inductor, {task}', gain, TIMES, at_least=1.8)
        report.target(f"Error of a step's gradients over TF32's, {task}", of_gradients, TIMES, at_most=1)
        report.target(f"Error of {CURVE_STEPS} losses over TF32's, {task}", of_losses, TIMES, at_most=1)


def run(settings, report):
    _matmuls(settings, report)
    _models(settings, report)
    _training(settings, report)
