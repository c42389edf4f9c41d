"""A run's sizes and weights under the names of transformers' DeepseekV3ForCausalLM."""

import re

import torch.nn.functional as F

from nanokimi.errors import UserError
from nanokimi.export.tokenizer import Json
from nanokimi.packing import Tensors

ONLY_STOCK = "Only a model with the architecture that model.py came with can be exported"

NAMES = {
    "embed.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "head.weight": "lm_head.weight",
}
BLOCK_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    "attn.q_down.weight": "self_attn.q_a_proj.weight",
    "attn.q_norm.weight": "self_attn.q_a_layernorm.weight",
    "attn.q_up.weight": "self_attn.q_b_proj.weight",
    "attn.kv_down.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "attn.kv_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attn.kv_up.weight": "self_attn.kv_b_proj.weight",
    "attn.out.weight": "self_attn.o_proj.weight",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared.gate": "mlp.shared_experts.gate_proj.weight",
    "mlp.shared.up": "mlp.shared_experts.up_proj.weight",
    "mlp.shared.down": "mlp.shared_experts.down_proj.weight",
    "mlp.experts.gate": "mlp.experts.E.gate_proj.weight",  # E: the expert's number
    "mlp.experts.up": "mlp.experts.E.up_proj.weight",
    "mlp.experts.down": "mlp.experts.E.down_proj.weight",
}


def padding(width: int) -> int:
    """transformers runs all experts in one product, whose rows must be multiples of 16 bytes."""
    return -width % 8


def config_json(model: Json, eot: int | None) -> Json:
    """config.json, from the fields of a resolved ModelConfig."""
    top_k = model["experts_per_token"] if model["n_experts"] else 1
    n_dense_layers = model["n_dense_layers"] if model["n_experts"] else model["n_layer"]
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "dtype": "float32",
        "vocab_size": model["vocab_size"],
        "bos_token_id": None,
        "eos_token_id": eot,
        "tie_word_embeddings": False,
        "max_position_embeddings": model["block_size"],
        "num_hidden_layers": model["n_layer"],
        "num_nextn_predict_layers": 0,
        "hidden_size": model["n_embd"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_attention_heads": model["n_head"],
        "num_key_value_heads": model["n_head"],
        "q_lora_rank": model["q_rank"] or None,
        "kv_lora_rank": model["kv_rank"],
        "qk_nope_head_dim": model["head_dim"] - model["rope_dim"],
        "qk_rope_head_dim": model["rope_dim"],
        "v_head_dim": model["head_dim"],
        "rope_theta": model["rope_theta"],
        "intermediate_size": model["mlp_dim"],
        "first_k_dense_replace": n_dense_layers,
        "moe_intermediate_size": model["expert_dim"] + padding(model["expert_dim"]),
        "n_routed_experts": max(2, model["n_experts"]),  # its router takes no fewer
        "n_shared_experts": 1,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": top_k > 1,
        "routed_scaling_factor": top_k**0.5,
        "scoring_func": "sigmoid",  # without this, llama.cpp's converter silently takes softmax
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
    }
    if padding(model["n_embd"]):  # zeros here would change the norms, so ask for the plain loop
        config["experts_implementation"] = "eager"
    return config


def rename(weights: Tensors, model: Json) -> Tensors:
    """The contents of model.safetensors, from a state_dict."""
    renamed: Tensors = {}
    for our_name, tensor in weights.items():
        name = _their_name(our_name)
        tensor = tensor.float()
        if not model["q_rank"]:
            name = name.replace("q_b_proj", "q_proj")

        if "experts" in name:  # hidden units of zeros add nothing
            extra = padding(model["expert_dim"])
            tensor = F.pad(tensor, (0, extra) if "down_proj" in name else (0, 0, 0, extra))

        is_router = ".mlp.gate." in name
        is_stacked = ".E." in name
        if model["n_experts"] == 1 and (is_router or is_stacked):
            tensor = tensor.repeat_interleave(2, dim=0)  # either copy gives the lone one's answer

        if is_stacked:
            for expert, matrix in enumerate(tensor):
                renamed[name.replace(".E.", f".{expert}.")] = matrix.clone()
        else:
            renamed[name] = tensor
    return renamed


def _their_name(name: str) -> str:
    if name in NAMES:
        return NAMES[name]
    block = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    if block and block[2] in BLOCK_NAMES:
        return f"model.layers.{block[1]}.{BLOCK_NAMES[block[2]]}"
    raise UserError(f"DeepSeek-V3 has no place for the weight {name}. {ONLY_STOCK}")
