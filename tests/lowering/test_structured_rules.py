"""Reductions, norms, movement, indexing and pooling."""

import pytest
import torch
from rule_table import FLOATS, check, sample, special_values

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(3, 0, 2, 1).contiguous().permute(1, 3, 2, 0),
}
SOME_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.bool, torch.uint8, torch.int64]


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_reductions(dtype):
    table = """
        x.sum(); x.sum((0, 2), True); x.sum(1, dtype=torch.float64); x.mean(-1); x[:2].prod(0); x.amax((0, 1)); x.min()
        x.max(1); x.min(-1, True); x.argmax(); x.argmin(0); x.any(1); x.all(); x.aminmax(dim=2); x.count_nonzero(1)
        x.var(1); x.std(); x.var(0, False); torch.var_mean(x, 2, correction=0); torch.std_mean(x, (0, 1), keepdim=True)
        x.norm(dim=1); x.norm(1); x.nansum(0); x[0, 0, 0].sum(0); x[:0].sum(0); x[:0].mean(0); x[:0].all(0)
    """
    check(table, x=sample(dtype, 5, 7, 19))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reductions_of_special_values(dtype):
    table = """
        x.sum(1); x.mean(1); x.max(1); x.min(1); x.argmax(); x.var(1); x.softmax(1)
        x.t().softmax(0); x.norm(inf, dim=1); x.any(1); x.prod(1); x[:, :1].var(1); aten._safe_softmax(x, 1)
    """
    # In half types eager rounds the sum before it takes the logarithm, which loses most of a small result.
    if dtype.itemsize > 2:
        table += "x.logsumexp(1); x.log_softmax(1)"
    check(table, x=torch.cartesian_prod(*[special_values(dtype)[:8]] * 3))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_norms(dtype, layout):
    table = """
        F.layer_norm(x, (6,), w, b); F.layer_norm(x, (5, 6)); F.rms_norm(x, (6,), w); F.group_norm(x, 2, w, b)
        F.batch_norm(x, b, w.abs() + 1, w, b); F.batch_norm(x, None, None, w, b, True); F.instance_norm(x)
        F.normalize(x); x.softmax(1); x.log_softmax(2); torch.native_layer_norm(x, (6,), w, b, 1e-5)
        torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)
    """
    w, b = sample(dtype, 2, 6)
    check(table, x=LAYOUTS[layout](sample(dtype, 3, 6, 5, 6)), w=w.clone(), b=b.clone())


@pytest.mark.parametrize(
    ("dtype", "layout"), list(zip([torch.int8, torch.float32, torch.float16], LAYOUTS, strict=True))
)
def test_movement_and_indexing(dtype, layout):
    table = """
        torch.cat([x, x[:, :1], x[:, :0]], 1); torch.cat([x, x.float()], -1); torch.cat([x[:1]] * 40)
        torch.stack([x, -x], 2); F.pad(x, (1, -2, 0, 3), value=2); F.pad(x, (-3, 4, 1, 3), 'reflect')
        F.pad(x, (2, -1, 1, 3), 'replicate'); F.pad(x, (2, 1, 1, 3), 'circular'); x.flip(1, 3); x.roll((1, -7), (0, 3))
        x.roll(5); x.roll(1, 2); x.repeat(2, 1, 1, 1, 2); x.tril(1); x.triu(-1); x.rot90(1, (2, 3))
        x.slice_scatter(x[..., :3], 3, 1, None, 2); x.select_scatter(x[0], 0, -1); F.pixel_shuffle(x, 2)
        F.pixel_unshuffle(x[:, :, :4], 2); x.repeat_interleave(2, 1); x[i - 1]; x[:, i, :, i]; x[:, :, i[:, None], i]
        x.index_select(2, i); x.take(i - 2); x.gather(3, i.expand(3, 4, 5, 4)); F.embedding(i.int(), x[0, 0])
    """
    check(table, exact=True, x=LAYOUTS[layout](sample(dtype, 3, 4, 5, 6)), i=torch.tensor([2, 0, 1, 2]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pooling(layout):
    table = """
        F.max_pool2d(x, 3, 2, 1); F.max_pool2d(x, 2, ceil_mode=True, return_indices=True); F.max_pool2d(x[0], 4, 1)
        F.max_pool2d(x, 2, 1, 0, 2); F.max_pool1d(x[0], 3, 2); F.max_pool3d(x, 2); F.avg_pool1d(x[0], 2)
        F.avg_pool2d(x, 3, 2, 1, True); F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool2d(x, 2, divisor_override=3)
        F.avg_pool3d(x, 2); F.adaptive_avg_pool2d(x, (3, 4)); F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, 11)
        F.adaptive_max_pool2d(x, (3, 4), True); F.adaptive_max_pool1d(x[0], 2); F.interpolate(x, scale_factor=2)
        F.interpolate(x, size=(10, 4)); F.interpolate(x[0].contiguous(), scale_factor=1.5)
        F.interpolate(x, size=(5, 13), mode='nearest-exact'); F.adaptive_max_pool3d(x, (2, 3, 2), True)
    """
    x = sample(torch.float32, 2, 3, 7, 9)
    x[0, 0, 2:4, 3], x[1, 1, :3] = torch.nan, -torch.inf
    check(table, x=LAYOUTS[layout](x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_losses(dtype):
    table = """
        F.cross_entropy(x, t); F.cross_entropy(x, t, x[0].abs(), ignore_index=2); F.nll_loss(x, t, reduction='none')
        F.cross_entropy(x, t, reduction='sum', label_smoothing=0.25); F.mse_loss(x, x.flip(0)); F.l1_loss(x, x.flip(0))
    """
    check(table, x=sample(dtype, 6, 11), t=torch.tensor([2, 0, 10, 2, 5, 7]))
