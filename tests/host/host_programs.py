"""Hand-built host programs."""

import torch

from fusewright.host.ir import Allocate, CallAten, HostProgram, Launch, View
from fusewright.host.passes.lifetimes import place_deallocations
from fusewright.host.passes.memory import plan_memory
from fusewright.host.verify import verify
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin


def vector(name, length=16):
    return Buffer(name, torch.float32, (length,), (1,))


def vectors(names, length=16):
    return [vector(name, length) for name in names.split()]


def write(out, function, *args):
    """Allocates `out` and has ATen fill it."""
    return [Allocate(out), CallAten(function, args, {}, Origin(function.__name__), out=out)]


def launch(inputs, outputs, overwritable=()):
    return [*map(Allocate, outputs), Launch(KernelHandle("k"), (*inputs,), (*outputs,), overwritable=(*overwritable,))]


def second_half(buffer):
    half = buffer.sizes[0] // 2
    return View(Opaque("half"), Strided(buffer, (half,), (1,), half))


def program(inputs, instructions, outputs, **fields):
    return HostProgram((*inputs,), (*instructions,), (*outputs,), **fields)


def planned(*parts, **fields):
    result = plan_memory(place_deallocations(program(*parts, **fields)))
    verify(result)
    return result
