"""Corners of each op's signature. Some may run in ATen; all must be right."""

import pytest
import torch
from rule_table import check, sample

TABLES = {
    "no_dimensions": """
        s.sum(-1); s.softmax(0); s.argmax(); s.max(0); s.var(); s.flip(0); s.roll(1); s.repeat(2, 3); s.any(0)
        torch.stack([s, s]); s.gather(0, i[1]); s.index_select(0, i[1]); x.index_select(1, i[0]); s.take(i[1])
        s.logsumexp(0); s.norm(); x.masked_fill(x > 0, s); x.clone().fill_(s); F.embedding(i[0], x); s.prod(0)
    """,
    "empty": """
        e.sum(); e.sum(1); e.prod(0); e.mean(1); e.softmax(0); e.softmax(1); e.amax(1); e.any(0); e.var(0); e.norm()
        torch.cat([e, x]); torch.cat([e, e], 1); torch.cat([e.flatten(), x]); F.pad(e, (1, 1, 1, 1), value=2)
        F.layer_norm(e, (7,)); F.rms_norm(e.t(), (0,)); x[i[:0]]; e.t() @ e; e.logsumexp(0); x.repeat(0, 2); e.tril()
        F.cross_entropy(e, i[:0]); F.pad(x, (-7, 2)); e.log_softmax(0); e.roll(1, 0)
    """,
    "dtypes": """
        x.sum(dtype=torch.int32); x.sum(0, dtype=torch.bool); i.mean(dtype=torch.float32); x.softmax(1, torch.float64)
        x.half().softmax(1, torch.float32); x.mean(1, dtype=torch.float16); x.norm(dim=0, dtype=torch.float64)
        i.byte().any(); i.byte().prod(); (i > 0).sum(); i.clamp(0.5, 1.5); i ** 0.5; i / i; torch.cat([i, x[0].half()])
        (i > 0).add(i > 1, alpha=False); (i > 0) * 2.5; (i > 0).clamp(0, 1); (i > 0).sign(); i.copysign(-1)
        F.layer_norm(x.bfloat16(), (7,), x[0], x[1]); F.batch_norm(x.bfloat16(), x[0], x[1].abs() + 1); i.byte() - 3
        F.rms_norm(x.half(), (7,)); F.group_norm(x.half()[None], 1); i.byte().add(i.byte(), alpha=-1); F.hardtanh(i)
        x.slice_scatter(i.expand(5, 4), 1, 0, 4); x.clone().copy_(i[0]); F.threshold(i, 1, 9); i.byte() ** i.byte()
        F.pad(i, (1, 1), value=2.7); F.pad(i > 0, (1, 1), value=2); torch.full((2,), 2 ** 63 - 1); i * 2 ** 62
        i.logsumexp(0)
    """,
    "options": """
        x.add(x, alpha=0.3); x.sub(2, alpha=3); torch.rsub(x, 2, alpha=3); x.round(decimals=1); x ** -0.5; x ** -2
        x.var(1, correction=9); x.var(correction=0.5); x.norm(0); x.norm(3, 1); x.norm(-inf); x.any(()); x.sum(())
        x.clamp(nan, 1); x.nan_to_num(1, 2, 3); x.addcdiv(x, x + 9, value=2); x.lerp(x + 1, x); torch.xlogy(x, x)
        torch.arange(0.1, 7, 0.7); torch.arange(0.5, 4, dtype=torch.int64); torch.arange(300, dtype=torch.bfloat16)
        torch.arange(2.0, 9.0, 2.0, dtype=torch.int32); torch.linspace(0, 1, 7); x.tril(99); x.triu(-99)
        x.roll((1, 2), (1, 1)); x.slice_scatter(x[:, :4], 1, -99, 99, 2); x.diag(); x[0].diag()
        x.diagonal_scatter(x[0, :5]); (x + 1).as_strided((3, 3), (2, 1), 4); x[1:].as_strided((2, 2), (1, 1)) + 1
        x.cumsum(1) + 1; x.sort(1)[0] + 1; x.index_put((i,), s); x.scatter_add(1, i[None], x); F.one_hot(i, 3)
    """,
    "overlapping_results": """
        (x + 1).unfold(1, 3, 1).select_scatter(x[:, :3], 1, 2); x[0].unfold(0, 3, 2).slice_scatter(x[:1, :3], 0, 1, 2)
        x[0].exp().unfold(0, 4, 1).diagonal_scatter(x[1, :4]); x[0].expand(3, 7).select_scatter(x[1], 0, 1) + 1
        x[0].expand(3, 7).diagonal_scatter(x[1, :3]) + 1; x[:, :1].expand(5, 3).slice_scatter(x[:, :1], 1, 2) + 1
    """,
}


@pytest.mark.parametrize("name", TABLES)
def test_unusual_arguments(name):
    x, i = sample(torch.float32, 5, 7), torch.tensor([2, 0, 1, 2])
    check(TABLES[name], generated=False, x=x, i=i, s=torch.tensor(1.5), e=torch.empty(0, 7))


def test_a_condition_on_an_index_that_differs_between_lanes():
    table = "(rows := F.embedding(x[0].long() % 6, x[1, :5].diag_embed(1))); rows.amax(1)"
    check(table, all_accepted=True, x=sample(torch.float32, 5, 7))
