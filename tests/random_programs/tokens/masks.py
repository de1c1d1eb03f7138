"""The ways in which a program is told its padding, and in which it applies that."""

from dataclasses import dataclass

import torch

from random_programs.tokens.inputs import Batch


@dataclass(frozen=True)
class Mask:
    """Expressions of shape [B, S]: some `conditions` that hold for real tokens, and `weights` that are 1 for them.

    The expressions of one list differ only on a mask that is not 0 or 1.
    """

    conditions: tuple
    weights: tuple
    additive: str | None = None

    def changed(self, template):
        """The mask with `template.format` applied to each expression."""
        conditions, weights = (tuple(map(template.format, each)) for each in (self.conditions, self.weights))
        return Mask(conditions, weights, self.additive and template.format(self.additive))


@dataclass(frozen=True)
class Tokens:
    """The name of a value of shape [B, S, D], with its mask. `batch` is None once its length is not the inputs'."""

    name: str
    mask: Mask
    batch: Batch | None

    @property
    def length(self):
        return f"{self.name}.shape[1]"

    def __str__(self):
        return self.name


def from_condition(p, condition):
    return Mask((condition,), (f"{condition}.to({p.dtype})",))


def new_mask(p, batch, length):
    """A mask that is a new input, or is made from one."""
    match p.pick("int", "int", "int", "float", "bool", "bool", "is_padding", "lengths", "additive"):
        case "bool":
            return from_condition(p, p.per_token(batch, "mask", torch.bool))
        case "is_padding":
            return from_condition(p, f"(~{p.per_token(batch, 'is_padding', torch.bool)})")
        case "lengths":
            lengths = p.per_token(batch, "lengths", torch.int64)
            return from_condition(p, p.assign(f"torch.arange({length}) < {lengths}[:, None]"))
        case "additive":
            name = p.per_token(batch, "additive", p.dtype)
            return Mask((f"({name} == 0)", f"({name} > -1)"), (f"({name} == 0).to({p.dtype})",), name)
        case "int":
            name = p.per_token(batch, "mask", p.pick(torch.int64, torch.int64, torch.int32))
        case _:
            name = p.per_token(batch, "mask", p.dtype)
    conditions = f"{name}.bool()", f"({name} != 0)", f"({name} > 0)", f"({name} == 1)"
    return Mask(conditions, (f"{name}.to({p.dtype})",))


def mask_of(p, tokens):
    """The mask of the tokens, or a lookalike of it."""
    mask = tokens.mask
    if not p.misleads():
        return mask
    match p.pick("inverted", "moved", "moved", "another", "transposed" if p.is_square(tokens) else "moved"):
        case "inverted":
            return from_condition(p, f"(~{p.pick(*mask.conditions)})")
        case "another" if tokens.batch is not None:
            return new_mask(p, p.new_batch(tokens.batch.sizes), tokens.length)
        case "transposed":
            return mask.changed("{}.T")
    moves = "{}.flip(1)", "{}.flip(0)", "{}.roll(1, 1)", "{}.roll(1, 0)", "{0}[:1].expand_as({0})"
    return mask.changed(p.pick(*moves, "{0}.T.reshape({0}.shape)"))


def penalty(p):
    """What is added to a score, or takes its place, to hide it."""
    if p.misleads():
        return p.pick("-1.0", "-5.0", "0.0", "2.0")
    lowest = f"torch.finfo({p.dtype}).min"
    return p.pick("-math.inf", "-math.inf", lowest, lowest, lowest, "-1e9", "-1e4")


def zeroed(p, tokens):
    """The tokens with zero in each padded row."""
    mask = mask_of(p, tokens)
    real, weights = p.pick(*mask.conditions), p.pick(*mask.weights)
    if p.misleads():
        lookalikes = [
            f"{tokens} * ({weights}[..., None] + 0.25)",
            f"{tokens} + {weights}[..., None]",
            f"torch.where({real}[..., None], {tokens}, {tokens} * 0.5)",
            f"{tokens} * {weights}[..., None] + {tokens} * 0.125",
            f"{tokens} * {weights}.amax(1)[:, None, None]",
            f"{tokens} * {weights}.amax(0)[:, None]",
            f"torch.maximum({tokens}, {weights}[..., None])",
            f"{tokens} * ({real}[..., None] | (torch.arange({p.width}) == 1))",
        ]
        across_features = [f"{tokens} * {weights}[:, None]", f"{tokens} * {weights}"] * 3
        return f"({p.pick(*lookalikes, *across_features * p.is_square(tokens))})"
    return p.pick(
        f"({tokens} * {weights}.unsqueeze(-1))",
        f"({weights}[:, :, None].expand({tokens}.shape) * {tokens})",
        f"({tokens} * {real}[..., None])",
        f"{tokens}.masked_fill(~{real}[..., None], 0)",
        f"torch.where({real}[..., None], {tokens}, 0)",
    )
