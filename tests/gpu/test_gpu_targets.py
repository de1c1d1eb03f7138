"""Choosing targets, building binaries with no GPU, and graphs whose tensors only claim to be on one."""

import re
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import VENDORS, needs_triton, through_triton
from helpers import compilation_of, run_python, traced

import fusewright
from fusewright import loader, pipeline
from fusewright.gpu import targets
from fusewright.gpu.codegen.variants import typical_variant
from fusewright.gpu.device import binaries, driver
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.host.ir import Allocate, CallAten, Launch
from fusewright.llvm.target import host_target

ELF_MACHINES = {"cuda:sm_90": 190, "hip:gfx942": 224}


def dense(x, w, indices):
    return F.gelu(x[indices] @ w).sum(0)


def arguments():
    return torch.randn(8, 32), torch.randn(32, 32), torch.tensor([1, 2, 3])


def on_fake_devices(fn, *devices):
    with torch._subclasses.FakeTensorMode():
        args = [torch.empty(8, 8, device=device) for device in devices]
    return pipeline.compile_graph(traced(fn, *args), host_target())


def mixed(x, y):
    ones = torch.ones(8, 8).cumsum(0), torch.ones(8, 8, device=y.device).cumsum(0)
    scale = (x.sin() @ ones[0]).softmax(-1)
    return (y.cos() @ ones[1] + scale.to(y.device)).tanh(), y * scale.sum()


@needs_triton
@pytest.mark.parametrize("target", ELF_MACHINES)
def test_explain_builds_binaries_and_caches_them(target, tmp_path):
    report = fusewright.explain(dense, *arguments(), target=target)
    assert [each.op for each in report.fallbacks] == ["aten.mm.default"] and "-> into mm" in report.host_ir
    for kernel in report.kernels:
        assert kernel.binary[:4] == b"\x7fELF" and kernel.binary[18] == ELF_MACHINES[target]
        assert f"def {kernel.name}(" in kernel.source and kernel.origins[0].file == __file__
    before = fusewright.stats()
    assert fusewright.explain(dense, *arguments(), target=target).kernels == report.kernels
    assert fusewright.stats()["disk_cache_hits"] == before["disk_cache_hits"] + len(report.kernels) > 1
    report.to_html(tmp_path / "report.html")
    assert "tl.load" in (tmp_path / "report.html").read_text()


@needs_triton
@pytest.mark.parametrize("target", VENDORS, ids=lambda target: target.name)
def test_binaries_take_what_the_driver_is_given_and_move_whole_vectors(target):
    with through_triton(compiles=False) as launched:
        torch.compile(lambda x, i: x[i] * 2, backend="fusewright", dynamic=True)(
            torch.randn(9, 4096), torch.arange(80) % 9
        )
    ((function, _),) = launched
    job = function, typical_variant(function), target
    listing, (binary,) = binaries.compile_with_triton(job).asm, binaries.binaries([job])
    words = len(function.pointer_types) + len(function.symbols) + len(driver.TRAILING_WORDS)
    assert function.symbols and function.reports_faults
    if target.backend == "cuda":
        assert (
            re.findall(rf"^\s*\.param \.(\w+) .*{binary.name}_param", listing["ptx"], re.MULTILINE) == ["u64"] * words
        )
        assert re.search(rf"\.reqntid {binary.threads}\b", listing["ptx"])
        assert "ld.global.v4" in listing["ptx"] and "st.global.v4" in listing["ptx"]
    else:
        explicit = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", listing["amdgcn"])
        assert explicit == ["8"] * words
        assert re.search(rf"\.max_flat_workgroup_size: {binary.threads}\b", listing["amdgcn"])
        assert "load_dwordx4" in listing["amdgcn"] and "store_dwordx4" in listing["amdgcn"]


@needs_triton
def test_the_source_is_logged_and_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path))
    report = fusewright.explain(dense, *arguments(), target="triton-interpreter")
    for kernel in report.kernels:
        (path,) = tmp_path.glob(f"*/{kernel.name}.py")
        assert path.read_text().strip() == kernel.source.strip() and not kernel.binary


