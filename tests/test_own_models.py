"""A user's model, however it is written or edited, is saved as it trained. So is a call of fit."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, command, weights_of, write

import nanokimi
from nanokimi.errors import UserError
from nanokimi.run import folder
from train import train

BIGRAM = """
from dataclasses import dataclass, field
import numpy, random, torch, torch.nn.functional as F
from torch import nn

@dataclass
class ModelConfig:
    vocab_size: int
    width: int = 12
    # CONFIG

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.hidden = nn.Linear(config.width, config.width)
        self.head = nn.Linear(config.width, config.vocab_size)
        self.act = lambda x: x / config.width  # so that it cannot be copied, only built
        # INIT

    def forward(self, idx, targets=None):
        x = self.act(self.hidden(self.embed(idx)))
        # FORWARD
        logits = self.head(x)
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets)

    def after_step(self, qk_clip, balance_rate):
        # STEP
        pass
"""
SHORT = dict(tokenizer="char", block_size=8, batch_size=2, max_iters=3, quiet=True, device="cpu")


@pytest.fixture
def fit(text, tmp_path, monkeypatch):
    """fit(INIT="...", name=value): train mine.py with these lines put in, and these settings."""
    monkeypatch.chdir(tmp_path)

    def run(**values):
        source = BIGRAM
        for place in [name for name in values if name.isupper()]:
            source = source.replace(f"# {place}", values.pop(place))
        Path("mine.py").write_text(source)
        return nanokimi.fit(**SHORT | dict(dataset=text.name, model="mine.py") | values)

    return run


def resume(trained, max_iters=5):
    return nanokimi.fit(init_from="resume", out_dir=trained.folder, max_iters=max_iters, quiet=True)


def test_files_may_be_edited_while_they_train(fit, capsys):
    Path("data.py").write_text("gain = 2")  # the user's own, though ours has that name too
    step = "open('mine.py', 'w').close(); __import__('pathlib').Path('data.py').unlink(True)"
    trained = fit(FORWARD="from data import gain; x = x * gain", STEP=step)
    code = trained.folder / "code"
    assert (code / "data.py").read_text() == "gain = 2" and step in (code / "mine.py").read_text()
    copy = nanokimi.load(trained.folder, model=code / "mine.py")
    assert copy.generate("1", 5, seed=0) == trained.generate("1", 5, seed=0)
    assert not capsys.readouterr().err


def test_an_edited_module_elsewhere_is_run_again(fit, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write("models/far.py", "import gains\n" + BIGRAM.replace("# FORWARD", "x = x * gains.a"))
    losses = set()
    for gain in (1, 50):
        Path("gains.py").write_text(f"a = {gain}")
        losses.add(fit(model="models/far.py").metrics[-1]["val_loss"])
    assert len(losses) == 2


def test_post_init_is_applied_once(fit):
    trained = fit(CONFIG="def __post_init__(self): self.width = 2 * self.width // 3")
    assert trained.model.embed.embedding_dim == resume(trained).model.embed.embedding_dim == 8


def test_settings_come_back_equal_or_are_refused_by_name(fit):
    config = """pairs: tuple = ((1, 2), [3])
    spans: list = field(default_factory=list)
    by_layer: dict = field(default_factory=dict)
    extra: object = None
    precision: torch.dtype = torch.float32
    top_k: int = -1"""
    given = dict(spans=[(0, 4)], by_layer={0: (1,)})
    trained = fit(CONFIG=config, **given)
    for model in (trained.model, resume(trained).model):
        assert vars(model.config).items() >= (given | dict(pairs=((1, 2), [3]), top_k=-1)).items()
    with pytest.raises(UserError, match="extra=.1. cannot be stored"):
        fit(CONFIG=config, extra={1})
    assert len(list(Path("out").iterdir())) == 1


def test_metrics_may_be_nested_and_never_replace_the_runs_own(fit, capsys):
    odd = "{'a': {0: torch.ones(2), 'b': (numpy.float32(2), torch.nan)}, 'c': object()}"
    last = fit(STEP=f"return dict(loss=0.5, step=0.5, val_loss=0.5) | {odd}").metrics[-1]
    assert last["a"] == {"0": [1, 1], "b": [2, None]} and last["c"] is None
    assert last["step"] == 3 and last["loss"] > 1 and last["model_loss"] == 0.5
    told = capsys.readouterr().err
    assert told.count("model_loss") == 1 and "metric c" in told
    with pytest.raises(UserError, match="must return a dict"):
        fit(STEP="return 0.5")


def test_unsaved_random_values_repeat_or_are_refused(fit, capsys):
    mix = "self.register_buffer('mix', torch.tensor({}).float(), persistent=False)"
    drawn = mix.format("numpy.random.randn(12) + random.random()")
    trained = fit(INIT=drawn, FORWARD="x = x * self.mix")
    assert torch.equal(resume(trained).model.mix, trained.model.mix)
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="persistent buffer"):
        fit(INIT=mix.format("numpy.random.default_rng().random(12)"), FORWARD="x = x * self.mix")


def test_a_lazy_layer_trains_and_resumes(fit):
    trained = fit(INIT="self.hidden = nn.LazyLinear(12)")
    assert not torch.equal(resume(trained).model.hidden.weight, trained.model.hidden.weight)


@pytest.mark.parametrize(
    "changes, told",
    [
        (dict(n_layer=3), "New: blocks.2. Dropped: nothing"),
        (dict(n_head=3), "New: blocks.0.attn.q_up, "),
    ],
)
def test_fine_tuning_loads_what_fits_and_lists_the_rest(changes, told, tiny, tmp_path, capsys):
    train(base := tiny())
    values = dict(init_from=base.out_dir, out_dir=tmp_path / "tuned", max_iters=0, quiet=True)
    train(command(**values, **changes))
    before, after = weights_of(base), weights_of(tmp_path / "tuned")
    shared = [name for name in before if name in after and before[name].shape == after[name].shape]
    assert "embed.weight" in shared and all(torch.equal(before[n], after[n]) for n in shared)
    err = capsys.readouterr().err
    assert told in err and "code has changed" not in err


def test_fine_tuning_a_model_with_nothing_in_common_is_refused(fit, tiny):
    train(base := tiny())
    with pytest.raises(UserError, match="no matrix"):
        fit(init_from=base.out_dir)


def test_fit_and_a_seeded_sample_leave_the_callers_random_numbers(fit):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    fit(INIT="numpy.random.rand(), random.random()").generate("1", 3, seed=1)
    assert states() == before


def test_fit_gives_one_result_in_threads_and_in_any_mode(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folder.time, "strftime", lambda _: "one-second")

    def loss(_=None):
        return nanokimi.fit(**TINY, dataset=text, dropout=0.5).metrics[-1]["val_loss"]

    alone = loss()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(loss, range(2))) == [alone, alone]
    with torch.inference_mode(), torch.autocast("cpu"):
        assert loss() == alone
    assert len(list(Path("out").iterdir())) == 4
    with torch.device("meta"), pytest.raises(UserError, match="default dtype and device"):
        loss()


def test_a_run_finds_its_text_from_another_folder(fit, tmp_path, monkeypatch):
    trained = fit(out_dir=tmp_path / "run")
    assert resume(trained, max_iters=4).settings["dataset"] == "text.txt"
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    Path("text.txt").write_text("another text of the same name")
    assert resume(trained).settings["dataset"] == str(tmp_path / "text.txt")
