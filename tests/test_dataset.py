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
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import python

import data as package
from data import Tokenizer, all_tokens
from data import dataset as module
from data.documents import Corpus
from data.text import load_text
from data.tokenizer import byte_tokenizer
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, export
from train import train

WORDS = ["the", "cat", "sat", "naïve", "天地", "🙂", "42", "<|endoftext|>!", "\n", "  ", "it's,"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=20_000))  # more than one chunk
load_dataset = partial(package.load_dataset, val_split="end")
every_tokenizer = pytest.mark.parametrize("name", ["char", "byte", "bpe"])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    def write(text: str, name: str = "a.txt", encoding: str = "utf-8") -> str:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return write


def json_lines(*texts: str) -> str:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def text_of(dataset) -> str:
    return dataset.tokenizer.decode([*dataset.train, *dataset.val])


@every_tokenizer
def test_the_last_tenth_of_the_characters_validates(write, capsys, name):
    data = load_dataset(write(TEXT), name)
    cut = int(len(TEXT) * 0.9)
    assert data.train.tolist() == data.tokenizer.encode(TEXT[:cut])
    assert data.val.tolist() == data.tokenizer.encode(TEXT[cut:])
    assert isinstance(data.train, np.memmap) and data.train.dtype == np.uint16
    assert data.tokenizer.eot not in data.train
    assert capsys.readouterr().out == ""


def test_a_large_corpus_has_a_bounded_validation_split(write, monkeypatch):
    monkeypatch.setattr("data.split.MAX_VAL", 100)
    data = load_dataset(write(TEXT), "char")
    assert (len(data.train), len(data.val)) == (len(TEXT) - 100, 100)


@pytest.mark.parametrize(
    ("texts", "train", "val"),
    [
        (["", "aaaa", "", "bbbbbb", ""], "aaaa|bbbbb", "b"),
        (["a" * 18, "b", "c"], "a" * 18, "|b|c"),
    ],
)
def test_end_of_text_stands_between_documents(write, tmp_path, texts, train, val):
    data = load_dataset(write(json_lines(*texts), "a.jsonl"), "char")
    spelling = [*sorted(set("".join(texts))), "|"]
    assert ["".join(spelling[i] for i in ids) for ids in (data.train, data.val)] == [train, val]
    for i, text in enumerate(texts):
        write(text, f"folder/{i}.txt")
    assert load_dataset(str(tmp_path / "folder"), "char").fingerprint == data.fingerprint


@every_tokenizer
def test_the_fingerprint_follows_the_clean_text_alone(write, name):
    data = load_dataset(write(TEXT), name)
    for path in (
        write(TEXT.replace("\n", "\r\n"), "elsewhere/b.txt", "utf-16"),
        write(json_lines(TEXT), "c.jsonl"),
    ):
        for tokenizer in (name, Tokenizer.from_dict(data.tokenizer.to_dict())):
            assert load_dataset(path, tokenizer).fingerprint == data.fingerprint
    for edited in ("a" + TEXT[1:], TEXT[:-1] + "h"):
        assert load_dataset(write(edited), data.tokenizer).fingerprint != data.fingerprint


def test_the_fingerprint_is_frozen(write):
    """Saved runs hold it: if this fails, they can no longer be resumed."""
    assert load_dataset(write("0123456789")).fingerprint == (
        "a0283466a8db8b8dc44098de9376263957dd3817fb0e83aa1b298e5539b10999"
    )


def test_a_ready_tokenizer_is_used_as_it_is(write):
    tokenizer = load_dataset(write("abcdefghij"), "char").tokenizer
    data = load_dataset(
        write(json_lines("jjjjj", "ccccc"), "b.jsonl"), tokenizer, documents="whole"
    )
    assert data.tokenizer == tokenizer and data.train.tolist() == [9] * 5 + [2] * 4
    with pytest.raises(UserError, match="'z'"):
        load_dataset(write("abcz"), tokenizer)


def test_bpe_never_sees_the_validation_split(write):
    tokenizer = load_dataset(write(" ab" * 900 + " yz" * 100), "bpe", vocab_size=500).tokenizer
    assert [len(tokenizer.encode(word)) for word in (" ab", " yz")] == [1, 3]


