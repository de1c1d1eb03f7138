"""Lists the schedules of a contraction, and has the cost model choose among them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.cpu.gemm.costs import cycles
from fusewright.cpu.gemm.inner_loops import LONGEST_SUM
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.gemm.schedule import (
    GemmSchedule,
    ThinMethod,
    depth_blocks,
    even_kc,
    may_pack_a,
    thin_method,
    winograd_algorithms,
)
from fusewright.cpu.int16.choice import admits_int16
from fusewright.cpu.int16.groups import GROUP_LENGTHS, frozen_blocks
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, evaluate, hint, product, symbols, typical
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import RoundedOnce
from fusewright.llvm.target import Target

_MCS = (768, 384, 192, 96, 48)
_WINOGRAD_MCS = {2: (132, 66, 36), 4: (66, 36, 18)}  # by the side of a square
_MOST_PRODUCTS_OF_LIVE_WEIGHTS = 96 * 16  # in a block of squares
_WINOGRAD_KCS = (128, 64, 32)
# They magnify the rounding of their sums. Sums this short keep the error to twice that of the direct form.
_KC_OF_LARGE_SQUARES = 32
_KC_IN_REGISTERS = 16
_SQUARES_IN_REGISTERS = 4
# The model counts one matrix, but then a block of every matrix has to stay in cache.
_MCS_OF_INTERLEAVED_BATCH = (192, 96)
# Rows of A that are packed or transformed stay in each thread's scratch, and take more than this only in low blocks.
_MOST_BYTES_OF_A = 3 << 20
_LOW_MC = 96
_LOW_MC_OF_ANY_DEPTH = 192
_FEWEST_PANELS_WORTH_MORE_SCRATCH = 4
_MOST_TIMED = 16
# A call may be far larger than the example.
_LARGE_CALL = 8
# Or it may be one short sentence.
_SMALL_CALL = 3


def choose_schedule(contraction: Contraction, target: Target) -> GemmSchedule:
    return _ranked(contraction, _tile(contraction, target), target)[0]


def candidates(contraction: Contraction, target: Target) -> list[GemmSchedule]:
    """The schedules that are worth timing: the model's best, the default first, and others that it cannot judge."""
    ranked = _ranked(contraction, _tile(contraction, target), target)
    default = ranked[0]
    if hint(contraction.rows) <= default.thin_rows:
        timed = [default, replace(default, thin_rows=0)]
    else:
        best_of_each_form = {
            (each.square, each.is_int16, each.packs_a, each.transforms_in_registers): each for each in reversed(ranked)
        }
        timed = [*ranked[:_MOST_TIMED], *best_of_each_form.values()]
    timed += [_ranked(contraction, each, target)[0] for each in _other_tiles(contraction, default, target)]
    return list(dict.fromkeys(timed))


def _tile(contraction: Contraction, target: Target) -> Tile:
    """The default tile. Narrow vectors would slow dot products and Winograd, whose lanes run along the depth."""
    full = tile_for(target, contraction.format, contraction.columns)
    method, most_rows = thin_method(contraction, full, target)
    has_long_dots = (
        method is ThinMethod.DOT
        and hint(contraction.rows) <= most_rows
        and hint(contraction.depth) >= full.vector.lanes
    )
    if contraction.packed is not None or has_long_dots or winograd_algorithms(contraction):
        return full
    return tile_for(target, contraction.format, contraction.columns, may_be_narrow=True)


