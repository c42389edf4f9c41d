"""Where an export goes. It replaces nothing, and a killed export can simply be run again.

The files are written in a hidden draft folder beside their final place, and then moved there.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from nanokimi.errors import UserError
from nanokimi.export.tokenizer import Json
from nanokimi.export.weights import Tensors
from nanokimi.files import require_utf8
from nanokimi.publish import Ledger, drafting, locked, publish

DRAFT = ".unfinished-export"
# All that a draft holds:
FILES = "files"  # a folder of the files being written
LEDGER = "written.json"
LOCK = "lock"


@dataclass(frozen=True)
class Destination:
    path: Path  # with every link followed
    is_file: bool  # one GGUF file, or else a folder

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_file else self.path

    @property
    def draft(self) -> Path:
        return self.folder / (f".{self.path.name}{DRAFT}" if self.is_file else DRAFT)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.draft / LEDGER)

    def check(self) -> None:
        """Refuse a place that is taken, or that cannot be written."""
        require_utf8(self.path, "--to")
        with self._blamed():
            in_draft = {path.name for path in self.draft.glob("[!.]*")}
            if self.draft.is_symlink() or in_draft - {FILES, LEDGER, LOCK}:
                raise FileExistsError(f"{self.draft} is in the way")
            if self.is_file and self.path.exists() and not self._moved_files():
                raise UserError(
                    f"{self.path} exists, and export replaces nothing: choose another --to"
                )
            if not self.is_file and self.path.exists():
                others = set(self.path.iterdir()) - {self.draft, *self._moved_files()}
                if others:
                    raise UserError(
                        f"{self.path} holds {min(others).name}, and export replaces nothing: "
                        "choose another --to"
                    )
            nearest = next(path for path in self.draft.parents if os.path.lexists(path))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                raise PermissionError(f"{nearest} is not a folder that you can write in")

    @contextmanager
    def writing(self, names: list[str]) -> Iterator[Path]:
        """Yield a folder to write the files `names` in, then move them into place in that order."""
        self.check()
        with self._blamed(), self._locked_draft(), drafting(self.draft / FILES) as files:
            yield files
            self.check()  # writing took time
            self._remove_moved_files()
            try:
                publish([files / name for name in names], self.folder, self.ledger)
            except BaseException:
                self._remove_moved_files()
                raise

    @contextmanager
    def _locked_draft(self) -> Iterator[None]:
        """Afterwards, remove the draft and any folder that was made for it and is still empty."""
        new_folders = [path for path in self.draft.parents if not path.exists()]
        self.draft.mkdir(parents=True, exist_ok=True)
        in_use = f"another export is writing {self.path}: choose another --to"
        keep_draft = True  # it may be that other export's
        try:
            with locked(self.draft / LOCK, in_use):
                keep_draft = bool(self._moved_files())  # the next try will need their ledger
                yield
                keep_draft = False
        finally:
            if not keep_draft:
                shutil.rmtree(self.draft, ignore_errors=True)
            for path in new_folders:
                with suppress(OSError):
                    path.rmdir()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(f"could not write {self.path}: {error}. Choose another --to") from None

    def _moved_files(self) -> list[Path]:
        """What an export that did not finish has moved into place, and nobody has changed since."""
        paths = [self.path] if self.is_file else self.folder.iterdir()
        return [path for path in paths if self.ledger.has(path)]

    def _remove_moved_files(self) -> None:
        for path in self._moved_files():
            path.unlink()


def write_folder(folder: Path, files: dict[str, Json], weights: Tensors) -> None:
    """An empty folder is filled, not replaced: it may be private, a mount or the current one."""
    # config.json comes last, as it is what makes the folder a model.
    names = sorted(["model.safetensors", *files], key=lambda name: name == "config.json")
    with Destination(folder, is_file=False).writing(names) as draft:
        for name, value in files.items():
            (draft / name).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
        save_file(weights, draft / "model.safetensors", {"format": "pt"})
        shutil.copymode(draft / "config.json", draft / "model.safetensors")  # it was made private
