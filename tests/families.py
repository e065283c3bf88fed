"""Small random models of any family of decoders that transformers has, made by shrinking its default config."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    64: "hidden_size n_embd d_model hidden_dim embedding_dim word_embed_proj_dim lru_width attention_hidden_size",
    32: "intermediate_size ffn_dim ffn_hidden_size n_inner moe_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input mamba_d_head mamba_head_dim kv_channels index_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim sliding_window state_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads num_key_value_heads",
    2: "num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
VOCABULARY = 512
FURTHER = {
    "gemma4_text": {"global_head_dim": 32},
    "llama4_text": {"attention_chunk_size": 32, "moe_layers": [1, 3]},
    "llama4_vision_model": dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "mamba": {"intermediate_size": 128},
    "falcon_mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
}


def shrunk(config):
    """Returns the fields of a config that is like this one, but tiny."""
    fields = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    for name, value in list(fields.items()):
        if hasattr(vars(config).get(name), "to_dict") and name != "per_layer_config":
            fields[name] = shrunk(getattr(config, name))
        elif name in sizes and value:
            fields[name] = [sizes[name]] * 4 if isinstance(value, list) else sizes[name]
        elif name.startswith("vocab_size"):
            fields[name] = VOCABULARY
        elif name.endswith("token_id") and value is not None:
            fields[name] = 0 if name[:3] in ("bos", "eos", "pad") else VOCABULARY - 1
        elif isinstance(value, list) and len(value) == layers:  # It keeps each kind of layer that the family has.
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            fields[name] = (kinds * 4)[:4]
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            fields[name] = 0.0
        elif name == "per_layer_config":
            del fields[name]
    if "qk_rope_head_dim" in fields:
        fields = {name: value for name, value in fields.items() if name not in ("head_dim", "qk_head_dim")}
    return fields | FURTHER.get(config.model_type, {})


def small_config(family):
    default = AutoConfig.for_model(family)
    return type(default).from_dict(shrunk(default))


def small_model(family):
    """Of a family that also takes images, it is the whole model."""
    config = small_config(family)
    maker = transformers.AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    torch.manual_seed(0)
    model = maker.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()
