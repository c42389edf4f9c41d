"""The tokenizers against plain references, on any text."""

import inspect
import textwrap
from unittest.mock import patch

import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data import Tokenizer
from data import tokenizer as module
from data.tokenizer import bpe_tokenizer, byte_tokenizer, char_tokenizer, load_gpt2
from nanokimi.errors import UserError

WORDS = [*"ab1_,.'s \n\t\x1c\xa0é\u0301天，。कि🙂\0\ufeff", "  ", " the", "'ll", "<|endoftext|>"]
TRAINING = inspect.getsource(textwrap) + "".join(a + b for a in WORDS for b in WORDS) * 9
familiar_text = st.lists(st.sampled_from(WORDS), max_size=40).map("".join)
any_char = (st.integers(0, 0x7FF) | st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)
any_text = st.lists(st.sampled_from(WORDS) | any_char, max_size=40).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def bpe():
    return bpe_tokenizer([TRAINING], 900)


@pytest.fixture(scope="module", params=["char", "byte", "bpe"])
def tokenizer(request, bpe):
    char = char_tokenizer([TRAINING, "a second document"], has_eot=True)
    return {"char": char, "byte": byte_tokenizer(), "bpe": bpe}[request.param]


def reference_bpe(tokenizer: Tokenizer, text: str) -> list[int]:
    """Within each word, merge the neighbours that make the earliest token until none do."""
    rank = {token: i for i, token in enumerate(tokenizer.tokens)}
    ids = []
    for word in regex.findall(tokenizer.pattern, text):
        parts = [bytes([byte]) for byte in word.encode()]
        while merges := [
            (rank[a + b], i) for i, (a, b) in enumerate(zip(parts, parts[1:])) if a + b in rank
        ]:
            i = min(merges)[1]
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        ids += [rank[part] for part in parts]
    return ids


@seeded
@given(data=st.data())
def test_text_comes_back_whole_also_from_the_saved_tokenizer(tokenizer, data):
    text = data.draw(familiar_text if tokenizer.name == "char" else any_text)
    ids = tokenizer.encode(text)
    assert all(type(i) is int and 0 <= i < tokenizer.eot for i in ids)
    assert Tokenizer.from_dict(tokenizer.to_dict()).decode(ids) == text
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())


@seeded
@given(text=familiar_text)
def test_ids_are_those_of_the_textbook(bpe, text):
    assert bpe.encode(text) == reference_bpe(bpe, text)
    assert byte_tokenizer().encode(text) == list(text.encode())


@pytest.mark.parametrize("pattern", [module.BPE_PATTERN, module.GPT2_PATTERN], ids=["bpe", "gpt2"])
@seeded
@given(text=any_text)
@example(text="".join(a + b + c for a in WORDS for b in WORDS for c in " \n,"))
def test_a_text_is_only_ever_cut_between_words(pattern, text):
    cuts = {
        match.end()
        for end in range(len(text) + 1)
        if (match := module.LAST_WORD_END.match(text, max(0, end - 3), end))
    }
    assert cuts <= {word.end() for word in regex.finditer(pattern, text)}


@seeded
@given(size=st.integers(1, 3000), piece=st.integers(100, 300))
def test_chunks_give_the_ids_of_the_whole_text(bpe, size, piece):
    text = TRAINING[:5000] + "天天天，" * 100
    whole = bpe.encode(text)
    with patch.object(module, "MAX_PIECE", piece):
        pieces = list(bpe.encode_chunks(text[i : i + size] for i in range(0, len(text), size)))
    assert [i for ids in pieces for i in ids] == whole
    assert max(map(len, pieces)) <= 3 * piece


def test_odd_text_is_encoded_too(bpe):
    endless_word = "a" * (2 * module.MAX_PIECE + 5)
    assert bpe.decode(bpe.encode(endless_word)) == endless_word
    under_an_ascii_locale = "café".encode().decode("ascii", "surrogateescape")
    assert bpe.decode(bpe.encode(under_an_ascii_locale + "\ud83d")) == "café\ufffd"


def test_char_has_nanogpts_ids_and_names_what_it_lacks():
    text = "hello, wörld 🙂\n"
    tokenizer = char_tokenizer([text[:5], text[5:]], has_eot=False)
    chars = sorted(set(text))
    assert (tokenizer.vocab_size, tokenizer.eot) == (len(chars), None)
    assert tokenizer.encode(text) == [chars.index(char) for char in text]
    with pytest.raises(UserError, match=r"'é' \(U\+00E9\)"):
        tokenizer.encode("héllo")


def test_bpe_has_the_size_asked_for_and_learns_whole_words_in_any_script(bpe):
    assert (bpe.vocab_size, bpe.eot, bpe.decode([899])) == (900, 899, "")
    assert bpe == bpe_tokenizer([TRAINING], 900)
    assert len(bpe_tokenizer([" किताब" * 50], 300).encode(" किताब")) == 1


def test_the_saved_format_is_frozen():
    saved = {"name": "char", "tokens": ["0a", "61", "c3a9", ""], "eot": 3, "pattern": None}
    assert char_tokenizer(["éa", "\n"], has_eot=True).to_dict() == saved
    assert Tokenizer.from_dict(saved).encode("aé\n") == [1, 2, 0]
    for damaged in ({}, saved | {"tokens": ["zz"]}, saved | {"eot": 9}):
        with pytest.raises(UserError, match="damaged"):
            Tokenizer.from_dict(damaged)


def test_gpt2_gives_the_published_ids(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path))
    monkeypatch.setattr(module, "GPT2_URLS", module.GPT2_URLS[1:])  # the fallback must do alone
    try:
        gpt2 = load_gpt2()
    except UserError as error:
        assert "checksum" not in str(error)
        pytest.skip(f"needs a network: {error}")
    assert (gpt2.vocab_size, gpt2.eot) == (50257, 50256)
    assert gpt2.encode("Hello, world!\n") == [15496, 11, 995, 0, 198]
    assert gpt2.encode("<|endoftext|>") == [27, 91, 437, 1659, 5239, 91, 29]
    assert sorted(gpt2.tokens[:256]) == [bytes([i]) for i in range(256)]
    assert gpt2.encode(TRAINING[:9000]) == reference_bpe(gpt2, TRAINING[:9000])
    assert gpt2.decode(gpt2.encode(TRAINING)) == TRAINING
