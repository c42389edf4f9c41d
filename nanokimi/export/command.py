"""Write a run as a Hugging Face folder, which transformers loads with no code of ours.

nanokimi export --to=FOLDER                       the newest run under out/
nanokimi export --out_dir=DIR --to=FOLDER --checkpoint=best
"""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file

from nanokimi.errors import UserError
from nanokimi.export.tokenizer import Json, tokenizer_config, tokenizer_json
from nanokimi.files import flush
from nanokimi.run import checkpoint
from nanokimi.run.packing import Tensors

# K2 has DeepSeek-V3's architecture, so each of our weights has a name in DeepseekV3ForCausalLM.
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
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router_bias": "mlp.gate.e_score_correction_bias",
    **{f"mlp.{w}": f"mlp.{w}_proj.weight" for w in ("gate", "up", "down")},
    **{f"mlp.shared.{w}": f"mlp.shared_experts.{w}_proj.weight" for w in ("gate", "up", "down")},
    **{f"mlp.experts.{w}": f"mlp.experts.E.{w}_proj.weight" for w in ("gate", "up", "down")},
}


@dataclass
class ExportSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["latest", "best"] = "latest"  # best: the lowest validation loss
    to: str = ""  # the folder to write: a new or an empty one


def padding(width: int) -> int:
    """transformers runs all experts in one product, whose rows must be multiples of 16 bytes."""
    return -width % 8


def config_json(model: Json, eot: int | None) -> Json:
    top_k = model["experts_per_token"] if model["n_experts"] else 1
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
        "first_k_dense_replace": model["n_dense_layers" if model["n_experts"] else "n_layer"],
        "moe_intermediate_size": model["expert_dim"] + padding(model["expert_dim"]),
        "n_routed_experts": max(2, model["n_experts"]),  # its router takes no fewer
        "n_shared_experts": 1,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": top_k > 1,
        "routed_scaling_factor": top_k**0.5,
        "scoring_func": "sigmoid",  # without this, llama.cpp silently takes softmax
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
    }
    if padding(model["n_embd"]):  # zeros here would change the norms, so ask for the plain loop
        config["experts_implementation"] = "eager"
    return config


def rename(weights: Tensors, model: Json) -> Tensors:
    renamed: Tensors = {}
    for ours, tensor in weights.items():
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", ours)
        if block and block[2] in BLOCK_NAMES:
            name = f"model.layers.{block[1]}.{BLOCK_NAMES[block[2]]}"
        elif ours in NAMES:
            name = NAMES[ours]
        else:
            raise UserError(
                f"DeepSeek-V3 has no place for the weight {ours}: only a model with the "
                "architecture that model.py came with can be exported"
            )
        if not model["q_rank"]:
            name = name.replace("q_b_proj", "q_proj")
        if "experts" in name:  # hidden units of zeros add nothing
            extra = padding(model["expert_dim"])
            tensor = F.pad(tensor, (0, extra) if "down_proj" in name else (0, 0, 0, extra))
        if model["n_experts"] == 1 and (".gate." in name or ".E." in name):
            tensor = tensor.repeat_interleave(2, 0)  # twins: either gives the lone expert's answer
        if ".E." in name:  # ours are stacked, theirs apart
            renamed |= {name.replace(".E.", f".{e}."): w.clone() for e, w in enumerate(tensor)}
        else:
            renamed[name] = tensor
    return {name: tensor.float() for name, tensor in renamed.items()}


def write_folder(folder: Path, files: dict[str, Json], weights: Tensors) -> None:
    """Write a draft and then move it into place, so that a failure leaves no file behind."""
    try:
        exists = folder.exists()
        if exists and (held := os.listdir(folder)):
            raise UserError(
                f"{folder} holds {min(held)}, and export replaces nothing: choose another --to"
            )
        home = folder if exists else folder.parent
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=home) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            for name, value in files.items():
                (draft / name).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
            save_file(weights, draft / "model.safetensors", {"format": "pt"})
            shutil.copymode(draft / "config.json", draft / "model.safetensors")  # not private
            for path in draft.iterdir():
                flush(path)
            if exists:  # keep that very folder: it may be private, a mount or the current one
                for name in ("model.safetensors", *files):
                    (draft / name).rename(folder / name)
            else:
                draft.rename(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {folder}: {error}. Choose another --to") from None


def export(cfg: ExportSettings) -> None:
    if not cfg.to:
        raise UserError("name the folder to write, as in --to=my-model")
    folder = Path(os.path.realpath(os.path.expanduser(cfg.to)))
    saved = checkpoint.find(cfg.out_dir, cfg.checkpoint)
    with saved.reading():
        weights = rename(saved.weights(), saved.model_config)
        files = {
            "config.json": config_json(saved.model_config, saved.tokenizer["eot"]),
            "tokenizer.json": tokenizer_json(saved.tokenizer),
            "tokenizer_config.json": tokenizer_config(saved.tokenizer),
        }
    write_folder(folder, files, weights)
    print(f"exported {saved.path} to {folder}")
