"""Text to ids and back. Every tokenizer is a table of the bytes that each id stands for."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nanokimi.errors import UserError

from .cache import download

if TYPE_CHECKING:
    from tiktoken import Encoding

NAMES = ("char", "byte", "bpe", "gpt2")
GPT2_URLS = [  # where tiktoken gets it, then the same file elsewhere
    "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/encoder.json",
    "https://huggingface.co/openai-community/gpt2/resolve/main/vocab.json",
]
GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
# BPE merges bytes only within the words that a pattern finds. Ours is a plainer GPT-2 pattern
# that keeps marks (\p{M}, such as the vowels of Hindi and Thai) inside their words.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BPE_PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+"
# Matches up to the last place where both patterns surely end a word, so a cut changes no token.
LAST_WORD_END = re.compile(r".*(\S(?=[ \t\n])|[^\W_](?=[,.，。]))", re.DOTALL)
MAX_PIECE = 1 << 16  # characters encoded at a time
N_CODE_POINTS = 0x110000  # in Unicode


@dataclass(frozen=True)
class Tokenizer:
    name: str
    tokens: list[bytes] = field(repr=False)  # by id, which for BPE is also the order of merging
    eot: int | None = None  # the end-of-text id: the last one, and it stands for no bytes
    pattern: str | None = None  # BPE only

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array([len(token) for token in self.tokens], dtype=np.int64)

    def encode(self, text: str) -> list[int]:
        # Python passes on the bytes of a command line that it cannot decode as lone surrogates.
        text = re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", text)
        text = text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
        pieces = list(self.encode_chunks([text]))
        return np.concatenate(pieces).tolist()

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """Encode one text of any length. The ids do not depend on where its chunks were cut."""
        text = ""
        for chunk in chunks:
            text += chunk
            start = 0
            while len(text) - start > MAX_PIECE:
                words = LAST_WORD_END.match(text, start, start + MAX_PIECE)
                end = words.end() if words else start + MAX_PIECE
                yield self._encode_piece(text[start:end])
                start = end
            text = text[start:]
        yield self._encode_piece(text)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Decode ids as they come, holding a character back until all its bytes are there."""
        return codecs.iterdecode((self.tokens[i] for i in ids), "utf-8", "replace")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON. Checkpoints hold it, so the format (see docs/data.md) cannot change."""
        tokens = [token.hex() for token in self.tokens]
        return {"name": self.name, "tokens": tokens, "eot": self.eot, "pattern": self.pattern}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Tokenizer":
        try:
            tokens = [bytes.fromhex(token) for token in saved["tokens"]]
            if saved["name"] not in NAMES or saved["eot"] not in (None, len(tokens) - 1):
                raise ValueError("unknown name, or tokens missing")
            return cls(saved["name"], tokens, saved["eot"], saved["pattern"])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"the saved tokenizer is damaged: {error!r}") from None

    def _encode_piece(self, text: str) -> np.ndarray:
        if self.name == "byte":
            return np.frombuffer(text.encode(), np.uint8)
        if self.name != "char":
            return np.array(self._tiktoken.encode_ordinary(text), np.int32)
        ids = self._id_of_code_point[code_points(text)]
        if (ids < 0).any():
            char = text[ids.argmin()]
            raise UserError(
                f"the character {char!r} (U+{ord(char):04X}) is not in this model's vocabulary. "
                "Leave it out, or train a model with --tokenizer=byte or bpe, which take any text."
            )
        return ids

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        table = np.full(N_CODE_POINTS, -1, np.int32)
        known = code_points(b"".join(self.tokens).decode())
        table[known] = np.arange(len(known))
        return table

    @cached_property
    def _tiktoken(self) -> "Encoding":
        from tiktoken import Encoding

        assert self.pattern
        ranks = {token: i for i, token in enumerate(self.tokens) if token}
        return Encoding(self.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={})


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def with_eot(name: str, tokens: list[bytes], pattern: str | None = None) -> Tokenizer:
    return Tokenizer(name, [*tokens, b""], len(tokens), pattern)


def byte_tokenizer() -> Tokenizer:
    return with_eot("byte", [bytes([i]) for i in range(256)])


def char_tokenizer(texts: Iterable[str], has_eot: bool) -> Tokenizer:
    """The sorted characters of the texts, as in nanoGPT."""
    chars: set[str] = set()
    for text in texts:
        chars.update(text)
    tokens = [char.encode() for char in sorted(chars)]
    return with_eot("char", tokens) if has_eot else Tokenizer("char", tokens)


def bpe_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    try:
        import rustbpe
    except ImportError:
        raise UserError(
            "learning a bpe vocabulary needs rustbpe: pip install rustbpe. "
            "Where it does not install, use --tokenizer=byte, char or gpt2."
        ) from None

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter(texts), vocab_size - 1, pattern=BPE_PATTERN)
    tokens = [bytes(token) for token, _ in trainer.get_mergeable_ranks()]  # in order of rank
    return with_eot("bpe", list(dict.fromkeys(tokens)), BPE_PATTERN)


def load_gpt2() -> Tokenizer:
    remedy = "GPT-2's vocabulary needs the network once; --tokenizer=bpe, byte and char never do."
    path = download("gpt2-vocab.json", GPT2_URLS, GPT2_SHA256, remedy)
    ids = json.loads(path.read_bytes())
    # The file spells a visible byte as itself, and the other 68 as the characters from 256 on.
    invisible = [i for i in range(256) if not chr(i).isprintable() or chr(i) == " "]
    to_byte = dict(enumerate(invisible, start=256))
    words = sorted(ids, key=ids.get)[:-1]  # the last is <|endoftext|>
    tokens = [word.translate(to_byte).encode("latin-1") for word in words]
    return with_eot("gpt2", tokens, GPT2_PATTERN)
