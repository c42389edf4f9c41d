"""Tokens under nanoGPT's split, the cache, and nanoGPT's folders."""

import errno
import json
import os
import pickle
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import python, script_here, write

import data as package
from data import Tokenizer, all_tokens
from data.documents import Corpus
from nanokimi.errors import UserError

WORDS = ["the", "cat", "sat", "naïve", "天地", "🙂", "42", "<|endoftext|>!", "\n", "  ", "it's,"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=20_000))  # more than one chunk
CUT = len(TEXT) * 9 // 10
load_dataset = partial(package.load_dataset, val_split="end")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty one in the current folder, which is the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load(text, *arguments, **settings):
    """The dataset of a text, or of a list of documents."""
    path = write("a.txt", text) if isinstance(text, str) else write("a.json", json.dumps(text))
    return load_dataset(path, *arguments, **settings)


def text_of(dataset) -> str:
    return dataset.tokenizer.decode([*dataset.train, *dataset.val])


@pytest.mark.parametrize("name", ["char", "byte", "bpe"])
def test_the_last_tenth_of_the_characters_validates_up_to_a_limit(name, monkeypatch):
    data = load(TEXT, name)
    assert data.train.tolist() == data.tokenizer.encode(TEXT[:CUT])
    assert data.val.tolist() == data.tokenizer.encode(TEXT[CUT:])
    monkeypatch.setattr("data.split.MAX_VAL", 100)
    assert data.tokenizer.decode(load(TEXT[1:], data.tokenizer).val) == TEXT[-100:]


def test_end_of_text_stands_between_documents_if_the_vocabulary_has_it():
    data = load(["", "aaaa", "", "bbbbbb", ""], "char")
    assert (data.train.tolist(), data.val.tolist()) == ([0] * 4 + [2] + [1] * 5, [1])
    assert load(["a" * 18, "b", "c"], "char").val.tolist() == [3, 1, 3, 2]
    assert text_of(load(["ab", "ba"], load("a\nb", "char").tokenizer)) == "ab\nba"


def test_the_fingerprint_is_frozen_and_follows_the_clean_text_alone():
    """Saved runs hold it: if this fails, they can no longer be resumed."""
    frozen = "a0283466a8db8b8dc44098de9376263957dd3817fb0e83aa1b298e5539b10999"
    assert load("0123456789").fingerprint == load(["0123456789"]).fingerprint == frozen


def test_bpe_learns_from_a_sample_of_all_the_training_split_and_no_more(monkeypatch):
    monkeypatch.setattr("data.dataset.BPE_SAMPLE", 3000)
    texts = [" ab" * 10] * 800 + [" cd" * 10] * 100 + [" yz" * 10] * 100
    texts[1] = " ef" * 10
    tokenizer = load(texts, "bpe", vocab_size=500).tokenizer
    assert [len(tokenizer.encode(word)) for word in (" ab", " cd", " ef", " yz")] == [1, 1, 3, 3]


@pytest.mark.parametrize("size, dtype", [(65_536, np.uint16), (65_537, np.uint32)])
def test_ids_are_as_wide_as_the_vocabulary_needs(size, dtype):
    data = load("".join(chr(0x10000 + i) for i in range(size)), "char")
    assert data.train.dtype == dtype
    assert np.array_equal(np.concatenate([data.train, data.val]), np.arange(size))


@pytest.mark.parametrize("text", ["", "\ufeff", "x", [""]])
def test_too_little_text_is_refused(text):
    with pytest.raises(UserError, match=r"a\.\w+ is empty.*more text"):
        load(text)


EMPTY = ["dataset", "tokenizer", "text_field", "encoding", "documents", "val_split"]


