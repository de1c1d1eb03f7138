"""Built libraries: their size, start-up and memory beside ONNX Runtime's, and their calls beside a Program's."""

import py_compile
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks.c_calls import REPEATS, library_calls, onnxruntime_calls
from benchmarks.harness import check_outputs, race, speedup, wait_for_idle_threads
from benchmarks.onnx_files import onnx_file
from benchmarks.onnx_runtimes import onnxruntime_call, save_optimised
from benchmarks.report import MIB, TIMES, duration, durations, show
from benchmarks.small_programs import SMALL_PROGRAMS
from benchmarks.zoo import MODELS

CONTENDERS = ("onnxruntime", "onnxruntime-optimised", "fusewright")
CASES = ("minilm-sentence", "minilm-batch", "resnet50")
ROUNDS = 15
SMALL_SECONDS = 4
# A margin of 3% is less than one call differs from the next.
STEADY_ROUNDS = 60
STEADY_SECONDS = 25


def _built(model, args, folder):
    """The Program, and the model as the library's Python module opens it."""
    program = fusewright.compile(model, args)
    program.build(folder)
    py_compile.compile(folder / "model.py")  # as pip has done for the peer
    return program, runpy.run_path(str(folder / "model.py"))["load"](threads=torch.get_num_threads())


def _first_answer(contender, path, inputs):
    """Seconds from before the process starts, and its peak of resident bytes."""
    probe = [sys.executable, "-m", "benchmarks.probes.first_answer", contender, path, torch.get_num_threads(), *inputs]
    start = time.monotonic()
    answered, peak = subprocess.check_output(list(map(str, probe)), cwd=Path(__file__).parents[2]).split()[-2:]
    return float(answered) - start, int(peak)


def _fresh_processes(case, workload, folder, settings):
    model, args, _ = workload
    entrants = settings.entrants(CONTENDERS)
    arrays = [each.numpy() for each in args]
    paths = {"fusewright": folder}
    if peers := [name for name in entrants if name != "fusewright"]:
        paths["onnxruntime"] = onnx_file(case, model, args)
        paths["onnxruntime-optimised"] = save_optimised(paths["onnxruntime"], folder)
    for name in peers:
        call = onnxruntime_call(paths[name], arrays, 1, is_optimised=name != "onnxruntime")
        check_outputs(name, call(), model(*args))
    for at, array in enumerate(arrays):
        np.save(folder / f"input{at}.npy", array)
    inputs = [folder / f"input{at}.npy" for at in range(len(arrays))]
    wait_for_idle_threads()
    runs = [
        {name: _first_answer(name, paths[name], inputs) for name in entrants} for _ in range(settings.rounds or ROUNDS)
    ]
    return ({name: median(each[name][kind] for each in runs) for name in entrants} for kind in (0, 1))


def _models(settings, report):
    sooner = {}
    memory = {}
    sizes = {}
    steady = {}
    steadily = replace(settings, rounds=settings.rounds or STEADY_ROUNDS)
    for case in settings.cases(CASES):
        model, args, _ = workload = MODELS[case]()
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            program, opened = _built(model, args, folder)
            calls = {"program": partial(program, *args), "library": partial(opened, *(each.numpy() for each in args))}
            times = race(calls, model(*args), steadily, STEADY_SECONDS, separate_pools=True)
            seconds, peaks = _fresh_processes(case, workload, folder, settings)
            sizes[case] = next(folder.glob("libmodel.*")).stat().st_size / 1e6
        steady[case] = times["library"] / times["program"]
        sooner[case] = speedup(seconds, "fusewright", CONTENDERS[:2])
        memory[case] = sooner[case] and 1 / speedup(peaks, "fusewright", CONTENDERS[:2])
        report.row(
            "Start to first answer", case, durations(seconds, CONTENDERS) | {"sooner": show(sooner[case], TIMES)}
        )
        cells = {name: f"{peak / MIB:.0f} MiB" for name, peak in peaks.items()}
        report.row("Peak resident memory, imports included", case, cells | {"ratio": show(memory[case], TIMES)})
        cells = durations(times, times) | {"ratio": f"{steady[case]:.3f}x", "library's size": f"{sizes[case]:.2f} MB"}
        report.row("Steady calls", case, cells)
    report.compare("Start to first answer, built", "ONNX Runtime", sooner)
    report.worst_target("Start to first answer against ONNX Runtime", sooner, at_least=2)
    report.worst_target("Peak resident memory over ONNX Runtime's", memory, at_most=0.75)
    report.worst_target("A steady call over the Program's", steady, at_most=1.03)
    report.target("The largest library", max(sizes.values(), default=None), "{:.2f} MB", at_most=3)


def _small_programs(settings, report):
    speedups = {}
    for case in settings.cases(SMALL_PROGRAMS):
        model, args, _ = SMALL_PROGRAMS[case]()
        arrays = [each.numpy() for each in args]
        expected = model(*args)

        def zeros(expected=expected):
            return [np.zeros_like(each.numpy()) for each in tree_leaves(expected)]

        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            calls = {"fusewright": library_calls(_built(model, args, folder)[1], arrays, zeros(), folder)}
            if settings.entrants(["onnxruntime"]):
                calls["onnxruntime"] = onnxruntime_calls(onnx_file(case, model, args), arrays, zeros(), folder)
            times = race(calls, expected, settings, SMALL_SECONDS)
        speedups[case] = speedup(times, "fusewright", ["onnxruntime"])
        cells = {name: duration(seconds / REPEATS) for name, seconds in times.items()}
        report.row("A small model called from C", case, cells | {"speed-up": show(speedups[case], TIMES)})
    report.compare("Small programs, built and called from C", "ONNX Runtime", speedups)
    report.worst_target("A small model's call from C against ONNX Runtime's", speedups, at_least=10)


def run(settings, report):
    _models(settings, report)
    _small_programs(settings, report)
