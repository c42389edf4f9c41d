"""Which folder a run may write in, and how it replaces the run that is there.

The old run's files are renamed, and deleted only once the new one has saved. Otherwise they come
back: at once or, after a kill, when the folder is next opened. config.json goes first and returns
last, so the two copies of it tell how far things had come.
"""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nanokimi import files
from nanokimi.errors import UserError
from nanokimi.outputs import is_a_run, is_our_page
from nanokimi.run import code, folder

FILES = ("config.json", "metrics.jsonl", "inspect.jsonl", "param_groups.json", "loss.png")
OLD = ".overwritten-"  # before the name of each file or folder that is set aside
OLD_CONFIG = f"{OLD}config.json"
NAMES = re.compile("|".join([*FILES, "inspect.html", r"code(-\d+)?", r"step-\d+", r"events\..*"]))


def check_writable(run: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """For a new run, which reads `inputs`."""
    if run.exists() and not run.is_dir():
        raise UserError(f"out_dir={run} is a file: name a folder")
    taken = [name for name in (*FILES, "checkpoints") if os.path.lexists(run / name)]
    if not taken:
        return
    if not is_a_run(run):
        raise UserError(f"{run} has a {taken[0]} that is not a run's: use another out_dir")
    if not overwrite:
        raise UserError(
            f"{run} already holds a run: continue it with --init_from=resume, "
            "replace it with --overwrite, or choose another --out_dir"
        )
    for path in folder.steps(run).values():
        if not folder.may_delete(path):
            raise UserError(
                f"--overwrite will not delete {path}, which is a link or holds files of yours: "
                "move it away, or choose another --out_dir"
            )
    doomed = [path.resolve() for path in own_paths(run)]
    for path in inputs:
        if any(map(path.resolve().is_relative_to, doomed)):
            raise UserError(
                f"--overwrite would delete {path}, which this run reads: choose another --out_dir"
            )


def own_paths(run: Path) -> list[Path]:
    """What a run has written, and the user has not made their own. config.json comes first."""
    paths = [run / name for name in FILES if os.path.lexists(run / name)]
    paths += filter(is_our_page, [run / "inspect.html"])
    paths += filter(code.is_untouched, code.copies(run))
    return paths + list(filter(folder.may_delete, folder.steps(run).values()))


@contextmanager
def held(run: Path) -> Iterator[None]:
    """Be the only writer. An old run that is still aside at the end comes back."""
    with files.locked(run / ".lock", f"another process is training in {run}"):
        settle(run)
        try:
            yield
        finally:
            settle(run)


def recover(run: Path) -> None:
    """Before reading a folder, in case a process was killed while overwriting it."""
    if is_under_way(run):
        with suppress(Timeout, OSError), FileLock(run / ".lock", timeout=0):
            settle(run)


def is_under_way(run: Path) -> bool:
    return os.path.exists(run / OLD_CONFIG)


def set_aside(run: Path) -> None:
    if not is_a_run(run):
        return
    if not (run / "config.json").exists():  # it was lost
        (run / "config.json").touch()
    for path in own_paths(run):
        files.rename(path, path.with_name(OLD + path.name))
    for path in run.glob(folder.EVENTS):
        with suppress(PermissionError):  # on Windows, while TensorBoard has it open
            path.rename(path.with_name(OLD + path.name))


def settle(run: Path) -> None:
    saves = new_saves(run) if is_under_way(run) else {}
    if not is_under_way(run) or max(saves, default=0) > 0:
        return discard_old(run)
    if (run / "config.json").exists():  # the new run had begun
        folder.delete_events(run)
        others = set(folder.steps(run).values()) - set(saves.values())
        for path in reversed(own_paths(run)):
            if path not in others:
                delete(path)
    for path in reversed(old_paths(run)):
        home = path.with_name(path.name.removeprefix(OLD))
        if home.is_dir():  # the new run's, and the user has put something in it
            files.rename(home, home.with_name(f"{home.name}-kept-{time.time_ns()}"))
        files.rename(path, home)


def new_saves(run: Path) -> dict[int, Path]:
    """The checkpoints with config.json's settings. A user may have put an old one back by hand."""
    found = {}
    for step, path in folder.steps(run).items():
        with suppress(OSError, ValueError, KeyError):
            settings = files.read_json(path / "checkpoint.json")["settings"]
            if settings == files.read_json(run / "config.json"):
                found[step] = path
    return found


def discard_old(run: Path) -> None:
    for path in old_paths(run):
        delete(path)


def old_paths(run: Path) -> list[Path]:
    paths = [*run.glob(f"{OLD}*"), *run.glob(f"checkpoints/{OLD}*")]
    paths = [path for path in paths if NAMES.fullmatch(path.name.removeprefix(OLD))]
    return sorted(paths, key=lambda path: path.name != OLD_CONFIG)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        trash = path.with_name(".unfinished-deletion")  # never half a folder under its own name
        shutil.rmtree(trash, ignore_errors=True)
        files.rename(path, trash)
        shutil.rmtree(trash)
    else:
        path.unlink()
