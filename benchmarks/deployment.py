"""The serving figures that concern a whole process: start-up, memory and concurrent callers."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import torch

import fusewright
from benchmarks.harness import check_outputs, wait_for_idle_threads
from benchmarks.onnx_files import onnx_file
from benchmarks.probes.process import receive, run_probe, start_probe
from benchmarks.report import MIB, SHARE, TIMES, duration
from benchmarks.runtimes import prepare_call
from benchmarks.small_programs import SMALL_PROGRAMS
from benchmarks.zoo import MODELS

CONTENDERS = ("onnxruntime", "fusewright")
SERVED_MODEL, SMALL_PROGRAM = "minilm-sentence", "small-wide-and-deep"
ROUNDS = 5
SMALL_CALLS = 100_000
BURST_SECONDS = 0.5


def _deploy(entrants, name, workload, folder, threads):
    """Writes and checks what each server loads; returns the arguments that its probes start with."""
    model, args, _ = workload
    inputs, expected, servers = folder / "inputs.npz", model(*args), {}
    np.savez(inputs, *(arg.numpy() for arg in args))
    for contender in entrants:
        if contender == "fusewright":
            path = folder / f"{name}.fw"
            fusewright.compile(model, args, threads=threads).save(path)
            check_outputs(contender, fusewright.load(path)(*args), expected)
        else:
            path = onnx_file(name, model, args)
            check_outputs(contender, prepare_call(contender, name, workload)(), expected)
        servers[contender] = (contender, path, inputs, threads)
    wait_for_idle_threads()
    return servers


def _start_up(entrants, folder, rounds, report):
    servers = _deploy(entrants, SERVED_MODEL, MODELS[SERVED_MODEL](), folder, torch.get_num_threads())
    runs = [{name: run_probe("start_up", *server) for name, server in servers.items()} for _ in range(rounds)]
    figures = {name: {key: median(each[name][key] for each in runs) for key in runs[0][name]} for name in servers}
    for name, figure in figures.items():
        cells = {
            "load and first call": duration(figure["seconds"]),
            "peak memory above imports": f"{figure['above_imports'] / MIB:.0f} MiB",
            "peak memory with imports": f"{figure['peak'] / MIB:.0f} MiB",
        }
        report.row("MiniLM in a fresh process", name, cells)
    if ours := figures.get("fusewright"):
        report.target("MiniLM load and first call", ours["seconds"], "{:.2f} s", at_most=1)
        if peer := figures.get("onnxruntime"):
            for key, counted in (("above_imports", "above imports"), ("peak", "with imports")):
                label = f"MiniLM peak memory over ONNX Runtime's, {counted}"
                report.target(label, ours[key] / peer[key], TIMES, at_most=1)


def _calls_per_second(workers):
    for worker in workers:
        print(BURST_SECONDS, file=worker.stdin, flush=True)
    return sum(receive(worker) for worker in workers)


def _two_callers(entrants, folder, rounds, report):
    for name, server in _deploy(entrants, SERVED_MODEL, MODELS[SERVED_MODEL](), folder, threads=1).items():
        with ExitStack() as stack:
            workers = [stack.enter_context(start_probe("callers", *server, count)) for count in (2, 1, 1)]
            for worker in workers:
                receive(worker)
            rates = [(_calls_per_second(workers[:1]), _calls_per_second(workers[1:])) for _ in range(rounds)]
        threads, processes = map(median, zip(*rates, strict=True))
        cells = {
            "two threads": f"{threads:.0f} calls/s",
            "two processes": f"{processes:.0f} calls/s",
            "ratio": SHARE.format(threads / processes),
        }
        report.row("MiniLM with two single-threaded callers", name, cells)
        if name == "fusewright":
            report.target("Two callers against two processes", threads / processes, SHARE, at_least=0.9)


def _memory_drift(entrants, folder, _rounds, report):
    workload = SMALL_PROGRAMS[SMALL_PROGRAM]()
    for name, server in _deploy(entrants, SMALL_PROGRAM, workload, folder, torch.get_num_threads()).items():
        kib = run_probe("memory_drift", *server, SMALL_CALLS) / 1024
        report.row(f"Resident memory over {SMALL_CALLS:,} small calls", name, {"growth": f"{kib:.0f} KiB"})
        if name == "fusewright":
            # Leaking even one pointer per call would come to three times this.
            report.target(f"Memory growth over {SMALL_CALLS:,} small calls", kib, "{:.0f} KiB", at_most=256)


CASES = {"process-start-up": _start_up, "process-two-callers": _two_callers, "process-memory": _memory_drift}


def run(settings, report):
    if entrants := settings.entrants(CONTENDERS):
        for case in settings.cases(CASES):
            with tempfile.TemporaryDirectory() as folder:
                CASES[case](entrants, Path(folder), settings.rounds or ROUNDS, report)
