"""Sampling, patches, distances, ordering, diagonals, and the ops that decompose."""

import pytest
import torch
from random_programs.guards import guarded
from rule_table import check, sample, special_values


@pytest.fixture(autouse=True)
def guard_pages():
    with guarded():
        yield


@pytest.mark.parametrize(("mode", "dtype"), [("bilinear", torch.float32), ("bicubic", torch.float64)], ids=str)
def test_grid_sampling(mode, dtype):
    table = "; ".join(
        f"F.grid_sample({image}, grid, {mode!r}, {padding!r}, {corners})"
        for image, padding, corners in (
            ("x", "zeros", True),
            ("x", "reflection", False),
            ("x[:, :, :1]", "border", True),
        )
    )
    grid = sample(dtype, 2, 3, 11, 2) * 0.75
    grid[0, 0, :4, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 4096])
    check(table, x=sample(dtype, 2, 3, 5, 4) / 4, grid=grid)


def test_patches_and_diagonals():
    table = """
        F.unfold(x, (2, 3), 1, 1, 2); F.unfold(x[0], 2, (2, 1), 0, (1, 3)); F.fold(x[0], (4, 4), 2, 1, 1, 3)
        F.fold(F.unfold(x, 3, 2, 2, 2), (5, 4), 3, 2, 2, 2); F.fold(x[0, 0, :4], (3, 3), 2)
        x.diag_embed(); x.diag_embed(-2, 0, 2); x[..., :0].diag_embed(2); x.diagonal_scatter(-x.diagonal(), 0)
        x.diagonal_scatter(-x.diagonal(-1, 3, 1), -1, 3, 1); x.diagonal_scatter(x.diagonal(9), 9); x[0, 0].trace()
    """
    check(table, exact=True, x=sample(torch.float32, 2, 3, 5, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_distances_and_norms(dtype):
    table = """
        torch.cdist(x, x[0, :3]); torch.cdist(x[:, :2], x, 1); torch.cdist(x, x[:1], 2.5); F.pdist(x[0], 3)
        F.pdist(x.view(-1, 1)); F.pdist(x[0, :1]); F.pdist(x[0, :2], 0.5); x.norm(0, 1); x.norm(-inf, 2); x.norm(3)
        x.norm(-1.5, 0); x[:1].norm(0, 0); torch.dist(x, x[0], 1)
    """
    check(table, x=sample(dtype, 2, 7, 19))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_sorting_is_stable_and_searching_is_eagers(dtype):
    table = "x.sort(stable=True); x.t().sort(stable=True, dim=0, descending=True); x[:, :1].argsort(stable=True); "
    if dtype != torch.bool:
        table += """
            torch.searchsorted(x.sort(stable=True)[0], x); torch.searchsorted(x[0], x, side='right', out_int32=True)
            torch.bucketize(x, x[0, :4].sort(stable=True)[0], right=True)
            torch.isin(x, x[0, :5]); torch.isin(x, x[0], invert=True)
        """
    positions = torch.randint(0, 19, (5, 21), generator=torch.Generator().manual_seed(0))
    check(table, exact=True, signed_zeros=True, x=special_values(dtype)[positions])


def test_decomposed_functions_of_special_values():
    table = """
        F.hardshrink(x); F.softshrink(x); torch.heaviside(x, y); x.logit(); x.logit(0.1); torch.logaddexp(x, y)
        torch.logaddexp2(x, y); torch.special.entr(x); torch.special.xlog1py(x, y); F.logsigmoid(x); x.sinc()
        F.huber_loss(x, y, 'none'); F.smooth_l1_loss(x, y, reduction='none'); F.soft_margin_loss(x, y, reduction='none')
        F.binary_cross_entropy_with_logits(x, y, reduction='none')
    """
    x, y = torch.cartesian_prod(*[special_values(torch.float32)[:-1]] * 2).t().contiguous()
    check(table, x=x.clone(), y=y.clone())


def test_ranges_and_resampling():
    table = """
        torch.linspace(-1, 2.5, 19); torch.linspace(3, 7, 1); torch.linspace(0, 1, 0); torch.linspace(1, 0, 2)
        F.interpolate(x, size=(7, 3), mode='bilinear'); F.interpolate(x, scale_factor=2, mode='bicubic')
        F.interpolate(x[0], size=9, mode='linear', align_corners=True); F.channel_shuffle(x, 2)
        F.interpolate(x[None], scale_factor=1.5, mode='trilinear'); torch._weight_norm(x, x[:, :1, :1, :1].clone())
        torch._weight_norm(x[0, 0, 0] + 9, x[0, 0, 1]); torch._weight_norm(x, x[:1, :1, :1].clone(), 3)
        F.channel_shuffle(x.contiguous(memory_format=torch.channels_last), 2); F.channel_shuffle(x, 1)
    """
    check(table, x=sample(torch.float32, 2, 4, 5, 6))


def test_masked_scatter_takes_the_source_in_order_and_refuses_a_short_one():
    x = sample(torch.float32, 5, 7)
    check("x.masked_scatter(x > 0, x.t()); x[0].masked_scatter(x > 1, x); x.t().masked_scatter(x[:, 0] > 0, x)", x=x)
    with pytest.raises(RuntimeError):
        torch.compile(lambda x: x.masked_scatter(x > -9, x[0]), backend="fusewright")(x)


def test_dynamic_sizes():
    table = """
        F.grid_sample(x, x[..., :2] / 2, align_corners=False); F.fold(F.unfold(x, 2, 1, 1, 2), x.shape[2:], 2, 1, 1, 2)
        x.diag_embed(1); x[0, 0].diagonal_scatter(-x[0, 0].diagonal(1), 1); F.pdist(x[0, 0]); torch.cdist(x, x[0], 1)
        torch.linspace(0, 1, x.shape[2]); x.masked_scatter(x > 0, x); x.norm(3, 1)
    """
    check(table, dynamic=True, generated=False, x=sample(torch.float32, 2, 3, 5, 7))
