import io
import itertools
import json
import linecache
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from html.parser import HTMLParser

import pytest
import torch
from programs import program
from rich.console import Console
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright.host.ir import Allocate, CallAten, HostProgram, Launch
from fusewright.host.passes.lifetimes import place_deallocations
from fusewright.host.passes.memory import plan_memory
from fusewright.host.printer import host_text
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding
from fusewright.pipeline import compile_graph
from fusewright.report import timeline
from fusewright.report.collect import report_on
from fusewright.report.report import Fallback, KernelReport, Report
from fusewright.targets import find_target

MODEL = """import torch


def model(x):
    y = (x * 2).exp()  # </pre></code><script>alert(1)</script> &amp; é
    z = y.cummax(-1).values
    torch._dynamo.graph_break()
    return (z * 2).exp()
"""
MARKUP = "\"'></title></pre><img src=x>[bold]&lt;[/x]:smile:"


@dataclass
class Element:
    tag: str
    attributes: dict
    ancestors: list
    text: str = ""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(text)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.elements.append(Element(tag, dict(attributes), [*self._open]))
        if tag not in ("meta", "input", "base"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def all(self, tag, kind=None):
        found = [each for each in self.elements if each.tag == tag]
        return [each for each in found if kind is None or kind in each.attributes.get("class", "").split()]

    def named(self, name):
        [element] = [each for each in self.elements if each.attributes.get("id") == name]
        return element

    @property
    def text(self):
        return self.all("body")[0].text


@pytest.fixture
def render(tmp_path):
    def render(report):
        report.to_html(tmp_path / "report.html")
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return render


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "<script>.py"
    file.write_text(MODEL, encoding="utf-8")
    scope = {}
    exec(compile(MODEL, str(file), "exec"), scope)
    return fusewright.explain(scope["model"], torch.randn(8, 64))


def vector(name, length):
    return Buffer(name, torch.float32, (length,), (1,))


def report_of(program, source="; loops\ncode", origins=()):
    program = plan_memory(place_deallocations(program))
    line = timeline.timeline_of(program, {"k": 0})
    assert line.text == host_text(program)
    kernel = KernelReport("k", source, b"", tuple(each.op for each in origins), origins, len(line.steps))
    return Report([kernel], [], line.text, line.arena_bytes, line.peak_live_bytes, (line,))


def chain(lengths, name="b", bindings=()):
    """Each launch reads the last buffer, which it may overwrite, and an older one."""
    buffers, instructions, choose = [vector("x", 16)], [], random.Random(0).choice
    for number, length in enumerate(lengths):
        last, new = buffers[-1], vector(f"{name}{number}", length)
        pairs = ((last, new),) if last.nbytes == new.nbytes else ()
        launch = Launch(KernelHandle("k"), (last, choose(buffers[-9:])), (new,), overwritable=pairs)
        instructions += [Allocate(new), launch]
        buffers.append(new)
    return HostProgram((buffers[0],), (*instructions,), (buffers[-1],), bindings)


def rich_text(report, width=200):
    console = Console(file=io.StringIO(), width=width)
    console.print(report)
    return console.file.getvalue()


def test_the_page_has_the_program_kernels_and_fallbacks(report, render):
    page = render(report)
    host = [each.text for each in page.all("code") if page.named("graphs") in each.ancestors]
    assert host == [line for line in report.host_ir.split("\n") if line]
    assert len(page.all("svg")) == report.host_ir.count("host(") == 2
    for number, kernel in enumerate(report.kernels):
        assert kernel.source in page.named(f"k{number}").text
    lines = [line.strip() for line in MODEL.split("\n")]
    for row, line in zip(page.all("div", "origin"), (5, 8), strict=True):
        assert re.fullmatch(rf"{line} *{re.escape(lines[line - 1])}aten.mul.Tensor, aten.exp.default", row.text)
    for part in ("aten.cummax.default", report.fallbacks[0].reason, "<script>.py", lines[5]):
        assert part in page.named("fallbacks").text


def test_a_launch_leads_to_the_kernel_of_its_own_graph(report, render):
    assert report.kernels[0].name == report.kernels[1].name
    links = [each.attributes["href"] for each in render(report).all("a") if each.text.startswith("  Launch")]
    assert links == ["#k0", "#k1"]
    assert [kernel.launches for kernel in report.kernels] == [1, 1]


def test_the_page_needs_nothing_else(report, render):
    page = render(report)
    assert not {each.tag for each in page.elements} & {"script", "link", "img", "iframe", "object"}
    assert not re.search(r"url\(|@import", page.all("style")[0].text)
    for link in page.all("a"):
        assert page.named(link.attributes["href"].removeprefix("#"))


def test_markup_in_any_name_stays_text(render):
    def named(name):
        origin = Origin(name, name, 1)
        report = report_of(chain([16] * 3, name), f"; {name}\n{name}", (origin,))
        return replace(
            report, kernels=[replace(report.kernels[0], name=name)], fallbacks=[Fallback(name, name, origin)]
        )

    page, plain = render(named(MARKUP)), render(named("x" * len(MARKUP)))
    assert [each.tag for each in page.elements] == [each.tag for each in plain.elements]
    assert page.all("rect", "buffer")[0].text.startswith(MARKUP)
    assert [each.text for each in page.all("h3")] == [MARKUP, "Graph 1", MARKUP]
    assert rich_text(named(MARKUP)).count(MARKUP) == 4


@pytest.mark.parametrize("kind", ["missing", "short", "binary", "folder", "pipe", "undecodable name"])
def test_source_that_cannot_be_read(kind, tmp_path, render):
    file = tmp_path / ("\udcff.py" if kind == "undecodable name" else "model.py")
    makers = {
        "short": lambda: file.write_text("pass\n"),
        "binary": lambda: file.write_bytes(b"\xff\xfe\n" * 9),
        "folder": file.mkdir,
        "pipe": lambda: os.mkfifo(file),
    }
    makers.get(kind, tuple)()
    origins = (Origin("aten.exp", str(file), 7), Origin("aten.nowhere"))
    page = render(report_of(chain([16]), origins=origins))
    assert [each.text for each in page.all("div", "origin")] == ["7source not availableaten.exp"]
    assert "With no line: aten.nowhere" in page.text


def test_source_from_a_notebook_cell(render, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, ["y = x.exp()\n"], "<cell 3>"))
    assert "y = x.exp()" in render(report_of(chain([16]), origins=(Origin("exp", "<cell 3>", 1),))).text


