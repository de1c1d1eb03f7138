"""What a call of a program is. Where it can be, it is a builtin, and no Python runs for a call that fits."""

from collections.abc import Callable
from typing import Any

from fusewright.runtime.cpython.entries import Form
from fusewright.runtime.cpython.program import take_bound
from fusewright.serving.instance import Instance

_FORMS = {"leaf": Form.ONLY_ITEM, "tuple": Form.TUPLE, "list": Form.LIST}


class Entry:
    """A program's `__call__`. `function` stays the same object, so whoever has taken it gets new weights too."""

    def __init__(self, instance: Instance) -> None:
        signature = instance.model.signature
        # The closure reads this list and not the entry, since a cycle would keep the weights until it is collected.
        current = [instance.leaf_runner()]

        def call(*args: Any, **kwargs: Any) -> Any:
            return signature.results.unflatten(iter(current[0](*signature.flatten(args, kwargs))))

        self._current = current
        self._call = call
        self.function = self._native(instance) or call

    def _native(self, instance: Instance) -> Callable[..., Any] | None:
        signature = instance.model.signature
        trees = [*signature.parameters.values(), *signature.results.children]
        is_flat = all(each.kind == "leaf" for each in trees) and signature.positional == len(signature.parameters)
        form = _FORMS.get(signature.results.kind)
        if not (instance.is_direct and is_flat and form is not None):
            return None
        return instance.executables.first.checked_runner(instance.state, instance.threads, form, self._call)

    def switch_to(self, instance: Instance) -> None:
        """Has later calls run on an instance of the same code. A call in flight ends on the one that it began on."""
        runner = instance.leaf_runner()
        native = self._native(instance)
        self._current[0] = runner
        if native is not None:
            take_bound(self.function, native)
