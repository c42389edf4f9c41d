"""Files as people really save them give the clean text, or an error that says what to do."""

import hashlib
import json
import py_compile
import random
import ssl
import sysconfig
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import groupby
from pathlib import Path

import certifi
import numpy as np
import pytest
from conftest import write

from data import folders, formats, load_dataset
from data.cache import cache_folder, download
from data.documents import CHUNK, Corpus
from nanokimi.errors import UserError

SCRIPTS = {
    "latin": "The café’s “menu” costs €5.\n\n\tIt's naïve.\n",
    "russian": "Привет мир\nкак дела\n",  # without a mark, its UTF-16 is also valid UTF-8
    "punjabi": "ਸਤ ਸ੍ਰੀ ਅਕਾਲ\nਦੁਨਿਆ\n",  # in UTF-16, every other byte is a line feed
    "hindi": "नमस्ते दुनिया। आज मौसम अच्छा है।\n",  # whose spaces give the byte order away
    "chinese": "一二三，天地玄黄。\n宇宙洪荒。\n",
    "emoji": "👩‍🔧 🙂\nok\n",
}


def documents(dataset, **settings) -> list[str]:
    chunks = Corpus(str(dataset), **settings).read()
    return ["".join(text for _, text in group) for _, group in groupby(chunks, lambda c: c[0])]


