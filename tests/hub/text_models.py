"""Tokenizers of the three common kinds, chat templates, and tiny random models that write text."""

import functools
import io
import json

import av
import numpy as np
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fusewright.hub.text.events import choices_of

CONTEXT = 1024
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]"]
CORPUS = [
    "the cat sat on the mat, and the dog sat on the log. system user assistant tool",
    'the weather in Paris: {"name": "get_weather", "arguments": {"city": "Paris"}} <tool_call>\n',
    "café naïve 東京 😀 a < b [x] |_/ im_end im_start 0123456789",
] * 3
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tool_template(calls):
    """ChatML that shows the tools, and writes a message's calls as `calls` does."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@functools.cache
def tokenizer(kind="bytes"):
    if kind == "bytes":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=SPECIAL, initial_alphabet=alphabet)
        inner.train_from_iterator(CORPUS, trainer)
    elif kind == "fallback":
        letters = "▁<>|/_[]abcdefghijklmnopqrstuvwxyz"
        names = [*SPECIAL, *(f"<0x{each:02X}>" for each in range(256)), *letters, "▁t", "he", "▁the", "▁▁"]
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
        inner = Tokenizer(models.BPE({each: at for at, each in enumerate(names)}, merges, byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        inner.decoder = decoders.Sequence(steps)
    else:
        pieces = [*sorted(set("".join(CORPUS)) - {" "}), "▁", "▁the", "▁cat", "at"]
        inner = Tokenizer(models.Unigram([(each, 0.0) for each in SPECIAL] + [(each, -3.0) for each in pieces], 0))
        inner.normalizer = normalizers.NFKC()
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        inner.decoder = decoders.Metaspace()
        inner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    inner.add_special_tokens(SPECIAL)
    inner.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    end = "</s>" if kind == "unigram" else "<|im_end|>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=end)


def chat_model(folder):
    """A Llama with more logits than tokens, whose config does not know the end of a turn."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer()) + 3, max_position_embeddings=CONTEXT, initializer_range=0.3, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


def summariser(folder):
    """A BART whose config asks for beams, as those on the hub do."""
    torch.manual_seed(0)
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.BartConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layers.items()},
        vocab_size=len(tokenizer("unigram")),
        d_model=16,
        max_position_embeddings=48,
        init_std=0.5,
        bos_token_id=1,
        pad_token_id=0,
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(num_beams=3, max_length=12, min_length=6, no_repeat_ngram_size=2)
    model.save_pretrained(folder)
    tokenizer("unigram").save_pretrained(folder)
    return folder


def whisper(folder):
    """A Whisper whose windows last a second."""
    torch.manual_seed(0)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    controls = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "startofprev", "nospeech"]
    names = [f"<|{each}|>" for each in (*controls, "notimestamps")]
    words = transformers.WhisperTokenizer(vocab={each: at for at, each in enumerate([*letters, names[0]])}, merges=[])
    words.add_tokens(names[1:], special_tokens=True)
    words.add_tokens([f"<|{each * 0.02:.2f}|>" for each in range(51)])
    end, start, english, french, translate, transcribe, previous, _, no_timestamps = words.convert_tokens_to_ids(names)
    tokens = {**dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end), "decoder_start_token_id": start}
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layers.items()},
        **tokens,
        vocab_size=len(words),
        num_mel_bins=8,
        d_model=16,
        max_source_positions=50,
        max_target_positions=32,
        init_std=0.5,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"translate": translate, "transcribe": transcribe},
        prev_sot_token_id=previous,
        no_timestamps_token_id=no_timestamps,
        is_multilingual=True,
        suppress_tokens=[*range(94, end), *range(start, no_timestamps)],  # all but ASCII
        max_initial_timestamp_index=5,
        max_length=32,
    )
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    return folder


def speller(folder):
    """A wav2vec 2.0 with a CTC head."""
    torch.manual_seed(0)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"]
    (folder / "vocab.json").write_text(json.dumps({each: at for at, each in enumerate(letters)}))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16)}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **sizes, **convolutions
    )
    model = transformers.Wav2Vec2ForCTC(config)
    model.lm_head.bias.data[1:4] = -100
    model.save_pretrained(folder)
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def audio_file(channels, rate=16_000, container="wav", codec="pcm_f32le"):
    """A file of samples, with a row for each channel."""
    channels = np.atleast_2d(channels).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    content = io.BytesIO()
    with av.open(content, "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.rate = rate
        frame.pts = 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def only_choice(stream):
    (choice,) = choices_of(stream)
    return choice
