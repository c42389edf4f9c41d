"""Models as plug-ins: the shipped GPT-2, copies of model.py, and files of a user's own."""

import shutil
from pathlib import Path

import pytest
from conftest import ROOT, assert_resumes_exactly, assert_same_run, command, edited_model, write

import nanokimi
from nanokimi.errors import UserError, plain_errors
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
    return write(tmp_path / "bigram.py", BIGRAM)


def test_an_unchanged_copy_of_model_py_makes_the_same_run(tiny, tmp_path):
    copy = shutil.copy(ROOT / "model.py", tmp_path / "mine.py")
    train(shipped := tiny("shipped", qk_clip=0.5))
    train(own := tiny("own", qk_clip=0.5, model=copy))
    assert_same_run(own, shipped)


@pytest.mark.parametrize("name", ["bigram", "gpt2"])
def test_a_model_with_only_forward_trains_resumes_and_samples(tiny, bigram, name):
    assert_resumes_exactly(cfg := tiny(model=bigram if name == "bigram" else name))
    assert len(nanokimi.load(cfg.out_dir).generate("12", 40)) == 2 + 40


def test_a_models_fields_are_its_settings(bigram, tmp_path):
    texts = ["widths = [4, 6]", f"model = {str(bigram)!r}", "shift *= 2"]
    cfg = command(*(write(tmp_path / f"config{i}.py", text) for i, text in enumerate(texts)))
    assert (cfg.widths, cfg.shift) == ((4, 6), -2)
    assert command(model=bigram, shift="none").shift is None
    assert not {"n_experts", "activation"} & set(cfg.values)
    assert "of the two layers" in describe(cfg.schema)
    with pytest.raises(UserError, match="did you mean widths"):
        command(model=bigram, width=3)
    with pytest.raises(UserError, match="n_embd=7 must be a multiple"):
        command(model="gpt2", n_embd=7)


def test_resuming_names_a_changed_field(tiny, bigram, capsys):
    train(cfg := tiny(model=bigram))
    again = dict(init_from="resume", out_dir=cfg.out_dir, max_iters=7)
    with pytest.raises(UserError, match=r"widths=\[8, 9\]"):
        train(command(**again, widths="8,9"))
    train(command(**again, shift=0))
    assert "shift=0.0" in capsys.readouterr().err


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


@pytest.mark.parametrize("line", ["super().__init__()", "return logits, loss"])
def test_a_users_own_error_keeps_its_traceback(tiny, bigram, line):
    train(cfg := tiny(model=bigram))
    bigram.write_text(BIGRAM.replace(line, "open('absent')"))
    with pytest.raises(OSError), plain_errors():
        nanokimi.load(cfg.out_dir)


def test_a_run_alone_never_makes_a_model_file_run(tiny, bigram, tmp_path, monkeypatch):
    train(cfg := tiny(model=bigram))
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
        write(tmp_path / name / "parts" / "act.py", f"def act(x): return {body}")
        edits = ["F.silu", "act", "import torch\n", "import torch\nfrom parts.act import act\n"]
        losses.append(train(tiny(f"{name}-run", model=edited_model(tmp_path / name, *edits))))
    assert losses[0]["val_loss"] != losses[1]["val_loss"]


MEAN = """class Mean(nn.Linear):
    def forward(self, x, turns, cache):
        return super().forward(x.cumsum(1) / torch.arange(1, x.size(1) + 1)[:, None])
class Block("""
IGNORES_THE_CACHE = ["class Block(", MEAN, "LatentAttention(config)", "Mean(16, 16)"]
WRONG_POSITIONS = ["torch.arange(n_cached, n_cached + ", "torch.arange(0, "]


@pytest.mark.parametrize("edits", [IGNORES_THE_CACHE, WRONG_POSITIONS])
def test_a_model_whose_cache_is_wrong_samples_without_it(fit, tmp_path, capsys, edits):
    trained = fit(model=edited_model(tmp_path, *edits), max_iters=20)
    assert trained.generate("12", 20, seed=0) == trained.generate("12", 20, seed=0, use_cache=False)
    assert capsys.readouterr().err.count("disagree") == 1
