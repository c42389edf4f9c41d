"""Exports, loaded by transformers and by llama.cpp, against the run that they came from."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, contents, k2, script_here, write

import sample
from data import tokenizer as tokenizers
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, destination, export
from nanokimi.run import checkpoint, probe

WORDS = [*"ab1_,.' \n\t\r\x1c\x85\xa0é\u0301天，。कि🙂\0Ġ"]
WORDS += ["aaa", "  ", " the", "'ll", " .", "<|endoftext|>"]
draw = random.Random(0)
TEXTS = ["", *WORDS, *("".join(draw.choices(WORDS, k=30)) for _ in range(100))]
SMALL = dict(
    block_size=32, n_layer=2, n_head=2, n_embd=16, q_rank=0, n_dense_layers=1, n_experts=4,
    experts_per_token=2,
)  # fmt: skip
SHAPES = {
    "defaults": {},
    "top-1": SMALL | dict(experts_per_token=1),
    "query rank": SMALL | dict(q_rank=6, experts_per_token=3, rope_theta=50.0),
    "dense, query rank": SMALL | dict(n_experts=0, q_rank=8),
    "one expert": SMALL | dict(n_experts=1, experts_per_token=1),
    "odd experts": SMALL | dict(expert_dim=7, n_dense_layers=0),
    "odd stream": SMALL | dict(n_embd=17, head_dim=10, rope_dim=6, kv_rank=6, expert_dim=8),
}
BYTES = tokenizers.byte_tokenizer()


def gpt2():
    try:
        return tokenizers.load_gpt2()
    except UserError as error:
        pytest.skip(f"needs a network: {error}")


TOKENIZERS = {
    "char": lambda: tokenizers.char_tokenizer(WORDS, has_eot=False),
    "char, two documents": lambda: tokenizers.char_tokenizer(WORDS, has_eot=True),
    "byte": tokenizers.byte_tokenizer,
    "bpe": lambda: tokenizers.bpe_tokenizer(TEXTS[::2], 700),
    "gpt2": gpt2,
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_model(tokenizer=BYTES, shape=SMALL):
    """Large weights, norm gains and router biases: a fresh model's zeros would hide mistakes."""
    torch.manual_seed(0)
    model = k2.Kimi(k2.ModelConfig(vocab_size=tokenizer.vocab_size, **shape)).eval()
    for name, tensor in model.state_dict().items():
        mean = float(tensor.ndim == 1 and not name.endswith("bias"))
        tensor.normal_(mean, 0.3 if tensor.ndim == 1 else 1.5 * tensor.size(-1) ** -0.5)
    return model


def save(model, tokenizer=BYTES):
    """As the run in out/run."""
    meta = dict(step=1, best={"step": 1}, settings={"seed": 0}, tokenizer=tokenizer.to_dict())
    meta["model"] = asdict(model.config)
    tokens = probe.fixed_tokens(model.config.vocab_size, model.config.block_size)
    logits = probe.logits_of(model, torch.tensor([tokens]))[0]
    meta["probe"] = asdict(probe.of_logits(tokens, logits))
    checkpoint.save(Path("out/run"), meta, model.state_dict(), {})


def exported(to, tokenizer=BYTES, shape=SMALL):
    model = random_model(tokenizer, shape)
    save(model, tokenizer)
    export(ExportSettings("out/run", to=to))
    return model


# ---- transformers ----


