"""The tools behind Triton: which GPUs they serve, and whose binaries the cache may give."""

import warnings

import pytest
import torch
from gpu_checks import faked, needs_triton
from test_gpu_targets import on_fake_devices

import fusewright
from fusewright.gpu import targets, toolchain

pytestmark = needs_triton


def scaled(x):
    return (x * 2).softmax(-1)


@pytest.mark.parametrize(
    ("vendor", "properties", "cause"),
    [
        ("cuda", {"major": 6, "minor": 1}, "cuda:sm_61: it needs compute capability 7.0"),
        ("cuda", {"major": 19, "minor": 0}, "cuda:sm_190: .*sm_190"),  # on which LLVM aborts
        ("hip", {"gcnArchName": "gfx803"}, "hip:gfx803: .*unsupported target"),
    ],
)
def test_a_gpu_that_triton_cannot_serve_runs_without_it_and_warns_once(vendor, properties, cause, tmp_path):
    x = torch.randn(4, 8)
    targets.warn_of_unserved.cache_clear()
    with faked(vendor, tmp_path) as gpu, pytest.warns(UserWarning, match=f"through ATen, because .*{cause}") as caught:
        vars(gpu.properties).update(properties)
        warnings.simplefilter("always")
        for run in (torch.compile(scaled, backend="fusewright"), fusewright.compile(scaled, (x,))):
            torch.testing.assert_close(run(x), scaled(x))
    assert not gpu.jobs and not gpu.launches
    assert sum("through ATen" in str(each.message) for each in caught) == 1


def test_every_op_on_such_a_gpu_is_left_to_aten(monkeypatch):
    monkeypatch.setattr("fusewright.gpu.placement.target_of", lambda device: targets.GpuTarget("cuda:sm_52"))
    with pytest.warns(UserWarning, match="sm_52"):
        compilation = on_fake_devices(lambda x, y: (x.sin() + 1, y.cos()), "cuda", "cpu")
    assert [each.origin.op for each in compilation.fallbacks] == ["aten.sin.default", "aten.add.Tensor"]
    assert len(compilation.kernels) == 1 and not compilation.gpu_kernels


def test_explain_refuses_a_target_that_triton_cannot_serve():
    with pytest.raises(fusewright.FusewrightError, match="Triton cannot compile for cuda:sm_190"):
        fusewright.explain(scaled, torch.ones(3), target="cuda:sm_190")


def test_a_trial_that_passed_is_not_run_by_later_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    assert toolchain.obstacle.__wrapped__(targets.GpuTarget("cuda:sm_75")) is None
    monkeypatch.setattr(toolchain, "_TRIAL", tmp_path / "missing.py")
    assert toolchain.obstacle.__wrapped__(targets.GpuTarget("cuda:sm_75")) is None
    assert "missing.py" in toolchain.obstacle.__wrapped__(targets.GpuTarget("cuda:sm_80"))


def test_a_cubin_is_not_served_to_a_process_with_another_ptxas(tmp_path, monkeypatch):
    from triton.backends.nvidia.compiler import get_ptxas

    def compiles():
        toolchain._build_of.cache_clear()
        before = len(gpu.jobs)
        fusewright.explain(scaled, torch.ones(3))
        return len(gpu.jobs) > before

    def install(build):
        ptxas.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.{build}'\n")
        ptxas.chmod(0o700)

    ptxas, own = tmp_path / "ptxas", get_ptxas(90).path
    with faked("cuda", tmp_path / "cache") as gpu:
        assert compiles() and not compiles()
        install(61)
        for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
            monkeypatch.setenv(name, str(ptxas))
        assert get_ptxas(90).path != own
        assert compiles() and not compiles()
        install(93)
        assert compiles() and not compiles()
        monkeypatch.setenv("PTXAS_OPTIONS", "-O1")
        assert compiles()
