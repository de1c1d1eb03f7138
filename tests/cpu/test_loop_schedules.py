"""The shapes of loop nests that once were cliffs, and their answers."""

import re

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import check

import fusewright


def loops(report):
    return "\n".join(line for kernel in report.kernels for line in kernel.source.splitlines() if line.startswith(";"))


def dynamic(fn, *shape):
    return fusewright.compile(
        fn, torch.randn(shape), dynamic_shapes=(dict.fromkeys(range(len(shape)), torch.export.Dim.AUTO),)
    )


def test_no_parallel_loop_lies_inside_a_serial_one():
    def fn(x):
        return F.pad(x, (1, 1, 1, 1, 1, 1)).exp()

    x = torch.randn(3, 25, 25, 25)
    check(fn, x)
    assert {*re.findall(r"^;( +)parallel", loops(fusewright.explain(fn, x)), re.MULTILINE)} == {"   "}


def test_short_rows_are_joined_where_a_cut_allows():
    def fn(x, y):
        return torch.cat([x, y[:1], y]), x.roll(1, 0)

    args = torch.randn(50_001, 3), torch.randn(40_000, 3)
    check(fn, *args)
    assert not re.search(r"\b3\*i", loops(fusewright.explain(fn, *args)))


@pytest.mark.parametrize(
    "fn",
    [lambda x: F.avg_pool2d(x, 5, 2, 2, ceil_mode=True), lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True)],
    ids=["average", "maximum"],
)
def test_large_padded_windows_read_a_padded_copy(fn):
    check(fn, x := torch.randn(2, 3, 20, 38))
    assert not re.search(r"(sum|max)= where\([^\n]*min\(max", loops(fusewright.explain(fn, x)))


@pytest.mark.parametrize(("window", "stride", "dilation"), [(4, 4, 1), (5, 2, 1), (3, 4, 2), (4, 3, 2), (2, 3, 1)])
def test_fold_visits_only_the_patches_that_cover_a_pixel(window, stride, dilation):
    settings = {"kernel_size": window, "stride": stride, "dilation": dilation, "padding": 1}
    patches = torch.randn_like(F.unfold(torch.zeros(2, 3, 18, 23), **settings))
    check(lambda patches: F.fold(patches, (18, 23), **settings), patches)


def test_a_tiny_example_gets_the_schedule_of_a_large_one():
    def shape_of(program):
        return re.sub(r"\bs\d+", "s", loops(program.report))

    assert shape_of(dynamic(lambda x: x.sum(1), 2, 3)) == shape_of(dynamic(lambda x: x.sum(1), 500, 600))


def test_an_example_with_short_rows_keeps_a_variant_for_them():
    def fn(x):
        return x.softmax(1) * x.amax(1, keepdim=True)

    program = dynamic(fn, 4000, 3)
    assert loops(program.report).count(";   if ") == 2
    for shape in [(4000, 3), (5, 7), (5, 8), (300, 1000), (2, 2)]:
        torch.testing.assert_close(program(x := torch.randn(shape)), fn(x))


def test_a_dynamic_total_is_shared_among_threads():
    program = dynamic(lambda x: x.sum(), 5)
    assert "parallel" in loops(program.report)
    for length in (2, 100_003):
        assert program(torch.ones(length)) == length


@pytest.mark.parametrize(("shape", "groups"), [((2, 320, 24, 24), 32), ((1, 128, 40, 40), 32), ((3, 6, 5, 7), 2)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_group_norm_with_channels_last_reads_whole_pixels(shape, groups, offset):
    def fn(x, weight, bias):
        return torch.native_group_norm(x, weight, bias, *shape[:2], shape[2] * shape[3], groups, 1e-5)

    x = (torch.randn(shape) + torch.randn(shape[1], 1, 1) + offset).contiguous(memory_format=torch.channels_last)
    args = x, torch.randn(shape[1]), torch.randn(shape[1])
    check(fn, *args)
    if shape[1] > 16:
        last_loop = re.findall(r"vector<\d+> for i\d+ < (\d+)", loops(fusewright.explain(fn, *args)))[-1]
        assert int(last_loop) == shape[1]


def test_constant_groups_with_channels_last_become_zeros():
    x = torch.tensor([0.1, 1e6 + 0.3, -7.7]).repeat_interleave(5).expand(2, 9, 11, 15).contiguous().movedim(-1, 1)
    assert not fusewright.compile(lambda x: F.group_norm(x, 3), x)(x).any()


def test_a_depthwise_convolution_is_transposed_once_and_not_for_each_tap():
    def fn(x, weight):
        return F.conv2d(x, weight, padding=1, groups=48).contiguous()

    args = torch.randn(1, 48, 20, 40).contiguous(memory_format=torch.channels_last), torch.randn(48, 1, 3, 3)
    check(fn, *args)
    assert max(kernel.source.count("= transpose(") for kernel in fusewright.explain(fn, *args).kernels) == 1


def test_a_large_transposition_keeps_its_tiles_when_it_is_reduced():
    def fn(x, weight):
        return F.instance_norm(F.conv2d(x, weight).contiguous().view(1, 64, -1))

    args = torch.randn(2, 32, 64, 48).contiguous(memory_format=torch.channels_last), torch.randn(32, 32, 1, 1)
    check(fn, *args)
    assert "= transpose(" in loops(fusewright.explain(fn, *args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize(("channels", "width"), [(3, 75), (3, 32), (2, 41), (4, 19)])
def test_a_few_planes_are_interleaved_without_a_scatter(dtype, channels, width):
    def with_channels_last(x):
        return torch.nn.functional.pad(x, (1, 2, 0, 1)).permute(0, 2, 3, 1).contiguous()

    x = torch.randint(0, 3, (2, channels, 9, width)).to(dtype)
    assert torch.equal(torch.compile(with_channels_last, backend="fusewright", dynamic=False)(x), with_channels_last(x))
    if channels == 3:
        assert not any("scatter" in each.source for each in fusewright.explain(with_channels_last, x).kernels)
