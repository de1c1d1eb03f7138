"""Builds programs, and calls the libraries through their Python modules and their C examples."""

import runpy
import subprocess
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fusewright.standalone.linker import zig_cc
from fusewright.standalone.platforms import find_platform


def module_in(folder, name="model"):
    return SimpleNamespace(**runpy.run_path(str(folder / f"{name}.py")))


def built(program, folder, name="model"):
    program.build(folder, name=name)
    return module_in(folder, name)


def arrays(tensors):
    return pytree.tree_map_only(torch.Tensor, lambda each: each.detach().numpy().copy(), tensors)


def assert_close(got, wanted, **tolerances):
    got = pytree.tree_map_only(np.ndarray, torch.from_numpy, got)
    torch.testing.assert_close(got, wanted, **tolerances)


def compile_c(folder, source="example.c", libraries=("model",), target=None, output="example"):
    """With the linker from pip, and with every warning an error."""
    where = find_platform(target)
    links = [f"-l{name}" for name in libraries] + ["-Wl,-rpath,$ORIGIN"] * (where.system == "linux")
    options = "-Wall", "-Wextra", "-Werror", "-O1", "-mcpu=baseline", "-I."
    zig_cc(where, *options, source, "-L.", *links, "-o", output, folder=folder)
    return folder / output


def run_example(example, arguments, before=(), more=(), env=None):
    """The finished process, and the results that it wrote."""
    folder = example.parent
    for stale in folder.glob("result*.npy"):
        stale.unlink()
    for at, each in enumerate(arrays(list(arguments))):
        np.save(folder / f"argument{at}.npy", each)
    command = [*before, example, *(f"argument{at}.npy" for at in range(len(arguments))), *more]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    return done, [np.load(path) for path in sorted(folder.glob("result*.npy"))]
