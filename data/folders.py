"""Which files a dataset has. What nanokimi wrote is never one, or `--dataset=.` would grow."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.outputs import SIGNATURES, has_signature

from .cache import CACHE_KINDS, cache_folder, download

BUILT_IN = ("python", "shakespeare")
SHAKESPEARE_URLS = [
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
]
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

# What nanokimi puts in each kind of folder.
CONTENTS = {
    "run": {
        "config.json", "metrics.jsonl", "loss.png", "checkpoints", "param_groups.json",
        "inspect.jsonl", "inspect.html",
    },
    "comparison": {"results.json", "report.md", "table.csv", "compare.png", "compare.svg", "runs"},
    "export": {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"},
}  # fmt: skip


def find_files(dataset: str) -> list[Path]:
    if dataset == "python":
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=os.fsencode)
    if dataset == "shakespeare":
        remedy = "Without a network, pass a copy of it, or any text, as --dataset=FILE."
        return [download("shakespeare.txt", SHAKESPEARE_URLS, SHAKESPEARE_SHA256, remedy)]
    path = Path(os.path.expanduser(dataset))
    if not dataset or not (os.path.isfile(path) or os.path.isdir(path)):
        raise UserError(
            f"--dataset={dataset} is neither a file nor a folder. Give the path of a text, "
            "a table, a JSON file or a folder, or one of the names python and shakespeare."
        )
    return list(walk(path))


def path_of(dataset: str) -> str:
    """Absolute, or empty for a text that is built in."""
    return "" if dataset in BUILT_IN else os.path.realpath(os.path.expanduser(dataset))


def walk(path: Path) -> Iterator[Path]:
    """The visible files under a path, in the same order on any system and in any locale."""
    if path.is_file():
        yield path
    elif path.is_dir() and not is_in_the_cache(path):
        # A folder may hold a run beside the user's text, as after --out_dir=.
        ours = {name for kind in SIGNATURES if has_signature(path, kind) for name in CONTENTS[kind]}
        for child in sorted(path.iterdir(), key=os.fsencode):
            if child.name.startswith(".") or child.name in ours:
                continue
            if child.match("events.out.tfevents.*.nanokimi"):  # a run's, for TensorBoard
                continue
            if child.is_symlink() and not child.is_file():
                note(f"skipping {child}, a link to {'a folder' if child.is_dir() else 'nothing'}")
                continue
            if child.is_dir() and is_code_of_a_run(child):
                continue
            yield from walk(child)


def is_code_of_a_run(folder: Path) -> bool:
    """Told by its list of files, since the user may have a folder called code too."""
    return folder.name.startswith("code") and (folder / ".files.json").is_file()


def is_in_the_cache(folder: Path) -> bool:
    return folder.name in CACHE_KINDS and folder.parent.resolve() == cache_folder().resolve()