@torch.no_grad()
def assert_same_in_transformers(folder, model, tokenizer, prompt):
    transformers = pytest.importorskip("transformers")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())  # no weight missing, left over or of another shape
    idx = torch.randint(tokenizer.vocab_size, (2, model.config.block_size))
    torch.testing.assert_close(theirs(idx).logits, model(idx)[0], atol=1e-4, rtol=0)

    ids = tokenizer.encode(prompt)
    ids += model.generate(ids, 8, temperature=0)
    ids = ids[: ids.index(tokenizer.eot) + 1] if tokenizer.eot in ids else ids
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = their_tokenizer(prompt, return_tensors="pt")
    assert theirs.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist() == ids
    assert their_tokenizer.eos_token_id == theirs.generation_config.eos_token_id == tokenizer.eot
    return their_tokenizer


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_gives_the_same_logits_for_every_shape(shape):
    assert_same_in_transformers("hf", exported("hf", shape=SHAPES[shape]), BYTES, "é天 a")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_transformers_gives_the_same_ids_and_text(name):
    ours = TOKENIZERS[name]()
    theirs = assert_same_in_transformers("hf", exported("hf", ours), ours, "é天<|endoftext|>")
    assert len(theirs) == ours.vocab_size
    for text in TEXTS:
        assert theirs(text).input_ids == ours.encode(text)
        assert theirs.decode(ours.encode(text)) == text
    if ours.name == "char":
        with pytest.raises(Exception, match="unknown character"):
            theirs("aZ")


def test_the_command_exports_the_newest_run(fit):
    fit(tokenizer="bpe", vocab_size=300)
    script_here("nanokimi/__main__.py", "export", "--to=new/hf")
    assert_same_in_transformers("new/hf", *sample.load(), "7 times")
    assert len({path.stat().st_mode for path in Path("new/hf").iterdir()}) == 1
    config = json.loads(Path("new/hf/config.json").read_bytes())
    assert config["scoring_func"] == "sigmoid"  # transformers ignores it; llama.cpp does not


def test_an_added_special_token_is_one_id_when_loaded_as_the_manual_says():
    exported("hf")
    load = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    theirs = load("hf", split_special_tokens=False)
    theirs.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    assert theirs("<|user|>a").input_ids == [257, ord("a")]


# ---- llama.cpp ----

PROSE = (
    "'Tis thou know'st, I'll say: \"l'été\" (déjà vu).\n\nनमस्ते दुनिया। 天地，玄黄。Привет 🙂!\r\n"
    "def f(x):\n    if x:\n        return  x\t# two  spaces,\u00a0and   three\n"
)
NUMBERS = "".join(f"{n} times {n} is {n * n * 1009}. {n}+1={n + 1}\n" for n in range(300))
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ["llama-debug", "llama-tokenize", "llama-simple"])),
    reason="needs llama.cpp's llama-debug, llama-tokenize and llama-simple on the PATH",
)
# By default llama.cpp keeps its cache in fp16.
IN_FP32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "-t", "1", "--no-warmup"]


def llama(program, *arguments, text=b""):
    done = subprocess.run([program, "-m", "m.gguf", *arguments], input=text, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def their_ids(text):
    options = ["--stdin", "--ids", "--no-escape", "--no-parse-special"]
    return json.loads(llama("llama-tokenize", *options, text=text.encode()))


@torch.no_grad()
def assert_same_in_llama_cpp(model, tokenizer, prompt):
    options = ["--save-logits", "--logits-output-dir", "logits", "--tensor-filter", "none"]
    llama("llama-debug", "-p", prompt, *options, *IN_FP32)
    theirs = torch.from_numpy(np.fromfile("logits/llamacpp-m.bin", np.float32))
    ours, _ = model(torch.tensor([tokenizer.encode(prompt)]))
    torch.testing.assert_close(theirs[: tokenizer.vocab_size], ours[0, -1], atol=1e-4, rtol=0)


def read_gguf():
    file = pytest.importorskip("gguf").GGUFReader("m.gguf")
    fields = {key: field.contents() for key, field in file.fields.items()}
    return fields, {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}


@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_llama_cpp_gives_the_same_logits_for_every_shape(shape):
    model = exported("m.gguf", shape=SHAPES[shape])
    assert_same_in_llama_cpp(model, BYTES, "é天 a quick  brown\n fox, 12")


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name in TOKENIZERS if name != "bpe"])
def test_llama_cpp_gives_the_same_ids(name):
    exported("m.gguf", tokenizer := TOKENIZERS[name]())
    assert their_ids("".join(TEXTS)) == tokenizer.encode("".join(TEXTS))


