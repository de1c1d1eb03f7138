"""Runs CTranslate2 for another process. Each line of input is a call, as JSON."""

import functools
import json
import sys

import ctranslate2
import numpy as np

from benchmarks.probes.process import send


@functools.cache
def _load(kind, folder, precision, workers, threads):
    return kind(folder, compute_type=precision, inter_threads=workers, intra_threads=threads)


def translate(model, batches, options):
    translator = _load(ctranslate2.Translator, *model)
    return [each.hypotheses[0] for batch in batches for each in translator.translate_batch(batch, **options)]


_features = functools.cache(np.load)


def transcribe(model, features_file, start):
    features = ctranslate2.StorageView.from_array(_features(features_file))
    results = _load(ctranslate2.models.Whisper, *model).generate(features, [start], beam_size=1)
    return [each.sequences_ids[0] for each in results]


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        send({"translate": translate, "transcribe": transcribe}[name](*arguments))
