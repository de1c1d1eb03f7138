"""Checks the cost model of `fusewright.cpu.gemm.costs` on this machine, and fits its prices.

    python tools/fit_costs.py --start 1000 --count 200        # about ten minutes, with nothing else running

For each seeded product or convolution, half of them under "high", it times the tuner's candidates and some other
schedules. The default and the winner are then timed again, so that luck in the first race does not count as a gain.
"""

import argparse
import math
import random
import statistics
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.cpu.gemm.candidates import candidates, schedules
from fusewright.cpu.gemm.costs import count_events, prices_for
from fusewright.ir.algebra.index import hint
from fusewright.llvm.target import host_target
from fusewright.runtime.timing import seconds_per_call
from fusewright.runtime.tuning import Schedules

WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 576, 640, 768, 1000, 1024, 1280, 1536, 2048, 2304, 3072, 4096)
CHANNELS = (16, 32, 64, 96, 128, 256, 512)
SIDES = (7, 10, 14, 20, 28, 40, 56, 112)
FEWEST_FLOPS = 3e7
MOST_FLOPS = 5e9
OTHER_SCHEDULES = 6


def product(kind, chance):
    """Draws a matrix product at random, and gives its name, its flops, and what to compile."""
    rows = int(10 * 800 ** chance.random())
    depth = chance.choice(WIDTHS)
    columns = chance.choice(WIDTHS)
    x = torch.empty(rows, depth)
    weight = torch.empty(columns, depth)
    upstream = torch.empty(rows, columns)
    program = {
        "frozen": (nn.Linear(depth, columns, device="cpu"), (x,)),
        "live": (F.linear, (x, weight)),
        "input gradient": (torch.mm, (upstream, weight)),
        "weight gradient": (torch.mm, (upstream.T, x)),
    }[kind]
    return f"linear {rows}x{depth}x{columns}", 2 * rows * depth * columns, program


def convolution(kind, chance):
    images = chance.choice([1, 1, 2, 8])
    channels = chance.choice(CHANNELS)
    filters = chance.choice(CHANNELS[1:])
    side = chance.choice(SIDES)
    window = chance.choice([3, 3, 3, 3, 5, 2])
    stride = chance.choice([1, 1, 2])
    layer = nn.Conv2d(channels, filters, window, stride, window // 2, bias=False)
    x = torch.empty(images, side, side, channels).movedim(-1, 1)
    weight = layer.weight.data
    result_side = (side + window // 2 * 2 - window) // stride + 1
    upstream = torch.empty(images, result_side, result_side, filters).movedim(-1, 1)

    def live(x, weight):
        return F.conv2d(x, weight, None, stride, window // 2)

    def weight_gradient(x, upstream):
        return nn.grad.conv2d_weight(x, weight.shape, upstream, stride, window // 2)

    program = {
        "frozen": (layer, (x,)),
        "live": (live, (x, weight)),
        "weight gradient": (weight_gradient, (x, upstream)),
    }
    name = f"convolution {images}x{channels}x{side}x{side} by {filters} of {window}x{window}, stride {stride}"
    return name, 2 * upstream.numel() * channels * window**2, program[kind]


KINDS = [
    *((product, kind) for kind in ("frozen", "frozen", "frozen", "live", "input gradient", "weight gradient")),
    *((convolution, kind) for kind in ("frozen", "frozen", "live", "weight gradient")),
]


def seeded_contraction(seed):
    make, kind = KINDS[seed % len(KINDS)]
    chance = random.Random(seed)
    flops = 0
    while not FEWEST_FLOPS < flops < MOST_FLOPS:
        name, flops, program = make(kind, chance)
    precision = chance.choice(["highest", "high"])
    torch.set_float32_matmul_precision(precision)
    found = []
    with mock.patch.object(Schedules, "tune", lambda _, contractions, *__: found.extend(contractions)):
        fusewright.compile(*program)
    return f"{name}, {kind}, {precision}", found[0]


def measure(seed):
    """The default's time over the tuner's, and the counts of events and the times of many schedules."""
    name, contraction = seeded_contraction(seed)
    target = host_target()
    threads = torch.get_num_threads()
    tuned = candidates(contraction, target)
    others = [each for each in schedules(contraction, tuned[0].tile, target) if each not in tuned]
    timed = tuned + random.Random(seed).sample(others, min(len(others), OTHER_SCHEDULES))
    times = seconds_per_call(contraction, timed, target, threads)
    winner = timed[times.index(min(times[: len(tuned)]))]
    gap = 1.0
    if winner != tuned[0]:
        races = (seconds_per_call(contraction, [tuned[0], winner], target, threads) for _ in range(3))
        gap = statistics.median(default / other for default, other in races)
    print(f"{gap:.2f}  {name}: {tuned[0]}" + (f"  ->  {winner}" if gap > 1.05 else ""), flush=True)
    # The model compares blockings of one tile.
    modelled = [
        (list(vars(count_events(contraction, each, target, hint)).values()), seconds)
        for each, seconds in zip(timed, times, strict=True)
        if each.tile == tuned[0].tile and hint(contraction.rows) > each.thin_rows
    ]
    return gap, [torch.tensor(each, dtype=torch.float64) for each in zip(*modelled, strict=True)]


def fitted_prices(samples):
    """Fits the cost model's prices to measured times.

    Only ratios within one contraction count, since the machine's speed drifts. Quick schedules count most.
    """
    start = vars(prices_for(host_target()))
    multiply_add, *rest = (torch.tensor([max(each, 0.1)], dtype=torch.float64) for each in start.values())
    logs = torch.cat(rest).log().requires_grad_()
    optimizer = torch.optim.Adam([logs], lr=0.03)
    for _ in range(300):
        optimizer.zero_grad()
        for counts, times in samples:
            errors = (counts @ torch.cat([multiply_add, logs.exp()]) / times).log()
            weights = (times.min() / times) ** 2
            errors = errors - (errors * weights).sum() / weights.sum()
            (F.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=0.04) * weights).sum().backward()
        optimizer.step()
    return dict(zip(start, [multiply_add.item(), *logs.exp().tolist()], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    with torch.no_grad():
        gaps, samples = zip(*map(measure, range(options.start, options.start + options.count)), strict=True)
    mean = math.exp(statistics.mean(map(math.log, gaps)))
    close = sum(each <= 1.05 for each in gaps)
    print(f"default over tuned: {mean:.3f}x, worst {max(gaps):.2f}x; {close} of {len(gaps)} within 5%")
    print(", ".join(f"{name}={price:.2g}" for name, price in fitted_prices(list(filter(None, samples))).items()))


if __name__ == "__main__":
    main()
