"""The schedules that are worth timing for a contraction: the default, and its neighbours in each of its choices."""

from collections.abc import Iterator
from dataclasses import replace

from fusewright.cpu.gemm.inner_loops import LONGEST_SUM
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.gemm.schedule import (
    GemmSchedule,
    admits_winograd,
    choose_schedule,
    depth_blocks,
    direct_schedule,
    even_kc,
    may_pack_a,
    winograd_schedule,
)
from fusewright.ir.algebra.index import hint, product
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.target import Target


def candidates(contraction: Contraction, target: Target) -> list[GemmSchedule]:
    """The default comes first."""
    default = choose_schedule(contraction, target)
    return list(
        dict.fromkeys([default, *_other_forms(contraction, default, target), *_other_blocks(contraction, default)])
    )


def _other_forms(contraction: Contraction, default: GemmSchedule, target: Target) -> Iterator[GemmSchedule]:
    yield direct_schedule(contraction, default.tile, target)
    if admits_winograd(contraction):
        yield winograd_schedule(contraction, default.tile, target)
    if may_pack_a(contraction):
        yield direct_schedule(contraction, default.tile, target, packs_a=not default.packs_a)
    if hint(contraction.rows) <= default.thin_rows:
        yield replace(default, thin_rows=0)
    same_form = winograd_schedule if default.is_winograd else direct_schedule
    # A frozen weight is packed once for all its products, so its NR is not theirs to choose.
    if contraction.packed is None and default.tile.vectors > 1:
        narrower = tile_for(target, contraction.format, default.tile.nr // 2)
        yield same_form(contraction, narrower, target)
    if default.tile.mr > 4 and hint(contraction.rows) > default.thin_rows:
        shorter = Tile(default.tile.kernel, default.tile.mr - 1, default.tile.vectors)
        yield same_form(contraction, shorter, target)


def _other_blocks(contraction: Contraction, default: GemmSchedule) -> Iterator[GemmSchedule]:
    if hint(contraction.rows) <= default.thin_rows:
        return
    lines = default.kc * (default.tc or hint(product(contraction.tap_sizes)))
    for factor in (0.25, 0.5, 1, 2, 8):
        if default.is_winograd:
            blocked = replace(default, kc=even_kc(contraction.depth, min(int(default.kc * factor), LONGEST_SUM)))
        else:
            kc, tc = depth_blocks(contraction, min(int(lines * factor), LONGEST_SUM))
            blocked = replace(default, kc=kc, tc=tc)
        for mc in (default.mc // 4, default.mc // 2, default.mc, 2 * default.mc) if factor >= 0.5 else (default.mc,):
            mc = max(mc, 2 * default.tile.mr)
            yield replace(blocked, mc=min(mc, contraction.rows) if isinstance(contraction.rows, int) else mc)
