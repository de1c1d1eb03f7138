"""Time from `Generator.load` to the first token of a short prompt. Importing the packages does not count."""

import sys
import time

import torch

from benchmarks.probes.process import send
from fusewright.generation import Generator


def main(path, threads):
    torch.set_num_threads(int(threads))
    start = time.perf_counter()
    Generator.load(path).generate(torch.arange(1000, 1016)[None], max_new_tokens=1)
    send(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
