"""Time from a checkpoint to a `Generator`. Importing the packages does not count."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.probes.process import send
from fusewright.generation import Generator


def main(checkpoint, dtype, quantize, archive, threads):
    torch.set_num_threads(int(threads))
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, dtype))
    start = time.perf_counter()
    generator = Generator.compile(model, quantize=quantize)
    seconds = time.perf_counter() - start
    generator.generate(torch.arange(1000, 1016)[None], max_new_tokens=1)
    generator.save(archive)
    send(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