def _other_tiles(contraction: Contraction, default: GemmSchedule, target: Target) -> Iterator[Tile]:
    # A frozen weight is packed once for all its products, so its NR is not theirs to choose.
    if contraction.packed is None and default.tile.vectors > 1:
        yield tile_for(target, contraction.format, default.tile.nr // 2)
    if default.tile.mr > 4 and hint(contraction.rows) > default.thin_rows:
        yield replace(default.tile, mr=default.tile.mr - 1)


def _in_a_large_call(index: Index) -> int:
    return evaluate(index, {symbol: _LARGE_CALL * typical(symbol) for symbol in symbols(index)})


def _in_a_small_call(index: Index) -> int:
    return evaluate(index, {symbol: typical(symbol) // _SMALL_CALL for symbol in symbols(index)})


def _ranked(contraction: Contraction, tile: Tile, target: Target) -> list[GemmSchedule]:
    """The schedules of a tile, quickest first. With symbolic sizes, one has to suit calls of several."""
    known = schedules(contraction, tile, target)
    is_static = not any(symbols(size) for size in (contraction.rows, contraction.columns, contraction.terms))
    losses = [0.0] * len(known)
    calls = [typical] if is_static else [typical, _in_a_large_call]
    if not is_static and contraction.packed is not None and not contraction.tap_sizes:
        calls.append(_in_a_small_call)
    for size in calls:
        size_once = functools.cache(size)
        times = [cycles(contraction, each, target, size_once) for each in known]
        least = min(times)
        losses = [loss + time / least for loss, time in zip(losses, times, strict=True)]
    return [known[at] for at in sorted(range(len(known)), key=losses.__getitem__)]


def schedules(contraction: Contraction, tile: Tile, target: Target) -> list[GemmSchedule]:
    """Every schedule that the contraction may have with this tile."""
    found = [
        *_direct(contraction, tile, target),
        *_winograd(contraction, tile, target),
        *(_in_int16(contraction, tile, target) if admits_int16(contraction, target) else ()),
    ]
    return list(dict.fromkeys(found))


def _bytes_of_a(contraction: Contraction, mc: int) -> int:
    return mc * hint(contraction.depth) * contraction.format.accumulator.itemsize


def _has_room_to_pack_a(contraction: Contraction, tile: Tile, mc: int) -> bool:
    """Whether to pack MC rows. A very long A, or one of unknown length, gets low blocks, and only if read often."""
    is_read_often = hint(contraction.columns) >= _FEWEST_PANELS_WORTH_MORE_SCRATCH * tile.nr
    if symbols(contraction.depth):
        return is_read_often and mc <= _LOW_MC_OF_ANY_DEPTH
    return _bytes_of_a(contraction, mc) <= _MOST_BYTES_OF_A or (is_read_often and mc <= _LOW_MC)


def _direct(contraction: Contraction, tile: Tile, target: Target) -> Iterator[GemmSchedule]:
    """The direct schedules. A micro-panel takes up to a third of the L2 cache; weights that are used once need none."""
    line_bytes = tile.nr * contraction.format.accumulator.itemsize
    rows = contraction.rows
    longest = min(target.l2_bytes // 3 // line_bytes, LONGEST_SUM)
    thin, thin_rows = thin_method(contraction, tile, target)
    lengths = [longest]
    if not less_equal(rows, thin_rows):
        shorter = 256, 128, target.l1_bytes // 2 // line_bytes, target.l1_bytes // 4 // line_bytes
        lengths += sorted((each for each in shorter if each < longest), reverse=True)
    blocks = dict.fromkeys(depth_blocks(contraction, lines) for lines in lengths)
    heights = _MCS_OF_INTERLEAVED_BATCH if contraction.interleaves_batch else _MCS
    for (kc, tc), mc, packs_a in itertools.product(blocks, heights, {False, may_pack_a(contraction)}):
        if not packs_a or _has_room_to_pack_a(contraction, tile, mc):
            yield GemmSchedule(tile, kc, tc, min(mc, rows) if isinstance(rows, int) else mc, packs_a, thin, thin_rows)


def _in_int16(contraction: Contraction, tile: Tile, target: Target) -> Iterator[GemmSchedule]:
    """The schedules that round. All the terms of MC rows stay in scratch, at two bytes each."""
    rows = contraction.rows
    thin, thin_rows = thin_method(contraction, tile, target)
    blocks = [depth_blocks(contraction, length) for length in GROUP_LENGTHS]
    if isinstance(contraction.rhs_format, RoundedOnce):
        blocks = [frozen_blocks(contraction)]
    for (kc, tc), mc in itertools.product(blocks, _MCS):
        mc = min(mc, rows) if isinstance(rows, int) else mc
        has_room = 2 * mc * hint(contraction.terms) <= _MOST_BYTES_OF_A
        is_bounded = mc <= _LOW_MC_OF_ANY_DEPTH or not symbols(contraction.terms)
        is_short = kc * (tc or hint(product(contraction.tap_sizes))) <= LONGEST_SUM
        if has_room and is_bounded and is_short and not tile.kernel.is_narrow:
            yield GemmSchedule(tile, kc, tc, mc, False, thin, thin_rows, is_int16=True)


def _winograd(contraction: Contraction, tile: Tile, target: Target) -> Iterator[GemmSchedule]:
    """Winograd's schedules. Live weights get low blocks: a tall one gains little, and adds to training's memory."""
    room = 0 if contraction.packed is None else _MOST_BYTES_OF_A
    for algorithm in winograd_algorithms(contraction):
        lengths = _WINOGRAD_KCS if algorithm.is_local or contraction.may_round else (_KC_OF_LARGE_SQUARES,)
        for longest, mc in itertools.product(lengths, _WINOGRAD_MCS[algorithm.side]):
            is_low = mc * algorithm.positions <= _MOST_PRODUCTS_OF_LIVE_WEIGHTS
            if is_low or algorithm.positions * _bytes_of_a(contraction, mc) <= room:
                kc = even_kc(contraction.depth, longest)
                yield GemmSchedule(tile, kc, None, mc, False, ThinMethod.DOT, 0, algorithm.side)
        # Its sums are a row of positions for each of a few squares, and its multiply-adds broadcast from memory.
        if target.has_avx512 and not algorithm.is_local:
            kc = even_kc(contraction.depth, _KC_IN_REGISTERS)
            few = replace(tile, mr=_SQUARES_IN_REGISTERS)
            yield GemmSchedule(few, kc, None, 2 * few.mr, False, ThinMethod.DOT, 0, algorithm.side, False, True)
