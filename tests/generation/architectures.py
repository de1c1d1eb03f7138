"""Compiles every architecture of transformers that generates text, at a tiny size, and compares its tokens.

python -m generation.architectures [--jobs N] [MODEL_TYPE ...]
"""

import argparse
import collections
import multiprocessing
import time
import warnings

import torch
from generation.tiny_models import KINDS, WORDS, tiny_model

from fusewright import FusewrightError
from fusewright.generation import Generator


def calls(model):
    """A prompt that passes a block and a window, one of a single token, and a padded batch."""
    random = torch.Generator().manual_seed(0)
    if model.main_input_name == "input_features":
        return [{"input_features": torch.randn(2, model.config.num_mel_bins, 3000, generator=random)}]
    mask = torch.arange(7) >= torch.tensor([[0], [3]])
    masks = torch.ones(1, 19), torch.ones(1, 1), mask.flip(1) if model.config.is_encoder_decoder else mask
    return [
        {"input_ids": torch.randint(4, WORDS - 8, each.shape, generator=random), "attention_mask": each.long()}
        for each in masks
    ]


def answers(model, given):
    settings = {"max_new_tokens": 8, "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    # BlenderBot's config sets this, and a Generator refuses it by name whatever the model is.
    settings["encoder_no_repeat_ngram_size"] = 0
    return [model.generate(**each, **settings, output_logits=True) for each in given]


def compare(got, wanted):
    for own, theirs in zip(got, wanted, strict=True):
        assert torch.equal(own["sequences"], theirs["sequences"]), "other tokens"
        torch.testing.assert_close(own["logits"][0], theirs["logits"][0], atol=2e-3, rtol=2e-3)


def outcome(kind, model_type):
    """One of "same", "refused", "wrong" and "not run", and the layout or the cause."""
    try:
        model = tiny_model(kind, model_type)
        given = calls(model)
        wanted = answers(model, given)
    except Exception as error:
        return "not run", repr(error)
    try:
        generator = Generator.compile(model, max_length=32, batch_size=2)
        compare(answers(generator, given), wanted)
    except FusewrightError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", repr(error)
    return "same", f"{generator._facts['layout']}, chunks of {generator._facts['chunk']}"


def _timed(case):
    torch.set_num_threads(1)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        return case, *outcome(*case), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    cases = [(kind, each) for kind in KINDS for each in KINDS[kind] if each in (options.model_types or [each])]
    counts = collections.Counter()
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=30) as pool:
        for (kind, model_type), result, detail, seconds in pool.imap_unordered(_timed, cases):
            counts[result] += 1
            print(f"{kind} {model_type}: {result} in {seconds:.0f} s: {' '.join(detail.split())[:600]}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.items()))
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
