"""Attention, as models write it."""

from random_programs.tokens.inputs import VOCABULARY
from random_programs.tokens.masks import mask_of, penalty


def attend(p, queries, keys):
    """An expression of the queries' shape."""
    heads = p.pick(*(count for count in (1, 2, 2, 4) if p.width % count == 0))
    if p.chance(0.06):
        return _multi_head_attention(p, queries, keys, heads)
    shared_heads = p.pick(heads, heads, max(heads // 2, 1))
    q, k, v = _projections(p, queries, keys, heads, shared_heads)
    if p.width // heads % 2 == 0 and p.chance(0.15):
        q, k = _rotated(p, q, queries), _rotated(p, k, keys)
    is_fused = p.chance(0.55)
    options = ""
    if shared_heads != heads and is_fused and p.chance(0.5):
        options = ", enable_gqa=True"
    elif shared_heads != heads:
        k, v = (_repeated(p, each, heads // shared_heads) for each in (k, v))
    if is_fused:
        mixed = _fused(p, q, k, v, queries, keys, heads, options)
    else:
        mixed = _written_out(p, q, k, v, queries, keys, heads)
    if p.misleads(0.3):
        return f"{mixed}.reshape({queries}.shape)"  # without the transposition, heads and tokens are mixed up
    return p.pick(f"{mixed}.transpose(1, 2).flatten(2)", f"{mixed}.permute(0, 2, 1, 3).reshape({queries}.shape)")


def _multi_head_attention(p, queries, keys, heads):
    q, k = (f"{each}.transpose(0, 1)" for each in (queries, keys))
    inward = f"{p.weight(3 * p.width, p.width)}, {p.weight(3 * p.width)}"
    outward = f"{p.weight(p.width, p.width)}, None"
    padding = f"~{p.pick(*mask_of(p, keys).conditions)}"
    arguments = f"{q}, {k}, {k}, {p.width}, {heads}, {inward}, None, None, {p.chance(0.1)}, 0.0, {outward}"
    return f"F.multi_head_attention_forward({arguments}, False, {padding}, {p.chance(0.3)})[0].transpose(0, 1)"


def _projections(p, queries, keys, heads, shared_heads):
    """Queries, keys and values, each of shape [B, H, S, D]."""
    depth = p.width // heads
    if queries is keys and heads == shared_heads and p.chance(0.5):
        joined = p.assign(f"F.linear({queries}, {p.weight(3 * p.width, p.width)})")
        if p.chance(0.6):
            parts = p.assign(f"{joined}.unflatten(2, (3, {heads}, {depth})).permute(2, 0, 3, 1, 4)")
            return [f"{parts}[{at}]" for at in range(3)]
        parts = p.assign(f"{joined}.split({p.width}, 2)")
        flat = [f"{parts}[{at}]" for at in range(3)]
    else:
        sources = (queries, heads), (keys, shared_heads), (keys, shared_heads)
        flat = [
            tokens if count == heads and p.chance(0.4) else f"F.linear({tokens}, {p.weight(count * depth, p.width)})"
            for tokens, count in sources
        ]
    return [p.assign(f"{each}.unflatten(2, (-1, {depth})).transpose(1, 2)") for each in flat]


def _rotated(p, x, tokens):
    counted = f"({p.pick(*tokens.mask.conditions)}.cumsum(1) - 1)[:, None]"
    positions = p.pick(f"torch.arange({tokens.length})", counted)
    angles = p.assign(f"{positions}[..., None].to({p.dtype})")
    half = f"{x}.shape[-1] // 2"
    turned = f"torch.cat([-{x}[..., {half}:], {x}[..., :{half}]], -1)"
    return p.assign(f"{x} * {angles}.cos() + {turned} * {angles}.sin()")


def _repeated(p, x, times):
    expanded = f"{x}[:, :, None].expand(-1, -1, {times}, -1, -1).flatten(1, 2)"
    return p.assign(p.pick(expanded, f"{x}.repeat_interleave({times}, 1)", f"{x}.repeat(1, {times}, 1, 1)"))


def _distances(queries, keys):
    return f"(torch.arange({queries.length})[:, None] - torch.arange({keys.length}))"


def _position_bias(p, queries, keys, heads):
    distances = _distances(queries, keys)
    learnt = f"F.embedding({distances} % {VOCABULARY}, {p.weight(VOCABULARY, heads)}).permute(2, 0, 1)"
    return p.pick(learnt, f"{distances}.abs() * {p.weight(heads, 1, 1)}")


def _visible(p, queries, keys):
    """A condition that broadcasts to [B, H, queries, keys]."""
    of_keys = f"{p.pick(*mask_of(p, keys).conditions)}[:, None, None, :]"
    of_queries = f"{p.pick(*queries.mask.conditions)}[:, None, :, None]"
    distances = _distances(queries, keys)
    if p.misleads():
        lookalikes = [
            f"{of_queries}.expand(-1, -1, -1, {keys.length})",
            f"({of_keys} | {of_queries})",
            f"({of_keys} | ({distances} == 1))",
            f"({of_keys} | (torch.arange({keys.length}) == 0))",
            f"({of_keys} == {of_queries})",
            f"({of_keys} | ({distances} == 0))",
        ]
        return p.pick(*lookalikes, *[p.pick(*keys.mask.conditions)] * (3 * p.is_square(queries, keys)))
    if p.is_causal:
        return p.pick(f"({of_keys} & ({distances} >= 0))", f"{of_keys}.expand(-1, -1, {queries.length}, -1).tril()")
    expanded = f"{of_keys}.expand(-1, -1, {queries.length}, -1)"
    windowed = f"({of_keys} & ({distances}.abs() <= 2))"
    return p.pick(of_keys, of_keys, of_keys, expanded, expanded, f"({of_keys} & {of_queries})", windowed)


def _additive(p, queries, keys):
    """What is added to the scores to hide padding."""
    value, mask = penalty(p), mask_of(p, keys)
    if mask.additive is not None and not p.is_causal:
        return f"{mask.additive}[:, None, None]"
    if "inf" not in value and not p.is_causal and p.chance(0.6):
        return f"(1.0 - {p.pick(*mask.weights)}[:, None, None, :]) * {value}"
    visible = p.assign(_visible(p, queries, keys))
    return p.pick(
        f"torch.where({visible}, torch.tensor(0, dtype={p.dtype}), {value})",
        f"torch.zeros({visible}.shape, dtype={p.dtype}).masked_fill(~{visible}, {value})",
    )


def _fused(p, q, k, v, queries, keys, heads, options):
    if p.chance(0.2):
        options += ", scale=0.5"
    if p.is_causal and p.chance(0.3):
        hiding = "is_causal=True"  # which hides padding on the right only
    elif p.misleads(0.5):
        hiding = p.pick("None", f"{p.pick(*keys.mask.weights)}[:, None, None]")
    elif p.chance(0.5):
        hiding = _visible(p, queries, keys)
    else:
        hiding = _additive(p, queries, keys)
        if p.chance(0.3):
            hiding += f" + {_position_bias(p, queries, keys, heads)}"
    return p.assign(f"F.scaled_dot_product_attention({q}, {k}, {v}, {hiding}{options})")


def _written_out(p, q, k, v, queries, keys, heads):
    batched = f"torch.bmm({q}.flatten(0, 1), {k}.flatten(0, 1).mT).unflatten(0, (-1, {heads}))"
    products = f"{q} @ {k}.mT * 0.5", f"{q} @ {k}.transpose(2, 3) / 2", f"({q} * 0.5) @ {k}.mT", batched
    scores = p.assign(p.pick(*products, f"torch.einsum('bhid,bhjd->bhij', {q}, {k})"))
    if p.chance(0.25):
        scores = p.assign(f"{scores} + {_position_bias(p, queries, keys, heads)}")
    if p.chance(0.05):
        scores = p.assign(f"({scores} / 4).tanh() * 4")
    weights = p.assign(
        _misread_weights(p, scores, queries, keys) if p.misleads() else _weights(p, scores, queries, keys)
    )
    if p.misleads(0.5):
        p.outputs.append(p.pick(weights, scores))
    return p.assign(p.pick(f"{weights} @ {v}", f"{weights} @ {v}", f"torch.einsum('bhij,bhjd->bhid', {weights}, {v})"))


def _hidden(p, scores, queries, keys):
    if p.chance(0.55):
        return f"({scores} + {_additive(p, queries, keys)})"
    visible, value = _visible(p, queries, keys), penalty(p)
    return p.pick(f"{scores}.masked_fill(~{visible}, {value})", f"torch.where({visible}, {scores}, {value})")


def _weights(p, scores, queries, keys):
    return f"{_hidden(p, scores, queries, keys)}.softmax(-1)"


def _misread_weights(p, scores, queries, keys):
    if p.chance(0.4):
        visible = _visible(p, queries, keys)
        return p.pick(f"{scores}.softmax(-1) * {visible}", f"({scores} * {visible}).softmax(-1)")
    hidden = _hidden(p, scores, queries, keys)
    return p.pick(
        f"{hidden}.softmax(-2)",
        f"{hidden}.softmax(1)",
        f"{hidden}.tanh().softmax(-1)",
        f"{hidden}.clamp(min=-3).softmax(-1)",
        f"{hidden}.softmax(-1) + 0.125",
        f"{hidden}.softmax(-1).flip(-1)",
        f"({hidden}.softmax(-1) + {scores}.softmax(-1))",
        *[f"{hidden}.softmax(-1).mT"] * (queries is keys),
    )
