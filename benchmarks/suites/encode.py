"""`SentenceTransformer.encode` after `optimize`, beside its PyTorch, ONNX and OpenVINO back ends.

The time is the whole call's, from strings to an array. Tokenising and sorting by length are the same for all.
"""

import contextlib
from functools import partial

import numpy as np
import torch

from benchmarks import optimum_peer, real_data
from benchmarks.harness import check_outputs, finalists, speedup, take_turns
from benchmarks.report import TIMES, durations, show
from benchmarks.suites.quantised import MINILM, checked_errors
from fusewright.hub import optimize

PYTORCH, OURS = "pytorch", "fusewright"
BACKENDS = ("onnx", "openvino")
CONTENDERS = (PYTORCH, *BACKENDS, OURS)
PRECISIONS = ("float32", "int8")
# How many calls are timed, and the sentences in each. `encode` sorts only those of one call.
WORK = {"256-sentences": (1, 256), "32-sentences": (2, 32), "1-sentence": (32, 1)}
BATCH_SIZE = 32  # the default
CALIBRATION = 64
ROUNDS = 5
SECONDS_PER_CASE = 10


def _groups(calls, size):
    """Sentences at even steps through the text."""
    texts = real_data.sentences()
    chosen = texts[:: len(texts) // (calls * size)]
    return [chosen[at * size : (at + 1) * size] for at in range(calls)]


def _loaded(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(source, device="cpu")


def _encode(model, groups, batch_size):
    return [model.encode(each, batch_size=batch_size) for each in groups]


def _encoders(entrants, folder, is_int8, stack):
    """For each contender, a function for each of its settings."""
    encoders = {}
    if PYTORCH in entrants and not is_int8:
        encoders[PYTORCH] = {PYTORCH: partial(_encode, _loaded(folder))}
    if backends := [each for each in BACKENDS if each in entrants]:
        worker = stack.enter_context(optimum_peer.worker())
        calibration = real_data.sentences()[1::2][:CALIBRATION]
        encoders |= {each: worker.encoders(each, folder, is_int8, calibration) for each in backends}
    if OURS in entrants:
        encoders[OURS] = {OURS: partial(_encode, optimize(_loaded(folder), "int8" if is_int8 else None))}
    return encoders


def _embeddings(results):
    return torch.from_numpy(np.concatenate(results))


def _measure(case, groups, encoders, eager, is_int8, settings, report):
    expected = _embeddings(_encode(eager, groups, BATCH_SIZE))
    calls = {
        contender: finalists({name: partial(each, groups, BATCH_SIZE) for name, each in own.items()}, warms=True)
        for contender, own in encoders.items()
    }
    flat = {name: call for own in calls.values() for name, call in own.items()}
    results = {name: _embeddings(call()) for name, call in flat.items()}
    if is_int8:
        errors = checked_errors(case, results, expected)
        cells = {contender: f"{min(map(errors.get, own)):.1%}" for contender, own in calls.items()}
        report.row("Error of the embeddings in int8", case, cells)
    else:
        for name, result in results.items():
            check_outputs(name, result, expected)
    timed = take_turns(flat, settings, SECONDS_PER_CASE, separate_pools=True)
    times = {contender: min(map(timed.get, own)) / len(groups) for contender, own in calls.items()}
    over_pytorch, over_backends = speedup(times, OURS, [PYTORCH]), speedup(times, OURS, BACKENDS)
    cells = {
        **durations(times, settings.entrants(CONTENDERS)),
        "over PyTorch": show(over_pytorch, TIMES),
        "over ONNX and OpenVINO": show(over_backends, TIMES),
    }
    report.row("One call of encode", case, cells)
    report.target(f"Against the PyTorch back end, {case}", over_pytorch, TIMES, at_least=2)
    report.target(f"Against the better of the ONNX and OpenVINO back ends, {case}", over_backends, TIMES, at_least=1.5)
    return over_backends


def _measure_precision(precision, folder, settings, report):
    cases = {f"minilm-{precision}-{name}": sizes for name, sizes in WORK.items()}
    if not (chosen := settings.cases(cases)):
        return {}
    is_int8, eager = precision == "int8", _loaded(folder)
    with contextlib.ExitStack() as stack:
        encoders = _encoders(settings.entrants(CONTENDERS), folder, is_int8, stack)
        return {
            case: _measure(case, _groups(*cases[case]), encoders, eager, is_int8, settings, report) for case in chosen
        }


def run(settings, report):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    settings = settings.with_rounds(ROUNDS)
    speedups = {}
    for precision in PRECISIONS:
        speedups |= _measure_precision(precision, folder, settings, report)
    report.compare("`SentenceTransformer.encode`", "Its ONNX and OpenVINO back ends", speedups)
