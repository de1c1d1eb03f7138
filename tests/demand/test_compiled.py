"""Skipped rows in generated code, through each interface."""

import math
import pickle

import pytest
import rich.console
import torch
import torch.nn.functional as F
from built import arrays, assert_close, built
from helpers import run_python
from padded import ATTENTIONS, BATCH, LENGTH, WIDTH, WORDS, Encoder, masks, mean, odd_masks, with_gradients, words
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import fusewright

EVERY_MASK = [*masks().values(), *odd_masks().values()]
DYNAMIC = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2


def skipped_products(report):
    assert not report.fallbacks
    return sum(each.products for each in report.skipped)


@pytest.mark.parametrize("name", ["causal", "-10000 added", "position bias"])
@torch.no_grad()
def test_a_program_skips_padding_at_any_size_and_after_it_is_stored(name, tmp_path):
    model = Encoder(ATTENTIONS[name]).eval()
    program = fusewright.compile(model, (words(), masks()["right"]), dynamic_shapes=DYNAMIC)
    assert skipped_products(program.report) == 8
    program.save(tmp_path / "model.fw")
    calls = [(words(), mask) for mask in EVERY_MASK]
    calls += [(words(*sizes), masks(4, 70)["left"][: sizes[0], -sizes[1] :]) for sizes in ((4, 70), (1, 30), (3, 1))]
    for each in (program, fusewright.load(tmp_path / "model.fw"), pickle.loads(pickle.dumps(program))):
        for args in calls:
            torch.testing.assert_close(each(*args), model(*args), equal_nan=True)


@torch.no_grad()
def test_a_library_skips_padding(tmp_path):
    model = Encoder(pool=lambda x, mask: x[:, 0] * 2).eval()
    program = fusewright.compile(model, (words(), masks()["right"]), dynamic_shapes=DYNAMIC)
    library = built(program, tmp_path).Model()
    for args in [*((words(), mask) for mask in EVERY_MASK), (words(2, 40), masks(2, 40)["left"])]:
        assert_close(library(*arrays(args)), model(*args))


@pytest.mark.parametrize("quantize", ["bfloat16", "int8", "int4"])
@torch.no_grad()
def test_each_quantised_format_gives_what_it_gives_without_the_padding(quantize):
    model = Encoder(width=64).eval()
    mask = masks()["right"]
    program = fusewright.compile(model, (words(), mask), dynamic_shapes=DYNAMIC, quantize=quantize)
    assert skipped_products(program.report) == 8
    alone = [
        program(ids[None, :length], mask.new_ones(1, length)) for ids, length in zip(words(), mask.sum(1), strict=True)
    ]
    torch.testing.assert_close(program(words(), mask), torch.cat(alone), rtol=0, atol=0.01)


@torch.no_grad()
def test_a_bad_index_in_a_padded_place_raises():
    model = Encoder()
    mask = masks()["right"]
    compiled = torch.compile(model, backend="fusewright")
    compiled(words(), mask)
    with pytest.raises(IndexError):
        compiled(words().masked_fill(mask == 0, WORDS), mask)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_bad_label_in_a_row_that_is_multiplied_away_raises(has_gradients):
    head = nn.Linear(WIDTH, WORDS)

    def loss(x, labels, mask):
        return (head(x).log_softmax(-1).gather(2, labels[..., None])[..., 0] * mask).sum()

    x, mask = torch.randn(BATCH, LENGTH, WIDTH), masks()["right"]
    compiled = torch.compile(loss, backend="fusewright")
    with torch.set_grad_enabled(has_gradients):
        assert skipped_products(fusewright.explain(loss, x, words(), mask)) == 1
        torch.testing.assert_close(compiled(x, words(), mask), loss(x, words(), mask))
        with pytest.raises(RuntimeError):
            compiled(x, words().masked_fill(mask == 0, -1), mask)


@torch.no_grad()
def test_a_nan_that_is_only_in_padding_does_not_reach_the_result():
    layer = Encoder().layers[0]
    x, mask = torch.randn(BATCH, LENGTH, WIDTH), masks()["scattered"]
    compiled = torch.compile(lambda x: mean(layer(x, mask), mask), backend="fusewright")
    torch.testing.assert_close(compiled(x.masked_fill(mask[..., None] == 0, math.nan)), mean(layer(x, mask), mask))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_gives_eagers_gradients(dynamic):
    model = Encoder(ATTENTIONS["causal"])
    compiled = torch.compile(model, backend="fusewright", dynamic=dynamic)
    for args in [*((words(), mask) for mask in EVERY_MASK), *[(words(4, 40), masks(4, 40)["left"])] * dynamic]:
        torch.testing.assert_close(
            with_gradients(compiled, model, *args), with_gradients(model, model, *args), rtol=1e-4, atol=1e-4
        )


class Checkpointed(Encoder):
    def forward(self, ids, mask):
        x = self.embed(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, mask, use_reentrant=False)
        return self.pool(x, mask)


def test_checkpointed_layers_skip_padding():
    model = Checkpointed()
    args = words(), masks()["left"]
    assert skipped_products(fusewright.explain(model, *args)) > 8
    compiled = torch.compile(model, backend="fusewright")
    torch.testing.assert_close(
        with_gradients(compiled, model, *args), with_gradients(model, model, *args), rtol=1e-4, atol=1e-4
    )


