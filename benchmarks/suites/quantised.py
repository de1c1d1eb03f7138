"""Served int8 models beside ONNX Runtime's and OpenVINO's, and beside Fusewright's own float32."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks import real_data
from benchmarks.harness import speedup, take_turns
from benchmarks.mobilenet_v3 import mobilenet_v3
from benchmarks.onnx_files import onnx_file
from benchmarks.quantised_peers import int8_calls
from benchmarks.report import SHARE, TIMES, durations, show
from benchmarks.zoo import MobileNetV2, TextEncoder, image_classifier

ONNXRUNTIME, OPENVINO, FLOAT32, OURS = CONTENDERS = (
    "onnxruntime-int8",
    "openvino-int8",
    "fusewright",
    "fusewright-int8",
)
SECONDS_PER_MODEL = 6
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
ENCODERS = {
    "minilm-sentence": (MINILM, 1, 12),
    "minilm-batch": (MINILM, 8, 128),
    "bert-sentence": (BERT, 1, 12),
    "bert-batch": (BERT, 8, 128),
}
RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
# How to make each, and whose scaling its images get. The MobileNets have seeded weights.
CLASSIFIERS = {
    "resnet50": (lambda: image_classifier(RESNET).model, RESNET),
    "mobilenet-v2": (MobileNetV2, RESNET),
    "mobilenet-v3": (mobilenet_v3, RESNET),
    "vit-base": (lambda: image_classifier(VIT).model, VIT),
}
CALIBRATION_TOKENS = 1024
CHECKED_TOKENS = 1024
CALIBRATION_IMAGES = 10
CHECKED_IMAGES = 50
# Far beyond any rounding, so that only a broken contender fails.
LARGEST_ERROR = 1.0


def checked_errors(case, results, expected):
    """The relative norm of each contender's difference from float32."""
    errors = {name: float((each - expected).norm() / expected.norm()) for name, each in results.items()}
    if wrong := [name for name, error in errors.items() if not error < LARGEST_ERROR]:
        raise AssertionError(f"{wrong} disagree with eager on {case}: {errors}")
    return errors


def _measure(case, model, calibration, checked, entrants, settings, *, is_transformer):
    """Seconds per call, and for the `checked` calls the error and the top-1 agreement.

    All calibrate a CNN on the same calls, and only the peers a transformer. The timed call is none of those.
    """
    args = tuple(each.clone() for each in checked[0])
    arrays = [each.numpy() for each in args]
    samples = [[each.numpy() for each in call] for call in calibration]
    options = {FLOAT32: {}, OURS: {"quantize": "int8", "calibration": None if is_transformer else calibration}}
    calls = {
        name: partial(fusewright.compile(model, args, **options[name]), *args)
        if name in options
        else int8_calls(name, onnx_file(case, model, args), [arrays], samples, is_transformer=is_transformer)[0]
        for name in entrants
    }
    results = {name: [] for name in calls}
    for call in checked:
        for argument, value in zip(args, call, strict=True):
            argument.copy_(value)
        for name in calls:
            results[name].append(torch.as_tensor(tree_leaves(calls[name]())[0]).clone())
    results = {name: torch.cat(each) for name, each in results.items()}
    expected = torch.cat([model(*each) for each in checked])
    errors = checked_errors(case, results, expected)
    agreeing = {name: float((each.argmax(-1) == expected.argmax(-1)).float().mean()) for name, each in results.items()}
    return take_turns(calls, settings, SECONDS_PER_MODEL, separate_pools=True), errors, agreeing


def _cells(times, entrants, label, values, form):
    return durations(times, entrants) | {
        f"{name} {label}": form.format(values[name]) for name in entrants if name != FLOAT32
    }


def _ratio(values, over):
    return values[OURS] / values[over] if OURS in values and over in values else None


def _encoders(entrants, settings, report):
    speedups = {peer: {} for peer in CONTENDERS[:-1]}
    error_shares = {}
    for case in settings.cases(ENCODERS):
        repository, batch, length = ENCODERS[case]
        counts = [-(-tokens // (batch * length)) for tokens in (CALIBRATION_TOKENS, CHECKED_TOKENS)]
        tokens = real_data.passages(repository, sum(counts) * batch, length - 2)
        # Between [CLS] and [SEP].
        tokens = torch.nn.functional.pad(torch.nn.functional.pad(tokens, (1, 0), value=101), (0, 1), value=102)
        calls = [(each, torch.ones_like(each)) for each in tokens.split(batch)]
        model = TextEncoder("AutoModel", repository, add_pooling_layer=False)
        times, errors, _ = _measure(
            case, model, calls[: counts[0]], calls[counts[0] :], entrants, settings, is_transformer=True
        )
        for peer, by_case in speedups.items():
            by_case[case] = speedup(times, OURS, [peer])
        error_shares[case] = _ratio(errors, ONNXRUNTIME)
        report.row("int8 encoders", case, _cells(times, entrants, "error", errors, "{:.1%}"))
    for (peer, by_case), least in zip(speedups.items(), (1.5, 1.1, 1.6), strict=True):
        report.worst_target(f"int8 encoders against {peer}", by_case, at_least=least)
    report.worst_target("Their error over ONNX Runtime's", error_shares, at_most=1 / 3)
    return {
        case: min(filter(None, (speedups[peer][case] for peer in CONTENDERS[:2])), default=None)
        for case in error_shares
    }


def _classifiers(entrants, settings, report):
    speedups = {}
    leads = {}
    gains = {}
    for case in settings.cases(CLASSIFIERS):
        make, repository = CLASSIFIERS[case]
        calls = [(each,) for each in real_data.crops(repository, CALIBRATION_IMAGES + CHECKED_IMAGES)]
        parts = (calls[:CALIBRATION_IMAGES], calls[CALIBRATION_IMAGES:])
        times, errors, agreeing = _measure(case, make(), *parts, entrants, settings, is_transformer=repository == VIT)
        speedups[case] = speedup(times, OURS, CONTENDERS[:2])
        gains[case] = speedup(times, OURS, [FLOAT32])
        if speedups[case] is not None:
            leads[case] = agreeing[OURS] - max(agreeing.get(peer, 0) for peer in CONTENDERS[:2])
        cells = _cells(times, entrants, "top-1", agreeing, SHARE) | _cells(times, entrants, "error", errors, "{:.1%}")
        report.row("int8 image classifiers", case, cells | {"speed-up": show(speedups[case], TIMES)})
    report.worst_target("int8 classifiers against the faster peer", speedups, at_least=1)
    cnns = {case: each for case, each in speedups.items() if case in ("resnet50", "mobilenet-v2")}
    report.worst_target("ResNet-50 and MobileNetV2 among them", cnns, at_least=1.3)
    report.worst_target("int8 classifiers against float32", gains, at_least=1)
    report.worst_target("Their agreement with float32, less the better peer's", leads, SHARE, at_least=0)
    return speedups


def run(settings, report):
    if entrants := settings.entrants(CONTENDERS):
        speedups = _encoders(entrants, settings, report) | _classifiers(entrants, settings, report)
        report.compare("Pretrained models in int8, served", "ONNX Runtime's and OpenVINO's int8", speedups)