@needs_triton
def test_a_graph_may_mix_devices():
    compilation = on_fake_devices(mixed, "cpu", "cuda")
    instructions, on_gpu = compilation.host.instructions, {each.handle for each in compilation.gpu_kernels}
    assert compilation.kernels and on_gpu
    for launch in (each for each in instructions if isinstance(each, Launch)):
        devices = {buffer.device.type for buffer in launch.inputs + launch.outputs}
        assert devices == {"cuda" if launch.kernel in on_gpu else "cpu"}
    planned = [each for each in instructions if isinstance(each, Allocate) and each.offset is not None]
    assert {each.buffer.device.type for each in planned} == {"cuda"}
    assert not any(each.replaces for each in planned)
    called = [each.origin.op for each in instructions if isinstance(each, CallAten)]
    assert sorted(called) == ["aten._to_copy.default", "aten.mm.default", "aten.mul.Tensor"]


@needs_triton
def test_a_kernel_is_never_given_tensors_of_two_devices():
    host = on_fake_devices(lambda x, y: (x.sin(), y.cos()), "cpu", "cuda").host
    crossed = (replace(each, inputs=host.inputs) if isinstance(each, Launch) else each for each in host.instructions)
    with pytest.raises(fusewright.FusewrightError, match=r"aten\.sin.* has tensors on cpu and cuda"):
        GpuInterpreter(replace(host, instructions=tuple(crossed)), {}, {})


@needs_triton
def test_a_softmax_that_widens_its_input_is_one_kernel():
    compilation = on_fake_devices(lambda x: (torch.ops.aten._softmax(x.half(), 1, True),), "cuda")
    (source,) = compilation.gpu_kernels
    assert not compilation.fallbacks and source.function.pointers == (torch.float32, torch.float32)


def test_the_gpu_runner_also_launches_the_cpus_kernels():
    args = [torch.randn(8, 8), torch.randn(8, 8)]
    compilation = compilation_of(mixed, *args)
    run = GpuInterpreter(compilation.host, loader.interpreter(compilation).kernels, {})
    assert compilation.host.arena_bytes and compilation.host.scratch_bytes
    torch.testing.assert_close(run(args), list(mixed(*args)))


def test_without_triton_a_gpu_graph_runs_in_aten_with_one_warning(monkeypatch):
    monkeypatch.setattr(targets, "has_triton", lambda: False)
    targets.warn_of_missing_triton.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compilations = [on_fake_devices(lambda x: (x.sin() + 1,), "cuda") for _ in range(2)]
    assert sum("pip install triton" in str(each.message) for each in caught) == 1
    assert all(each.placement is None and len(each.fallbacks) == 2 for each in compilations)
    with pytest.raises(fusewright.FusewrightError, match="needs Triton"):
        fusewright.explain(dense, *arguments(), target="cuda:sm_90")


@needs_triton
def test_writes_in_no_fixed_order_are_left_to_aten_when_determinism_is_asked_for():
    def fallbacks(x):
        report = fusewright.explain(lambda x, i: x.index_add(0, i, x), x, torch.arange(4), target="triton-interpreter")
        return [each.reason for each in report.fallbacks]

    assert not fallbacks(torch.ones(4)) and "no atomic" in fallbacks(torch.ones(4).half())[0]
    torch.use_deterministic_algorithms(True)
    try:
        assert "no fixed order" in fallbacks(torch.ones(4))[0]
    finally:
        torch.use_deterministic_algorithms(False)


@needs_triton
def test_bad_targets_are_named(monkeypatch):
    with pytest.raises(ValueError, match=r"unknown target 'cuda:90'.*cuda:sm_NN"):
        fusewright.explain(dense, *arguments(), target="cuda:90")
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "cuda:sm_90")
    with pytest.raises(fusewright.FusewrightError, match="only `explain` takes the target"):
        fusewright.compile(dense, arguments())


def test_running_on_the_cpu_needs_nothing_of_triton():
    run_python(
        """
import sys, torch, fusewright
assert "triton" not in sys.modules
torch.compile(lambda x: x.softmax(0), backend="fusewright")(torch.ones(3))
assert "fusewright.gpu.device.interpret" not in sys.modules
"""
    )
