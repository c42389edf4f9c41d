"""An exported folder, loaded by transformers, against the run that it came from."""

import json

import pytest
import torch
from conftest import script_here
from exported import SHAPES, SMALL, TEXTS, TOKENIZERS, random_model, save
from safetensors.torch import load_file

import sample
from data import tokenizer as tokenizers
from nanokimi.export import ExportSettings, export, reference
from train import train

transformers = pytest.importorskip("transformers")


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
    return theirs


@pytest.fixture
def run(tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    return save(tmp_path / "run", random_model(tokenizer, **SMALL), tokenizer)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_logits_and_text(shape, tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    model = random_model(tokenizer, **SHAPES[shape])
    export(ExportSettings(save(tmp_path / "run", model, tokenizer), to=str(tmp_path / "hf")))
    theirs = assert_same_model(tmp_path / "hf", model, tokenizer, "é天 a")

    # The reference that export checks itself with is transformers' forward pass.
    config = json.loads((tmp_path / "hf/config.json").read_bytes())
    weights = load_file(tmp_path / "hf/model.safetensors")
    idx = torch.randint(tokenizer.vocab_size, (1, model.config.block_size))
    logits = reference.logits(config, weights, idx[0].tolist())
    torch.testing.assert_close(logits, theirs(idx).logits[0], atol=1e-4, rtol=0)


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


def test_the_command_exports_the_newest_run(tiny, tmp_path, monkeypatch):
    train(cfg := tiny("out/run", tokenizer="bpe", vocab_size=300))
    monkeypatch.chdir(tmp_path)
    script_here("nanokimi/__main__.py", "export", "--to=new/hf")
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


def test_an_added_special_token_is_one_id_when_loaded_as_the_manual_says(run, tmp_path):
    export(ExportSettings(run, to=str(tmp_path / "hf")))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", split_special_tokens=False)
    theirs.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    assert theirs("<|user|>a").input_ids == [257, ord("a")]
