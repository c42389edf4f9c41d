"""A dataset's clean documents in the cache, split but not yet tokenized."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nanokimi.errors import UserError
from nanokimi.files import read_json, write_json
from nanokimi.notes import note

from .cache import Spool, cached
from .documents import Chunk, Corpus
from .split import SPLITS, by_document, document_lengths, split

CACHE_VERSION = 5  # raise it whenever the same files and settings would give other tokens
SIDES = ("train", "val")
SHORT_DOCUMENT = 300  # characters, on average


@dataclass(frozen=True)
class Text:
    folder: Path
    n_files: int
    n_sorted: int  # files of sorted lines
    n_documents: int
    length: int  # in characters
    training_bytes: int
    is_list: bool  # its documents are lines, so end-of-text stands for a line end
    has_line_ends: bool  # within its documents
    held_out: str  # what validates, in words

    def side(self, name: str) -> Spool[Chunk]:
        return Spool(self.folder / f"{name}.jsonl")

    @property
    def has_short_documents(self) -> bool:
        return self.n_documents >= 10 and self.length <= SHORT_DOCUMENT * self.n_documents

    def unseen(self, documents: Iterable[str]) -> set[str]:
        """Those that are not a document of the training split."""
        trained_on = ("".join(chunks).strip() for _, chunks in by_document(self.side("train")))
        return set(documents).difference(trained_on)


def load_text(dataset: str, encoding: str, text_field: str, documents: str, val_split: str) -> Text:
    if val_split not in SPLITS:
        raise UserError(f"--val_split={val_split} is unknown. Choose spread or end.")
    corpus = Corpus(dataset, encoding, text_field, documents)
    key = (CACHE_VERSION, corpus.identity, val_split)
    folder, _ = cached("documents", key, lambda folder: write_text(corpus, val_split, folder))
    about = read_json(folder / "about.json")
    for kind, count in about.pop("skipped").items():
        note(f"{dataset}: skipped {count:,} {kind}")
    return Text(folder, **about)


def write_text(corpus: Corpus, val_split: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        whole = Spool(Path(scratch, "whole"), corpus.read())
        n_documents = 0
        length = 0
        for _, document_length in document_lengths(whole):
            n_documents += 1
            length += document_length
        if length < 2:
            raise UserError(f"{corpus.name} is empty, or nearly. Give --dataset some more text.")

        held_out, sided = split(whole, length, val_split, Path(scratch))
        sides = {side: Spool[Chunk](folder / f"{side}.jsonl") for side in SIDES}
        n_bytes = dict.fromkeys(SIDES, 0)
        has_line_ends = False
        for side, document, chunk in sided:
            has_line_ends |= "\n" in chunk
            sides[side].write((document, chunk))
            n_bytes[side] += len(chunk.encode())
        for spool in sides.values():
            spool.close()

    about = dict(
        n_files=corpus.n_files,
        n_sorted=corpus.n_sorted,
        n_documents=n_documents,
        length=length,
        training_bytes=n_bytes["train"],
        is_list=corpus.listed_length > length / 2,
        has_line_ends=has_line_ends,
        held_out=held_out,
        skipped=+corpus.skipped,
    )
    write_json(folder / "about.json", about)
