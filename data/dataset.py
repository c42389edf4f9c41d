"""From `--dataset` to memory-mapped tokens: split, tokenize, cache."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nanokimi.errors import UserError
from nanokimi.util.files import blocks, file_hash
from nanokimi.util.notes import muted, note

from .baseline import Baseline, kneser_ney_baseline
from .cache import cached
from .first_reader import Corpus as ReleasedCorpus
from .first_reader import SecondCorpus
from .folders import walk
from .formats import read_documents
from .nanogpt import PlainUnpickler as PlainUnpickler
from .nanogpt import check_ids, read_meta, refuse_lookalikes
from .overlap import copied_share
from .records import DEFAULT_FIELD
from .sources import BUILT_IN, Corpus, find_files, find_sources
from .tokenizer import NAMES, Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_gpt2

if TYPE_CHECKING:
    from train import Settings

CACHE_VERSION = 2  # raise it whenever the same Corpus.identity would give other tokens
SPLITS = ("train.bin", "val.bin")
MAX_VAL = 2_000_000  # characters (tokens, for a val.bin), so that evaluating stays quick
BPE_SAMPLE = 8_000_000  # bytes that a vocabulary is learnt from; each can cost 35 more to learn
DEFAULT_VOCAB_SIZE = 1024
MAX_VOCAB_SIZE = 1 << 20


@dataclass(frozen=True, eq=False)
class Dataset:
    train: np.ndarray
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens and the split; checkpoints hold it, so it cannot change
    n_files: int = 0  # 0 when unknown, as for nanoGPT's tokens
    n_documents: int = 0  # likewise
    path: str = ""  # absolute, or empty for a text that is built in

    def baseline(self) -> Baseline:
        return kneser_ney_baseline(self.train, self.val, self.tokenizer)

    def share_in_train(self, tokens: np.ndarray, n_bytes: int) -> float:
        """The share of these tokens that repeat the training split, n_bytes or more at a time."""
        bytes_per_token = max(1, self.tokenizer.byte_lengths[self.val].mean())
        return copied_share(tokens, self.train, max(2, round(n_bytes / bytes_per_token)))


def dataset_for(cfg: "Settings", vocabulary: dict | None = None) -> Dataset:
    """The dataset that train.py's settings name.

    An earlier run's vocabulary overrides theirs. When that run is being resumed, the vocabulary
    also has the "fingerprint" of the tokens that it trained on.
    """

    def load(tokenizer: str | Tokenizer) -> Dataset:
        return load_dataset(cfg.dataset, tokenizer, cfg.vocab_size, cfg.encoding, cfg.text_field)

    if not vocabulary:
        data = load(cfg.tokenizer)
        note_unused_tokenizer_settings(cfg, data.tokenizer)
        return data

    tokenizer = Tokenizer.from_dict(vocabulary)
    trained_on = vocabulary.get("fingerprint")
    try:
        data = load(tokenizer)
    except UserError:
        if trained_on and (released := load_as_released(cfg, tokenizer, trained_on)):
            return released
        raise
    if trained_on and trained_on != data.fingerprint:
        return load_as_released(cfg, tokenizer, trained_on) or data
    return data


def load_dataset(
    dataset: str,
    tokenizer: str | Tokenizer = "byte",
    vocab_size: int = DEFAULT_VOCAB_SIZE,
    encoding: str = "auto",
    text_field: str = "text",
) -> Dataset:
    """Prepare a dataset, unless the cache has it, and map its tokens. See docs/data.md."""
    if isinstance(tokenizer, str) and tokenizer not in NAMES:
        raise UserError(f"--tokenizer={tokenizer} is unknown. Choose from {', '.join(NAMES)}.")
    if tokenizer == "bpe" and not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(
            f"--vocab_size={vocab_size} must be from 257 (the bytes and end-of-text) "
            f"to {MAX_VOCAB_SIZE}."
        )
    if folder := nanogpt_folder(dataset):
        refuse_lookalikes(folder)
        note_unused_reading_settings(folder, encoding, text_field)
        return replace(load_nanogpt(folder, tokenizer), path=str(folder.resolve()))

    corpus = Corpus(dataset, encoding, text_field)
    if isinstance(tokenizer, str):
        tokenizer = make_tokenizer(tokenizer, corpus, vocab_size)
    path = "" if dataset in BUILT_IN else os.path.realpath(os.path.expanduser(dataset))
    return replace(tokenize(corpus, tokenizer), path=path)


def all_tokens(
    path: str, tokenizer: Tokenizer, encoding: str = "auto", text_field: str = "text"
) -> np.ndarray:
    """The tokens of a whole dataset, memory-mapped and not split, to evaluate a model on."""
    if folder := nanogpt_folder(path):
        data = load_dataset(path, tokenizer, encoding=encoding, text_field=text_field)
        parts = [folder / name for name in SPLITS]
        key: object = (data.fingerprint, file_hash(folder / "val.bin"))
        entry, _ = cached("tokens", key, lambda entry: concatenate(parts, entry / "all.bin"))
        return np.memmap(entry / "all.bin", "<u2", "r")

    corpus = Corpus(path, encoding, text_field)

    def build(entry: Path) -> None:
        chunks = (("all", document, text) for document, text in corpus.read("tokenizing"))
        if write_parts(entry, chunks, tokenizer) == 0:
            raise UserError(f"{path} is empty. Give some text.")

    entry, _ = cached_reading(corpus, "tokens", (tokenizer.to_dict(), "all"), build)
    return np.memmap(entry / "all.bin", id_type(tokenizer), "r")


def training_bytes(
    dataset: str, encoding: str = "auto", text_field: str = "text", limit: int = 2_000_000
) -> int | None:
    """The UTF-8 bytes of the training split, counted up to `limit`. None for nanoGPT's tokens.

    It reads little more than `limit` characters, and leaves the notes to `load_dataset`.
    """
    if nanogpt_folder(dataset):
        return None
    if dataset in BUILT_IN:
        find_files(dataset)  # aloud, since it may download
    texts = []
    length = 0
    with muted():
        for source in find_sources(dataset, encoding, text_field):
            with open(source.path, "rb") as raw:
                for text in read_documents(source, raw, text_field):
                    texts.append(text)
                    length += len(text)
                    if training_length(length) >= limit:
                        return limit
    return min(limit, len("".join(texts)[: training_length(length)].encode()))


def training_length(length: int) -> int:
    """How many of a text's characters train. The last 10% validate."""
    return max(length * 9 // 10, length - MAX_VAL)


def cached_reading(
    corpus: Corpus, kind: str, settings: tuple, build: Callable[[Path], object]
) -> tuple[Path, dict[str, str]]:
    """What `build` makes of a corpus. The readers' notes are cached with it, and given again."""

    def build_with_notes(folder: Path) -> None:
        build(folder)
        corpus.check_unchanged()
        (folder / "notes.json").write_text(json.dumps(sorted(corpus.notes)))

    folder, checksums = cached(kind, (CACHE_VERSION, corpus.identity, *settings), build_with_notes)
    if "notes.json" in checksums:  # earlier releases kept none
        for number, remark in json.loads((folder / "notes.json").read_bytes()):
            corpus.warn(number, remark)
    return folder, checksums


def tokenize(corpus: Corpus, tokenizer: Tokenizer) -> Dataset:
    folder, checksums = cached_reading(
        corpus, "tokens", (tokenizer.to_dict(),), lambda at: write_tokens(at, corpus, tokenizer)
    )
    return Dataset(
        train=np.memmap(folder / "train.bin", id_type(tokenizer), "r"),
        val=np.memmap(folder / "val.bin", id_type(tokenizer), "r"),
        tokenizer=tokenizer,
        fingerprint=fingerprint(checksums["train.bin"], checksums["val.bin"]),
        n_files=corpus.n_files,
        n_documents=count_documents(folder, tokenizer),
    )


def count_documents(folder: Path, tokenizer: Tokenizer) -> int:
    counted = folder / "n_documents.txt"
    if counted.exists():
        return int(counted.read_text())
    # The first release kept no count, but its separators give one.
    if tokenizer.eot is None:
        return 0
    n_separators = 0
    for name in SPLITS:
        for block in blocks(folder / name):
            ids = np.frombuffer(block, id_type(tokenizer))
            n_separators += int(np.count_nonzero(ids == tokenizer.eot))
    return n_separators + 1


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def fingerprint(train_sha256: str, val_sha256: str) -> str:
    return hashlib.sha256((train_sha256 + val_sha256).encode()).hexdigest()


def split(corpus: Corpus, task: str) -> Iterator[tuple[str, int, str]]:
    """The text as ("train" or "val", document, chunk)."""
    left_to_train = training_length(corpus.length)
    for document, chunk in corpus.read(task):
        train = chunk[:left_to_train]
        val = chunk[left_to_train:]
        if train:
            yield "train", document, train
        if val:
            yield "val", document, val
        left_to_train -= len(train)


def training_sample(corpus: Corpus) -> Iterator[str]:
    """At most about BPE_SAMPLE bytes, spread evenly over the training split."""
    characters_read = 0
    bytes_taken = 0
    for part, _, chunk in split(corpus, "sampling"):
        if part == "train" and bytes_taken / BPE_SAMPLE <= characters_read / corpus.length:
            bytes_taken += len(chunk.encode())
            yield chunk
        characters_read += len(chunk)


def make_tokenizer(name: str, corpus: Corpus, vocab_size: int) -> Tokenizer:
    if name == "byte":
        return byte_tokenizer()
    if name == "gpt2":
        return load_gpt2()

    def learn(folder: Path) -> None:
        if name == "char":
            learnt = char_tokenizer(corpus.read("finding the characters"))
        else:
            learnt = bpe_tokenizer(list(training_sample(corpus)), vocab_size)
        (folder / "tokenizer.json").write_text(json.dumps(learnt.to_dict()))

    settings = (name, vocab_size if name == "bpe" else None)
    folder, _ = cached_reading(corpus, "tokenizers", settings, learn)
    tokenizer = Tokenizer.from_dict(json.loads((folder / "tokenizer.json").read_bytes()))
    if name == "bpe" and tokenizer.vocab_size < vocab_size:
        note(
            f"the text of {corpus.name} is enough for {tokenizer.vocab_size} tokens, "
            f"not --vocab_size={vocab_size}"
        )
    return tokenizer


def write_tokens(folder: Path, corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Write train.bin and val.bin, and how many documents they hold."""
    n_documents = write_parts(folder, split(corpus, "tokenizing"), tokenizer)
    (folder / "n_documents.txt").write_text(str(n_documents))


def write_parts(folder: Path, chunks: Iterable[tuple[str, int, str]], tokenizer: Tokenizer) -> int:
    """Write each (part, document, text) to the part's .bin file, and count the documents.

    An end-of-text id stands between documents, if the vocabulary has one.
    """
    dtype = id_type(tokenizer)
    separator = b"" if tokenizer.eot is None else np.array(tokenizer.eot, dtype).tobytes()
    n_documents = 0
    previous = None
    for part, chunks_of_part in groupby(chunks, lambda chunk: chunk[0]):
        with open(folder / f"{part}.bin", "wb", buffering=1 << 16) as file:
            for document, chunks_of_document in groupby(chunks_of_part, lambda chunk: chunk[1]):
                if document != previous:  # else the split runs through this document
                    file.write(separator if n_documents else b"")
                    n_documents += 1
                for ids in tokenizer.encode_chunks(text for _, _, text in chunks_of_document):
                    file.write(ids.astype(dtype).tobytes())
                previous = document
    return n_documents


def concatenate(paths: list[Path], target: Path) -> None:
    with open(target, "wb") as file:
        for path in paths:
            file.writelines(blocks(path))


def nanogpt_folder(dataset: str) -> Path | None:
    path = Path(os.path.expanduser(dataset))
    has_tokens = any(os.path.isfile(path / name) for name in SPLITS)
    return path if has_tokens and dataset not in ("", *BUILT_IN) else None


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
        tokenizer = wanted
    else:
        tokenizer = own or load_gpt2()
    for name in SPLITS:
        check_ids(folder / name, tokenizer)
    train = np.memmap(folder / "train.bin", "<u2", "r")
    val = np.memmap(folder / "val.bin", "<u2", "r")[-MAX_VAL:]
    val_sha256 = hashlib.sha256(val.tobytes()).hexdigest()
    return Dataset(train, val, tokenizer, fingerprint(file_hash(folder / "train.bin"), val_sha256))


def load_as_released(cfg: "Settings", tokenizer: Tokenizer, trained_on: str) -> Dataset | None:
    """The dataset as an earlier release read it, if that gives the tokens that a run trained on."""
    with muted():
        readings = released_readings(cfg, tokenizer)
        data = next((data for data in readings if data.fingerprint == trained_on), None)
    if data:
        note(f"reading {cfg.dataset} as an earlier nanokimi did, when this run began")
    elif not nanogpt_folder(cfg.dataset) and not is_read_as_ever(cfg.dataset):
        note(
            f"if {cfg.dataset} has not changed, an earlier nanokimi misread it, and those tokens "
            "are no longer in the cache. Then the run cannot resume, but --init_from=RUN starts "
            "from its weights"
        )
    return data


def is_read_as_ever(dataset: str) -> bool:
    """Whether, by their names, all its files are of kinds that no release has misread."""
    return all(path.suffix in (".txt", ".md", ".py", ".jsonl") for path in find_files(dataset))


def released_readings(cfg: "Settings", tokenizer: Tokenizer) -> Iterator[Dataset]:
    if folder := nanogpt_folder(cfg.dataset):
        with suppress(UserError):
            yield load_nanogpt(folder, tokenizer)
        return
    paths = find_files(cfg.dataset)
    choices: list[tuple[type[ReleasedCorpus | SecondCorpus], list[Path]]]
    choices = [(SecondCorpus, paths), (ReleasedCorpus, paths)]
    if cfg.dataset not in BUILT_IN:
        # The first also read any export that lay in the folder. An earlier run made it fail.
        root = Path(os.path.expanduser(cfg.dataset))
        with_exports = list(walk(root, leave_out=("run", "comparison")))
        if with_exports != paths:
            choices.append((ReleasedCorpus, with_exports))
    for reader, paths in choices:
        with suppress(UserError):
            yield tokenize(reader(cfg.dataset, paths, cfg.encoding, cfg.text_field), tokenizer)


def note_unused_reading_settings(folder: Path, encoding: str, text_field: str) -> None:
    if encoding != "auto":
        note(f"--encoding={encoding} has no effect: {folder} holds tokens, not text")
    if text_field != DEFAULT_FIELD:
        note(f"--text_field={text_field} has no effect: {folder} holds tokens, not records")


def note_unused_tokenizer_settings(cfg: "Settings", used: Tokenizer) -> None:
    """A setting at its default may not have been asked for, so it gets no note."""
    if cfg.tokenizer not in ("bpe", used.name):
        note(f"--tokenizer={cfg.tokenizer} has no effect: {cfg.dataset} holds {used.name} tokens")
    if used.name != "bpe" and cfg.vocab_size not in (DEFAULT_VOCAB_SIZE, used.vocab_size):
        note(
            f"--vocab_size={cfg.vocab_size} has no effect: only bpe learns a vocabulary, "
            f"and {used.name} has {used.vocab_size:,} tokens for {cfg.dataset}"
        )
