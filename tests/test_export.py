"""An exported folder, loaded by transformers, against the run that it came from."""

import errno
import json
import random
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from conftest import ROOT

import sample
from data import tokenizer as tokenizers
from model import Kimi, ModelConfig
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, export
from nanokimi.export import command as module
from nanokimi.run import checkpoint
from train import train

transformers = pytest.importorskip("transformers")

WORDS = [*"ab1_,.' \n\t\r\x1c\x85\xa0é\u0301天，。कि🙂\0Ġ"]
WORDS += ["aaa", "  ", " the", "'ll", " .", "<|endoftext|>"]
draw = random.Random(0)
TEXTS = ["", *WORDS, *("".join(draw.choices(WORDS, k=30)) for _ in range(400))]
SMALL = dict(
    block_size=32, n_layer=2, n_head=2, n_embd=16, q_rank=0, n_dense_layers=1, n_experts=4,
    experts_per_token=2,
)  # fmt: skip
SHAPES = {
    "defaults": {},
    "top-2": SMALL,
    "top-1": SMALL | dict(experts_per_token=1),
    "query rank": SMALL | dict(q_rank=6, experts_per_token=3, rope_theta=50.0),
    "dense": SMALL | dict(n_experts=0),
    "dense, query rank": SMALL | dict(n_experts=0, q_rank=8),
    "one expert": SMALL | dict(n_experts=1, experts_per_token=1),
    "odd experts": SMALL | dict(expert_dim=7, n_dense_layers=0),
    "odd stream": SMALL | dict(n_embd=17, head_dim=10, rope_dim=6, kv_rank=6, expert_dim=8),
}


def random_model(tokenizer, **shape):
    """Large weights, norm gains and router biases: a fresh model's zeros would hide mistakes."""
    torch.manual_seed(0)
    model = Kimi(ModelConfig(vocab_size=tokenizer.vocab_size, **shape)).eval()
    for name, tensor in model.state_dict().items():
        mean = float(tensor.ndim == 1 and not name.endswith("bias"))
        tensor.normal_(mean, 0.3 if tensor.ndim == 1 else 1.5 * tensor.size(-1) ** -0.5)
    return model


def save(run, model, tokenizer, step=1):
    meta = dict(step=step, best={"step": 1}, settings={}, tokenizer=tokenizer.to_dict())
    meta["model"] = asdict(model.config)
    checkpoint.save(run, meta, model, torch.optim.SGD(model.parameters()))
    return str(run)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())  # no weight missing, left over or of another shape
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def assert_same_model(folder, model, tokenizer, prompt):
    theirs, their_tokenizer = load(folder)
    idx = torch.randint(tokenizer.vocab_size, (2, model.config.block_size))
    torch.testing.assert_close(theirs(idx).logits, model(idx)[0], atol=1e-4, rtol=0)

    ids = tokenizer.encode(prompt)
    ids += model.generate(ids, 8, temperature=0)
    ids = ids[: ids.index(tokenizer.eot) + 1] if tokenizer.eot in ids else ids
    inputs = their_tokenizer(prompt, return_tensors="pt")
    their_ids = theirs.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    assert their_ids.tolist() == ids
    assert their_tokenizer.decode(their_ids, skip_special_tokens=True) == tokenizer.decode(ids)


