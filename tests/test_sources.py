"""Files as people really save them give the clean text, or an error that says what to do."""

import hashlib
import io
import json
import py_compile
import random
import sysconfig
import tarfile
from itertools import groupby
from pathlib import Path

import pytest
from conftest import write

from data import folders, load_dataset
from data.cache import cache_folder
from data.documents import CHUNK, Corpus
from nanokimi.errors import UserError

SCRIPTS = {
    "latin": "The café’s “menu” costs €5.\n\n\tIt's naïve 👩‍🔧.\n",
    "russian": "Привет мир\nкак дела\n",  # without a mark, its UTF-16 is also valid UTF-8
    "hindi": "नमस्ते दुनिया। आज मौसम अच्छा है।\n",  # whose spaces give the byte order away
}
LEGACY = {
    "cp1252": "Le garçon a dîné près de la fenêtre — « déjà vu », dit l’aîné.\n",
    "cp1251": "Вечером старый смотритель зажёг лампу и долго глядел на море.\n",
    "shift_jis": "夕方になると、灯台守はランプに火をともして海を眺めた。\n",
    "gb18030": "傍晚，看守人点亮了灯塔的灯，久久地望着大海。\n",
}


def documents(dataset, **settings) -> list[str]:
    chunks = Corpus(str(dataset), **settings).read()
    return ["".join(text for _, text in group) for _, group in groupby(chunks, lambda c: c[0])]


def skipped(dataset, **settings) -> dict[str, int]:
    corpus = Corpus(str(dataset), **settings)
    list(corpus.read())
    return dict(+corpus.skipped)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_any_unicode_file_reads_as_the_clean_one(tmp_path, text, encoding):
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r")):
        assert documents(write(tmp_path / "a.txt", saved.encode(encoding))) == [text]
        record = json.dumps({"text": saved}, ensure_ascii=False)
        assert documents(write(tmp_path / "a.jsonl", record.encode(encoding))) == [text]


@pytest.mark.parametrize("padding", [0, 1000, 60_000, 3 << 20])
def test_an_older_encoding_needs_no_flag_however_late_it_shows(tmp_path, padding):
    for encoding, line in LEGACY.items():
        text = "plain words\n" * (padding // 12) + line * 30
        assert documents(write(tmp_path / "old.txt", text.encode(encoding))) == [text]


def test_one_accent_at_the_end_is_read_in_the_language_before_it(tmp_path):
    text = "It was the best of times, and the worst of them.\n" * 627 + "naïve\n"
    assert documents(write(tmp_path / "old.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    "text, encoding", [("\x1b[1mbold\x1b[0m\0", "utf-8"), ("天地玄黄宇宙洪荒", "utf-16-le")]
)
def test_a_file_that_could_be_misread_needs_its_encoding_named(tmp_path, text, encoding):
    path = write(tmp_path / "a.txt", text.encode(encoding))
    with pytest.raises(UserError, match="a.txt.*--encoding"):
        documents(path)
    assert documents(path, encoding=encoding) == [text]


def test_a_named_encoding_leaves_the_unicode_files_of_a_folder_alone(tmp_path):
    text = "x" * 2 * CHUNK + " café\n"
    for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        write(tmp_path / f"{encoding}.txt", text.encode(encoding))
    assert documents(tmp_path, encoding="cp1252") == [text] * 4


def archive() -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(random.__file__, "book.txt")
    return file.getvalue()


BINARY = {
    "noise": random.Random(0).randbytes(5000),
    "zeros": bytes(5000),
    "a.tar.gz": archive(),
    "a.pdf": "%PDF-1.4\n" + "It was the best of times.\n" * 900,
    "shard.bin": ("ids that spell words\n" * 50).encode("utf-16-le"),
}


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_file_is_refused_alone_and_skipped_among_text(tmp_path, name):
    with pytest.raises(UserError, match=f"{name} is binary.*(Unpack it|Give --dataset the text)"):
        documents(write(tmp_path / name, BINARY[name]))
    write(tmp_path / "text", "words")
    assert documents(tmp_path) == documents(tmp_path, encoding="cp1252") == ["words"]
    assert skipped(tmp_path) == {f"binary file(s): {name!r}": 1}


def test_a_compiled_docstring_is_skipped_and_counted_at_every_start(tmp_path, capsys):
    source = write(tmp_path / "manual.py", '"""' + "The lamp is lit at dusk.\n" * 400 + '"""\n')
    py_compile.compile(source, tmp_path / "__pycache__/manual.pyc", doraise=True)
    assert documents(tmp_path) == [source.read_text()]
    for _ in range(2):
        load_dataset(tmp_path)
        assert "skipped 1 binary file(s): 'manual.pyc'" in capsys.readouterr().err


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


def test_python_is_the_top_of_the_standard_library():
    assert set(folders.find_files("python")) == set(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def test_shakespeare_is_checked_and_downloaded_once(tmp_path, monkeypatch):
    write(tmp_path / "portal", "please log in")
    urls = [(tmp_path / name).as_uri() for name in ("missing", "portal", "good")]
    monkeypatch.setattr(folders, "SHAKESPEARE_URLS", urls)
    monkeypatch.setattr(folders, "SHAKESPEARE_SHA256", hashlib.sha256(b"To be").hexdigest())
    with pytest.raises(UserError, match="(?s)missing.*portal.*checksum.*--dataset=FILE"):
        documents("shakespeare")
    good = write(tmp_path / "good", "To be")
    assert documents("shakespeare") == ["To be"]
    good.unlink()
    assert documents("shakespeare") == ["To be"]


def test_the_cache_is_in_the_users_folder_unless_chosen(tmp_path, monkeypatch):
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA", "NANOKIMI_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert cache_folder() == tmp_path
    monkeypatch.delenv("NANOKIMI_CACHE")
    assert cache_folder() == tmp_path / "nanokimi"
