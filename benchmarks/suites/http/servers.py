"""Compiles the archives of these suites, and runs `fusewright serve` on them."""

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.probes.process import start_probe

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"


class Server(NamedTuple):
    port: int
    pid: int


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def archive(model, quantize=None):
    """Made by the command, and so sealed."""
    path = Path(_folder().name) / f"{Path(model).name}.{quantize or 'float32'}.fw"
    options = ["--quantize", quantize] if quantize else []
    with start_probe("command", "compile", model, "-o", path, *options) as process:
        process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return path


@contextlib.contextmanager
def serving(path, *options, threads=None):
    with start_probe(
        "command", "serve", path, "--port", 0, "--threads", threads or torch.get_num_threads(), *options
    ) as process:
        try:
            address = process.stdout.readline().partition(" at http://")[2].partition(" ")[0]
            if not address:
                raise subprocess.CalledProcessError(process.wait(), process.args)
            yield Server(int(address.rpartition(":")[2]), process.pid)
        finally:
            process.terminate()


def chat_body(question, most_tokens, **fields):
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": most_tokens, "temperature": 0, **fields}
