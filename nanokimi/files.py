"""Write files so that a crash leaves the old or the new, and hash them to notice damage."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    draft = path.with_suffix(".unfinished")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Make a file, or a folder's list of files, survive a power cut."""
    with suppress(PermissionError):  # Windows cannot open a folder
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def progress(task: str, size: int) -> tqdm:
    """A bar that shows only on a terminal, and only once the job has proved slow."""
    return tqdm(
        desc=task, total=size, unit="B", unit_scale=True, leave=False, disable=None, delay=1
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
