"""Models as plug-ins: the shipped GPT-2, copies of model.py, and files of a user's own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, assert_same_weights, command, edited_model, weights_of

import nanokimi
import sample
from nanokimi.errors import UserError, plain_errors
from nanokimi.plugins import models
from nanokimi.run import checkpoint
from nanokimi.settings.schema import describe
from train import train

BIGRAM = """
from dataclasses import dataclass, field
import torch.nn.functional as F
from torch import nn

@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    widths: tuple[int, ...] = (8, 8)  # of the two layers
    shift: float | None = -1.0
    activation: object = F.relu
    tie: bool = None
    expand: float = 2
    by_layer: dict = field(default_factory=lambda: {0: 1})

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        assert isinstance(config.widths, tuple)
        assert config.tie is None and type(config.expand) is int and config.by_layer[0]
        self.unembed = lambda x: self.head(x)
        self.shift = config.shift or 0
        self.embed = nn.Embedding(config.vocab_size, config.widths[0])
        self.hidden = nn.Linear(*config.widths)
        self.head = nn.Linear(config.widths[1], config.vocab_size)

    def forward(self, idx, targets=None):
        logits = self.unembed(self.hidden(self.embed(idx) + self.shift).tanh())
        loss = None if targets is None else F.cross_entropy(logits.mT, targets)
        return logits, loss
"""


@pytest.fixture
def bigram(tmp_path):
    (tmp_path / "bigram.py").write_text(BIGRAM)
    return tmp_path / "bigram.py"


def test_gpt2_has_the_logits_of_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = dict(vocab_size=50, n_layer=2, n_head=4, n_embd=32)
    model = models.new_model("gpt2", sizes | {"block_size": 24}).eval()
    renames = {
        "position_embed": "wpe", "embed": "wte", "blocks": "h", "attn_norm": "ln_1",
        "mlp_norm": "ln_2", "norm": "ln_f", "qkv": "c_attn", "attn.out": "attn.c_proj",
        ".up": ".mlp.c_fc", ".down": ".mlp.c_proj",
    }  # fmt: skip
    theirs = {}
    for name, weight in model.state_dict().items():
        weight.normal_(std=0.4)
        for old, new in renames.items():
            name = name.replace(old, new)
        theirs[name] = weight.T if ".c_" in name and weight.ndim == 2 else weight
    reference = GPT2LMHeadModel(GPT2Config(**sizes, n_positions=24)).eval()
    reference.transformer.load_state_dict(theirs)
    idx = torch.randint(50, (3, 24))
    torch.testing.assert_close(model(idx)[0], reference(idx).logits, rtol=0, atol=1e-4)


def test_an_unchanged_copy_of_model_py_trains_the_same_weights(tiny, tmp_path):
    copy = shutil.copy(ROOT / "model.py", tmp_path / "mine.py")
    shipped, own = tiny("shipped", qk_clip=0.5), tiny("own", qk_clip=0.5, model=str(copy))
    assert train(shipped)["val_loss"] == train(own)["val_loss"]
    assert_same_weights(own, shipped)
    assert type(nanokimi.load(own.out_dir).model) is not nanokimi.Kimi


@pytest.mark.parametrize("name", ["bigram", "gpt2"])
def test_a_model_with_only_forward_trains_resumes_and_samples(name, bigram, text, tmp_path, capsys):
    model = bigram if name == "bigram" else name
    shared = TINY | dict(model=model, dataset=text, min_lr_fraction=1, quiet=False)
    train(command(**shared, out_dir=tmp_path / "straight"))
    train(command(**shared | dict(max_iters=3), out_dir=tmp_path / "run"))
    train(command(init_from="resume", out_dir=tmp_path / "run", max_iters=6))
    resumed, straight = weights_of(tmp_path / "run"), weights_of(tmp_path / "straight")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert "has no setting" in capsys.readouterr().err  # K2's n_experts

    sample.sample(sample.SampleSettings(str(tmp_path / "run"), prompt="12", max_new_tokens=40))
    shown = capsys.readouterr()
    assert len(shown.out) == 2 + 40 + 1 and "note" not in shown.err


def test_a_models_fields_are_its_settings(bigram, tmp_path):
    (tmp_path / "first.py").write_text("widths = [4, 6]\nprint(widths)")
    (tmp_path / "second.py").write_text(f"model = {str(bigram)!r}")
    (tmp_path / "third.py").write_text("shift *= 2")
    files = [tmp_path / f"{name}.py" for name in ("first", "second", "third")]
    cfg = command(*files)
    assert (cfg.widths, cfg.shift) == ((4, 6), -2)
    assert command(model=bigram, shift="none").shift is None
    assert not {"n_experts", "activation"} & set(cfg.values)
    assert "--widths=(8, 8)" in describe(cfg.schema)
    assert "of the two layers" in describe(cfg.schema)
    with pytest.raises(UserError, match="did you mean widths"):
        command(model=bigram, width=3)
    with pytest.raises(UserError, match="no setting 'widths'"):
        command(widths="1,2")
    assert command(model="gpt2", n_embd=6, n_head=2).n_embd == 6  # K2 would refuse odd heads
    with pytest.raises(UserError, match="n_embd=7 must be a multiple"):
        command(model="gpt2", n_embd=7)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("class Model(", "class Net(", "must define .* Model"),
        ("shift: float | None = -1.0", "shift: float = 0\n    seed: int = 0", "seed has the name"),
        ("    vocab_size: int\n", "    vocab_size: int\n    depth: int\n", "depth needs a default"),
        ("return logits, loss", "return logits", r"must return \(logits, loss\)"),
        ("return logits, loss", "return logits[:, -1:], loss", r"must be \(B, T, vocab_size\)"),
        ("return logits, loss", "return logits, None", "loss must be a single number"),
    ],
)
def test_a_file_that_breaks_the_contract_is_told_how(tiny, bigram, old, new, words):
    bigram.write_text(BIGRAM.replace(old, new))
    with pytest.raises(UserError, match=words):
        train(tiny(model=str(bigram)))


@pytest.mark.parametrize("mistake, kind", [("{}['x']", KeyError), ("open('absent')", OSError)])
def test_a_users_own_error_keeps_its_traceback(tiny, bigram, mistake, kind):
    cfg = tiny(model=str(bigram))
    train(cfg)
    for line in ("super().__init__()", "return logits, loss"):
        bigram.write_text(BIGRAM.replace(line, f"{mistake}; {line}"))
        with pytest.raises(kind), plain_errors():
            sample.load(cfg.out_dir)
        with pytest.raises(kind), plain_errors():
            train(cfg.replace(init_from="resume", max_iters=7))


def test_a_run_alone_never_makes_a_model_file_run(tiny, bigram, tmp_path, monkeypatch):
    cfg = tiny(model=str(bigram))
    train(cfg)
    bigram.write_text(BIGRAM + f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with monkeypatch.context() as patch:
        patch.setenv("NANOKIMI_CACHE", str(tmp_path / "another machine"))
        with pytest.raises(UserError, match="if you trust it, add --model="):
            nanokimi.load(cfg.out_dir)
        for init_from, out_dir in [("resume", cfg.out_dir), (cfg.out_dir, "")]:
            with pytest.raises(UserError, match="if you trust it, add --model="):
                command(init_from=init_from, out_dir=out_dir)
    assert not (tmp_path / "ran").exists()

    copy = Path(cfg.out_dir, "code", "bigram.py")
    train(command(init_from="resume", out_dir=cfg.out_dir, model=copy, max_iters=7))
    with pytest.raises(UserError, match="if you trust it"):  # a run's own files, never
        nanokimi.load(cfg.out_dir)


def test_each_plug_in_gets_the_package_beside_it(tiny, tmp_path):
    losses = []
    for name, body in [("a", "x.tanh()"), ("b", "x.relu()")]:
        (tmp_path / name / "parts").mkdir(parents=True)
        (tmp_path / name / "parts" / "act.py").write_text(f"def act(x): return {body}")
        edits = ["F.silu", "act", "import torch\n", "import torch\nfrom parts.act import act\n"]
        losses.append(train(tiny(f"{name}-run", model=edited_model(tmp_path / name, *edits))))
    assert losses[0]["val_loss"] != losses[1]["val_loss"]


def test_a_changed_model_setting_is_named_and_the_code_is_not_blamed(tiny, bigram, capsys):
    cfg = tiny(model=str(bigram))
    train(cfg)
    again = dict(init_from="resume", out_dir=cfg.out_dir, max_iters=7)
    with pytest.raises(UserError, match=r"do not fit with widths=\[8, 9\] \(it has \[8, 8\]\)"):
        train(command(**again, widths="8,9"))
    train(command(**again, shift=0))
    assert "with shift=0.0 (it has -1.0)" in capsys.readouterr().err


def test_val_loss_leaves_out_a_loss_term(tiny, tmp_path):
    penalised = edited_model(tmp_path, "return logits, loss", "return logits, loss + 1")
    plain, shifted = train(tiny("plain")), train(tiny("shifted", model=penalised))
    assert shifted["loss"] == pytest.approx(plain["loss"] + 1)
    assert shifted["val_loss"] == plain["val_loss"]


def test_an_attention_that_ignores_the_cache_trains_and_samples_rightly(tiny, tmp_path, capsys):
    mean = """class Mean(nn.Linear):
    def forward(self, x, turns, cache):
        return super().forward(x.cumsum(1) / torch.arange(1, x.size(1) + 1)[:, None])


