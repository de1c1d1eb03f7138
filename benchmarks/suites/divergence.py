"""How far quantised language models stray from float32, and how large they are, beside llama.cpp's formats."""

import tempfile
import time
from pathlib import Path

import torch

import fusewright
from benchmarks import llama_cpp_peer, real_data
from benchmarks.harness import TOLERANCE
from benchmarks.zoo import Prefill

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
# Each of our formats with its peer, and the largest share of that one's divergence that it may have.
TARGETS = {"int8": ("Q8_0", 1.1), "int4": ("Q4_0", 0.75)}
CONTENDERS = ("Q8_0", "int8", "Q4_0", "int4", "int4-calibrated")
PASSAGES = 4
LENGTH = 512
CHECKED_LENGTH = 16


def _divergence(expected, logits):
    """The mean, over positions, of KL(float32 || quantised) in nats."""
    pairs = zip(expected, (each.log_softmax(-1) for each in logits), strict=True)
    return sum(float((wanted.exp() * (wanted - got)).sum(-1).mean()) for wanted, got in pairs) / len(expected)


def _run(contender, model, passages, calibration, folder):
    """Its file, the seconds that making it took, and its logits for each passage."""
    path = folder / contender
    original = folder / "float32.gguf"
    if contender.startswith("Q") and not original.exists():
        llama_cpp_peer.write_gguf(model.model, original)
        opening = passages[:1, :CHECKED_LENGTH]
        if not _divergence([model(opening).log_softmax(-1)], llama_cpp_peer.logits(original, opening)) < TOLERANCE:
            raise AssertionError("llama.cpp disagrees with eager in float32")
    start = time.perf_counter()
    if contender.startswith("Q"):
        llama_cpp_peer.quantise(original, path, contender)
        return path, time.perf_counter() - start, llama_cpp_peer.logits(path, passages)
    name, _, calibrates = contender.partition("-")
    program = fusewright.compile(model, (passages[:1],), quantize=name, calibration=calibration if calibrates else None)
    seconds = time.perf_counter() - start
    program.save(path)
    return path, seconds, map(program, passages.split(1))


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    for case in settings.cases(MODELS) if entrants else ():
        model = Prefill("AutoModelForCausalLM", MODELS[case])
        found = {}
        passages, calibration = real_data.passages(MODELS[case], 2 * PASSAGES, LENGTH).split(PASSAGES)
        expected = [torch.log_softmax(model(each), -1) for each in passages.split(1)]
        with tempfile.TemporaryDirectory() as folder:
            for name in entrants:
                path, seconds, logits = _run(name, model, passages, calibration.split(1), Path(folder))
                found[name] = divergence, size, _ = _divergence(expected, logits), path.stat().st_size, seconds
                cells = {
                    "KL divergence": f"{divergence:.4f}",
                    "file": f"{size / 1e6:.1f} MB",
                    "made in": f"{seconds:.0f} s",
                }
                report.row("Divergence from float32", f"{case}, {name}", cells)
        for name, (peer, most) in TARGETS.items():
            if name in found and peer in found:
                divergence, size = (found[name][at] / found[peer][at] for at in (0, 1))
                report.target(f"{case}: {name} divergence over {peer}'s", divergence, "{:.2f}x", at_most=most)
                report.target(f"{case}: {name} archive over {peer}'s file", size, "{:.2f}x", at_most=1.06)
                report.target(f"{case}: seconds to compile with {name}", found[name][2], "{:.0f}", at_most=60)
