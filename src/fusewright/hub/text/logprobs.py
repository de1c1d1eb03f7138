"""How likely the model found a token, and its likeliest alternatives."""

import numpy as np

from fusewright.generation.reads import Logits
from fusewright.hub.text.events import Logprob
from fusewright.hub.text.vocabulary import Vocabulary

# JSON has no infinity, and OpenAI's protocol gives this in its place.
_IMPOSSIBLE = -9999.0


def logprob_of(vocabulary: Vocabulary, token: int, previous: int | None, logits: Logits | None, count: int) -> Logprob:
    """The entry of a token that follows `previous`, with `count` alternatives. A text's first token has no logits."""

    def entry(each: int, logprob: float | None) -> Logprob:
        piece = vocabulary.piece(each, previous)
        return Logprob(piece.decode(errors="backslashreplace"), piece, logprob)

    if logits is None:
        return entry(token, None)
    highest = logits.max()
    total = float(highest) + float(np.log(np.exp(logits - highest).sum()))

    def scored(each: int) -> Logprob:
        logprob = float(logits[each]) - total
        return entry(each, logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE)

    count = min(count, len(logits))
    top = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.empty(0, np.int64)
    # Of equal ones the first comes first, as it does for greedy decoding.
    ordered = top[np.argsort(-logits[top], kind="stable")][:count]
    return scored(token)._replace(top=[scored(each) for each in ordered.tolist()])
