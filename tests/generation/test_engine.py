"""The engine with no model: a runner that only checks that each text finds its own tokens in its blocks."""

import contextlib
import functools
import gc
import itertools
import os
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusewright.generation.contract import BLOCK
from fusewright.generation.engine.cache import Cache, Entry
from fusewright.generation.engine.engine import Engine
from fusewright.generation.reads import Continuation, Prompt, Source

LONGEST = 70
POISON = 99  # a step that reads this token fails
WAIT = 60  # seconds, after which a thread is taken to hang


def answer(tokens, source=None):
    """What the stand-in gives for logits: it depends on every token, and on the source."""
    return hash((*tokens, None if source is None else tuple(source.tolist()))) % 5


class Runner:
    def __init__(self, facts, blocks, states):
        self.cache = types.SimpleNamespace(blocks=blocks, states=states)
        self.facts = facts
        self.slots = {}
        self.states = {}
        self.steps = []
        self.before_step = lambda step: None

    def slot(self, blocks, place):
        assert 0 <= blocks[place // BLOCK] < self.cache.blocks
        return blocks[place // BLOCK], place % BLOCK

    def run(self, step):
        self.before_step(step)
        counts = [each.stop - each.start for each in step.pieces]
        self.steps.append(counts)
        layout = self.facts["layout"]
        assert min(counts) > 0 and (sum(counts) if layout == "packed" else max(counts)) <= self.facts["chunk"]
        assert len(counts) == 1 or layout == "packed" or (layout == "rows" and max(counts) == 1)
        for source, destination in step.block_copies:
            self.slots |= {(destination, at): self.slots.get((source, at)) for at in range(BLOCK)}
        for source, destination in step.state_copies:
            self.states[destination] = self.states[source]
        for each in step.encodings:
            self.slots |= {self.slot(each.blocks, at): token for at, token in enumerate(each.inputs.tolist())}
        for text, start, stop, _ in step.pieces:
            new = [each[0] for each in [*text.tokens, *text.draft][start:stop]]
            self.slots |= {self.slot(text.blocks, at): token for at, token in enumerate(new, start)}
            if self.cache.states:
                assert 0 <= text.state < self.cache.states
                self.states[text.state] = (self.states[text.state] if start else []) + new
            if POISON in new:
                raise IndexError("poison")
        return [self.logits(*each) for each in step.pieces]

    def logits(self, text, start, stop, wanted):
        held = [self.slots[self.slot(text.blocks, at)] for at in range(stop)]
        assert not self.cache.states or self.states[text.state] == held
        source = text.source and torch.tensor(
            [self.slots[self.slot(text.source.blocks, at)] for at in range(len(text.source.mask))]
        )
        return [answer(held[:length], source) for length in range(stop - wanted + 1, stop + 1)]


def make(layout="packed", blocks=200, states=0, chunk=8, has_source=False):
    facts = {"layout": layout, "chunk": chunk, "takes_positions": True, "rescales_after": None, "rereads": False}
    facts["source"] = {"kind": "tokens"} if has_source else None
    runner = Runner(facts, blocks, states)
    return Engine(runner, facts), runner


def greedy(prompt, count, streamer=None, each_token=lambda tokens: None):
    tokens = list(prompt)
    (logits,) = yield [Prompt(prompt)]
    while True:
        assert logits[0] == answer(tokens)
        tokens.append(logits[0])
        each_token(tokens)
        if streamer is not None:
            streamer.put(tokens[-1])
        if len(tokens) == len(prompt) + count:
            return tokens
        (logits,) = yield [Continuation(0, tokens[-1:])]


def generate(engine, prompt, count, streamer=None, **user_code):
    return engine.run(lambda own: greedy(prompt, count, own, **user_code), streamer, runs_user_code=bool(user_code))


def random_search(seed, has_source):
    """Forks, drops, drafts and starts texts at random, and checks all the logits. It returns how many rounds it had."""
    draw = random.Random(seed)
    sources = [Source(torch.tensor(draw.choices(range(3), k=draw.randint(1, 20)))) for _ in range(2)]

    def prompt():
        tokens = [1] * draw.choice([0, 16, 20, 40]) + draw.choices(range(2), k=draw.randint(1, 10))
        return Prompt(tokens, None, draw.choice(sources) if has_source else None)

    reads = [prompt() for _ in range(draw.randint(1, 3))]
    texts = [(each.tokens, each.source, ()) for each in reads]
    rounds = draw.randint(1, 6)
    for _ in range(rounds):
        logits = yield reads
        for (tokens, source, draft), own in zip(texts, logits, strict=True):
            wanted = [answer([*tokens, *draft[:count]], source and source.inputs) for count in range(len(draft) + 1)]
            assert own and own == wanted[: len(own)]
        before = texts
        reads = []
        texts = []
        for number in draw.choices(range(len(before)), k=draw.randint(1, 4)):
            tokens, source, draft = before[number]
            accepted = min(draw.randrange(len(logits[number])), 1)
            new = draw.choices(range(2), k=draw.choice([1, 1, 1, 2]))
            reads.append(Continuation(number, new, draw.choices(range(2), k=draw.choice([0, 0, 2])), accepted))
            texts.append(([*tokens, *draft[:accepted], *new], source, reads[-1].draft))
        if draw.random() < 0.1:
            reads.append(prompt())
            texts.append((reads[-1].tokens, reads[-1].source, ()))
    return rounds


def assert_holds_only_what_it_may_forget(engine, runner):
    wait_until(lambda: not engine._is_working)
    memory = engine._batch._scheduler._memory
    while memory._forget_one():
        pass
    assert memory._blocks.free == runner.cache.blocks
    assert memory._states is None or memory._states.free == runner.cache.states
    assert not engine._calls and not engine._batch._requests and not engine._batch._scheduler._texts


@pytest.mark.parametrize("has_source", [False, True])
@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize(
    ("layout", "has_states"), [("packed", False), ("rows", True), ("single", False), ("single", True)]
)
def test_random_searches_each_see_their_own_text_however_small_the_cache(layout, has_states, is_tight, has_source):
    cache = Cache(
        [Entry((1,), torch.uint8)],
        [Entry((1,), torch.uint8)] * has_states,
        {
            **{"max_length": LONGEST, "batch_size": 1, "source": {"max_length": 20} if has_source else None},
            "cache_bytes": 6 + 2 * has_source + 2 * has_states if is_tight else None,
        },
    )
    engine, runner = make(layout, cache.blocks, cache.states, has_source=has_source)
    runner.before_step = lambda step: time.sleep(0)

    def run(seed):
        return engine.run(lambda _: random_search(seed, has_source), None, runs_user_code=seed % 3 == 0)

    assert all(map(run, range(20)))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(20, 140), timeout=WAIT))
    assert_holds_only_what_it_may_forget(engine, runner)


