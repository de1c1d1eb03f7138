"""The arguments of a step as the traced code sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.contract import BLOCK, Column


def slots_at(tables: Tensor, texts: Tensor | int, places: Tensor) -> Tensor:
    """Where these places of these texts are in the cache."""
    return tables[texts, (places // BLOCK).clamp(max=tables.shape[1] - 1)] * BLOCK + places % BLOCK


@dataclass(frozen=True)
class Side:
    """What the tokens of a step attend to: their own texts, or their sources."""

    owners: Tensor  # [rows, count]: each token's row of the next two
    tables: Tensor
    mask: Tensor

    @property
    def length(self) -> Any:
        return self.mask.shape[1]

    def all_slots(self) -> Tensor:
        """Those of the first text or source."""
        return slots_at(self.tables, 0, torch.arange(self.length))


@dataclass(frozen=True)
class Tokens:
    """The columns of the step's tokens, each `[rows, count]`."""

    ids: Tensor
    positions: Tensor
    places: Tensor
    states: Tensor
    is_rescaled: Tensor
    own: Side
    source: Side | None

    @classmethod
    def of(cls, tokens: Tensor, tables: Tensor, mask: Tensor, source: Sequence[Tensor] = ()) -> "Tokens":
        return cls(
            ids=tokens[..., Column.TOKEN.value],
            positions=tokens[..., Column.POSITION.value],
            places=tokens[..., Column.PLACE.value],
            states=tokens[..., Column.STATE.value],
            is_rescaled=tokens[..., Column.IS_RESCALED.value] != 0,
            own=Side(tokens[..., Column.TEXT.value], tables, mask),
            source=Side(tokens[..., Column.SOURCE.value], *source[:2]) if source else None,
        )

    def slots(self) -> Tensor:
        """Where the keys of each token go, counted through the rows."""
        return slots_at(self.own.tables, self.own.owners, self.places).flatten()

    def new_mask(self) -> Tensor:
        """`[rows, count]`: which of the new tokens are not padding."""
        return self.own.mask[self.own.owners, self.places]

    def whole_mask(self) -> Tensor:
        """`[rows, length]`, which ends with the new tokens, as in transformers. A shorter row starts with True."""
        places = self.places[:, -1:] + torch.arange(1 - self.own.length, 1)
        return self.own.mask[self.own.owners[:, -1:], places.clamp(min=0)] | (places < 0)
