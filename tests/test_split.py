"""Validation is a fair sample that training never sees, and the order of a list is not learnt."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
from conftest import write
from test_sources import documents

from data import load_dataset


def lines(n, seed=0, letters="aeioulmnrst"):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices(letters, k=5)) for _ in range(8)) for _ in range(n)]


def prose(*arguments):
    return "".join(f"{line}.\n" for line in lines(*arguments))


NAMES = sorted({line[:5].title() for line in lines(1000)})


def sides(path, **settings):
    """The text that trains and the text that validates, with | for end-of-text."""
    data = load_dataset(path, "byte", **settings)
    spelt = (bytes(i if i < 256 else ord("|") for i in ids) for ids in (data.train, data.val))
    return [text.decode() for text in spelt]


@pytest.mark.parametrize("seed", range(2))
def test_the_licence_of_a_book_has_its_share_of_validation_and_no_more(tmp_path, seed):
    book = prose(900, seed) + prose(100, seed, "LICENSE")
    train, val = sides(write(tmp_path / "book.txt", book))
    assert sorted((train + val).splitlines()) == sorted(book.splitlines())
    assert len(val) == pytest.approx(len(book) / 10, rel=0.2)
    assert sum(map(str.isupper, val.splitlines())) < 0.2 * val.count("\n")
    tenths = {book.index(line) * 10 // len(book) for line in val.splitlines()}
    assert len(tenths) >= 8


@pytest.mark.parametrize("ending", [". ", " ", ""])
def test_a_text_without_line_ends_is_sampled_all_over_too(tmp_path, ending):
    words = lines(1000) if ending else [line.replace(" ", "") for line in lines(1000)]
    train, val = sides(write(tmp_path / "a.txt", ending.join(words)))
    assert Counter(train + val) == Counter(ending.join(words))
    assert len({number // 100 for number, word in enumerate(words) if word[:20] in val}) >= 8


def test_whole_documents_validate_where_there_are_enough(tmp_path):
    texts = [prose(5 + seed % 20, seed) for seed in range(100)]
    for number, text in enumerate(texts):
        write(tmp_path / f"texts/{number:03}.md", text)
    train, val = (side.strip("|").split("|") for side in sides(tmp_path / "texts"))
    assert sorted(train + val) == sorted(texts)
    assert len("".join(val)) == pytest.approx(len("".join(texts)) / 10, rel=0.2)
    assert min(map(texts.index, val)) < 50 < max(map(texts.index, val))


BOOK = prose(300)
CHAPTERS = [prose(10, seed) for seed in range(60)]
COPIES = {
    "a second file": [BOOK, BOOK],
    "twice in a file": [BOOK + BOOK],
    "another edition": [BOOK, "A preface.\n" + BOOK.replace("\n", "\n\n")],
    "an excerpt": [BOOK, BOOK[3000:9000]],
    "documents twice": CHAPTERS * 2,
    "some in an omnibus": [*CHAPTERS, "".join(CHAPTERS[:20])],
}


@pytest.mark.parametrize("kind", COPIES)
def test_text_that_is_there_twice_lands_on_one_side(tmp_path, kind):
    train, val = sides(write(tmp_path / "a.json", json.dumps(COPIES[kind])))
    held_out = [line for line in val.replace("|", "").splitlines() if line]
    assert len(held_out) > 20
    assert sum(line in train for line in held_out) <= 0.03 * len(held_out)


def test_a_sorted_list_gives_the_tokens_of_a_shuffled_one_in_any_format(tmp_path):
    shuffled = random.Random(0).sample(NAMES, len(NAMES))
    expected = sides(write(tmp_path / "sorted.txt", "\n".join(NAMES) + "\n"))
    assert sides(write(tmp_path / "a.txt", "\n".join(shuffled)), documents="lines") == expected
    assert sides(write(tmp_path / "a.csv", "\n".join(["text", *NAMES]))) == expected


def test_a_list_is_shuffled_even_if_it_outgrows_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("data.split.MOST_SHUFFLED", 500)
    train, val = sides(write(tmp_path / "large.txt", "\n".join(NAMES[1:])))
    assert sorted((train + val).split("|")) == NAMES[1:]
    rises = [first < second for first, second in pairwise(train.split("|"))]
    assert sum(rises) == pytest.approx(len(rises) / 2, rel=0.1)
    assert len({name[0] for name in train.split("|")[:40]}) >= 8


LISTS = {
    "reversed": NAMES[::-1],
    "nearly": ["name", *NAMES[:500], "Zoe", "", *NAMES[500:]],
    "by code": sorted(NAMES + [name.lower() for name in NAMES]),
    "titles": [f"The {name}" if number % 3 == 0 else name for number, name in enumerate(NAMES)],
    "people": [f"{first} {last}" for first, last in zip(lines(2000), NAMES)],
}


@pytest.mark.parametrize("listed", LISTS.values(), ids=LISTS)
def test_sorted_lines_are_documents_unless_told_otherwise(tmp_path, listed):
    path = write(tmp_path / "a.txt", " \r\n".join(listed))
    assert documents(path) == [name for name in listed if name]
    assert documents(path, documents="whole") == [" \n".join(listed)]


def test_other_lines_stay_one_document(tmp_path):
    numbered = "".join(f"{number:03} {line}\n" for number, line in enumerate(lines(300)))
    for text in (BOOK, numbered, "Alpha\nBeta\nGamma\n", "la la la\n" * 99):
        assert documents(write(tmp_path / "a.txt", text)) == [text]


def test_a_line_of_only_the_marker_separates_documents(tmp_path):
    text = "One,\nand more.\n<|endoftext|>\n\nTwo says <|endoftext|>\n <|endoftext|> \nThree"
    path = write(tmp_path / "a.txt", text.replace("\n", "\r\n"))
    assert documents(path) == ["One,\nand more.", "Two says <|endoftext|>", "Three"]
    assert documents(path, documents="whole") == [text]


@pytest.mark.parametrize("shift", range(-15, 3, 2))
def test_the_marker_is_found_at_the_edge_of_a_chunk(tmp_path, monkeypatch, shift):
    monkeypatch.setattr("data.documents.CHUNK", 100)
    first = "a" * (100 + shift)
    assert documents(write(tmp_path / "a.txt", f"{first}\n<|endoftext|>\n\nb")) == [first, "b"]
