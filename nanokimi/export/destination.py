"""Where an export goes. It replaces nothing, and a killed export can simply be run again."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError

from nanokimi.errors import UserError
from nanokimi.files import flush, rename, require_utf8

DRAFT = ".unfinished-export"


def is_gguf(target: Path) -> bool:
    return target.name.lower().endswith(".gguf")


def destination_for(to: str, run: Path) -> Path:
    """With every link followed."""
    if not to.strip():
        raise UserError("name the folder or file to write, as in --to=my-model or --to=model.gguf")
    target = Path(os.path.realpath(os.path.expanduser(to)))
    require_utf8(target, "--to")
    if is_gguf(target) and find_spec("gguf") is None:
        raise UserError("writing a GGUF file needs the gguf package: pip install gguf")
    # Training deletes what is in there, and could take a folder called step-N for its own.
    checkpoints = run.parent if run.parent.name == "checkpoints" else run / "checkpoints"
    if target.is_relative_to(checkpoints.resolve()):
        raise UserError(f"{checkpoints} is for a run's checkpoints: choose a --to outside it")
    with blamed(target):
        check_free(target)
    return target


def check_free(target: Path) -> None:
    if not target.exists():
        nearest = next(path for path in target.parents if path.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is not a folder")
    elif is_gguf(target) or not target.is_dir():
        raise UserError(f"{target} exists, and export replaces nothing: choose another --to")
    elif others := [path.name for path in target.iterdir() if DRAFT not in path.name]:
        raise UserError(
            f"{target} holds {min(others)}, and export replaces nothing: choose another --to"
        )


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write the file or the folder at, which then becomes the target.

    An empty folder is filled, not replaced: it may be private, a mount or the current one.
    """
    with blamed(target):
        home = target if target.is_dir() else target.parent
        prefix = f".{target.name}{DRAFT}-"
        for stale in home.glob(f"{glob.escape(prefix)}*"):  # what a kill left
            shutil.rmtree(stale)
        scratch = home / f"{prefix}{os.getpid()}"
        scratch.mkdir(parents=True)
        try:
            draft = scratch / target.name
            yield draft
            for path in scratch.rglob("*"):
                flush(path)
            check_free(target)  # writing took time
            if home == target:  # config.json comes last, as it is what makes the folder a model
                for path in sorted(draft.iterdir(), reverse=True):
                    rename(path, target / path.name)
            else:
                rename(draft, target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def blamed(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {target}: {error}. Choose another --to") from None
