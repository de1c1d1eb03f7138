"""The time to compile a `Generator`, beside the last release, and to give a Program new weights."""

import contextlib
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

import fusewright
from benchmarks.harness import check_outputs, speedup
from benchmarks.probes.process import receive, start_probe
from benchmarks.report import TIMES, duration, durations, show

CONTENDERS = OURS, RELEASED = "fusewright", "last-release"
LAST_RELEASE = "f166517"
ROOT = Path(__file__).parents[2]
GB = 1e9
SECONDS_BETWEEN_SAMPLES = 0.02
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NEW_WEIGHTS = "minilm-load-state-dict"


class Case(NamedTuple):
    """A model to compile. `checkpoint` is its name, or the sizes of a Llama that gets random weights."""

    checkpoint: str | dict
    dtype: str
    quantize: str
    least_speedup: float | None


class Measured(NamedTuple):
    seconds: float
    peak_private_bytes: int
    archive_bytes: int


def _llama(vocabulary, width, inner_width, layers, heads, key_heads, *, is_tied):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": is_tied,
    }


CASES = {
    "smollm2-135m-int8": Case("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", "int8", 2),
    "llama-1.5b-int4": Case(_llama(151936, 1536, 8960, 28, 12, 2, is_tied=True), "bfloat16", "int4", 3),
}
# It needs 20 GB of disk, so it runs only when `--only` names it.
LARGE_CASES = {"llama-7b-int4": Case(_llama(32000, 4096, 14336, 32, 32, 8, is_tied=False), "bfloat16", "int4", None)}


def _write_random_checkpoint(sizes, dtype, folder):
    """Writes a file for each weight, so that the model need not fit in memory."""
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**sizes, dtype=dtype)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).named_parameters()}
    files = {name: f"{name}.safetensors" for name in shapes}
    for name, shape in shapes.items():
        weight = torch.ones(shape) if len(shape) == 1 else torch.randn(shape).mul_(config.initializer_range)
        save_file({name: weight.to(getattr(torch, dtype))}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _released_source(folder):
    """The last release's `src/`, from this clone's history."""
    subprocess.run(["git", "archive", "-o", folder / "released.tar", LAST_RELEASE, "src"], cwd=ROOT, check=True)
    with tarfile.open(folder / "released.tar") as archive:
        archive.extractall(folder, filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "src"], check=True)
    return folder / "src"


def _private_bytes(process):
    """Its resident memory that no file backs, which leaves out a mapped checkpoint."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return 0


def _compiled(checkpoint, case, source):
    """Compiles in a fresh process with an empty cache, which imports Fusewright from `source`."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as reader:
        archive = Path(folder) / "model.fw"
        environment = {"FUSEWRIGHT_CACHE_DIR": f"{folder}/cache", "PYTHONPATH": str(source)}
        arguments = checkpoint, case.dtype, case.quantize, archive, torch.get_num_threads()
        with start_probe("compiling", *arguments, environment=environment) as process:
            seconds = reader.submit(receive, process)
            peak = 0
            while not seconds.done():
                peak = max(peak, _private_bytes(process))
                time.sleep(SECONDS_BETWEEN_SAMPLES)
        return Measured(seconds.result(), peak, archive.stat().st_size)


def _generator(name, case, entrants, settings, report):
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        checkpoint = case.checkpoint
        if isinstance(checkpoint, dict):
            checkpoint = folder / "checkpoint"
            _write_random_checkpoint(case.checkpoint, case.dtype, checkpoint)
        sources = {each: ROOT / "src" if each == OURS else _released_source(folder) for each in entrants}
        # A round takes up to minutes, so one is the default.
        rounds = [
            {each: _compiled(checkpoint, case, source) for each, source in sources.items()}
            for _ in range(settings.rounds or 1)
        ]
    times = {each: median(one[each].seconds for one in rounds) for each in entrants}
    peak = max(one[OURS].peak_private_bytes for one in rounds) / GB
    archive = rounds[0][OURS].archive_bytes / GB
    sooner = speedup(times, OURS, [RELEASED])
    memory = {"peak private memory": f"{peak:.2f} GB", "archive": f"{archive:.2f} GB"}
    report.row("`Generator.compile`", name, durations(times, CONTENDERS) | {"sooner by": show(sooner, TIMES)} | memory)
    report.target(f"`Generator.compile` against the last release ({name})", sooner, TIMES, at_least=case.least_speedup)
    if case.dtype == "bfloat16":  # which is mapped, where any other is converted into private memory
        report.target(f"Private memory beyond the archive's size ({name})", peak - archive, "{:.2f} GB", at_most=1)


def _seconds(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def _new_weights(settings, report):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(ENCODER).eval()
    tokens = torch.randint(1000, 2000, (2, 16))
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    fusewright.compile(torch.nn.Linear(2, 2), (torch.ones(2, 2),))  # so that no case pays for the imports
    shares = {}
    for quantize in (None, "int8"):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict("os.environ", FUSEWRIGHT_CACHE_DIR=cache):
            compiling, program = _seconds(fusewright.compile, model, (tokens,), dynamic_shapes=sizes, quantize=quantize)
        for weight in model.parameters():
            weight.mul_(1 + 0.01 * torch.randn_like(weight))
        state = model.state_dict()
        loading = median(_seconds(program.load_state_dict, state)[0] for _ in range(settings.rounds or 3))
        if quantize is None:
            check_outputs(OURS, program(tokens).last_hidden_state, model(tokens).last_hidden_state)
        name = quantize or "float32"
        shares[name] = loading / compiling
        cells = {"compile": duration(compiling), "load_state_dict": duration(loading), "share": f"{shares[name]:.3f}"}
        report.row("New weights for MiniLM", name, cells)
    report.worst_target("`load_state_dict` on MiniLM over a compile", shares, "{:.3f}", at_most=0.1)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    if OURS not in entrants:
        return
    for name in settings.cases(CASES):
        _generator(name, CASES[name], entrants, settings, report)
    if settings.only in LARGE_CASES:
        _generator(settings.only, LARGE_CASES[settings.only], [OURS], settings, report)
    if settings.cases([NEW_WEIGHTS]):
        _new_weights(settings, report)
