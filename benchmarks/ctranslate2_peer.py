"""CTranslate2 as a peer: sentence embeddings, translation and speech recognition."""

import contextlib
import functools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.onnx_files import cached
from benchmarks.probes.process import receive, start_probe
from fusewright.llvm.target import host_target

# It chooses its library of products once in a process, by the CPU's maker unless it is told.
LIBRARIES = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}


def _libraries(precision):
    """On AMD, MKL's int8 takes many times as long as oneDNN's, and trying it would be most of a run."""
    return ["oneDNN"] if precision == "int8" and host_target().cpu.startswith("znver") else list(LIBRARIES)


def _converted(repository):
    import ctranslate2

    convert = ctranslate2.converters.TransformersConverter(repository).convert
    return str(cached("ctranslate2", repository, ["ctranslate2", "transformers"], lambda path: convert(str(path))))


def ctranslate2_calls(repository, batches, compute_type):
    """A call for each of `batches`, which are tokens and a mask of padding on the right, which it leaves out."""
    import ctranslate2

    encoder = ctranslate2.Encoder(
        _converted(repository), compute_type=compute_type, intra_threads=torch.get_num_threads()
    )

    def call_with(tokens, mask):
        sequences = [row[real != 0].tolist() for row, real in zip(tokens, mask, strict=True)]

        def call():
            states = np.asarray(encoder.forward_batch(sequences).last_hidden_state)
            return np.stack([rows[: len(each)].mean(0) for rows, each in zip(states, sequences, strict=True)])

        return call

    return [call_with(*batch) for batch in batches]


class Servers(contextlib.ExitStack):
    """A process for each of `LIBRARIES`, started when it is first called. A call pays for one line through a pipe.

    The methods give a call for each of the settings that may be its best, by name.
    """

    def __init__(self):
        super().__init__()
        self._processes = {}

    def translations(self, repository, precision, batches, options):
        """Each of `batches` has the spelt tokens of some sentences."""
        threads = torch.get_num_threads()
        rows = len(batches[0])
        calls = {}
        # A batch may be split among workers, which then need not meet after each op.
        for workers in {1, threads if rows > 1 else 1}:
            model = _converted(repository), precision, workers, threads // workers
            own = options | {"max_batch_size": math.ceil(rows / workers)}
            for library in _libraries(precision):
                name = library if workers == 1 else f"{library}, {workers} workers"
                calls[name] = self._call(library, "translate", model, batches, own)
        return calls

    def transcriptions(self, repository, precision, features, start):
        """`start` has the spelt tokens that the decoder starts with."""
        file = Path(self.enter_context(tempfile.TemporaryDirectory())) / "features.npy"
        np.save(file, features.contiguous().numpy())
        model = _converted(repository), precision, 1, torch.get_num_threads()
        return {
            library: self._call(library, "transcribe", model, str(file), start) for library in _libraries(precision)
        }

    def _call(self, library, *message):
        return functools.partial(self._ask, library, json.dumps(message))

    def _ask(self, library, line):
        if library not in self._processes:
            started = start_probe("ctranslate2_server", environment=LIBRARIES[library])
            self._processes[library] = self.enter_context(started)
        process = self._processes[library]
        print(line, file=process.stdin, flush=True)
        return receive(process)
