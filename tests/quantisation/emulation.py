"""Instructions that this machine may lack, in plain arithmetic, as their manuals define them."""

import re

from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import F32, I8, I32, U8, U16, U32

_TILE_ROWS, _TILE_ROW = 16, I32.times(16)
_IN_HALVES = {
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    "llvm.x86.avx512.pmaddubs.w.512": "llvm.x86.avx2.pmadd.ub.sw",
}


def _bytes(name, sums, first, second):
    first = first.to(I8 if ".sdot." in name else U8).to(I32)
    second, lanes = second.to(I32), range(sums.type.lanes)
    if "usmmla" in name:
        terms = [([lane // 2 * 8 + k for lane in lanes], [lane % 2 * 8 + k for lane in lanes]) for k in range(8)]
    else:
        terms = [([4 * lane + k for lane in lanes],) * 2 for k in range(4)]
    return sum((first.shuffle(a) * second.shuffle(b) for a, b in terms), sums)


def _halves(sums, first, second):
    first, second = ((each.bitcast(U16).to(U32) << 16).bitcast(F32) for each in (first, second))
    return sum(((first * second).shuffle(range(k, first.type.lanes, 2)) for k in (1, 0)), sums)


def _tile(builder, name, *arguments):
    """Every tile must have been configured as 16 rows of 64 bytes, or its rows are not moved."""
    if name == "ldtilecfg":
        builder.tiles, builder.layout = [builder.stack(_TILE_ROW, _TILE_ROWS) for _ in range(8)], arguments[0]
    if name in ("ldtilecfg", "tilerelease"):
        return
    number = int(arguments[0].name)
    palette, width, rows = (
        builder.load(I8, builder.layout.advance(I8, at)) for at in (0, 16 + 2 * number, 48 + number)
    )

    def row_of(tile, row):
        return builder.tiles[int(tile.name)].advance(I32, row * 16)

    with builder.when(palette.eq(1) & width.eq(64) & rows.eq(_TILE_ROWS)), builder.loop(0, _TILE_ROWS) as row:
        own = row_of(arguments[0], row)
        if name == "tilezero":
            builder.store(builder.constant(_TILE_ROW, 0), own)
        elif name == "tdpbsud":
            with builder.loop(0, _TILE_ROWS) as k:
                signed = builder.load(I32, row_of(arguments[1], row).advance(I32, k)).splat(16).bitcast(I8)
                unsigned = builder.load(_TILE_ROW, row_of(arguments[2], k)).bitcast(I8)
                builder.store(_bytes(name, builder.load(_TILE_ROW, own), unsigned, signed), own)
        else:
            memory = arguments[1].advance(I8, arguments[2] * row)
            source, destination = {"tileloadd64": (memory, own), "tilestored64": (own, memory)}[name]
            builder.store(builder.load(_TILE_ROW, source), destination)


def install(monkeypatch):
    call, call_void = Builder.call, Builder.call_void

    def with_result(builder, name, result, *arguments):
        if isinstance(name, str) and re.search(r"vpdpbusd|sdot|usmmla", name):
            return _bytes(name, *arguments)
        if isinstance(name, str) and "vpdpwssd" in name:
            sums, first, second = arguments
            products = first.to(result.element) * second.to(result.element)
            return sum((products.shuffle(range(at, products.type.lanes, 2)) for at in (0, 1)), sums)
        if isinstance(name, str) and re.search(r"dpbf16ps|bfdot", name):
            return _halves(*arguments)
        if isinstance(name, str) and name in _IN_HALVES:
            halves = [
                [x.shuffle(range(x.type.lanes // 2)), x.shuffle(range(x.type.lanes // 2, x.type.lanes))]
                for x in arguments
            ]
            half = result.element.times(result.lanes // 2)
            low, high = (call(builder, _IN_HALVES[name], half, *each) for each in zip(*halves, strict=True))
            return low.shuffle(range(result.lanes), high)
        return call(builder, name, result, *arguments)

    def without_result(builder, name, *arguments):
        if isinstance(name, str) and re.search(r"x86\.(ldtile|tile|tdp)", name):
            return _tile(builder, name.rpartition(".")[2], *arguments)
        return call_void(builder, name, *arguments)

    monkeypatch.setattr(Builder, "call", with_result)
    monkeypatch.setattr(Builder, "call_void", without_result)
