"""Shared by tests that drive the pipeline without Dynamo, or need a process of their own."""

import gc
import os
import subprocess
import sys
from pathlib import Path

from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import loader, pipeline
from fusewright.llvm.target import host_target


def traced(fn, *args):
    """The ATen graph of a function that returns a tuple."""
    return make_fx(fn, tracing_mode="fake")(*args)


def compilation_of(fn, *args, frozen=None):
    return pipeline.compile_graph(traced(fn, *args), host_target(), frozen)


def loaded(fn, *args):
    """Takes a list of tensors and returns one."""
    return loader.load(compilation_of(fn, *args), trusts_layouts=False)


def interpreted(fn, *args):
    return loader.interpreter(compilation_of(fn, *args))


def extent(call, buffer):
    """How packed weights are stored is decided at run time, so their buffer has no true size."""
    if buffer.name.endswith(".packed"):
        return call.argument(buffer).nbytes
    return call.size(buffer.nbytes) if call.size(buffer.numel) else 0  # whatever an empty tensor's strides span


def settled_stats():
    gc.collect()
    return fusewright.stats()


def run_python(source, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TORCH_LOGS"}
    finished = subprocess.run(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parent,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    return finished


def decoded(tokenizer, tokens):
    """A byte-level tokenizer's text, less a last character that the limit of tokens fell within."""
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    # The bytes 0x80 and 0xA0, of which one goes on with any open character. After a whole one, each is a new mark.
    following = tokenizer.convert_tokens_to_ids(["Ģ", "ł"])
    longer = (tokenizer.decode([*tokens, each], skip_special_tokens=True) for each in following)
    is_cut = tokens[-1] != tokenizer.eos_token_id and any(len(each) == len(text) for each in longer)
    return text[:-1] if is_cut else text