@pytest.mark.parametrize(
    ("source", "blocks"),
    [
        ("; k()\n;   for i:\ndefine\n; later", ["k()\n  for i:", "; k()\n;   for i:\ndefine\n; later"]),
        ("# for i:\ndef k(): ...", ["for i:", "# for i:\ndef k(): ..."]),
        ("def k(): ...", ["def k(): ..."]),
    ],
)
def test_the_leading_comment_of_any_language_is_shown_first(source, blocks, render):
    assert [each.text for each in render(report_of(chain([16]), source)).all("pre")] == blocks


def test_kernels_that_a_call_does_not_launch_itself(render):
    def fn(x, first, second):
        return x @ first.tanh(), x @ second

    graph = make_fx(fn, tracing_mode="fake")(torch.randn(2, 8), torch.randn(8, 8), torch.randn(8, 16))
    report = report_on([compile_graph(graph, find_target(None), frozen=[1, 2])])
    [folded] = [kernel for kernel in report.kernels if "aten.tanh.default" in kernel.ops]
    assert folded.launches == 0
    assert sum(kernel.launches for kernel in report.kernels) == report.host_ir.count("Launch") > 0
    assert "once on frozen weights" in render(report).named(f"k{report.kernels.index(folded)}").text


def test_an_empty_report(render):
    assert "No graph was captured" in render(report_on([])).text
    assert rich_text(report_on([])).strip() == str(report_on([]))
    assert "nothing in the arena" in render(report_of(HostProgram((), (), ()))).text


def test_lifetimes_in_steps():
    x, a, b, c, y = (vector(name, 16) for name in "xabcy")
    instructions = [
        *(Allocate(a), Launch(KernelHandle("k"), (x,), (a,))),
        *(Allocate(b), Launch(KernelHandle("k"), (a,), (b,), overwritable=((a, b),))),
        *(Allocate(c), CallAten(torch.neg, (b,), {}, Origin("neg"), out=c)),
        *(Allocate(y), Launch(KernelHandle("k"), (c,), (y,))),
    ]
    [line] = report_of(HostProgram((x,), (*instructions,), (y,)))._timelines
    assert [(each.name, each.start, each.stop) for each in line.tenancies] == [
        ("a", 0, 1.5),
        ("b", 1.5, 3),
        ("c", 2, 4),
    ]
    assert [step.kernel for step in line.steps] == [0, 0, None, 0]


