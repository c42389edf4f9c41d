"""From `--dataset` to memory-mapped tokens: read, split, tokenize, cache."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

from nanokimi.errors import UserError
from nanokimi.files import blocks, cache_folder, file_hash, progress, read_json
from nanokimi.notes import note

from . import nanogpt
from .baseline import Baseline, kneser_ney_baseline
from .cache import cached
from .documents import Chunk
from .folders import find_files, path_of
from .overlap import copied_share
from .split import MAX_VAL, by_document
from .text import SIDES, Text, load_text
from .tokenizer import NAMES, Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_gpt2

BPE_SAMPLE = 8_000_000  # bytes that a vocabulary is learnt from; each can cost 35 more to learn
MAX_VOCAB_SIZE = 1 << 20


@dataclass(kw_only=True)
class DataSettings:
    dataset: str = "python"  # a text, a table or records; a folder; "shakespeare" or "python"
    tokenizer: Literal["byte", "char", "bpe", "gpt2"] = "bpe"  # how text becomes tokens
    vocab_size: int = 2048  # tokens for bpe to learn; by default a small text gets fewer
    encoding: str = "auto"  # of the text files, where it is not detected rightly
    text_field: str = "text"  # the column or field that holds a record's text
    documents: Literal["auto", "lines", "whole"] = "auto"  # lines: each is one; auto: if sorted
    val_split: Literal["spread", "end"] = "spread"  # validate on a fair sample, or the last 10%


@dataclass(frozen=True, eq=False)
class Dataset:
    train: np.ndarray
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens and the split; checkpoints hold it, so it cannot change
    path: str = ""  # absolute, or empty for a text that is built in
    text: Text | None = None  # None if it came as tokens

    @property
    def is_list(self) -> bool:
        return self.text is not None and self.text.is_list

    def n_bytes(self, tokens: np.ndarray) -> int:
        """Of the text that these tokens stand for."""
        n_line_ends = np.count_nonzero(tokens == self.tokenizer.eot) if self.is_list else 0
        return int(self.tokenizer.byte_lengths[tokens].sum() + n_line_ends)

    def baseline(self) -> Baseline:
        return kneser_ney_baseline(self.train, self.val, self.tokenizer, self.is_list)

    def share_in_train(self, tokens: np.ndarray, n_bytes: int) -> float:
        """The share of these tokens that repeat the training split, n_bytes or more at a time."""
        bytes_per_token = max(1, self.tokenizer.byte_lengths[self.val].mean())
        return copied_share(tokens, self.train, max(2, round(n_bytes / bytes_per_token)))


def load_dataset(
    dataset: str | Path,
    tokenizer: str | Tokenizer = "byte",
    vocab_size: int = 1024,
    encoding: str = "auto",
    text_field: str = "text",
    documents: str = "auto",
    val_split: str = "spread",
) -> Dataset:
    """Prepare a dataset, unless the cache has it, and map its tokens. See docs/data.md."""
    dataset = os.fspath(dataset)
    if isinstance(tokenizer, str) and tokenizer not in NAMES:
        raise UserError(f"--tokenizer={tokenizer} is unknown. Choose from {', '.join(NAMES)}.")
    if tokenizer == "bpe" and not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(
            f"--vocab_size={vocab_size} must be from 257 (the bytes and end-of-text) "
            f"to {MAX_VOCAB_SIZE}."
        )
    if folder := nanogpt.folder_of(dataset):
        return replace(load_nanogpt(folder, tokenizer), path=path_of(dataset))

    text = load_text(dataset, encoding, text_field, documents, val_split)
    if isinstance(tokenizer, str):
        tokenizer = make_tokenizer(tokenizer, text, vocab_size)
    separator = separator_for(tokenizer, text, documents)

    def tokenize(folder: Path) -> None:
        previous = None
        with progress("tokenizing", text.length, unit="characters") as bar:
            for side in SIDES:
                with open(folder / f"{side}.bin", "wb") as file:
                    for document, chunks in by_document(counting(text.side(side), bar)):
                        if previous not in (None, document):  # else the split runs through it
                            file.write(separator)
                        for ids in tokenizer.encode_chunks(chunks):
                            file.write(ids.astype(id_type(tokenizer)).tobytes())
                        previous = document

    folder, checksums = cached("ids", (text.folder.name, tokenizer.to_dict()), tokenize)
    return replace(mapped(folder, checksums, tokenizer), path=path_of(dataset), text=text)


def dataset_for(
    cfg: DataSettings, vocabulary: dict | None = None, trained_on: str | None = None
) -> Dataset:
    """The dataset that train.py's settings name. An earlier run's vocabulary overrides theirs.

    `trained_on` is the fingerprint of the tokens that a run must go on with.
    """
    reading = (cfg.encoding, cfg.text_field, cfg.documents, cfg.val_split)
    if not vocabulary:
        return load_dataset(cfg.dataset, cfg.tokenizer, cfg.vocab_size, *reading)
    tokenizer = Tokenizer.from_dict(vocabulary)
    if not trained_on:
        return load_dataset(cfg.dataset, tokenizer, cfg.vocab_size, *reading)

    files = find_files(cfg.dataset)
    try:
        data = load_dataset(cfg.dataset, tokenizer, cfg.vocab_size, *reading)
        if data.fingerprint == trained_on:
            return data
        reason = "it gives other tokens"
    except UserError as error:
        reason = str(error).removesuffix(".")
    if data_as_released := released_tokens(trained_on, tokenizer, files):
        note(f"reading {cfg.dataset} as an earlier nanokimi did, when this run began")
        return replace(data_as_released, path=path_of(cfg.dataset))
    raise UserError(
        f"the text of dataset={cfg.dataset} is not the one that this run was trained on: {reason}. "
        "Either it has changed, or an earlier nanokimi misread it and those tokens are no longer "
        "in the cache. Give the old text, or start from the run's weights with --init_from=RUN"
    )


def released_tokens(trained_on: str, tokenizer: Tokenizer, files: list[Path]) -> Dataset | None:
    """The tokens that an earlier release left in the cache, unless the text is newer than they."""
    last_edit = max((path.stat().st_mtime for path in files), default=math.inf)
    for manifest in cache_folder().glob("tokens/*/checksums.json"):
        with suppress(OSError, ValueError, KeyError):
            listed = read_json(manifest)
            if fingerprint(listed) == trained_on and last_edit <= manifest.stat().st_mtime:
                checksums = {name: file_hash(manifest.parent / name) for name in nanogpt.FILES}
                if fingerprint(checksums) == trained_on:
                    return mapped(manifest.parent, checksums, tokenizer)
    return None


def all_tokens(
    dataset: str, tokenizer: Tokenizer, encoding: str, text_field: str, documents: str
) -> Dataset:
    """A whole dataset as the validation split, to evaluate a model on."""
    if folder := nanogpt.folder_of(dataset):
        nanogpt.checked_tokenizer(folder, tokenizer)
        parts = [folder / name for name in nanogpt.FILES]
        key = list(map(file_hash, parts))
        entry, _ = cached("ids", key, lambda entry: concatenate(parts, entry / "val.bin"))
        tokens = np.memmap(entry / "val.bin", "<u2", "r")
        return Dataset(tokens[:0], tokens, tokenizer, "")
    return load_dataset(dataset, tokenizer, 0, encoding, text_field, documents, val_split="all")


def training_bytes(cfg: DataSettings) -> int:
    """Of the training split, or 0 if it came as tokens."""
    if nanogpt.folder_of(cfg.dataset):
        return 0
    text = load_text(cfg.dataset, cfg.encoding, cfg.text_field, cfg.documents, cfg.val_split)
    return text.training_bytes


def concatenate(paths: list[Path], target: Path) -> None:
    with open(target, "wb") as file:
        for path in paths:
            file.writelines(blocks(path))


def counting(text: Iterable[Chunk], bar: tqdm) -> Iterator[Chunk]:
    for document, chunk in text:
        bar.update(len(chunk))
        yield document, chunk


def make_tokenizer(name: str, text: Text, vocab_size: int) -> Tokenizer:
    if name == "byte":
        return byte_tokenizer()
    if name == "gpt2":
        return load_gpt2()

    def learn(folder: Path) -> None:
        if name == "char":
            chunks = (chunk for side in SIDES for _, chunk in text.side(side))
            learnt = char_tokenizer(chunks, has_eot=text.n_documents > 1)
        else:
            learnt = bpe_tokenizer(training_sample(text), vocab_size)
        (folder / "tokenizer.json").write_text(json.dumps(learnt.to_dict()))

    key = (text.folder.name, name, vocab_size if name == "bpe" else None)
    folder, _ = cached("tokenizers", key, learn)
    return Tokenizer.from_dict(read_json(folder / "tokenizer.json"))


def training_sample(text: Text) -> list[str]:
    """At most about BPE_SAMPLE bytes, spread evenly over the training split."""
    sample = []
    characters_read = 0
    bytes_taken = 0
    for _, chunk in text.side("train"):
        if bytes_taken / BPE_SAMPLE <= characters_read / text.length:
            bytes_taken += len(chunk.encode())
            sample.append(chunk)
        characters_read += len(chunk)
    return sample


def separator_for(tokenizer: Tokenizer, text: Text, documents: str) -> bytes:
    """The id between documents. An earlier run's vocabulary may lack end-of-text."""
    if tokenizer.eot is not None:
        ids = [tokenizer.eot]
    elif text.n_documents > 1 and documents != "whole":
        ids = tokenizer.encode("\n")
    else:
        ids = []
    return np.array(ids, id_type(tokenizer)).tobytes()


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def fingerprint(checksums: dict[str, str]) -> str:
    return hashlib.sha256((checksums["train.bin"] + checksums["val.bin"]).encode()).hexdigest()


def mapped(folder: Path, checksums: dict[str, str], tokenizer: Tokenizer) -> Dataset:
    def ids(path: Path) -> np.ndarray:  # an empty file cannot be mapped
        dtype = id_type(tokenizer)
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)

    train = ids(folder / "train.bin")
    val = ids(folder / "val.bin")
    return Dataset(train, val, tokenizer, fingerprint(checksums))


def load_nanogpt(folder: Path, wanted: str | Tokenizer) -> Dataset:
    """Map the train.bin and val.bin that one of nanoGPT's prepare.py scripts wrote."""
    tokenizer = nanogpt.checked_tokenizer(folder, wanted)
    train = np.memmap(folder / "train.bin", "<u2", "r")
    val = np.memmap(folder / "val.bin", "<u2", "r")[-MAX_VAL:]
    checksums = {
        "train.bin": file_hash(folder / "train.bin"),
        "val.bin": hashlib.sha256(val.tobytes()).hexdigest(),
    }
    return Dataset(train, val, tokenizer, fingerprint(checksums))