def skipped(dataset, **settings) -> dict[str, int]:
    corpus = Corpus(str(dataset), **settings)
    list(corpus.read())
    return dict(+corpus.skipped)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_any_unicode_file_reads_as_the_clean_one(tmp_path, script, encoding):
    text = SCRIPTS[script]
    for mark in ("", "\ufeff"):
        for newline in ("\n", "\r\n", "\r"):
            saved = mark + text.replace("\n", newline)
            record = mark + json.dumps({"text": saved}, ensure_ascii=False) + newline
            for name, content in {"a.txt": saved, "a.jsonl": record}.items():
                path = write(tmp_path / name, content.encode(encoding))
                try:
                    assert documents(path) == [text]
                except UserError as error:  # never misread, and the remedy works
                    assert (
                        "16" in encoding and not mark and script in ("punjabi", "chinese", "emoji")
                    )
                    assert "--encoding" in str(error)
                    assert documents(path, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_characters_and_line_ends_survive_the_edges_of_chunks(tmp_path, encoding, shift):
    text = "a" * shift + "🙂\n" * CHUNK
    path = write(tmp_path / "a.txt", text.replace("\n", "\r\n").encode(encoding))
    assert documents(path) == [text]


@pytest.mark.parametrize(
    "text", ["plain words " * 99 + "\0 \x1b[1mbold\f", "BMW café", "BZh", "OTTO \ufffd and \ufffd"]
)
def test_a_control_character_or_a_formats_signature_is_still_text(tmp_path, text):
    assert documents(write(tmp_path / "a.txt", text)) == [text]


LEGACY = {
    "cp1252": "Le garçon a dîné près de la fenêtre — « déjà vu », dit l’aîné.\n",
    "cp1251": "Вечером старый смотритель зажёг лампу и долго глядел на море.\n",
    "shift_jis": "夕方になると、灯台守はランプに火をともして海を眺めた。\n",
    "gb18030": "傍晚，看守人点亮了灯塔的灯，久久地望着大海。\n",
}


@pytest.mark.parametrize("padding", [0, 3 << 20])
@pytest.mark.parametrize("encoding", LEGACY)
def test_an_older_encoding_needs_no_flag_however_late_it_shows(tmp_path, encoding, padding):
    text = "plain words\n" * (padding // 12) + LEGACY[encoding] * 30
    assert documents(write(tmp_path / "old.txt", text.encode(encoding))) == [text]


def test_a_file_that_looks_binary_is_text_once_its_encoding_is_named(tmp_path):
    path = write(tmp_path / "log.txt", "\x1b[1mbold\x1b[0m\0")
    with pytest.raises(UserError, match="log.txt is binary.*--encoding"):
        documents(path)
    assert documents(path, encoding="utf-8") == [path.read_text()]


def test_a_chardet_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr("chardet.EncodingEra")
    with pytest.raises(UserError, match="pip install -U chardet, then restart"):
        documents(write(tmp_path / "a.txt", "words"))


def test_a_named_encoding_leaves_the_unicode_files_of_a_folder_alone(tmp_path):
    text = "x" * 2 * CHUNK + " café\n"
    for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        write(tmp_path / f"{encoding}.txt", text.encode(encoding))
    assert documents(tmp_path, encoding="cp1252") == [text] * 4


def test_utf16_that_shows_no_byte_order_needs_it_named(tmp_path):
    path = write(tmp_path / "a.txt", "天地玄黄宇宙洪荒".encode("utf-16-le"))
    for encoding in ("auto", "utf-16"):
        with pytest.raises(UserError, match="a.txt.*--encoding"):
            documents(path, encoding=encoding)
    assert documents(path, encoding="utf-16-le") == ["天地玄黄宇宙洪荒"]


@pytest.mark.parametrize("encoding", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_named(tmp_path, encoding):
    with pytest.raises(UserError, match=f"--encoding={encoding} is unknown"):
        documents(write(tmp_path / "a.txt", "text"), encoding=encoding)


@pytest.mark.parametrize("encoding", ["auto", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(5000),
        zlib.compress(str(list(range(999))).encode()),
        bytes(5000),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x0b\0\0\0\x0b\x08\0\0\0\0\x8c\xc7(\xfa\0\0\0!IDAT"
        + zlib.compress(bytes(range(8)))
        + b"\0\0\0\0IEND\xaeB`\x82",
        np.arange(65, dtype="<u2").tobytes() * 10,
    ],
    ids=["random", "zlib", "zeros", "icon", "tokens"],
)
def test_a_binary_file_is_refused_alone_and_skipped_among_text(tmp_path, content, encoding):
    with pytest.raises(UserError, match="blob is binary"):
        documents(write(tmp_path / "blob", content))
    write(tmp_path / "text", "words")
    assert documents(tmp_path, encoding=encoding) == ["words"]
    assert skipped(tmp_path, encoding=encoding) == {"binary file(s): 'blob'": 1}


def test_a_compiled_docstring_is_skipped_and_counted_at_every_start(tmp_path, capsys):
    source = write(tmp_path / "manual.py", '"""' + "The lamp is lit at dusk.\n" * 400 + '"""\n')
    py_compile.compile(source, tmp_path / "__pycache__/manual.pyc", doraise=True)
    assert documents(tmp_path) == [source.read_text()]
    for _ in range(2):
        load_dataset(tmp_path)
        assert "skipped 1 binary file(s): 'manual.pyc'" in capsys.readouterr().err


def test_damaged_utf8_is_located_and_not_read_as_another_encoding(tmp_path):
    sound = "L’élève a déjà mangé.\n".encode() * 4000
    for damaged in (sound + "é".encode()[:1], sound + b"\xe9" + sound):
        with pytest.raises(UserError, match=f"a.txt is not valid utf-8 at byte {len(sound):,},"):
            documents(write(tmp_path / "a.txt", damaged))


@pytest.mark.parametrize("name", ["shard.bin", "shard.npy", "shard.bin.gz"])
def test_token_shards_are_not_taken_for_utf16(tmp_path, name):
    ids = np.array([ord(char) for char in "ids that spell words\n" * 50], "<u2")
    path = write(tmp_path / name, ids.tobytes())
    for dataset in (path, tmp_path):
        with pytest.raises(UserError, match=f"{name} is .*token ids"):
            documents(dataset)
    write(tmp_path / "text", "words")
    assert documents(tmp_path) == ["words"]
    assert skipped(tmp_path) == {f"binary file(s): {name!r}": 1}


def test_a_git_lfs_pointer_is_refused_even_beside_text(tmp_path):
    write(tmp_path / "README.md", "About this dataset")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    write(tmp_path / "train.parquet", pointer)
    with pytest.raises(UserError, match="train.parquet is a Git LFS pointer.*git lfs pull"):
        documents(tmp_path)


def test_a_folder_is_read_in_sorted_order_without_hidden_files(tmp_path, capsys):
    folder = tmp_path / ".hidden parent" / "texts [1]"
    visible = ["B.txt", "a/deep/z", "a/x.md", "a.txt", "é.txt"]
    for name in [*reversed(visible), ".DS_Store", ".git/config", "a/.swp"]:
        write(folder / name, name)
    write(folder / "empty.txt", "")
    write(folder / "c.JSONL", '{"text": "one"}\n{"text": "two"}\n')
    (folder / "loop").symlink_to(folder)
    assert documents(folder) == [*visible[:4], "one", "two", "é.txt"]
    assert "loop, a link to a folder" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["missing.txt", "shakespeare_char", ""])
def test_a_missing_dataset_is_named_with_the_choices(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"--dataset={name} is neither.*python and shakespeare"):
        documents(name)


def test_python_is_the_top_of_the_standard_library():
    files = folders.find_files("python")
    assert Path(random.__file__) in files and Path(json.__file__) not in files
    assert {file.parent for file in files} == {Path(sysconfig.get_path("stdlib"))}


def test_json_lines_as_they_come(tmp_path):
    lines = [
        '{"id": 1, "body": "one\\r\\ntwo\u2028three"}',
        "  ",
        '\ufeff{"body": "after a joined file\'s mark,\ta raw tab"}',
        '{"body": null}',
        '{"body": ""}',
        '{"body": "\\ud83d\\ude42 and half of one: \\ud83d"}',
    ]
    assert documents(write(tmp_path / "a.ndjson", "\n".join(lines)), text_field="body") == [
        "one\ntwo\u2028three",
        "after a joined file's mark,\ta raw tab",
        "🙂 and half of one: \ufffd",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut sho', "is not JSON.*rename it to .txt"),
        ("[" * 100_000, "is nested too deeply"),
        ('{"text": 7}', "has 7.0 in 'text', which is not text"),
        ('{"text": "' + "x" * 200_000 + '"}', "is over 200,000 characters"),
    ],
    ids=["cut", "nested", "number", "huge"],
)
def test_a_bad_line_of_json_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(formats, "MAX_RECORD", 200_000)
    with pytest.raises(UserError, match=f"a.jsonl, line 3 {message}"):
        documents(write(tmp_path / "a.jsonl", f'{{"text": "fine"}}\n\n{line}\n'))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address at which tmp_path is served."""
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_a_download_falls_back_is_checked_and_happens_once(tmp_path, server):
    write(tmp_path / "portal", "please log in")
    original = write(tmp_path / "good", "the real thing")
    urls = [f"{server}/{name}" for name in ("missing", "portal", "good")]
    fetch = partial(download, "file", urls, hashlib.sha256(b"the real thing").hexdigest(), "Remedy")
    fetch().write_text("damaged later")
    assert fetch().read_text() == "the real thing"
    original.unlink()
    assert fetch().read_text() == "the real thing"
    fetch().unlink()
    with pytest.raises(UserError, match="(?s)missing.*404.*portal.*checksum.*Remedy"):
        fetch()


def test_a_download_trusts_certifi_where_the_system_has_no_certificates(monkeypatch):
    contexts = []

    def urlopen(url, timeout, context):
        contexts.append(context)
        raise OSError("offline")

    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *args: None)
    monkeypatch.setattr("data.cache.urlopen", urlopen)
    with pytest.raises(UserError, match="offline"):
        download("file", ["https://example.invalid"], "0", "Remedy")
    expected = ssl.create_default_context(cafile=certifi.where()).get_ca_certs()
    assert expected and contexts[0].get_ca_certs() == expected
    assert contexts[0].verify_mode == ssl.CERT_REQUIRED


def test_shakespeare_is_downloaded_or_says_how_to_pass_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(folders, "SHAKESPEARE_URLS", [(tmp_path / "input.txt").as_uri()])
    monkeypatch.setattr(folders, "SHAKESPEARE_SHA256", hashlib.sha256(b"To be").hexdigest())
    with pytest.raises(UserError, match="--dataset=FILE"):
        documents("shakespeare")
    write(tmp_path / "input.txt", "To be")
    assert documents("shakespeare") == ["To be"]


def test_the_cache_is_in_the_users_folder_unless_chosen(tmp_path, monkeypatch):
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "chosen"))
    assert cache_folder() == tmp_path / "chosen"
    monkeypatch.delenv("NANOKIMI_CACHE")
    assert cache_folder() == tmp_path / "nanokimi"
