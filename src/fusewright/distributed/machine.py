"""The operations that the exchanges are written in. One machine builds loop IR, and the other runs ATen at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from fusewright.ir.collective import Kind

T = TypeVar("T")
HEAD = 1
POSITION = 2


class Machine(Protocol[T]):
    """The tensor operations, collectives and loops that an exchange needs.

    Tensors are `[batch, head, position, depth]`. Whatever it computes is at least float32.
    """

    def sizes(self, x: T) -> Sequence[Any]: ...

    def narrow(self, x: T, dim: int, start: Any, count: Any) -> T: ...

    def permute(self, x: T, dims: Sequence[int]) -> T: ...

    def zeros(self, like: T) -> T: ...

    def results(self) -> list[T]:
        """The operator's own results, in their own dtype, to be assigned part by part."""

    def assign(self, target: T, source: T) -> None: ...

    def add(self, target: T, source: T) -> None: ...

    def attend(self, query: T, key: T, value: T, is_causal: bool) -> list[T]:
        """Attention over one block of keys: the result and its log-sum-exp."""

    def merge(self, total: Sequence[T], part: Sequence[T]) -> None:
        """Updates a result and its log-sum-exp with those for further keys."""

    def attend_backward(self, query: T, key: T, value: T, saved: Sequence[T], is_causal: bool) -> list[T]:
        """The gradients that come through these keys. `saved` has the whole result's gradient, value and logs."""

    def start(self, kind: Kind, sources: Sequence[T]) -> Callable[[], list[T]]:
        """Starts a collective, and returns the function that gives its row-major results."""

    def repeat(self, count: int) -> Iterator[None]:
        """A loop of `count` iterations.

        Its body may be run only once, to record it, so iterations can pass things on only by updating them.
        """

    def iterations(self, count: int) -> Iterator[Any]:
        """A loop like `repeat`, which gives the number of each iteration."""
