"""Put several files in a folder: write them as drafts beside it, then rename them into place.

A ledger of what was published tells our files from anyone else's, which are never replaced.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nanokimi.files import file_hash, flush, rename, write_json
from nanokimi.files import locked as locked


@contextmanager
def drafting(draft: Path) -> Iterator[Path]:
    """An empty folder, which is deleted afterwards."""
    shutil.rmtree(draft, ignore_errors=True)  # what a kill left
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Ledger:
    """A file with the hashes of all that was published in a folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def hashes(self) -> list[str] | None:
        try:
            return list(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def has(self, file: Path) -> bool:
        """Whether we wrote this file, and nobody has changed it since."""
        hashes = self.hashes()
        if not hashes or file.is_symlink() or not file.is_file():
            return False
        return file_hash(file) in hashes

    def add(self, files: Iterable[Path]) -> None:
        write_json(self.path, sorted({*(self.hashes() or []), *map(file_hash, files)}))


def publish(drafts: list[Path], folder: Path, ledger: Ledger | None = None) -> None:
    """Move the drafts into the folder, in this order. Each appears whole or not at all."""
    for draft in drafts:
        flush(draft)
    if ledger:  # it comes first and keeps the old hashes, so it is right wherever a kill falls
        ledger.add(drafts)
    for draft in drafts:
        rename(draft, folder / draft.name)
    flush(folder)
