"""Text, photographs and speech from Python, scikit-image and Debian. No choice in Fusewright was tuned on them."""

import functools
import json
import re
import subprocess
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.onnx_files import cached

_PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket", "stereo_motorcycle")
_SHORTEST_PARAGRAPH = 300
_SPEECH_PACKAGE = "pocketsphinx-testdata"
SAMPLE_RATE = 16000


def prose():
    """The running text of Python's language reference, without its code and grammar."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    plain = (each for each in paragraphs if len(each) >= _SHORTEST_PARAGRAPH and "  " not in each.replace(".  ", ". "))
    return "\n\n".join(dict.fromkeys(" ".join(each.split()) for each in plain))


def sentences():
    """That text, cut after each full stop that a capital follows."""
    return re.split(r"(?<=\.) (?=[A-Z])|\n\n", prose())


def sentence_batches(repository, count, size, *, by_length=False):
    """All the sentences are cut into batches, and `count` of those are taken at even steps."""
    texts = sentences()
    if by_length:
        texts.sort(key=lambda text: len(tokenizer(repository).tokenize(text)))
    starts = (int(len(texts) // size * (number + 0.5) / count) * size for number in range(count))
    batches = (_padded(repository, texts[start : start + size]) for start in starts)
    return [(each.input_ids, each.attention_mask) for each in batches]


def query_and_passages(repository, count, most_tokens):
    """The tokens, mask and segments of one question, paired with each of the first `count` paragraphs."""
    question = "What happens when an assertion fails?"
    pairs = _padded(repository, [question] * count, prose().split("\n\n")[:count], max_length=most_tokens)
    return pairs.input_ids, pairs.attention_mask, pairs.token_type_ids


def _padded(repository, *texts, **options):
    return tokenizer(repository)(*texts, padding=True, truncation=True, return_tensors="pt", **options)


@functools.cache
def tokenizer(repository):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repository)


def passages(repository, count, length):
    """So many consecutive runs of its tokens."""
    tokens = tokenizer(repository)(prose(), add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(tokens[: count * length]).view(count, length)


def chat_prompt(repository, question):
    messages = [{"role": "user", "content": question}]
    return (
        tokenizer(repository).apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    )


def speech():
    """The samples of 25 seconds of LibriVox's reading of Sense and Sensibility, from CMU Sphinx's test data."""

    def fetch(path):
        subprocess.run(["apt-get", "-qq", "download", _SPEECH_PACKAGE], cwd=path.parent, check=True)
        subprocess.run(["dpkg-deb", "--extract", *path.parent.glob("*.deb"), path], check=True)

    clips = []
    for path in sorted(cached(_SPEECH_PACKAGE, None, [], fetch).rglob("librivox/*.wav")):
        with wave.open(str(path)) as file:
            clips.append(np.frombuffer(file.readframes(file.getnframes()), "<i2"))
    return np.concatenate(clips).astype(np.float32) / 2**15


def crops(repository, count):
    """Seeded square parts of the photographs in turn, each as a batch of one that is scaled as the model expects."""
    from huggingface_hub import hf_hub_download
    from skimage import data

    settings = json.loads(Path(hf_hub_download(repository, "preprocessor_config.json")).read_text())
    mean, deviation = (torch.tensor(settings[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
    loaded = (getattr(data, name)() for name in _PHOTOGRAPHS)
    images = [torch.tensor(each[0] if isinstance(each, tuple) else each).permute(2, 0, 1) / 255 for each in loaded]
    generator, found = torch.Generator().manual_seed(0), []
    for number in range(count):
        image, (size, down, across) = images[number % len(images)], torch.rand(3, generator=generator).tolist()
        side = int(min(image.shape[1:]) * (0.4 + 0.6 * size))
        top, left = int((image.shape[1] - side) * down), int((image.shape[2] - side) * across)
        part = image[None, :, top : top + side, left : left + side]
        found.append(
            (
                (torch.nn.functional.interpolate(part, 224, mode="bilinear", antialias=True) - mean) / deviation
            ).contiguous()
        )
    return found
