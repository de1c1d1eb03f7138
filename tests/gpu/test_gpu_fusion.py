"""What a GPU stores, splits and checks ahead, where that differs from a CPU."""

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import needs_triton, placed, through_triton
from helpers import traced

from fusewright import pipeline
from fusewright.gpu import early_checks
from fusewright.gpu.targets import INTERPRETER
from fusewright.host.ir import Launch

pytestmark = needs_triton
LABELS = torch.int64


def launched(fn, *shapes):
    """The function of each launch. A shape may begin with a dtype."""
    with torch._subclasses.FakeTensorMode():
        args = [
            torch.empty(shape[1:], dtype=shape[0]) if isinstance(shape[0], torch.dtype) else torch.empty(shape)
            for shape in shapes
        ]
    compilation = pipeline.compile_graph(traced(lambda *args: (fn(*args),), *args), INTERPRETER)
    functions = {each.handle.name: each.function for each in compilation.gpu_kernels}
    return [functions[each.kernel.name] for each in compilation.host.walk() if isinstance(each, Launch)]


def test_a_cheap_value_that_is_broadcast_gets_no_kernel_of_its_own():
    masked = launched(lambda x, mask: x.masked_fill(~mask, 0).softmax(-1), (16, 1024, 1024), (torch.bool, 1024, 1024))
    assert len(masked) == 1


def test_the_second_steps_of_split_reductions_share_a_kernel():
    assert len(launched(lambda x: (x - x.mean(0)) / x.std(0), (8192, 2048))) == 3


def test_columns_with_a_scale_for_each_row_are_split():
    first, _ = launched(lambda x, scale: (x * scale).sum(0), (16384, 1024), (16384, 1))
    assert first.shape.programs(first.shape.blocks({}), {}) >= 512


@pytest.mark.parametrize(
    ("fn", "rows", "faulting"),
    [
        (F.cross_entropy, 1024, [True, False, False]),
        (F.cross_entropy, 16, [False, True]),
        (lambda x, labels: x[x.argmax(1) % 7].sum(1) + labels, 1024, None),
        (lambda x, labels: F.cross_entropy(x, labels) + 7 // labels[0], 1024, None),
    ],
    ids=["late", "soon over", "an index that is computed", "a later division"],
)
def test_only_a_late_check_of_arguments_moves_to_the_start(fn, rows, faulting):
    found = [each.reports_faults for each in launched(fn, (rows, 8192), (LABELS, rows))]
    assert found == faulting if faulting else found[-1]


@pytest.mark.parametrize(("place", "_"), placed([0], 1))
def test_an_early_check_reports_what_its_kernel_would(place, _, monkeypatch):
    def fn(x, labels, places):
        return F.cross_entropy(x.exp(), labels), x.index_add(0, places, x.flip(0))

    monkeypatch.setattr(early_checks, "_BYTES_WORTH_A_LAUNCH", 1)
    x, labels, places = torch.randn(4, 9), torch.tensor([1, -100, 8, 0]), torch.tensor([3, 0, 0, 1])
    with through_triton(place, compiles=True) as variants:
        run = torch.compile(fn, backend="fusewright")
        torch.testing.assert_close(run(x, labels, places), fn(x, labels, places))
        with pytest.raises(IndexError, match=r"gather|nll_loss"):
            run(x, labels + 1, places)
        with pytest.raises(IndexError, match="index_add"):
            run(x, labels, places + 1)
    reports = [function.reports_faults for function, _ in variants]
    assert reports[:2] == [True, True] and not any(reports[2:])
