"""The processors that penalise, ban or force tokens, given the text so far."""

import math
from dataclasses import dataclass

from fusewright.generation.search.kernels.rows import Row
from fusewright.generation.search.kernels.values import END_OF_PHRASE, Values
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, F32, I64, Value


@dataclass(frozen=True)
class Choice:
    """All that bears on one next token. A processor changes `scores`, and may use `room` as it likes."""

    builder: Builder
    settings: Values
    scores: Row
    room: Value
    text: Value
    length: Value
    padding: Value  # how many tokens at the start of the text are padding
    prompt: Value  # the length of the prompt
    longest: Value  # the length at which the settings end the text
    fewest: Value  # how many tokens sampling must leave to choose from

    def token(self, at: Value) -> Value:
        return self.builder.load(I64, self.text.advance(I64, at))

    def ban(self, token: Value) -> None:
        with self.builder.when(self.scores.has(token)):
            self.scores[token] = -math.inf

    def ban_all(self, name: str) -> None:
        with self.settings.each(name) as token:
            self.ban(token)

    def require_known(self, name: str, token: Value) -> None:
        """Returns an error's message from the function, unless the token has a score."""
        with self.builder.when(token >= self.scores.count, rarely=True):
            self.builder.leave(self.builder.string(f"{name} has a token that is not in the model's vocabulary"))


def penalise_repetition(choice: Choice) -> None:
    """Penalises each token of the text once, however often it occurs. So all are computed before any is stored."""
    builder = choice.builder
    scores = choice.scores
    penalty = choice.settings.number("repetition_penalty").to(F32)
    penalised = Row(choice.room, scores.count)
    with builder.when(penalty.ne(1)):
        with builder.loop(choice.padding, choice.length) as at, builder.when(scores.has(token := choice.token(at))):
            score = scores[token]
            penalised[token] = builder.select(score < 0, score * penalty, score / penalty)
        with builder.loop(choice.padding, choice.length) as at, builder.when(scores.has(token := choice.token(at))):
            scores[token] = penalised[token]


def ban_repeated_ngrams(choice: Choice) -> None:
    """Bans the token after each earlier occurrence of the text's last `no_repeat_ngram_size - 1` tokens."""
    builder = choice.builder
    context = choice.settings.integer("no_repeat_ngram_size") - 1
    with builder.when(context >= 0), builder.loop(context, choice.length) as follower:
        matched = builder.variable(builder.integer(0))
        goes_on = builder.variable(context > 0)
        with builder.when(goes_on.value), builder.repeat(lambda: goes_on.value):
            back = matched.value + 1
            is_same = choice.token(follower - back).eq(choice.token(choice.length - back))
            matched.value = matched.value + is_same.to(I64)
            goes_on.value = is_same & (back < context)
        with builder.when(matched.value.eq(context)):
            choice.ban(choice.token(follower))


def ban_bad_words(choice: Choice) -> None:
    """Bans the last token of each phrase whose other tokens end the text. An end token by itself is never banned."""
    builder = choice.builder
    settings = choice.settings
    name = "bad_words_ids"
    start = builder.variable(builder.integer(0))
    with builder.loop(0, settings.count(name)) as end, builder.when(settings.integer(name, end).eq(END_OF_PHRASE)):
        last = settings.integer(name, end - 1)
        context = end - 1 - start.value
        is_banned = builder.variable(context <= choice.length)
        with builder.loop(1, context + 1) as back:
            token = settings.integer(name, end - 1 - back)
            choice.require_known(name, token)
            with builder.when(is_banned.value):
                is_banned.value = token.eq(choice.token(choice.length - back))
        with builder.when(context.eq(0)), settings.each("eos_token_id") as eos, builder.when(eos.eq(last)):
            is_banned.value = builder.constant(BOOL, False)
        with builder.when(is_banned.value):
            choice.require_known(name, last)
            choice.scores[last] = -math.inf
        start.value = end + 1


def ban_early_end(choice: Choice) -> None:
    builder = choice.builder
    shortest = builder.variable(choice.settings.integer("min_length"))
    with choice.settings.each("min_new_tokens") as new_tokens:
        shortest.value = choice.prompt + new_tokens
    with builder.when(choice.length < shortest.value):
        choice.ban_all("eos_token_id")


def _force(choice: Choice, name: str, length: Value | int) -> None:
    with choice.builder.when(choice.length.eq(length) & (choice.settings.count(name) > 0)):
        for chunk in choice.scores.chunks():
            choice.scores[chunk] = -math.inf
        with choice.settings.each(name) as token:
            choice.require_known(name, token)
            choice.scores[token] = 0


def force_first(choice: Choice) -> None:
    _force(choice, "forced_bos_token_id", 1)


def force_last(choice: Choice) -> None:
    _force(choice, "forced_eos_token_id", choice.longest - 1)


def suppress(choice: Choice) -> None:
    choice.ban_all("suppress_tokens")


def suppress_at_begin(choice: Choice) -> None:
    """Bans tokens at the first place that is not forced."""
    is_first_forced = choice.prompt.eq(1) & (choice.settings.count("forced_bos_token_id") > 0)
    with choice.builder.when(choice.length.eq(choice.prompt + is_first_forced.to(I64))):
        choice.ban_all("begin_suppress_tokens")
