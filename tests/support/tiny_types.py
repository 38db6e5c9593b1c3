"""A tiny random model of any type that transformers lists as causal."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 97
MOST_PARAMETERS = 2e7

# Each size, and the names that configs give it.
_SIZES = {
    0: "pad_token_id num_nextn_predict_layers",
    1: """bos_token_id n_group topk_group n_groups mamba_n_groups n_shared_experts
        num_expert_group first_k_dense_replace num_dense_layers decoder_start_token_id""",
    2: """eos_token_id num_key_value_heads num_kv_heads num_experts_per_token index_num_heads
        num_experts_per_tok moe_topk moe_k
        top_k_experts linear_num_key_heads num_kv_shared_layers full_attention_interval
        attn_layer_period expert_layer_period no_rope_layer_interval sliding_window_pattern""",
    4: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        linear_num_value_heads linear_num_heads""",
    8: """qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size laurel_rank hidden_size_per_layer_input""",
    12: "sliding_window attention_chunk_size attention_window_size window_size",
    16: """head_dim global_head_dim kv_channels v_head_dim qk_nope_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim""",
    32: "kv_lora_rank q_lora_rank",
    48: """intermediate_size ffn_dim ffn_hidden_size d_ff dff n_inner moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size decoder_ffn_dim encoder_ffn_dim
        dim_ff first_dense_intermediate_size mlp_only_intermediate_size
        shared_experts_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size dense_intermediate_size""",
    64: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size",
    128: "mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= {"initializer_range": 0.1, "attn_layer_offset": 1, "is_decoder": True}


# These turn a feature on, so they stay unset where they are.
_SWITCHES = {"sliding_window", "attention_chunk_size", "q_lora_rank", "num_kv_shared_layers"}
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_PECULIAR = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48},
    },
    "dory": {
        "num_hidden_layers": 8,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
    },
    "granitemoehybrid": {"layer_types": _ALTERNATING},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(usual):
    """The arguments that make a config like this one tiny."""
    given = usual.to_dict()
    small = {name: size for name, size in SIZES.items() if name in given}
    for name in _SWITCHES & small.keys():
        if not given[name]:
            del small[name]
    layers = max((given.get(name) or 0 for name in ("num_hidden_layers", "num_layers")), default=0)
    for name, value in given.items():
        if name not in small and isinstance(value, list) and layers and len(value) == layers:
            kinds = list(dict.fromkeys(value))[:4]
            small[name] = (kinds * 4)[:4]
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4}
        small.pop("head_dim", None)
    for name in usual.sub_configs:
        if (part := getattr(usual, name, None)) is not None:
            small[name] = _shrunk(part) | (
                {"model_type": part.model_type} if part.model_type else {}
            )
    return small


def tiny_of_type(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_shrunk(kind()) | _PECULIAR.get(model_type, {}) | changes)
    create = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        count = create(config, attn_implementation="eager").num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    torch.manual_seed(0)
    return create(config, attn_implementation="eager", dtype=torch.float32).eval()
