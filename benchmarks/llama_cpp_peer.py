"""Writes a transformers model as GGUF, and has llama.cpp quantise and run it. It is given no vocabulary."""

import ctypes

import numpy as np
import torch


def _import_llama_cpp():
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    return llama_cpp


def _with_interleaved_halves(weight, heads):
    """llama.cpp rotates neighbouring channels, where transformers rotates one from each half of a head."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def write_gguf(model, path):
    """For Llama and GPT-2, in float32."""
    import gguf

    config, is_llama = model.config, model.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if is_llama else 4 * config.hidden_size)
    if is_llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2, config.num_hidden_layers
    )
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _with_interleaved_halves(weight, len(weight) // config.head_dim)
        elif ".c_" in name and weight.dim() == 2:  # GPT-2 keeps its matrices transposed
            weight = weight.T.contiguous()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(source, destination, kind):
    """`kind` is a name such as Q4_0."""
    llama_cpp = _import_llama_cpp()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(destination), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot make {kind} of {source}")


class Context:
    """One sequence of up to `length` tokens."""

    def __init__(self, path, length, *, flash_attention=None):
        self._llama = llama_cpp = _import_llama_cpp()
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        if flash_attention is not None:
            settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(length, 0, 1)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._context)
        self._llama.llama_model_free(self._model)

    def read(self, tokens, start, *, every_position=False):
        """Forgets all from `start` on, and reads the tokens there. The logits last until the next call."""
        llama_cpp, batch = self._llama, self._batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, start + at, 1
            batch.seq_id[at][0], batch.logits[at] = 0, every_position or at == len(tokens) - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp cannot read the tokens")
        rows = len(tokens) if every_position else 1
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._words))


def logits(path, passages):
    """Yields those of each passage, by itself."""
    with Context(path, passages.shape[1]) as context:
        for passage in passages.tolist():
            yield torch.tensor(context.read(passage, 0, every_position=True))[None]
