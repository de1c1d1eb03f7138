import sys
from pathlib import Path

import pytest
import torch

import fusewright

X = torch.randn(8, 67)
ELF_MACHINES = {"sse2": 62, "avx2": 62, "avx512": 62, "neon": 183}


def sample(x, scale=2):
    scaled = (x * scale).exp()
    return scaled.cummax(-1).values.tanh()


def test_reports_kernels_fallbacks_origins_and_memory():
    report, first_line = fusewright.explain(sample, X, scale=3), sample.__code__.co_firstlineno
    assert [kernel.ops for kernel in report.kernels] == [
        ("aten.mul.Tensor", "aten.exp.default"),
        ("aten.tanh.default",),
    ]
    for line, kernel in enumerate(report.kernels, first_line + 1):
        assert {(origin.file, origin.line) for origin in kernel.origins} == {(__file__, line)}
        assert f"Launch {kernel.name}" in report.host_ir
        assert kernel.name in kernel.source and kernel.name.encode() in kernel.binary
    assert [(each.op, each.reason) for each in report.fallbacks] == [("aten.cummax.default", "no lowering rule")]
    assert report.arena_bytes == report.peak_live_bytes == X.nbytes + -X.nbytes % 64
    assert f"ATen runs aten.cummax.default at {__file__}:{first_line + 2}" in str(report)


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF header")
@pytest.mark.parametrize("target", ELF_MACHINES)
def test_any_target_from_any_machine(target):
    kernel = fusewright.explain(sample, X, target=target).kernels[0]
    assert int.from_bytes(kernel.binary[18:20], "little") == ELF_MACHINES[target]
    others = ELF_MACHINES.keys() - {target}
    assert all(fusewright.explain(sample, X, target=other).kernels[0].binary != kernel.binary for other in others)


def test_repeated_calls_agree_and_leave_torch_compile_its_recompiles():
    def fn(x):
        return x.sin()

    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=4):
        reports = [fusewright.explain(fn, X) for _ in range(6)]
        calls = fusewright.stats()["calls"]
        torch.compile(fn, backend="fusewright")(X)
    assert len(reports[0].kernels) == 1
    assert all(report == reports[0] for report in reports)
    assert fusewright.stats()["calls"] == calls + 1


def test_a_function_that_is_compiled_already():
    compiled = torch.compile(sample, backend="fusewright")
    compiled(X)
    assert len(fusewright.explain(sample, X).kernels) == len(fusewright.explain(compiled, X).kernels) == 2


def test_explaining_does_not_make_later_compiles_dynamic():
    def fn(x):
        return x.sin()

    fusewright.explain(fn, torch.randn(5))
    inputs = []
    torch.compile(fn, backend=lambda graph, examples: inputs.extend(examples) or graph)(torch.randn(6))
    assert len(inputs) == 1


def test_covers_every_graph_and_runs_the_call_once():
    def fn(x):
        x.add_(1)
        torch._dynamo.graph_break()
        return x.cos()

    x = torch.zeros(5)
    report = fusewright.explain(fn, x)
    assert (report.host_ir.count("host("), len(report.kernels)) == (2, 2)
    assert x.eq(1).all()


@pytest.mark.parametrize("precompiled", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_modules(grad, precompiled):
    model = torch.nn.Sequential(torch.nn.LayerNorm(67), torch.nn.ReLU())
    with torch.set_grad_enabled(grad):
        report = fusewright.explain(torch.compile(model, backend="fusewright") if precompiled else model, X)
    assert any("aten.relu.default" in kernel.ops for kernel in report.kernels)
    assert not any(origin.file.endswith("/explain.py") for kernel in report.kernels for origin in kernel.origins)


def test_a_module_compiled_in_place():
    class Activation(torch.nn.Module):
        def forward(self, x):
            return x.relu()

    model = Activation()
    model.compile(backend="fusewright")
    model(X)
    assert len(fusewright.explain(model, X).kernels) == 1


def test_a_function_without_tensor_ops():
    assert str(fusewright.explain(lambda x: x, X)) == "0 kernels, an arena of 0 bytes (0 live)"


def test_only_callables():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        fusewright.explain(X)


def test_every_counter_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
    first_cells = (line.split("|")[1] for line in page.splitlines() if line.startswith("| `"))
    documented = {name.strip(" `") for cell in first_cells for name in cell.split(",")}
    assert [key for key in fusewright.stats() if key not in documented] == []
