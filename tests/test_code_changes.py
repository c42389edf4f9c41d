"""A run knows its code: it keeps a copy, and notices when today's gives other logits."""

import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    assert_same_weights,
    command,
    contents,
    edited_model,
    edited_optimizer,
    write,
)

import nanokimi
import sample
from nanokimi.errors import UserError
from train import train

RELU_SQUARED = ["F.silu(x @ gate.mT)", "F.relu(x @ gate.mT).square()"]
NEW_FIELD = ["    embed_std:", "    z_loss: float = 0.0\n    embed_std:"]


@pytest.fixture
def run(text, tmp_path):
    """A run of a copy of model.py, which edited_model() then writes over."""
    model = edited_model(tmp_path)
    train(command(**TINY, dataset=text, model=model, out_dir=tmp_path / "run", min_lr_fraction=1))
    return tmp_path / "run"


def resume(run, **changes):
    return train(command(init_from="resume", out_dir=run, **{"max_iters": 8} | changes))


def test_a_run_keeps_the_files_that_made_it(text, tmp_path):
    layers = write(tmp_path / "layers.py", "from torch.nn.functional import silu")
    edits = ["F.silu", "silu", "import torch\n", "import torch\nfrom layers import silu\n"]
    model, run = edited_model(tmp_path, *edits), tmp_path / "run"
    config = write(tmp_path / "short.py", "seed = 3")
    train(command(config, **TINY, dataset=text, model=model, optimizer="lion", out_dir=run))
    originals = {
        "mine.py": model,
        "layers.py": layers,
        "train.py": ROOT / "train.py",
        "optimizer.py": ROOT / "optimizer.py",
        "config/short.py": config,
        "config/optimizers/lion.py": ROOT / "config/optimizers/lion.py",
    }
    kept = {p.relative_to(run / "code").as_posix(): p.read_bytes() for p in run.rglob("*.py")}
    assert kept == {name: Path(path).read_bytes() for name, path in originals.items()}

    layers.write_text("from torch.nn.functional import relu as silu")
    with pytest.raises(UserError, match="code has changed"):
        resume(run)
    assert resume(run, model=run / "code" / "mine.py")["step"] == 8  # with its own layers.py


def test_the_copy_of_a_plug_in_built_on_kimi_uses_the_runs_own_model_py(tiny, tmp_path):
    thin = write(tmp_path / "thin.py", "from nanokimi import Kimi as Model, ModelConfig")
    train(tiny(model=thin))
    code = tmp_path / "run" / "code"
    model = nanokimi.load(code.parent, model=code / "thin.py").model
    assert inspect.getfile(type(model)) == str(code / "model.py")


def test_sampling_evaluating_and_fine_tuning_stop_until_it_is_accepted(run, text, tmp_path):
    edited_model(tmp_path, *RELU_SQUARED)
    tuning = dict(init_from=run, out_dir=tmp_path / "tuned", max_iters=1, block_size=8)
    for action in (
        lambda **more: sample.sample(sample.SampleSettings(str(run), max_new_tokens=3, **more)),
        lambda **more: nanokimi.load(run, **more).evaluate(text),
        lambda **more: train(command(**tuning, **more)),
    ):
        with pytest.raises(UserError, match="has changed.*code.mine.py.*--accept_code_change"):
            action()
        assert action(accept_code_change=True)


def test_resuming_stops_and_both_ways_on_work(run, tmp_path, capsys):
    unedited, accepting = (shutil.copytree(run, tmp_path / name) for name in "ab")
    resume(unedited)
    edited_model(tmp_path, *RELU_SQUARED)
    before = contents(run)
    with pytest.raises(UserError, match="code has changed.*--model=.*--accept_code_change"):
        resume(run)
    assert contents(run) == before

    resume(run, model=run / "code" / "mine.py")
    assert_same_weights(run, unedited)

    resume(accepting, accept_code_change=True)
    assert "relu" in (accepting / "code-2" / "mine.py").read_text()
    assert "relu" not in (accepting / "code" / "mine.py").read_text()
    capsys.readouterr()
    resume(accepting, max_iters=9)
    assert "changed" not in capsys.readouterr().err
    edited_model(tmp_path)  # the acceptance was for that one change
    with pytest.raises(UserError, match="code has changed.*code-2"):
        resume(accepting, max_iters=10)


