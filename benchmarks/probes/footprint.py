"""Memory that compiled graphs hold, alive and once dropped. The pipeline is driven without Dynamo."""

import ctypes
import gc
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from benchmarks.probes.process import send
from benchmarks.probes.server import resident_bytes
from fusewright import loader, pipeline
from fusewright.llvm.target import host_target


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


def usage():
    """Resident bytes, and those in use on glibc's heap, which shows a leak long before they do."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _MallocInfo
    heap = libc.mallinfo2()
    return {"resident": resident_bytes(), "heap": heap.uordblks + heap.hblkhd, "code": fusewright.stats()["code_bytes"]}


def distinct_graphs():
    """Two kernels round an ATen call, with another constant each time so that no code is shared."""
    x = torch.randn(8, 64)
    module = make_fx(lambda x: ((x + 1.0).softmax(-1).sort().values * 2,), tracing_mode="fake")(x)
    (addition,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    while True:
        addition.update_arg(1, addition.args[1] + 1)
        compiled = loader.load(pipeline.compile_graph(module, host_target()), trusts_layouts=False)
        compiled([x])
        yield compiled


def growth_per_graph(graphs, count, keep):
    before, kept = usage(), []
    for _ in range(count):
        kept.append(next(graphs))
        if not keep:
            kept.clear()
    return {kind: (after - before[kind]) / count for kind, after in usage().items()}


def main(cycles, live):
    """Counts should be multiples of 32, so that each measurement sees whole generations of linkers."""
    graphs = distinct_graphs()
    growth_per_graph(graphs, cycles // 2, keep=False)
    send({"dropped": growth_per_graph(graphs, cycles, keep=False), "live": growth_per_graph(graphs, live, keep=True)})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
