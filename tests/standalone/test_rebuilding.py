"""New weights for a library that is already built, and new builds in a folder whose library is already loaded."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from built import assert_close, built, module_in
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.llvm.target import host_target
from fusewright.standalone import build, platforms

SHAPES = ({0: Dim("batch", max=9)},)


class Net(nn.Module):
    """Has weights that are read as they are, folded, packed, folded and packed, and updated."""

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 64))
        self.first = nn.Linear(64, 64)
        self.second = nn.Linear(64, 64)
        self.norm = nn.LayerNorm(64)
        self.register_buffer("total", torch.zeros(64))
        self.eval().requires_grad_(False)

    def forward(self, x):
        y = self.norm(self.second(self.first(self.cnn(x)).tanh()))
        return y + self.total.add_(y.sum(0))


def trained():
    model = Net()
    for each in model.state_dict().values():
        if each.is_floating_point():
            each += torch.rand_like(each) / 8
    return model


def special():
    """Its values allow what others' do not: weights in 16 bits, and one copy of those that are equal."""
    model = Net().bfloat16().float()
    model.second.load_state_dict(model.first.state_dict())
    return model


def compiled(model, **options):
    return fusewright.compile(model, (torch.randn(2, 3, 4, 4),), dynamic_shapes=SHAPES, **options)


def assert_runs_as(opened, reference):
    for rows in (3, 1):
        x = torch.randn(rows, 3, 4, 4)
        assert_close(opened(x.numpy()), reference(x), atol=1e-4, rtol=1e-4)


def stamps(folder):
    return {each.name: (each.stat().st_ino, each.stat().st_mtime_ns) for each in folder.iterdir()}


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(build, "_build_library", None)


@pytest.mark.parametrize("makers", [(special, trained), (trained, special)])
def test_other_weights_replace_only_their_file_and_need_no_compiling(tmp_path, monkeypatch, makers):
    old, new = (make() for make in makers)
    module = built(compiled(old), tmp_path)
    opened_before = module.load()
    before = stamps(tmp_path)
    sizes = {makers[0]: (tmp_path / "model.weights").stat().st_size}
    forbid_compiling(monkeypatch)
    compiled(new).build(tmp_path)
    assert [name for name, stamp in stamps(tmp_path).items() if stamp != before[name]] == ["model.weights"]
    assert_runs_as(module.load(), new)
    assert_runs_as(opened_before, old)
    sizes[makers[1]] = (tmp_path / "model.weights").stat().st_size
    assert sizes[special] < sizes[trained] / 2


@pytest.mark.parametrize("quantize", ["int8", "int4", "bfloat16"])
def test_a_library_takes_other_quantised_weights_but_not_another_format(tmp_path, monkeypatch, quantize):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", platforms.variants_of(platforms.find_platform(None))[-1].target.name)
    module = built(compiled(special(), quantize=quantize), tmp_path / "first")
    new = compiled(trained(), quantize=quantize)
    new.build(tmp_path / "second")
    assert_runs_as(module.load(tmp_path / "second/model.weights"), new)
    compiled(trained()).build(tmp_path / "plain")
    with pytest.raises(module.Error, match="another build"):
        module.load(tmp_path / "plain/model.weights")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_loaded_state_dict_reaches_the_library_with_no_compiling(tmp_path, monkeypatch, quantize):
    program = compiled(special(), quantize=quantize)
    module = built(program, tmp_path)
    module.load()
    new = trained()
    forbid_compiling(monkeypatch)
    program.load_state_dict(new.state_dict())
    program.build(tmp_path)
    assert_runs_as(module.load(), program if quantize else new)


def test_with_no_cache_the_same_library_is_still_left_untouched(tmp_path, monkeypatch):
    module = built(compiled(special()), tmp_path / "out")
    before = stamps(tmp_path / "out")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "empty"))
    new = trained()
    compiled(new).build(tmp_path / "out")
    assert stamps(tmp_path / "out")["libmodel.so"] == before["libmodel.so"]
    assert_runs_as(module.load(), new)


def test_weights_may_come_from_an_archive_on_a_machine_that_schedules_otherwise(tmp_path, monkeypatch):
    module = built(compiled(special()), tmp_path / "here")
    new = trained()
    compiled(new).save(tmp_path / "new.fw")
    monkeypatch.setattr(platforms, "host_target", lambda: replace(host_target(), cpu="generic", l2_bytes=1 << 16))
    fusewright.load(tmp_path / "new.fw").build(tmp_path / "there")
    assert (tmp_path / "here/libmodel.so").read_bytes() != (tmp_path / "there/libmodel.so").read_bytes()
    assert_runs_as(module.load(tmp_path / "there/model.weights"), new)


def test_a_file_that_is_damaged_or_gone_is_written_again(tmp_path):
    model = trained()
    program = compiled(copy.deepcopy(model))
    program.build(tmp_path)
    (tmp_path / "libmodel.so").write_bytes(b"damaged")
    (tmp_path / "model.py").unlink()
    program.build(tmp_path)
    assert_runs_as(module_in(tmp_path).load(), model)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.sin, torch.cos),
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x[:2], lambda x: x[1:]),
        (lambda x: x * torch.tensor(2.0), lambda x: x * torch.tensor(3.0)),
    ],
)
def test_another_model_with_the_same_weights_never_runs_as_the_old_one(tmp_path, old, new):
    x = torch.tensor([1.0, 2.0, 3.0])
    for _ in range(2):
        assert_close(built(fusewright.compile(old, x), tmp_path).load()(x.numpy()), old(x))
    module = built(fusewright.compile(new, x), tmp_path)
    try:
        opened = module.load()
    except module.Error as error:
        assert "a new build needs a new process or another folder" in str(error)
    else:  # the two differ only in a tensor, which the file holds
        np.testing.assert_allclose(opened(x.numpy()), new(x))