@pytest.mark.parametrize("precision", [dict(dtype="bfloat16"), dict(master_weights=True)])
def test_a_refactoring_or_another_precision_raises_no_alarm(run, tmp_path, capsys, precision):
    resume(run, max_iters=7, **precision)
    silu = "(x @ gate.mT) / (1 + (-x @ gate.mT).exp())"
    edited_model(tmp_path, "F.silu(x @ gate.mT)", silu, "import torch\n", "import torch  # hello\n")
    resume(run, dtype="float32", master_weights=False)
    nanokimi.load(run)
    assert "changed" not in capsys.readouterr().err


def test_a_tie_between_experts_raises_no_alarm(tiny, tmp_path, capsys):
    """Here two experts always tie, and the edit breaks the tie the other way."""
    line = "chosen = (scores.detach() + self.router_bias)"
    tied = "chosen = (0 * scores + self.router_bias + torch.tensor([1, 0.5 {} 1e-7, 0.5, 0]))"
    cfg = tiny(model=edited_model(tmp_path, line, tied.format("+")), balance_rate=0)
    train(cfg)
    idx = torch.tensor([[1, 2, 3]])
    before = nanokimi.load(cfg.out_dir).model(idx)[0]
    edited_model(tmp_path, line, tied.format("-"))
    assert (nanokimi.load(cfg.out_dir).model(idx)[0] - before).abs().max() > 1e-2
    assert "changed" not in capsys.readouterr().err


def test_a_new_parameter_is_named_and_the_checkpoint_is_not_blamed(run, tmp_path):
    line = "self.norm = RMSNorm(config.n_embd)"
    edited_model(tmp_path, line, f"{line}; self.gain = nn.Parameter(torch.ones(1))")
    for action in (lambda: nanokimi.load(run), lambda: resume(run, accept_code_change=True)):
        with pytest.raises(UserError, match="only the model has gain.*--model=") as caught:
            action()
        assert "damaged" not in str(caught.value)


def test_a_setting_that_a_user_adds_may_change_and_one_that_is_gone_is_named(run, tmp_path, capsys):
    edited_model(tmp_path, *NEW_FIELD)
    resume(run, max_iters=7, z_loss=0.1)
    resume(run, z_loss=0.2)
    assert nanokimi.load(run).model.config.z_loss == 0.2
    edited_model(tmp_path)
    with pytest.raises(UserError, match="z_loss=0.2, which today's code has no setting for"):
        resume(run, max_iters=9)
    nanokimi.load(run)
    assert "z_loss=0.2" in capsys.readouterr().err
    assert resume(run, max_iters=9, accept_code_change=True)["step"] == 9


@pytest.mark.parametrize("line", ["alpha=-lr * scale", "rates = [-lr"])
def test_resuming_after_an_edit_to_the_optimizers_steps_stops(tiny, tmp_path, line):
    run, mine = tmp_path / "run", edited_optimizer(tmp_path)
    train(tiny(optimizer=mine))
    edited_optimizer(tmp_path, "import math", "import math  # only a comment")
    resume(run, optimizer=mine, max_iters=7, learning_rate=0.1)

    edited_optimizer(tmp_path, line, f"{line} * 1.1")
    with pytest.raises(UserError, match="optimizer's code has changed.*--accept_code") as caught:
        resume(run, optimizer=mine)
    copy = re.search(r"--optimizer=(\S+\.py)", str(caught.value))[1]
    assert resume(run, optimizer=copy)["step"] == 8
    assert resume(run, optimizer=mine, max_iters=9, accept_code_change=True)["step"] == 9


def test_a_run_of_muon_resumes_with_its_own_copy_of_optimizer_py(run):
    assert resume(run, optimizer=run / "code" / "optimizer.py")["step"] == 8
