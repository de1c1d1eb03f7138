"""A cache in blocks: its kernels and its eager operators, against attention written out on plain tensors."""

import math
import random
from dataclasses import dataclass, replace

import arm
import pytest
import torch
from contraction_checks import RUNNABLE_TARGETS
from helpers import traced
from random_programs.guards import guarded
from thread_counts import at_thread_counts

import fusewright
from fusewright import loader, pipeline
from fusewright.generation import contract
from fusewright.generation.tracing.pools import Pool, PoolFormat, Visible
from fusewright.host.ir import Allocate
from fusewright.ir.routines.paged import BLOCK
from fusewright.llvm.target import host_target, named_targets

SCALE = 0.3


class Step(torch.nn.Module):
    def __init__(self, form, softcap=None):
        super().__init__()
        self.form = form
        self.softcap = softcap

    def forward(self, pages, slots, keys, values, query, texts, tables, mask, bias=None, sinks=None):
        pool = Pool(self.form, [pages])
        pool.store(slots, keys, values)
        return pool.attend(query, texts, tables, Visible(mask), SCALE, bias=bias, softcap=self.softcap, sinks=sinks)


@dataclass
class Case:
    """Texts whose tokens are all stored in one step, and of which some are queries."""

    form: PoolFormat
    softcap: float | None
    pages: torch.Tensor
    slots: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    query: torch.Tensor
    texts: torch.Tensor
    tables: torch.Tensor
    mask: torch.Tensor
    bias: torch.Tensor | None
    sinks: torch.Tensor | None

    @property
    def step(self):
        return Step(self.form, self.softcap)

    @property
    def arguments(self):
        named = {name: each for name, each in vars(self).items() if isinstance(each, torch.Tensor)}
        return named | {"pages": self.pages.clone()}

    def only(self, tokens, length):
        """The same with fewer queries, and a mask of another length."""

        def cut(x):
            return torch.nn.functional.pad(x, (0, length - x.shape[-1])).contiguous()

        bias = None if self.bias is None else cut(self.bias[:, tokens])
        return replace(self, query=self.query[tokens], texts=self.texts[tokens], mask=cut(self.mask[tokens]), bias=bias)

    def expected(self):
        """One query at a time, in float64, on the keys and values as they were given."""
        rows = {slot: row for row, slot in enumerate(self.slots.tolist())}
        group = self.query.shape[1] // self.form.heads
        results = []
        for token, (query, text, seen) in enumerate(zip(self.query.double(), self.texts, self.mask, strict=True)):
            places = seen.nonzero()[:, 0]
            chosen = [rows[slot] for slot in (self.tables[text, places // BLOCK] * BLOCK + places % BLOCK).tolist()]
            keys, values = (each[chosen].double().repeat_interleave(group, 1) for each in (self.keys, self.values))
            scores = (keys * query).sum(2) * SCALE
            if self.softcap is not None:
                scores = self.softcap * (scores / self.softcap).tanh()
            if self.bias is not None:
                scores = scores + self.bias[:, token, places].T
            total = scores.logsumexp(0)
            if self.sinks is not None:
                total = total.logaddexp(self.sinks.double())
            results.append(((scores - total).exp()[..., None] * values).sum(0))
        return torch.stack(results).to(self.query.dtype)


def make_case(form, group, spans, *, window=None, holes=0.0, bias_heads=0, softcap=None, has_sinks=False):
    """`spans` has the length of each text, and how many of its last tokens are queries."""
    heads = form.heads * group
    length = max(each for each, _ in spans)
    columns = -(-length // BLOCK)
    tables = torch.randperm(len(spans) * columns + 2)[2:].view(len(spans), columns).clone()
    places = [torch.arange(each) for each, _ in spans]
    slots = torch.cat([table[each // BLOCK] * BLOCK + each % BLOCK for table, each in zip(tables, places, strict=True)])
    texts = torch.cat([torch.full((count,), text) for text, (_, count) in enumerate(spans)])
    behind = torch.cat([torch.arange(each - count, each) for each, count in spans])[:, None] - torch.arange(length)
    mask = (behind >= 0) & (behind < (window or length)) & (torch.rand(behind.shape) >= holes)
    (pages,) = form.empty(tables.numel() + 2)
    return Case(
        form=form,
        softcap=softcap,
        pages=pages.fill_(0xFF),  # NaN, as a float or a scale
        slots=slots,
        keys=torch.randn(len(slots), form.heads, form.key_width, dtype=form.dtype),
        values=torch.randn(len(slots), form.heads, form.value_width, dtype=form.dtype),
        query=torch.randn(len(texts), heads, form.key_width, dtype=form.dtype),
        texts=texts,
        tables=tables,
        mask=mask,
        bias=torch.randn(bias_heads, *mask.shape, dtype=form.dtype) if bias_heads else None,
        sinks=torch.randn(heads, dtype=form.dtype) if has_sinks else None,
    )


def compile_case(case, target=None):
    names = list(case.arguments)
    graph = traced(lambda *given: case.step(**dict(zip(names, given, strict=True))), *case.arguments.values())
    compilation = pipeline.compile_graph(graph, target or host_target())
    assert not compilation.fallbacks
    return compilation


def generated(case, target=None):
    run = loader.load(compile_case(case, target), trusts_layouts=False)
    return lambda each: run(list(each.arguments.values()))[-1]


def assert_close(got, want, tolerance=None):
    tolerance = tolerance or {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(want.dtype, 2e-5)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def tolerance_of(case):
    """With int8 values a kernel may round queries and weights to int16, which eager does not."""
    is_rounded = case.form.layout.value_type == torch.int8 and case.form.dtype == torch.float32
    return 3e-3 if is_rounded and case.form.key_width % BLOCK == 0 else None


def check(case, target=None):
    eager = case.step(**case.arguments)
    with guarded():
        assert_close(generated(case, target)(case), eager, tolerance_of(case))
    assert_close(eager, case.expected(), None if case.form.quantize is None else 0.1)


MIXED = [(150, 1), (1, 1), (70, 37), (16, 16), (300, 5), (33, 2)]


def test_the_engine_and_the_kernels_have_one_size_of_block():
    assert contract.BLOCK == BLOCK


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_decoding_beside_prompts(target, quantize):
    check(make_case(PoolFormat(3, 64, 64, torch.float32, quantize), 3, MIXED), named_targets()[target])


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("widths", [(16, 48), (80, 16), (256, 112)])
def test_rounded_queries_and_weights_err_far_less_than_int8_values(target, widths):
    case = make_case(PoolFormat(2, *widths, torch.float32, "int8"), 4, MIXED, window=100)
    case.query *= 3 / math.sqrt(widths[0])
    case.keys[..., 5] += 100
    eager = case.step(**case.arguments)
    with guarded():
        got = generated(case, named_targets()[target])(case)
    assert (got - eager).norm() < 0.1 * (eager - case.expected()).norm()


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_extreme_queries_do_not_overflow_their_codes(target):
    case = make_case(PoolFormat(1, 64, 64, torch.float32, "int8"), 1, [(70, 8)])
    case.keys = torch.randn(70, 1, 1).sign().expand_as(case.keys).clone()
    case.values = case.keys.clone()
    case.query = torch.tensor([1, -1, 0, 1e-35, 1e6, 0, 1, 1]).view(8, 1, 1).expand_as(case.query).clone()
    case.query[5:, 0, 9] = torch.tensor([4, math.nan, math.inf])
    got = generated(case, named_targets()[target])(case)
    assert_close(got[:6], case.expected()[:6], 1e-4)
    assert got[6:].isnan().all()


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    widths = rng.choice([(4, 4), (24, 7), (80, 80), (256, 32), (3, 131), (64, 64)])
    form = PoolFormat(rng.choice([1, 2, 3, 6]), *widths, dtype, rng.choice([None, None, "int4", "int8", "bfloat16"]))
    group = rng.choice([1, 1, 2, 4, 7, 53])
    lengths = [rng.choice([1, 15, 17, 64, 130, 290]) for _ in range(rng.randint(1, 3))]
    return make_case(
        form,
        group,
        [(each, min(each, rng.choice([1, 1, 3, 30]))) for each in lengths],
        window=rng.choice([None, None, 5, 70]),
        holes=rng.choice([0, 0, 0.5]),
        bias_heads=rng.choice([0, 0, 1, form.heads * group]),
        softcap=rng.choice([None, None, 2.0]),
        has_sinks=rng.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_settings(seed):
    check(random_case(seed), named_targets()[RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)]])


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("slope", [-1.0, 0.02, 1.0])
def test_scores_that_keep_rising_or_falling(target, slope):
    case = make_case(PoolFormat(6, 8, 8, torch.float32), 1, [(400, 3), (70, 1)], bias_heads=1)
    case.bias += slope * torch.arange(400)
    assert_close(generated(case, named_targets()[target])(case), case.expected(), 2e-4)


@pytest.mark.parametrize("wrong", ["pages", "slots", "keys", "query", "texts", "mask", "bias", "sinks"])
def test_sizes_that_disagree_are_refused(wrong):
    case = make_case(PoolFormat(2, 8, 8, torch.float32), 2, MIXED[:3], bias_heads=1, has_sinks=True)
    right = getattr(case, wrong)
    case = replace(case, **{wrong: right[..., :-1] if wrong in ("pages", "bias") else right[:-1]})
    with pytest.raises((ValueError, RuntimeError), match=r"needs|must be equal|are used of|size"):
        generated(case)(case)


def dynamic_program(case, **options):
    tokens, new = (torch.export.Dim(name, min=1) for name in ("tokens", "new"))
    texts, columns, length, blocks = (
        torch.export.Dim(name, min=2) for name in ("texts", "columns", "length", "blocks")
    )
    sizes = {"pages": {0: blocks}, "tables": {0: texts, 1: columns}, "mask": {0: tokens, 1: length}, "sinks": None}
    sizes |= {name: {0: new} for name in ("slots", "keys", "values")}
    sizes |= {"query": {0: tokens}, "texts": {0: tokens}, "bias": {1: tokens, 2: length}}
    arguments = case.arguments
    return fusewright.compile(
        case.step, (), arguments, dynamic_shapes={name: sizes[name] for name in arguments}, **options
    )


@pytest.mark.parametrize(
    ("form", "group", "settings"),
    [
        (PoolFormat(3, 64, 64, torch.float32, "int8"), 3, {}),
        (PoolFormat(6, 24, 24, torch.float32), 1, {"bias_heads": 6, "holes": 0.3}),
        (PoolFormat(1, 16, 40, torch.bfloat16), 4, {"window": 90, "softcap": 3.0, "has_sinks": True}),
    ],
)
def test_a_query_has_the_same_bits_in_any_company(form, group, settings):
    case = make_case(form, group, MIXED, **settings)
    case.query *= 3  # so that later chunks change some shifts
    whole = generated(case)(case)
    for tokens in ([0], [20], [58], [*range(9, 31)], [61, 3, 57, 4]):
        part = case.only(tokens, int(case.mask[tokens].nonzero()[:, 1].max()) + 1 + len(tokens) % 2 * 200)
        assert torch.equal(generated(part)(part).view(torch.uint8), whole[tokens].view(torch.uint8))


@pytest.mark.parametrize(("heads", "group", "quantize"), [(3, 3, "int8"), (8, 4, None), (1, 7, "int8"), (2, 8, None)])
def test_one_token_has_more_tasks_than_heads_of_keys(heads, group, quantize):
    case = make_case(PoolFormat(heads, 64, 64, torch.float32, quantize), group, [(1100, 1)], holes=0.1, bias_heads=1)
    (kernel, *_) = (each for each in compile_case(case).kernels if "paged_attention" in each.handle.name)
    assert kernel.handle.threads >= heads * group
    run = generated(case)
    alone, *others = at_thread_counts(lambda: run(case), (1, 5, 16, 25, 64))
    assert_close(alone, case.step(**case.arguments), tolerance_of(case))
    assert all(torch.equal(each, alone) for each in others)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("spoilt", ["keys", "values"])
@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_what_is_not_finite_reaches_only_those_who_see_it(quantize, spoilt, number):
    case = make_case(PoolFormat(2, 16, 16, torch.float32, quantize), 2, [(90, 30)], holes=0.2)
    run = generated(case)
    case.query[:, :, 3].abs_()
    clean = run(case)
    getattr(case, spoilt)[70, :, 3] = number
    sees = case.mask[:, 70]
    for result in (run(case), case.step(**case.arguments)):
        assert not result[sees].isfinite().all(2).any()
        assert_close(result[~sees], clean[~sees], tolerance_of(case))
    assert torch.equal(run(case)[~sees], clean[~sees])


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_any_indices_stay_within_the_pool(quantize):
    case = make_case(PoolFormat(2, 16, 16, torch.float32, quantize), 2, MIXED)
    case.pages.zero_()
    for indices in (case.slots, case.texts, case.tables):
        wild = torch.tensor([-(2**63), -17, -1, 5, 2**31, 2**63 - 1])[torch.randint(6, indices.shape)]
        indices.copy_(wild.where(torch.rand(indices.shape) < 0.3, indices))
    case.mask = torch.rand(len(case.texts), 400) < 0.5  # longer than the tables
    with guarded():
        assert_close(generated(case)(case), case.step(**case.arguments), tolerance_of(case))


@pytest.mark.parametrize("form", [PoolFormat(2, 5, 70, torch.float16), PoolFormat(2, 64, 24, torch.float32, "int8")])
def test_what_is_stored_is_gathered(form):
    def round_trip(pages, slots, keys, values):
        pool = Pool(form, [pages])
        pool.store(slots, keys, values)
        return pool.gather(slots.view(2, -1))

    case = make_case(form, 1, [(40, 1)])
    case.values[3] = 0
    case.values[4] *= 1e-4
    given = case.slots, case.keys, case.values
    compiled_pages, eager_pages = case.pages.clone(), case.pages.clone()
    with guarded():
        got = torch.compile(round_trip, backend="fusewright", fullgraph=True)(compiled_pages, *given)
    torch.testing.assert_close(got, round_trip(eager_pages, *given), rtol=0, atol=0)
    assert torch.equal(compiled_pages, eager_pages)
    for copy, original in zip(got, given[1:], strict=True):
        step = original.abs().amax(2, keepdim=True) / 127 if form.quantize else 0
        assert ((copy.flatten(0, 1) - original).abs() <= 0.501 * step).all()


def test_float64_runs_in_eager():
    case = make_case(PoolFormat(2, 8, 8, torch.float64), 2, MIXED[:3])
    assert_close(torch.compile(case.step, backend="fusewright")(**case.arguments), case.expected(), 1e-12)


def test_one_program_serves_all_sizes_and_is_saved(tmp_path):
    form = PoolFormat(3, 16, 16, torch.float32, "int8")
    program = dynamic_program(make_case(form, 2, MIXED, bias_heads=1))
    assert not program.report.fallbacks
    program.save(tmp_path / "step.fw")
    loaded = fusewright.load(tmp_path / "step.fw", recompile=True)
    for spans in ([(40, 1), (2, 0)], [(1, 1), (17, 0)], [(200, 60), (3, 1)]):
        case = make_case(form, 2, spans, bias_heads=1)
        assert_close(loaded(**case.arguments), case.step(**case.arguments), tolerance_of(case))


def test_the_pool_is_not_copied():
    case = make_case(PoolFormat(3, 64, 64, torch.float32, "int8"), 3, MIXED)
    allocated = [each.buffer for each in compile_case(case).host.instructions if isinstance(each, Allocate)]
    assert allocated
    assert not any(each.dtype == torch.uint8 for each in allocated)


@pytest.mark.skipif(not arm.is_emulated(named_targets()["neon"]), reason="it needs QEMU's Arm CPUs")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_on_arm(quantize):
    case = make_case(PoolFormat(2, 20, 40, torch.float16, quantize), 3, MIXED, bias_heads=1, softcap=2.0)
    run = arm.load(compile_case(case, named_targets()["neon"]))
    assert_close(run(list(case.arguments.values()))[-1], case.step(**case.arguments))
