"""Never lose a run: stopping, killing, full disks, damage, and old formats."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    assert_resumes_exactly,
    assert_same_run,
    command,
    contents,
    flags,
    forkserver,
    script_here,
    stop,
    weights_of,
)
from filelock import FileLock

import sample
from nanokimi.errors import Interrupted, UserError
from nanokimi.export import ExportSettings, export
from nanokimi.run import checkpoint, report
from nanokimi.run.run import Run
from nanokimi.run.signals import stop_signals
from train import train

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.mark.parametrize(
    "number, dtype", [(signal.SIGINT, "auto"), (stop_signals()[-1], "float16")]
)
def test_a_stopped_run_resumes_bit_for_bit(tiny, number, dtype):
    cfg = tiny(dropout=0.2, log_interval=2, eval_interval=2, dtype=dtype)
    assert_resumes_exactly(cfg, number=number)


@posix
def test_sigterm_prints_a_command_that_resumes(text, tmp_path, monkeypatch):
    arguments = flags(**TINY | dict(dataset=text, max_iters=10**6, quiet=False))
    process = subprocess.Popen(
        [sys.executable, ROOT / "train.py", *arguments],
        cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip
    next(line for line in process.stdout if line.startswith("step 1:"))
    process.send_signal(signal.SIGTERM)
    error = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in error
    (run,) = (tmp_path / "out").iterdir()
    end = checkpoint.find(run).step + 2
    python, path, *resume = error.splitlines()[-1].split()
    monkeypatch.chdir(tmp_path)
    script_here(path, *resume, f"--max_iters={end}")
    assert (python, checkpoint.find(run).step) == ("python", end)


def train_until_killed(cfg, signal_file, in_save):
    """Tell the parent when training, or a save, is under way."""
    torch.set_num_threads(1)
    owner, name = (checkpoint, "flush") if in_save else (Run, "record")
    original = getattr(owner, name)

    def announcing(first, *rest):
        if not in_save or "checkpoints" in first.parts:
            signal_file.touch()
        return original(first, *rest)

    setattr(owner, name, announcing)
    train(cfg)


@posix
def test_thirty_sigkills_change_nothing(tiny, tmp_path):
    shared = dict(dropout=0.1, log_interval=1, eval_interval=7, checkpoint_interval=2)
    shared |= dict(max_iters=240, eval_tokens=64)
    straight, killed = tiny("straight", **shared), tiny("killed", **shared)
    rng, torn_saves = random.Random(0), 0
    for kill in range(30):
        cfg, ready = killed.replace(init_from="resume") if kill else killed, tmp_path / f"{kill}"
        child = forkserver().Process(target=train_until_killed, args=(cfg, ready, kill % 2))
        child.start()
        while child.is_alive() and not ready.exists():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.004 if kill % 2 else 0.06))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        torn_saves += Path(killed.out_dir, "checkpoints", "unfinished").exists()
    assert torn_saves
    train(straight), train(killed.replace(init_from="resume"))
    assert_same_run(straight, killed)


def test_a_full_disk_leaves_a_whole_checkpoint(tiny, monkeypatch):
    shared = dict(checkpoint_interval=2, log_interval=1)
    straight, starved = tiny("straight", **shared), tiny("starved", **shared)
    train(straight)
    save_file = checkpoint.save_file

    def until_full(tensors, path):
        if checkpoint.steps(Path(starved.out_dir)):
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(checkpoint, "save_file", until_full)
        train(starved)
    assert checkpoint.find(starved.out_dir).step == 2
    with Path(starved.out_dir, "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tok')
    train(starved.replace(init_from="resume"))
    assert_same_run(straight, starved)


def test_the_latest_and_the_best_are_kept(tiny, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 2.5, 2.6, 2.7])
    monkeypatch.setattr(
        "train.evaluate", lambda *_, **__: {"val_loss": next(losses), "val_bpb": 0.0}
    )
    cfg = tiny(eval_interval=1, checkpoint_interval=1)
    train(cfg)
    assert sorted(checkpoint.steps(Path(cfg.out_dir))) == [2, 6]
    best = checkpoint.find(cfg.out_dir, "best")
    assert best.step == checkpoint.find(best.path).step == 2


def test_another_programs_folder_is_left_alone(tiny, tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "checkpoints" / "mine.pt").write_text("precious")
    (tmp_path / "run" / "config.json").write_text('{"theirs": 1}')
    before = contents(tmp_path / "run")
    for changes in ({}, dict(overwrite=True), dict(init_from="resume")):
        with pytest.raises(UserError, match="not a run's|no run to resume"):
            train(tiny(**changes))
    assert contents(tmp_path / "run") == before


def test_a_closed_pipe_saves_the_run(tiny, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr(report.Progress, "show", closed)
    with pytest.raises(Interrupted, match="saved step 2"):
        train(tiny())


def test_nothing_is_overwritten_unless_asked_for(tiny):
    cfg = tiny()
    train(cfg)
    notes = Path(cfg.out_dir, "notes.txt")
    notes.write_text("mine")
    before = contents(cfg.out_dir)
    with pytest.raises(UserError, match="init_from=resume.*--overwrite"):
        train(cfg)
    with pytest.raises(UserError, match="too short"):
        train(cfg.replace(overwrite=True, block_size=50_000))
    with pytest.raises(UserError, match="init_from and out_dir are both"):
        train(cfg.replace(overwrite=True, init_from=cfg.out_dir))
    assert contents(cfg.out_dir) == before
    with FileLock(Path(cfg.out_dir, ".lock")), pytest.raises(UserError, match="another process"):
        train(cfg.replace(overwrite=True))
    train(cfg.replace(overwrite=True, max_iters=2))
    assert list(checkpoint.steps(Path(cfg.out_dir))) == [2] and notes.read_text() == "mine"


def test_without_out_dir_runs_get_new_folders_and_the_newest_is_found(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run under out/"):
        checkpoint.find("")
    train(tiny(out_dir="", max_iters=1)), train(tiny(out_dir="", max_iters=2))
    train(tiny(out_dir="out/comparison/runs/a", max_iters=3))
    export(ExportSettings(to="out/exported"))  # which has a config.json too
    assert checkpoint.find("").step == 2
    train(command(init_from="resume", max_iters=4))
    assert sorted(checkpoint.find(run).step for run in Path("out").glob("2*")) == [1, 4]


def test_a_changed_setting_is_honoured_or_refused_by_name(tiny):
    cfg = tiny()
    first = train(cfg)
    again = cfg.replace(init_from="resume")
    assert train(again) == first  # a finished run stays as it is
    for name, value in dict(n_layer=3, seed=5, tokenizer="byte", momentum=0.1, max_iters=2).items():
        with pytest.raises(UserError, match=f"{name}={value}"):
            train(again.replace(**{name: value}))
    before = weights_of(cfg)["head.weight"]
    assert train(again.replace(max_iters=8, learning_rate=0, adamw_learning_rate=0))["step"] == 8
    assert torch.equal(weights_of(cfg)["head.weight"], before)


def test_the_text_may_move_but_not_change(tiny, text):
    cfg = tiny()
    train(cfg)
    moved = text.rename(text.with_name("moved.txt"))
    assert sample.load(cfg.out_dir)[1].encode("1")
    again = cfg.replace(init_from="resume", dataset=str(moved), max_iters=7)
    assert train(again)["step"] == 7
    moved.write_text(moved.read_text().replace("17 ", "71 "))
    with pytest.raises(UserError, match="moved.txt is not the one"):
        train(again.replace(max_iters=8))


def test_fine_tuning_starts_from_the_weights_and_the_tokenizer(tiny, tmp_path, monkeypatch):
    base = tiny("base", max_iters=30)
    trained = train(base)
    before, other = contents(base.out_dir), tmp_path / "other.txt"
    other.write_text("1 is 1.\n" * 100)

    def tuning(name, **more):
        return command(init_from=base.out_dir, out_dir=tmp_path / name, batch_size=4, **more)

    assert train(tuning("same", max_iters=0))["val_loss"] == pytest.approx(trained["val_loss"])
    shorter = dict(dataset=other, max_iters=3, block_size=8, log_interval=1)
    straight, stopped = tuning("straight", **shorter), tuning("stopped", **shorter)
    train(straight)
    assert checkpoint.find(straight.out_dir).tokenizer == checkpoint.find(base.out_dir).tokenizer
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "finish", lambda *_: 1 / 0)  # a crash before the first save
        train(stopped)
    train(command(init_from="resume", out_dir=stopped.out_dir))
    assert_same_run(straight, stopped)
    with pytest.raises(UserError, match="n_embd=32"):
        train(tuning("wider", n_embd=32))
    assert contents(base.out_dir) == before


def test_a_runs_folder_alone_never_makes_a_plug_in_run(tiny):
    cfg = tiny(optimizer="config/optimizers/lion.py")
    assert "--optimizer=config/optimizers/lion.py" in stop(cfg, 2)
    with pytest.raises(UserError, match="if you trust it"):
        command(init_from="resume", out_dir=cfg.out_dir)
    named = command(init_from="resume", out_dir=cfg.out_dir, optimizer=cfg.optimizer)
    assert train(named)["step"] == 6


def test_any_damage_is_named(tiny):
    cfg = tiny()
    train(cfg)
    for path in list(checkpoint.find(cfg.out_dir).path.iterdir()):
        whole = path.read_bytes()
        flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        for damaged in [whole[: len(whole) // 2], flipped, b"", b"[]", None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(UserError, match="step-000006 is damaged"):
                train(cfg.replace(init_from="resume", max_iters=7))
        path.write_bytes(whole)


def test_a_newer_format_is_named(tiny):
    cfg = tiny()
    train(cfg)
    (checkpoint.find(cfg.out_dir).path / "checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99, newer"):
        sample.load(cfg.out_dir)


def test_a_run_of_format_1_opens_whole(tmp_path, text):
    """The committed run is never regenerated: every later version has to open it as it is."""
    run = shutil.copytree(ROOT / "tests" / "format1", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    model, tokenizer = sample.load(str(run))
    logits = model(torch.tensor([tokenizer.encode(expected["prompt"])]))[0][0, -1]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    result = train(command(init_from="resume", out_dir=run, dataset=text))
    assert result["val_loss"] == pytest.approx(expected["final_val_loss"], abs=1e-3)
