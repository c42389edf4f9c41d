"""Export writes nothing whose logits would differ from those of the model that was trained."""

import shutil
import sys
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from conftest import k2 as model_py
from exported import SMALL, random_model, save

from data import tokenizer as tokenizers
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, export
from nanokimi.run import checkpoint, probe
from train import train

BYTES = tokenizers.byte_tokenizer()


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def relu_squared(x, gate, up, down):
    return (F.relu(x @ gate.mT).square() * (x @ up.mT)) @ down.mT


def exported_files(run, to):
    export(ExportSettings(str(run), to=str(to)))
    return {path.name: path.read_bytes() for path in to.iterdir()}


def assert_refused(run, tmp_path, cause):
    for name in ("refused", "refused.gguf"):
        with pytest.raises(UserError, match=cause):
            export(ExportSettings(str(run), to=str(tmp_path / name)))
    assert not list(tmp_path.glob("*refused*"))


def test_a_run_with_another_activation_is_refused_after_the_code_is_restored(
    tiny, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(model_py, "swiglu", relu_squared)
        train(tiny())
        assert_refused(tmp_path / "run", tmp_path, "other logits")
    assert_refused(tmp_path / "run", tmp_path, "other logits")


def test_a_stock_run_exports_alike_while_the_code_is_edited(tiny, tmp_path, monkeypatch):
    train(tiny())
    before = exported_files(tmp_path / "run", tmp_path / "before")
    monkeypatch.setattr(model_py, "swiglu", relu_squared)
    assert exported_files(tmp_path / "run", tmp_path / "during") == before


def test_a_copy_of_model_py_exports_and_is_never_run(fit, tmp_path):
    copy = shutil.copy(ROOT / "model.py", tmp_path / "mine.py")
    run, stock = fit(model=copy).folder, fit().folder
    assert list(run.rglob("mine.py"))
    for path in [copy, *run.rglob("*.py")]:
        path.write_text("raise SystemExit('export ran this file')")
    assert exported_files(run, tmp_path / "a") == exported_files(stock, tmp_path / "b")


@pytest.mark.parametrize("model", ["gpt2", "k3", "speedrun"])
def test_another_architecture_is_refused_by_name(fit, model, tmp_path):
    run = fit(model=model, max_iters=0, **({"ngram_rows": 9} if model == "speedrun" else {}))
    assert_refused(run.folder, tmp_path, f"model={model}, which is not DeepSeek-V3")


def add_a_gate(model):
    model.blocks[0].attn.gate = torch.nn.Linear(2, 2, bias=False)


def widen_a_layer(model):
    model.blocks[0].mlp = model_py.SwiGLU(16, 40)


def drop_a_norm(model):
    model.norm = torch.nn.Identity()


def diverge(model):
    model.head.weight.data[3, 0] = torch.nan


def cap_the_logits(model):
    model.head.register_forward_hook(lambda _, __, logits: 30 * (logits / 30).tanh())


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (add_a_gate, r"no place for the weight blocks\.0\.attn\.gate"),
        (widen_a_layer, "not DeepSeek-V3.*shape"),
        (drop_a_norm, "not DeepSeek-V3.*model.norm.weight"),
        (diverge, "not finite"),
        (cap_the_logits, "other logits"),
    ],
)
def test_an_edited_model_is_refused(edit, cause, tmp_path):
    model = random_model(BYTES, **SMALL)
    edit(model)
    assert_refused(save(tmp_path / "run", model, BYTES), tmp_path, cause)


@pytest.mark.parametrize("winner", [0, 1])
def test_a_tie_between_experts_may_have_fallen_either_way(winner, tmp_path):
    model = random_model(BYTES, **SMALL | dict(n_experts=2, experts_per_token=1))
    moe = model.blocks[1].mlp
    moe.router.weight.data[1] = moe.router.weight.data[0]
    moe.router_bias.zero_()[winner] = 0.1
    tokens = probe.fixed_tokens(BYTES.vocab_size, 32)
    recorded = probe.of_logits(tokens, probe.logits_of(model, torch.tensor([tokens]))[0])
    moe.router_bias.zero_()
    saved = checkpoint.find(save(tmp_path / "run", model, BYTES))
    checkpoint.write_meta(saved.path, saved.meta | {"probe": asdict(recorded)})
    assert "config.json" in exported_files(tmp_path / "run", tmp_path / "hf")


def test_a_run_without_a_probe_is_held_to_model_py(tmp_path, monkeypatch, capsys):
    run = ROOT / "tests/format1"
    assert checkpoint.find(run).probe is None
    assert "config.json" in exported_files(run, tmp_path / "hf")
    assert "assumes that model.py" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(model_py, "swiglu", relu_squared)
        assert_refused(run, tmp_path, "today's model.py gives other logits")
    monkeypatch.setattr(model_py, "RMSNorm", torch.nn.LayerNorm)  # which has a bias too
    assert_refused(run, tmp_path, "its weights do not fit")


def test_a_checkpoint_that_training_replaces_meanwhile_gives_way_to_the_new_one(
    tmp_path, monkeypatch, capsys
):
    model = random_model(BYTES, **SMALL)
    run = tmp_path / "run"
    save(run, model, BYTES)
    read = checkpoint.Checkpoint.weights

    def replace_then_read(saved):
        if saved.step == 1:
            save(run, model, BYTES, step=2)
            shutil.rmtree(saved.path)
        return read(saved)

    monkeypatch.setattr(checkpoint.Checkpoint, "weights", replace_then_read)
    exported_files(run, tmp_path / "hf")
    assert "step-000002" in capsys.readouterr().out
