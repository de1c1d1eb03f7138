import logging
import re

import pytest
import torch
from helpers import compilation_of, loaded, run_python, traced
from rich.console import Console

import fusewright
from fusewright import loader, pipeline
from fusewright.cpu import codegen
from fusewright.llvm.target import host_target
from fusewright.report.terminal import tables
from fusewright.support.errors import CompileError
from fusewright.support.trace import ARTIFACTS, Trace

X = torch.randn(8, 67)
EXPECTED = {
    "ir_pre_fusion": "exp",
    "fusion": "the kernel of",
    "ir_post_fusion": "exp",
    "kernel_code": "define ",
    "output_code": "Launch k0",
    "perf_hints": "runs in ATen: no lowering rule",
}
PROGRAM = "lambda x: x.exp().cummax(-1).values.softmax(-1) + x.exp()"
COMPILE = f"torch.compile({PROGRAM}, backend='fusewright')(torch.randn(8, 67))"
SET_LOGS = f"torch._logging.set_logs(**dict.fromkeys({ARTIFACTS}, True))"


def two_kernels(x):
    return (x.exp().cummax(-1).values.softmax(-1) + x.exp(),)


@pytest.fixture
def log():
    """Every record that gets through, as (artifact, text). Keywords turn artifacts on."""
    records, handler = [], logging.Handler()
    handler.emit = lambda record: records.append((record.name.rpartition(".__")[2], record.getMessage()))

    def listen(**artifacts):
        torch._logging.set_logs(**artifacts)
        logging.getLogger("fusewright").addHandler(handler)
        return records

    yield listen
    logging.getLogger("fusewright").removeHandler(handler)
    torch._logging.set_logs()


@pytest.mark.parametrize("artifact", ARTIFACTS)
def test_each_artifact_alone(log, artifact):
    records = log(**{artifact: True})
    compilation_of(two_kernels, X)
    assert {name for name, _ in records} == {artifact}
    assert any(EXPECTED[artifact] in text for _, text in records)


@pytest.mark.parametrize(
    ("source", "environment"),
    [
        (f"import torch; {COMPILE}", {"TORCH_LOGS": ",".join(ARTIFACTS)}),
        pytest.param(f"import torch; {SET_LOGS}; {COMPILE}", {}, marks=pytest.mark.slow),
        pytest.param(f"import fusewright, torch; {SET_LOGS}; {COMPILE}", {}, marks=pytest.mark.slow),
    ],
    ids=["environment", "set_logs before import", "set_logs after import"],
)
def test_artifacts_reach_stderr_once(source, environment):
    lines = run_python(source, **environment).stderr.splitlines()
    for artifact, text in EXPECTED.items():
        assert any(f"[__{artifact}]" in line and text in line for line in lines), artifact
    assert sum("Launch k0" in line for line in lines) == 1


def test_silent_by_default_and_without_inductor_code_generation():
    check = "import sys; assert 'torch._inductor.codegen.cpp' not in sys.modules"
    assert "[__" not in run_python(f"import torch; {COMPILE}; {check}").stderr


def test_a_refusal_to_fuse_has_its_reason(log):
    records = log(fusion=True)
    compilation_of(lambda x: (x - x.sum(),), torch.randn(512, 512))
    assert any(re.search(r"does not join the kernel of \S+: \w+", text) for _, text in records)


def test_logs_can_be_turned_off_again(log):
    log(kernel_code=True)
    compilation_of(two_kernels, X)
    records = log()
    records.clear()
    compilation_of(two_kernels, X)
    assert records == []


def test_no_text_is_built_when_nothing_listens(log):
    log(fusion=True)
    for artifact in {*ARTIFACTS, None} - {"fusion"}:
        Trace().record("unused.txt", artifact, lambda: pytest.fail("built text"))


def test_no_stage_prints_when_nothing_listens(log, monkeypatch):
    log()
    graph = traced(two_kernels, X)
    for name in ("steps_text", "host_text", "assembly"):
        monkeypatch.setattr(pipeline, name, lambda *_: pytest.fail("built text"))
    pipeline.compile_graph(graph, host_target())


def test_source_is_logged_before_llvm_rejects_it(log, monkeypatch):
    records, object_code, logged_by_then = log(kernel_code=True), loader.object_code, []

    def reject_second(text, target):
        logged_by_then.append(len(records))
        return object_code(text + "nonsense" * ("k1_" in text), target)

    monkeypatch.setattr(loader, "object_code", reject_second)
    with pytest.raises(CompileError, match=r"LLVM rejects k1_.*softmax"):
        loaded(two_kernels, torch.randn(9, 61))
    assert logged_by_then[0] == 2


def test_kernels_up_to_the_one_that_fails_are_logged(log, monkeypatch):
    records, emit_kernel = log(kernel_code=True), codegen.emit_kernel
    monkeypatch.setattr(codegen, "emit_kernel", lambda name, *rest: emit_kernel(name, *rest) if "k0" in name else 1 / 0)
    with pytest.raises(Exception, match=r"cannot generate k1_.*softmax.* at .*test_logs.py:\d+"):
        torch.compile(two_kernels, backend="fusewright")(X)
    assert [text[:4] for _, text in records] == ["; k0", "; k1"]


def test_source_is_logged_on_a_cache_hit(log):
    first = loaded(two_kernels, X)
    records = log(kernel_code=True)
    hits = fusewright.stats()["cache_hits"]
    assert torch.equal(loaded(two_kernels, X)([X])[0], first([X])[0])
    assert (len(records), fusewright.stats()["cache_hits"] - hits) == (2, 2)


def test_the_dump_has_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path / "new"))
    names = [source.handle.name for source in compilation_of(two_kernels, X).kernels]
    (folder,) = (tmp_path / "new").iterdir()
    stages = {"graph.py", "fallbacks.txt", "ir_pre_fusion.txt", "fusion.txt", "ir_post_fusion.txt", "host_ir.txt"}
    kernels = {name + suffix for name in names for suffix in (".ll", ".s")}
    assert {file.name for file in folder.iterdir() if file.stat().st_size > 1} >= stages | kernels
    assert f"{names[0]}:" in (folder / f"{names[0]}.s").read_text()


def test_a_dump_never_adds_to_that_of_an_earlier_process(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path))
    for _ in range(2):
        # In a container, every run may have the same process id.
        monkeypatch.setattr("fusewright.support.trace._graph_numbers", iter(range(10)))
        Trace().record("stage.txt", None, lambda: "text")
    assert [file.read_text() for file in tmp_path.glob("*/stage.txt")] == ["text\n"] * 2


def test_an_unwritable_dump_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path / "file"))
    with pytest.raises(fusewright.FusewrightError, match="cannot write to FUSEWRIGHT_DUMP_DIR"):
        compilation_of(two_kernels, X)


@torch.no_grad()
def test_every_view_says_why_a_weight_is_kept_wide(log, tmp_path):
    layer, x = torch.nn.Linear(64, 64), torch.randn(16, 64) + 1e4
    why = r"int8 would change its results by \d+% on the example"
    fusewright.compile(layer, (x,), quantize="int8").save(tmp_path / "model.fw")
    report, console = fusewright.load(tmp_path / "model.fw").report, Console(record=True, width=200)
    report.to_html(tmp_path / "page.html")
    console.print(tables(report))
    records = log(perf_hints=True)
    torch.compile(layer, backend="fusewright", options={"freeze": True, "quantize": "int8"})(x)
    for text in (str(report), (tmp_path / "page.html").read_text(), console.export_text(), records[-1][1]):
        assert re.search(why, text)
