"""What a model changes in Python objects. Export drops assignments, and lets some updates reach the real thing."""

import contextlib
import gc
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from fusewright.capture.export.observed.holders import Contents, Holder, Items, ModuleAttributes
from fusewright.capture.export.observed.reach import Reach
from fusewright.support import torch_private

# As a hidden name, it stands for the numbers that the model draws.
RANDOM_DRAWS = "<random>"


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


class SavedTensors:
    """Copies of the plain tensors that a model may update. Parameters are left out, since they are large."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and id(tensor) not in self._saved:
            with torch_private.disable_torch_function(), torch_private.disable_current_modes():
                if not tensor.is_inference():
                    self._saved[id(tensor)] = tensor, torch_private.version(tensor), tensor.detach().clone()

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, version, values in self._saved.values():
                if tensor.shape == values.shape and _has_changed(tensor, version, values):
                    tensor.copy_(values)


def _has_changed(tensor: torch.Tensor, version: int, values: torch.Tensor) -> bool:
    """Whether a tensor was updated. PyTorch does not count batch norm's updates, so vectors are compared too."""
    if torch_private.version(tensor) != version:
        return True
    is_plain = tensor.layout == torch.strided and tensor.stride() == (1,) and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and not torch.equal(tensor, values)


class _WriteOnly:
    """Stands in for a counter or a log. A model that is traced with one, and gives the same graph, never reads it."""

    def _updated(self, _: object) -> "_WriteOnly":
        return self

    def _read(self, *_: object) -> NoReturn:
        raise TypeError("it is read")

    __add__ = __sub__ = __mul__ = __mod__ = append = extend = add = _updated
    __bool__ = __eq__ = __hash__ = _read

    def __radd__(self, other: object) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def __format__(self, _: str) -> str:
        return "..."


class Change(NamedTuple):
    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        """A list that grows or shrinks counts as changed as a whole."""
        return self.holder.path if self.resizes_list else self.holder.name_of(self.key)

    @property
    def resizes_list(self) -> bool:
        return isinstance(self.holder, Items) and len(self.holder.owner) != len(self.holder.original)

    @property
    def is_set_up(self) -> bool:
        """Whether it looks like work that a library does once, such as registering an op. That must not be undone."""
        is_count = any(type(each) in (int, float, _WriteOnly) for each in (self.old, self.new))
        if is_count or self.resizes_list or isinstance(self.holder, ModuleAttributes):
            return False
        tensors: list[torch.Tensor] = []
        Reach(lambda _: None, tensors.append).add("", (self.old, self.new))
        return not tensors


class PythonState:
    """The variables, attributes, dicts and lists that a model can reach, as they are now.

    Those whose names are `hidden` are made write-only until `restore`.
    """

    def __init__(self, model: object, saved: SavedTensors, hidden: Collection[str] = ()) -> None:
        self._saved = saved
        self._hidden = hidden
        self.still_visible = {*hidden} - {RANDOM_DRAWS}
        self._holders: list[Holder] = []
        self._times_held = Counter[int]()
        self._reach = Reach(self._add_holder, self._add_tensor, hidden)
        self._reach.add("self" if isinstance(model, torch.nn.Module) else "", model)

    def _add_holder(self, holder: Holder) -> None:
        self._holders.append(holder)
        for key in holder.original if self._hidden else ():
            if holder.name_of(key) in self._hidden and not isinstance(holder, Contents):
                holder.is_own = True
                holder.put(key, _WriteOnly())
                self.still_visible.discard(holder.name_of(key))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._times_held[id(tensor)] += 1
        self._saved.add(tensor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call of the model, to find what its code reaches."""
        with self._reach.following_calls(), contextlib.ExitStack() as patches:
            if RANDOM_DRAWS in self._hidden:
                patches.enter_context(self._reach.randomness.replaced_by(_WriteOnly()))
            yield

    def changes(self) -> Iterator[Change]:
        return (each for each in self._all_changes() if not each.is_set_up)

    def set_up(self) -> list[Change]:
        """The changes that `restore` leaves as they are."""
        return [each for each in self._all_changes() if each.is_set_up]

    def _all_changes(self) -> Iterator[Change]:
        """Whatever has nothing to do with tensors or with the model's code is left out: it is another thread's."""
        mentioned = self._reach.mentioned
        for holder in self._holders:
            is_named = self._is_named(holder.path, holder.owner)
            for key, (old, new) in holder.changes().items():
                has_tensors = any(True for _ in tensors_in([old, new, *holder.original.values()]))
                if holder.is_own or has_tensors or is_named or key in mentioned:
                    yield Change(holder, key, old, new)

    @property
    def drew_random_numbers(self) -> bool:
        return self._reach.randomness.was_used

    @property
    def used_iterators(self) -> list[str]:
        """Those from before the call that its code names. Nothing shows how far one has got, or can put it back."""
        return [path for path, each in self._reach.iterators.items() if self._is_named(path, each)]

    def _is_named(self, path: str, value: object) -> bool:
        mentioned = self._reach.mentioned
        return id(value) in mentioned or path.rpartition(".")[2].partition("[")[0] in mentioned

    def write_in_place(self, read: Collection[int], results: list[Any], arguments: Sequence[Any]) -> list[str]:
        """Turns assignments to tensors that were `read` into updates of them. Names the changes that are not such."""
        changes = list(self.changes())
        read = {*read, *map(id, tensors_in([results, [each.new for each in changes]]))}
        updates: list[tuple[Any, Any]] = []
        lost: list[str] = []
        for change in changes:
            for old, new in _paired(change.old, change.new):
                if id(old) in read and self._times_held[id(old)] == 1 and _fits(old, new):
                    updates.append((old, new.clone()))
                else:
                    lost.append(change.name)
        for at, result in enumerate(results if updates else ()):
            # It may be a view of a value that is about to be overwritten.
            if isinstance(result, torch.Tensor) and not any(result is each for each in arguments):
                results[at] = result.clone()
        for old, new in updates:
            old.copy_(new)
        return list(dict.fromkeys(lost))

    def undo(self, names: Collection[str] | None = None) -> None:
        """Undoes the assignments with these names, or all of them."""
        keys: dict[Holder, list[Any]] = {}
        for change in self.changes():
            if names is None or change.name in names:
                keys.setdefault(change.holder, []).append(change.key)
        for holder, changed in reversed(keys.items()):
            holder.restore(changed)

    def restore(self) -> None:
        """Undoes all but the updates of tensors, which `SavedTensors` does."""
        self.undo()
        self._reach.randomness.restore()
        for function in self._reach.memoised:
            held = [[*each.values()] if isinstance(each, dict) else each for each in gc.get_referents(function)]
            if any(isinstance(each, torch_private.FakeTensor) for each in tensors_in(held)):
                function.cache_clear()


@contextlib.contextmanager
def preserved(model: object) -> Iterator[tuple[PythonState, SavedTensors]]:
    """Undoes assignments, and updates of any tensor but a parameter."""
    saved = SavedTensors()
    state = PythonState(model, saved)
    try:
        yield state, saved
    finally:
        state.restore()
        saved.restore()


def _paired(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _paired(*pair)
    elif old is not new:
        yield old, new


def _fits(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or isinstance(old, torch.nn.Parameter):
        return False
    # By their text, since comparing symbolic sizes would add a guard.
    return (str(old.shape), old.dtype, old.device) == (str(new.shape), new.dtype, new.device)
