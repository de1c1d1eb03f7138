"""Time from `torch.compile` to the first result. Importing the backend counts; loading the model does not."""

import sys
import time

import torch

from benchmarks.compilers import compile_and_call
from benchmarks.harness import check_outputs
from benchmarks.probes.process import send
from benchmarks.tf32 import at_precision, errors_of
from benchmarks.zoo import MODELS


@torch.no_grad()
def main(contender, case, threads, precision="highest"):
    torch.set_num_threads(int(threads))
    model, args, _ = MODELS[case]()
    expected = model(*args)
    with at_precision(precision):
        start = time.perf_counter()
        _, outputs = compile_and_call(contender, model, args)
        seconds = time.perf_counter() - start
    if precision == "highest":
        check_outputs(contender, outputs, expected)
    else:
        error, of_tf32 = errors_of(outputs, model, args)
        assert error <= of_tf32, f"{contender} is further from eager than TF32 is"
    send(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
