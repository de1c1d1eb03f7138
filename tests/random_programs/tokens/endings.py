"""Steps from tokens to a result. Each gives an expression."""

import torch

from random_programs.tokens.inputs import IGNORED, VOCABULARY
from random_programs.tokens.masks import mask_of, penalty, zeroed


def mean(p, x):
    total = f"{x}.sum(1)" if p.misleads() else f"{zeroed(p, x)}.sum(1)"
    weights = p.pick(*x.mask.weights)
    count = f"{weights}.sum(1, keepdim=True)"
    contracted = f"({p.pick(*mask_of(p, x).weights)}[:, None] @ {x})[:, 0]"
    means = f"{total} / {count}.clamp(min=1e-9)", f"{total} / {count}", total, f"{contracted} / {count}.clamp(min=1)"
    return _with_head(p, p.pick(*means, means[0]))


def maximum(p, x):
    mask, value = mask_of(p, x), penalty(p)
    real = f"{p.pick(*mask.conditions)}[..., None]"
    hidden = p.pick(f"{x}.masked_fill(~{real}, {value})", f"torch.where({real}, {x}, {value})", zeroed(p, x))
    if "inf" not in value and p.chance(0.3):
        hidden = f"({x} + (1 - {p.pick(*mask.weights)}[..., None]) * {value})"
    if p.misleads():
        return p.pick(f"{x}.amax(1)", f"{hidden}.amin(1)", f"{hidden}.amax(0)", f"{hidden}.amax(2)")
    return p.pick(f"{hidden}.amax(1)", f"{hidden}.max(1)[0]")


def attention_pooling(p, x):
    scores = f"({x} @ {p.weight(p.width)}).masked_fill(~{p.pick(*mask_of(p, x).conditions)}, {penalty(p)})"
    return f"({scores}.softmax(1)[..., None] * {x}).sum(1)"


def one_token(p, x):
    """The first is padding where that is on the left, and the last where it is on the right."""
    last_real = f"{p.pick(*x.mask.conditions)}.sum(1) - 1"
    furthest = f"(torch.arange({x.length}) * {p.pick(*x.mask.conditions)}).argmax(1)"
    sequences = f"torch.arange({x}.shape[0])"
    gathered = f"{x}.gather(1, ({furthest})[:, None, None].expand(-1, 1, {p.width}))[:, 0]"
    by_mask = f"{x}[{sequences}, {last_real}]", f"{x}[{sequences}, {furthest}]", gathered
    return _with_head(p, p.pick(f"{x}[:, 0]", f"{x}[:, 0]", f"{x}[:, 0]", f"{x}[:, -1]", f"{x}[:, -1]", *by_mask))


def some_tokens(p, x):
    if x.batch is not None and p.chance(0.5):
        positions = p.per_token(x.batch, "positions", torch.int64, 2)
        return p.pick(
            f"{x}.gather(1, {positions}[..., None].expand(-1, -1, {p.width}))",
            f"{x}.gather(1, {positions}[..., None])",
            f"{x}.gather(1, {positions}[:, None])",
            f"{x}.index_select(1, {positions}[0])",
            f"{x}[:, {positions}[-1] - 1]",
            f"{x}.flatten(0, 1).index_select(0, {positions}.flatten())",
            f"{x}[torch.arange({x}.shape[0])[:, None], {positions}]",
        )
    part = p.pick(
        ":, :2", ":, 1:", ":, -1:", ":, ::2", ":, 1::2", ":, :-1", "0", "-1, 1:", ":1, :2", "..., 0", ":, 1, :2"
    )
    return _with_head(p, f"{x}[{part}]") if part[-1] != "0" and part != ":, 1, :2" else f"{x}[{part}]"


def masked_tokens(p, x):
    if p.chance(0.7):
        return zeroed(p, x)
    real = p.pick(*mask_of(p, x).conditions)
    return p.pick(f"{x}.masked_fill(~{real}[..., None], 3)", f"torch.where({real}, {x}.sum(-1), -1)")


def loss(p, x):
    if x.batch is None:
        return mean(p, x)
    logits = p.assign(f"F.linear({x}, {p.weight(VOCABULARY, p.width)}{p.pick('', f', {p.weight(VOCABULARY)}')})")
    if p.misleads():
        p.outputs.append(p.assign(p.pick(logits, f"{logits}.logsumexp(-1).mean()")))
    if p.chance(0.3):
        return _loss_under_mask(p, x, logits)
    labels = p.per_token(x.batch, "labels", torch.int64)
    match p.pick("as they are", "sliced", "padded"):
        case "sliced":
            logits, labels = f"{logits}[:, :-1]", f"{labels}[:, 1:]"
        case "padded":
            labels = f"F.pad({labels}, (0, 1), value={IGNORED})[:, 1:]"
    options = p.pick("", "", "", ", reduction='sum'", ", reduction='none'", ", label_smoothing=0.1")
    if p.misleads():
        labels, options = f"{labels}.clamp(min=0)", p.pick(options, ", ignore_index=1", ", ignore_index=0")
    if p.chance(0.1):
        options += f", weight={p.weight(VOCABULARY)}.detach().abs()"
    if p.chance(0.2):
        return f"F.cross_entropy({logits}.transpose(1, 2), {labels}{options})"
    return f"F.cross_entropy({logits}.reshape(-1, {VOCABULARY}), {labels}.reshape(-1){options})"


def _loss_under_mask(p, x, logits):
    """Padded places have labels too, and a bad one there is an error unless it is replaced."""
    labels, mask = p.per_token(x.batch, "ids", torch.int64), mask_of(p, x)
    ignoring = f"{labels}.masked_fill(~{p.pick(*mask.conditions)}, {IGNORED})"
    each = f"F.cross_entropy({logits}.flatten(0, 1), {labels}.flatten(), reduction='none')"
    return p.pick(
        f"F.cross_entropy({logits}.flatten(0, 1), {ignoring}.flatten())",
        f"({each} * {p.pick(*mask.weights)}.flatten()).sum()",
        f"({logits}.log_softmax(-1).gather(2, {labels}[..., None])[..., 0] * {p.pick(*mask.weights)}).sum(1)",
    )


def everything(p, x):
    """A lookalike of any ending."""
    return p.pick(f"{x}", f"{x}.mean(1)", f"{x}.sum()", f"{x}.sum(-1)", f"{x}.mean(0)", f"{x}.mT")


def _with_head(p, pooled):
    head = f"F.linear({pooled}, {p.weight(3, p.width)}, {p.weight(3)})"
    return p.pick(pooled, pooled, head, f"{head}.tanh()", f"F.normalize({pooled}, dim=-1, eps=0.1)")


ENDINGS = (*[mean, one_token, loss] * 3, *[maximum, some_tokens, masked_tokens] * 2, attention_pooling)
