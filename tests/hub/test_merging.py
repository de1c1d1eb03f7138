"""The merger, on a function that runs only when the test lets it."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fusewright import FusewrightError
from fusewright.hub.errors import BusyError, TooLargeError
from fusewright.hub.merging import Merger

PATIENCE = 60


class Panic(BaseException):
    pass


def doubled(inputs):
    if "panic" in inputs:
        raise Panic("in Rust")
    if "bad" in inputs:
        raise ValueError("a bad input")
    return [each * 2 for each in inputs]


class Held:
    """A merger whose worker is in the middle of a batch, until `release`."""

    def __init__(self):
        self.batches = []
        self._started, self._released = queue.SimpleQueue(), queue.SimpleQueue()
        self.merger = Merger(self._run)
        self.submit(["first"])
        self._started.get(timeout=PATIENCE)

    def _run(self, inputs):
        if inputs == ["first"]:
            self._started.put(None)
            self._released.get(timeout=PATIENCE)
        else:
            self.batches.append(inputs)
        return doubled(inputs)

    def submit(self, inputs, size=50):
        return self.merger.submit(inputs, [size] * len(inputs), list, "input")

    def release(self):
        self._released.put(None)
        self.merger.close()


@pytest.fixture
def held():
    yield (held := Held())
    held.release()


def test_requests_that_wait_become_one_batch(held):
    futures = [held.submit([number]) for number in range(32)]
    held.release()
    assert held.batches == [list(range(32))]
    assert [each.result() for each in futures] == [[2 * number] for number in range(32)]


def test_a_small_request_is_in_the_next_batch_and_a_large_one_is_cut(held):
    large, small = held.submit(list(range(2048))), held.submit(["small"])
    held.release()
    assert "small" in held.batches[0]
    assert max(map(len, held.batches)) < 100
    assert (small.result(), large.result()) == (["smallsmall"], list(range(0, 4096, 2)))


@pytest.mark.parametrize(("fault", "error"), [("bad", ValueError), ("panic", FusewrightError)])
def test_a_request_that_fails_does_so_alone(held, fault, error):
    futures = [held.submit([number, fault if number == 5 else 0, *[1] * 40]) for number in range(9)]
    held.release()
    assert isinstance(futures.pop(5).exception(), error)
    assert [each.result() for each in futures] == [[2 * n, 0, *[2] * 40] for n in range(9) if n != 5]


def test_a_cancelled_request_is_not_run(held):
    gone, kept = held.submit(["gone"]), held.submit(["kept"])
    assert gone.cancel()
    assert wait([gone], timeout=0).done == {gone}
    held.release()
    assert (held.batches, kept.result()) == ([["kept"]], ["keptkept"])


def test_a_request_is_cancelled_part_of_the_way():
    batches, futures = [], queue.SimpleQueue()

    def run(inputs):
        batches.append(inputs)
        futures.get(timeout=PATIENCE).cancel()
        return inputs

    merger = Merger(run)
    futures.put(future := merger.submit(range(2048), [50] * 2048, list, "input"))
    merger.close()
    assert (future.cancelled(), len(batches)) == (True, 1)


@pytest.mark.parametrize(("count", "size"), [(2048, 1), (40, 200_000)], ids=["inputs", "characters"])
def test_a_full_queue_refuses_large_requests_before_small_ones(held, count, size):
    futures = []
    with pytest.raises(BusyError):
        for _ in range(8):
            futures.append(held.submit([0] * count, size))
    assert not held.submit([1]).done()
    futures[0].cancel()
    assert not held.submit([0] * count, size).done()
    with pytest.raises(TooLargeError, match="the limit is") as refusal:
        held.submit([0] * (count + 1), size)
    assert refusal.value.param == "input"


def test_random_clients_each_get_their_own_answers():
    merger = Merger(doubled)

    def client(seed):
        rng = random.Random(seed)
        for _ in range(100):
            inputs = [rng.random() if rng.random() < 0.995 else "bad" for _ in range(rng.choice([1, 2, 50]))]
            future = merger.submit(inputs, [rng.choice([0, 30, 5000]) for _ in inputs], list, "input")
            if rng.random() < 0.3 and future.cancel():
                continue
            if "bad" in inputs:
                assert isinstance(future.exception(PATIENCE), ValueError)
            else:
                assert future.result(PATIENCE) == doubled(inputs)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))
    merger.close()
    assert not merger._requests and not any(merger._load.values())
