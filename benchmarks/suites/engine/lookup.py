"""Prompt lookup beside plain decoding, on chats whose answers quote or edit their prompts, and on others."""

import bisect
import inspect
from functools import partial

from benchmarks import real_data
from benchmarks.harness import take_turns
from benchmarks.report import SHARE, TIMES
from benchmarks.suites.engine import chat

CONTENDERS = OURS, PLAIN = "fusewright", "plain"
MOST_TOKENS = 128
SECONDS_PER_CASE = 3
ORDINARY = {
    "explain": "Why is the sky blue?",
    "story": "Write a short story about a lighthouse keeper.",
    "advise": "How should I prepare for a job interview?",
}
# So many tokens in a row count as copied from the prompt.
_COPIED_RUN = 4


def _quoting():
    first, second = real_data.prose().split("\n\n")[2:4]
    misspelt = second.replace(" the ", " teh ", 2)
    code = inspect.getsource(bisect).partition("def insort_right")[2].partition("def ")[0].strip()
    return {
        "quote": f"Repeat this text word for word:\n\n{first}",
        "correct": f"Correct the spelling in this text, and write out all of it:\n\n{misspelt}",
        "rename": f"Rewrite this function with `x` renamed to `item`:\n\n```python\ndef insort_right{code}\n```",
    }


def _answer(generator, prompt, **settings):
    """The prompt is read anew each time, and is part of the time."""
    tokens = chat.with_empty_cache(generator).generate(prompt, max_new_tokens=MOST_TOKENS, **settings)
    return tokens[0, prompt.shape[1] :].tolist()


def _copied_share(prompt, answer):
    def runs(tokens):
        return [tuple(tokens[at : at + _COPIED_RUN]) for at in range(max(len(tokens) - _COPIED_RUN, 0) + 1)]

    known = set(runs(prompt))
    return sum(each in known for each in runs(answer)) / len(runs(answer))


def _measure(case, generator, question, settings, report):
    """The speed-up, and whether both gave the same tokens."""
    prompt = real_data.chat_prompt(chat.MODEL, question)
    calls = {OURS: partial(_answer, generator, prompt)}
    calls[PLAIN] = partial(calls[OURS], prompt_lookup_num_tokens=0)
    answers = {name: call() for name, call in calls.items()}
    chat.check_answer(OURS, prompt[0].tolist(), answers[OURS])
    times = take_turns(calls, settings, SECONDS_PER_CASE)
    rates = {name: len(answers[name]) / times[name] for name in calls}
    gain = rates[OURS] / rates[PLAIN]
    is_same = answers[OURS] == answers[PLAIN]
    cells = {
        "prompt": str(prompt.shape[1]),
        "answer": str(len(answers[OURS])),
        "copied": SHARE.format(_copied_share(prompt[0].tolist(), answers[OURS])),
        "same tokens": "yes" if is_same else "NO",
        **{name: f"{rate:.0f}" for name, rate in rates.items()},
        "speed-up": TIMES.format(gain),
    }
    report.row("Tokens per second with prompt lookup, prompt included", case, cells)
    return gain, is_same


def run(settings, report):
    if not settings.entrants(CONTENDERS):
        return
    cases = {f"{name}-{kind}": (name, text) for name in chat.FORMATS for kind, text in (_quoting() | ORDINARY).items()}
    gains = {}
    costs = {}
    differing = []
    for case in settings.cases(cases):
        name, question = cases[case]
        gain, is_same = _measure(case, chat.generator(name), question, settings, report)
        differing.append(not is_same)
        if question in ORDINARY.values():
            costs[case] = 1 / gain
        else:
            gains[case] = gain
    report.worst_target("An answer that quotes or edits, over plain decoding", gains, at_least=1.8)
    report.worst_target("Time of any other answer over plain decoding", costs, at_most=1.03)
    report.target("Answers that differ from plain decoding's", sum(differing) if differing else None, "{}", at_most=0)
