"""Writes a transformers model as GGUF, and has llama.cpp quantise and run it."""

import ctypes
import itertools
import json
from typing import NamedTuple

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


def _add_tokenizer(writer, tokenizer):
    """For SmolLM's, which llama.cpp knows by that name."""
    import gguf

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if each in added else "NORMAL"] for each in range(len(tokens))])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(each) for each in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def write_gguf(model, path, tokenizer=None):
    """For Llama and GPT-2, in float32. Only a server needs the tokenizer."""
    import gguf

    config, is_llama = model.config, model.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_tokenizer(writer, tokenizer)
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


class Tuning(NamedTuple):
    """The settings of a context that its speed depends on."""

    has_flash_attention: bool
    cache: str  # the type of the keys and values
    is_unified: bool  # whether all sequences lie in one cache

    def __str__(self):
        return ", ".join([self.cache, *["flash"] * self.has_flash_attention, *["unified"] * self.is_unified])


def tunings(sequences):
    choices = (False, True), ("F16", "BF16", "Q8_0"), (False, True) if sequences > 1 else (False,)
    return list(itertools.starmap(Tuning, itertools.product(*choices)))


class Context:
    """So many `sequences`, each of up to `length` tokens."""

    def __init__(self, path, length, *, sequences=1, tuning=None):
        import gguf

        self._llama = llama_cpp = _import_llama_cpp()
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = sequences * length
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        if tuning is not None:
            settings.flash_attn_type = int(tuning.has_flash_attention)
            settings.kv_unified = tuning.is_unified
            settings.type_k = gguf.GGMLQuantizationType[tuning.cache]
            # Only flash attention reads quantised values.
            if tuning.has_flash_attention or tuning.cache != "Q8_0":
                settings.type_v = settings.type_k
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make a context with {tuning}")
        self._batch = llama_cpp.llama_batch_init(sequences * length, 0, 1)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._context)
        self._llama.llama_model_free(self._model)

    def read(self, tokens, start, *, every_position=False):
        """Reads tokens of the first sequence."""
        return self.read_each({0: (tokens, start)}, every_position=every_position)

    def read_each(self, pieces, *, every_position=False):
        """Reads one batch, which has tokens and their start for each of some sequences, by number.

        A sequence first forgets all from that start on. The logits last until the next call.
        """
        llama_cpp = self._llama
        batch = self._batch
        memory = llama_cpp.llama_get_memory(self._context)
        at = 0
        for sequence, (tokens, start) in pieces.items():
            if llama_cpp.llama_memory_seq_pos_max(memory, sequence) >= start:
                llama_cpp.llama_memory_seq_rm(memory, sequence, start, -1)
            for place, token in enumerate(tokens, start):
                batch.token[at] = token
                batch.pos[at] = place
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = sequence
                batch.logits[at] = every_position
                at += 1
            batch.logits[at - 1] = True
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp cannot read the tokens")
        rows = at if every_position else len(pieces)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._words))


def logits(path, passages):
    """Yields those of each passage, by itself."""
    with Context(path, passages.shape[1]) as context:
        for passage in passages.tolist():
            yield torch.tensor(context.read(passage, 0, every_position=True))[None]
