"""Finds dtypes that eager refuses but that would reach generated code.

Each ATen call that an OpInfo's samples make is tried with its floats in other dtypes, all together and one at a time.
Where eager raises, tracing must raise too, or lowering must leave an op to ATen. No kernel is made.
In `tests/`, `python -m safety.refused_dtypes [OPINFO_NAME...]` prints every difference.
"""

import logging
import sys
import warnings

import torch
from safety.refusals import OPS, calls_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fusewright.capture.passes.decompositions import decompositions
from fusewright.ir.program import Call
from fusewright.lowering.graph import lower

_TOGETHER = (torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool, torch.float16, torch.bfloat16)
_ALONE = (torch.float64, torch.bfloat16, torch.int64, torch.bool)


def _variations(tensors):
    floats = [at for at, each in enumerate(tensors) if each.is_floating_point()]
    others = [at for at in range(len(tensors)) if at not in floats]
    changes = [(floats, dtype) for dtype in _TOGETHER]
    changes += [([at], dtype) for at in floats[:4] if len(floats) > 1 for dtype in _ALONE]
    changes += [([at], dtype) for at in others[:2] for dtype in (torch.float32, torch.int32, torch.int16, torch.bool)]
    for places, dtype in changes:
        yield [each.to(dtype) if at in places else each for at, each in enumerate(tensors)]


def _is_generated(call, tensors):
    try:
        graph = make_fx(call, decompositions(), tracing_mode="fake")(*tensors)
    except Exception:
        return False
    return not any(isinstance(step, Call) and step.reason for step in lower(graph).steps)


def _answered_refusals(op, args, kwargs):
    leaves, spec = pytree.tree_flatten((args, kwargs))

    def call(*tensors):
        given = iter(tensors)
        filled = pytree.tree_unflatten([next(given) if torch.is_tensor(each) else each for each in leaves], spec)
        return pytree.tree_leaves(op(*filled[0], **filled[1]))

    for tensors in _variations([each.detach() for each in leaves if torch.is_tensor(each)]):
        try:
            call(*map(torch.clone, tensors))
        except (RuntimeError, TypeError, ValueError) as error:
            # These come of the values, which are checked when the code runs.
            if "ZeroDivision" not in str(error) and "out of bounds" not in str(error) and _is_generated(call, tensors):
                yield f"{op} {[each.dtype for each in tensors]}: {str(error).splitlines()[0][:80]}"
        except IndexError:
            continue


def differences(name, seen=None):
    """`seen` collects the ops that have been tried, which are not tried again."""
    seen = set() if seen is None else seen
    for op, calls in calls_of(name).items():
        args, kwargs = max(calls, key=lambda call: sum(map(torch.is_tensor, pytree.tree_leaves(call))))
        if op not in seen and not op.is_view:
            seen.add(op)
            yield from _answered_refusals(op, args, kwargs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    tried = set()
    for each in sys.argv[1:] or OPS:
        for difference in differences(each, tried):
            print(each, difference, flush=True)