@pytest.fixture
def run(tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    return save(tmp_path / "run", random_model(tokenizer, **SMALL), tokenizer)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_logits_and_text(shape, tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    model = random_model(tokenizer, **SHAPES[shape])
    export(ExportSettings(save(tmp_path / "run", model, tokenizer), to=str(tmp_path / "hf")))
    assert_same_model(tmp_path / "hf", model, tokenizer, "é天 a")


def gpt2():
    try:
        return tokenizers.load_gpt2()
    except UserError as error:
        pytest.skip(f"needs a network: {error}")


TOKENIZERS = {
    "char": lambda: tokenizers.char_tokenizer([(0, "".join(WORDS))]),
    "char, two documents": lambda: tokenizers.char_tokenizer(enumerate(WORDS)),
    "byte": tokenizers.byte_tokenizer,
    "bpe": lambda: tokenizers.bpe_tokenizer(TEXTS[::2], 700),
    "gpt2": gpt2,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_tokenizer_gives_the_same_ids_and_text(name, tmp_path):
    ours = TOKENIZERS[name]()
    model = random_model(ours, **SMALL)
    export(ExportSettings(save(tmp_path / "run", model, ours), to=str(tmp_path / "hf")))
    their_model, theirs = load(tmp_path / "hf")
    assert len(theirs) == ours.vocab_size
    assert theirs.eos_token_id == their_model.generation_config.eos_token_id == ours.eot
    for text in TEXTS:
        assert theirs(text).input_ids == ours.encode(text)
        assert theirs.decode(ours.encode(text)) == text
    assert_same_model(tmp_path / "hf", model, ours, "é天<|endoftext|>")
    if ours.name == "char":
        with pytest.raises(Exception, match="unknown character"):
            theirs("aZ")


def test_the_command_exports_the_newest_run_without_transformers(tiny, tmp_path):
    cfg = tiny("out/run", tokenizer="bpe", vocab_size=300)
    train(cfg)
    launch = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r});"
        "sys.modules.update(transformers=None, tokenizers=None);"
        "runpy.run_module('nanokimi', run_name='__main__')"
    )
    command = [sys.executable, "-c", launch, "export", "--to=new/hf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert_same_model(tmp_path / "new/hf", *sample.load(cfg.out_dir), "7 times")
    assert len({path.stat().st_mode for path in (tmp_path / "new/hf").iterdir()}) == 1
    config = json.loads((tmp_path / "new/hf/config.json").read_bytes())
    assert config["scoring_func"] == "sigmoid"  # transformers ignores it; llama.cpp does not


def test_best_and_latest(run, tmp_path):
    model, tokenizer = sample.load(run)
    torch.nn.init.normal_(model.head.weight, std=0.1)
    save(tmp_path / "run", model, tokenizer, step=2)
    for which in ("best", "latest"):
        export(ExportSettings(run, which, str(tmp_path / which)))
        assert_same_model(tmp_path / which, *sample.load(run, which), "a")


def test_only_a_new_or_empty_folder_is_written(run, tmp_path, monkeypatch):
    for name in ("empty", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "here/.hidden").write_text("mine")
    (tmp_path / "file").write_text("mine")
    monkeypatch.chdir(tmp_path / "here")
    export(ExportSettings(run, to="../empty"))
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert tmp_path / "empty/model.safetensors" in before
    for to in ("../empty", "../file", "../file/under", run, ""):
        with pytest.raises(UserError, match="--to"):
            export(ExportSettings(run, to=to))
    with pytest.raises(UserError, match=r"holds \.hidden"):
        export(ExportSettings(run, to="."))
    with pytest.raises(UserError, match="there is no run nowhere"):
        export(ExportSettings("nowhere", to="hf"))
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


@pytest.mark.parametrize("to", ["private", "."])
def test_an_empty_folder_is_filled_and_not_replaced(to, run, tmp_path, monkeypatch):
    folder = tmp_path / "private"
    folder.mkdir(mode=0o700)
    before = folder.stat()
    monkeypatch.chdir(folder if to == "." else tmp_path)
    export(ExportSettings(run, to=to))
    assert (folder.stat().st_mode, folder.stat().st_ino) == (before.st_mode, before.st_ino)
    names = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in folder.iterdir()} == names


@pytest.mark.parametrize("to", ["new", "empty"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_export_leaves_nothing(error, to, run, tmp_path, monkeypatch):
    def fail(weights, path, metadata):
        path.write_bytes(b"half")
        raise error

    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(module, "save_file", fail)
    with pytest.raises(UserError if isinstance(error, OSError) else KeyboardInterrupt):
        export(ExportSettings(run, to=str(tmp_path / to)))
    assert set(tmp_path.rglob("*")) == before


def test_a_weight_that_deepseek_lacks_is_refused(run, tmp_path):
    model, tokenizer = sample.load(run)
    model.blocks[0].attn.gate = torch.nn.Linear(2, 2, bias=False)
    save(tmp_path / "run", model, tokenizer, step=2)
    with pytest.raises(UserError, match=r"no place for the weight blocks\.0\.attn\.gate"):
        export(ExportSettings(run, to=str(tmp_path / "hf")))
    assert not (tmp_path / "hf").exists()
