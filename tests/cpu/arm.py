"""Runs code for Arm under QEMU, on copies of this process's memory."""

import ctypes
import functools
import hashlib
import importlib.resources
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from helpers import extent
from programs import on_arm

from fusewright.host.emit.records import Record
from fusewright.host.ir import Launch
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, module_text
from fusewright.llvm.ssa import I32, PTR
from fusewright.runtime.frozen import FrozenProgram
from fusewright.runtime.interpreter import Interpreter
from fusewright.standalone.linker import zig_cc
from fusewright.standalone.platforms import find_platform

# Each of the first two has no more than its target, so a newer instruction traps.
CPUS = {"neon": "cortex-a53", "neon-dotprod": "neoverse-n1", "neon-i8mm": "max"}


def is_emulated(target):
    return sys.platform == "linux" and target.name in CPUS and not target.runs_here


def memory(tensor, nbytes=None):
    """The tensor must outlive it."""
    return (ctypes.c_char * (tensor.nbytes if nbytes is None else nbytes)).from_address(tensor.data_ptr())


@functools.cache
def _folder():
    """It holds the driver, and lasts as long as the process."""
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_name("arm_driver.c")
    zig_cc(find_platform("linux-aarch64"), "-O1", source, "-o", "driver", folder=Path(folder.name))
    return folder


@functools.cache
def _library(text, target):
    """The bare linker takes a fifth of the time of `zig cc`, and there are hundreds of these."""
    path = Path(_folder().name, hashlib.sha256((target.name + text).encode()).hexdigest())
    path.with_suffix(".o").write_bytes(object_code(text, target))
    zig = importlib.resources.files("ziglang") / "zig"
    subprocess.run([zig, "ld.lld", "-shared", "-Bsymbolic", path.with_suffix(".o"), "-o", path], check=True)
    return path


def call(function, target, enter, *arguments):
    """The arguments are integers or `memory`. `enter` takes a record of them, and emits the call of the function."""
    emulator = on_arm(CPUS[target.name])
    builder = Builder(target, "entry", [PTR], None)
    enter(builder, Record(builder.parameters[0]))
    library = _library(module_text([function, builder.finish()]), target)
    blocks = [each for each in arguments if not isinstance(each, int)]
    words = [str(each) if isinstance(each, int) else f"@{len(each)}" for each in arguments]
    command = [*emulator, library.with_name("driver"), library, *words]
    done = subprocess.run(command, input=b"".join(blocks), stdout=subprocess.PIPE, check=True, timeout=300)
    written = io.BytesIO(done.stdout)
    for block in blocks:
        assert written.readinto(block) == len(block)


def load(compilation):
    """As `loader.load`. The interpreter runs the host program here, and each launch goes to QEMU."""
    functions = {each.handle.name: each.function for each in compilation.kernels}

    def watch(instruction, run, state):
        if not isinstance(instruction, Launch):
            return run()
        function = functions[instruction.kernel.name]

        def enter(builder, words):
            whole = builder.integer(0), builder.integer(1)
            builder.store(builder.call(function.name, I32, words.place(2), words.address(1), *whole), words.address(0))

        status = torch.full((1,), -1, dtype=torch.int32)
        scratch = torch.full((state.size(instruction.kernel.scratch_bytes),), 0xFF, dtype=torch.uint8)
        buffers = [
            memory(state.argument(each), extent(state, each)) for each in instruction.inputs + instruction.outputs
        ]
        sizes = map(state.size, instruction.symbols)
        call(function, compilation.target, enter, memory(status), memory(scratch), *buffers, *sizes)
        assert status == 0

    def runner(program):
        return functools.partial(Interpreter(program, {}, trusts_layouts=True), watcher=watch)

    main, freezing = runner(compilation.host), compilation.freezing
    return main if freezing is None else FrozenProgram(main, runner(freezing.folding), freezing)