@pytest.mark.parametrize("name, value", [("vocab_size", 256), *((name, "") for name in EMPTY)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(UserError, match=f"--{name}"):
        load_dataset(**{"dataset": write("a.txt", "words"), "tokenizer": "bpe", name: value})


def test_any_locale_reads_the_same():
    write("folder/é.txt", TEXT)
    write("folder/天.txt", "second")
    code = "import data\nprint(data.load_dataset('folder', val_split='end').fingerprint)"
    done = python("-c", code, env=dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0"))
    assert done.stdout.strip() == load_dataset("folder").fingerprint


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_memory_does_not_grow_with_the_file(monkeypatch, name):
    monkeypatch.setattr("data.split.MOST_CANDIDATES", 50_000)
    monkeypatch.setattr("data.split.MOST_SHUFFLED", 100_000)
    monkeypatch.setattr("data.split.MAX_VAL", 20_000)
    monkeypatch.setattr("nanokimi.decoding.SAMPLE", 20_000)

    def peak(n_records):
        texts = [f"{random.Random(i).random()} " * 100 for i in range(n_records)]
        write(name, "\n".join(map(json.dumps, ["text", *texts])))
        tracemalloc.start()
        package.load_dataset(name)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)  # chardet loads its models
    assert peak(1800) < 1.5 * peak(600)


def test_what_prepare_py_has_read_is_not_read_again_wherever_it_moves(monkeypatch, capsys):
    script_here("prepare.py", f"--dataset={write('b.txt', TEXT)}", "--val_split=end")
    monkeypatch.setattr(Corpus, "read", Mock(side_effect=AssertionError("read again")))
    data = load(TEXT, "bpe", 384)
    assert f"{len(data.train):,} training and {len(data.val):,} val" in capsys.readouterr().out


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed():
    before, stat = load("the first version", "char"), os.stat("a.txt")
    os.utime(write("a.txt", "the other version"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_dataset("a.txt", "char")
    os.remove("a.txt")
    assert (text_of(before), text_of(after)) == ("the first version", "the other version")


def test_every_setting_that_changes_the_tokens_misses_the_cache():
    line = '{"text": "café", "title": "menu"}'
    path = write("a.jsonl", line.encode("cp1252"))
    assert text_of(load_dataset(path, encoding="cp1252")) == "café"
    assert text_of(load_dataset(path, encoding="cp1251")) == "cafй"
    assert text_of(load_dataset(path, encoding="cp1252", text_field="title")) == "menu"
    assert text_of(load_dataset(path.rename("a.txt"), encoding="cp1252")) == line
    for size in (260, 270):
        assert load(TEXT, "bpe", size).tokenizer.vocab_size == size


def test_an_edit_during_preparation_is_not_cached(monkeypatch):
    read = Corpus.read
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while"):
        patch.setattr(Corpus, "read", lambda corpus: write("a.txt", "the other") and read(corpus))
        load("the first")
    assert text_of(load("the first")) == "the first"


@pytest.mark.parametrize("name", ["train.bin", "tokenizer.json", "checksums.json"])
def test_a_damaged_cache_is_rebuilt(cache, name):
    load("worth keeping", "char")
    for file in list(cache.rglob(name)):
        file.write_bytes(file.read_bytes()[:-2])
    assert text_of(load("worth keeping", "char")) == "worth keeping"


def test_a_full_disk_is_named_and_leaves_no_tokens(cache, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left")
    monkeypatch.setattr(Tokenizer, "encode_chunks", Mock(side_effect=full))
    with pytest.raises(UserError, match="No space left.*NANOKIMI_CACHE"):
        load(TEXT)
    assert not list(cache.rglob("*.bin"))


def test_concurrent_preparations_share_one_result(monkeypatch):
    path, write_text = write("a.txt", TEXT), package.text.write_text
    slow = Mock(side_effect=lambda *args: time.sleep(0.1) or write_text(*args))
    monkeypatch.setattr(package.text, "write_text", slow)
    with ThreadPoolExecutor(3) as pool:
        assert [text_of(data) for data in pool.map(load_dataset, [path] * 3)] == [TEXT] * 3
    assert slow.call_count == 1


@pytest.mark.parametrize("out_dir", [".", "out/run"])
def test_a_dataset_does_not_grow_by_what_nanokimi_writes_in_it(fit, out_dir):
    write("code/mine.py", "print('not the copy that a run keeps')")
    write("project/config.json", '{"text": "someone else wrote this"}')
    before = load_dataset(".")
    assert before.text.n_files == 3
    fit(dataset=".", out_dir=out_dir, max_iters=2, inspect_interval=1).export("exported")
    write("compared/results.json", '{"arguments": [], "metric": "val_loss", "arms": []}')
    write("compared/report.md", "# Comparison")
    assert load_dataset(".").fingerprint == before.fingerprint


@pytest.fixture
def nanogpt(tmp_path):
    """A folder as nanoGPT's data/shakespeare_char/prepare.py leaves it."""
    stoi = {char: i for i, char in enumerate(sorted(set(TEXT)))}
    ids = np.array([stoi[char] for char in TEXT], np.uint16)
    write("nanogpt/train.bin", ids[:CUT].tobytes())
    write("nanogpt/val.bin", ids[CUT:].tobytes())
    meta = {"vocab_size": len(stoi), "itos": dict(enumerate(stoi)), "stoi": stoi}
    write("nanogpt/meta.pkl", pickle.dumps(meta))
    return tmp_path / "nanogpt"


def test_a_nanogpt_folder_equals_its_text_and_takes_only_its_own_vocabulary(nanogpt):
    data, from_text = load_dataset(nanogpt), load(TEXT, "char")
    assert (data.tokenizer, data.fingerprint) == (from_text.tokenizer, from_text.fingerprint)
    assert text_of(all_tokens(str(nanogpt), data.tokenizer, "auto", "text", "auto")) == TEXT
    with pytest.raises(UserError, match="another vocabulary"):
        load_dataset(nanogpt, load(TEXT.replace("c", "k"), "char").tokenizer)


def test_a_nanogpt_folder_without_meta_is_gpt2(nanogpt, monkeypatch):
    (nanogpt / "meta.pkl").unlink()
    monkeypatch.setattr("data.nanogpt.load_gpt2", lambda: Tokenizer("gpt2", [b"x"] * 50257))
    assert load_dataset(nanogpt).tokenizer.name == "gpt2"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("val.bin", b"", "empty"),
        ("train.bin", b"\0\0\0", "cut short"),
        ("train.bin", bytes(3 << 20) + bytes([len(set(TEXT)), 0]), f"id {len(set(TEXT))}"),
        ("train.bin", np.array([20240520, 1], "<i4").tobytes(), "shard with a header"),
        ("meta.pkl", pickle.dumps({"itos": {0: "word"}}), "single characters"),
        ("meta.pkl", pickle.dumps({"itos": Payload()}), "mkdir"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_nanogpt_folder_is_named_and_no_code_in_it_runs(nanogpt, name, content, message):
    write(nanogpt / name, content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_dataset(nanogpt)
    assert not os.path.exists("ran")
