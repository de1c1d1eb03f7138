"""Runs an ATen graph in eager to learn what its weights multiply: on calibration calls, or else on noise.

Noise is enough to show which channels are loud, since the weights before them decide that far more than the data does.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.quantise.plan import Choice, operand_key
from fusewright.capture.quantise.uses import Use
from fusewright.lowering.table import aten
from fusewright.quantisation.balance import Activations
from fusewright.support.errors import OptionError

_ENOUGH_ROWS, _MOST_RUNS = 64, 8


class Observer:
    """`seen` has an entry for each family. Unless it `calibrates`, every lookup reads rows at random."""

    def __init__(self, families: Sequence[Sequence[Choice]], *, calibrates: bool) -> None:
        self._families, self.calibrates = families, calibrates
        self.seen = [
            Activations.unseen(
                family[0].use.matrix.sizes[-1], with_products=calibrates and bool(family[0].use.operands)
            )
            for family in families
        ]

    def run(self, module: fx.GraphModule, uses: Mapping[int, Use], inputs: Sequence[Any]) -> None:
        """`uses` are this graph's. It may write into its inputs."""
        watched: dict[fx.Node, list[Callable[[torch.Tensor], None]]] = {}
        for family, seen in zip(self._families, self.seen, strict=True):
            found = [uses[each.position] for each in family if each.position in uses]
            operands = {operand_key(each): each for use in found for each in use.operands}
            for node, dim in operands.values():
                watched.setdefault(node, []).append(self._watcher(family[0].name, seen, dim))
        with as_inference():
            _Run(module, watched, is_made_up=not self.calibrates).run(*inputs)

    def _watcher(self, name: str, seen: Activations, dim: int) -> Callable[[torch.Tensor], None]:
        def watch(operand: torch.Tensor) -> None:
            if operand.shape[dim] != len(seen.squares):
                return
            rows = operand.movedim(dim, -1).reshape(-1, len(seen.squares))
            if not (is_finite := rows.isfinite().all(1)).all():
                if self.calibrates:
                    raise OptionError(f"the activations that {name} multiplies are not finite")
                rows = rows[is_finite]
            seen.add(rows)

        return watch

    def run_on_noise(
        self,
        module: fx.GraphModule,
        uses: Mapping[int, Use],
        inputs: Callable[[int], Sequence[Any]],
        weights: Collection[int],
    ) -> None:
        """`inputs(value)` gives a call, perhaps with that value for its integers. Of its floats, only weights count."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for run in range(_MOST_RUNS if any(each.operands for each in uses.values()) else 0):
                rows = max((each.rows for each in self.seen), default=_ENOUGH_ROWS)
                if rows >= _ENOUGH_ROWS:
                    break
                # Ones suit most masks, and zeros any index. What is seen before a failure is still of use.
                given = inputs(int(rows > 0 or run % 2 == 0))
                with contextlib.suppress(Exception):
                    self.run(module, uses, [each if at in weights else _noise(each) for at, each in enumerate(given)])


def _noise(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return like
    return torch.randn_like(like.detach()) if like.is_floating_point() else like.clone()


class _Run(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, watched: Mapping[fx.Node, Sequence[Callable[[Any], None]]], *, is_made_up: bool
    ) -> None:
        super().__init__(module)
        self._watched, self._is_made_up, self.extra_traceback = watched, is_made_up, False

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        for watch in self._watched.get(n, ()):
            watch(result)
        return result

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        held = super().get_attr(target, args, kwargs)
        is_body = self._is_made_up and isinstance(held, fx.GraphModule)
        return (lambda *operands: _Run(held, {}, is_made_up=True).run(*operands)) if is_body else held

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if self._is_made_up and target is aten.embedding.default:
            args = args[0], torch.randint_like(args[1], len(args[0])), *args[2:]
        if self._is_made_up and getattr(target, "__name__", "") == "while_loop":
            return args[2]  # on noise it might never end
        return super().call_function(target, args, kwargs)
