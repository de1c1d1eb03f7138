"""Messages speak of sizes by the names that the user gave them."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import fusewright


class Sums(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum()


EXAMPLE = torch.ones(4, 6), torch.ones(5, 3)
BATCH, HALF = Dim("batch", min=1, max=9), Dim("half", min=1, max=50)
SHAPES = {0: BATCH, 1: 2 * HALF}, {0: BATCH + 1}


@pytest.mark.parametrize("source", ["module", "exported", "strict", "pickled"])
def test_repr_and_messages(source):
    if source in ("exported", "strict"):
        exported = torch.export.export(Sums(), EXAMPLE, dynamic_shapes=SHAPES, strict=source == "strict")
        program = fusewright.compile(exported)
    else:
        program = fusewright.compile(Sums(), EXAMPLE, dynamic_shapes=SHAPES)
    if source == "pickled":
        program = pickle.loads(pickle.dumps(program))
    assert repr(program) == "<fusewright.Program(x: float32[batch, 2*half], y: float32[batch + 1, 3])>"
    for x, y, message in [
        ((10, 6), (11, 3), "from 1 to 9, but got 10.*declared as batch$"),
        ((4, 7), (5, 3), r"must be 2\*half for some half that is from 1 to 50"),
        ((4, 6), (4, 3), r"must be 5, to go with size 0 of x.*declared as batch \+ 1$"),
    ]:
        with pytest.raises(fusewright.FusewrightError, match=message):
            program(torch.ones(x), torch.ones(y))


def test_a_condition():
    shapes = ({0: Dim("rows", min=1)},)
    program = fusewright.compile(lambda x: x + 1 if x.shape[0] > 1 else (x, x), (torch.ones(4),), dynamic_shapes=shapes)
    with pytest.raises(fusewright.FusewrightError, match=r"sizes with rows > 1.*, but got rows = 1 \(size 0 of x\)"):
        program(torch.ones(1))
