import random

import pytest
import torch

import fusewright

LARGE = 3, 4, 64, 32


def index_copy(cache, k, at):
    cache.index_copy_(2, at, k)
    return cache.sum(2)


def index_put(cache, k, at):
    cache[:, :, at] = k
    return torch.nn.functional.scaled_dot_product_attention(k, cache, cache)


def select(cache, k, _):
    cache[:, :, 5] = k[:, :, 0] * 2
    return k @ cache.mT


def nested_slices(cache, k, _):
    cache[1, :, 3:7:2] += k[0]
    cache[0, 1] = cache[2, 3]


def layer_by_layer(cache, k, at):
    for layer in range(3):
        cache[layer].index_copy_(1, at, k[layer])
        k = k + cache[layer].mean(1, keepdim=True)
    return k


def through_a_reshape(cache, k, at):
    cache.view(-1, 32).index_add_(0, at, k[0, 0])


def whole(cache, k, _):
    cache.mul_(0.5).add_(k[:, :, :1])
    return k @ cache.mT


def run_both(fn, *args, **options):
    copies = [each.clone() for each in args]
    got, wanted = torch.compile(fn, backend="fusewright", **options)(*args), fn(*copies)
    torch.testing.assert_close((got, args), (wanted, tuple(copies)))


@pytest.mark.parametrize("fn", [index_copy, index_put, select, nested_slices, layer_by_layer, through_a_reshape, whole])
def test_an_update_costs_no_copy(fn):
    cache, k, at = torch.randn(LARGE), torch.randn(3, 4, 2, 32), torch.tensor([9, 2])
    run_both(fn, cache, k, at)
    report = fusewright.explain(fn, cache, k, at)
    assert not report.fallbacks
    assert report.arena_bytes < cache.nbytes // 8
    if fn is not whole:
        # No loop that writes may run over as much as one layer of the cache.
        assert not any(
            f"< {size}:" in each.source for each in report.kernels for size in (cache.numel(), cache[0].numel())
        )


def test_old_values_are_kept_for_those_who_need_them():
    def fn(x, at):
        before = x.clone()
        x.index_fill_(0, at, 7)
        middle = x * 1
        x[1:] = x[:-1].clone()
        return before @ x, middle, x.index_add(0, at, before[:2])

    run_both(fn, torch.randn(6, 6), torch.tensor([4, 0]))


STATEMENTS = [
    "{a}.index_add_({d}, i, {b}.narrow({d}, 1, 3).clone())",
    "{a}[i] = {b}[0] * 2",
    "{a}[{n}] = {b}[:, {n}] + 1",
    "{a}[:, 1:4] = {b}[:, 2:5].clone()",
    "{a}[{n}, ::2] -= 1",
    "{a}[1:].index_fill_(1, i, {n})",
    "{a}.t()[{n}].index_add_(0, i, {b}[0, :3].clone())",
    "{a}.mul_({b}.sum({d}).sign())",
    "{a}.copy_({b}.t().clone())",
    "{a}.copy_({b}.cumsum({d}) % 5)",
    "results.append({a} @ {b})",
    "results.append({a} + 1)",
    "results.append({a}.amax({d}))",
    "z = {b}.clone()",
    "z = {b}.index_fill({d}, i, 3)",
]


@pytest.mark.parametrize("seed", range(8))
def test_random_sequences_of_mutations(seed):
    rng = random.Random(seed)
    lines = [
        rng.choice(STATEMENTS).format(a=rng.choice("xxyz"), b=rng.choice("xyz"), d=rng.randrange(2), n=rng.randrange(6))
        for _ in range(8)
    ]
    scope = {}
    exec("\n    ".join(["def fn(x, y, i):", "z, results = x + y, []", *lines, "return z.sum(0), results"]), scope)
    x, y = torch.randint(-3, 4, (2, 6, 6)).double()
    run_both(scope["fn"], x.clone(), y.t().clone(), torch.tensor([2, 0, 2]), dynamic=seed % 4 == 3)
