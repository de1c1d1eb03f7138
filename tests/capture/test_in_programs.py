"""What tracing gets wrong is corrected for `fusewright.compile` as it is for the backend."""

import pytest
import torch
import torch.nn.functional as F
from test_effects import CHECKS, assert_raises_as_eager, checked
from test_interpolate import check, image
from test_unusual_tensors import QUANTISED, per_tensor
from torch.export import Dim
from torch.testing import assert_close

import fusewright
from fusewright import FusewrightError

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized tensor creation")


def resized(x):
    return [F.interpolate(x, scale_factor=(0.7, 1.2), mode=mode) for mode in ("nearest", "bilinear")]


def test_interpolate_at_any_size():
    sides = {2: Dim("height", min=3, max=500), 3: Dim("width", min=2, max=500)}
    program = fusewright.compile(resized, (image(1, 2, 9, 13, dtype=torch.uint8),), dynamic_shapes=(sides,))
    for size in [(9, 13), (3, 4), (4, 150)]:
        x = image(1, 2, *size, dtype=torch.uint8)
        for got, want in zip(program(x), resized(x), strict=True):
            check(got, want)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_raises(name, tmp_path):
    fn = checked(CHECKS[name])
    fusewright.compile(fn, (torch.ones(3),)).save(tmp_path / "checked.fw")
    assert_raises_as_eager(fusewright.load(tmp_path / "checked.fw"), fn)


@pytest.mark.parametrize("name", ["round trip", "ops between", "result"])
def test_quantised_tensors(name):
    def fn(x):
        return QUANTISED[name](x), per_tensor(x).squeeze(0).dequantize()

    x = torch.randn(1, 2, 4, 4)
    assert_close(fusewright.compile(fn, (x,))(x), fn(x))


def test_a_graph_with_streams_is_refused():
    exported = torch.export.export(torch.nn.Tanh(), (torch.ones(3),))
    (node,) = (node for node in exported.graph.nodes if node.op == "call_function")
    node.meta["custom"] = {"stream": 1}
    with pytest.raises(FusewrightError, match="runs on its caller's stream"):
        fusewright.compile(exported)