def test_a_prompt_is_read_from_where_it_leaves_any_earlier_text():
    engine, runner = make(chunk=64)
    chats = [generate(engine, [7] * 20 + [number] * 15, 3) for number in range(10, 16)]
    assert [each[0] for each in runner.steps] == [35, 1, 1] + [15, 1, 1] * 5
    runner.steps.clear()
    for chat in chats:
        generate(engine, [*chat, 8, 8], 1)
    assert runner.steps == [[3]] * 6


def test_with_recurrent_states_a_chat_goes_on_from_its_last_turn():
    engine, runner = make("rows", states=4, chunk=64)
    chat = generate(engine, [7] * 20, 3)
    generate(engine, [*chat, 8, 8], 1)
    generate(engine, chat[:10], 1)
    assert runner.steps == [[20], [1], [1], [3], [10]]


class Meeting:
    """Starts a second call when the first has its first token, and holds the steps until that call has joined."""

    def __init__(self, engine, runner, second):
        self.pool = ThreadPoolExecutor(1)
        self.future = None

        def before_step(step):
            if len(runner.steps) == 1 and self.future is None:
                self.future = self.pool.submit(second)
                wait_until(lambda: not engine._inbox.empty())

        runner.before_step = before_step

    def result(self):
        return self.future.result(WAIT)


def wait_until(test):
    deadline = time.monotonic() + WAIT
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_long_prompt_shares_each_of_its_chunks_with_a_text_that_decodes():
    engine, runner = make()
    meeting = Meeting(engine, runner, lambda: generate(engine, [2] * 400, 2000))
    meet = runner.before_step

    def before_step(step):
        meet(step)
        time.sleep(0.001)  # lets the first call hand itself over

    runner.before_step = before_step
    generate(engine, [1], 100)
    meeting.result()
    first = runner.steps.index([1, 7])
    assert runner.steps[first : first + 20] == [[1, 7]] * 20 and [1, 1] in runner.steps


@pytest.mark.parametrize("how", ["processor", "streamer", "interrupt", "step"])
def test_one_that_fails_leaves_the_other_running_and_frees_its_place(how):
    engine, runner = make()
    error = KeyboardInterrupt if how == "interrupt" else IndexError

    def fail(_):
        raise error

    def failing():
        with pytest.raises(error):
            if how == "step":
                generate(engine, [2, POISON], 10**9)
            elif how == "processor":
                generate(engine, [2, 2], 10**9, each_token=fail)
            else:
                generate(engine, [2, 2], 10**9, types.SimpleNamespace(put=fail, end=None))
        return True

    meeting = Meeting(engine, runner, failing)
    assert len(generate(engine, [1], 60)) == 61 and meeting.result()
    assert_holds_only_what_it_may_forget(engine, runner)


@pytest.mark.parametrize("how", ["streamer", "processor"])
def test_a_call_whose_own_code_is_stuck_holds_up_nobody_even_with_a_full_cache(how):
    engine, _ = make(blocks=5)
    is_stuck = threading.Event()
    may_go_on = threading.Event()

    def wait(_):
        is_stuck.set()
        assert may_go_on.wait(WAIT)

    code = {"each_token": wait} if how == "processor" else {"streamer": types.SimpleNamespace(put=wait, end=None)}
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(generate, engine, [1] * 50, 5, **code)
        assert is_stuck.wait(WAIT)
        assert len(generate(engine, [2] * 50, 10)) == 60
        may_go_on.set()
        assert len(stuck.result(WAIT)) == 55