@needs_llama_cpp
@pytest.mark.parametrize(
    "text, pre_tokenizer",
    [(PROSE + "At 12.", "superbpe"), (PROSE + NUMBERS, "poro-chat")],
    ids=["prose", "numbers"],
)
def test_llama_cpp_gives_the_same_bpe_ids(text, pre_tokenizer):
    exported("m.gguf", tokenizer := tokenizers.bpe_tokenizer([text * 20], 2000))
    assert read_gguf()[0]["tokenizer.ggml.pre"] == pre_tokenizer
    text += "\nunseen wörds, and ещё 字 <|endoftext|>"
    assert their_ids(text) == tokenizer.encode(text)
    strange = "".join(TEXTS)
    assert tokenizer.decode(their_ids(strange)) == strange  # other ids, but nothing is lost


@needs_llama_cpp
@pytest.mark.parametrize("name", ["bpe", "char"])
def test_llama_cpp_continues_a_trained_run_alike(name, fit):
    run = fit(tokenizer=name, vocab_size=300, max_iters=30, block_size=32)
    run.export("m.gguf")
    prompt = "12 times 12"
    assert_same_in_llama_cpp(run.model, run.tokenizer, prompt)
    ours = run.tokenizer.decode(run.model.generate(run.tokenizer.encode(prompt), 20, temperature=0))
    assert llama("llama-simple", "-n", "20", "-ngl", "0", prompt).decode().startswith(prompt + ours)


def test_the_file_holds_the_model_in_the_layout_of_deepseek2():
    tokenizer = TOKENIZERS["bpe"]()
    ours = exported("m.gguf", tokenizer, SMALL | dict(head_dim=10, rope_dim=4, kv_rank=5))
    fields, tensors = read_gguf()
    promised = {
        "general.architecture": "deepseek2",
        "deepseek2.context_length": 32,
        "deepseek2.leading_dense_block_count": 1,
        "deepseek2.attention.q_lora_rank": 0,
        "deepseek2.attention.head_count_kv": 1,
        "deepseek2.attention.key_length": 5 + 4,
        "deepseek2.attention.key_length_mla": 10,
        "deepseek2.rope.freq_base": 1000,
        "deepseek2.expert_gating_func": 2,  # sigmoid
        "deepseek2.expert_weights_norm": True,
        "deepseek2.expert_weights_scale": pytest.approx(2**0.5),
        "tokenizer.ggml.eos_token_id": tokenizer.eot,
        "tokenizer.ggml.add_bos_token": False,
    }
    assert {key: fields[key] for key in promised} == promised
    assert fields["tokenizer.ggml.tokens"][tokenizer.encode(" the")[0]] == "Ġthe"

    n_weights = sum(map(torch.numel, ours.state_dict().values()))
    assert sum(map(torch.numel, tensors.values())) == n_weights
    second_head = ours.blocks[1].attn.kv_up.weight[16:]  # 6 rows of key content, 10 of value
    assert torch.equal(tensors["blk.1.attn_k_b.weight"][1], second_head[:6].T)
    assert torch.equal(tensors["blk.1.attn_v_b.weight"][1], second_head[6:])
    assert torch.equal(tensors["blk.1.ffn_up_exps.weight"], ours.blocks[1].mlp.experts.up)


def test_a_vocabulary_without_end_of_text_gets_one_that_is_never_the_likeliest():
    exported("m.gguf", tokenizer := TOKENIZERS["char"]())
    fields, tensors = read_gguf()
    assert fields["tokenizer.ggml.eos_token_id"] == tokenizer.vocab_size
    logits = torch.randn(5000, 16) @ tensors["output.weight"].T
    assert logits.argmax(dim=1).max() < tokenizer.vocab_size


