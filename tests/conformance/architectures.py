"""One-layer models of many architectures from `transformers`, with random weights."""

import runpy
import tempfile
import warnings

import torch
import transformers
from torch.export import Dim
from torch.utils import _pytree as pytree

import fusewright

_BLOCK = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_TEXT = {**_BLOCK, "vocab_size": 99, "intermediate_size": 48, "pad_token_id": 0}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2}
_VISION = {**_BLOCK, "intermediate_size": 48, "image_size": 16, "patch_size": 4}
_BART = {
    **{"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
_T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
_WAVES = {
    **_TEXT,
    **{"conv_dim": (16, 16), "conv_kernel": (5, 3), "conv_stride": (3, 2)},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}


def _tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def _with_decoder(inputs):
    return lambda batch, length: (
        inputs(batch, length) | {"decoder_input_ids": torch.randint(3, 99, (batch, length - 2))}
    )


def _square_images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def _images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 4 * length, 4 * length + 8)}


def _waves(batch, length):
    return {"input_values": torch.randn(batch, 20 * length)}


def _spectrograms(name, *shape):
    return lambda batch, _: {name: torch.randn(batch, *shape)}


# Each has its model type as its name, a configuration, and a maker of inputs for a batch size and a length.
ARCHITECTURES = {
    # Encoders
    "bert": (_TEXT, _tokens),
    "albert": ({**_TEXT, "embedding_size": 16}, _tokens),
    "deberta-v2": (
        {**_TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        _tokens,
    ),
    "mpnet": (_TEXT, _tokens),
    "convbert": ({**_TEXT, "embedding_size": 32, "conv_kernel_size": 3}, _tokens),
    # Decoders
    "gpt2": (
        {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
        _tokens,
    ),
    "llama": (_DECODER, _tokens),
    "gemma2": ({**_DECODER, "head_dim": 8, "sliding_window": 4}, _tokens),
    "gpt_neox": (_TEXT, _tokens),
    "bloom": ({"vocab_size": 99, "hidden_size": 32, "n_layer": 1, "n_head": 4}, _tokens),
    "opt": ({**_BLOCK, "vocab_size": 99, "ffn_dim": 48, "word_embed_proj_dim": 16}, _tokens),
    # Encoder-decoders
    "t5": (_T5, _with_decoder(_tokens)),
    "bart": (_BART, _with_decoder(_tokens)),
    # Mixtures of experts
    "mixtral": ({**_EXPERTS, "num_local_experts": 4}, _tokens),
    "qwen2_moe": (
        {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
        _tokens,
    ),
    # Vision
    "vit": (_VISION, _square_images),
    "swin": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
        _square_images,
    ),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, _images),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}, _images),
    "dinov2": ({**_BLOCK, "image_size": 16, "patch_size": 4}, _images),
    # Audio
    "wav2vec2": (_WAVES, _waves),
    "whisper": (
        {**_BART, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
        _with_decoder(_spectrograms("input_features", 8, 20)),
    ),
    "audio-spectrogram-transformer": (
        {**_BLOCK, "intermediate_size": 48, "patch_size": 4, "num_mel_bins": 24, "max_length": 34},
        _spectrograms("input_values", 34, 24),
    ),
}


def build(name):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][0]))
    # The usual initialisation leaves biases at zero and attention almost uniform, which would hide faults.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _tensors(output):
    return [leaf for leaf in pytree.tree_leaves(dict(output)) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def check(name, *, dynamic):
    model, make_inputs = build(name), ARCHITECTURES[name][1]
    torch.compiler.reset()
    # An encoder-decoder copies its configuration, which older versions of Dynamo cannot trace.
    is_one_graph = torch.__version__ >= (2, 13) or not model.config.is_encoder_decoder
    compiled = torch.compile(model, backend="fusewright", dynamic=dynamic, fullgraph=is_one_graph)
    for batch, length in [(2, 7), (5, 11)][: 1 + dynamic]:
        inputs = make_inputs(batch, length)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            actual, expected = _tensors(compiled(**inputs)), _tensors(model(**inputs))
        assert expected
        torch.testing.assert_close(actual, expected)


class _OnlyTensors(torch.nn.Module):
    """A Program cannot return a cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return _tensors(self.model(**inputs))


@torch.no_grad()
def check_built(name, *, dynamic):
    model, make_inputs = _OnlyTensors(build(name)), ARCHITECTURES[name][1]
    example, other = make_inputs(2, 7), make_inputs(5, 11)
    shapes = {
        key: {dim: Dim.AUTO for dim, size in enumerate(each.shape) if dynamic and size != other[key].shape[dim]}
        for key, each in example.items()
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fusewright.compile(model, (example,), dynamic_shapes=(shapes,)).build(folder)
        library = runpy.run_path(f"{folder}/model.py")["load"](threads=torch.get_num_threads())
        for inputs in [example, other][: 1 + dynamic]:
            actual = library({key: each.numpy() for key, each in inputs.items()})
            torch.testing.assert_close(list(map(torch.from_numpy, actual)), model(inputs))