def test_a_callback_may_itself_generate():
    engine, _ = make(blocks=5)
    assert len(generate(engine, [1] * 50, 3, each_token=lambda _: generate(engine, [2] * 50, 2))) == 53


def test_a_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable():
    engine, runner = make(blocks=5)

    def interrupt(step):
        if len(runner.steps) == 3:
            runner.steps.append([])
            raise KeyboardInterrupt

    runner.before_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        generate(engine, [1] * 50, 5)
    assert len(generate(engine, [1] * 50, 5)) == 55
    assert_holds_only_what_it_may_forget(engine, runner)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_was_forked_during_a_step_can_generate():
    engine, runner = make()
    in_step = threading.Event()
    may_go_on = threading.Event()
    runner.before_step = lambda _: (in_step.set(), may_go_on.wait(WAIT))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(generate, engine, [1], 2)
        assert in_step.wait(WAIT)
        if not (child := os.fork()):
            try:
                runner.before_step = lambda _: None
                threading.Timer(WAIT, os._exit, [2]).start()
                os._exit(len(generate(engine, [2], 3)) != 4)
            finally:
                os._exit(1)
        may_go_on.set()
        assert future.result(WAIT) and os.waitpid(child, 0)[1] == 0


def test_the_worker_ends_with_its_engine():
    engine, runner = make()
    meeting = Meeting(engine, runner, functools.partial(generate, engine, [2], 5))
    assert generate(engine, [1], 60) and meeting.result()
    thread = engine._worker._thread
    meeting.pool.shutdown()
    runner.before_step = None
    del engine, meeting
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_a_source_is_encoded_once_for_prompts_of_several_rounds():
    engine, runner = make(has_source=True)
    encodings = []
    runner.before_step = lambda step: encodings.extend(step.encodings)
    source = Source(torch.arange(5))

    def search(_):
        for tokens in ([1], [1, 2, 3], [1, 2]):
            assert (yield [Prompt(tokens, None, source)]) == [[answer(tokens, source.inputs)]]

    engine.run(search, None, runs_user_code=False)
    assert len(encodings) == 1


def test_a_newcomer_waits_for_the_cache_of_a_call_with_a_slow_processor(monkeypatch):
    monkeypatch.setattr("fusewright.generation.engine.engine._LONGEST_WAIT_FOR_ROOM", WAIT)
    engine, runner = make(blocks=5)
    slow = {"each_token": lambda _: time.sleep(0.005)}
    meeting = Meeting(engine, runner, lambda: generate(engine, [2] * 50, 10, **slow))
    assert generate(engine, [1] * 50, 10, **slow) and meeting.result()
    assert sum(map(sum, runner.steps)) == 2 * 59


def test_beside_a_processor_a_streamer_hears_each_token_at_once():
    engine, _ = make()
    heard = []

    def search(streamer):
        yield [Prompt([1])]
        streamer.put(5)
        return list(heard)

    assert engine.run(search, types.SimpleNamespace(put=heard.append), runs_user_code=True) == [5]


def test_a_call_that_fills_every_step_lets_a_newcomer_in():
    engine, runner = make(chunk=8)
    is_done = threading.Event()

    def crowd(_):
        yield [Prompt([1])]
        yield [Continuation(0, [1])] * 8
        for _ in range(200):
            if is_done.is_set():
                return True
            time.sleep(0.001)
            yield [Continuation(at, [1]) for at in range(8)]

    meeting = Meeting(engine, runner, lambda: generate(engine, [2] * 3, 2) and is_done.set())
    assert engine.run(crowd, None, runs_user_code=False)
    meeting.result()


@pytest.mark.parametrize("has_company", [False, True])
def test_a_ctrl_c_at_any_line_leaves_the_others_running_and_nothing_behind(has_company):
    engine, runner = make()
    must_stop = threading.Event()

    def company():
        while has_company and not must_stop.is_set():
            generate(engine, [3] * 9, 4)
        return True

    def interrupting(calls):
        def profile(frame, event, _):
            # Python takes a signal as a function starts, and after one of C's has returned.
            if event in ("call", "c_return") and "generation/engine" in frame.f_code.co_filename:
                # In a generator that is being closed, Python would only print it.
                if frame.f_code.co_name != "<genexpr>" and next(calls) == 0:
                    raise KeyboardInterrupt

        return profile

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(company)
        try:
            for before in range(250):
                sys.setprofile(interrupting(itertools.count(before, -1)))
                with contextlib.suppress(KeyboardInterrupt):
                    generate(engine, [1] * 9, 2)
                sys.setprofile(None)
        finally:
            must_stop.set()
        assert other.result(WAIT)
    assert generate(engine, [1] * 9, 2)
    assert_holds_only_what_it_may_forget(engine, runner)
