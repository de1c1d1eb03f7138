import io
import pickle

import pytest
import torch
from helpers import loaded, run_python
from torch.utils.dlpack import from_dlpack, to_dlpack

import fusewright
from fusewright.runtime import outputs

NBYTES = outputs.SMALLEST_POOLED
ZEROS, ONES = torch.zeros(NBYTES // 4), torch.ones(NBYTES // 4)


@pytest.fixture(scope="module")
def increment():
    compiled = loaded(lambda x: (x + 1,), ZEROS)
    return lambda x: compiled([x])[0]


@pytest.fixture(autouse=True)
def empty_pool():
    fusewright.empty_cache()


def pool():
    stats = fusewright.stats()
    return stats["output_pool_bytes"], stats["output_pool_idle_bytes"]


def take(nbytes):
    return outputs.empty((nbytes,), (1,), torch.uint8, nbytes)


def test_a_dropped_output_is_recycled(increment):
    hits = fusewright.stats()["output_pool_hits"]
    assert len({increment(ZEROS).data_ptr() for _ in range(5)}) == 1
    assert fusewright.stats()["output_pool_hits"] == hits + 4
    assert pool() == (NBYTES, NBYTES)


def test_small_outputs_are_not_pooled():
    take(NBYTES - 1)
    assert pool() == (0, 0)


HOLDERS = {
    "tensor": (lambda tensor: tensor, lambda held: held),
    "view": (lambda tensor: tensor[5:9], lambda held: held),
    "detached": (torch.Tensor.detach, lambda held: held),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "dlpack": (to_dlpack, from_dlpack),
    "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "lazy clone": (torch._lazy_clone, lambda held: held),
    "saved for backward": (
        lambda tensor: tensor * torch.ones(1, requires_grad=True),
        lambda held: held.grad_fn._saved_self,
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_is_still_held_is_never_overwritten(increment, holder):
    hold, read = HOLDERS[holder]
    held = hold(increment(ZEROS))
    assert increment(ONES).eq(2).all()
    assert read(held).eq(1).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.resize_(NBYTES),
        lambda tensor: tensor.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
    ],
    ids=["grown", "freed", "shared", "pinned by numpy"],
)
def test_changed_storage_is_not_handed_out_again(increment, change):
    change(increment(ZEROS))
    result = increment(ONES)
    storage = result.untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), storage.resizable()) == (NBYTES, False, True)
    assert result.eq(2).all()


def test_grown_storage_does_not_hide_from_the_bound():
    take(NBYTES).resize_(8 * NBYTES)
    take(2 * NBYTES)
    assert pool() == (2 * NBYTES, 2 * NBYTES)


def test_outputs_resize_pickle_and_save(increment):
    result, file = increment(ZEROS), io.BytesIO()
    torch.save(result, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), ONES)
    assert torch.equal(pickle.loads(pickle.dumps(result)), ONES)
    assert torch.equal(result.resize_(2, len(ONES))[0], ONES)


def test_the_pool_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(outputs, "MOST_BYTES", 5 * NBYTES)
    for multiple in (1, 2, 3, 6):
        take(multiple * NBYTES)
    assert pool() == (5 * NBYTES, 5 * NBYTES)


def test_the_pool_is_bounded_in_entries(monkeypatch, increment):
    monkeypatch.setattr(outputs, "MOST_ENTRIES", 3)
    kept = [increment(ZEROS + number) for number in range(6)]
    assert pool() == (3 * NBYTES, 0)
    assert [each[-1].item() for each in kept] == [1, 2, 3, 4, 5, 6]


def test_empty_cache_spares_tensors_in_use(increment):
    kept = increment(ZEROS)
    increment(ZEROS)
    fusewright.empty_cache()
    assert pool() == (0, 0)
    increment(ONES)
    assert torch.equal(kept, ONES)


def test_an_output_sent_to_another_process_keeps_its_values():
    run_python("""
import torch
from helpers import loaded

def receive(connection):
    tensor = connection.recv()
    connection.send("received")
    connection.recv()
    connection.send(bool((tensor.numpy() == 1).all()))

zeros = torch.zeros(1 << 18)
compiled = loaded(lambda x: (x + 1,), zeros)
context = torch.multiprocessing.get_context("fork")
here, there = context.Pipe()
context.Process(target=receive, args=(there,), daemon=True).start()
here.send(compiled([zeros])[0])
here.recv()
compiled([zeros + 5])
here.send("look now")
assert here.recv()
""")
