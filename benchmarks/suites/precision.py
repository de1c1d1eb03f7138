"""What `torch.set_float32_matmul_precision("high")` gains, and its error beside that of a simulation of TF32."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks.harness import speedup, take_turns
from benchmarks.report import TIMES, durations, show
from benchmarks.suites.matmul import CASES as MATMULS
from benchmarks.trainers import STEPS_TO_COMPILE, TASKS, Trainer
from benchmarks.zoo import MODELS
from fusewright.llvm.target import host_target

CONTENDERS = ("highest", "high", "inductor")
SERVED = ("minilm-batch", "distilgpt2-prefill", "vit-base", "resnet50")
FEWEST_ROWS = 128
CURVE_STEPS = 40
ERROR = "{:.1e}"
aten = torch.ops.aten
# The positions of the operands that a GPU rounds.
_ROUNDED = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
    aten.convolution_backward.default: (0, 1, 2),
}


class SimulatedTf32(TorchDispatchMode):
    """Rounds the operands of eager's products to the nearest number of 11 bits. Attention stays exact."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args = list(args)
        for at in _ROUNDED.get(op, ()):
            args[at] = ((args[at].view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return op(*args, **(kwargs or {}))


@contextmanager
def at_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _error(got, exact):
    got, exact = (torch.cat([each.flatten() for each in tree_leaves(tree)]) for tree in (got, exact))
    return ((got - exact).norm() / exact.norm()).item()


def _served(title, case, model, args, settings, report, seconds):
    """Times a Program at both settings. Gives the speed-up, and its error over TF32's."""
    exact = model(*args)
    with SimulatedTf32():
        of_tf32 = _error(model(*args), exact)
    calls = {}
    for setting in ("highest", "high"):
        with at_precision(setting):
            calls[setting] = partial(fusewright.compile(model, args), *args)
    error = _error(calls["high"](), exact)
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


def _losses(trainer, mode):
    with mode:
        return torch.stack([trainer.step() for _ in range(CURVE_STEPS)])


def _training(settings, report):
    for task in settings.cases(f"{task}-training" for task in TASKS):
        torch.compiler.reset()
        model_class = TASKS[task.removesuffix("-training")]
        exact = _losses(Trainer("eager", model_class), nullcontext())
        of_tf32 = _error(_losses(Trainer("eager", model_class), SimulatedTf32()), exact)
        with at_precision("high"):
            trainers = {"inductor": Trainer("inductor", model_class), "high": Trainer("fusewright", model_class)}
            error = _error(_losses(trainers["high"], nullcontext()), exact)
            for _ in range(STEPS_TO_COMPILE):
                trainers["inductor"].step()
            times = take_turns({name: each.step for name, each in trainers.items()}, settings, 10)
        gain = speedup(times, "high", ["inductor"])
        errors = {"error of the losses": ERROR.format(error), "TF32's": ERROR.format(of_tf32)}
        report.row("A training step", task, {**durations(times, trainers), "speed-up": show(gain, TIMES), **errors})
        report.target(f'Training under "high" against Inductor, {task}', gain, TIMES, at_least=1.8)
        report.target(f"Error of {CURVE_STEPS} losses over TF32's, {task}", error / of_tf32, TIMES, at_most=1)


def run(settings, report):
    _matmuls(settings, report)
    _models(settings, report)
    _training(settings, report)
