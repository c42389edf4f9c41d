"""A saved tokenizer (Tokenizer.to_dict) as the byte-level BPE vocabulary of a GGUF file.

A GGUF file cannot hold the pattern that splits text into words: it names one of llama.cpp's
pre-tokenizers. GPT-2's is among them, but that of our `bpe` is not. A pattern that splits less
will nearly do, because no merge that we learned crosses the edge of one of our words.
"""

import re
from dataclasses import dataclass

from nanokimi.export.tokenizer import EOT, Json, merges, spell, text_tokens

NORMAL = 1
CONTROL = 3
USER_DEFINED = 4  # llama.cpp finds these in the text as they stand, before it splits words

# The two pre-tokenizers that split least, each with the tokens that it could cut apart.
# "superbpe" splits only at digits, and "poro-chat" only at these separators.
SEPARATORS = r"\s().,!?|…。，、।۔،"
CUT_BY = {
    "superbpe": r".\d",
    "poro-chat": rf"\s $|[^{SEPARATORS}][{SEPARATORS}]|(?! )[{SEPARATORS}][^{SEPARATORS}]",
}


@dataclass
class Vocabulary:
    pre_tokenizer: str
    names: list[str]  # by id. The last is end-of-text, even if the run has no such token
    types: list[int]
    merges: list[str]


def vocabulary(saved: Json) -> Vocabulary:
    tokens = text_tokens(saved)
    pre_tokenizer = "gpt-2"
    whole: dict[int, str] = {}
    if saved["name"] == "gpt2":
        pairs = merges(tokens)
    elif saved["name"] == "bpe":
        pre_tokenizer = min(CUT_BY, key=lambda name: len(_cut_tokens(tokens, name)))
        whole = _cut_tokens(tokens, pre_tokenizer)
        # Whitespace merges first: in our pattern, a run of it keeps its last space from the word.
        pairs = sorted(merges(tokens), key=lambda pair: not b"".join(pair).isspace())
    else:
        pairs = _character_merges(tokens)

    names = [whole.get(i, spell(token)) for i, token in enumerate(tokens)]
    types = [USER_DEFINED if i in whole else NORMAL for i in range(len(tokens))]
    pairs = pairs or [[b"\xff", b"\xff"]]  # llama.cpp insists on one; UTF-8 never holds this one
    spelled = [f"{spell(left)} {spell(right)}" for left, right in pairs]
    return Vocabulary(pre_tokenizer, [*names, EOT], [*types, CONTROL], spelled)


def _cut_tokens(tokens: list[bytes], pre_tokenizer: str) -> dict[int, str]:
    """The text, by id, of the tokens to protect from a pre-tokenizer as USER_DEFINED."""
    spellings = {spell(token): token for token in tokens}
    found = {}
    for i, token in enumerate(tokens):
        try:
            text = token.decode()
        except UnicodeDecodeError:  # part of a character, which cannot be searched for
            continue
        is_taken = spellings.get(text, token) != token  # no two tokens may have one name
        if re.search(CUT_BY[pre_tokenizer], text) and not is_taken:
            found[i] = text
    return found


def _character_merges(tokens: list[bytes]) -> list[list[bytes]]:
    """Build each character a byte at a time. llama.cpp needs no token for the steps between."""
    prefixes: set[bytes] = set()
    for token in tokens:
        prefixes.update(token[:end] for end in range(2, len(token) + 1))
    return [[prefix[:-1], prefix[-1:]] for prefix in sorted(prefixes)]
