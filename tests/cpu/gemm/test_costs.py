"""The cost model's choices, for CPUs of each kind. How good they are is measured by `tools/fit_costs.py`."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.cpu.gemm.candidates import candidates, choose_schedule, schedules
from fusewright.cpu.gemm.costs import count_events
from fusewright.ir.algebra.index import hint
from fusewright.llvm.target import KIB, named_targets
from fusewright.runtime.tuning import Schedules

AVX512 = named_targets()["avx512"]
ICE_LAKE = replace(AVX512, l1_bytes=48 * KIB, l2_bytes=1280 * KIB)
ZEN = replace(named_targets()["avx2"], tune="znver3")
TARGETS = [ICE_LAKE, replace(AVX512, l2_bytes=1024 * KIB), ZEN, named_targets()["neon"]]


@pytest.fixture
def contraction_of(monkeypatch):
    def find(fn, *shapes, **options):
        found = []
        monkeypatch.setattr(Schedules, "tune", lambda _, contractions, *__: found.extend(contractions))
        with torch.no_grad():
            fusewright.compile(fn, tuple(map(torch.zeros, shapes)), **options)
        return found[0]

    return find


def test_every_schedule_has_finite_counts_that_include_all_the_products(contraction_of):
    for each in [
        contraction_of(lambda a, b: a.T @ b, (3, 7), (3, 2)),
        contraction_of(lambda a, b: a.expand(70, -1) @ b, (1, 2000), (2000, 130)),
        contraction_of(F.conv2d, (1, 40, 3, 3), (36, 40, 3, 3)),
    ]:
        for target in TARGETS:
            default, *others = candidates(each, target)
            assert default == choose_schedule(each, target)
            for schedule in [*schedules(each, default.tile, target), *others]:
                events = count_events(each, schedule, target, hint)
                assert all(0 <= count < math.inf for count in vars(events).values())
                assert events.multiply_adds * schedule.tile.vector.lanes >= each.rows * each.columns * each.terms


def test_micro_panels_fit_in_the_l1_cache_only_where_the_hardware_does_not_fetch_them(contraction_of):
    product = contraction_of(torch.nn.Linear(1536, 384), (32, 1536))
    on_intel, on_zen = (choose_schedule(product, target) for target in (ICE_LAKE, ZEN))
    assert on_intel.kc * on_intel.tile.nr * 4 <= ICE_LAKE.l1_bytes
    assert on_zen.kc == 512


def test_winograd_needs_enough_pixels_to_pay_for_transforming_the_weights(contraction_of):
    large, small = (contraction_of(F.conv2d, (1, 64, side, side), (64, 64, 3, 3)) for side in (30, 4))
    for target in TARGETS:
        assert choose_schedule(large, target).is_winograd
        assert not choose_schedule(small, target).is_winograd


def test_a_small_example_does_not_get_blocks_that_suit_only_itself(contraction_of):
    rows = {0: torch.export.Dim("rows")}
    product = contraction_of(lambda x, w: F.linear(x, w), (3, 512), (2048, 512), dynamic_shapes=(rows, None))
    assert all(choose_schedule(product, target).mc >= 192 for target in (ICE_LAKE, ZEN))


def test_a_transposed_operand_of_unknown_length_takes_little_scratch(contraction_of):
    batch = {0: torch.export.Dim("batch")}
    narrow, wide = (
        contraction_of(lambda a, b: a.T @ b, (64, 768), (64, columns), dynamic_shapes=(batch, batch))
        for columns in (32, 768)
    )
    for target in TARGETS:
        assert not any(each.packs_a for each in schedules(narrow, choose_schedule(narrow, target).tile, target))
        assert all(each.mc <= 192 for each in candidates(wide, target) if each.packs_a)
