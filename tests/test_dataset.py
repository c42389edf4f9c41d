"""Splitting, the cache, and nanoGPT's folders."""

import bz2
import errno
import gzip
import hashlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from data import Dataset, Tokenizer, all_tokens, dataset_for, load_dataset, training_bytes
from data import dataset as module
from data.cache import cached
from data.sources import Corpus
from data.tokenizer import byte_tokenizer
from nanokimi.errors import UserError
from nanokimi.util.once import one_command

WORDS = ["the", "cat", "sat", "naïve", "天地", "🙂", "42", "<|endoftext|>", "\n", "  ", "it's,"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=20_000))  # more than one chunk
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


def python(code: str, *arguments: str, **env: str) -> subprocess.CompletedProcess:
    command, root = [sys.executable, "-c", code, *arguments], Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)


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
    monkeypatch.setattr(module, "MAX_VAL", 100)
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
    data = load_dataset(write(json_lines("jjjjj", "ccccc"), "b.jsonl"), tokenizer)
    assert data.tokenizer == tokenizer and data.train.tolist() == [9] * 5 + [2] * 4
    with pytest.raises(UserError, match="'z'"):
        load_dataset(write("abcz"), tokenizer)


def test_bpe_never_sees_the_validation_split(write, capsys):
    tokenizer = load_dataset(write(" ab" * 900 + " yz" * 100), "bpe", vocab_size=500).tokenizer
    assert [len(tokenizer.encode(word)) for word in (" ab", " yz")] == [1, 3]
    assert "enough for 259 tokens, not --vocab_size=500" in capsys.readouterr().err


def test_bpe_learns_from_a_bounded_sample_of_the_whole_training_split(write, monkeypatch):
    monkeypatch.setattr(module, "BPE_SAMPLE", 3000)
    texts = [f"{i:04} " + "天" * 20 for i in range(1000)]
    sample = list(module.training_sample(Corpus(write(json_lines(*texts), "a.jsonl"))))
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


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("gpt4", 1024, "--tokenizer=gpt4.*gpt2"),
        ("bpe", 256, "=256"),
        ("bpe", 10**12, "--vocab_size"),
    ],
)
def test_bad_settings_are_named(write, name, size, message):
    with pytest.raises(UserError, match=message):
        load_dataset(write(TEXT), name, size)


