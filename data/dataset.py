"""From `--dataset` to memory-mapped tokens: split, tokenize, cache."""

import hashlib
import json
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nanokimi.errors import UserError, note
from nanokimi.files import blocks, file_hash

from .cache import cached
from .sources import Corpus
from .tokenizer import NAMES, Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_gpt2

CACHE_VERSION = 2  # raise it whenever the same files would give other tokens
SPLITS = ("train.bin", "val.bin")
MAX_VAL = 2_000_000  # characters (tokens, for a val.bin), so that evaluating stays quick
BPE_SAMPLE = 8_000_000  # bytes that a vocabulary is learnt from; each can cost 35 more to learn


@dataclass(frozen=True, eq=False)
class Dataset:
    train: np.ndarray
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens and the split; checkpoints hold it, so it cannot change


def dataset_for(cfg: Any, vocabulary: dict | None = None) -> Dataset:
    """The dataset that train.py's settings name. An earlier run's vocabulary overrides theirs."""
    tokenizer = Tokenizer.from_dict(vocabulary) if vocabulary else cfg.tokenizer
    return load_dataset(cfg.dataset, tokenizer, cfg.vocab_size, cfg.encoding, cfg.text_field)


def load_dataset(
    dataset: str,
    tokenizer: str | Tokenizer = "byte",
    vocab_size: int = 1024,
    encoding: str = "auto",
    text_field: str = "text",
) -> Dataset:
    """Prepare a dataset, unless the cache has it, and map its tokens. See docs/data.md."""
    if isinstance(tokenizer, str) and tokenizer not in NAMES:
        raise UserError(f"--tokenizer={tokenizer} is unknown. Choose from {', '.join(NAMES)}.")
    if tokenizer == "bpe" and not 257 <= vocab_size <= 1 << 20:
        raise UserError(
            f"--vocab_size={vocab_size} must be from 257 (the bytes and end-of-text) to {1 << 20}."
        )
    path = Path(os.path.expanduser(dataset))
    has_tokens = any(os.path.isfile(path / name) for name in SPLITS)
    if has_tokens and dataset not in ("", "python", "shakespeare"):
        return load_nanogpt(path, tokenizer)

    corpus = Corpus(dataset, encoding, text_field)
    if isinstance(tokenizer, str):
        tokenizer = make_tokenizer(tokenizer, corpus, vocab_size)
    key = (CACHE_VERSION, corpus.identity, tokenizer.to_dict())
    folder, sums = cached("tokens", key, lambda folder: write_tokens(folder, corpus, tokenizer))
    train, val = (np.memmap(folder / name, id_type(tokenizer), "r") for name in SPLITS)
    return Dataset(train, val, tokenizer, fingerprint(sums["train.bin"], sums["val.bin"]))


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def fingerprint(train_sha256: str, val_sha256: str) -> str:
    return hashlib.sha256((train_sha256 + val_sha256).encode()).hexdigest()


def split(corpus: Corpus, task: str) -> Iterator[tuple[str, int, str]]:
    """The text as ("train" or "val", document, chunk). The last 10% of it validates."""
    left = max(corpus.length * 9 // 10, corpus.length - MAX_VAL)
    for document, chunk in corpus.read(task):
        if train := chunk[:left]:
            yield "train", document, train
        if val := chunk[left:]:
            yield "val", document, val
        left -= len(train)


def training_sample(corpus: Corpus) -> Iterator[str]:
    """At most about BPE_SAMPLE bytes, spread evenly over the training split."""
    seen = taken = 0
    for part, _, chunk in split(corpus, "sampling"):
        if part == "train" and taken / BPE_SAMPLE <= seen / corpus.length:
            taken += len(chunk.encode())
            yield chunk
        seen += len(chunk)


def make_tokenizer(name: str, corpus: Corpus, vocab_size: int) -> Tokenizer:
    if name in ("byte", "gpt2"):
        return byte_tokenizer() if name == "byte" else load_gpt2()

    def learn(folder: Path) -> None:
        if name == "char":
            learnt = char_tokenizer(corpus.read("finding the characters"))
        else:
            learnt = bpe_tokenizer(list(training_sample(corpus)), vocab_size)
        corpus.check_unchanged()
        (folder / "tokenizer.json").write_text(json.dumps(learnt.to_dict()))

    key = (CACHE_VERSION, corpus.identity, name, vocab_size if name == "bpe" else None)
    folder, _ = cached("tokenizers", key, learn)
    tokenizer = Tokenizer.from_dict(json.loads((folder / "tokenizer.json").read_bytes()))
    if name == "bpe" and tokenizer.vocab_size < vocab_size:
        note(f"the text is enough for {tokenizer.vocab_size} tokens, not --vocab_size={vocab_size}")
    return tokenizer


def write_tokens(folder: Path, corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Write train.bin and val.bin, with an end-of-text id between documents if there is one."""
    dtype, previous = id_type(tokenizer), None
    separator = np.array([] if tokenizer.eot is None else [tokenizer.eot], dtype).tobytes()
    with open(folder / "train.bin", "wb") as train, open(folder / "val.bin", "wb") as val:
        for (part, document), chunks in groupby(split(corpus, "tokenizing"), lambda c: c[:2]):
            file = train if part == "train" else val
            if previous not in (None, document):
                file.write(separator)
            for ids in tokenizer.encode_chunks(text for _, _, text in chunks):
                file.write(ids.astype(dtype).tobytes())
            previous = document
    corpus.check_unchanged()


def load_nanogpt(folder: Path, wanted: str | Tokenizer) -> Dataset:
    """Map the train.bin and val.bin that one of nanoGPT's prepare.py scripts wrote."""
    own = read_meta(folder / "meta.pkl")
    if isinstance(wanted, Tokenizer):
        same = wanted.tokens[: wanted.eot] == own.tokens if own else wanted.name == "gpt2"
        if not same:
            raise UserError(
                f"{folder} was tokenized with another vocabulary than this model's. "
                "Give --dataset the text itself, or train a new model."
            )
    tokenizer = wanted if isinstance(wanted, Tokenizer) else own or load_gpt2()
    for path in (folder / name for name in SPLITS):
        if not path.is_file() or not path.stat().st_size or path.stat().st_size % 2:
            raise UserError(f"{path} is missing, empty or cut short. Prepare the folder again.")
        largest = max(np.frombuffer(block, "<u2").max() for block in blocks(path))
        if largest >= tokenizer.vocab_size:
            raise UserError(
                f"{path} holds the id {largest}, but its {tokenizer.name} vocabulary has only "
                f"{tokenizer.vocab_size}. It must be uint16, beside the meta.pkl written with it."
            )
    train = np.memmap(folder / "train.bin", "<u2", "r")
    val = np.memmap(folder / "val.bin", "<u2", "r")[-MAX_VAL:]
    sums = file_hash(folder / "train.bin"), hashlib.sha256(val.tobytes()).hexdigest()
    return Dataset(train, val, tokenizer, fingerprint(*sums))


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