def test_bpe_learns_from_a_bounded_sample_of_the_whole_training_split(write, monkeypatch):
    monkeypatch.setattr(module, "BPE_SAMPLE", 3000)
    texts = [f"{i:04} " + "天" * 20 for i in range(1000)]
    sample = module.training_sample(
        load_text(write(json_lines(*texts), "a.jsonl"), "auto", "text", "auto", "end")
    )
    assert 2500 < len("".join(sample).encode()) <= 3000
    assert sample[0] < "0050" and "0850" < sample[-1] < "0900"


@pytest.mark.parametrize(("size", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_ids_are_as_wide_as_the_vocabulary_needs(write, size, dtype):
    data = load_dataset(write("".join(chr(0x10000 + i) for i in range(size))), "char")
    assert data.train.dtype == dtype
    assert np.array_equal(np.concatenate([data.train, data.val]), np.arange(size))


@every_tokenizer
def test_too_little_text_is_refused(write, tmp_path, name):
    (tmp_path / "folder").mkdir()
    empty = [
        write("", "a"),
        write("\ufeff", "b"),
        write("x", "c"),
        write(json_lines(""), "d.jsonl"),
    ]
    for path in [*empty, str(tmp_path / "folder")]:
        with pytest.raises(UserError, match=f"{Path(path).name} is empty"):
            load_dataset(path, name)
    assert text_of(load_dataset(write("ab"), name)) == "ab"


EMPTY = [(name, "") for name in ("tokenizer", "text_field", "encoding", "documents", "val_split")]


@pytest.mark.parametrize("name, value", [("vocab_size", 256), ("vocab_size", 10**12), *EMPTY])
def test_bad_settings_are_named(write, name, value):
    with pytest.raises(UserError, match=f"--{name}"):
        load_dataset(write(TEXT), **{"tokenizer": "bpe", name: value})


def test_any_locale_reads_the_same_and_nothing_heavy_is_imported(write, tmp_path):
    write(TEXT, "folder/é.txt")
    write("second", "folder/天.txt")
    code = (
        "import sys, data; print(data.load_dataset(sys.argv[1], val_split='end').fingerprint);"
        "assert not {'torch', 'tiktoken', 'rustbpe'} & set(sys.modules)"
    )
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    done = python("-c", code, tmp_path / "folder", env=ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.strip() == load_dataset(str(tmp_path / "folder")).fingerprint


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_memory_does_not_grow_with_the_file(write, monkeypatch, name):
    monkeypatch.setattr("data.split.MOST_CANDIDATES", 50_000)
    monkeypatch.setattr("data.split.MOST_SHUFFLED", 100_000)
    monkeypatch.setattr("data.split.MAX_VAL", 20_000)
    monkeypatch.setattr("nanokimi.decoding.BLOCK", 10_000)

    def peak(n_records):
        texts = [f"{random.Random(i).random()} " * 100 for i in range(n_records)]
        content = json_lines(*texts) if name == "a.jsonl" else "\n".join(["text", *texts])
        path = write(content, name)
        tracemalloc.start()
        package.load_dataset(path)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)  # chardet loads its models
    assert peak(3000) < 1.5 * peak(1000)


@every_tokenizer
def test_text_is_prepared_once_wherever_it_moves(write, monkeypatch, name):
    data = load_dataset(write(TEXT), name)
    monkeypatch.setattr(Corpus, "read", Mock(side_effect=AssertionError("prepared again")))
    for tokenizer in (name, data.tokenizer):
        assert load_dataset(write(TEXT, "moved.txt"), tokenizer).fingerprint == data.fingerprint


@every_tokenizer
def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(write, name):
    path = write("the first version")
    before, stat = load_dataset(path, name), os.stat(path)
    os.utime(write("the other version"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_dataset(path, name)
    os.remove(path)
    assert (text_of(before), text_of(after)) == ("the first version", "the other version")


def test_every_setting_that_changes_the_tokens_misses_the_cache(write):
    line = '{"text": "café", "title": "menu"}'
    path = write(line, "a.jsonl", "cp1252")
    assert text_of(load_dataset(path, encoding="cp1252")) == "café"
    assert text_of(load_dataset(path, encoding="cp1251")) == "cafй"
    assert text_of(load_dataset(path, encoding="cp1252", text_field="title")) == "menu"
    assert text_of(load_dataset(write(line, "a.txt", "cp1252"), encoding="cp1252")) == line
    for size in (260, 270):
        assert load_dataset(write(TEXT), "bpe", size).tokenizer.vocab_size == size


@pytest.mark.parametrize("name", ["char", "byte"])
def test_an_edit_during_preparation_is_not_cached(write, monkeypatch, name):
    path, read = write("the first version"), Corpus.read
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while"):
        patch.setattr(Corpus, "read", lambda *args: write("the other version") and read(*args))
        load_dataset(path, name)
    assert text_of(load_dataset(write("the first version"), name)) == "the first version"


@pytest.mark.parametrize("name", ["train.bin", "val.bin", "tokenizer.json", "checksums.json"])
def test_a_damaged_cache_is_rebuilt(write, cache, name):
    path = write("some text that is worth keeping")
    expected = load_dataset(path, "char").fingerprint
    for damage in (lambda b: b[:-2], lambda b: b[::-1], lambda b: b.replace(b"6", b"7"), None):
        for file in list(cache.rglob(name)):
            file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
        data = load_dataset(path, "char")
        assert (text_of(data), data.fingerprint) == ("some text that is worth keeping", expected)
        del data  # Windows cannot rewrite a mapped file


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left"), UserError, "No space left.*NANOKIMI_CACHE"),
    ],
)
def test_a_failed_preparation_leaves_nothing(write, cache, monkeypatch, fault, raised, message):
    with monkeypatch.context() as patch, pytest.raises(raised, match=message):
        patch.setattr(Tokenizer, "_encode_piece", Mock(side_effect=[np.arange(9), fault]))
        load_dataset(write(TEXT))
    assert not list(cache.rglob("*.bin"))
    assert text_of(load_dataset(write(TEXT))) == TEXT


def test_a_killed_preparation_is_started_again(write, cache):
    code = """if True:
        import os, sys, data
        encode = data.Tokenizer._encode_piece
        data.Tokenizer._encode_piece = lambda t, s: encode(t, s) if len(s) > 60000 else os._exit(9)
        data.load_dataset(sys.argv[1], val_split="end")"""
    assert python("-c", code, write(TEXT)).returncode == 9
    assert next(cache.rglob("train.bin")).stat().st_size > 0
    assert text_of(load_dataset(write(TEXT))) == TEXT


def test_concurrent_preparations_share_one_result(write, monkeypatch):
    path, write_text = write(TEXT), package.text.write_text
    slow = Mock(side_effect=lambda *args: time.sleep(0.1) or write_text(*args))
    monkeypatch.setattr(package.text, "write_text", slow)
    with ThreadPoolExecutor(3) as pool:
        assert [text_of(data) for data in pool.map(load_dataset, [path] * 3)] == [TEXT] * 3
    assert slow.call_count == 1


@pytest.fixture
def nanogpt(tmp_path):
    """A folder as nanoGPT's data/shakespeare_char/prepare.py leaves it."""
    folder, chars, cut = tmp_path / "nanogpt", sorted(set(TEXT)), int(len(TEXT) * 0.9)
    stoi = {char: i for i, char in enumerate(chars)}
    folder.mkdir()
    np.array([stoi[char] for char in TEXT[:cut]], np.uint16).tofile(folder / "train.bin")
    np.array([stoi[char] for char in TEXT[cut:]], np.uint16).tofile(folder / "val.bin")
    meta = {"vocab_size": len(chars), "itos": dict(enumerate(chars)), "stoi": stoi}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    (folder / "prepare.py").write_text("not part of the text")
    return folder


def test_a_nanogpt_folder_equals_its_text(nanogpt, write, monkeypatch):
    data, from_text = load_dataset(str(nanogpt)), load_dataset(write(TEXT), "char")
    assert text_of(data) == TEXT and isinstance(data.val, np.memmap)
    assert (data.tokenizer, data.fingerprint) == (from_text.tokenizer, from_text.fingerprint)
    monkeypatch.setattr(module, "MAX_VAL", 100)
    assert data.tokenizer.decode(load_dataset(str(nanogpt)).val) == TEXT[-100:]


def test_a_nanogpt_folder_takes_only_its_own_vocabulary(nanogpt, write):
    same = load_dataset(write(json_lines(TEXT, "cat"), "a.jsonl"), "char").tokenizer
    assert load_dataset(str(nanogpt), same).tokenizer is same
    other = load_dataset(write(TEXT.replace("c", "k")), "char").tokenizer
    with pytest.raises(UserError, match="another vocabulary"):
        load_dataset(str(nanogpt), other)


def test_a_nanogpt_folder_without_meta_is_gpt2(nanogpt, monkeypatch):
    char, gpt2 = load_dataset(str(nanogpt)).tokenizer, Tokenizer("gpt2", [b"x"] * 50257)
    (nanogpt / "meta.pkl").unlink()
    monkeypatch.setattr("data.nanogpt.load_gpt2", Mock(side_effect=[gpt2]))  # needed only once
    for tokenizer in ("byte", gpt2):
        assert load_dataset(str(nanogpt), tokenizer).tokenizer is gpt2
    with pytest.raises(UserError, match="another vocabulary"):
        load_dataset(str(nanogpt), char)


def test_no_code_in_meta_runs(nanogpt, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (nanogpt / "meta.pkl").write_bytes(pickle.dumps({"itos": Payload()}))
    with pytest.raises(UserError, match="meta.pkl.*mkdir"):
        load_dataset(str(nanogpt))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.bin", None, "missing"),
        ("val.bin", None, "missing"),
        ("val.bin", b"", "empty"),
        ("train.bin", b"\0\0\0", "cut short"),
        ("train.bin", bytes(3 << 20) + bytes([len(set(TEXT)), 0]), f"id {len(set(TEXT))}"),
        ("val.bin", b"\xff\xff", "id 65535"),
        ("train.bin", b"version https://git-lfs.github.com/spec/v1\n\n", "git lfs pull"),
        ("train.bin", np.array([20240520, 1], "<i4").tobytes(), "shard with a header"),
        ("meta.pkl", b"", "table of characters"),
        ("meta.pkl", pickle.dumps([1, 2]), "table of characters"),
        ("meta.pkl", pickle.dumps({"itos": {0: "word"}}), "single characters"),
        ("meta.pkl", pickle.dumps({"itos": {0: "a", 1: "a"}}), "distinct"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_nanogpt_folder_is_named(nanogpt, name, content, message):
    (nanogpt / name).unlink() if content is None else (nanogpt / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_dataset(str(nanogpt))


def test_all_tokens_is_the_whole_text_unsplit_and_in_order(write, nanogpt):
    def tokens(path, tokenizer):
        return all_tokens(path, tokenizer, "auto", "text", "auto").val.tolist()

    byte = byte_tokenizer()
    assert tokens(write(json_lines("c", "", "ab"), "a.jsonl"), byte) == [99, byte.eot, 97, 98]
    bpe = load_dataset(write(TEXT), "bpe", 300).tokenizer
    assert tokens(write(TEXT), bpe) == bpe.encode(TEXT)
    char = load_dataset(str(nanogpt)).tokenizer
    assert char.decode(tokens(str(nanogpt), char)) == TEXT
    with pytest.raises(UserError, match="a.txt is empty"):
        tokens(write(""), byte)


@pytest.mark.parametrize("out_dir", [".", "out/run"])
def test_a_dataset_does_not_grow_by_what_nanokimi_writes_in_it(tiny, text, monkeypatch, out_dir):
    monkeypatch.chdir(text.parent)  # which holds the cache too
    Path("code").mkdir()
    Path("code/mine.py").write_text("print('not the copy that a run keeps')")
    before = load_dataset(".")
    assert before.text.n_files == 2
    train(tiny(dataset=".", out_dir=out_dir, max_iters=2, inspect_interval=1))
    export(ExportSettings(out_dir=out_dir, to="exported"))
    Path("compared").mkdir()
    Path("compared/results.json").write_text('{"arguments": [], "metric": "val_loss", "arms": []}')
    Path("compared/report.md").write_text("# Comparison")
    assert load_dataset(".").fingerprint == before.fingerprint
    Path("project").mkdir()
    Path("project/config.json").write_text('{"text": "someone else wrote this"}')
    assert load_dataset(".").text.n_files == 3