def test_any_locale_reads_the_same_and_nothing_heavy_is_imported(write, tmp_path):
    write(TEXT, "folder/é.txt")
    write("second", "folder/天.txt")
    code = (
        "import sys, data; print(data.load_dataset(sys.argv[1]).fingerprint);"
        "assert not {'torch', 'tiktoken', 'rustbpe'} & set(sys.modules)"
    )
    done = python(
        code, str(tmp_path / "folder"), LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.strip() == load_dataset(str(tmp_path / "folder")).fingerprint


def test_memory_does_not_grow_with_the_file(write):
    path = write("a line that never ends " * 1_000_000)
    tracemalloc.start()
    load_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize(path) / 4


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
        data.load_dataset(sys.argv[1])"""
    assert python(code, write(TEXT)).returncode == 9
    assert next(cache.rglob("train.bin")).stat().st_size > 0
    assert text_of(load_dataset(write(TEXT))) == TEXT


def test_concurrent_preparations_share_one_result(write, monkeypatch):
    path, write_tokens = write(TEXT), module.write_tokens
    slow = Mock(side_effect=lambda *args: time.sleep(0.1) or write_tokens(*args))
    monkeypatch.setattr(module, "write_tokens", slow)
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
    monkeypatch.setattr(module, "load_gpt2", Mock(side_effect=[gpt2]))  # a ready one needs no other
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


def settings(dataset, **changes):
    defaults = dict(tokenizer="byte", vocab_size=1024, encoding="auto", text_field="text")
    return SimpleNamespace(dataset=str(dataset), **defaults | changes)


def test_files_and_documents_are_counted_and_the_cache_remembers(write, tmp_path, monkeypatch):
    write(json_lines("one", "", "two"), "folder/a.jsonl")
    write(TEXT, "folder/b.txt")  # the split runs through this one
    write("\0" * 99, "folder/c.png")
    for _ in range(2):
        data = load_dataset(str(tmp_path / "folder"))
        assert (data.n_files, data.n_documents) == (2, 3)
        monkeypatch.setattr(Corpus, "read", Mock(side_effect=AssertionError("read again")))
    assert Dataset(data.train, data.val, data.tokenizer, data.fingerprint).n_documents == 0


def test_training_bytes_counts_the_training_split_quietly_up_to_a_limit(write, nanogpt, capsys):
    path = write("id,body\n" + TEXT, "a.csv")  # which loading gives a note
    counted = training_bytes(path)
    assert capsys.readouterr().err == ""
    assert counted == len(load_dataset(path, "byte").train)
    assert training_bytes(path, limit=counted + 1) == counted
    assert training_bytes(path, limit=counted - 1) == counted - 1
    unread_end = write(json_lines(TEXT) + "not JSON", "a.jsonl")
    assert training_bytes(unread_end, limit=1000) == 1000
    assert training_bytes(str(nanogpt)) is None


def test_all_tokens_is_the_whole_text_unsplit(write, nanogpt, monkeypatch):
    monkeypatch.setattr(module, "MAX_VAL", 100)
    byte = byte_tokenizer()
    tokens = all_tokens(write(json_lines("ab", "", "c"), "a.jsonl"), byte)
    assert isinstance(tokens, np.memmap) and tokens.tolist() == [97, 98, byte.eot, 99]
    assert all_tokens(write("x"), byte).tolist() == [120]
    bpe = load_dataset(write(TEXT), "bpe", 300).tokenizer
    assert all_tokens(write(TEXT), bpe).tolist() == bpe.encode(TEXT)
    char = load_dataset(str(nanogpt)).tokenizer
    assert char.decode(all_tokens(str(nanogpt), char)) == TEXT
    with pytest.raises(UserError, match="a.txt is empty"):
        all_tokens(write(""), byte)


@pytest.mark.parametrize(
    ("tokens", "name", "value"),
    [
        (False, "text_field", "body"),
        (False, "encoding", "cp1252"),
        (False, "vocab_size", 500),
        (True, "text_field", "body"),
        (True, "encoding", "cp1252"),
        (True, "vocab_size", 500),
        (True, "tokenizer", "gpt2"),
    ],
)
def test_a_setting_with_no_effect_gets_one_line(write, nanogpt, capsys, tokens, name, value):
    dataset, tokenizer = (nanogpt, "bpe") if tokens else (write("café au lait"), "byte")
    dataset_for(settings(dataset, tokenizer=tokenizer))
    assert capsys.readouterr().err == ""
    with one_command():
        for _ in range(2):
            dataset_for(settings(dataset, **{"tokenizer": tokenizer, name: value}))
    [line] = capsys.readouterr().err.splitlines()
    assert f"--{name}={value} has no effect" in line


@pytest.mark.parametrize("name", ["text_field", "encoding", "tokenizer"])
def test_an_empty_setting_is_refused(write, name):
    with pytest.raises(UserError, match=f"--{name}"):
        dataset_for(settings(write(TEXT), **{name: ""}))


@pytest.mark.parametrize("out_dir", [".", "out/run"])
def test_a_dataset_does_not_grow_by_what_nanokimi_writes_in_it(tiny, text, monkeypatch, out_dir):
    from nanokimi.export.command import ExportSettings, export
    from train import train

    monkeypatch.chdir(text.parent)  # which holds the cache too
    Path("code").mkdir()
    Path("code/mine.py").write_text("print('not the copy that a run keeps')")
    before = load_dataset(".")
    assert before.n_files == 2
    train(tiny(dataset=".", out_dir=out_dir, max_iters=2, inspect_interval=1))
    export(ExportSettings(out_dir=out_dir, to="exported"))
    Path("compared").mkdir()
    Path("compared/results.json").write_text('{"arguments": [], "metric": "val_loss", "arms": []}')
    Path("compared/report.md").write_text("# Comparison")
    assert load_dataset(".").fingerprint == before.fingerprint
    Path("project").mkdir()
    Path("project/config.json").write_text("[" * 100_000)  # someone else's
    assert load_dataset(".").n_files == 3


def fingerprint_of_bytes(*documents: str) -> str:
    """By the rules of docs/data.md, for ASCII text whose last document holds the split."""
    ids = np.array([*"\x7f".join(documents).encode()], "<u2")
    ids[ids == 0x7F] = 256
    length = len("".join(documents))
    cut = len(ids) - (length - length * 9 // 10)
    halves = [hashlib.sha256(half.tobytes()).hexdigest() for half in (ids[:cut], ids[cut:])]
    return hashlib.sha256("".join(halves).encode()).hexdigest()


EXPORT = '{\n "architectures": [], "model_type": "deepseek_v3", "num_nextn_predict_layers": 0}'


@pytest.mark.parametrize(
    ("name", "content", "was_read"),
    [
        ("a.csv", b"id,text\n1,one\n2,two\n", True),
        ("a.csv", b'id,text\n1,"never closed\n', True),
        ("a.json", b'["one", "two"]', True),
        ("a.bin", b"text under another name", True),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", True),
        ("config.json", EXPORT.encode(), True),
        ("a.txt.gz", gzip.compress(str(list(range(999))).encode(), mtime=0), False),
    ],
    ids=["table", "damaged table", "strings", "shard", "pointer", "export", "compressed"],
)
def test_a_released_run_resumes_on_the_tokens_it_trained_on(
    write, tmp_path, name, content, was_read
):
    last = "the last file " * 9
    write(last, "folder/z.txt")
    (tmp_path / "folder" / name).write_bytes(content)
    run = Path(__file__).parent / "format1"
    shutil.copytree(run, tmp_path / "folder/out")  # which came after the text was read
    (tmp_path / "folder/out/expected.json").unlink()  # no run writes that
    trained_on = fingerprint_of_bytes(*[content.decode(), last] if was_read else [last])
    cfg, vocabulary = settings(tmp_path / "folder"), byte_tokenizer().to_dict()

    def fingerprint(**resuming):
        try:
            return dataset_for(cfg, vocabulary | resuming).fingerprint
        except UserError as error:
            return str(error)

    today = fingerprint()
    assert today != trained_on
    assert fingerprint(fingerprint=trained_on) == trained_on
    assert fingerprint(fingerprint="of some other text") == today


FIRST_STREAM = "the first stream " * 9
MISREAD = {  # by the second release: the file, its layout in the cache's key, and the documents
    "a.csv": (
        b"Text,by me\n\nid,text\n1111111111,a\n",
        "Header(separator=',', row=0, names=['Text', 'by me'], column=0), version 2",
        ["id", "1111111111"],
    ),
    "a.txt.bz2": (bz2.compress(FIRST_STREAM.encode()) + b"damage", False, [FIRST_STREAM]),
}


@pytest.mark.parametrize("name", MISREAD)
def test_misread_tokens_serve_only_the_run_that_trained_on_them(tmp_path, cache, capsys, name):
    content, layout, documents = MISREAD[name]
    path = tmp_path / name
    path.write_bytes(content)
    byte = byte_tokenizer()
    trained_on = fingerprint_of_bytes(*documents)

    def write_tokens(folder):
        ids = np.array([*"\x7f".join(documents).encode()], "<u2")
        ids[ids == 0x7F] = byte.eot
        n_val = len("".join(documents)) - len("".join(documents)) * 9 // 10
        ids[:-n_val].tofile(folder / "train.bin")
        ids[-n_val:].tofile(folder / "val.bin")

    def fingerprint(**resuming):
        with suppress(UserError):
            return dataset_for(settings(path), byte.to_dict() | resuming).fingerprint

    assert fingerprint(fingerprint=trained_on) != trained_on
    assert "no longer in the cache" in capsys.readouterr().err
    identity = ["text", [hashlib.sha256(content).hexdigest(), "utf-8", layout]]
    cached("tokens", (2, identity, byte.to_dict()), write_tokens)
    assert fingerprint(fingerprint=trained_on) == trained_on
    assert "as an earlier nanokimi did" in capsys.readouterr().err
    assert fingerprint() != trained_on
    path.write_bytes(content + b"2,edited\n")
    assert fingerprint(fingerprint=trained_on) != trained_on


def test_tokens_that_the_release_prepared_are_still_found(write, monkeypatch):
    paths = [
        Path(write(TEXT, "folder/a.txt", "utf-16")),
        Path(write(json_lines("é"), "folder/b.jsonl")),
    ]
    released = module.ReleasedCorpus("folder", paths, "auto", "text")
    write_tokens = module.write_tokens

    def write_without_count(folder, *args):
        write_tokens(folder, *args)
        (folder / "n_documents.txt").unlink()

    monkeypatch.setattr(module, "write_tokens", write_without_count)
    expected = module.tokenize(released, byte_tokenizer()).fingerprint
    monkeypatch.setattr(Corpus, "read", Mock(side_effect=AssertionError("prepared again")))
    data = load_dataset(str(paths[0].parent))
    assert (data.fingerprint, data.n_documents) == (expected, 2)


def test_the_released_helpers_still_work(write):
    from data.sources import detect_encoding, is_json_lines, open_text, read_records

    path = Path(write(json_lines("one", "two"), "a.jsonl", "utf-16"))
    assert detect_encoding(path, "utf-8") == "utf-16" and is_json_lines(path, "utf-16")
    with open_text(path, "utf-16") as file:
        assert list(read_records(file, "text")) == ["one", "two"]
