"""The cache folder. Nothing in it is trusted: what fails its checksum is made again."""

import hashlib
import json
import shutil
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Generic, TextIO, TypeVar
from urllib.request import urlopen

import certifi
from filelock import FileLock

from nanokimi.errors import UserError
from nanokimi.files import cache_folder, file_hash, json_hash
from nanokimi.notes import note

# The folders in it. Only earlier releases wrote to "tokens".
CACHE_KINDS = ("documents", "tokenizers", "ids", "tokens", "downloads", "baselines")
TO_JSON = json.JSONEncoder(ensure_ascii=False).encode

Row = TypeVar("Row", bound=tuple)


class Spool(Generic[Row]):
    """A list that lives in a file, a row to a line, so that it may outgrow the memory."""

    def __init__(self, path: Path, rows: Iterable[Row] = ()) -> None:
        self.path = path
        self.file: TextIO | None = None
        try:
            for row in rows:
                self.write(row)
        finally:
            self.close()

    def write(self, row: Row) -> None:
        self.file = self.file or open(self.path, "a", encoding="utf-8", newline="\n")  # noqa: SIM115
        self.file.write(TO_JSON(row) + "\n")

    def close(self) -> None:
        if self.file:
            self.file.close()
            self.file = None

    def __iter__(self) -> Iterator[Row]:
        self.close()
        if self.path.exists():
            with open(self.path, encoding="utf-8", newline="\n") as file:
                while lines := file.readlines(1 << 16):  # one call for many rows is quicker
                    yield from json.loads(f"[{','.join(lines)}]")


def cached(kind: str, key: object, build: Callable[[Path], object]) -> tuple[Path, dict[str, str]]:
    """The folder that `build` fills for this key, and the checksums of its files by name."""
    folder = cache_folder() / kind / json_hash(key)[:32]
    manifest = folder / "checksums.json"  # written last, so that a killed build leaves none

    def hash_files() -> dict[str, str]:
        return {path.name: file_hash(path) for path in folder.iterdir() if path != manifest}

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with suppress(OSError, ValueError):
                checksums = json.loads(manifest.read_bytes())
                if checksums == hash_files():
                    return folder, checksums
            shutil.rmtree(folder, ignore_errors=True)
            try:
                folder.mkdir()
                build(folder)
            except BaseException:  # give the disk space back
                shutil.rmtree(folder, ignore_errors=True)
                raise
            checksums = hash_files()
            manifest.write_text(json.dumps(checksums))
            return folder, checksums
    except OSError as error:
        raise UserError(
            f"cannot fill the cache in {cache_folder()}: {error}. "
            "Make room there, or set NANOKIMI_CACHE to another folder."
        ) from error


def download(name: str, urls: list[str], sha256: str, remedy: str) -> Path:
    """Fetch a small file once, from the first address that serves the expected bytes."""

    def fetch(folder: Path) -> None:
        # The system's certificates serve behind a company's proxy, but a Mac's Python has none.
        context = ssl.create_default_context()
        context.load_verify_locations(certifi.where())
        failures = ""
        for url in urls:
            note(f"downloading {url}")
            try:
                with urlopen(url, timeout=10, context=context) as response:
                    content = response.read()
            except (OSError, HTTPException) as error:
                failures += f"  {url}: {error}\n"
                continue
            if hashlib.sha256(content).hexdigest() == sha256:
                (folder / name).write_bytes(content)
                return
            failures += f"  {url}: not the expected file (its checksum differs)\n"
        raise UserError(f"cannot download {name}:\n{failures}{remedy}")

    folder, _ = cached("downloads", sha256, fetch)
    return folder / name
