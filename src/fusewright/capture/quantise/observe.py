"""Runs an ATen graph in eager to learn what its weights multiply: on the example, and on calibration calls or noise.

Noise shows the outlier channels that a model's own weights make. Only real values show those that its inputs bring.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.export import as_inference
from fusewright.capture.quantise.plan import Choice, operand_key
from fusewright.capture.quantise.samples import Sampler
from fusewright.capture.quantise.uses import Operand, Use
from fusewright.lowering.table import aten
from fusewright.program.interpreter import GraphInterpreter, Values
from fusewright.quantisation.balance import Activations
from fusewright.support.errors import OptionError

_ENOUGH_ROWS, _MOST_RUNS = 64, 8
_NOISE, _EXAMPLE, _CALIBRATION = "noise", "the example", "the calibration calls"
# A `while_loop` is cut short after so many iterations, since on values that nobody meant it might never end.
_MOST_ITERATIONS = {_NOISE: 0, _EXAMPLE: 256}

# Is given the values of a node that has just run, and of its arguments.
_Watcher = Callable[[Values], None]


class Observer:
    """Sums the activations of each family, to choose its factors, and has `sampler` keep rows to judge it on.

    Each run takes the `uses` of the graph that it runs, which may write into its inputs.
    """

    def __init__(self, families: Sequence[Sequence[Choice]], *, calibrates: bool) -> None:
        self._families, self.calibrates, self.sampler = families, calibrates, Sampler()
        self._seen = {
            first.position: Activations.unseen(
                first.use.matrix.sizes[-1], with_products=calibrates and bool(first.use.operands)
            )
            for first, *_ in families
        }

    def take_activations(self, family: Sequence[Choice]) -> Activations:
        """Hands over a family's sums, which with calibration are large."""
        return self._seen.pop(family[0].position)

    def run_on_example(
        self, module: fx.GraphModule, uses: Mapping[int, Use], inputs: Sequence[Any], weights: Collection[int]
    ) -> None:
        """Takes samples on the user's example. It may be untypical, so it adds nothing to the sums, and it may fail.

        One of only zeros and ones is a placeholder, and drives a model into states that no real input does.
        """
        given = (each for at, each in enumerate(inputs) if at not in weights and isinstance(each, torch.Tensor))
        if not all(map(_is_placeholder, given)):
            self._run(_EXAMPLE, module, uses, inputs)

    def calibrate(self, module: fx.GraphModule, uses: Mapping[int, Use], inputs: Sequence[Any]) -> None:
        self._run(_CALIBRATION, module, uses, inputs)

    def run_on_noise(
        self,
        module: fx.GraphModule,
        uses: Mapping[int, Use],
        inputs: Callable[[int], Sequence[Any]],
        weights: Collection[int],
    ) -> None:
        """`inputs(value)` gives a call, perhaps with that value for its integers. Of its floats, only weights count."""
        has_sums = any(each.use.operands and each.position in self._seen for own in self._families for each in own)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            rows = 0
            for run in range(_MOST_RUNS):
                # Ones suit most masks, and zeros any index.
                given = inputs(int(rows > 0 or run % 2 == 0))
                noise = [each if at in weights else _noise(each) for at, each in enumerate(given)]
                is_whole = self._run(_NOISE, module, uses, noise)
                rows = max((each.rows for each in self._seen.values()), default=0)
                if rows >= _ENOUGH_ROWS or (is_whole and not has_sums):
                    break

    def _run(self, source: str, module: fx.GraphModule, uses: Mapping[int, Use], inputs: Sequence[Any]) -> bool:
        """Whether the graph ran to its end. What is seen before a failure is still of use."""
        watched: dict[fx.Node, list[_Watcher]] = {}
        for at, read in ((at, read) for at, use in uses.items() for read in use.reads):
            watched.setdefault(read.node, []).append(functools.partial(self.sampler.add, source, at, inputs[at], read))
        for family in self._families if source != _EXAMPLE else ():
            found = [uses[each.position] for each in family if each.position in uses]
            for operand in {operand_key(each): each for use in found for each in use.operands}.values():
                watched.setdefault(operand.node, []).append(functools.partial(self._add_to_sums, family[0], operand))
        with as_inference(), torch.random.fork_rng([], enabled=source != _NOISE):
            if source != _NOISE:
                torch.default_generator.manual_seed(0)
            try:
                _Run(watched, source).run(module, *inputs)
            except _ModelError as failure:
                if source == _CALIBRATION:
                    raise failure.error from None
                return False
        return True

    def _add_to_sums(self, first: Choice, operand: Operand, values: Mapping[fx.Node, Any]) -> None:
        seen, x = self._seen.get(first.position), values[operand.node]
        if seen is None or x.layout != torch.strided or x.shape[operand.dim] != len(seen.squares):
            return
        rows = x.movedim(operand.dim, -1).reshape(-1, len(seen.squares))
        if not (is_finite := rows.isfinite().all(1)).all():
            if self.calibrates:
                raise OptionError(f"the activations that {first.name} multiplies are not finite")
            rows = rows[is_finite]
        seen.add(rows)


def _is_placeholder(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and bool((tensor == 0).all() or (tensor == 1).all())


def _noise(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return like
    # PyTorch draws no floats of 8 bits.
    return torch.randn_like(like.detach()) if like.is_floating_point() and like.itemsize > 1 else like.clone()


class _ModelError(Exception):
    """An op refused its arguments. A fault of a watcher is not one of these, so it is never passed over."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Run(GraphInterpreter):
    """On noise, every lookup reads rows at random."""

    def __init__(self, watched: Mapping[fx.Node, Sequence[_Watcher]], source: str) -> None:
        super().__init__(_MOST_ITERATIONS.get(source))
        self._watched = watched
        self._source = source

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            if self._source == _NOISE and node.target is aten.embedding.default:
                args = args[0], torch.randint_like(args[1], len(args[0])), *args[2:]
            return super().call(node, args, kwargs)
        except _ModelError:  # from a subgraph
            raise
        except Exception as error:
            raise _ModelError(error) from error

    def watch(self, node: fx.Node, values: Values) -> None:
        for watcher in self._watched.get(node, ()):
            watcher(values)