@pytest.mark.parametrize("shape", [dict(n_layer=27, q_rank=4), dict(n_experts=513)])
def test_what_llama_cpp_cannot_load_is_refused(shape):
    with pytest.raises(UserError, match="q_rank and n_layer=27|512 experts"):
        exported("m.gguf", shape=SMALL | shape)
    assert os.listdir() == ["out"]


# ---- No other model than the one that was trained ----


def relu_squared(x, gate, up, down):
    return (F.relu(x @ gate.mT).square() * (x @ up.mT)) @ down.mT


def exported_files(run, to):
    export(ExportSettings(str(run), to=to))
    return {path.name: content for path, content in contents(to).items()}


def assert_refused(run, cause):
    for name in ("refused", "refused.gguf"):
        with pytest.raises(UserError, match=cause):
            export(ExportSettings(str(run), to=name))
    assert not list(Path().glob("*refused*"))


def test_the_code_that_trained_decides_and_is_never_run(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    copied = fit(model=shutil.copy(ROOT / "model.py", "mine.py")).folder
    expected = exported_files(fit().folder, "stock")
    for path in list(Path().rglob("*.py")):
        path.write_text("raise SystemExit('export ran this file')")
    with monkeypatch.context() as patch:
        patch.setattr(k2, "swiglu", relu_squared)
        edited = fit().folder
        assert exported_files(copied, "copied") == expected
    assert_refused(edited, "other logits")


@pytest.mark.parametrize("model", ["gpt2", "k3"])
def test_another_architecture_is_refused_by_name(fit, model):
    assert_refused(fit(model=model, max_iters=0).folder, f"model={model}, .*DeepSeek-V3")


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda model: model.head.weight.data[3].fill_(torch.nan), "not finite"),
        (lambda model: setattr(model.blocks[0], "mlp", k2.SwiGLU(16, 40)), "shape"),
        (lambda model: setattr(model, "norm", torch.nn.Identity()), "model.norm.weight"),
    ],
)
def test_an_edited_model_is_refused(edit, cause):
    edit(model := random_model())
    save(model)
    assert_refused("out/run", cause)


def test_a_run_without_a_probe_is_held_to_model_py(monkeypatch):
    assert "config.json" in exported_files(ROOT / "tests/format1", "hf")
    monkeypatch.setattr(k2, "swiglu", relu_squared)
    assert_refused(ROOT / "tests/format1", "today's model.py gives other logits")


# ---- The destination ----


def test_an_empty_folder_is_filled_and_not_replaced():
    os.mkdir("private", 0o700)
    before = os.stat("private")
    exported("private")
    assert os.path.samestat(os.stat("private"), before)
    names = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert set(os.listdir("private")) == names


@pytest.mark.parametrize("to", ["file/under", "m.gguf", "full", "out/run/checkpoints/hf", " "])
def test_a_bad_destination_is_refused(to):
    for name in ("file", "m.gguf", "full/.hidden"):
        write(name, "mine")
    save(random_model())
    before = contents(".")
    with pytest.raises(UserError, match="--to"):
        export(ExportSettings("out/run", to=to))
    assert contents(".") == before


def test_a_failed_export_leaves_nothing_even_of_an_earlier_one_that_was_killed(monkeypatch):
    def fail(weights, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space")

    write(".hf.unfinished-export-1/hf/config.json", "{")
    monkeypatch.setattr("nanokimi.export.command.save_file", fail)
    with pytest.raises(UserError, match="No space"):
        exported("hf")
    assert os.listdir() == ["out"]


def test_what_arrives_during_an_export_is_kept():
    with pytest.raises(UserError, match="exists"), destination.writing(Path("m.gguf")) as draft:
        draft.write_text("ours")
        write("m.gguf", "mine")
    assert contents(".") == {Path("m.gguf"): b"mine"}
