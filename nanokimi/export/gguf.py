"""The exported model as one GGUF file, in llama.cpp's "deepseek2" architecture."""

from contextlib import closing
from pathlib import Path

import gguf
import torch

from nanokimi.errors import UserError
from nanokimi.export.gguf_tokenizer import Vocabulary, vocabulary
from nanokimi.export.tokenizer import Json
from nanokimi.notes import note
from nanokimi.packing import Tensors

MAX_LAYERS = 512
MAX_EXPERTS = 512
LITE_LAYERS = (26, 27)  # llama.cpp takes a model this deep for DeepSeek-V2-Lite, with no q_rank


def write(path: Path, config: Json, weights: Tensors, tokenizer: Json) -> None:
    """`config` and `weights` are those of the Hugging Face folder."""
    _check_limits(config)
    vocab = vocabulary(tokenizer)
    tensors = _stack_experts(_split_kv_up(weights, config), config)
    if tokenizer["eot"] is None:
        tensors = _add_end_of_text(tensors)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config["num_hidden_layers"])
    with closing(gguf.GGUFWriter(path, "deepseek2")) as writer:
        _add_sizes(writer, config)
        _add_vocabulary(writer, vocab)
        for name, tensor in tensors.items():
            name = name.replace("e_score_correction_bias", "e_score_correction.bias")
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert gguf_name, name
            writer.add_tensor(gguf_name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    if tokenizer["name"] == "bpe":
        note(
            "llama.cpp lacks the word pattern of the bpe tokenizer, so it may split an uncommon "
            "run of whitespace, digits or punctuation in a prompt into other tokens"
        )
    if tokenizer["eot"] is None:
        note(
            "llama.cpp needs an end-of-text token, so the file has one that the run lacks; "
            "its --ignore-eos keeps it from being drawn"
        )


def _check_limits(config: Json) -> None:
    n_layer = config["num_hidden_layers"]
    if n_layer > MAX_LAYERS or config["n_routed_experts"] > MAX_EXPERTS:
        problem = f"more than {MAX_LAYERS} layers or {MAX_EXPERTS} experts"
    elif n_layer in LITE_LAYERS and config["q_lora_rank"]:
        problem = f"both a q_rank and n_layer={n_layer}"
    else:
        return
    raise UserError(
        f"llama.cpp cannot load a model with {problem}. Export a folder for transformers, as in "
        "--to=my-model"
    )


def _add_sizes(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    # llama.cpp attends in the latent space, where all heads share one key and one value.
    rope_dim = config["qk_rope_head_dim"]
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config["q_lora_rank"] or 0)  # it reads 0 as none, but needs the key
    writer.add_kv_lora_rank(config["kv_lora_rank"])
    writer.add_key_length(config["kv_lora_rank"] + rope_dim)
    writer.add_value_length(config["kv_lora_rank"])
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rope_dim)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rope_dim)
    writer.add_rope_freq_base(config["rope_theta"])

    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(config["n_routed_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_norm(config["norm_topk_prob"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])


def _add_vocabulary(writer: gguf.GGUFWriter, vocab: Vocabulary) -> None:
    writer.add_vocab_size(len(vocab.names))
    writer.add_tokenizer_model("gpt2")  # its name for any byte-level BPE
    writer.add_tokenizer_pre(vocab.pre_tokenizer)
    writer.add_token_list(vocab.names)
    writer.add_token_types(vocab.types)
    writer.add_token_merges(vocab.merges)
    eot = len(vocab.names) - 1
    writer.add_bos_token_id(eot)
    writer.add_eos_token_id(eot)
    writer.add_add_bos_token(False)


def _split_kv_up(weights: Tensors, config: Json) -> Tensors:
    """llama.cpp folds each head's key rows into its query, so it keeps keys and values apart."""
    tensors = dict(weights)
    widths = [config["qk_nope_head_dim"], config["v_head_dim"]]
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        kv_up = tensors.pop(f"{prefix}.kv_b_proj.weight")
        heads = kv_up.unflatten(0, (config["num_attention_heads"], -1))
        keys, values = heads.split(widths, dim=1)
        tensors[f"{prefix}.k_b_proj.weight"] = keys.mT  # (heads, kv_rank, content)
        tensors[f"{prefix}.v_b_proj.weight"] = values  # (heads, value, kv_rank)
    return tensors


def _stack_experts(weights: Tensors, config: Json) -> Tensors:
    tensors = dict(weights)
    for layer in range(config["first_k_dense_replace"], config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        for matrix in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{prefix}.{e}.{matrix}.weight" for e in range(config["n_routed_experts"])]
            tensors[f"{prefix}.{matrix}.weight"] = torch.stack([tensors.pop(n) for n in names])
    return tensors


def _add_end_of_text(weights: Tensors) -> Tensors:
    """Without such a token, llama.cpp would stop at whichever character has the id 11.

    Its logit is the mean of the others, so it is never the likeliest.
    """
    tensors = dict(weights)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = weights[name]
        tensors[name] = torch.cat([rows, rows.mean(dim=0, keepdim=True)])
    return tensors
