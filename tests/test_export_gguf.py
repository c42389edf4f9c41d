"""An exported GGUF file, read back and run in llama.cpp, against the run that it came from."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from exported import SHAPES, SMALL, TEXTS, TOKENIZERS, random_model, save

import sample
from data import tokenizer as tokenizers
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, export
from train import train

gguf = pytest.importorskip("gguf")

needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ["llama-debug", "llama-tokenize", "llama-simple"])),
    reason="needs llama.cpp's llama-debug, llama-tokenize and llama-simple on the PATH",
)
# By default llama.cpp keeps its cache in fp16.
IN_FP32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "-t", "1", "--no-warmup"]


def exported(tmp_path, tokenizer, **shape):
    model = random_model(tokenizer, **shape)
    export(ExportSettings(save(tmp_path / "run", model, tokenizer), to=str(tmp_path / "m.gguf")))
    return model, tmp_path / "m.gguf"


def llama(program, path, *arguments, text=b""):
    done = subprocess.run([program, "-m", path, *arguments], input=text, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def their_ids(path, text):
    options = ["--stdin", "--ids", "--no-escape", "--no-parse-special"]
    return json.loads(llama("llama-tokenize", path, *options, text=text.encode()))


def their_last_logits(path, prompt):
    folder = path.parent / "logits"
    options = ["--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"]
    llama("llama-debug", path, "-p", prompt, *options, *IN_FP32)
    return torch.from_numpy(np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32))


@torch.no_grad()
def our_last_logits(model, tokenizer, prompt):
    logits, _ = model(torch.tensor([tokenizer.encode(prompt)]))
    return logits[0, -1]


@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_llama_cpp_gives_the_same_logits_for_every_shape(shape, tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    model, path = exported(tmp_path, tokenizer, **SHAPES[shape])
    prompt = "é天 a quick  brown\n fox, 12"
    ours = our_last_logits(model, tokenizer, prompt)
    torch.testing.assert_close(their_last_logits(path, prompt), ours, atol=1e-4, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name in TOKENIZERS if name != "bpe"])
def test_llama_cpp_gives_the_same_ids(name, tmp_path):
    tokenizer = TOKENIZERS[name]()
    _, path = exported(tmp_path, tokenizer, **SMALL)
    text = "".join(TEXTS)
    assert their_ids(path, text) == tokenizer.encode(text)


PROSE = (
    "'Tis thou know'st, I'll say: \"l'été\" (déjà vu).\n\nनमस्ते दुनिया। 天地，玄黄。Привет 🙂!\r\n"
    "def f(x):\n    if x:\n        return  x\t# two  spaces,\u00a0and   three\n"
)
NUMBERS = "".join(f"{n} times {n} is {n * n * 1009}. {n}+1={n + 1}\n" for n in range(300))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("text", "pre_tokenizer"),
    [
        (PROSE, "superbpe"),
        (PROSE + "At 12.", "superbpe"),
        (NUMBERS, "poro-chat"),
        (PROSE + NUMBERS, "poro-chat"),
    ],
    ids=["prose", "prose with numbers", "numbers", "numbers with prose"],
)
def test_llama_cpp_gives_the_same_bpe_ids(text, pre_tokenizer, tmp_path):
    tokenizer = tokenizers.bpe_tokenizer([text * 20], 2000)
    _, path = exported(tmp_path, tokenizer, **SMALL)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == pre_tokenizer
    text += "\nunseen wörds, and ещё 字 <|endoftext|>"
    assert their_ids(path, text) == tokenizer.encode(text)
    strange = "".join(TEXTS)
    assert tokenizer.decode(their_ids(path, strange)) == strange  # other ids, but nothing is lost


@needs_llama_cpp
@pytest.mark.parametrize("name", ["bpe", "char"])
def test_llama_cpp_continues_a_trained_run_alike(name, tiny, tmp_path):
    cfg = tiny(tokenizer=name, vocab_size=300, max_iters=30, block_size=32)
    train(cfg)
    path = tmp_path / "m.gguf"
    export(ExportSettings(cfg.out_dir, to=str(path)))
    model, tokenizer = sample.load(cfg.out_dir)
    prompt = "12 times 12"
    theirs = their_last_logits(path, prompt)[: tokenizer.vocab_size]
    torch.testing.assert_close(theirs, our_last_logits(model, tokenizer, prompt), atol=1e-4, rtol=0)
    ours = tokenizer.decode(model.generate(tokenizer.encode(prompt), 20, temperature=0))
    text = llama("llama-simple", path, "-n", "20", "-ngl", "0", prompt)
    assert text.decode().startswith(prompt + ours)


def test_the_file_holds_the_model_in_the_layout_of_deepseek2(tmp_path):
    tokenizer = TOKENIZERS["bpe"]()
    model, path = exported(tmp_path, tokenizer, **SMALL | dict(head_dim=10, rope_dim=4, kv_rank=5))
    file = gguf.GGUFReader(path)
    promised = {
        "general.architecture": "deepseek2",
        "deepseek2.context_length": 32,
        "deepseek2.leading_dense_block_count": 1,
        "deepseek2.attention.q_lora_rank": 0,
        "deepseek2.attention.head_count_kv": 1,
        "deepseek2.attention.key_length": 5 + 4,
        "deepseek2.attention.key_length_mla": 10,
        "deepseek2.rope.freq_base": 1000,
        "deepseek2.expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        "deepseek2.expert_weights_norm": True,
        "deepseek2.expert_weights_scale": pytest.approx(2**0.5),
        "tokenizer.ggml.eos_token_id": tokenizer.eot,
        "tokenizer.ggml.add_bos_token": False,
    }
    assert {key: file.fields[key].contents() for key in promised} == promised

    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    ours = model.state_dict()
    assert sum(t.numel() for t in tensors.values()) == sum(t.numel() for t in ours.values())
    second_head = ours["blocks.1.attn.kv_up.weight"][16:]  # 6 rows of key content, 10 of value
    assert torch.equal(tensors["blk.1.attn_k_b.weight"][1], second_head[:6].T)
    assert torch.equal(tensors["blk.1.attn_v_b.weight"][1], second_head[6:])
    assert torch.equal(tensors["blk.0.attn_q.weight"], ours["blocks.0.attn.q_up.weight"])
    assert torch.equal(tensors["blk.1.ffn_up_exps.weight"], ours["blocks.1.mlp.experts.up"])
    assert torch.equal(tensors["blk.1.exp_probs_b.bias"], ours["blocks.1.mlp.router_bias"])

    names = file.fields["tokenizer.ggml.tokens"].contents()
    types = file.fields["tokenizer.ggml.token_type"].contents()
    assert len(set(names)) == len(types) == tokenizer.vocab_size
    assert names[tokenizer.encode(" the")[0]] == "Ġthe"
    assert types[tokenizer.eot] == gguf.TokenType.CONTROL
    assert gguf.TokenType.USER_DEFINED in types
    for name, kind, token in zip(names, types, tokenizer.tokens):
        assert kind != gguf.TokenType.USER_DEFINED or name.encode() == token


def test_a_vocabulary_without_end_of_text_gets_one_that_is_never_the_likeliest(tmp_path, capsys):
    tokenizer = TOKENIZERS["char"]()
    model, path = exported(tmp_path, tokenizer, **SMALL)
    assert "--ignore-eos" in capsys.readouterr().err
    file = gguf.GGUFReader(path)
    assert file.fields["tokenizer.ggml.eos_token_id"].contents() == tokenizer.vocab_size
    head = next(torch.tensor(t.data) for t in file.tensors if t.name == "output.weight")
    assert torch.equal(head[:-1], model.head.weight)
    assert (torch.randn(5000, 16) @ head.T).argmax(dim=1).max() < tokenizer.vocab_size


@pytest.mark.parametrize(
    ("shape", "cause"),
    [(dict(n_layer=27, q_rank=4), "q_rank and n_layer=27"), (dict(n_experts=513), "512 experts")],
)
def test_what_llama_cpp_cannot_load_is_refused(shape, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        exported(tmp_path, tokenizers.byte_tokenizer(), **SMALL | shape)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_without_the_package_the_message_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        export(ExportSettings("nowhere", to=str(tmp_path / "m.GGUF")))
