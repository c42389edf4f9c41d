"""Never lose a run: stopping, killing, full disks, damage, overwriting and old formats."""

import errno
import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count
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
    each_step,
    flags,
    forkserver,
    lines_of,
    script_here,
    stop,
    weights_of,
    write,
)
from filelock import FileLock

import nanokimi
import sample
from nanokimi import files
from nanokimi.errors import Diverged, Interrupted, UserError, shell_command
from nanokimi.run import checkpoint, folder, report
from nanokimi.run.run import Run
from nanokimi.run.signals import stop_signals
from train import train

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or links")


@pytest.fixture
def cfg(tiny):
    """The settings of a finished run."""
    train(tiny())
    return tiny()


def resume(cfg, **changes):
    return train(command(init_from="resume", out_dir=cfg.out_dir, quiet=True, **changes))


def steps(cfg):
    return sorted(folder.steps(Path(cfg.out_dir)))


def test_a_stopped_run_resumes_bit_for_bit(tiny):
    cfg = tiny(dropout=0.2, log_interval=2, eval_interval=2, dtype="float16")
    assert_resumes_exactly(cfg, number=stop_signals()[-1])


@posix
def test_sigterm_prints_a_command_that_resumes(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with (
        each_step(lambda *_: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(SystemExit) as end,
    ):
        script_here("train.py", *flags(**TINY, dataset=text))
    assert end.value.code == 130 and checkpoint.find("").step == 1
    python, *words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    script_here(*words)
    assert (python, checkpoint.find("").step) == ("python", 6)


def train_until_killed(cfg, in_save, n_calls):
    """Die without any cleaning up, after so many steps or flushes of a save."""
    owner, name = (checkpoint, "flush") if in_save else (Run, "record")
    original, calls = getattr(owner, name), count(1)

    def dying(first, *rest):
        if (not in_save or "checkpoints" in first.parts) and next(calls) == n_calls:
            signal.raise_signal(signal.SIGKILL)
        return original(first, *rest)

    setattr(owner, name, dying)
    train(cfg)


@posix
def test_kills_during_steps_and_saves_change_nothing(tiny):
    shared = dict(dropout=0.1, log_interval=1, eval_interval=3, checkpoint_interval=2, max_iters=10)
    straight, killed = tiny("straight", **shared), tiny("killed", **shared)
    for number, (in_save, n_calls) in enumerate([(True, 1), (False, 3), (True, 2)]):
        cfg = killed.replace(init_from="resume") if number else killed
        child = forkserver().Process(target=train_until_killed, args=(cfg, in_save, n_calls))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert folder.draft_folder(Path(killed.out_dir)).exists() == in_save
    train(straight)
    train(killed.replace(init_from="resume"))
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
    scores = ({"val_loss": loss, "val_bpb": 0.0} for loss in [3.0, 1.0, 2.0, 2.5, 2.6, 2.7])
    monkeypatch.setattr("train.evaluate", lambda *_, **__: next(scores))
    train(cfg := tiny(eval_interval=1, checkpoint_interval=1))
    assert steps(cfg) == [2, 6] and checkpoint.find(cfg.out_dir, "best").step == 2


def test_a_closed_pipe_saves_the_run(tiny, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr(report.Progress, "show", closed)
    with pytest.raises(Interrupted, match="saved step 2"):
        train(tiny())


def test_without_out_dir_runs_get_new_folders_and_the_newest_is_found(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run under out/"):
        checkpoint.find("")
    train(tiny(out_dir="", max_iters=1))
    train(tiny(out_dir="", max_iters=2))
    train(tiny(out_dir="out/comparison/runs/a", max_iters=3))
    write("out/exported/config.json", '{"model_type": "deepseek_v3"}')
    assert checkpoint.find("").step == 2
    train(command(init_from="resume", max_iters=4))
    assert sorted(checkpoint.find(run).step for run in Path("out").glob("2*")) == [1, 4]


def test_a_changed_setting_is_honoured_or_refused_by_name(cfg):
    again = cfg.replace(init_from="resume")
    assert lines_of(cfg)[-1] == train(again)  # a finished run stays as it is
    for name, value in dict(n_layer=3, seed=5, tokenizer="byte", momentum=0.1, max_iters=2).items():
        with pytest.raises(UserError, match=f"{name}={value}"):
            train(again.replace(**{name: value}))
    before = weights_of(cfg)["head.weight"]
    assert train(again.replace(max_iters=8, learning_rate=0, adamw_learning_rate=0))["step"] == 8
    assert torch.equal(weights_of(cfg)["head.weight"], before)


def test_the_text_may_move_but_not_change(cfg, text):
    moved = text.rename(text.with_name("moved.txt"))
    assert sample.load(cfg.out_dir)[1].encode("1")
    again = cfg.replace(init_from="resume", dataset=str(moved), max_iters=7)
    assert train(again)["step"] == 7
    moved.write_text(moved.read_text().replace("17 ", "71 "))
    with pytest.raises(UserError, match="moved.txt is not the one"):
        train(again.replace(max_iters=8))


def test_fine_tuning_keeps_the_tokenizer_and_the_base_and_outlives_an_early_crash(cfg, tmp_path):
    before, other = contents(cfg.out_dir), write(tmp_path / "other.txt", "1 is 1.\n" * 100)
    tuning = dict(init_from=cfg.out_dir, dataset=other, max_iters=3, block_size=8, batch_size=4)
    straight, stopped = (command(**tuning, out_dir=tmp_path / name) for name in "ab")
    train(straight)
    assert checkpoint.find(straight.out_dir).tokenizer == checkpoint.find(cfg.out_dir).tokenizer
    with each_step(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train(stopped)
    resume(stopped)
    assert_same_run(straight, stopped)
    assert contents(cfg.out_dir) == before


def test_a_runs_folder_alone_never_makes_a_plug_in_run(tiny):
    cfg = tiny(optimizer="config/optimizers/lion.py")
    assert "--optimizer=config/optimizers/lion.py" in stop(cfg, 2)
    with pytest.raises(UserError, match="if you trust it"):
        command(init_from="resume", out_dir=cfg.out_dir)
    named = command(init_from="resume", out_dir=cfg.out_dir, optimizer=cfg.optimizer)
    assert train(named)["step"] == 6


def test_any_damage_is_named(cfg):
    for path in list(checkpoint.find(cfg.out_dir).path.iterdir()):
        whole = path.read_bytes()
        flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        for damaged in [whole[: len(whole) // 2], flipped, b"", b"[]", None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(UserError, match="step-000006 is damaged"):
                train(cfg.replace(init_from="resume", max_iters=7))
        path.write_bytes(whole)


def test_a_newer_format_is_named(cfg):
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


def test_weights_that_have_just_diverged_are_not_saved(tiny):
    cfg = tiny(learning_rate=30, warmup_iters=200, max_iters=300, checkpoint_interval=1)
    with pytest.raises(Diverged, match="the updated weights.*last good checkpoint"):
        train(cfg)
    assert resume(cfg, learning_rate=1e-6, max_iters=steps(cfg)[-1] + 5)["val_loss"] < 9


def test_the_last_step_is_saved_before_its_evaluation_which_ctrl_c_ends(cfg, tiny, monkeypatch):
    stopped = tiny("stopped")
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="all 6 steps are saved"):
        patch.setattr("train.evaluate", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        train(stopped)
    assert steps(stopped) == [6]
    untimed = {"train_seconds": 0}
    assert resume(stopped) | untimed == lines_of(cfg)[-1] | untimed
    assert checkpoint.find(stopped.out_dir, "best").step == 6


def test_a_torn_log_is_completed_and_a_users_lines_stay(cfg):
    log = Path(cfg.out_dir, "metrics.jsonl")
    whole = lines_of(cfg)
    log.write_text('{"note": "mine"}\n' + log.read_text()[:-20])
    assert resume(cfg) == whole[-1] and lines_of(cfg) == whole
    assert log.read_text().startswith('{"note": "mine"}\n')


@pytest.mark.parametrize("content", ["[" * 100_000, '{"init_from": 1}'], ids=len)
def test_a_damaged_config_json_costs_nothing(cfg, content):
    Path(cfg.out_dir, "config.json").write_text(content)
    assert resume(cfg, max_iters=7)["step"] == 7


def test_a_run_can_be_loaded_while_it_replaces_its_checkpoints(cfg, monkeypatch):
    def train_on_meanwhile(path):
        monkeypatch.setattr(checkpoint, "file_hash", files.file_hash)
        resume(cfg, max_iters=12)
        return files.file_hash(path)

    monkeypatch.setattr(checkpoint, "file_hash", train_on_meanwhile)
    loaded = nanokimi.load(cfg.out_dir).model.state_dict()
    torch.testing.assert_close(loaded, weights_of(cfg), rtol=0, atol=0)
    assert steps(cfg) == [12]


def test_loading_gives_up_on_a_run_that_always_saves_first(cfg, monkeypatch):
    def replaced(_):
        raise checkpoint.Replaced

    monkeypatch.setattr(checkpoint.Checkpoint, "weights", replaced)
    with pytest.raises(UserError, match="raise its checkpoint_interval"):
        nanokimi.load(cfg.out_dir)


def test_fine_tuning_starts_from_the_same_weights_on_the_text_read_the_same_way(tmp_path):
    records = [{"text": "SHOUT " * 9, "body": f"é {n} and {n + 1}"} for n in range(99)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / "r.jsonl").write_text("\n".join(lines), encoding="cp1252")
    reading = dict(dataset=tmp_path / "r.jsonl", text_field="body", encoding="cp1252")
    base = train(command(**TINY, **reading, out_dir=tmp_path / "base"))
    same = command(init_from=tmp_path / "base", max_iters=0, out_dir=tmp_path / "same", quiet=True)
    assert train(same)["val_loss"] == pytest.approx(base["val_loss"])
    assert command(init_from=tmp_path / "base", dataset="other.jsonl").text_field == "text"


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


# We delete only what we wrote, only once its replacement is sound, and never our input.


def test_nothing_is_overwritten_unless_asked_for(cfg):
    notes = write(Path(cfg.out_dir, "notes.txt"), "mine")
    before = contents(cfg.out_dir)
    with pytest.raises(UserError, match="init_from=resume.*--overwrite"):
        train(cfg)
    with pytest.raises(UserError, match="too short"):
        train(cfg.replace(overwrite=True, block_size=50_000))
    assert contents(cfg.out_dir) == before
    with FileLock(Path(cfg.out_dir, ".lock")), pytest.raises(UserError, match="another process"):
        train(cfg.replace(overwrite=True))
    train(cfg.replace(overwrite=True, max_iters=2))
    assert steps(cfg) == [2] and notes.read_text() == "mine"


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
    for state in [state for state, seed in zip(killed, seeds) if seed == 2][::6]:
        assert resume(cfg.replace(out_dir=state))["step"] == 1
        assert held(state).keys() == held(run).keys()


@posix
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


@pytest.mark.parametrize("name", ["config.json", "checkpoints/step-100000/weights.bin"])
def test_another_programs_folder_is_left_alone(tiny, tmp_path, name):
    theirs = write(tmp_path / "run" / name, '{"theirs": 1}')
    for changes in ({}, dict(overwrite=True), dict(init_from="resume")):
        with pytest.raises(UserError, match="not a run's|no run to resume"):
            train(tiny(**changes))
    assert contents(tmp_path / "run") == {theirs: b'{"theirs": 1}'}


def test_a_users_files_in_a_run_outlive_resuming_and_overwriting(cfg):
    for name in ("checkpoints/step-100000/weights.bin", "code/model.py", "inspect.html"):
        write(Path(cfg.out_dir, name), "precious")
    resume(cfg, max_iters=7)
    train(cfg.replace(overwrite=True))
    assert list(contents(cfg.out_dir).values()).count(b"precious") == 3


def test_the_newest_run_is_found_after_a_killed_overwrite(cfg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    killed = shutil.copytree(cfg.out_dir, "out/killed")
    Path(killed, "config.json").rename(Path(killed, ".overwritten-config.json"))  # its first move
    assert checkpoint.find("").step == 6


def test_overwriting_leaves_no_page_of_the_old_run(fit):
    page = Path("run/inspect.html")
    fit(out_dir="run").inspect(to=page)
    assert page.exists()
    fit(out_dir="run", overwrite=True)
    assert not page.exists()


def test_what_a_user_adds_after_a_killed_overwrite_is_kept(cfg, tmp_path):
    killed, log = tmp_path / "killed", lines_of(cfg)
    with each_step(lambda *_: shutil.copytree(cfg.out_dir, killed)):
        train(cfg.replace(overwrite=True, seed=2, max_iters=1))
    for name in ("code/notes.txt", ".overwritten-2024"):
        write(killed / name, "precious")
    (aside,) = (killed / "checkpoints").iterdir()
    aside.rename(aside.with_name("step-000006"))
    assert nanokimi.load(killed).metrics == log
    assert list(contents(killed).values()).count(b"precious") == 2


@posix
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
