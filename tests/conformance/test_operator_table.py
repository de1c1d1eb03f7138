"""docs/operators.md is current, and what it says of core ops is so."""

import pytest
import torch
from lowering.rule_table import check, sample

from tools import operator_table as table

# A call of each core op that has no rule of its own.
EXAMPLES = {
    "_adaptive_avg_pool2d_backward.default": "x[..., :2, :2], x",
    "_native_batch_norm_legit.default": "x, v, v, v.clone(), v.abs(), True, 0.1, 1e-5",
    "adaptive_avg_pool1d.default": "x[0], [3]",
    "atan2.out": "v, v, out=v.clone()",
    "avg_pool1d.default": "x[0], [2]",
    "avg_pool2d_backward.default": "x[..., :2, :2], x, [2, 2], [2, 2], [0, 0], False, True, None",
    "embedding_dense_backward.default": "x[0, 0], i, 5, -1, False",
    "index_put.default": "x, [i], v, True",
    "native_dropout.default": "x, 0.0, True",
    "native_group_norm_backward.default": "x, x, v[:, None] * 1, v[:, None] * 2, v, 4, 4, 16, 1, [True] * 3",
    "native_layer_norm_backward.default": "x, x, [4], x[..., :1].clone(), x[..., 1:2].clone(), v, v, [True] * 3",
    "upsample_bilinear2d.vec": "x, [5, 7], False, None",
    "upsample_nearest2d.vec": "x, [5, 7], None",
    "var.dim": "x, [1]",
}


def test_the_page_is_current():
    written = table.PAGE.read_text()
    if table.VERSION not in written:
        pytest.skip("the page lists the ops of another version of PyTorch")
    assert written == table.page(), "run python tools/operator_table.py"


def test_nine_in_ten_core_ops_are_generated():
    routes = [table.route(op) for op in table.core_ops()]
    assert len(routes) > 150
    assert routes.count(table.ATEN) <= len(routes) // 10


def test_core_ops_decompose_into_generated_code():
    names = [str(op).removeprefix("aten.") for op in table.core_ops() if table.route(op) == table.DECOMPOSITION]
    inputs = {"x": sample(torch.float32, 4, 4, 4, 4), "v": sample(torch.float32, 4), "i": torch.tensor([2, 0, 1, 2])}
    check("; ".join(f"aten.{name}({EXAMPLES[name]})" for name in names), all_accepted=True, **inputs)


def test_the_host_computes_sizes():
    def sizes(x):
        aten, part = torch.ops.aten, x[1:]
        found = aten.sym_size.int(x, 0), aten.sym_stride.int(x, 0), aten.sym_numel(x), aten.sym_storage_offset(part)
        return [x + each for each in found]

    compiled = torch.compile(sizes, backend="fusewright", dynamic=True, fullgraph=True)
    for x in (torch.ones(3, 5), torch.ones(6, 4)):
        torch.testing.assert_close(compiled(x), sizes(x))
