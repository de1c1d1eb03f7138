"""The peak resident memory of training steps, beyond the weights, the optimizer's state and the compiler."""

import ctypes
import gc
import sys
from pathlib import Path

import torch

import fusewright
from benchmarks.probes.process import send
from benchmarks.probes.server import peak_resident_bytes, resident_bytes
from benchmarks.trainers import STEPS_TO_COMPILE, TASKS, Trainer

STEPS = 4


def main(contender, task, threads):
    torch.set_num_threads(int(threads))
    trainer = Trainer(contender, TASKS[task])
    for _ in range(STEPS_TO_COMPILE):
        trainer.step()
    # Whatever a pool or the allocator kept from those steps must count again.
    trainer.model.zero_grad()
    gc.collect()
    fusewright.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = resident_bytes()
    for _ in range(STEPS):
        trainer.step()
    send(peak_resident_bytes() - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
