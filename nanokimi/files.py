"""Write files so that a crash leaves the old or the new, and hash them to notice damage."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

from nanokimi.errors import UserError

Value = TypeVar("Value")

RENAME_WAITS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


def read_json(path: Path) -> dict:
    """The object that a file holds. Anything else is a ValueError."""
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(f"{path.name} is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return value


def as_json(values: Value) -> Value:
    """As they come back from a JSON file: tuples are lists, and keys are text."""
    return json.loads(json.dumps(values))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "replace"))


def write_bytes(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.unfinished")
    draft.unlink(missing_ok=True)  # never write through a link
    draft.write_bytes(content)
    flush(draft)
    rename(draft, path)
    flush(path.parent)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has a file open."""
    for seconds in RENAME_WAITS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def flush(path: Path) -> None:
    """Make a file, or a folder's list of files, survive a power cut."""
    with suppress(PermissionError):  # Windows cannot open a folder
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Be the only writer, or refuse at once."""
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def require_utf8(path: Path, flag: str) -> None:
    """safetensors opens no other path."""
    try:
        str(path).encode("utf-8")
    except UnicodeEncodeError:
        raise UserError(
            f"the name {os.fsencode(path)!r} is not UTF-8: rename it, or choose another {flag}"
        ) from None


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def progress(task: str, size: int, unit: str = "B") -> tqdm:
    """A bar that shows only on a terminal, and only once the job has proved slow."""
    return tqdm(
        desc=task, total=size, unit=unit, unit_scale=True, leave=False, disable=None, delay=1
    )


def blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file, progress(f"checking {path.name}", path.stat().st_size) as bar:
        while block := file.read(1 << 20):
            bar.update(len(block))
            yield block


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for block in blocks(path):
        digest.update(block)
    return digest.hexdigest()


def cache_folder() -> Path:
    chosen = os.environ.get("NANOKIMI_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    usual = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(usual or Path.home() / ".cache") / "nanokimi"
