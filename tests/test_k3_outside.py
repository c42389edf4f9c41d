"""K3 against other people's implementations. Each test skips without its package."""

import runpy
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from k3_reference import scrambled, tokens, under
from torch.testing import assert_close

from config.models import k3


def from_transformers(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


@torch.no_grad()
def test_delta_attention_is_that_of_transformers():
    module = from_transformers("bailing_hybrid")
    ours, x = scrambled().blocks[0].attn, torch.randn(2, 70, 20)
    config = module.BailingHybridConfig(linear_num_heads=3, linear_head_dim=8, hidden_act="silu")
    config.hidden_size = 20
    theirs = module.BailingHybridDeltaAttention(config, 0)
    q, k, v = ours.qkv.weight.view(3, 24, 20)
    weights = {
        "q_proj.weight": q,
        "k_proj.weight": k,
        "v_proj.weight": v,
        "conv1d.weight": ours.conv[:, None],
        "forget_gate.f_proj.weight": ours.decay_up.weight @ ours.decay_down.weight,
        "forget_gate.dt_bias": ours.decay_bias,
        "forget_gate.A_log": ours.decay_log_scale,
        "b_proj.weight": ours.beta.weight,
        "g_proj.weight": ours.gate.weight,
        "o_norm.weight": ours.norm.weight,
        "o_proj.weight": ours.out.weight,
    }
    theirs.load_state_dict(weights)
    assert_close(ours(x, None), theirs(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("q_rank", [0, 5])
@torch.no_grad()
def test_latent_attention_is_that_of_transformers_with_a_gate(q_rank):
    module = from_transformers("kimi_linear")
    model = scrambled(n_layer=1, q_rank=q_rank)
    ours, seen = model.blocks[0].attn, []
    ours.register_forward_hook(lambda _, inputs, y: seen.extend([inputs[0], y]))
    model(tokens())  # the model decides what rotates
    x, y = seen

    config = module.KimiLinearConfig(kv_lora_rank=6, qk_nope_head_dim=4, qk_rope_head_dim=4)
    config.update(dict(hidden_size=20, num_attention_heads=3, num_key_value_heads=3))
    config.update(dict(q_lora_rank=q_rank or None, v_head_dim=8))
    config._attn_implementation = "eager"
    theirs = module.KimiLinearAttention(config, 0)
    names = dict(kv_down="kv_a_proj_with_mqa", kv_norm="kv_a_layernorm", kv_up="kv_b_proj")
    names |= dict(q_down="q_a_proj", q_norm="q_a_layernorm") if q_rank else {}
    names |= dict(q_up="q_b_proj" if q_rank else "q_proj", gated_out="o_proj")
    for name, their_name in names.items():
        weight = theirs.get_submodule(their_name).weight
        weight.copy_(ours.get_submodule(name).weight.view_as(weight))
    theirs.o_proj.register_forward_pre_hook(lambda _, y: y[0] * (x @ ours.gate.weight.T).sigmoid())
    expected = theirs(x, torch.full((21, 21), -torch.inf).triu(1))[0]
    assert_close(y, expected, rtol=0, atol=1e-5)


def from_fla(operation, name):
    """One file of flash-linear-attention, without the kernels that its package would import."""
    if not (find_spec("fla") and find_spec("einops")):
        pytest.skip("needs fla-core")
    folder = Path(find_spec("fla").submodule_search_locations[0])
    return runpy.run_path(str(folder / "ops" / operation / "naive.py"))[name]


@pytest.mark.parametrize("rule", [k3.delta_recurrent, k3.delta_chunked])
def test_the_delta_rule_is_that_of_flash_linear_attention(rule):
    naive = from_fla("kda", "naive_recurrent_kda")
    torch.manual_seed(0)
    q, k, v, z = torch.randn(4, 2, 37, 3, 8)
    k = k3.unit_length(k)
    g = -5 * (2 * z - 3).sigmoid()
    beta, state = torch.rand(2, 37, 3), torch.randn(2, 3, 8, 8)
    expected = naive(q, k, v, g, beta, scale=1, initial_state=state, output_final_state=True)
    assert_close(rule(q, k, v, g, beta[..., None], state), expected, rtol=0, atol=5e-5)


def test_the_mix_is_that_of_flash_linear_attention():
    naive = from_fla("attnres", "naive_attnres")
    mix = scrambled().mix
    sources = [size * torch.randn(2, 9, 20) for size in (0.01, 1, 5)]
    assert_close(mix(sources), naive(mix.query, sources, torch.ones(20), scale=20**-0.5))


# ---- The whole model in llama.cpp ----

GGUF_NAMES = {
    "attn_mix.query": "attn_res_score",
    "attn_norm.weight": "attn_norm",
    "attn.beta.weight": "ssm_beta",
    "attn.decay_down.weight": "ssm_f_a",
    "attn.decay_up.weight": "ssm_f_b",
    "attn.norm.weight": "ssm_norm",
    "attn.out.weight": "attn_output",
    "attn.q_down.weight": "attn_q_a",
    "attn.q_norm.weight": "attn_q_a_norm",
    "attn.kv_down.weight": "attn_kv_a_mqa",
    "attn.kv_norm.weight": "attn_kv_a_norm",
    "attn.gated_out.weight": "attn_output",
    "mlp_mix.query": "ffn_res_score",
    "mlp_norm.weight": "ffn_norm",
    "mlp.router.weight": "ffn_gate_inp",
    "mlp.latent_down.weight": "ffn_routed_down",
    "mlp.latent_norm.weight": "ffn_routed_norm",
    "mlp.latent_up.weight": "ffn_routed_up",
    **{f"mlp.{name}": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.experts.{name}": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    **{f"mlp.shared.{name}": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}


def gguf_block(w, c):
    tensors = {f"{GGUF_NAMES[name]}.weight": w[name] for name in w.keys() & GGUF_NAMES}
    tensors.setdefault("attn_res_score.weight", torch.zeros(c.n_embd))  # the first has no choice
    if "mlp.router_bias" in w:
        tensors["exp_probs_b.bias"] = w["mlp.router_bias"]
    if "attn.conv" in w:
        projections = w["attn.qkv.weight"].view(3, -1, c.n_embd)
        for name, projection, filters in zip("qkv", projections, w["attn.conv"].chunk(3)):
            tensors[f"attn_{name}.weight"] = projection
            tensors[f"ssm_conv1d_{name}.weight"] = filters[None, :, None]
        tensors["ssm_a"] = -w["attn.decay_log_scale"].exp()
        tensors["ssm_dt.bias"] = w["attn.decay_bias"]
        tensors["ssm_g.weight"] = w["attn.gate.weight"]
    else:
        keys, values = w["attn.kv_up.weight"].split([c.head_dim - c.rope_dim, c.head_dim], 1)
        tensors["attn_k_b.weight"] = keys.mT
        tensors["attn_v_b.weight"] = values
        queries = w["attn.q_up.weight"].flatten(0, 1)
        tensors["attn_q_b.weight" if c.q_rank else "attn_q.weight"] = queries
        tensors["attn_gate.weight"] = w["attn.gate.weight"]
    return tensors


def write_gguf(path, model):
    gguf = pytest.importorskip("gguf")
    c, weights = model.config, model.state_dict()
    weights |= {name: w / c.n_embd**0.5 for name, w in weights.items() if name.endswith("query")}
    sizes = {
        "vocab_size": c.vocab_size,
        "context_length": 256,
        "block_count": c.n_layer,
        "embedding_length": c.n_embd,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.head_count": c.n_head,
        "attention.head_count_kv": [int(block.attn in model.attentions) for block in model.blocks],
        "attention.q_lora_rank": c.q_rank,
        "attention.kv_lora_rank": c.kv_rank,
        "attention.key_length": c.kv_rank + c.rope_dim,
        "attention.value_length": c.kv_rank,
        "attention.key_length_mla": c.head_dim,
        "attention.value_length_mla": c.head_dim,
        "rope.dimension_count": c.rope_dim,
        "ssm.conv_kernel": 4,
        "kda.head_dim": c.head_dim,
        "kda.gate_lower_bound": -5.0,
        "attn_res.block_size": c.attn_res_layers,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 25.0,
        "leading_dense_block_count": c.n_dense_layers,
        "feed_forward_length": c.mlp_dim,
        "expert_feed_forward_length": c.expert_dim,
        "expert_latent_length": model.moes[0].latent_down.out_features,
        "expert_count": c.n_experts,
        "expert_used_count": c.experts_per_token,
        "expert_shared_count": 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,  # K3's. The norm cancels our sqrt(K)
    }
    tensors = {
        "token_embd.weight": weights["embed.weight"],
        "output_res_score.weight": weights["mix.query"],
        "output_norm.weight": weights["norm.weight"],
        "output.weight": weights["head.weight"],
    }
    for layer in range(c.n_layer):
        block = gguf_block(under(weights, f"blocks.{layer}."), c)
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}

    with closing(gguf.GGUFWriter(path, "kimi-k3")) as writer:
        writer.add_tokenizer_model("none")
        adders = {int: writer.add_uint32, float: writer.add_float32}
        adders |= {bool: writer.add_bool, list: writer.add_array}
        for key, value in sizes.items():
            adders[type(value)](f"kimi-k3.{key}", value)
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def llama_cpp_logits(path, pieces):
    """The logits after each piece of a sequence."""
    bindings = pytest.importorskip("llama_cpp_py_sync._cffi_bindings")
    ffi, llama = bindings.get_ffi(), bindings.get_lib()
    llama.llama_backend_init()
    options = llama.llama_model_default_params()
    options.n_gpu_layers = 0
    model = llama.llama_model_load_from_file(bytes(path), options)
    assert model
    options = llama.llama_context_default_params()
    options.type_k = options.type_v = 0  # fp32
    options.flash_attn_type = 0
    options.n_threads = options.n_threads_batch = 1
    context = llama.llama_init_from_model(model, options)
    assert context
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows = []
    for piece in pieces:
        ids = ffi.new("llama_token[]", piece.tolist())
        assert llama.llama_decode(context, llama.llama_batch_get_one(ids, len(piece))) == 0
        rows.append(ffi.unpack(llama.llama_get_logits_ith(context, -1), vocab_size))
    llama.llama_free(context)
    llama.llama_model_free(model)
    return torch.tensor(rows)


@pytest.mark.parametrize(
    "shape",
    [
        dict(n_layer=2),
        dict(n_layer=9, q_rank=5, experts_per_token=3),
        dict(n_layer=4, n_embd=64, n_head=2, head_dim=32, attn_res_layers=1),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_whole_model_gives_the_logits_of_llama_cpp(shape, tmp_path):
    model, idx = scrambled(**shape), tokens(1, 90)
    write_gguf(tmp_path / "k3.gguf", model)
    theirs = llama_cpp_logits(tmp_path / "k3.gguf", idx[0].split([70] + [1] * 20))
    assert_close(model(idx)[0][0, 69:], theirs, rtol=0, atol=1e-3)
