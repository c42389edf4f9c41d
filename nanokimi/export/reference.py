"""DeepSeek-V3's forward pass on exported weights: what other programs will compute from them.

It shares nothing with model.py, and must not follow an edit there. Tests hold it to transformers.
Letters in the shapes: T positions, C hidden_size, H heads, E experts, K experts per token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nanokimi.export.tokenizer import Json
from nanokimi.packing import Tensors


def logits(config: Json, weights: Tensors, tokens: list[int]) -> Tensor:
    """(T, vocab_size). A weight that is missing, or not as wide as the config says, raises."""
    eps = config["rms_norm_eps"]
    table = weights["model.embed_tokens.weight"].view(config["vocab_size"], config["hidden_size"])
    x = table[tokens]  # (T, C)
    for i in range(config["num_hidden_layers"]):
        layer = _under(f"model.layers.{i}.", weights)
        normed = _norm(x, layer["input_layernorm.weight"], eps)
        x = x + _attention(normed, _under("self_attn.", layer), config)
        normed = _norm(x, layer["post_attention_layernorm.weight"], eps)
        if i < config["first_k_dense_replace"]:
            x = x + _mlp(normed, _under("mlp.", layer), config["intermediate_size"])
        else:
            x = x + _experts(normed, _under("mlp.", layer), config)
    return _norm(x, weights["model.norm.weight"], eps) @ weights["lm_head.weight"].T


def _under(prefix: str, weights: Tensors) -> Tensors:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _norm(x: Tensor, gain: Tensor, eps: float = 1e-6) -> Tensor:
    """The two latent norms take this default, whatever the config says."""
    return gain.view(x.size(-1)) * x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt()


def _rope(x: Tensor, theta: float) -> Tensor:
    """Rotate adjacent pairs of x, which is (..., T, width)."""
    T, width = x.shape[-2:]
    frequencies = theta ** (-torch.arange(0, width, 2) / width)
    angles = torch.outer(torch.arange(T), frequencies)
    even = x[..., 0::2] * angles.cos() - x[..., 1::2] * angles.sin()
    odd = x[..., 0::2] * angles.sin() + x[..., 1::2] * angles.cos()
    return torch.stack([even, odd], dim=-1).flatten(-2)


def _attention(x: Tensor, weights: Tensors, config: Json) -> Tensor:
    T = len(x)
    H = config["num_attention_heads"]
    content_dim = config["qk_nope_head_dim"]
    rope_dim = config["qk_rope_head_dim"]

    if config["q_lora_rank"]:
        q_latent = _norm(x @ weights["q_a_proj.weight"].T, weights["q_a_layernorm.weight"])
        q = q_latent.view(T, config["q_lora_rank"]) @ weights["q_b_proj.weight"].T
    else:
        q = x @ weights["q_proj.weight"].T
    q = q.view(T, H, -1).transpose(0, 1)  # (H, T, content + rotary)
    q_content, q_rope = q.split([content_dim, rope_dim], dim=-1)

    compressed = x @ weights["kv_a_proj_with_mqa.weight"].T
    latent, k_rope = compressed.split([config["kv_lora_rank"], rope_dim], dim=-1)
    kv = _norm(latent, weights["kv_a_layernorm.weight"]) @ weights["kv_b_proj.weight"].T
    kv = kv.view(T, H, -1).transpose(0, 1)  # (H, T, content + value)
    k_content, v = kv.split([content_dim, config["v_head_dim"]], dim=-1)

    theta = config["rope_theta"]
    scores = q_content @ k_content.mT + _rope(q_rope, theta) @ _rope(k_rope, theta).mT  # (H, T, T)
    scores = scores / (content_dim + rope_dim) ** 0.5
    future = torch.ones(T, T, dtype=torch.bool).triu(1)
    y = scores.masked_fill(future, -torch.inf).softmax(dim=-1) @ v
    return y.transpose(0, 1).flatten(1) @ weights["o_proj.weight"].T


def _mlp(x: Tensor, weights: Tensors, width: int) -> Tensor:
    hidden = F.silu(x @ weights["gate_proj.weight"].T) * (x @ weights["up_proj.weight"].T)
    return hidden.view(len(x), width) @ weights["down_proj.weight"].T


def _experts(x: Tensor, weights: Tensors, config: Json) -> Tensor:
    width = config["moe_intermediate_size"]
    scores = (x @ weights["gate.weight"].T).sigmoid().view(len(x), config["n_routed_experts"])
    biased = scores + weights["gate.e_score_correction_bias"]
    chosen = biased.topk(config["num_experts_per_tok"]).indices  # (T, K)
    gates = scores.gather(1, chosen)
    if config["norm_topk_prob"]:
        gates = gates / (gates.sum(dim=1, keepdim=True) + 1e-20)
    gates = gates * config["routed_scaling_factor"]

    y = _mlp(x, _under("shared_experts.", weights), width)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        output = _mlp(x[rows], _under(f"experts.{expert}.", weights), width)
        y[rows] += gates[rows, slots, None] * output
    return y
