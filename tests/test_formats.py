"""The same documents give the same text as tables, JSON, chats and Parquet, packed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys

import pyarrow
import pyarrow.parquet
import pytest
from conftest import write
from test_sources import documents, skipped

from data import formats
from nanokimi.errors import UserError

TEXTS = ['She said, "no; never".', "two\n\nparagraphs\twith | signs", "text", " café 天 🙂 ", "007"]
ROWS = [{"id": number, "Text": text, "score": 0.5} for number, text in enumerate(TEXTS)]


def table(rows=ROWS, columns=("id", "Text", "score"), **dialect) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, columns, extrasaction="ignore", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def json_lines(rows) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows) -> bytes:
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


FORMS = {
    "commas.csv": table(),
    "semicolons.CSV": "\ufeffsep=;\r\n" + table(delimiter=";"),
    "pipes.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "excel with a title.txt": "Sayings\t\t\r\n" + table(delimiter="\t"),
    "title.csv": "Text,,\r\nSaved by,me,\r\n,,\r\n" + table() + ",,\r\n\r\n",
    "empty rows.csv": table().replace("\r\n", "\r\r\n"),
    "one column.csv": table(columns=["Text"], delimiter=";"),
    "one column and a title.csv": "My sayings\n\n" + table(columns=["Text"]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "reordered.csv": table(ROWS[:2]) + table(ROWS[2:], ["Text", "score", "id"]),
    "records.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps([*TEXTS, None, ""], indent=1),
    "wrapped.json": json.dumps({"users": [{"id": 1}], "train": ROWS[:2], "n": 5, "test": ROWS[2:]}),
    "array.jsonl": json.dumps(ROWS),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.jsonl": json_lines(ROWS),
    "wiki_00": json_lines(ROWS),
    "rows.parquet": parquet([*ROWS, {"id": 9, "Text": None}]),
    "unmarked.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    path = write(tmp_path / name, FORMS[name])
    assert documents(path) == TEXTS
    assert documents(write(tmp_path / f"{name}.gz", gzip.compress(path.read_bytes()))) == TEXTS


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_every_stream_is_read_or_the_file_is_refused(tmp_path, module):
    parts = [f"part {number}\n" * 500 for number in range(3)]
    first, second, third = (module.compress(part.encode()) for part in parts)
    path = write(tmp_path / "a.txt.gz", first + second + third + bytes(16 if module is gzip else 0))
    assert documents(path) == ["".join(parts)]
    overwritten = second[:20] + bytes(5) + second[25:]
    for damaged in (second[:-9], b"?" + second[1:] + third, overwritten + third):
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(path, first + damaged))


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
PARTS = [{"type": "image", "url": "cat.png"}, {"type": "text", "text": "Hi"}]
SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
CHATS = {
    "messages.jsonl": json_lines([{"messages": CHAT}]),
    "bare.jsonl": json_lines([CHAT]),
    "parts.jsonl": json_lines([{"messages": [{"role": "user", "content": PARTS}, CHAT[1]]}]),
    "tools.jsonl": json_lines([{"messages": [*CHAT, {"role": "assistant", "tool_calls": []}]}]),
    "field.json": json.dumps([{"text": CHAT}]),
    "nested.json": json.dumps({"chats": [SHARE_GPT]}),
    "conversations.parquet": parquet([{"Conversations": SHARE_GPT}]),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_one_document_in_any_dialect(tmp_path, name):
    assert documents(write(tmp_path / name, CHATS[name])) == ["user: Hi\n\nassistant: Yes?"]


THREAD = {"text": "a", "replies": [{"text": "b"}]}
SPANS = [{"from": "A", "text": x} for x in (["a", {"type": "link", "text": "b"}], "", "c")]
A_CHAT = [{"text": "a", "messages": None}, {"messages": [{"role": "user", "content": "b"}]}]
LETTERS = list("abcdefghijklmnopqrstuvwxyz")
PROSE = "Text\tA history of the word\n" + "It comes from Latin.\n" * 3
LONG = "word " * 100_000  # csv's own limit is 131,072
READINGS = {  # a file's content, and its documents
    "account.json": ({"chats": {"list": [{"messages": [{"text": x}]} for x in "ab"]}}, "ab"),
    "columns.json": ({"id": [1, 2], "text": ["a", "b"]}, "ab"),
    "by key.json": ({"7": {"text": "a"}, "8": {"text": "b"}}, "ab"),
    "entities.json": ([{"text": x, "entities": [{"text": x}]} for x in "ab"], "ab"),
    "segments.json": ({"text": "a b", "segments": [{"text": "a"}, {"text": " b"}]}, ["a b"]),
    "thread.json": (THREAD, "ab"),
    "telegram.json": ({"name": "B", "messages": SPANS}, ["ab", "c"]),
    "unpacked by a browser.jsonl.gz": ('{"text": "a"}\n{"text": "b"}', "ab"),
    "joined.ndjson": ('{"text": "a\\r\\nb"}\n \n\ufeff{"text": "c\td"}', ["a\nb", "c\td"]),
    "surrogates.jsonl": ('{"text": "\\ud83d\\ude42 \\ud83d"}', ["🙂 \ufffd"]),
    "exact name.csv": ("Text,text\nA,b", "b"),
    "the name in a cell.csv": ('id,text\n1,a;text;b\n2,"c, text"\n', ["a;text;b", "c, text"]),
    "signature.txt": ("BZh", ["BZh"]),
    "sorted.json": ({"text": LETTERS}, LETTERS),
    "poem.json": ({"text": ["b", "a"]}, ["b\na"]),
    "poems.parquet": (parquet([{"text": ["b", "a"]}, {"text": ["d\n", "c"]}]), ["b\na", "d\nc"]),
    "null beside a chat.parquet": (parquet(A_CHAT), ["a", "user: b"]),
    "unquoted.tsv": ('id\ttext\n1\t"Hi," she said\n2\t"Well\n', ['"Hi," she said', '"Well']),
    "stray quotes.tsv": ('id\ttext\n1\t"a\n2\tb\n3\t12"\n', ['"a', "b", '12"']),
    "trailing commas.csv": ("id,text\n\n1,a,\n\n2,b,\n\n", "ab"),
    "spaced.csv": ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
    "long.csv": (f"id,text\n1,{LONG}\n", [LONG]),
    "title.csv": ("Report,2024\nid,text\n1,a\n2,b\n", "ab"),
    "title with the name.csv": ("Text,\nid,text\n1,a\n2,b\n", "ab"),
    "one column.csv": ("Report\ntext\na\nb\n", "ab"),
    "the name in a row.csv": ("kind,text\n\ntext,a\n\nimage,b\n\ntext,c", "abc"),
    "prose.txt": (PROSE, [PROSE]),
}


@pytest.mark.parametrize("name", READINGS)
def test_the_text_is_found_wherever_a_file_keeps_it(tmp_path, name):
    content, expected = READINGS[name]
    path = write(tmp_path / name, json.dumps(content) if name.endswith(".json") else content)
    assert documents(path) == list(expected) and not skipped(path)


@pytest.mark.parametrize(
    "content, left_out",
    [
        ([{"photo": "1.jpg"}, {"text": "a"}], {"record(s) without 'text'": 1}),
        ([THREAD], {"'text' field(s) nested in a record": 1}),
        ({"text": "a", "poems": ["x", "y"]}, {"item(s) of the list 'poems'": 2}),
        ({"b": {"c": [{"text": "a"}], "d": [{"body": "x"}] * 3}}, {"item(s) of the list 'd'": 3}),
    ],
)
def test_what_is_left_out_is_counted(tmp_path, content, left_out):
    path = write(tmp_path / "a.json", json.dumps(content))
    assert documents(path) == ["a"] and skipped(path) == left_out


SIDE_FILES = {
    "package.json": '{"name": "app", "keywords": ["a"]}',
    "comments.json": '{"a": 1, // why\n"b": 2}',
    "scores.csv": "id,score\n1,2\n",
}


@pytest.mark.parametrize("name", SIDE_FILES)
def test_records_without_text_are_refused_alone_and_counted_among_source_code(tmp_path, name):
    write(tmp_path / name, SIDE_FILES[name])
    write(tmp_path / "README.md", "About")
    with pytest.raises(UserError, match=name):
        documents(tmp_path)
    write(tmp_path / "main.py", "pass\n" * 999)
    assert documents(tmp_path) == ["About", "pass\n" * 999]
    assert skipped(tmp_path) == {f"file(s) without text: {name!r}": 1}


FAULTS = {
    "column.csv": ("id,review\n1,text\n2,b\n", "--text_field: 'id', 'review'"),
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3 has 3 cell.s., but the header has 2"),
    "poems.csv": ("id,text\n1,a\nb\n2,c\n", "line 3 has 1 cell"),
    "return.tsv": ("id\ttext\tkind\n1\ta\tx\n2\tb\rc\tx\n", "line 3 has 2 cell"),
    "cut.csv": ('id,text\n1,a\n2,"b\nc', "line 3 is not CSV.*cut short"),
    "twice.csv": ("text,text\na,b\n", "several fields"),
    "tables.csv": ("id,text\n1,a\n\ntext,key\nb,2\n", "could each be its header"),
    "title.csv": ("Text,saved 2024\nid,text\n1,a\n2,b\n", "could each be its header"),
    "cut.json": ('[\n{"text": "a"},\n"b"', "line 3 is not JSON"),
    "comma.json": ('[\n{"text": "a"},\n{"text":\n "b",,}]', "line 4 is not JSON"),
    "fence.json": ('\n```json\n[{"text": "a"}]\n```', "line 2 is not JSON"),
    "inner.json": ('{"data": [{"id": 1, "body": "a"}]}', "--text_field: 'body'"),
    "numbers.json": ("[null, 1.5]", "none holds text"),
    "deep.json": ("[" * 4000, "nested too deeply"),
    "huge.json": (json.dumps(["word"] * 1000), "the limit for JSON.*JSON Lines"),
    "other.jsonl": (json_lines([{"id": 1, "body": "a"}]), "--text_field: 'body'"),
    "other.parquet": (parquet([{"id": 1, "body": "a"}]), "--text_field: 'body'"),
    "number.parquet": (parquet([{"text": 1, "body": "a"}]), "--text_field: 'body'"),
    "image.parquet": (parquet([{"text": b"a"}, {"text": b"\x89PNG"}]), "as Parquet"),
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "cut sho', "line 3 is not JSON.*rename it to .txt"),
    "number.jsonl": ('{"text": "a"}\n{"text": 7}', "line 2 has 7.0 in 'text'"),
    "huge.jsonl": (json_lines([{"text": "x" * 5000}]), "line 1 is over 5,000 characters"),
    "damaged.txt": ("déjà vu".encode() * 900 + b"\xe9", "not valid utf-8 at byte 8,100,"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (parquet(ROWS)[:-9], "as Parquet"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_JSON", 5000)
    monkeypatch.setattr(formats, "MAX_RECORD", 5000)
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(write(tmp_path / name, content))


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(ROWS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="a.parquet.*pip install pyarrow"):
        documents(path)
