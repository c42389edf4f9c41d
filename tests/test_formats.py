"""The same documents give the same text as tables, JSON, chats and Parquet, packed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from test_sources import documents, write

from data import json_files, records
from data.sources import Corpus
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
    "title.csv": "Text,,\r\nSaved by,me,\r\n,,\r\n" + table() + ",,\r\n\r\n",
    "two headers.csv": "Post,,Votes\n" + table(),
    "empty rows.csv": table().replace("\r\n", "\r\r\n"),
    "one column.csv": table(columns=["Text"], delimiter=";"),
    "one column and a title.csv": "My sayings\n\n" + table(columns=["Text"]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "records.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps([*TEXTS, None, ""], indent=1),
    "wrapped.json": json.dumps({"users": [{"id": 1}], "train": ROWS[:2], "n": 5, "test": ROWS[2:]}),
    "columns.json": json.dumps({"tags": ["a"], "text": TEXTS}, indent=1),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.jsonl": json_lines(ROWS),
    "wiki_00": json_lines(ROWS),
    "rows.parquet": parquet([*ROWS, {"id": 9, "Text": None}]),
    "unmarked.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, capsys, name):
    path = write(tmp_path / name, FORMS[name])
    assert documents(path) == TEXTS
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        packed = write(tmp_path / (name + suffix), module.compress(path.read_bytes()))
        assert documents(packed) == TEXTS
    assert documents(write(tmp_path / f"{name}.gz", FORMS[name])) == TEXTS  # a browser unpacked it
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_damaged_archive_is_named(tmp_path, module):
    text = " ".join(map(str, range(30_000)))
    packed = module.compress(text.encode())
    assert documents(write(tmp_path / "a.txt.gz", packed)) == [text]
    for damaged in (packed[:-20], packed[:500] + bytes(50) + packed[550:]):
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(tmp_path / "a.txt.gz", damaged))


@pytest.mark.parametrize("block", range(1, 40, 3))
def test_json_does_not_depend_on_where_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_files, "BLOCK", block)
    rows = [{"text": "half: \ud83d\xe9", "n": float("-inf")}, {"text": "x" * 99, "n": float("nan")}]
    for content in (rows, {"version": -1.25e-30, "data": rows, "ok": True}):
        path = write(tmp_path / "a.json", json.dumps(content, indent=1))
        assert documents(path) == ["half: \ufffdé", "x" * 99]


def test_a_chat_is_one_document_in_any_dialect(tmp_path):
    parts = [{"type": "image", "url": "cat.png"}, {"type": "text", "text": "Hi"}]
    dialects = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]},
        {"Conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
    ]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": []}]
    with_tools = {"messages": [*turns, {"role": "assistant", "content": "Yes?"}]}
    chat = "user: Hi\n\nassistant: Yes?"
    assert documents(write(tmp_path / "a.jsonl", json_lines([with_tools]))) == [chat]
    for row in dialects:
        assert documents(write(tmp_path / "a.jsonl", json_lines([row] * 2))) == [chat] * 2
        assert documents(write(tmp_path / "a.json", json.dumps([row] * 2))) == [chat] * 2
        assert documents(write(tmp_path / "a.json", json.dumps(row, indent=1))) == [chat]
        assert documents(write(tmp_path / "a.parquet", parquet([row] * 2))) == [chat] * 2
    path = write(tmp_path / "a.jsonl", json_lines([{"chosen": dialects[0]["messages"]}]))
    assert documents(path, text_field="chosen") == [chat]


def test_the_exact_name_wins_over_another_case(tmp_path):
    for name, content in {"a.csv": "Body,body\nA,b", "a.json": '[{"Body":"A","body":"b"}]'}.items():
        path = write(tmp_path / name, content)
        assert documents(path, text_field="Body") == ["A"]
        assert documents(path, text_field="body") == ["b"]
        with pytest.raises(UserError, match="several fields.*'Body', 'body'"):
            documents(path, text_field="BODY")


def test_a_table_without_the_column_is_plain_text_and_says_so(tmp_path, capsys):
    content = ",kind,body\n1,text,Hello\n"  # the name in a row of data makes no header
    assert documents(write(tmp_path / "a.csv", content)) == [content]
    [line] = capsys.readouterr().err.splitlines()
    assert "a.csv as plain text" in line and "'kind', 'body'" in line and "--text_field" in line


def test_tables_that_programs_and_people_write(tmp_path, capsys):
    unquoted = 'id\ttext\n1\t"Hi," she said\n2\t"Well\n3\tno\n'
    assert documents(write(tmp_path / "a.tsv", unquoted)) == ['"Hi," she said', '"Well', "no"]
    assert "a.tsv, line 2 is not quoted as in CSV" in capsys.readouterr().err
    assert documents(write(tmp_path / "a.csv", 'id, text\n1, "a, b"\n2, c\nTotal')) == ["a, b", "c"]
    assert "skipping 1 row" in capsys.readouterr().err
    long = "word " * 100_000  # csv's own limit is 131,072
    assert documents(write(tmp_path / "a.csv", f"id,text\n1,{long}\n")) == [long]


def nested(depth: int) -> str:
    return '{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


FAULTS = {
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3 has 3 cells, but the header has 2"),
    "cut.csv": ('id,text\n1,a\n2,"b\nc', "line 3 is not quoted.*cut short"),
    "twice.csv": ("text,text\na,b\n", "several fields"),
    "long.csv": ('id,text\n1,"' + "a\n" * 3000 + '"', "line 2 is over 5,000 characters"),
    "cut.json": ('[\n"a",\n"b"', "line 3 is not JSON .it is cut short"),
    "comma.json": ('[\n{"text": "a"},\n{"text":\n "b",,}]', "line 4 is not JSON"),
    "number.json": ('["a",\n 7]', "line 2 is not an object with text"),
    "inner.json": ('{"data": [{"body": "a"}]}', "'body' within 'data'"),
    "long.json": ('["a",\n"' + "a" * 9000 + '"]', "line 2 is over 5,000 characters"),
    "deep.json": (f"[{nested(100)},\n{nested(101)}]", "line 2 is nested over 100"),
    "deep.jsonl": (f"{nested(100)}\n{nested(101)}", "line 2 is nested over 100"),
    "deeper.json": (f"[{nested(2000)}]", "line 1 is nested over 100"),
    "turns.jsonl": ('{"messages": [{"role": "user", "words": "Hi"}]}', "'words' within"),
    "other.parquet": (parquet([{"id": 1, "body": "a"}]), "no column 'text'.*'id', 'body'"),
    "number.parquet": (parquet([{"text": 1}]), "row 1 is not an object with text"),
    "long.parquet": (parquet([{"text": "a" * 9000}]), "row 1 is over 5,000"),
    "cut.parquet": (parquet(ROWS)[:-9], "as Parquet.*whole copy"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD", 5000)
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(write(tmp_path / name, content))


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(ROWS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="a.parquet.*pip install pyarrow"):
        documents(path)


@pytest.mark.parametrize("name", ["a.csv", "a.json", "wrapped.json"])
def test_records_are_not_all_held_at_once(tmp_path, name):
    rows = [{"id": 1, "Text": "word " * 2000}] * 400
    content = (
        table(rows) if name == "a.csv" else json.dumps(rows if name == "a.json" else {"a": rows})
    )
    corpus = Corpus(str(write(tmp_path / name, content)))
    tracemalloc.start()
    length = corpus.length
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 4_000_000 and peak < length / 4
