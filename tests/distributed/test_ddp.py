"""DistributedDataParallel over a compiled model and under one, with weights that fill several buckets."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fusewright
from fusewright.capture.dynamo import backend, warm

WIDTH = 520  # a square weight is a little over 1 MiB, so each has a bucket


class Stack(nn.Module):
    """Views, sizes, buffers and an update in place all cross the cuts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        first = self.layers[0](x)
        skipped, rows = first.T, x.shape[0]
        second = self.norm(self.layers[1](first.tanh()))
        scaled = second * 2
        third = self.layers[2](second.sin())
        return third + scaled.add_(skipped.T) / rows


class Branching(Stack):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(self.sometimes(x) if x.shape[0] > 4 else x)


class Selecting(Stack):
    """A size from data crosses the cuts."""

    def forward(self, x):
        x = x[x[:, 0] > 0]
        for layer in self.layers:
            x = layer(x).tanh()
        return x * self.norm.weight + self.norm.bias


def wrapped(model, order, compiling=None, **options):
    def compiled(module):
        return torch.compile(module, backend="fusewright", **(compiling or {}))

    def parallel(module):
        return DistributedDataParallel(module, bucket_cap_mb=1, **options)

    if order == "inside":
        return parallel(compiled(model))
    return compiled(parallel(model)) if order == "outside" else parallel(model)


def batch(rows):
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(10 * rows + dist.get_rank()))
    x[:2, 0] = 1
    return x


def train_beside_eager(make, order, compiling=None, rows=(4, 4, 4), **options):
    """The second step only accumulates."""
    theirs = copy.deepcopy(ours := make())
    models = wrapped(ours, order, compiling, **options), wrapped(theirs, "eager", **options)
    for step, count in enumerate(rows):
        results = []
        for model in models:
            with model.no_sync() if step == 1 else contextlib.nullcontext():
                results.append(model(batch(count)))
                results[-1].square().mean().backward()
        assert type(results[0]) is torch.Tensor
        assert_close(*results, atol=1e-4, rtol=1e-4)
        assert_close(*([weight.grad for weight in each.parameters()] for each in models))
        assert_close(*(list(each.buffers()) for each in models))
    return models


def check_cold_and_warm(order, dynamic, folder):
    counts = []
    with mock.patch.dict(os.environ, FUSEWRIGHT_CACHE_DIR=f"{folder}/{dist.get_rank()}"):
        for _ in range(2):
            torch.compiler.reset()
            warm._compiled_here.clear()
            with mock.patch.object(backend, "trace_functional", side_effect=backend.trace_functional) as trace:
                train_beside_eager(Stack, order, {"dynamic": dynamic}, rows=(4, 6, 7) if dynamic else (4, 4, 4))
            counts.append(trace.call_count)
    assert counts[0] >= 3 and counts[1] == 0, counts


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", ["inside", "outside"])
def test_gradients_are_eagers_cold_and_from_the_warm_cache(world, order, dynamic, tmp_path):
    world(2)(check_cold_and_warm, order, dynamic, tmp_path)


def check_unused_parameters(order):
    rows = (4, 4, 5) if dist.get_rank() else (5, 4, 4)
    ours, _ = train_beside_eager(Branching, order, rows=rows, find_unused_parameters=True)
    assert ours.module.never.weight.grad is None


@pytest.mark.parametrize("order", ["inside", "outside"])
def test_parameters_that_some_ranks_or_all_leave_unused(world, order):
    world(2)(check_unused_parameters, order)


def check_overlap(order):
    model, sent_after = wrapped(Stack(), order), []

    def send(state, bucket):
        sent_after.append(fusewright.stats()["calls"])
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, send)
    for _ in range(2):  # DDP orders its buckets after the first step
        sent_after.clear()
        model(batch(4)).sum().backward()
    # The compiled graphs that ran after the first bucket was on its way.
    assert fusewright.stats()["calls"] - sent_after[0] >= 2, sent_after


@pytest.mark.parametrize("order", ["inside", "outside"])
def test_a_bucket_is_sent_while_backward_goes_on(world, order):
    world(2)(check_overlap, order)


def check_evaluation(options):
    model = Stack().eval()
    parallel, before = wrapped(model, "outside", {"options": options}), fusewright.stats()["packed_weight_bytes"]
    with torch.no_grad():
        for _ in range(2):
            assert_close(parallel(batch(4)), model(batch(4)), atol=1e-4, rtol=1e-4)
            model.load_state_dict(Stack().state_dict())
    assert (fusewright.stats()["packed_weight_bytes"] > before) == bool(options)


@pytest.mark.parametrize("options", [{}, {"freeze": True}])
def test_evaluation(world, options):
    world(1)(check_evaluation, options)


def check_sizes_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        train_beside_eager(Selecting, "outside")


def test_a_size_from_data_crosses_buckets(world):
    world(1)(check_sizes_from_data)


class Indexing(Stack):
    """Dynamo gives the indexed tensor other strides than eager does."""

    def forward(self, x):
        picked = x[:, 0][torch.arange(12).view(3, 4).T % 4]
        for layer in self.layers:
            x = layer(x).tanh() * self.norm.weight + self.norm.bias
        return x[:, :3] + picked.mul_(2)


def check_other_strides(dynamic):
    train_beside_eager(Indexing, "outside", {"dynamic": dynamic})


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_whose_strides_were_traced_wrongly_crosses_buckets(world, dynamic):
    world(1)(check_other_strides, dynamic)
