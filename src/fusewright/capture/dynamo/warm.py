"""Keeps what comes of a graph of Dynamo's in the disk cache, so that a later process neither traces nor compiles it.

An entry holds the machine code of the forward and backward graphs, what AOTAutograd needs to wrap them, and the guards
on sizes that tracing added. A graph with a backward is stored once that has been compiled.
"""

import contextlib
import functools
import io
import operator
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusewright.capture.dynamo.graph_key import graph_key
from fusewright.ir.algebra.index import Compound, Polynomial, Symbol, product
from fusewright.loader import StoredCode
from fusewright.support import disk_cache, torch_private
from fusewright.support.trace import is_watched

# Whoever compiles a graph again in one process has reset the compiler, and means it to start afresh.
_compiled_here: set[int] = set()
# The graphs of each frame that is being compiled, by its shape environment. Under DDP a frame has several.
_graphs_of_frame: weakref.WeakKeyDictionary[Any, list[bytes]] = weakref.WeakKeyDictionary()


@dataclass
class Entry:
    """What the disk cache keeps of one graph.

    `mutated` are the inputs that the graph may write. Without `wrappers`, the forward code is called as it is.
    """

    mutated: set[int] = field(default_factory=set)
    forward: StoredCode | None = None
    backward: StoredCode | None = None
    backward_graph: Any = None
    wrappers: dict[str, Any] | None = None
    guards: Sequence[Any] = ()
    # In place of code: the Python floats that tracing cannot take as inputs. Dynamo must start again with them fixed.
    fixed_floats: frozenset[str] = frozenset()


class WarmStart:
    """Finds and stores the entry of one graph."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._shape_env = torch_private.TracingContext.get().fake_mode.shape_env
        self._guards_before = len(self._shape_env.guards)
        _graphs_of_frame.setdefault(self._shape_env, []).append(key)

    @classmethod
    def of(cls, module: fx.GraphModule, inputs: Sequence[Any], settings: object) -> "WarmStart | None":
        """The warm start for a graph, or None if the graph cannot be kept, or if someone is to see its stages."""
        context = torch_private.TracingContext.try_get()
        if context is None or context.fake_mode is None or torch.compiler.config.force_disable_caches or is_watched():
            return None
        key = graph_key(module, inputs, settings)
        return None if key is None else cls(key)

    def find(self) -> Entry | None:
        """The stored entry, if there is one and these sizes meet its guards. They then become guards of this graph."""
        entry = None if hash(self._key) in _compiled_here else self._stored()
        if entry is None:
            _compiled_here.add(hash(self._key))
        return entry

    def _stored(self) -> Entry | None:
        if (content := disk_cache.find(self._key)) is None:
            return None
        with torch_private.disable_current_modes():
            entry: Entry = pickle.loads(content)
        if entry.fixed_floats:
            torch_private.fixed_floats.update(entry.fixed_floats)
            raise torch_private.FloatRestart
        if not all(torch_private.holds_for_example(self._shape_env, guard) for guard in entry.guards):
            return None
        for guard in entry.guards:
            self._shape_env.evaluate_expr(guard)
        return entry

    @contextlib.contextmanager
    def noting_restart(self) -> Iterator[None]:
        try:
            yield
        except torch_private.FloatRestart:
            # The frame's earlier graphs never run either, so a later process may start again at the first.
            first = _graphs_of_frame[self._shape_env][0]
            _store(first, Entry(fixed_floats=frozenset(torch_private.fixed_floats)))
            raise

    def new_guards(self) -> list[Any]:
        return [each.expr for each in self._shape_env.guards[self._guards_before :]]

    def store(self, entry: Entry) -> None:
        _store(self._key, entry)


def _store(key: bytes, entry: Entry) -> None:
    # Code may refer to an object that cannot be pickled, which only costs the next process a compile.
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        file = io.BytesIO()
        with torch_private.disable_current_modes():
            _Pickler(file).dump(entry)
        disk_cache.store(key, file.getvalue())


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _sum_of_products(terms: Sequence[Any]) -> Any:
    return sum(map(product, terms))


class _Pickler(pickle.Pickler):
    """Pickles an entry. Indices are hashed by the identity of their atoms, so they are built anew on loading."""

    def reducer_override(self, value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | Any:
        match value:
            case Symbol():
                return Symbol, (value.name, value.low, value.hint, value.high)
            case Compound():
                return Compound.of, (value.function, value.left, value.right)
            case Polynomial():
                return _sum_of_products, ([(factor, *monomial) for monomial, factor in value.terms.items()],)
        if isinstance(value, torch_private.OpOverload):
            return _operator, (str(value),)
        if isinstance(value, fx.GraphModule | torch_private.FakeTensor | torch.SymInt):
            raise pickle.PicklingError("it would have to be traced again")
        for name in ("empty_strided_cpu", "reinterpret_tensor"):
            if value is getattr(torch_private, name):
                return functools.partial(torch_private.__getattr__, name), ()
        return NotImplemented
