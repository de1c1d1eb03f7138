"""Steps from tokens to tokens. Each gives an expression of shape [B, S, D]."""

from random_programs.tokens.attention import attend
from random_programs.tokens.inputs import VOCABULARY
from random_programs.tokens.masks import zeroed


def linear(p, x):
    weight, bias = p.weight(p.width, p.width), p.weight(p.width)
    return p.pick(
        f"F.linear({x}, {weight}, {bias})",
        f"F.linear({x}, {weight})",
        f"{x} @ {weight} + {bias}",
        f"torch.addmm({bias}, {x}.reshape(-1, {p.width}), {weight}).view({x}.shape)",
        f"F.linear({x}.transpose(0, 1), {weight}, {bias}).transpose(0, 1)",
        f"torch.einsum('bsd,ed->bse', {x}, {weight})",
    )


def norm(p, x):
    # A large eps keeps rows of a few features well conditioned.
    return p.pick(
        f"F.layer_norm({x}, [{p.width}], {p.weight(p.width)}, {p.weight(p.width)}, 0.1)",
        f"F.layer_norm({x}, [{p.width}], eps=0.1)",
        f"F.rms_norm({x}, [{p.width}], {p.weight(p.width)}, 0.1)",
        f"{x} * ({x}.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()",
        f"{x}.softmax(-1)",
    )


def feed_forward(p, x):
    activation = p.pick("F.gelu", "F.silu", "F.relu", "torch.tanh")
    wide = f"F.linear({x}, {p.weight(2 * p.width, p.width)})"
    if p.chance(0.6):
        return f"{x} + F.linear({activation}({wide}), {p.weight(p.width, 2 * p.width)})"
    halves = p.assign(f"{wide}.chunk(2, -1)")
    return f"{x} + {activation}({halves}[0]) * {halves}[1].sigmoid()"


def added(p, x):
    """Something that depends on the position or on the sequence."""
    match p.pick("position", "count", "sequence", "mean"):
        case "position":
            return f"{x} + {p.weight(p.longest, p.width)}[:{x.length}]"
        case "count":
            counts = f"{p.pick(*x.mask.conditions)}.cumsum(1) % {VOCABULARY}"
            return f"{x} + F.embedding({counts}, {p.weight(VOCABULARY, p.width)})"
        case "sequence":
            return f"{x} * {p.per_token(p.batch, 'per_sequence', p.dtype, p.width)}[:, None]"
    return f"{x} + {zeroed(p, x)}.mean(1, keepdim=True)"


def self_attention(p, x):
    mixed = attend(p, x, x)
    return p.pick(mixed, f"{x} + {mixed}", f"{x} + F.linear({mixed}, {p.weight(p.width, p.width)})")


def cross_attention(p, x):
    memory = p.new_tokens(p.new_batch())
    if p.chance(0.5):
        memory = p.then(memory, p.pick(linear, norm))
    return f"{x} + {attend(p, x, memory)}"


def across_tokens(p, x):
    """A lookalike of a row-wise step. On zeroed padding it still gives padded rows a value."""
    source = p.pick(x, x, p.assign(zeroed(p, x)))
    filters = p.weight(p.width, p.width, 3)
    lookalikes = [
        f"F.conv1d({source}.mT, {filters}, padding=1).mT",
        f"F.avg_pool1d({source}.mT, 3, 1, 1).mT",
        f"{source}.cumsum({p.pick(0, 1)})",
        f"{source}.roll({p.pick(1, -1)}, {p.pick(0, 1, [])})",
        f"{source}.flip({p.pick(0, 1)})",
        f"F.pad({source}, (0, 0, 1, -1))",
        f"torch.cat([{source}[:, 1:], {source}[:, :1]], 1)",
        f"{source}.softmax({p.pick(0, 1)})",
        f"{x} - {source}.mean({p.pick(0, 1, (0, 1))}, keepdim=True)",
        f"{x} + {source}[:, {p.pick(':1', '-1:')}]",
        f"F.layer_norm({source}, {x}.shape[1:], eps=0.1)",
        f"F.group_norm({source}.mT, 1, eps=0.1).mT",
        f"F.batch_norm({source}.flatten(0, 1), None, None, training=True, eps=0.1).view({x}.shape)",
        f"{source}.transpose(0, 1).reshape({x}.shape)",
        f"{source}.mT.reshape({x}.shape)",
        f"{p.weight(p.longest, p.longest)}[:{x.length}, :{x.length}] @ {source}",
        f"{source} @ ({source}.mT @ {x}).tanh()",
        f"{source}.sort(1)[0]",
    ]
    square = p.weight(p.width, p.width)
    with_swapped_axes = [
        f"{source}.transpose(0, 1)",
        f"{source}.mT",
        f"{x} + {source}.permute(2, 0, 1)",
        f"F.linear({source}.mT, {square}).mT",
        f"F.layer_norm({source}.mT, [{p.width}], eps=0.1).mT",
        f"{x} + {source}.sum(-1)",
        f"{source} @ {x}.tanh()",
    ]
    return p.pick(*lookalikes, *with_swapped_axes * (3 * p.is_square(x)))


ROW_WISE = linear, linear, norm, norm, feed_forward, feed_forward, added, zeroed
