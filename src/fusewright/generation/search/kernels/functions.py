"""The built-in processors in their order, and the module of functions that both Python and a library call."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_void_p
from typing import NamedTuple

from fusewright.generation.search.kernels import constraints, drawing, twister, warping
from fusewright.generation.search.kernels.constraints import Choice
from fusewright.generation.search.kernels.rows import Row
from fusewright.generation.search.kernels.values import Values
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I64, PTR
from fusewright.llvm.target import Target, host_target
from fusewright.runtime.library import cached_object

ROOM_PER_WORD = 2  # floats


class Stage(NamedTuple):
    """A processor. Where the `setting` is at its default, it changes nothing."""

    setting: str
    emit: Callable[[Choice], None] | None  # None for one that runs in Python
    kind: str = ""  # the class of transformers that takes its place, if a caller gives one


# In transformers' order. The caller's other processors come between the two lists.
CONSTRAINTS = (
    Stage("repetition_penalty", constraints.penalise_repetition, "RepetitionPenaltyLogitsProcessor"),
    Stage("no_repeat_ngram_size", constraints.ban_repeated_ngrams, "NoRepeatNGramLogitsProcessor"),
    Stage("bad_words_ids", constraints.ban_bad_words, "NoBadWordsLogitsProcessor"),
    Stage("min_length", constraints.ban_early_end, "MinLengthLogitsProcessor"),
    Stage("min_new_tokens", constraints.ban_early_end, "MinNewTokensLengthLogitsProcessor"),
    Stage("prefix_allowed_tokens_fn", None, "PrefixConstrainedLogitsProcessor"),
    Stage("forced_bos_token_id", constraints.force_first, "ForcedBOSTokenLogitsProcessor"),
    Stage("forced_eos_token_id", constraints.force_last, "ForcedEOSTokenLogitsProcessor"),
    Stage("suppress_tokens", constraints.suppress, "SuppressTokensLogitsProcessor"),
    Stage("begin_suppress_tokens", constraints.suppress_at_begin, "SuppressTokensAtBeginLogitsProcessor"),
)
WARPERS = (Stage("do_sample", warping.warp), Stage("renormalize_logits", warping.normalise))
BITS = {stage.setting: 1 << number for number, stage in enumerate((*CONSTRAINTS, *WARPERS))}


def _process(target: Target) -> Function:
    """Runs the stages whose `BITS` are set, and gives NULL or an error's message. `Choice` explains the arguments.

    char *fw_process(i64 stages, settings, scores, i64 words, room, text, length, padding, prompt, longest, fewest)
    """
    builder = Builder(target, "fw_process", [I64, PTR, PTR, I64, PTR, PTR, I64, I64, I64, I64, I64], PTR)
    stages, settings, scores, words, *others = builder.parameters
    choice = Choice(builder, Values(settings), Row(scores, words), *others)
    for stage in (*CONSTRAINTS, *WARPERS):
        if stage.emit is not None:
            with builder.when((stages & BITS[stage.setting]).ne(0)):
                stage.emit(choice)
    return builder.finish(builder.constant(PTR, 0))


def functions_for(target: Target) -> list[Function]:
    return [emit(target) for emit in (_process, drawing.likeliest, drawing.draw, twister.seed, twister.fill)]


class Jitted:
    """The functions that Python calls. They keep the GIL, since getting it back can take far longer than they do."""

    def __init__(self, target: Target) -> None:
        functions = functions_for(target)
        code, _ = cached_object(module_text(functions), target)
        self._library = Library([code], [each.name for each in functions])
        process = ctypes.PYFUNCTYPE(c_char_p, c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, *[c_int64] * 5)
        self.process = process(self._library["fw_process"])
        self.draw = ctypes.PYFUNCTYPE(c_int64, c_void_p, c_int64, c_void_p)(self._library["fw_draw"])
        self.fill_noise = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_int64)(self._library["fw_fill_noise"])


@functools.cache
def jitted() -> Jitted:
    """Threads that race to the first call each get their own, so a caller must hold this while it runs."""
    return Jitted(host_target())
