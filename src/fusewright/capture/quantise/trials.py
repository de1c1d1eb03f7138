"""Calls of a graph in eager, which show what its weights multiply."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.capture.quantise.uses import Read, Use
from fusewright.cpu.gemm.microkernels import multiplies_bfloat16
from fusewright.llvm.target import host_target
from fusewright.lowering.table import aten
from fusewright.program.interpreter import GraphInterpreter, Values
from fusewright.quantisation.balance import in_pieces

NOISE = "noise"
EXAMPLE = "the example"
CALIBRATION = "the calibration calls"
# A `while_loop` is cut short after so many iterations, since on values that nobody meant it might never end.
_MOST_ITERATIONS = {NOISE: 0, EXAMPLE: 256}
_ELEMENTS_WIDENED_AT_ONCE = 1 << 20

# Is told of an op that has read a weight: the weight's position, the weight, the op, and its arguments and result.
Watcher = Callable[[int, Tensor, Read, Values], None]


class ModelError(Exception):
    """An op refused its arguments. A fault of a watcher is not one of these, so it is never passed over."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True)
class Trial:
    """One call of a graph, which may write into its inputs. `arguments` are the positions of the caller's inputs."""

    module: fx.GraphModule
    inputs: Sequence[Any]
    arguments: Collection[int]

    def run(self, source: str, watcher: Watcher) -> None:
        """Runs the graph on inputs from that source. Raises ModelError."""
        raise NotImplementedError


@dataclass(frozen=True)
class Trials:
    """All the calls that a set of weights may be tried on.

    `made_up(value)` is a call of the example's sizes, perhaps with that value for its integers, and with any floats.
    """

    made_up: Callable[[int], Trial]
    examples: Iterable[Trial] = ()
    calibration: Iterable[Trial] | None = None


def is_slow_product(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a matmul in a half type that this CPU does not multiply, at which PyTorch is many times slower."""
    if (op is not aten.mm.default and op is not aten.addmm.default) or kwargs:
        return False
    if not all(each.is_cpu and each.layout == torch.strided and each.numel() for each in args):
        return False
    dtypes = {each.dtype for each in args}
    return dtypes == {torch.float16} or (dtypes == {torch.bfloat16} and not multiplies_bfloat16(host_target()))


def widened_product(*operands: Tensor) -> Tensor:
    """`mm` or `addmm` in float32, with a few columns of the right operand widened at a time."""
    *addends, left, right = operands
    wide = left.float()
    pieces = in_pieces(right.T, elements=_ELEMENTS_WIDENED_AT_ONCE)
    product = torch.cat([wide @ each.float().T for each in pieces], 1)
    return sum(addends, product).to(left.dtype)


class TrialRun(GraphInterpreter):
    """Tells a model's failures from any others. On noise, every lookup reads rows at random."""

    def __init__(self, source: str) -> None:
        super().__init__(_MOST_ITERATIONS.get(source))
        self._source = source

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            if self._source == NOISE and node.target is aten.embedding.default:
                args = args[0], torch.randint_like(args[1], len(args[0])), *args[2:]
            if is_slow_product(node.target, args, kwargs):
                return widened_product(*args)
            return super().call(node, args, kwargs)
        except ModelError:  # from a subgraph
            raise
        except Exception as error:
            raise ModelError(error) from error


@dataclass(frozen=True)
class TracedTrial(Trial):
    """A call of a functional ATen graph, whose `uses` say which nodes read the weights."""

    uses: Mapping[int, Use]

    def run(self, source: str, watcher: Watcher) -> None:
        _TracedRun(self, source, watcher).run(self.module, *self.inputs)


class _TracedRun(TrialRun):
    def __init__(self, trial: TracedTrial, source: str, watcher: Watcher) -> None:
        super().__init__(source)
        placeholders = trial.module.graph.find_nodes(op="placeholder")
        self._positions = {placeholders[position]: position for position in trial.uses}
        self._watcher = watcher
        self._reads: dict[fx.Node, list[tuple[int, Read]]] = {}
        for position, use in trial.uses.items():
            for read in use.reads:
                self._reads.setdefault(read.node, []).append((position, read))
        self._reads_left = {position: len(use.reads) for position, use in trial.uses.items()}
        # An input may be deferred, so a weight is known only from its first use, and is kept only until its last.
        self._weights: dict[int, Tensor] = {}

    def watch(self, node: fx.Node, values: Values) -> None:
        for source in node.all_input_nodes:
            if self._reads_left.get(self._positions.get(source, -1)):
                self._weights[self._positions[source]] = values[source]
        for position, read in self._reads.get(node, ()):
            self._watcher(position, self._weights[position], read, values)
            self._reads_left[position] -= 1
            if not self._reads_left[position]:
                del self._weights[position]
