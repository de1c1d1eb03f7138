"""The ONNX and OpenVINO back ends of sentence-transformers, in a process of their own.

They need optimum, which needs transformers 4, so they get an environment of their own too. It is made in the user's
cache folder, unless FUSEWRIGHT_OPTIMUM_PYTHON names the Python of one that has these packages.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.onnx_files import cached

PACKAGES = (
    "sentence-transformers==5.7.0",
    "optimum-onnx[onnxruntime]==0.1.0",
    "optimum-intel[openvino]==1.27.0",
    "onnxruntime==1.32.0",
    "openvino==2026.4.1",
)


def _python():
    def install(path):
        subprocess.run([sys.executable, "-m", "venv", path], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run([path / "bin" / "python", "-m", "pip", "install", "-q", same_torch, *PACKAGES], check=True)

    return os.environ.get("FUSEWRIGHT_OPTIMUM_PYTHON") or cached("optimum", PACKAGES, ["torch"], install) / "bin/python"


class Worker:
    def __init__(self, process):
        self._process = process

    def _ask(self, *command):
        pickle.dump(command, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def encoders(self, backend, folder, is_int8, calibration):
        """For each of the back end's settings, a function of groups of texts and a batch size."""
        names = self._ask("load", backend, folder, is_int8, torch.get_num_threads(), calibration)
        return {name: partial(self._ask, "encode", name) for name in names}


@contextlib.contextmanager
def worker():
    # Isolated, so that the modules beside the script hide none of the environment's.
    command = [_python(), "-I", Path(__file__).with_name("optimum_worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Worker(process)
