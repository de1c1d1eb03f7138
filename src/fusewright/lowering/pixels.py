"""Changes how a product's left operand holds its terms, once for each pixel however many windows lie over it."""

from collections.abc import Callable

from fusewright.ir.algebra import arith
from fusewright.ir.buffer import Strided


def recoded(x: Strided, recode_rows: Callable[[Strided], Strided], *, has_windows: bool) -> Strided:
    """Recodes an operand by its pixels if it can, and else by its rows.

    `recode_rows` makes of a view a dense one that differs only in its last dimension.
    """
    depth = x.sizes[-1]
    moves = [0 if size == 1 else stride for size, stride in zip(x.sizes[:-1], x.strides[:-1], strict=True)]
    in_pixels = [arith.exact_quotient(each, depth) for each in (x.buffer.numel, x.offset, *moves)]
    if not (has_windows and x.buffer.is_dense and x.strides[-1] == 1) or None in in_pixels:
        return recode_rows(x)
    pixels, offset, *strides = (each for each in in_pixels if each is not None)
    rows = recode_rows(Strided(x.buffer, (pixels, depth), (depth, 1), 0))
    pitch, step = rows.strides
    return Strided(
        rows.buffer, (*x.sizes[:-1], rows.sizes[1]), (*(each * pitch for each in strides), step), offset * pitch
    )
