"""Shows how the code generated for the benchmarks' programs differs between two commits: LLVM, Triton and host IR.

    python tools/diff_code.py main                  # against the working tree
    python tools/diff_code.py main~3 main --only fusion --stat

Each side runs in a process of its own, with its own `src/` and this checkout's programs. It uses only the public
interface, so it works across any move of modules. It ends with status 1 if anything differs.
`FUSEWRIGHT_TARGET` selects another instruction set that the machine has.
"""

import argparse
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GPU = "cuda:sm_90"
# The other files of a dump are stages on the way to these.
COMPARED = ("k*.ll", "k*.s", "k*.py", "host_ir.txt")
# One more instruction would renumber all that follow it. The assembly still shows a change of operands.
SERIAL_NUMBER = re.compile(r"(%[vs]|\b(?:then|done|loop|dead))\d+")


def programs():
    """For each name, a function that compiles a program and calls it."""
    import torch
    from torch import nn

    import fusewright
    from benchmarks import fusion_programs, small_programs, trainers, zoo
    from benchmarks.suites import attention, matmul

    def backend(make, **settings):
        function, args = make()
        torch.compile(function, backend="fusewright", **{"dynamic": False, **settings})(*args)

    def for_gpu(make):
        function, args = make()
        fusewright.explain(function, *args, target=GPU)

    def served(make):
        model, args, dynamic_shapes = make()
        fusewright.compile(model, args, dynamic_shapes=dynamic_shapes)

    def fused(program, shape):
        return program.function, program.make_inputs(*shape)

    def layer(rows, depth, columns):
        return matmul.Layers(1, depth, columns), [torch.randn(rows, depth)]

    def attending(function):
        return function, [torch.randn(1, attention.HEADS, attention.TOKENS, attention.HEAD_WIDTH) for _ in range(3)]

    @torch.enable_grad()
    def differentiated(function, *shapes):
        args = (torch.randn(shape, requires_grad=True) for shape in shapes)
        torch.compile(function, backend="fusewright", dynamic=False)(*args).sum().backward()

    def train(task):
        trainer = trainers.Trainer("fusewright", trainers.TASKS[task])
        for _ in range(trainers.STEPS_TO_COMPILE):
            trainer.step()

    def quantised(name, layers, shape, is_dynamic):
        rows = ({0: torch.export.Dim("rows", min=1)},) if is_dynamic else None
        fusewright.compile(layers().eval(), (torch.randn(shape),), dynamic_shapes=rows, quantize=name)

    def linears():
        return nn.Sequential(nn.LayerNorm(200), nn.Linear(200, 256), nn.GELU(), nn.Linear(256, 75))

    def convolutions():
        return nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, 70, 1))

    class Decoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(-99, 99, (96, 128), dtype=torch.int8))
            self.register_buffer("scales", torch.rand(96, 1))

        def forward(self, x):
            return x @ (self.codes * self.scales).T

    def integers():
        a, b = (torch.randint(-99, 99, (rows, 128), dtype=torch.int8) for rows in (50, 96))
        return lambda a, b: torch._int_mm(a, b.T), [a, b]

    def widened():
        return lambda a, b: a @ b.float().T, [torch.randn(50, 128), torch.randn(96, 128).half()]

    bind = functools.partial
    found = {}
    for program in fusion_programs.PROGRAMS:
        name = f"fusion-{program.function.__name__}"
        for size, shape in zip(fusion_programs.SIZES, program.shapes, strict=True):
            found[f"{name}-{size}"] = bind(backend, bind(fused, program, shape))
        found[f"{name}-dynamic"] = bind(backend, bind(fused, program, program.shapes[1]), dynamic=True)
        found[f"{name}-gpu"] = bind(for_gpu, bind(fused, program, program.shapes[1]))
    for name, shape in matmul.CASES.items():
        found[f"matmul-{name}"] = bind(backend, bind(layer, *shape))
        found[f"matmul-{name}-frozen"] = bind(backend, bind(layer, *shape), options={"freeze": True})
    for name, (function, _) in attention.CASES.items():
        found[f"attention-{name}"] = bind(backend, bind(attending, function))
    # Quick stand-ins for the kinds of kernel that only the whole models have.
    found["layer-attention"] = bind(differentiated, attention.causal_attention, *[(2, 3, 150, 40)] * 3)
    found["layer-convolution"] = bind(differentiated, torch.conv2d, (2, 20, 17, 17), (40, 20, 3, 3))
    found["layer-product"] = bind(differentiated, torch.mm, (300, 500), (500, 400))
    found["layer-dynamic"] = bind(backend, lambda: (torch.mm, [torch.randn(5, 70), torch.randn(70, 90)]), dynamic=True)
    for name in ("int8", "int4", "bfloat16"):
        found[f"narrow-{name}-row"] = bind(quantised, name, linears, (1, 200), False)
        found[f"narrow-{name}-dynamic"] = bind(quantised, name, linears, (50, 200), True)
        found[f"narrow-{name}-convolution"] = bind(quantised, name, convolutions, (1, 64, 14, 14), False)
    found["narrow-decoded"] = bind(served, lambda: (Decoded(), (torch.randn(50, 128),), None))
    found["narrow-integers"] = bind(backend, integers)
    found["narrow-widened"] = bind(backend, widened)
    for name, make in (small_programs.SMALL_PROGRAMS | zoo.MODELS).items():
        found[f"serving-{name}"] = bind(served, make)
    return found | {f"training-{task}": bind(train, task) for task in trainers.TASKS}


