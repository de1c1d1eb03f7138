"""Every integer micro-kernel against the reference, under guard pages."""

import re
from dataclasses import replace

import arm
import emulation
import pytest
import torch
from helpers import traced
from quantised_checks import RUNNABLE, rounded
from random_programs.guards import guarded

import fusewright
from fusewright import loader, pipeline
from fusewright.cpu import first_use
from fusewright.cpu.gemm import microkernels as float_table
from fusewright.cpu.quantised import schedule, trials
from fusewright.cpu.quantised.microkernels import INTEGER_KERNELS, PORTABLE
from fusewright.ir.routines.quantised import INT4, INT8, WEIGHT_FORMATS
from fusewright.llvm.assemble import assembly
from fusewright.llvm.target import named_targets
from fusewright.quantisation.operator import dequantize
from fusewright.quantisation.reference import QuantisedTensors, in_panels, rotate

TARGETS = RUNNABLE + [name for name, target in named_targets().items() if arm.is_emulated(target)]


def compiled(target, tensors, x, rows):
    sizes, strides = [rows, x.shape[-1]], [x.shape[-1], 1]

    def product(x, *parts):
        return (x @ dequantize(*parts, tensors.format.name, torch.float32, sizes, strides, sizes, strides).T,)

    arguments = [x, tensors.codes, tensors.scales, tensors.factors]
    return pipeline.compile_graph(traced(product, *arguments), named_targets()[target], [1, 2, 3]), arguments


def multiplied(target, tensors, x, rows):
    compilation, arguments = compiled(target, tensors, x, rows)
    if arm.is_emulated(compilation.target):
        return arm.load(compilation)(arguments)[0]
    with guarded():
        return loader.load(compilation, trusts_layouts=True)(arguments)[0]


def assert_as_reference(got, wanted):
    """A value within a rounding error of a tie may get the other code, which moves a few rows a little."""
    errors = (got - wanted).double().norm(dim=1) / wanted.double().norm(dim=1).clamp_min(1e-300)
    assert errors.median() < 2e-6 and errors.max() < 5e-3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 448, 128), (203, 100, 75), (8, 64, 33)])
def test_a_product_is_the_references(target, name, rows, depth, columns):
    tensors, x = rounded(torch.randn(columns, depth), name), torch.randn(rows, depth) * torch.rand(rows, 1)
    assert_as_reference(multiplied(target, tensors, x, columns), tensors.linear(x[:, None], columns))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_a_row_has_the_same_bits_among_any_number_of_others(target, name, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    layer, x = torch.nn.Linear(192, 96), torch.randn(110, 192)
    rows = torch.export.Dim("rows", min=2)
    with guarded():
        program = fusewright.compile(layer, x, dynamic_shapes=({0: rows},), quantize=lambda _: name)
        assert [each.format for each in program.report.weights] == [name]
        whole = program(x)
        for count in (*range(2, 14), 47, 48, 49, 97):
            assert torch.equal(program(x[-count:].clone()), whole[-count:])
    tensors = rounded(layer.weight.detach(), name)
    assert torch.equal(multiplied(target, tensors, x[:1], 96), multiplied(target, tensors, x, 96)[:1])


@pytest.mark.parametrize("target", TARGETS)
def test_a_whole_group_of_int4_does_not_wrap(target):
    """Every code is at an end of its range, and every pair of activations is as large as its norm allows."""
    signs = torch.cat([torch.randn(30, 64).sign(), torch.ones(1, 64), -torch.ones(1, 64)])
    parts = in_panels((signs * 8).clamp(max=7)[:, None], torch.ones(32, 1, 1), INT4)
    tensors = QuantisedTensors(INT4, *(each.contiguous() for each in parts), torch.ones(64))
    x = rotate(torch.cat([signs, -signs]))
    torch.testing.assert_close(multiplied(target, tensors, x, 32), tensors.linear(x[:, None], 32))


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_saturates_or_wraps_at_the_limits(target):
    """Each row of activations is parallel or opposite to a row of weights, and those are as large as they may be."""
    flat, spiky = torch.randn(14, 64).sign() * 45, torch.zeros(16, 64)
    spiky[range(16), range(16)] = spiky[range(16), range(16, 32)] = torch.tensor([127.0, -127.0] * 8)
    codes = torch.cat([flat, spiky, torch.full((1, 64), 45.0), torch.full((1, 64), -45.0)])
    parts = in_panels(codes[:, None], torch.ones(32, 1, 1), INT8)
    tensors = QuantisedTensors(INT8, *(each.contiguous() for each in parts), torch.ones(64))
    x = rotate(torch.cat([codes, -codes]))
    torch.testing.assert_close(multiplied(target, tensors, x, 32), tensors.linear(x[:, None], 32))


@pytest.mark.parametrize("target", TARGETS)
def test_special_values_stay_in_their_rows_and_stay_special(target):
    tensors, x = rounded(torch.randn(64, 192), "int8"), torch.randn(40, 192)
    for row in range(30):
        x[row, row * 37 % 192] = [torch.nan, torch.inf, -torch.inf][row % 3]
    x[30], x[31], x[32], x[33, 64:] = 0, x[31] * 1e30, x[32] * 1e-30, 0
    got = multiplied(target, tensors, x, 64)
    assert not got[:30].isfinite().any() and not got[30].any()
    assert_as_reference(got[31:], tensors.linear(x[31:, None], 64))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("avx2", r"vpmaddubsw.*ymm"),
        ("avx512", r"vpmaddubsw.*zmm"),
        ("avx-vnni", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avx512-vnni", r"vpdpbusd.*zmm"),
        ("neon-dotprod", r"sdot"),
        ("neon-i8mm", r"usmmla"),
    ],
)
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_each_row_uses_its_instruction_and_spills_no_sums_in_its_loop(target, instruction, name):
    compilation, _ = compiled(target, rounded(torch.randn(128, 128), name), torch.randn(48, 128), 128)
    blocks = re.split(r"^\.LBB\w+:", assembly(compilation.kernels[-1].text, compilation.target), flags=re.MULTILINE)
    loops = [re.split(r"\s(?:j[a-z]+|b\.\w+)\s", each)[0] for each in blocks]
    loops = [each for each in loops if len(re.findall(instruction, each)) >= 8]
    assert loops and not any(re.search(r"mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+.*\[sp", each) for each in loops)