def long_report():
    return report_of(chain(random.Random(1).choices([1024, 2048, 4096], k=500)))


def test_500_launches_are_drawn_to_scale_without_overlap(render):
    report = long_report()
    page, boxes = render(report), []
    assert len(page.all("rect", "step")) == 500
    for rect in page.all("rect", "buffer"):
        x, y, width, height = (float(rect.attributes[key].rstrip("%")) for key in ("x", "y", "width", "height"))
        name, length = re.match(r"(\w+): float32\[(\d+)\]", rect.text).groups()
        offset = int(re.search(rf"Allocate {name}: \S+ in arena \+ (\d+)", report.host_ir)[1])
        assert (280 - y - height, height) == pytest.approx(
            (280 * offset / report.arena_bytes, 280 * 4 * int(length) / report.arena_bytes), abs=0.02
        )
        assert x >= 0 and width > 0 and x + width < 100.01
        boxes.append((x, x + width - 0.01, y, y + height - 0.02))
    assert len(boxes) == 499
    assert not any(
        a[0] < b[1] and b[0] < a[1] and a[2] < b[3] and b[2] < a[3] for a, b in itertools.combinations(boxes, 2)
    )


def test_symbolic_sizes_are_drawn_at_typical_values(render):
    size = Symbol("s0", 2, 100)
    page = render(report_of(chain([size * 4, size, 16], bindings=(Binding(size, vector("x", size), size_of=0),))))
    assert "drawn for s0 = 100" in page.text
    assert page.all("rect", "buffer")[0].text.startswith("b0: float32[4*s0]\n1,600 bytes at offset 0")


def test_a_notebook_gets_a_frame_and_no_styles(report):
    cell = Page(report._repr_html_())
    assert [each.tag for each in cell.elements] == ["p", "iframe"]
    page = Page(cell.all("iframe")[0].attributes["srcdoc"])
    assert report.kernels[0].name in page.text and "</pre></code><script>" in page.text
    assert report.kernels[0].source not in page.text


def test_tables_fit_a_narrow_terminal_and_cut_nothing(report):
    wide, narrow = rich_text(report), rich_text(report, width=40)
    assert re.search(rf"{report.kernels[0].name} +1 +<script>.py:5", wide)
    assert re.search(rf"aten.cummax.default +1 +<script>.py:6 *\n{report.fallbacks[0].reason}", wide)
    assert max(map(len, narrow.split("\n"))) <= 40 and "…" not in narrow


def test_a_report_is_plain_data(report):
    assert pickle.loads(pickle.dumps(report)) == report


def test_importing_loads_nothing_heavy():
    # An empty stand-in for the package keeps its own imports out of the count.
    code = f"""import sys, types
sys.modules["fusewright"] = package = types.ModuleType("fusewright")
package.__path__ = {list(fusewright.__path__)!r}
import fusewright.report.report
assert not sys.modules.keys() & {{"torch._dynamo", "sympy", "jinja2", "rich"}}"""
    subprocess.run([sys.executable, "-c", code], check=True)


PROBE = """<script>
const boxes = [...document.querySelectorAll("rect.buffer")].map(box => box.getBoundingClientRect());
getSelection().selectAllChildren(document.querySelector("main"));
document.body.textContent = JSON.stringify({
  scripts: document.scripts.length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  height: document.documentElement.scrollHeight,
  drawn: boxes.filter(box => box.width > 0 && box.height > 0).length,
  selected: getSelection().toString(),
});
</script>"""


def test_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium-browser") or program("chromium")
    file = tmp_path / "report.html"
    replace(report, _timelines=report._timelines + long_report()._timelines).to_html(file)
    file.write_text(file.read_text(encoding="utf-8") + PROBE, encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--window-size=600,800",
        f"--user-data-dir={tmp_path}/user",
    ]
    flags += ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    run = subprocess.run([browser, *flags, "--dump-dom", file.as_uri()], capture_output=True, check=True, timeout=120)
    seen = json.loads(Page(run.stdout.decode()).text)
    assert (seen["scripts"], seen["overflow"], seen["drawn"]) == (1, 0, 500)
    assert seen["height"] < 6000
    assert MODEL.split("\n")[4].strip() in seen["selected"] and "<script>.py" in seen["selected"]
