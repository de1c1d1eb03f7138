"""All the instruction sets of a library share one copy of the transformed weights, and each has its own strips."""

import platform

import pytest
import torch
from built import assert_close, compile_c, module_in, run_example
from programs import on_arm
from torch import nn

import fusewright
from fusewright.llvm.target import named_targets


@pytest.fixture(scope="module")
def cnn():
    torch.manual_seed(0)
    block = nn.Conv2d(16, 136, 1), nn.ReLU6(), nn.Conv2d(136, 136, 3, 2, 1, groups=136), nn.Conv2d(136, 40, 1)
    model = nn.Sequential(*block, nn.ReLU(), nn.Conv2d(40, 72, 3, padding=1)).requires_grad_(False)
    x = torch.randn(1, 16, 70, 63)
    program = fusewright.compile(model, x)
    source = "".join(each.source for each in program.report.kernels)
    assert "for each strip" in source
    assert "for squares of" in source
    return program, x, model(x)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs what is built for this machine")
def test_each_instruction_set_of_this_cpu(cnn, tmp_path, monkeypatch):
    program, x, wanted = cnn
    program.build(tmp_path)
    for name in (each for each in ("avx2", "avx512") if named_targets()[each].runs_here):
        monkeypatch.setenv("FUSEWRIGHT_TARGET", name)
        assert_close([module_in(tmp_path).load()(x.numpy())], [wanted])


@pytest.mark.slow
def test_arm(cnn, tmp_path):
    program, x, wanted = cnn
    program.build(tmp_path, "linux-aarch64")
    example = compile_c(tmp_path, "example.c", target="linux-aarch64", output="example")
    done, results = run_example(example, [x], on_arm("cortex-a53"))
    assert done.returncode == 0, done.stderr
    assert_close(results, [wanted])
