"""A library checks all of its file of weights, and no file leads a kernel outside it."""

import io
import struct

import numpy as np
import pytest
import torch
from built import assert_close, built
from torch import nn

import fusewright
from fusewright.standalone import checksum

HEADER_BYTES = 64


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Its module, its file of weights, and a function that opens a file with other contents."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("library")
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).bfloat16().float()
    module = built(fusewright.compile(model, torch.ones(2, 5)), folder)

    def open_with(content):
        (folder / "other").unlink(missing_ok=True)
        (folder / "other").write_bytes(content)
        return module.load(folder / "other")

    return module, (folder / "model.weights").read_bytes(), open_with


def test_a_flipped_bit_is_refused_wherever_it_is(library):
    module, whole, open_with = library
    open_with(whole)
    for at in range(len(whole)):
        damaged = bytearray(whole)
        damaged[at] ^= 1 << at % 8
        message = "not a file of weights" if at < 8 else "another build" if at < 40 else "damaged"
        with pytest.raises(module.Error, match=message):
            open_with(damaged)


def test_a_file_that_is_missing_short_or_long_is_refused(library, tmp_path):
    module, whole, open_with = library
    for length in (0, 20, HEADER_BYTES, len(whole) - 256, len(whole) - 1):
        with pytest.raises(module.Error, match="cut short"):
            open_with(whole[:length])
    with pytest.raises(module.Error, match="damaged"):
        open_with(whole + bytes(256))
    for path, message in [(tmp_path / "none", "No such file"), (tmp_path, "not a file")]:
        with pytest.raises(module.Error, match=message):
            module.load(path)


@pytest.mark.parametrize("threads", [1, 3])
def test_damage_and_swaps_are_found_in_a_file_of_many_blocks(tmp_path, threads):
    module = built(fusewright.compile(nn.Embedding(3400, 1000), torch.tensor([1, 2])), tmp_path)
    whole = np.fromfile(tmp_path / "model.weights", np.uint8)
    module.load(threads=threads)
    damaged = [whole.copy() for _ in range(2)]
    damaged[0][len(whole) // 2] ^= 128
    damaged[1][-100] ^= 1
    for nbytes in (4, 64, checksum.STRIPE_BYTES, 4096, checksum.BLOCK_BYTES):
        damaged.append(whole.copy())
        pieces = damaged[-1][HEADER_BYTES : HEADER_BYTES + 4 * nbytes].reshape(4, nbytes)
        pieces[[1, 2]] = pieces[[2, 1]]
    for content in damaged:
        content.tofile(tmp_path / "other")
        with pytest.raises(module.Error, match="their checksum does not match"):
            module.load(tmp_path / "other", threads)


def _sealed(content):
    """With the size and checksum that a writer would give it."""
    content = bytearray(content)
    struct.pack_into("<Q", content, 40, len(content))
    struct.pack_into("<Q", content, 56, checksum.checksum_of(io.BytesIO(content[HEADER_BYTES:])))
    return content


def test_a_right_checksum_does_not_let_a_part_reach_outside_the_file(library):
    module, whole, open_with = library
    assert _sealed(whole) == whole
    (count,) = struct.unpack_from("<Q", whole, 48)
    table = len(whole) - 8 * count
    offsets = struct.unpack_from(f"<{count}Q", whole, table)
    last_packed = max(offsets)
    assert struct.unpack_from("<q", whole, last_packed) == (1,)  # bfloat16

    def with_word(at, value):
        return whole[:at] + struct.pack("<Q", value) + whole[at + 8 :]

    forged = [with_word(last_packed, tag) for tag in (0, 3, 6, 99, 2**32 + 1, 2**64 - 1)]  # 0 is twice as large
    for part, offset in enumerate(offsets):
        forged += [with_word(table + 8 * part, each) for each in (offset + 4, len(whole), 2**63, 2**64 - 64)]
    forged += [whole[:HEADER_BYTES], whole[:HEADER_BYTES] + whole[-256:]]
    for content in forged:
        with pytest.raises(module.Error, match="does not fit"):
            open_with(_sealed(content))


class Odd(nn.Module):
    """Has tensors that are empty, of rank 0, transposed, with gaps, repeated, tied, or of a rare dtype."""

    def __init__(self):
        super().__init__()
        self.register_buffer("empty", torch.zeros(0, 4))
        self.register_buffer("empty_state", torch.zeros(0))
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("transposed", torch.randn(5, 4).T)
        self.register_buffer("with_gaps", torch.randn(4, 6)[:, ::2])
        self.register_buffer("repeated", torch.randn(1, 4).expand(3, 4))
        self.register_buffer("mask", torch.tensor([True, False, True, True]))
        self.doubles = nn.Linear(4, 3).double()
        self.halves = nn.Linear(4, 3).half()
        self.table = nn.Embedding(6, 4)

    def forward(self, x):
        self.empty_state.add_(1)
        self.count.add_(1)
        constant = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]])
        products = x @ self.transposed, x @ self.with_gaps, x @ constant, x @ self.table.weight.T
        layers = self.doubles(x.double()), self.halves(x.half()), self.table(self.count)
        return *products, *layers, torch.cat([x, self.empty]), x * self.repeated * self.mask, self.transposed


def test_each_part_has_the_size_that_the_layout_gives_it(tmp_path):
    model = Odd().requires_grad_(False)
    x = torch.randn(3, 4)
    opened = built(fusewright.compile(model, x), tmp_path).load()
    for _ in range(2):
        assert_close(opened(x.numpy()), model(x))
