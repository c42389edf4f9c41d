"""A comparison's folder: one writer at a time, who replaces only what a comparison wrote."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from nanokimi import files, outputs
from nanokimi.comparison.arms import Table
from nanokimi.errors import UserError
from nanokimi.notes import note

NAMES = ("report.md", "table.csv", "results.json", "compare.png", "compare.svg", "runs")
PRIVATE = ".comparison"  # holds the lock, and the hashes of the reports that were written


@contextmanager
def claimed(folder: Path, tables: list[Table]) -> Iterator[None]:
    files.require_utf8(folder, "--out_dir")
    for path in [folder, *(folder / name_for(table) for table in tables)]:
        refuse_if_foreign(path)
    (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    in_use = f"another comparison is running in {folder}: wait for it, or choose another --out_dir"
    with files.locked(folder / PRIVATE / "lock", in_use):
        yield


def refuse_if_foreign(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is not a folder: choose another --out_dir")
    is_ours = (folder / PRIVATE).is_dir() or outputs.has_signature(folder, "comparison")
    for path in (folder / name for name in NAMES):
        if os.path.lexists(path) and not is_ours:
            raise UserError(f"{path} is not a comparison's: move it, or choose another --out_dir")


def name_for(table: Table) -> str:
    """Safe in any file system and any link, and different for different values."""
    safe = re.sub(r"[^a-z0-9_.=-]", "_", table.label.lower())[:60].rstrip(".")
    return safe if safe == table.label else f"{safe}-{files.json_hash(table.label)[:8]}"


def save(reports: dict[str, bytes], folder: Path) -> None:
    record = folder / PRIVATE / "written.json"
    record.parent.mkdir(parents=True, exist_ok=True)
    written = set()
    with suppress(FileNotFoundError, ValueError):
        written = set(json.loads(record.read_bytes()))
    for path in (folder / name for name in reports):
        is_ours = path.is_file() and not path.is_symlink() and files.file_hash(path) in written
        if os.path.lexists(path) and not is_ours:
            move_aside(path)

    # The hashes come first and keep the old ones, so they are right wherever a kill falls.
    written |= {hashlib.sha256(content).hexdigest() for content in reports.values()}
    files.write_json(record, sorted(written))
    for name, content in reports.items():
        files.write_bytes(folder / name, content)


def move_aside(path: Path) -> None:
    places = (path.with_stem(f"{path.stem}-kept-{number}") for number in count(1))
    place = next(place for place in places if not os.path.lexists(place))
    files.rename(path, place)
    note(f"{path} may hold your edits, so it is kept as {place.name}")
