"""Checks and times contenders that each turn the same inputs into texts."""

import difflib

from benchmarks.harness import finalists, speedup, take_turns
from benchmarks.report import SHARE, TIMES, duration, show

CONTENDERS = OURS, PEER = "fusewright", "ctranslate2"
PRECISIONS = {"float32": None, "int8": "int8"}  # CTranslate2's name, and `quantize`
# Of the words, in order. Rounding, or another rule for ending beams, changes a few. A broken contender has few.
LEAST_AGREEMENT = 0.6


def _agreement(texts, expected):
    words = (" ".join(each).split() for each in (texts, expected))
    return difflib.SequenceMatcher(None, *words, autojunk=False).ratio()


def compare(ours, peers, expected, decode, precision, settings, seconds):
    """The speed-up over the fastest of `peers`, and the cells of its row. `decode` makes texts of a call's result.

    In float32, ours must be the `expected` texts exactly.
    """
    peers = finalists(peers, warms=True)
    calls = peers | {OURS: ours}
    texts = {name: decode(call()) for name, call in calls.items()}
    agreements = {name: _agreement(each, expected) for name, each in texts.items()}
    for name, each in texts.items():
        if agreements[name] < LEAST_AGREEMENT or (name == OURS and precision == "float32" and each != expected):
            raise AssertionError(f"{name} gives {each}, but transformers {expected}")
    times = take_turns(calls, settings, seconds)
    best = min(peers, key=times.get, default=None)
    gain = speedup(times, OURS, peers)
    sides = [OURS, *([best] if best else [])]
    return gain, {
        OURS: duration(times[OURS]),
        PEER: duration(times.get(best)),
        "its best settings": show(best, "{}"),
        "words": ", ".join(str(len(" ".join(texts[each]).split())) for each in sides),
        "as in transformers": ", ".join(SHARE.format(agreements[each]) for each in sides),
        "speed-up": show(gain, TIMES),
    }
