"""The same documents give the same text as tables, JSON, chats and Parquet, packed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from test_sources import documents, skipped, write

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
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        packed = write(tmp_path / (name + suffix), module.compress(path.read_bytes()))
        assert documents(packed) == TEXTS
    assert documents(write(tmp_path / f"{name}.gz", FORMS[name])) == TEXTS  # a browser unpacked it


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_damaged_archive_is_named(tmp_path, module):
    text = " ".join(map(str, range(30_000)))
    packed = module.compress(text.encode())
    assert documents(write(tmp_path / "a.txt.gz", packed)) == [text]
    for damaged in (packed[:-20], packed[:500] + bytes(50) + packed[550:]):
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(tmp_path / "a.txt.gz", damaged))


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_every_stream_is_read_or_the_file_is_refused(tmp_path, module):
    parts = [f"part {number}\n" * 500 for number in range(3)]
    first, second, third = (module.compress(part.encode()) for part in parts)
    path = write(tmp_path / "a.txt.gz", first + second + third + bytes(16 if module is gzip else 0))
    assert documents(path) == ["".join(parts)]
    for place in (0, len(second) // 2):
        damaged = bytearray(second)
        damaged[place] ^= 0xFF
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(path, first + damaged + third))
    if module is not gzip:  # which reads past padding
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(path, first + bytes(4) + second))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "a.pdf"])
def test_a_container_of_text_is_not_read_with_its_headers(tmp_path, name):
    book = write(tmp_path / "book.txt", "It was the best of times.\n" * 9000)
    path = tmp_path / name
    if name == "a.pdf":
        write(path, "%PDF-1.4\n" + book.read_text())
    elif name == "a.zip":
        with zipfile.ZipFile(path, "w") as zipped:
            zipped.writestr(zipfile.ZipInfo("book.txt", (1980, 1, 1, 0, 0, 0)), book.read_text())
    else:
        with tarfile.open(path, "w:" + name[6:], format=tarfile.GNU_FORMAT) as tar:
            tar.add(book, "book.txt")
    with pytest.raises(UserError, match=f"{name} is binary.*Unpack it"):
        documents(path)
    assert documents(tmp_path) == [book.read_text()]
    assert skipped(tmp_path) == {f"binary file(s): {name!r}": 1}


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
        [bare] = row.values()
        assert documents(write(tmp_path / "a.json", json.dumps(bare, indent=1))) == [chat]
        assert documents(write(tmp_path / "a.jsonl", json_lines([bare] * 2))) == [chat] * 2
        for chats in ([bare] * 2, {"chats": [bare] * 2}):
            assert documents(write(tmp_path / "a.json", json.dumps(chats))) == [chat] * 2
    path = write(tmp_path / "a.jsonl", json_lines([{"chosen": dialects[0]["messages"]}]))
    assert documents(path, text_field="chosen") == [chat]


def test_a_message_of_strings_and_spans_is_one_text(tmp_path):
    texts = [["at ", {"type": "link", "text": "x.org"}, "!"], "", "thanks"]
    export = {"name": "B", "messages": [{"from": "A", "text": text} for text in texts]}
    path = write(tmp_path / "a.json", json.dumps(export))
    assert documents(path) == ["at x.org!", "thanks"] and not skipped(path)


def test_a_record_without_the_field_is_skipped_and_counted(tmp_path):
    messages = [{"by": "A", "photos": ["1.jpg"]}, {"by": "B", "content": "Hi"}, {"content": "Yes"}]
    export = json.dumps({"title": "B", "messages": messages})
    for path in (
        write(tmp_path / "a.json", export),
        write(tmp_path / "a.jsonl", json_lines(messages)),
    ):
        assert documents(path, text_field="content") == ["Hi", "Yes"]
        assert skipped(path, text_field="content") == {"record(s) without 'content'": 1}


def test_a_list_of_strings_is_the_lines_of_one_text(tmp_path):
    poems = [{"title": "Moon", "lines": ["far moon", "cold pine"]}, {"lines": ["home\n", "snow"]}]
    forms = {"a.json": json.dumps(poems), "a.jsonl": json_lines(poems), "a.parquet": parquet(poems)}
    for name, content in forms.items():
        path = write(tmp_path / name, content)
        assert documents(path, text_field="lines") == ["far moon\ncold pine", "home\nsnow"]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_gives_its_own_text_and_that_of_its_records(tmp_path, indent):
    thread = {"text": "Why?", "replies": [{"text": "One"}, {"text": "Two"}]}
    path = write(tmp_path / "a.json", json.dumps(thread, indent=indent))
    assert documents(path) == ["Why?", "One", "Two"]
    write(path, json.dumps([thread, {"text": "Three"}], indent=indent))
    assert documents(path) == ["Why?", "Three"]
    assert skipped(path) == {"'text' field(s) nested in a record": 2}


SHAPES = {
    "account": {"chats": {"list": [{"messages": [{"type": "message", "text": x}]} for x in "ab"]}},
    "columns": {"id": [1, 2], "text": ["a", "b"]},
    "by key": {"7": {"text": "a"}, "8": {"text": "b"}},
    "entities": [{"text": x, "entities": [{"type": "plain", "text": x}]} for x in "ab"],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_records_are_found_wherever_a_json_file_keeps_them(tmp_path, shape):
    path = write(tmp_path / "a.json", json.dumps(SHAPES[shape]))
    assert documents(path) == ["a", "b"] and not skipped(path)


def test_an_objects_own_text_is_read_once_and_its_other_strings_are_counted(tmp_path):
    content = {"text": "a b", "segments": [{"text": "a"}, {"text": " b"}], "poems": ["x", "y"]}
    path = write(tmp_path / "a.json", json.dumps(content))
    assert documents(path) == ["a b"] and skipped(path) == {"item(s) of the list 'poems'": 2}
    letters = list("abcdefghijklmnopqrstuvwxyz")
    assert documents(write(path, json.dumps({"text": letters}))) == letters  # a sorted list
    assert documents(write(path, json.dumps({"text": ["b", "a"]}))) == ["b\na"]


def test_a_table_is_no_side_file_of_its_readme_but_a_list_of_users_is_of_the_chats(tmp_path):
    for number in range(9):
        write(tmp_path / f"{number}.md", "About")
    write(tmp_path / "package-lock.json", json.dumps({"name": "x" * 999}))
    assert documents(tmp_path) == ["About"] * 9
    write(tmp_path / "users.csv", "id,name\n" + "1,Ann\n" * 999)
    with pytest.raises(UserError, match="users.csv has no text"):
        documents(tmp_path)
    write(tmp_path / "general/day.json", json.dumps([{"text": "Hi"}]))
    assert documents(tmp_path)[-1] == "Hi"


def test_a_list_that_is_left_out_is_counted(tmp_path):
    content = {"a": [{"text": "one"}], "b": {"c": [{"text": "two"}], "d": [{"body": "x"}] * 3}}
    path = write(tmp_path / "a.json", json.dumps(content))
    assert documents(path) == ["one", "two"]
    assert skipped(path) == {"item(s) of the list 'd'": 3}


def test_the_exact_name_wins_over_another_case(tmp_path):
    for name, content in {"a.csv": "Body,body\nA,b", "a.json": '[{"Body":"A","body":"b"}]'}.items():
        path = write(tmp_path / name, content)
        assert documents(path, text_field="Body") == ["A"]
        assert documents(path, text_field="body") == ["b"]
        with pytest.raises(UserError, match="several fields.*'Body', 'body'"):
            documents(path, text_field="BODY")


def test_tables_that_programs_and_people_write(tmp_path):
    unquoted = 'id\ttext\n1\t"Hi," she said\n2\t"Well\n3\tno\n'
    assert documents(write(tmp_path / "a.tsv", unquoted)) == ['"Hi," she said', '"Well', "no"]
    assert documents(write(tmp_path / "a.csv", 'id, text\n1, "a, b"\n2, c\n')) == ["a, b", "c"]
    long = "word " * 100_000  # csv's own limit is 131,072
    assert documents(write(tmp_path / "a.csv", f"id,text\n1,{long}\n")) == [long]


@pytest.mark.parametrize("separator", ",\t;|")
@pytest.mark.parametrize("cell", ["images, text, and audio", "a | text | b", "a;text;b"])
def test_a_cell_that_holds_the_name_is_no_header(tmp_path, separator, cell):
    texts = ["first", cell, cell.replace("text", "more"), cell.replace("a", "o")]
    rows = [{"id": number, "text": text, "body": text} for number, text in enumerate(texts)]
    for columns in (["id", "text"], ["text"]):
        path = write(tmp_path / "a.csv", table(rows, columns, delimiter=separator))
        assert documents(path) == texts
    content = table(rows, ["id", "body"], delimiter=separator, lineterminator="\n")
    with pytest.raises(UserError, match="no text under 'text'"):
        documents(write(tmp_path / "a.csv", content))


@pytest.mark.parametrize("title", ["Report,2024", "Post,", "Text,", "Report"])
def test_a_title_right_above_the_header_is_skipped(tmp_path, title):
    rows = "id,text\n1,a\n2,b\n" if "," in title else "text\na\nb\n"
    assert documents(write(tmp_path / "a.csv", f"{title}\n{rows}")) == ["a", "b"]


@pytest.mark.parametrize("title", ["Column,Text\n\n", "Text,by me\n\n", "Text,saved 2024\n"])
def test_a_title_that_could_be_the_header_is_refused(tmp_path, title):
    with pytest.raises(UserError, match="could each be its header"):
        documents(write(tmp_path / "a.csv", f"{title}id,text\n1,a\n2,b\n"))


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_first_row_of_the_kind_text_is_no_header(tmp_path, gap):
    rows = ["kind,text", "text,a", "image,b", "text,c"]
    assert documents(write(tmp_path / "a.csv", gap.join(rows))) == ["a", "b", "c"]


SIDE_FILES = {
    "package.json": '{"name": "app", "keywords": ["a"]}',
    "comments.json": '{"a": 1, // why\n"b": 2}',
    "theme.json": '{"text": {"color": "#000"}}',
    "scores.csv": "id,score\n1,2\n",
    "scores.parquet": parquet([{"score": 1}]),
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


def test_stray_quotes_do_not_join_the_rows_of_a_tsv(tmp_path):
    texts = ['"Stop, he said', "between", 'it is 12"']
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert documents(write(tmp_path / "a.tsv", content)) == texts


@pytest.mark.parametrize("indent", ["", "\t"])
def test_prose_below_a_line_with_a_tab_is_no_table(tmp_path, indent):
    content = "Text\tA history of the word\n" + f"{indent}It comes from Latin.\n" * 3
    assert documents(write(tmp_path / "a.txt", content)) == [content]


def test_a_chat_stands_in_for_a_null_text(tmp_path):
    rows = [
        {"text": "one", "messages": None},
        {"text": None, "messages": [{"role": "user", "content": "Hi"}]},
    ]
    assert documents(write(tmp_path / "a.parquet", parquet(rows))) == ["one", "user: Hi"]
    assert documents(write(tmp_path / "a.jsonl", json_lines(rows))) == ["one", "user: Hi"]


FAULTS = {
    "column.csv": (
        "id,date,review\n1,2024,text\n2,2025,b\n",
        "--text_field: 'id', 'date', 'review'",
    ),
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3 has 3 cell.s., but the header has 2"),
    "poems.csv": ("id,text\n1,a\nb\n2,c\n", "line 3 has 1 cell"),
    "return.tsv": ("id\ttext\tkind\n1\ta\tx\n2\tb\rc\tx\n", "line 3 has 2 cell"),
    "cut.csv": ('id,text\n1,a\n2,"b\nc', "line 3 is not CSV.*cut short"),
    "twice.csv": ("text,text\na,b\n", "several fields"),
    "tables.csv": ("id,text\n1,a\n\ntext,key\nb,2\n", "could each be its header"),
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
    "cut.parquet": (parquet(ROWS)[:-9], "as Parquet"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_JSON", 5000)
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(write(tmp_path / name, content))


def test_dates_in_a_parquet_chat_are_not_read(tmp_path):
    turn = pyarrow.struct({"role": "string", "content": "string", "at": pyarrow.timestamp("ns")})
    chats = pyarrow.array([[{"role": "user", "content": "Hi", "at": 1}]], pyarrow.list_(turn))
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet") == ["user: Hi"]


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(ROWS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="a.parquet.*pip install pyarrow"):
        documents(path)
