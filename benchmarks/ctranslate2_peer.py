"""Sentence embeddings from CTranslate2, whose encoders leave out padding by themselves."""

import numpy as np
import torch

from benchmarks.onnx_files import cached


def ctranslate2_calls(repository, batches, compute_type):
    """A call for each of `batches`, which are tokens and a mask of padding on the right."""
    import ctranslate2

    convert = ctranslate2.converters.TransformersConverter(repository).convert
    folder = cached("ctranslate2", repository, ["ctranslate2", "transformers"], lambda path: convert(str(path)))
    encoder = ctranslate2.Encoder(str(folder), compute_type=compute_type, intra_threads=torch.get_num_threads())

    def call_with(tokens, mask):
        sequences = [row[real != 0].tolist() for row, real in zip(tokens, mask, strict=True)]

        def call():
            states = np.asarray(encoder.forward_batch(sequences).last_hidden_state)
            return np.stack([rows[: len(each)].mean(0) for rows, each in zip(states, sequences, strict=True)])

        return call

    return [call_with(*batch) for batch in batches]
