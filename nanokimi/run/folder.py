"""What in a folder is a run's, and how one run replaces another there.

We delete only what we wrote, and only once its replacement is whole.
"""

import re
import shutil
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from nanokimi import files
from nanokimi.errors import UserError
from nanokimi.outputs import is_a_run as is_a_run
from nanokimi.outputs import is_our_page
from nanokimi.publish import drafting, publish
from nanokimi.run import code, groups, updates

RECORDS = ("metrics.jsonl", updates.FILE, groups.FILE)
FILES = ("checkpoints", *RECORDS, "loss.png", "config.json")
CHECKPOINT_FILE = re.compile(r"checkpoint\.json|(model|optimizer)(-\d+)?\.safetensors")
EVENTS_SUFFIX = ".nanokimi"  # of the TensorBoard files that a run writes
COPYING = ".copying"  # marks a checkpoint that is being put in place file by file
STAGED = ".next-run"  # where a run that overwrites another lives until its first save
READY = ".next-run.ready"  # the same, once it is whole and is taking the other's place


def new_name() -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    names = (Path("out", stamp + (f"-{i}" if i else "")) for i in count())
    return next(name for name in names if not name.exists())


def make_new() -> Path:
    while True:
        run = new_name()
        with suppress(FileExistsError):  # another run took the name meanwhile
            run.mkdir(parents=True)
            return run


def lock(run: Path) -> FileLock:
    return FileLock(run / ".lock", timeout=0)


def find_run(out_dir: str | Path) -> Path:
    """Without out_dir, the newest under out/."""
    if out_dir:
        run = Path(out_dir).expanduser()
        files.require_utf8(run, "--out_dir")
    else:
        configs = [path for path in Path("out").glob("*/config.json") if is_a_run(path.parent)]
        if not configs:
            raise UserError("there is no run under out/: train one, or name one with --out_dir")
        run = max(configs, key=lambda path: path.stat().st_mtime_ns).parent
    if (run / READY).is_dir():  # its process was killed in the middle of overwriting
        with suppress(Timeout), lock(run):
            finish_replacing(run)
    return run


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def steps(run: Path) -> dict[int, Path]:
    """The run's checkpoints, sound or damaged."""
    found = {}
    for path in (run / "checkpoints").glob("step-*"):
        number = path.name.removeprefix("step-")
        if number.isdecimal() and path == step_folder(run, int(number)) and path.is_dir():
            with suppress(FileNotFoundError):  # training has just dropped it
                names = {entry.name for entry in path.iterdir()}
                is_ours = "checkpoint.json" in names or (names and holds_only_ours(path))
                if is_ours and COPYING not in names:
                    found[int(number)] = path
    return found


def holds_only_ours(checkpoint: Path) -> bool:
    names = [entry.name for entry in checkpoint.iterdir() if not entry.name.startswith(".")]
    return all(CHECKPOINT_FILE.fullmatch(name) for name in names)


def may_delete(checkpoint: Path) -> bool:
    """Not if the user has linked it from elsewhere, or has put files of their own in it."""
    return not checkpoint.is_symlink() and holds_only_ours(checkpoint)


def draft_folder(run: Path) -> Path:
    return run / "checkpoints" / "unfinished"


def clear_draft(run: Path) -> None:
    draft = draft_folder(run)
    if draft.is_symlink():
        draft.unlink()
    elif draft.exists():
        if not holds_only_ours(draft):
            raise UserError(f"{draft} holds files that are not a run's: move it away")
        shutil.rmtree(draft)


def publish_draft(run: Path, step: int) -> None:
    draft = draft_folder(run)
    target = step_folder(run, step)
    if (target / COPYING).exists():
        shutil.rmtree(target)
    try:
        files.rename(draft, target)  # atomic: now it exists
    except PermissionError:  # Windows keeps a folder in place while a file in it is open
        target.mkdir()
        (target / COPYING).touch()
        for path in draft.iterdir():
            files.flush(Path(shutil.copy(path, target)))
        (target / COPYING).unlink()
    files.flush(target.parent)


def drop(run: Path, keep: Iterable[int | None]) -> None:
    """Delete the other checkpoints. One that is in use on Windows goes at a later save."""
    with suppress(PermissionError):
        clear_draft(run)
        for step, path in steps(run).items():
            if step not in keep and may_delete(path):
                path.rename(draft_folder(run))  # never half of one under a whole one's name
                clear_draft(run)


def delete_events(run: Path) -> None:
    """They only repeat metrics.jsonl. One that TensorBoard holds open on Windows stays."""
    for path in run.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
        with suppress(PermissionError):
            path.unlink()


def check_writable(run: Path, resuming: bool, overwrite: bool) -> bool:
    """Refuse a folder that is not this run's to use. True if another run is to be replaced."""
    if run.exists() and not run.is_dir():
        raise UserError(f"out_dir={run} is a file: name a folder")
    taken = [name for name in FILES if (run / name).exists() or (run / name).is_symlink()]
    if taken and not is_a_run(run):
        raise UserError(f"{run} has a {taken[0]} that is not a run's: use another out_dir")
    if resuming or not taken:
        return False
    if not overwrite:
        raise UserError(
            f"{run} already holds a run: continue it with --init_from=resume, "
            "replace it with --overwrite, or choose another --out_dir"
        )
    for path in steps(run).values():
        if not may_delete(path):
            raise UserError(
                f"--overwrite will not delete {path}, which is a link or holds files of yours: "
                "move it away, or choose another --out_dir"
            )
    return True


def check_inputs_survive(run: Path, inputs: Iterable[Path]) -> None:
    """Replacing a run must delete nothing that the new one reads."""
    doomed = [*(run / name for name in FILES), *code.copies(run)]
    for path in inputs:
        if any(path.resolve().is_relative_to(old.resolve()) for old in doomed):
            raise UserError(
                f"--overwrite would delete {path}, which this run reads: choose another --out_dir"
            )


def staging(run: Path) -> AbstractContextManager[Path]:
    """An empty folder for the new run. The old one stays whole until replace_run()."""
    return drafting(run / STAGED)


def replace_run(run: Path) -> None:
    files.rename(run / STAGED, run / READY)
    finish_replacing(run)


def finish_replacing(run: Path) -> None:
    """This can be cut short anywhere and run again. config.json marks the half way."""
    ready = run / READY
    if ready.is_symlink() or not ready.is_dir():
        return
    if (ready / "config.json").exists():
        drop(run, keep=())
        if steps(run):
            raise UserError(f"cannot delete {run / 'checkpoints'}: close its files and try again")
        for copy in code.copies(run):
            code.delete(copy)
        for name in ("loss.png", updates.FILE):
            (run / name).unlink(missing_ok=True)
        if is_our_page(run / "inspect.html"):
            (run / "inspect.html").unlink()
        delete_events(run)
        publish([ready / "config.json"], run)
    records = [ready / name for name in RECORDS if (ready / name).exists()]
    publish([*records, *code.copies(ready)], run)
    (run / "checkpoints").mkdir(exist_ok=True)
    for path in steps(ready).values():
        shutil.move(path, run / "checkpoints")  # which may be a link to another disk
    shutil.rmtree(ready)
