"""float64 reaches a half type as in the installed eager, which rounds once or twice depending on its release."""

import math

import pytest
import torch
from rule_table import check

HALVES = (torch.float16, torch.bfloat16)


def round_every_tie(half):
    """Each tie between two numbers of a half type, the numbers just beside it, and those of the type itself."""
    own = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).double()
    finite = own[own.isfinite()].unique()
    beyond = 2 * finite[-1:] - finite[-2:-1]
    ends = torch.cat([-beyond, finite, beyond])
    centres = torch.cat([own, (ends[:-1] + ends[1:]) / 2, own.new_tensor([1e300, -1e308, 5e-324, math.pi])])
    return torch.cat(
        [centres * (1 + change) for change in (0, 2**-52, -(2**-52), 2**-44, -(2**-44), 2**-25, -(2**-25))]
    )


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_tensor_rounds_as_in_eager_round_every_tie(half):
    check(f"x.to({half}); x.to({half}).float() * 2", exact=True, signed_zeros=True, x=round_every_tie(half))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_number_rounds_as_in_eager_just_above_a_tie(half):
    v = 1 + torch.finfo(half).eps / 2 + 2**-40
    table = f"""
        torch.full((9,), {v}, dtype={half}); zero + {v}; (zero + 1) * {v}; zero + wide[0]; (zero + 1) * wide[0]
        zero.masked_fill(zero == 0, {v}); torch.where(zero == 0, {v}, zero); zero.clamp(min={v}); zero + 1 == {v}
        zero.clone().add_(wide); wide[:1].sum(dtype={half}); torch.arange({v}, 1.5, dtype={half})
        F.pad(zero, (1, 1), value={v}); zero.clone().copy_(wide); torch.full((9,), {2**40 + 2**32 + 1}).to({half})
    """
    inputs = {"zero": torch.zeros(70, dtype=half), "wide": torch.full((70,), v, dtype=torch.float64)}
    check(table, exact=True, all_accepted=True, **inputs)
