"""Finding a run's folder and its checkpoints, and deleting only what we wrote there."""

import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from nanokimi import files
from nanokimi.errors import UserError

CHECKPOINT_FILE = re.compile(r"checkpoint\.json|(model|optimizer)(-\d+)?\.safetensors")
COPYING = ".copying"  # marks a checkpoint that is being put in place file by file
EVENTS = "events.out.tfevents.*.nanokimi"  # TensorBoard's files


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
    for path in run.glob(EVENTS):
        with suppress(PermissionError):
            path.unlink()
