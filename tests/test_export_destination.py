"""Export replaces nothing, leaves nothing when it fails, and can be run again after a kill."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from exported import SMALL, random_model, save

from data import tokenizer as tokenizers
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, command, destination, export


@pytest.fixture
def run(tmp_path):
    tokenizer = tokenizers.byte_tokenizer()
    return save(tmp_path / "run", random_model(tokenizer, **SMALL), tokenizer)


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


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
    monkeypatch.setattr(command, "save_file", fail)
    with pytest.raises(UserError if isinstance(error, OSError) else KeyboardInterrupt):
        export(ExportSettings(run, to=str(tmp_path / to)))
    assert set(tmp_path.rglob("*")) == before


TAKEN = ["file", "file/under", "file/m.gguf", "m.gguf", "to.gguf", "full", "."]


@pytest.mark.parametrize("to", [*TAKEN, "", "  ", "x" * 300, "caf\udce9"], ids=ascii)
def test_a_bad_destination_is_refused_before_the_run_is_read(to, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("full").mkdir()
    for name in ("file", "m.gguf", "full/.hidden"):
        Path(name).write_text("mine")
    Path("to.gguf").symlink_to("file")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="--to"):
        export(ExportSettings("nowhere", to=to))
    assert contents(tmp_path) == before


def test_nothing_is_written_among_the_checkpoints(run, tmp_path):
    step = tmp_path / "run/checkpoints/step-000001"
    (tmp_path / "link").symlink_to(step.parent)
    before = contents(tmp_path)
    for out_dir, to in [
        (run, tmp_path / "link/step-000002"),
        (run, tmp_path / "link/unfinished"),
        (run, step / "m.gguf"),
        (step, step / "hf"),
        (step, tmp_path / "link/step-000002"),
    ]:
        with pytest.raises(UserError, match="checkpoints: choose a --to"):
            export(ExportSettings(str(out_dir), to=str(to)))
    assert contents(tmp_path) == before
    export(ExportSettings(run, to=str(tmp_path / "run/hf")))  # beside them is fine


def states_on_the_way(run, home, to, monkeypatch):
    """Copies of `home` as a kill would leave it: before and after each flush and each move."""
    states = []

    def copying(function):
        def wrapper(*arguments):
            states.append(shutil.copytree(home, home.parent / f"killed-{len(states)}"))
            function(*arguments)
            states.append(shutil.copytree(home, home.parent / f"killed-{len(states)}"))

        return wrapper

    home.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying(os.fsync))
        patch.setattr(os, "replace", copying(os.replace))
        export(ExportSettings(run, to=str(home / to)))
    return states


@pytest.mark.parametrize("to", ["hf", "m.gguf"])
def test_a_killed_export_can_be_run_again(to, run, tmp_path, monkeypatch):
    states = states_on_the_way(run, tmp_path / "whole", to, monkeypatch)
    assert len(states) >= 4
    for state in states:
        if (state / to).exists():  # then it is whole
            assert contents(state).items() >= contents(tmp_path / "whole").items()
        else:
            export(ExportSettings(run, to=str(state / to)))
            assert contents(state) == contents(tmp_path / "whole")


def test_what_arrives_during_an_export_is_kept(tmp_path):
    target = tmp_path / "m.gguf"
    with pytest.raises(UserError, match="exists"), destination.writing(target) as draft:
        draft.write_text("ours")
        target.write_text("mine")
    assert contents(tmp_path) == {Path("m.gguf"): b"mine"}
