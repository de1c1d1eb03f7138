"""One rank of a measurement of context parallelism, on one thread. Real ranks meet over loopback."""

import contextlib
import gc
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import fusewright
from benchmarks.harness import check_outputs
from benchmarks.probes.process import receive, send, start_probe
from examples.train_long_context import Llama, batch
from fusewright.distributed import context_parallel, shard_sequence

HEADS, HEAD_WIDTH = 8, 64
CASES = ("attention, forward", "attention, forward and backward", "Llama, forward and backward")


def on_ranks(measurement, ranks, *arguments, environment=None):
    """Every rank's answer."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            place = rank, ranks, f"{folder}/store"
            processes.append(
                stack.enter_context(start_probe("ranks", measurement, *place, *arguments, environment=environment))
            )
            stack.callback(processes[-1].kill)
        return [receive(process) for process in processes]


def _attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def _step(case, tokens, is_sharded, is_compiled=True):
    """A function that runs the case once and returns its results, or for a model, nothing."""
    torch.manual_seed(0)
    context = context_parallel if is_sharded else contextlib.nullcontext
    is_model = case.startswith("Llama")
    whole = batch(0, tokens) if is_model else [torch.randn(1, HEADS, tokens, HEAD_WIDTH) for _ in range(4)]
    inputs = [shard_sequence(x, -1 if is_model else 2) if is_sharded else x for x in whole]
    function = model = Llama() if is_model else _attention
    if is_compiled:
        function = torch.compile(model, backend="fusewright", fullgraph=True, dynamic=False)

    def train_model():
        with context():
            torch.autograd.grad(function(*inputs), list(model.parameters()))

    def attend():
        operands = [x.detach().requires_grad_(case.endswith("backward")) for x in inputs[:3]]
        with context():
            result = function(*operands)
        return [result, *torch.autograd.grad(result, operands, inputs[3])] if result.requires_grad else [result]

    return train_model if is_model else attend


def _seconds(step):
    """Until the slowest rank is done."""
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
    return seconds.item()


def scaling(case, tokens, rounds):
    whole, sharded = (_step(case, int(tokens), is_sharded) for is_sharded in (False, True))
    whole()
    if (results := sharded()) is not None:
        expected = _step(case, int(tokens), False, is_compiled=False)()
        check_outputs("fusewright", results, [shard_sequence(x, 2) for x in expected])
    turns = {"alone": whole if dist.get_rank() == 0 else lambda: None, "independent": whole, "sharded": sharded}
    with torch.compiler.set_stance("fail_on_recompile"):
        times = [{name: _seconds(step) for name, step in turns.items()} for _ in range(int(rounds))]
    return {name: median(each[name] for each in times) for name in turns}


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def memory(case, tokens):
    """How far resident memory rises above the weights and inputs, in two steps that start with empty pools."""
    step = _step(case, int(tokens), dist.get_world_size() > 1)
    step()
    gc.collect()
    fusewright.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    step()
    step()
    return _status_bytes("VmHWM") - before


def compile_time(rank, ranks, tokens):
    """The time to compile forward and backward: the first step less the second. Its peers are fake."""
    dist.init_process_group("fake", store=FakeStore(), rank=int(rank), world_size=int(ranks))
    torch.compile(lambda x: x.sin(), backend="fusewright")(torch.ones(2, requires_grad=True))  # imports do not count
    step = _step(CASES[-1], int(tokens) * int(ranks), True)
    return _seconds(step) - _seconds(step)


def main(measurement, *arguments):
    torch.set_num_threads(1)
    if measurement == "compile_time":
        send(compile_time(*arguments))
    else:
        rank, ranks, store, *rest = arguments
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(ranks))
        answer = {"scaling": scaling, "memory": memory}[measurement](*rest)
        dist.barrier()
        send(answer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
