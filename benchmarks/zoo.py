"""Pretrained float32 models as modules with tensors in and tensors out: `MODELS[name]()` builds one."""

from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim

PROMPT_TOKENS = 32
MAX_TOKENS = 512


class Workload(NamedTuple):
    model: nn.Module
    args: tuple[torch.Tensor, ...]
    # In torch.export's form; None where no length can vary.
    dynamic_shapes: tuple | None = None


class _Wrapper(nn.Module):
    def __init__(self, auto_class, repository, **options):
        # Imported late: it takes seconds, and most suites need no pretrained model.
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        load = partial(getattr(transformers, auto_class).from_pretrained, dtype=torch.float32, **options)
        try:
            self.model = load(repository, local_files_only=True)
        except OSError:
            self.model = load(repository)
        # Weights may be mapped from the checkpoint at any alignment, which would slow only those
        # contenders that read them in place.
        for weight in self.parameters():
            weight.data = weight.data.clone()
        self.eval()


class TextEncoder(_Wrapper):
    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


class SentenceEncoder(TextEncoder):
    """The mean of each sentence's real tokens, as sentence-transformers takes it."""

    def forward(self, tokens, mask):
        weights = mask.unsqueeze(-1).float()
        return (super().forward(tokens, mask) * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Reranker(_Wrapper):
    def forward(self, tokens, mask, segments):
        return self.model(input_ids=tokens, attention_mask=mask, token_type_ids=segments).logits


class Prefill(_Wrapper):
    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


class DecodeStep(_Wrapper):
    """Takes a token and each layer's keys and values in turn; returns the logits and the longer cache."""

    def __init__(self, *source):
        from transformers import DynamicCache

        super().__init__(*source)
        self.cache_class = DynamicCache

    def forward(self, token, *cache):
        past = self.cache_class(list(zip(cache[::2], cache[1::2], strict=True)))
        result = self.model(input_ids=token, cache=past, use_cache=True)
        return result.logits, *_cache_tensors(result.cache)


class ImageClassifier(_Wrapper):
    def forward(self, pixels):
        return self.model(pixel_values=pixels).logits


class ImageEncoder(_Wrapper):
    def forward(self, pixels):
        return self.model(pixel_values=pixels).last_hidden_state


class SpeechRecogniser(_Wrapper):
    def forward(self, samples):
        return self.model(samples).logits


class EncoderDecoder(_Wrapper):
    def forward(self, source, tokens):
        return self.model(source, decoder_input_ids=tokens, use_cache=False).logits


def _cache_tensors(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _seeded():
    return torch.Generator().manual_seed(0)


def _tokens(batch, length):
    # Ordinary word pieces in all the vocabularies, clear of the special tokens.
    return torch.randint(1000, 20000, (batch, length), generator=_seeded())


def minilm(batch, length):
    model = TextEncoder("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    # Sentences in a batch differ in length, so the mask matters.
    lengths = torch.linspace(length, length // 2, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    varying = {1: Dim("length", min=2, max=MAX_TOKENS)}
    return Workload(model, (_tokens(batch, length), mask), (varying, varying))


def distilgpt2_prefill():
    model = Prefill("AutoModelForCausalLM", "distilbert/distilgpt2")
    return Workload(model, (_tokens(1, PROMPT_TOKENS),), ({1: Dim("length", min=2, max=MAX_TOKENS)},))


def smollm2_decode():
    step = DecodeStep("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt, token = _tokens(1, PROMPT_TOKENS + 1).split(PROMPT_TOKENS, dim=1)
    with torch.no_grad():
        cache = _cache_tensors(step.model(input_ids=prompt, use_cache=True).cache)
    args = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in (token, *cache))
    # A named Dim fails here: export cannot prove an always-true guard on the cache's strides.
    varying = {2: Dim.DYNAMIC}
    return Workload(step, args, (None, (varying,) * len(cache)))


def _noise(*shape):
    return torch.randn(*shape, generator=_seeded())


def image_classifier(repository):
    return Workload(ImageClassifier("AutoModelForImageClassification", repository), (_noise(1, 3, 224, 224),))


class MobileNetV2(nn.Module):
    """The layers of google/mobilenet_v2_1.0_224, with seeded weights and the norms' statistics on noise."""

    def __init__(self):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1001))
        for norm in (each for each in self.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.momentum = 1.0
        with torch.no_grad():
            self(_noise(4, 3, 224, 224))
        self.eval()

    forward = ImageClassifier.forward


def mobilenet_v2():
    return Workload(MobileNetV2(), (_noise(1, 3, 224, 224),))


def dinov2():
    return Workload(ImageEncoder("AutoModel", "facebook/dinov2-small"), (_noise(1, 3, 224, 224),))


def wav2vec2():
    """Three seconds of sound."""
    return Workload(SpeechRecogniser("AutoModelForCTC", "facebook/wav2vec2-base-960h"), (_noise(1, 48000),))


def whisper():
    model = EncoderDecoder("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    return Workload(model, (_noise(1, 80, 3000), _tokens(1, PROMPT_TOKENS)))


def t5():
    model = EncoderDecoder("AutoModelForSeq2SeqLM", "google-t5/t5-small")
    return Workload(model, (_tokens(1, 128), _tokens(1, PROMPT_TOKENS)))


MODELS = {
    "minilm-sentence": partial(minilm, batch=1, length=12),
    "minilm-batch": partial(minilm, batch=8, length=128),
    "distilgpt2-prefill": distilgpt2_prefill,
    "smollm2-decode": smollm2_decode,
    "resnet50": partial(image_classifier, "microsoft/resnet-50"),
    "vit-base": partial(image_classifier, "google/vit-base-patch16-224"),
}
CNNS = {
    "resnet50": MODELS["resnet50"],
    "mobilenet-v2": mobilenet_v2,
}
# Held out from tuning, bar the convolutions of wav2vec2 and Whisper, to show what a user's own model can expect.
UNTUNED_MODELS = {
    "dinov2-small": dinov2,
    "swin-tiny": partial(image_classifier, "microsoft/swin-tiny-patch4-window7-224"),
    "wav2vec2-base": wav2vec2,
    "whisper-tiny": whisper,
    "t5-small": t5,
    "resnet18": partial(image_classifier, "microsoft/resnet-18"),
}
