"""Time from `torch.compile` to the first result. Importing the backend counts; loading the model does not."""

import sys
import time

import torch

from benchmarks.compilers import compile_and_call
from benchmarks.harness import check_outputs
from benchmarks.probes.process import send
from benchmarks.zoo import MODELS


@torch.no_grad()
def main(contender, case, threads):
    torch.set_num_threads(int(threads))
    model, args, _ = MODELS[case]()
    expected = model(*args)
    start = time.perf_counter()
    _, outputs = compile_and_call(contender, model, args)
    seconds = time.perf_counter() - start
    check_outputs(contender, outputs, expected)
    send(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