def dump(source, only, folder):
    """Writes `folder/PROGRAM/GRAPH/FILE` with the package under `source`."""
    sys.path[:0] = str(source), str(ROOT)
    import torch

    for name, run in programs().items():
        if any(part in name for part in only):
            with tempfile.TemporaryDirectory() as raw, torch.no_grad():
                os.environ["FUSEWRIGHT_DUMP_DIR"] = raw
                torch.compiler.reset()
                torch.manual_seed(0)
                run()
                graphs = sorted(Path(raw).iterdir(), key=lambda graph: int(graph.name.rpartition("graph")[2]))
                for number, graph in enumerate(graphs):
                    kept = folder / name / f"graph{number}"
                    kept.mkdir(parents=True)
                    for file in (file for pattern in COMPARED for file in graph.glob(pattern)):
                        (kept / file.name).write_text(SERIAL_NUMBER.sub(r"\1", file.read_text()))


def source_of(commit, folder):
    if commit is None:
        return ROOT / "src"
    with tempfile.TemporaryFile() as packed:
        subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=packed, check=True)
        packed.seek(0)
        with tarfile.open(fileobj=packed) as archive:
            archive.extractall(folder, filter="data")
    return folder / "src"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; default: the working tree")
    parser.add_argument("--only", nargs="+", default=[""], metavar="SUBSTRING", help="programs whose name has one")
    parser.add_argument("--stat", action="store_true", help="list the files that differ, and not their lines")
    options = parser.parse_args()
    os.environ["PYTHONHASHSEED"] = "0"
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for side, commit in (("old", options.old), ("new", options.new)):
            arguments = source_of(commit, work / f"{side}-source"), options.only, work / side
            process = multiprocessing.get_context("spawn").Process(target=dump, args=arguments)
            process.start()
            process.join()
            if process.exitcode or not (work / side).exists():
                parser.error(f"the {side} side {'failed' if process.exitcode else 'has no such program'}")
        style = ["--stat=160"] if options.stat else []
        status = subprocess.run(["git", "--no-pager", "diff", "--no-index", *style, "old", "new"], cwd=work).returncode
        files = sum(each.is_file() for each in (work / "new").rglob("*"))
        print(f"{'Differences' if status else 'No differences'} in {files} files", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