@pytest.fixture
def emulated(monkeypatch):
    emulation.install(monkeypatch)


def stand_in(kernel):
    """A target that runs here, with vectors as wide as the kernel's."""
    found = [each for each in map(named_targets().get, RUNNABLE) if each.vector_bits == kernel.vector_bits]
    return found[0] if found else pytest.skip("this CPU has no such vectors")


@pytest.mark.parametrize("kernel", [each for each in INTEGER_KERNELS if not each.has_run], ids=lambda each: each.name)
def test_a_row_that_has_not_run_is_right_by_the_manuals(emulated, kernel):
    assert first_use.is_trusted(kernel.name, stand_in(kernel), trials.trials(kernel))


@pytest.mark.parametrize(
    "kernel", [each for each in float_table.MICRO_KERNELS if not each.has_run], ids=lambda each: each.name
)
def test_so_is_such_a_row_of_the_other_table(emulated, kernel):
    assert float_table._is_trusted.__wrapped__(kernel, stand_in(kernel))


def test_a_wrong_row_is_found_at_first_use_and_passed_over(monkeypatch):
    def off_by_one(group):
        sums = list(PORTABLE.multiply(group))
        sums[-1][-1] += 1
        return sums

    target = stand_in(PORTABLE)
    monkeypatch.setattr(trials, "INTEGER_KERNELS", [replace(PORTABLE, name="bad", multiply=off_by_one, has_run=False)])
    with pytest.warns(UserWarning, match="the bad micro-kernel gives wrong sums"):
        assert trials.integer_kernel.__wrapped__(target) is PORTABLE


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_amx_is_configured_used_and_released(name):
    compilation, _ = compiled("amx", rounded(torch.randn(128, 128), name), torch.randn(49, 128), 128)
    text = assembly(compilation.kernels[-1].text, compilation.target)
    counts = [text.count(each) for each in ("ldtilecfg", "tdpbsud", "tilestored")]
    assert counts == [1, 4, 4] and "tilerelease" in text and "vpdpbusd" in text


@pytest.mark.parametrize("kernel", [each for each in INTEGER_KERNELS if not each.has_run], ids=lambda each: each.name)
def test_a_whole_product_on_such_a_row_is_the_references(emulated, monkeypatch, kernel):
    monkeypatch.setattr(schedule, "integer_kernel", lambda _: kernel)
    tensors, x = rounded(torch.randn(75, 100), "int4"), torch.randn(39, 100)
    assert_as_reference(multiplied(stand_in(kernel).name, tensors, x, 75), tensors.linear(x[:, None], 75))
