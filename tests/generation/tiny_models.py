"""Makes a tiny model with random weights of any architecture of transformers, by shrinking its default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

WORDS = 97
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | {"whisper": "WhisperForConditionalGeneration"},
}
_MOST_PARAMETERS = 30_000_000
_SIZES = {
    WORDS: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim input_embedding_size dim_model
        hidden_size_global audio_hidden_size
        output_embedding_size attention_hidden_size lru_width embedding_dim out_hidden_size
        cross_attention_hidden_size""",
    48: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff dim_ff d_inner
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size feed_forward_size mlp_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        head_dim d_kv kv_channels global_head_dim swa_head_dim v_head_dim swa_v_head_dim dim_head
        q_lora_rank kv_lora_rank
        moe_shared_expert_intermediate_size attention_head_dim qk_head_dim mamba_d_head mamba_head_dim index_head_dim
        router_hidden_size share_expert_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_state state_size ssm_state_size hidden_size_per_layer_input laurel_rank adapter_rank num_mel_bins""",
    2: """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_key_value_heads num_global_key_value_heads swa_num_attention_heads swa_num_key_value_heads num_query_groups
        linear_num_key_heads linear_num_value_heads linear_num_heads num_experts_per_tok moe_topk moe_k moe_top_k
        num_experts_per_token top_k_experts num_encoder_attention_heads
        num_decoder_attention_heads index_n_heads zero_expert_num""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads""",
    1: "n_group topk_group n_groups mamba_n_groups kv_n_heads first_k_dense_replace num_dense_layers",
    5: "sliding_window window_size attention_chunk_size sliding_window_size attention_window_size",
    101: "encoder_hash_byte_group_vocab ngram_vocab_size_base",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks", "num_layers_per_stack"),
    *("encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers"),
)
# What the rules above get wrong.
_LATENT = {"head_dim": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_QWEN4_EXP = _INDEXER | {"indexer_compress_ratio": 2, "hc_lowrank": 8, "output_gate_type": "sigmoid"}
_DOTS3 = {"shared_experts_intermediate_size": 16, "per_layer_config": None}
_CHANGES = {
    **dict.fromkeys(("axk1", "deepseek_v3", "longcat_flash", "sarvam_mla", "youtu"), _LATENT),
    **{each: {"head_dim": 16} for each in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{each: {"decoder_start_token_id": 0} for each in ("t5", "longt5", "switch_transformers", "encoder-decoder")},
    **{each: {"encoder_config": {"hidden_dim": 32}} for each in ("granite_speech", "granite_speech_plus")},
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_v2": {"num_experts_per_tok": 2, "head_dim": 8},
    "dory": {
        **{"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3},
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **dict.fromkeys(("dots3_note", "dots3_note_text"), _DOTS3),
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0}},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_hidden_layers": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        **{
            "index_layers": [1],
            "kv_source_layers": [0, 1],
            "num_hidden_layers": 2,
            "mlp_only_layers": [0],
            "index_num_heads": 1,
        },
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _QWEN4_EXP,
    "qwen4_exp": _QWEN4_EXP,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (16, 16), "attn_layers": ["local", "local"]},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "kv_channels": 32,
        "mamba_headdim": 8,
        "hybrid_layer_ids": [1],
    },
}


def _layers_kept(entries, depth):
    """One layer of each kind, and at least two. Any list as long as the model is deep describes its layers."""
    lists = [each for each in entries.values() if isinstance(each, list | tuple) and len(each) == depth]
    firsts = {}
    for number in range(depth):
        firsts.setdefault(str([each[number] for each in lists]), number)
    kept = sorted(firsts.values())[:4]
    return kept if len(kept) > 1 else list(range(min(depth, 2)))


def _shrunk(config):
    entries = {name: each for name, each in vars(config).items() if not name.startswith(("_", "ignore_keys"))}
    depth = next((entries[name] for name in _DEPTHS if isinstance(entries.get(name), int)), 0)
    kept = _layers_kept(entries, depth)
    for name, value in entries.items():
        if isinstance(value, transformers.PreTrainedConfig):
            entries[name] = _shrunk(value) | {"model_type": value.model_type}
        elif isinstance(value, list | tuple) and len(value) == depth > 3:
            entries[name] = [_SIZE_OF.get(name, value[each]) for each in kept]
        elif type(value) is not int:
            continue
        elif name in _DEPTHS:
            entries[name] = len(kept)
        elif name.endswith(("token_id", "token_index")) and value >= WORDS:
            entries[name] = 1 if "pad" in name else WORDS - 1 - value % 7
        elif value > 0:
            entries[name] = _SIZE_OF.get(name, value)
    return entries


def tiny_model(kind, model_type, **changes):
    model_class = getattr(transformers, KINDS[kind][model_type])
    config_class = model_class.config_class
    changes = _CHANGES.get(model_type, {}) | changes
    entries = _shrunk(config_class())
    if kind == "causal":
        entries |= {
            name: value for name, value in (("is_decoder", True), ("is_encoder_decoder", False)) if name in entries
        }
    for name, value in changes.items():
        entries[name] = entries[name] | value if name.endswith("_config") and isinstance(value, dict) else value
    config = config_class(**entries)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < _MOST_PARAMETERS, "the config is not tiny"
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        # With the usual small weights, the tokens would not depend on the context.
        for each in model.parameters():
            each.add_(torch.randn_like(each) * (0.8 * each.shape[-1] ** -0.5 if each.dim() > 1 else 0.05))
    return model
