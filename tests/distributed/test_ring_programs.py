"""What is compiled for one rank of a large world, whose other ranks are fake."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
from helpers import compilation_of
from torch.testing._internal.distributed.fake_pg import FakeStore

import fusewright
from fusewright.distributed import ring_attention
from fusewright.host.ir import For
from fusewright.host.printer import instruction_text


@contextlib.contextmanager
def as_rank(rank, ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def causal(q, k, v):
    return ring_attention(q, k, v, is_causal=True)


def training_step(*inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(causal(*inputs).square().sum(), inputs)


def unrolled(block):
    return [step for each in block for step in (unrolled(each.body) * each.count if isinstance(each, For) else [each])]


def shards(length=32):
    return [torch.randn(1, 2, length, 16) for _ in range(3)]


def test_code_and_memory_do_not_grow_with_the_world():
    hosts = {}
    for ranks in (8, 512):
        with as_rank(ranks // 2, ranks):
            compilation = compilation_of(training_step, *shards())
        assert not compilation.fallbacks
        hosts[ranks] = compilation.host
    assert len([*hosts[8].walk()]) == len([*hosts[512].walk()])
    assert hosts[8].arena_bytes == hosts[512].arena_bytes
    assert [each.count for each in hosts[512].walk() if isinstance(each, For)] == [2, 256, 254] * 2
    steps = "".join(instruction_text(each)[0] for each in unrolled(hosts[8].instructions))
    outline = re.sub("[^SLW]", "", steps)
    # In each of two passes, only the last exchange of backward may have nothing to hide behind.
    assert outline.count("S") == outline.count("W") == 2 * (7 + 7 + 8) and outline.count("SW") <= 2


def test_only_some_heads_are_in_transit_at_once():
    shard = torch.empty(1, 8, 2048, 64)
    with as_rank(1, 4):
        compilation = compilation_of(training_step, shard, shard.clone(), shard.clone())
    # The result and its gradient are in the arena too.
    assert compilation.host.arena_bytes < (2 + 6.5) * shard.nbytes


def test_backward_keeps_only_this_rank_s_tensors():
    saved = []
    inputs = [x.requires_grad_() for x in shards()]
    with as_rank(0, 4), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        torch.compile(causal, backend="fusewright", fullgraph=True)(*inputs)
    assert sorted(saved) == [1, 2 * 32, *[2 * 32 * 16] * 4]


def test_reports_and_dumps_show_the_exchange_and_the_rank(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path / "dumps"))
    with as_rank(2, 4):
        report = fusewright.explain(causal, *shards())
    assert not report.fallbacks and re.search(r"For iteration < 2:.*Start .*Launch .*Wait ", report.host_ir, re.DOTALL)
    assert {folder.name.split("-")[0] for folder in (tmp_path / "dumps").iterdir()} == {"rank2"}
    (timeline,) = report._timelines
    assert {step.text.split()[0] for step in timeline.steps} == {"CallAten", "Launch", "Start", "Wait"}
    report.to_html(tmp_path / "report.html")
    assert "Wait collective0" in (tmp_path / "report.html").read_text()


def test_a_graph_refuses_a_group_of_another_size():
    fast = torch.compile(
        lambda x, name: torch.ops.fusewright.sharded_attention(x, x, x, name, False, None, "head_tail", "ring")[0],
        backend="fusewright",
    )
    with as_rank(0, 1):
        fast(shards()[0], dist.group.WORLD.group_name)
    with as_rank(0, 2), pytest.raises(fusewright.FusewrightError, match="compiled for rank 0 of 1 runs on rank 0 of 2"):
        fast(shards()[0], dist.group.WORLD.group_name)
