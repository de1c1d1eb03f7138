import io
import logging

import rich.console
import torch

import fusewright
from fusewright.support import torch_private

X = torch.ones(3)


@torch.compiler.disable
def untraced(x):
    return x + 1


def branches(x):
    return x.sin() if x.sum() > 0 else x.cos()


def breaks_twice(x):
    y = untraced(x * 2)
    return branches(y) * 3


def breaks_in_a_loop(x):
    for _ in range(2):
        x = untraced(x * 2)
    return x


def line_of(fn, offset):
    return fn.__code__.co_firstlineno + offset


def places(report):
    return [(each.origin.file, each.origin.line) for each in report.graph_breaks]


def test_each_break_comes_once_with_its_reason_and_line_in_every_view():
    for _ in range(2):
        report = fusewright.explain(breaks_twice, X)
        assert places(report) == [(__file__, line_of(breaks_twice, 1)), (__file__, line_of(branches, 1))]
    disabled, branching = report.graph_breaks
    assert "torch.compiler.disable" in disabled.reason and "Data-dependent" in branching.reason
    console = rich.console.Console(file=io.StringIO(), width=400)
    console.print(report)
    for text in (str(report), console.file.getvalue()):
        assert "2 graph breaks" in text and branching.reason in text
        assert f"test_graph_breaks.py:{branching.origin.line}" in text
    page = report._repr_html_()
    assert "Data-dependent" in page and "y = untraced(x * 2)" in page


def test_a_break_that_leaves_a_whole_function_to_eager():
    report = fusewright.explain(breaks_in_a_loop, X)
    assert {*places(report)} == {(__file__, line_of(breaks_in_a_loop, 2))}
    assert any("torch.compiler.disable" in each.reason for each in report.graph_breaks)


def test_compiling_backward_adds_no_break_of_its_own():
    report = fusewright.explain(lambda x: x.sin().sum().backward(), torch.ones(3, requires_grad=True))
    assert len(report.kernels) == 2 and len(report.graph_breaks) == 1


def test_one_graph_has_no_breaks():
    report = fusewright.explain(torch.sin, X)
    assert report.graph_breaks == [] and "break" not in str(report)


def test_the_log_stays_as_it_was():
    records, handler, log = [], logging.Handler(), torch_private.graph_break_log
    handler.emit = records.append
    log.addHandler(handler)
    try:
        assert fusewright.explain(branches, X).graph_breaks
    finally:
        log.removeHandler(handler)
    assert not records and not log.isEnabledFor(logging.DEBUG)
