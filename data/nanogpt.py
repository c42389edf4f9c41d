"""The folders that nanoGPT's prepare.py scripts write: train.bin, val.bin, meta.pkl."""

import os
import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from nanokimi.errors import UserError
from nanokimi.files import blocks

from .folders import BUILT_IN
from .formats import refuse_lfs_pointer
from .tokenizer import Tokenizer, load_gpt2

FILES = ("train.bin", "val.bin")
LLM_C_MAGIC = (20240520).to_bytes(4, "little")  # opens the shards of llm.c and modded-nanogpt


def folder_of(dataset: str) -> Path | None:
    path = Path(os.path.expanduser(dataset))
    has_tokens = any(os.path.isfile(path / name) for name in FILES)
    return path if has_tokens and dataset not in ("", *BUILT_IN) else None


def checked_tokenizer(folder: Path, wanted: str | Tokenizer) -> Tokenizer:
    """The folder's own, which an earlier run's must equal."""
    refuse_lookalikes(folder)
    own = read_meta(folder / "meta.pkl")
    if not isinstance(wanted, str):
        is_same = wanted.tokens[: wanted.eot] == own.tokens if own else wanted.name == "gpt2"
        if not is_same:
            raise UserError(
                f"{folder} was tokenized with another vocabulary than this model's. "
                "Give --dataset the text itself, or train a new model."
            )
        tokenizer = wanted
    else:
        tokenizer = own or load_gpt2()
    for name in FILES:
        check_ids(folder / name, tokenizer)
    return tokenizer


class PlainUnpickler(pickle.Unpickler):
    """A pickle runs code only through the names it looks up, so allow it none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read_meta(path: Path) -> Tokenizer | None:
    """The characters in nanoGPT's meta.pkl. None stands for GPT-2's vocabulary."""
    if not path.exists():
        return None
    try:
        with open(path, "rb") as file:
            itos = PlainUnpickler(file).load()["itos"]
        chars = [itos[i] for i in range(len(itos))]
        if any(len(char) != 1 for char in chars) or len(set(chars)) < len(chars):
            raise ValueError("its tokens are not distinct single characters")
        return Tokenizer("char", [char.encode() for char in chars])
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not nanoGPT's table of characters: {error!r}. "
            "Remove it if the ids are GPT-2's; otherwise give --dataset the text itself."
        ) from None


def refuse_lookalikes(folder: Path) -> None:
    """Files that would pass for GPT-2's ids, since nearly any two bytes do."""
    for name in (*FILES, "meta.pkl"):
        path = folder / name
        if not path.is_file():
            continue
        with open(path, "rb") as file:
            head = file.read(1024)
        refuse_lfs_pointer(path)
        if head.startswith((LLM_C_MAGIC, b"\x93NUMPY")):
            raise UserError(
                f"{path} is a token shard with a header, not nanoGPT's bare uint16 ids. "
                "Give --dataset the text itself."
            )


def check_ids(path: Path, tokenizer: Tokenizer) -> None:
    size = path.stat().st_size if path.is_file() else 0
    if size == 0 or size % 2:
        raise UserError(f"{path} is missing, empty or cut short. Prepare the folder again.")
    largest = max(np.frombuffer(block, "<u2").max() for block in blocks(path))
    if largest >= tokenizer.vocab_size:
        raise UserError(
            f"{path} holds the id {largest}, but its {tokenizer.name} vocabulary has only "
            f"{tokenizer.vocab_size}. It must be uint16, beside the meta.pkl written with it."
        )
