"""Times Fusewright beside Inductor on a GPU. Needs no network: the model comes from a config, with random weights."""

import argparse
import sys
from functools import partial
from importlib.metadata import version

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks import gpu_models, publish
from benchmarks.__main__ import positive
from benchmarks.compilers import prepare_calls
from benchmarks.fusion_programs import SIZES
from benchmarks.harness import Settings, race, speedup, take_turns
from benchmarks.report import SHARE, TIMES, Report, describe_hardware, durations, show
from benchmarks.suites.fusion import CASES, CONTENDERS
from fusewright.capture.dynamo.backend import backend

# Calls are queued this many at a time, as in a model, so that one wait for the GPU does not set their cost.
QUEUED = 20
QUEUED_STEPS = 4
COPY_BYTES = 256 << 20


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.before, self.between = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.project(self.before(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


def transformer(layers=6, width=768, heads=12, words=50257):
    """Of distilgpt2's dimensions."""
    blocks = (Block(width, heads) for _ in range(layers))
    return nn.Sequential(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words)).eval()


def finished(call, count):
    for _ in range(count):
        results = call()
    torch.cuda.synchronize()
    return results


def timed(calls, expected, settings, count):
    waiting = {name: partial(finished, call, count) for name, call in calls.items()}
    return {name: seconds / count for name, seconds in race(waiting, expected, settings, 0.6).items()}


def run_program(settings, report, device):
    for case in settings.cases(["transformer/batch-1"]):
        torch.compiler.reset()
        model, tokens = transformer().to(device), torch.randint(1000, (1, 32), device=device)
        makers = {
            "eager": lambda model: model,
            "inductor": partial(torch.compile, mode="reduce-overhead", fullgraph=True),
            "fusewright": partial(fusewright.compile, args=(tokens,)),
        }
        calls = {name: partial(makers[name](model), tokens) for name in settings.entrants(CONTENDERS)}
        for call in calls.values():
            finished(call, 4)  # graphs are captured in the first few
        times = timed(calls, model(tokens), settings, 1)
        gain = speedup(times, "fusewright", ["inductor"])
        report.row("Program, one call at a time", case, {**durations(times, calls), "speed-up": show(gain, TIMES)})
        report.target("Program against Inductor's reduce-overhead", gain, TIMES, at_least=1)


def copy_bandwidth(settings, device):
    source = torch.ones(COPY_BYTES // 4, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * COPY_BYTES / timed({"copy": copy}, source, settings, QUEUED)["copy"]


def run_fusion(settings, report, device):
    bandwidth, entrants, gains, shares = copy_bandwidth(settings, device), settings.entrants(CONTENDERS), {}, {}
    cases = sorted(settings.cases(CASES), key=lambda case: -SIZES.index(case.partition("/")[2]))
    for case in cases:
        (function, make_inputs, _), shape = CASES[case]
        with torch.device(device):
            args = make_inputs(*shape)
        expected = function(*args)
        times = timed(prepare_calls(entrants, function, args), expected, settings, QUEUED)
        gains[case] = speedup(times, "fusewright", ["inductor"])
        if "/memory" in case and "fusewright" in times:
            shares[case] = sum(each.nbytes for each in tree_leaves((args, expected))) / times["fusewright"] / bandwidth
        cells = {"speed-up": show(gains[case], TIMES), "of copy bandwidth": show(shares.get(case), SHARE)}
        report.row(f"Fusion (copy: {bandwidth / 1e9:.0f} GB/s)", case, {**durations(times, entrants), **cells})
    report.compare("Fused pointwise ops and reductions", "Inductor", gains)
    report.mean_target("Fusion against Inductor", gains, at_least=1.1)
    report.worst_target("Share of copy bandwidth at large sizes", shares, SHARE, at_least=0.85)


def run_models(settings, report, device):
    entrants = settings.entrants(CONTENDERS)
    gains = {}
    for case in settings.cases(gpu_models.CASES):
        torch.compiler.reset()
        calls = gpu_models.checked_calls(case, entrants, device)
        waiting = {name: partial(finished, call, QUEUED_STEPS) for name, call in calls.items()}
        times = {name: seconds / QUEUED_STEPS for name, seconds in take_turns(waiting, settings, 1.5).items()}
        gains[case] = speedup(times, "fusewright", ["inductor"])
        cells = {**durations(times, entrants), "speed-up": show(gains[case], TIMES)}
        report.row("Models under bfloat16 autocast", case, cells)
    report.compare("Models under bfloat16 autocast", "Inductor", gains)
    report.mean_target("Models against Inductor", gains, at_least=1.1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="run the cases whose name has this")
    parser.add_argument("--rounds", type=positive, metavar="N", help="turns that each contender gets")
    parser.add_argument("--publish", action="store_true", help="store the results, and rewrite the docs' figures")
    arguments = parser.parse_args()
    if arguments.publish and publish.obstacle():
        parser.error(publish.obstacle())
    if not torch.cuda.is_available():
        sys.exit("Nothing was measured: PyTorch sees no GPU.")
    if "fusewright" not in torch.compiler.list_backends():  # a checkout that is not installed
        torch._dynamo.register_backend(backend, name="fusewright")
    commit = publish.checkout_commit()
    name = torch.cuda.get_device_name()
    conditions = f"PyTorch {torch.__version__}, Triton {version('triton')}"
    hardware = f"{name}, beside {describe_hardware()}"
    print(f"{hardware}\n{conditions}")
    settings = Settings(arguments.only, None, arguments.rounds)
    report = Report()
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            run_program(settings, report, "cuda")
            run_fusion(settings, report, "cuda")
            run_models(settings, report, "cuda")
    finally:
        print(f"\n{report.markdown()}")
    if arguments.publish:
        options = (f" --{option} {value}" for option in ("only", "rounds") if (value := getattr(arguments, option)))
        results = report.results("python -m benchmarks.gpu" + "".join(options), conditions)
        publish.store(name.lower().replace(" ", "-"), hardware, "gpu", results, commit)
        publish.write_docs()


if __name__ == "__main__":
    main()
