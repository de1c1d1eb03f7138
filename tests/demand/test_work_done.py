"""The rewritten graph gives eager's answers, and does only the work that they need."""

import math

import pytest
import torch
import torch.nn.functional as F
from padded import (
    ATTENTIONS,
    BATCH,
    LENGTH,
    POOLINGS,
    WIDTH,
    WORDS,
    Encoder,
    Rewritten,
    added,
    by_name,
    causal,
    filled,
    masks,
    mean,
    odd_masks,
    words,
)
from torch import nn


def check_halves_work(model):
    compiled = Rewritten(model)
    for mask in masks().values():
        assert compiled.share_of_work(words(), mask) == 0.5
    return compiled


@pytest.mark.parametrize("name", ATTENTIONS)
@torch.no_grad()
def test_padding_is_skipped_under_each_kind_of_mask(name):
    model = Encoder(ATTENTIONS[name])
    compiled = check_halves_work(model)
    for mask in (*odd_masks().values(), masks()["right"] * 2, masks()["left"] - masks()["right"]):
        compiled.share_of_work(words(), mask)


@pytest.mark.parametrize("name", POOLINGS)
@torch.no_grad()
def test_padding_is_skipped_under_each_pooling(name):
    model = Encoder(pool=POOLINGS[name])
    compiled = check_halves_work(model)
    for mask in odd_masks().values():
        compiled.share_of_work(words(), mask)


@pytest.mark.parametrize("name", ["by name", "causal", "filled with -inf", "-10000 added"])
def test_padding_is_skipped_in_backward_too(name):
    check_halves_work(Encoder(ATTENTIONS[name]))


@torch.no_grad()
def test_a_float_mask_may_hold_any_weights():
    model = Encoder(added(-1e4))
    compiled = Rewritten(model)
    assert compiled.share_of_work(words(), masks()["right"].float()) == 0.5
    for value in (0.9999, 1e-3, -2.0, math.nan):
        compiled.share_of_work(words(), masks()["right"].float().masked_fill(masks()["right"] == 0, value))


@pytest.mark.parametrize("attend", [added(-1e4), filled(-1e4), added(-1e9)])
@torch.no_grad()
def test_a_finite_penalty_does_not_hide_a_key_whose_score_makes_up_for_it(attend):
    model = Encoder(attend)
    compiled = check_halves_work(model)
    model.layers[0].project.weight[: 2 * WIDTH] *= 1e6
    assert compiled.share_of_work(words(), masks()["right"]) > 0.7


# Of a layer's products, those for queries, keys and values are one, and are 3/8 of its work.
ONE_ROW_IN_THE_LAST_LAYER = (1 + 3 / 8) / 2, 5 / 16 / LENGTH


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, mask: x[:, 0],
        lambda x, mask: x[:, :1].tanh(),
        lambda x, mask: x.unbind(1)[0] * 2,
        lambda x, mask: x[torch.arange(BATCH), mask.sum(1) - 1],
        lambda x, mask: x.gather(1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, WIDTH)),
        lambda x, mask: x.take_along_dim((mask.sum(1) - 1)[:, None, None], 1),
        lambda x, mask: x.flatten(0, 1).index_select(0, torch.arange(BATCH) * LENGTH + 1),
    ],
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_last_layer_computes_only_the_token_that_is_read(pool, has_gradients):
    model = Encoder(pool=pool)
    of_real_tokens, of_one_token = ONE_ROW_IN_THE_LAST_LAYER
    with torch.set_grad_enabled(has_gradients):
        compiled = Rewritten(model)
        assert compiled.share_of_work(words(), masks()["right"]) == pytest.approx(of_real_tokens / 2 + of_one_token)
        for mask in (masks()["left"], odd_masks()["one empty"] | (torch.arange(LENGTH) == 3)):
            assert compiled.share_of_work(words(), mask) < 0.5


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, mask: x,
        lambda x, mask: x.mean(1),
        lambda x, mask: (1 / (x * mask[..., None])).clamp(-5, 5),
        lambda x, mask: x[:, 0].as_strided((BATCH, 2, WIDTH), (LENGTH * WIDTH, WIDTH, 1)) * 2,
        lambda x, mask: mean(x.cumsum(1), mask),
        lambda x, mask: mean(x.flip(1), mask),
        lambda x, mask: mean(x, mask) + x.sum(1),
        lambda x, mask: mean(x, 1 - mask) + mean(x, mask),
        lambda x, mask: (x * mask[..., None]).copysign(x * mask[..., None]).signbit().float(),
    ],
)
@torch.no_grad()
def test_padding_that_is_read_is_computed(pool):
    model = Encoder(pool=pool)
    assert Rewritten(model).share_of_work(words(), masks()["right"]) == 1


@torch.no_grad()
def test_a_sequence_that_is_all_padding_keeps_eagers_nan():
    model = Encoder(filled(-math.inf))
    result = Rewritten(model).call(words(), odd_masks()["one empty"])
    assert result.isnan().all(1).tolist() == [row == 2 for row in range(BATCH)]


@torch.no_grad()
def test_a_window_reaches_further_in_each_layer():
    def near(q, k, v, mask):
        places = torch.arange(LENGTH)
        return F.scaled_dot_product_attention(
            q, k, v, mask[:, None, None].bool() & ((places - places[:, None]).abs() < 2)
        )

    model = Encoder(near, lambda x, mask: x[:, 0])
    assert Rewritten(model).share_of_work(words(), masks()["right"]) < 0.5


