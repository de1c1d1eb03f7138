"""PyTorch's own collectives in compiled graphs, on real processes."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from helpers import compilation_of
from ranks import compiled
from torch.testing import assert_close

import fusewright
from fusewright import loader
from fusewright.host.ir import CallAten, Start
from fusewright.runtime import arenas

raw = torch.ops._c10d_functional


def name():
    return dist.group.WORLD.group_name


def every_kind(x, y):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    uneven = raw.all_to_all_single(x[: sum(range(ranks + 1))] + 1, [rank + 1] * ranks, [*range(1, ranks + 1)], name())
    started = [
        raw.all_reduce(x.sin(), "sum", name()),
        raw.all_reduce(x.t(), "max", name()),
        raw.all_reduce(y.sum(), "sum", name()),
        raw.all_gather_into_tensor(x[1:] * 2, ranks, name()),
        raw.all_gather_into_tensor(y, ranks, name()),
        raw.reduce_scatter_tensor(x.cos(), "sum", ranks, name()),
        raw.broadcast(y * 3, 1, name()),
        *raw.all_reduce_coalesced([x + 2, x * x], "sum", name()),
        *raw.all_gather_into_tensor_coalesced([x, x[0]], ranks, name()),
        *raw.reduce_scatter_tensor_coalesced([x, x[:3]], "min", ranks, name()),
        uneven,
    ]
    results = [raw.wait_tensor(each) for each in reversed(started)]
    return (*results[::2], *(each * 2 for each in results[1::2]))


def own_inputs():
    torch.manual_seed(dist.get_rank())
    return torch.randn(6, 5), torch.randint(9, (4,))


def check_every_kind():
    inputs = own_inputs()
    compilation = compilation_of(every_kind, *inputs)
    kinds = [type(each) for each in compilation.host.instructions]
    assert kinds.count(Start) == 11 and CallAten not in kinds and not compilation.fallbacks
    wanted = every_kind(*inputs)
    for run in (loader.interpreter(compilation), loader.load(compilation, trusts_layouts=False)):
        assert_close(run([*inputs]), wanted)
        with torch.inference_mode():
            assert_close(run([*inputs]), wanted)
        assert_close(run([*inputs]) if dist.get_rank() else every_kind(*inputs), wanted)
    assert fusewright.stats()["arena_bytes_in_use"] == 0


def test_both_runtimes_equal_eager_and_can_talk_to_it(world):
    world(3)(check_every_kind)


def check_waiting_for_several():
    def step(x):
        totals = raw.wait_tensors(raw.all_reduce_coalesced([x + 2, x * x], "sum", name()))
        return totals[0] * totals[1], totals[0]

    x, _ = own_inputs()
    compilation = compilation_of(step, x)
    assert not any(isinstance(each, CallAten) for each in compilation.host.instructions)
    assert_close(loader.load(compilation, trusts_layouts=False)([x]), step(x))


@pytest.mark.skipif(not hasattr(raw, "wait_tensors"), reason="this PyTorch waits for one tensor at a time")
def test_one_wait_for_several_tensors(world):
    world(2)(check_waiting_for_several)


def check_mutation_and_gradients():
    def step(x, weight, total):
        gathered = raw.wait_tensor(raw.all_gather_into_tensor(x, 2, name()))
        x.mul_(2)
        dist.all_reduce(total)
        return functional.all_reduce((gathered @ weight).tanh(), "sum", dist.group.WORLD) * 1

    fast = compiled(step, dynamic=True)
    for rows in (6, 3):
        outcomes = []
        for run in (step, fast):
            x, total = own_inputs()
            x, weight = x[:rows].clone(), torch.randn(5, 7, requires_grad=True)
            result = run(x, weight, total)
            outcomes.append([result, x, total, *torch.autograd.grad(result.square().sum(), weight)])
        assert_close(*outcomes)


def test_with_mutation_gradients_and_dynamic_sizes(world):
    world(2)(check_mutation_and_gradients)


def check_error_in_flight(is_native):
    def fails_in_flight(x, index):
        total = raw.all_reduce(x.sin(), "sum", name())
        return (raw.wait_tensor(total) + x[index].sum(0).max(),)

    x, good, bad = torch.ones(6, 5), torch.tensor([1, 2]), torch.tensor([1, 9])
    compilation = compilation_of(fails_in_flight, x, good)
    run = loader.load(compilation, trusts_layouts=False) if is_native else loader.interpreter(compilation)
    fusewright.empty_cache()
    wanted = fails_in_flight(x, good)
    if dist.get_rank() == 0:
        with pytest.raises(IndexError):
            run([x, bad])
        assert not arenas.idle
    else:
        assert_close(run([x, good]), wanted)
    assert_close(run([x, good]), wanted)
    assert len(arenas.idle) == 1


@pytest.mark.parametrize("is_native", [False, True])
def test_an_error_does_not_hand_on_an_arena_that_a_collective_is_using(world, is_native):
    world(2)(check_error_in_flight, is_native)