def test_backward_drops_what_forward_dropped():
    """The slope along a direction, from two calls with one seed, is what the gradient says."""

    def attend(q, k, v, mask):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool(), 0.3), 0.3)

    model = Encoder(attend)
    compiled = torch.compile(model, backend="fusewright")
    weight = model.layers[0].project.weight
    direction = torch.randn_like(weight) / 300

    def total(shift):
        weight.data += shift * direction
        torch.manual_seed(1)
        return compiled(words(), masks()["scattered"]).sum()

    (gradient,) = torch.autograd.grad(total(0), weight)
    assert (total(1) - total(-2)).item() / 2 == pytest.approx((gradient * direction).sum().item(), rel=0.02)


def test_autocast_skips_padding():
    model = Encoder()
    args = words(), masks()["left"]
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = (
            with_gradients(each, model, *args) for each in (torch.compile(model, backend="fusewright"), model)
        )
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.1)


TRAINS = """
import sys, torch
sys.path.insert(0, "demand")
from padded import Encoder, masks, with_gradients, words
model = Encoder()
compiled = torch.compile(model, backend="fusewright")
for mask in masks().values():
    mask[0] = 1
    got, wanted = (with_gradients(each, model, words(), mask) for each in (compiled, model))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.slow
def test_a_later_process_trains_on_what_an_earlier_one_compiled(tmp_path):
    for _ in range(2):
        run_python(TRAINS, FUSEWRIGHT_CACHE_DIR=str(tmp_path))


@torch.no_grad()
def test_a_report_says_what_is_skipped(tmp_path):
    def first(x, mask):
        return x[:, 0] + 1

    report = fusewright.explain(Encoder(pool=first), words(), masks()["right"])
    hidden, unread = report.skipped
    assert (hidden.products, unread.products, report.not_skipped) == (5, 3, [])
    assert (unread.origin.file, unread.origin.line) == (__file__, first.__code__.co_firstlineno + 1)
    report.to_html(tmp_path / "report.html")
    console = rich.console.Console(record=True, width=200)
    console.print(report)
    for text in (str(report), (tmp_path / "report.html").read_text(), console.export_text()):
        assert "padding and other rows that a mask hides are skipped in 5 matrix products" in text
        assert "rows that are not read are skipped in 3 matrix products" in text


@pytest.mark.parametrize("name", ["by name", "capped scores"])
@pytest.mark.parametrize(
    ("pool", "op"), [(lambda x, mask: x.mean(1), "aten.mean.dim"), (lambda x, mask: x.tanh(), "aten.tanh.default")]
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_report_names_the_op_that_reads_padding(name, pool, op, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        report = fusewright.explain(Encoder(ATTENTIONS[name], pool), words(), masks()["right"])
    (reader,) = report.not_skipped
    assert (reader.origin.op, reader.origin.file, reader.origin.line) == (op, __file__, pool.__code__.co_firstlineno)
    assert all("in backward" in each.description for each in report.skipped)
    assert "multiplying the result by the mask" in str(report)


@torch.no_grad()
def test_padding_is_skipped_before_a_slice_that_may_be_empty(tmp_path):
    model = Encoder(pool=lambda x, mask: mean(x[:, 1:], mask[:, 1:])).eval()
    program = fusewright.compile(model, (words(), masks()["right"]), dynamic_shapes=DYNAMIC)
    assert skipped_products(program.report) == 8
    library = built(program, tmp_path).Model()
    for length in (1, 2, LENGTH):
        args = words()[:, :length].contiguous(), masks()["scattered"][:, :length].contiguous()
        torch.testing.assert_close(program(*args), model(*args))
        assert_close(library(*arrays(args)), model(*args))


@pytest.mark.parametrize(
    ("pool", "op"),
    [
        (lambda x, at: x[torch.arange(BATCH), at], "aten.index"),
        (lambda x, at: x.gather(1, at[:, None, None].expand(-1, 1, WIDTH)), "aten.gather"),
    ],
)
@torch.no_grad()
def test_a_bad_index_that_chooses_rows_is_reported_for_the_users_op(pool, op):
    layer = nn.Linear(WIDTH, WIDTH)
    compiled = torch.compile(lambda x, at: pool(layer(x), at), backend="fusewright")
    with pytest.raises(IndexError, match=op):
        compiled(torch.randn(BATCH, LENGTH, WIDTH), torch.full((BATCH,), LENGTH))


def test_compiled_autograd_and_batched_gradients_take_packed_rows():
    model = Encoder()
    args = words(), masks()["left"]
    weight = model.layers[0].out.weight
    slopes = torch.randn(2, BATCH, WIDTH)
    compiled = torch.compile(model, backend="fusewright")
    got, wanted = (
        torch.autograd.grad(each(*args), weight, slopes, is_grads_batched=True) for each in (compiled, model)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="fusewright")):
        compiled(*args).backward(slopes[0])
    torch.testing.assert_close(weight.grad, wanted[0][0], rtol=1e-4, atol=1e-4)


def test_a_loss_is_generated_when_its_labels_have_sizes_of_their_own():
    class Tagger(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x).flatten(0, 1), labels.flatten())

    model = Tagger(WIDTH, WORDS)
    compiled = torch.compile(model, backend="fusewright")
    for sizes in ((BATCH, LENGTH), (4, 20), (8, 28)):
        args = torch.randn(*sizes, WIDTH), words(*sizes).masked_fill(masks(*sizes)["left"] == 0, -100)
        torch.testing.assert_close(with_gradients(compiled, model, *args), with_gradients(model, model, *args))


@torch.no_grad()
def test_a_row_that_is_all_penalised_is_rounded_as_in_eager():
    attend = ATTENTIONS["position bias and -10000"]
    args = *torch.randn(3, 2, 2, 5, 4), torch.zeros(2, 5)
    torch.testing.assert_close(torch.compile(attend, backend="fusewright")(*args), attend(*args))