class LanguageModel(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body = Encoder(causal, lambda x, mask: x)
        self.head = nn.Linear(WIDTH, WORDS)
        self.loss = loss

    def forward(self, ids, mask, labels):
        return self.loss(self.head(self.body(ids, mask)), labels)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: F.cross_entropy(
            logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten()
        ),
        lambda logits, labels: F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
        lambda logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum"),
        lambda logits, labels: F.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1
        ),
        lambda logits, labels: (
            logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0))[..., 0] * (labels[:, 1:] != -100)
        ).sum(),
    ],
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_rows_with_no_label_skip_the_output_layer(loss, has_gradients):
    model = LanguageModel(loss)
    mask = masks()["right"]
    is_last = torch.arange(LENGTH) == mask.sum(1, keepdim=True) - 1
    layer, head = 8 * WIDTH, WORDS
    # The last real token is a label alone, so that no result depends on its row.
    before, labelled = 0.5 - 1 / LENGTH, 1 / LENGTH
    wanted = ((1 + 3 / 8) * layer * before + (5 / 8 * layer + head) * labelled) / (2 * layer + head)
    with torch.set_grad_enabled(has_gradients):
        share = Rewritten(model).share_of_work(words(), mask, words().masked_fill(~is_last, -100))
    assert share == pytest.approx(wanted)


@torch.no_grad()
def test_cross_attention_skips_the_padding_of_each_side():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.sides = nn.ModuleList(Encoder(by_name, lambda x, mask: x) for _ in range(2))
            self.attend = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

        def forward(self, ids, source_mask, target_mask):
            source, target = self.sides[0](ids, source_mask), self.sides[1](ids.flip(1), target_mask)
            return mean(self.attend(target, source, source, source_mask == 0, need_weights=False)[0], target_mask)

    model = Translator()
    assert Rewritten(model).share_of_work(words(), masks()["right"], masks()["left"]) == 0.5


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_encoder_skips_padding(batch_first, is_training):
    class Stock(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=batch_first)
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def forward(self, x, mask):
            turn = (lambda each: each) if batch_first else (lambda each: each.transpose(0, 1))
            return mean(turn(self.encoder(turn(x), src_key_padding_mask=mask == 0)), mask)

    model = Stock().train(is_training)
    x = torch.randn(BATCH, LENGTH, WIDTH)
    compiled = Rewritten(model)
    with torch.set_grad_enabled(is_training):
        assert compiled.work(x, masks()["left"]) / compiled.work(x, odd_masks()["full"]) == 0.5


class LossOutside(nn.Module):
    """Only the encoder is compiled, so its graph cannot tell which rows the loss will use."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask, used):
        return self.encoder(ids, mask) * used[..., None]


@pytest.mark.parametrize("name", ["by name", "filled with -inf"])
def test_backward_skips_the_rows_that_are_given_no_gradient(name):
    encoder = Encoder(ATTENTIONS[name], lambda x, mask: x)
    compiled = Rewritten(LossOutside(encoder))
    inner = compiled.compile(encoder)
    compiled.call = lambda ids, mask, used: inner(ids, mask) * used[..., None]
    mask = masks()["scattered"]
    assert compiled.share_of_work(words(), mask, mask) == pytest.approx(1 / 3 + 2 / 3 * 0.5)
    assert compiled.share_of_work(words(), mask, torch.ones_like(mask)) == 1
    for used in (*masks().values(), *odd_masks().values()):
        compiled.work(words(), mask, used)


@torch.no_grad()
def test_written_out_attention_on_inputs_stays_whole_before_packed_rows():
    class Attends(nn.Linear):
        def forward(self, x, mask):
            heads = x.unflatten(2, (2, -1)).transpose(1, 2)
            attended = filled(-math.inf)(heads, heads * 2, heads * 3, mask)
            return mean(super().forward(attended.transpose(1, 2).flatten(2)), mask)

    x = torch.randn(BATCH, LENGTH, WIDTH)
    assert Rewritten(Attends(WIDTH, WIDTH)).share_of_work(x, masks()["left"]) == 0.5


@torch.no_grad()
def test_a_mask_may_be_made_of_parts_that_repeat_out_of_step():
    def pool(x, mask):
        in_threes, in_twos = (mask[:count, 5:6].expand(count, BATCH // count).flatten() for count in (2, 3))
        return x * (in_threes + in_twos)[:, None, None]

    assert Rewritten(Encoder(pool=pool)).share_of_work(words(), masks()["right"]) < 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        lambda logits, labels: (logits.logsumexp(-1).flatten() * (labels.flatten() != -100)).sum(),
    ],
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_labels_whose_sizes_only_a_guard_ties_to_the_logits_still_skip_rows(loss, has_gradients):
    compiled = Rewritten(LanguageModel(loss), dynamic=None)
    with torch.set_grad_enabled(has_gradients):
        for sizes in ((BATCH, LENGTH), (4, 20), (8, 28)):
            ids, mask = words(*sizes), masks(*sizes)["right"]
            assert compiled.share_of_work(ids, mask, ids.masked_fill(mask == 0, -100)) == 0.5
