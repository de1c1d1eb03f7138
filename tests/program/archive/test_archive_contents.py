"""Whatever `save` writes, `load` reads: in every dtype, and under any name."""

import json
import logging
import os
import pickle
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from edited_archives import members, rewritten
from torch import nn

import fusewright
from fusewright.program.archive import atomic_file
from fusewright.program.archive import value_json as values

EVERY_DTYPE = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
# PyTorch cannot copy integers of fewer than 8 bits, and quantised ones have scales.
UNCOPIED = [each for each in EVERY_DTYPE if each.itemsize == 1 and "int" in str(each) and str(each)[-1] != "8"]
DTYPES = [each for each in EVERY_DTYPE if each not in UNCOPIED and not str(each).startswith("torch.q")]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(autouse=True)
def without_structured_logs(monkeypatch):
    """pytest listens to every log, and PyTorch 2.11 then prints each graph, which it cannot do for some dtypes."""
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))


def matrix(dtype):
    return torch.randint(2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8).view(dtype)


def bits_of(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8)


def assert_same_bits(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        assert (each.dtype, each.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(bits_of(each), bits_of(wanted))


class Holding(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, arguments):
        return [each.clone() for each in (*self.buffers(), *arguments)]


def test_weights_and_arguments_of_every_dtype(tmp_path):
    forms = (lambda x: x.T, lambda x: x[0, 1], lambda x: x[:0])
    tensors = [form(matrix(dtype)) for dtype in DTYPES for form in forms] + [torch.randn(3, dtype=torch.cfloat).conj()]
    model, arguments = Holding({f"t{at}": each for at, each in enumerate(tensors)}), list(map(matrix, DTYPES))
    (program := fusewright.compile(model, (arguments,))).save(path := tmp_path / "all.fw")
    for each in (fusewright.load(path), fusewright.load(path, recompile=True), pickle.loads(pickle.dumps(program))):
        assert_same_bits(each(arguments), model(arguments))


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2], ids=str)
def test_weights_that_early_archives_stored_under_their_own_dtype(dtype, tmp_path):
    model = Holding({"scale": matrix(dtype)})
    fusewright.compile(model, ([],)).save(path := tmp_path / "early.fw")
    rewritten(path, path, contents={"weights/0000.safetensors": safetensors.torch.save({"scale": model.scale})})
    assert_same_bits(fusewright.load(path)([]), model([]))


def test_a_pickle_carries_state_of_every_dtype():
    class Swapping(Holding):
        def forward(self, arguments):
            before = super().forward([])
            for state, each in zip(self.buffers(), arguments, strict=True):
                state.copy_(each)
            return before

    model, arguments = Swapping({f"t{at}": matrix(each) for at, each in enumerate(DTYPES)}), list(map(matrix, DTYPES))
    (program := fusewright.compile(model, (arguments,)))(arguments)
    assert_same_bits(pickle.loads(pickle.dumps(program))(arguments), arguments)


def test_constants_keep_their_bits_and_strides():
    forms = (lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0, 1].expand(2, 2), lambda x: x[:0])
    lazy = torch.randn(1, dtype=torch.cfloat).conj()
    for tensor in [lazy, lazy.imag, *(form(matrix(dtype)) for dtype in DTYPES for form in forms)]:
        found = values.decode(json.loads(json.dumps(values.encode(tensor))))
        assert_same_bits([found], [tensor])
        assert tensor.numel() < 2 or found.stride() == tensor.stride()
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(fusewright.FusewrightError, match="cannot save"):
            values.encode(tensor)


def test_a_constant_in_a_branch(tmp_path):
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x * torch.tensor([1j, 2], dtype=torch.cdouble), lambda x: x * 1j, (x,))

    x = torch.ones(2, dtype=torch.double)
    fusewright.compile(branching, (x,)).save(path := tmp_path / "branch.fw")
    for recompile in (False, True):
        assert torch.equal(fusewright.load(path, recompile)(x), x * torch.tensor([1j, 2]))


def test_a_fixed_argument_from_numpy(tmp_path):
    arguments = torch.ones(2), np.float64(2.5)
    fusewright.compile(lambda x, scale: x * scale, arguments).save(path := tmp_path / "fixed.fw")
    assert fusewright.load(path)(*arguments).tolist() == [2.5, 2.5]


def test_weights_with_odd_names(tmp_path):
    model = Holding({name: torch.randn(2) for name in ("__metadata__", "#0", "\udcff", "模", 'a "b"')})
    fusewright.compile(model, ([],)).save(path := tmp_path / "names.fw")
    assert_same_bits(fusewright.load(path)([]), model([]))


@pytest.fixture(scope="module")
def program():
    return fusewright.compile(lambda x: x + 1, (torch.ones(2),))


def assert_saves(program, path):
    for _ in ("new", "replaced"):
        program.save(path)
        assert fusewright.load(path)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "name", ["模" * 84 + ".fw", "a" * 255, "😀" * 63, os.fsdecode(b"\xff" * 255), " \n"], ids=range(5)
)
def test_any_legal_file_name(program, name, tmp_path):
    assert_saves(program, tmp_path / name)
    assert os.listdir(tmp_path) == [name]


def test_paths_at_and_beyond_the_longest(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    room = os.pathconf(".", "PC_PATH_MAX") - len("/m\0")
    os.makedirs(folder := (("d" * 199 + "/") * 99)[:room])
    assert_saves(program, f"{folder}/m")
    monkeypatch.chdir(folder)
    assert_saves(program, "m")
    assert os.listdir() == ["m"]


def test_links_and_permissions_stay_and_only_files_are_replaced(program, tmp_path):
    (tmp_path / "inner").mkdir()
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "inner" / "link").symlink_to("../file")
    assert_saves(program, link)
    assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode), "graph.json" in members(file)) == (True, 0o600, True)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name, message in {"pipe": "regular file", "loop": "links", "inner": "directory", "a" * 256: "too long"}.items():
        with pytest.raises(OSError, match=message):
            program.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "inner", "loop", "pipe"]


def test_files_are_replaced_by_their_paths_where_folders_cannot_be_opened(program, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_file, "sys", SimpleNamespace(platform="win32"))
    for name in ("O_DIRECTORY", "fchmod"):
        monkeypatch.delattr(os, name)
    (tmp_path / "inner").mkdir()
    (link := tmp_path / "inner" / "link").symlink_to("../file")
    for path in (tmp_path / "file", link):
        assert_saves(program, path)
    with pytest.raises(IsADirectoryError):
        program.save(tmp_path / "inner")
    with pytest.raises(ZeroDivisionError), atomic_file.replacing(link) as file:
        assert len(os.listdir(tmp_path)) == 3
        file.write(bytes(1 // 0))
    assert link.is_symlink() and "graph.json" in members(link) and sorted(os.listdir(tmp_path)) == ["file", "inner"]
