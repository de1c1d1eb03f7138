"""Winograd F(2x2, 3x3), written in PyTorch and compiled, against the direct convolution that Fusewright uses."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.compilers import compile_and_call
from benchmarks.harness import race
from benchmarks.report import TIMES, durations, show

CONTENDERS = ("direct", "winograd")
SECONDS_PER_CASE = 1
# ResNet-50's 3x3 layers: channels and image size.
CASES = {
    f"c{channels}-{size}x{size}": (channels, size) for channels, size in [(64, 56), (128, 28), (256, 14), (512, 7)]
}
FILTER_TRANSFORM = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


def _spread(d):
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _gather(m):
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _both_ways(transform, grid):
    return [transform(line) for line in zip(*map(transform, zip(*grid, strict=True)), strict=True)]


class Winograd(nn.Module):
    def __init__(self, weight):
        super().__init__()
        filters = torch.einsum("ai,ocij,bj->abco", FILTER_TRANSFORM, weight, FILTER_TRANSFORM)
        self.filters = nn.Parameter(filters.flatten(0, 1).contiguous())

    def forward(self, x):
        batch, channels, size, _ = x.shape
        tiles, after = (size + 1) // 2, 1 + size % 2
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, after, 1, after))
        taps = [[padded[:, i : i + 2 * tiles - 1 : 2, j : j + 2 * tiles - 1 : 2] for j in range(4)] for i in range(4)]
        spread = torch.stack([each for line in _both_ways(_spread, taps) for each in line]).view(16, -1, channels)
        products = torch.bmm(spread, self.filters).view(4, 4, batch, tiles, tiles, -1)
        pixels = _both_ways(_gather, [list(line) for line in products])
        image = torch.stack([torch.stack(line, 3) for line in pixels], 2).reshape(batch, 2 * tiles, 2 * tiles, -1)
        return image[:, :size, :size].permute(0, 3, 1, 2)


def run(settings, report):
    if settings.entrants(CONTENDERS) != list(CONTENDERS):
        return
    for case in settings.cases(CASES):
        channels, size = CASES[case]
        direct = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        x = torch.randn(1, channels, size, size).to(memory_format=torch.channels_last)
        torch.compiler.reset()
        modules = {"direct": direct, "winograd": Winograd(direct.weight)}
        compiled = {name: compile_and_call("fusewright-freeze", module, (x,))[0] for name, module in modules.items()}
        calls = {name: lambda each=each, x=x: each(x) for name, each in compiled.items()}
        times = race(calls, direct(x), settings, SECONDS_PER_CASE)
        x[0, 0, 3, 3] = torch.inf
        nans = {f"NaNs from one infinity, {name}": str(int(call().isnan().sum())) for name, call in calls.items()}
        speed = {"speed-up": show(times["direct"] / times["winograd"], TIMES)}
        report.row("Winograd", case, {**durations(times, CONTENDERS), **speed, **nans})
