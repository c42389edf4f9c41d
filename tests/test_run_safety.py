"""We delete only what we wrote, only once its replacement is sound, and never our input."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from conftest import TINY, command, contents, lines_of, weights_of

import nanokimi
import train as train_py
from nanokimi import files, plots
from nanokimi.errors import Diverged, Interrupted, UserError, shell_command
from nanokimi.run import Run, checkpoint, folder
from nanokimi.run.metrics import read_metrics
from train import train

links = pytest.mark.skipif(os.name != "posix", reason="needs links")


@pytest.fixture
def cfg(tiny):
    """The settings of a finished run."""
    train(tiny())
    return tiny()


def resume(cfg, **changes):
    return train(command(init_from="resume", out_dir=cfg.out_dir, quiet=True, **changes))


def steps(cfg):
    return sorted(folder.steps(Path(cfg.out_dir)))


def test_weights_that_have_just_diverged_are_not_saved(tiny):
    cfg = tiny(learning_rate=30, warmup_iters=200, max_iters=300, checkpoint_interval=1)
    with pytest.raises(Diverged, match="the updated weights.*last good checkpoint"):
        train(cfg)
    assert resume(cfg, learning_rate=1e-6, max_iters=steps(cfg)[-1] + 5)["val_loss"] < 9


def test_overwriting_keeps_the_old_run_until_the_new_one_has_saved(cfg, tmp_path, monkeypatch):
    before = contents(cfg.out_dir)
    source = shutil.copytree(cfg.out_dir, tmp_path / "source")
    (checkpoint.find(source).path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="damaged"):
        train(cfg.replace(overwrite=True, init_from=str(source)))
    base = shutil.copytree(cfg.out_dir, tmp_path / "base")
    for init_from in ("scratch", base):  # fine-tuning saves its step 0 first
        with pytest.raises(Diverged, match="still holds the earlier run"):
            train(cfg.replace(overwrite=True, learning_rate=1e9, init_from=init_from))
    monkeypatch.setattr(checkpoint, "save_file", lambda *_: open("/no/room", "w"))  # noqa: SIM115
    with pytest.raises(UserError, match="could not save"):
        train(cfg.replace(overwrite=True))
    assert contents(cfg.out_dir) == before


@pytest.mark.parametrize("learning_rate", [0.02, 100], ids=["saves", "diverges"])
def test_a_kill_at_any_moment_of_overwriting_leaves_one_whole_run(
    cfg, tmp_path, monkeypatch, learning_rate
):
    def held(run):
        found = contents(run).items()
        return {path.relative_to(run): x for path, x in found if "unfinished" not in str(path)}

    def copying(function):
        def wrapper(*arguments, **options):
            killed.append(shutil.copytree(run, tmp_path / f"killed-{len(killed)}"))
            return function(*arguments, **options)

        return wrapper

    run, killed = Path(cfg.out_dir), []
    old = held(run)
    with monkeypatch.context() as patch, suppress(Diverged):
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        train(cfg.replace(overwrite=True, seed=2, max_iters=1, learning_rate=learning_rate))

    seeds = [checkpoint.find(state).settings["seed"] for state in [*killed, run]]
    assert seeds == sorted(seeds, reverse=True) and len(killed) > 20
    assert seeds[-1] == (2 if learning_rate < 1 else 1337)
    assert all(held(state) == old for state, seed in zip(killed, seeds) if seed == 1337)
    for state in [state for state, seed in zip(killed, seeds) if seed == 2][::4]:
        assert resume(cfg.replace(out_dir=state))["step"] == 1
        assert held(state).keys() == held(run).keys()


def test_what_a_user_does_after_a_killed_overwrite_costs_nothing(cfg, tmp_path, monkeypatch):
    def kill(*_):
        shutil.copytree(cfg.out_dir, killed)
        raise Interrupted

    killed = tmp_path / "killed"
    log = lines_of(cfg)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Run, "record", kill)
        train(cfg.replace(overwrite=True, seed=2))
    (killed / "code" / "notes.txt").write_text("precious")
    (killed / ".overwritten-2024").write_text("precious")
    (aside,) = (killed / "checkpoints").iterdir()
    aside.rename(aside.with_name("step-000006"))
    assert nanokimi.load(killed).metrics == log
    resume(cfg.replace(out_dir=killed), max_iters=7)
    assert list(contents(killed).values()).count(b"precious") == 2


@links
def test_overwriting_never_deletes_what_it_reads(cfg, tmp_path):
    (tmp_path / "alias").symlink_to(Path(cfg.out_dir))
    before = contents(cfg.out_dir)
    for reads in (dict(model="alias/code/model.py"), dict(dataset="alias/code/train.py")):
        paths = {name: str(tmp_path / path) for name, path in reads.items()}
        with pytest.raises(UserError, match="would delete .*, which this run reads"):
            train(cfg.replace(overwrite=True, **paths))
    (tmp_path / "step").symlink_to(checkpoint.find(cfg.out_dir).path)
    with pytest.raises(UserError, match="init_from and out_dir are both"):
        train(cfg.replace(overwrite=True, init_from=str(tmp_path / "step")))
    assert contents(cfg.out_dir) == before


@pytest.mark.parametrize("name", ["step-1000", "step-100000"])
def test_another_programs_checkpoints_are_never_deleted(cfg, tiny, tmp_path, name):
    for run in (tmp_path / "theirs", tmp_path / "run"):
        (run / "checkpoints" / name).mkdir(parents=True)
        (run / "checkpoints" / name / "weights.bin").write_text("precious")
    with pytest.raises(UserError, match="not a run's"):
        train(tiny("theirs", overwrite=True))
    (tmp_path / "run" / "code" / "notes.txt").write_text("precious")
    (tmp_path / "run" / "code" / "model.py").write_text("precious")
    resume(cfg, max_iters=7)
    train(cfg.replace(overwrite=True))
    assert list(contents(tmp_path).values()).count(b"precious") == 4


@links
def test_a_linked_or_annotated_checkpoint_is_left_as_it_is(cfg, tmp_path):
    path = checkpoint.find(cfg.out_dir).path
    archive = Path(shutil.move(path, tmp_path / "archive"))
    path.symlink_to(archive)
    folder.draft_folder(Path(cfg.out_dir)).symlink_to(archive)
    before = contents(archive)
    resume(cfg, max_iters=8)
    (checkpoint.find(cfg.out_dir).path / "notes.txt").write_text("the one in the paper")
    resume(cfg, max_iters=10)
    assert contents(archive) == before and steps(cfg) == [6, 8, 10]
    with pytest.raises(UserError, match="will not delete"):
        train(cfg.replace(overwrite=True))


def test_the_last_step_is_saved_before_its_evaluation_which_ctrl_c_ends(cfg, tiny, monkeypatch):
    stopped = tiny("stopped")
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="all 6 steps are saved"):
        patch.setattr(train_py, "evaluate", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        train(stopped)
    assert steps(stopped) == [6]
    untimed = {"train_seconds": 0}
    assert resume(stopped) | untimed == lines_of(cfg)[-1] | untimed
    assert checkpoint.find(stopped.out_dir, "best").step == 6


def test_an_extended_run_remembers_its_new_settings_before_its_next_save(cfg, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "record", lambda *_: 1 / 0)
        resume(cfg, max_iters=9, grad_clip=0.5)
    assert resume(cfg)["step"] == 9
    assert checkpoint.find(cfg.out_dir).settings["grad_clip"] == 0.5


def test_a_torn_log_is_completed_and_a_users_lines_stay(cfg):
    log = Path(cfg.out_dir, "metrics.jsonl")
    whole = read_metrics(log.parent)
    log.write_text('{"note": "mine"}\n' + log.read_text()[:-20])
    assert resume(cfg) == whole[-1] and read_metrics(log.parent) == whole
    assert log.read_text().startswith('{"note": "mine"}\n')


@pytest.mark.parametrize("content", ["[" * 100_000, "[]", "{}", "", '{"init_from": 1}'], ids=len)
def test_a_damaged_config_json_costs_nothing(cfg, tiny, tmp_path, content):
    Path(cfg.out_dir, "config.json").write_text(content)
    assert resume(cfg, max_iters=7)["step"] == 7
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "config.json").write_text(content)
    with pytest.raises(UserError, match="not a run's"):
        train(tiny("theirs"))


def test_a_run_can_be_loaded_while_it_replaces_its_checkpoints(cfg, monkeypatch):
    def train_on_meanwhile(path):
        monkeypatch.setattr(checkpoint, "file_hash", files.file_hash)
        resume(cfg, max_iters=30)
        return files.file_hash(path)

    monkeypatch.setattr(checkpoint, "file_hash", train_on_meanwhile)
    loaded = nanokimi.load(cfg.out_dir).model.state_dict()
    torch.testing.assert_close(loaded, weights_of(cfg), rtol=0, atol=0)
    assert steps(cfg) == [30]


def test_fine_tuning_reads_the_same_text_in_the_same_way(tmp_path):
    records = [{"text": "SHOUT " * 9, "body": f"é {n} and {n + 1}"} for n in range(99)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / "r.jsonl").write_text("\n".join(lines), encoding="cp1252")
    reading = dict(dataset=tmp_path / "r.jsonl", text_field="body", encoding="cp1252")
    base = train(command(**TINY, **reading, out_dir=tmp_path / "base"))
    same = command(init_from=tmp_path / "base", max_iters=0, out_dir=tmp_path / "same", quiet=True)
    assert train(same)["val_loss"] == pytest.approx(base["val_loss"])
    assert command(init_from=tmp_path / "base", dataset="other.jsonl").text_field == "text"


def test_a_folder_whose_name_is_not_utf8_is_refused_before_training(tiny, tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        train(tiny("caf\udce9"))
    assert not list(tmp_path.glob("caf*"))


def test_folders_that_windows_will_not_rename_lose_nothing(cfg, monkeypatch):
    def refusing(rename):
        def renamed(source, target):
            if Path(source).is_dir():
                raise PermissionError(13, "Access is denied")
            return rename(source, target)

        return renamed

    with monkeypatch.context() as patch:
        patch.setattr(files, "RENAME_WAITS", (0,))
        patch.setattr(os, "replace", refusing(os.replace))
        patch.setattr(os, "rename", refusing(os.rename))
        assert resume(cfg, max_iters=20)["step"] == 20
    assert steps(cfg) == [6, 20] and weights_of(cfg)
    resume(cfg, max_iters=30)
    assert steps(cfg) == [30]


def test_commands_are_quoted_for_cmd_exe(monkeypatch):
    words = ["python", r"C:\code\train.py", r"--out_dir=out\my run"]
    assert shell_command(words[::2]) == r"python '--out_dir=out\my run'"
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command(words) == r'python C:\code\train.py "--out_dir=out\my run"'


def test_a_notebooks_plotting_back_end_is_not_asked_for(monkeypatch):
    def importing(name, *arguments, real=__import__):
        if name == "matplotlib.figure":
            backends.append(os.environ.get("MPLBACKEND"))
        return real(name, *arguments)

    backends = []
    monkeypatch.setenv("MPLBACKEND", "module://absent")
    with monkeypatch.context() as patch:
        patch.setattr("builtins.__import__", importing)
        plots.new_figure((1, 1))
    assert backends[0] is None and os.environ["MPLBACKEND"] == "module://absent"