class Block("""
    edits = ["class Block(", mean, "LatentAttention(config)", "Mean(config.n_embd, config.n_embd)"]
    cfg = tiny(model=edited_model(tmp_path, *edits), quiet=False)
    assert "max_logit" not in train(cfg)
    trained = nanokimi.load(cfg.out_dir)
    uncached = trained.generate("12", 20, seed=0, use_cache=False)
    assert "disagree" not in capsys.readouterr().err
    assert trained.generate("12", 20, seed=0) == uncached
    assert "cached and uncached logits disagree" in capsys.readouterr().err


def test_a_cache_with_wrong_positions_is_noticed(tiny, tmp_path, capsys):
    wrong = edited_model(tmp_path, "torch.arange(n_cached, n_cached + ", "torch.arange(0, ")
    cfg = tiny(model=wrong, max_iters=20)
    train(cfg)
    sample.sample(sample.SampleSettings(cfg.out_dir, num_samples=2, max_new_tokens=3))
    assert capsys.readouterr().err.count("disagree") == 1


def test_a_run_stores_its_models_fields_and_no_others(tiny):
    cfg = tiny(model="gpt2")
    assert train(cfg)["step"] == 6
    written = json.loads(Path(cfg.out_dir, "config.json").read_text())
    assert "bias" in written and "n_experts" not in written
    assert checkpoint.find(cfg.out_dir).model_config["n_embd"] == 16
