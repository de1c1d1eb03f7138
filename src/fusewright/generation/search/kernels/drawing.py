"""Chooses a token by its scores."""

import math

from fusewright.cpu.math.exponential import exp
from fusewright.cpu.math.logarithm import log1p
from fusewright.generation.search.kernels.rows import LANES, VECTOR, Row
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import F32, F64, I32, I64, PTR, Value
from fusewright.llvm.target import Target

_FRACTION_BITS = 53
NO_DISTRIBUTION = (
    "there is no token to sample: the settings and processors have banned every one, or a score is NaN or infinite"
)


def likeliest(target: Target) -> Function:
    """`i64 fw_likeliest(float *scores, i64 words)` is `argmax`: the first of the highest scores, or the first NaN."""
    builder = Builder(target, "fw_likeliest", [PTR, I64], I64)
    scores = Row(*builder.parameters)
    for chunk in scores.chunks():
        _leave_with_first(scores[chunk].ne(scores[chunk]), chunk.at)
    highest = scores.highest()
    for chunk in scores.chunks():
        _leave_with_first(scores[chunk].eq(highest), chunk.at)
    return builder.finish(builder.integer(0))


def _leave_with_first(is_found: Value, at: Value) -> None:
    builder = at.builder
    with builder.when(builder.any(is_found), rarely=True):
        lanes = builder.select(is_found, builder.vector(I32, range(LANES)), LANES)
        builder.leave(at + builder.fold(lanes, builder.min).to(I64))


def draw(target: Target) -> Function:
    """`i64 fw_draw(float *scores, i64 words, i64 *noise)` samples a token, or gives -1 if there is no distribution.

    As in `torch.multinomial`, it is the token whose probability is highest when divided by an exponential random
    number. `noise` has 64 random bits for each token, of which only those of tokens that are not banned are read.
    """
    builder = Builder(target, "fw_draw", [PTR, I64, PTR], I64)
    pointer, words, noise = builder.parameters
    scores = Row(pointer, words)
    highest = scores.highest()
    best = builder.variable(builder.constant(VECTOR, 0))
    best_at = builder.variable(builder.constant(I64.times(LANES), -1))
    for chunk in scores.chunks():
        with builder.when(builder.any(scores[chunk].ne(-math.inf))):
            weights = exp(scores[chunk] - highest)
            with builder.when(builder.any(weights.ne(weights)), rarely=True):
                builder.leave(builder.integer(-1))
            bits = builder.load(I64.times(LANES), noise.advance(I64, chunk.at), chunk.mask)
            uniform = (bits & (2**_FRACTION_BITS - 1)).to(F64) * 2.0**-_FRACTION_BITS
            quotients = weights / builder.max(-log1p(-uniform), 2.0**-_FRACTION_BITS).to(F32)
            is_better = quotients > best.value
            best.value = builder.select(is_better, quotients, best.value)
            best_at.value = builder.select(is_better, builder.vector(I64, range(LANES)) + chunk.at, best_at.value)
    is_best = best.value.eq(builder.fold(best.value, builder.max))
    return builder.finish(builder.fold(builder.select(is_best, best_at.value, words), builder.min))
