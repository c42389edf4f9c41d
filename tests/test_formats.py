"""The same documents give the same text as tables, JSON, chats and Parquet, packed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import sys
import tarfile
import tracemalloc
import zipfile
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest
from test_sources import documents, write

from data import formats, json_files, load_dataset, records
from data.first_reader import Corpus as ReleasedCorpus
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
    "empty rows.csv": table().replace("\r\n", "\r\r\n"),
    "one column.csv": table(columns=["Text"], delimiter=";"),
    "one column and a title.csv": "My sayings\n\n" + table(columns=["Text"]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "reordered.csv": table(ROWS[:2]) + table(ROWS[2:], ["Text", "score", "id"]),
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


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_every_stream_is_read_or_the_file_is_refused(tmp_path, module):
    parts = [f"part {number}\n" * 500 for number in range(3)]
    first, second, third = (module.compress(part.encode()) for part in parts)
    path = write(tmp_path / "a.txt.gz", first + second + third + bytes(0 if module is lzma else 16))
    assert documents(path) == ["".join(parts)]
    for place in (0, len(second) // 2):
        damaged = bytearray(second)
        damaged[place] ^= 0xFF
        with pytest.raises(UserError, match="a.txt.gz is cut short or damaged"):
            documents(write(path, first + damaged + third))
    if module is not gzip:  # which reads past padding
        with pytest.raises(UserError, match=f"at byte {len(first)} .*padded"):
            documents(write(path, first + bytes(4) + second))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "a.pdf"])
def test_a_container_of_text_is_not_read_with_its_headers(tmp_path, capsys, name):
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
    assert name in capsys.readouterr().err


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
        [bare] = row.values()
        assert documents(write(tmp_path / "a.json", json.dumps(bare, indent=1))) == [chat]
        assert documents(write(tmp_path / "a.jsonl", json_lines([bare] * 2))) == [chat] * 2
        for chats in ([bare] * 2, {"chats": [bare] * 2}):
            assert documents(write(tmp_path / "a.json", json.dumps(chats))) == [chat] * 2
    path = write(tmp_path / "a.jsonl", json_lines([{"chosen": dialects[0]["messages"]}]))
    assert documents(path, text_field="chosen") == [chat]


def test_a_message_of_strings_and_spans_is_one_text(tmp_path, capsys):
    texts = [["at ", {"type": "link", "text": "x.org"}, "!"], "", "thanks"]
    export = {"name": "B", "messages": [{"from": "A", "text": text} for text in texts]}
    assert documents(write(tmp_path / "a.json", json.dumps(export))) == ["at x.org!", "thanks"]
    assert capsys.readouterr().err == ""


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


@pytest.mark.parametrize("separator", ",\t;|")
@pytest.mark.parametrize("cell", ["images, text, and audio", "a | text | b", "a;text;b"])
def test_a_cell_that_holds_the_name_is_no_header(tmp_path, separator, cell):
    texts = ["first", cell, cell.replace("text", "more"), cell.replace("a", "o")]
    rows = [{"id": number, "text": text, "body": text} for number, text in enumerate(texts)]
    for columns in (["id", "text"], ["text"]):
        path = write(tmp_path / "a.csv", table(rows, columns, delimiter=separator))
        assert documents(path) == texts
    content = table(rows, ["id", "body"], delimiter=separator, lineterminator="\n")
    assert documents(write(tmp_path / "a.csv", content)) == [content]


@pytest.mark.parametrize("title", ["Report,2024", "Post,", "Text,", "Report"])
def test_a_title_right_above_the_header_is_skipped_with_a_note(tmp_path, capsys, title):
    rows = "id,text\n1,a\n2,b\n" if "," in title else "text\na\nb\n"
    assert documents(write(tmp_path / "a.csv", f"{title}\n{rows}")) == ["a", "b"]
    assert "taking row 2" in capsys.readouterr().err


@pytest.mark.parametrize("title", ["Column,Text\n\n", "Text,by me\n\n", "Text,saved 2024\n"])
def test_a_title_that_holds_the_name_is_no_header(tmp_path, capsys, title):
    assert documents(write(tmp_path / "a.csv", f"{title}id,text\n1,a\n2,b\n")) == ["a", "b"]
    assert "for its header" in capsys.readouterr().err


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_first_row_of_the_kind_text_is_no_header(tmp_path, capsys, gap):
    rows = ["kind,text", "text,a", "image,b", "text,c"]
    assert documents(write(tmp_path / "a.csv", gap.join(rows))) == ["a", "b", "c"]
    assert capsys.readouterr().err == ""


DOUBTS = {
    "quotes.csv": ('id,text\n1,a\n2,"best\n3,b\n4,is 15"\n', ", line 3: in 1 cell.*quotes join"),
    "one column.csv": ('text\na\n"best\nb\nis 15"\n', ", line 3: in 1 cell.*quotes join"),
    "return.tsv": ("id\ttext\tkind\n1\ta\tx\n2\tb\rc\tx\n", ", line 3: 2 row.*number of cells"),
    "comma.csv": ("id,text,kind\n1,a,x\n2,b, c,\n", ", line 3: 1 row.*number of cells"),
    "short.csv": ("id,text\n1,a\nb\n2,c\n", ", line 3: skipping 1 row"),
    "lists.json": ('{"a": [{"text": "one"}], "b": [{"body": "two"}]}', ": leaving out 'b'"),
    "deeper.json": ('{"a": [{"text": "one"}], "b": {"c": [{"text": "x"}]}}', ": leaving out 'b'"),
    "fence.json": ('\n```json\n[{"text": "a"}]\n```', ", line 2 is not JSON"),
    "tales.txt": ("One.\n<|endoftext|>\nTwo.\n", " holds <.endoftext.>, which stays text"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubtful_reading_gets_one_line_also_from_the_cache(tmp_path, monkeypatch, capsys, name):
    content, message = DOUBTS[name]
    for folder in ("here", "moved"):
        path = write(tmp_path / folder / name, content)
        load_dataset(str(path), "char")
        [line] = capsys.readouterr().err.splitlines()
        assert re.search(re.escape(str(path)) + message, line)
        monkeypatch.setattr(Corpus, "read", Mock(side_effect=AssertionError("read again")))


def test_cells_of_many_lines_get_no_note_for_one_that_looks_like_rows(tmp_path, capsys):
    texts = ["a\nb", "c\nd, e", "f\ng"]
    content = table([{"id": 1, "Text": text} for text in texts], ["id", "Text"])
    assert documents(write(tmp_path / "a.csv", content)) == texts
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("content", ['[\n{"code": "en"}]', '{"name": "app"}', '{"a": 1,}'])
def test_json_without_records_is_plain_text_only_as_the_lesser_part(tmp_path, capsys, content):
    write(tmp_path / "side.json", content)
    write(tmp_path / "main.py", "pass\n")
    with pytest.raises(UserError, match="side.json, line"):
        documents(tmp_path)
    write(tmp_path / "main.py", "pass\n" * 9)
    assert documents(tmp_path) == ["pass\n" * 9, content]
    assert "side.json as plain text" in capsys.readouterr().err


def test_stray_quotes_do_not_join_the_rows_of_a_tsv(tmp_path, capsys):
    texts = ['"Stop, he said', "between", 'it is 12"']
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert documents(write(tmp_path / "a.tsv", content)) == texts
    assert "double quotes would join lines" in capsys.readouterr().err


LOOKALIKES = {
    "kinds.csv": "name,,\nfoo,text,body\nbar,image,body\n",
    "full.csv": "name,kind\nfoo,text\nbar,image\n",
    "theme.json": json.dumps({"background": "#fff", "text": "#000"}, indent=2),
    "settings.json": json.dumps({"messages": [], "language": "en"}, indent=2),
    "mixed.json": '["a", 1, 2]',
    "numbers.json": "[null, 1.5]",
    "comments.json": '[\n"a", // why\n"b"]',
    "api.md": '{"text": "hi"}\nThat is the reply.\n',
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_records_is_plain_text_with_a_note(tmp_path, capsys, name):
    assert documents(write(tmp_path / name, LOOKALIKES[name])) == [LOOKALIKES[name]]
    [line] = capsys.readouterr().err.splitlines()
    assert f"{name} as plain text" in line


@pytest.mark.parametrize("indent", ["", "\t"])
def test_prose_below_a_line_with_a_tab_is_no_table(tmp_path, indent):
    content = "Text\tA history of the word\n" + f"{indent}It comes from Latin.\n" * 3
    assert documents(write(tmp_path / "a.txt", content)) == [content]


def test_a_large_array_of_strings_with_a_fault_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "JSON_HEAD", 100)
    with pytest.raises(UserError, match="a.json, line 1 is not JSON"):
        documents(write(tmp_path / "a.json", json.dumps(["word"] * 100)[:-1]))


def test_an_object_with_text_and_records_loses_neither_silently(tmp_path, capsys):
    content = {"text": "A corpus", "data": [{"text": "one"}, {"text": "two"}]}
    path = write(tmp_path / "a.json", json.dumps(content, indent=1))
    assert documents(path) == ["A corpus", "one", "two"]
    assert documents(write(path, json.dumps(content))) == ["A corpus"]
    assert "a.json as one record" in capsys.readouterr().err
    article = {"id": 1, "text": "word " * 20}
    assert documents(write(path, json.dumps(article, indent=1))) == [article["text"]]


def test_a_chat_stands_in_for_a_null_text_and_gets_a_new_cache_key(tmp_path):
    rows = [
        {"text": "one", "messages": None},
        {"text": None, "messages": [{"role": "user", "content": "Hi"}]},
    ]
    assert documents(write(tmp_path / "a.parquet", parquet(rows))) == ["one", "user: Hi"]
    path = write(tmp_path / "a.jsonl", json_lines(rows))
    assert documents(path) == ["one", "user: Hi"]
    assert Corpus(str(path)).identity != ReleasedCorpus(str(path), [path], "auto", "text").identity
    write(path, json_lines([{"text": "one"}, {"text": None}]))
    assert Corpus(str(path)).identity == ReleasedCorpus(str(path), [path], "auto", "text").identity


@pytest.mark.parametrize("name", ["scores.parquet", "blob.gz"])
def test_an_unreadable_side_file_is_skipped_among_text(tmp_path, capsys, name):
    damaged = gzip.compress(random.Random(0).randbytes(5000))[:-30]
    write(tmp_path / name, damaged if name == "blob.gz" else parquet([{"score": 1}]))
    with pytest.raises(UserError, match=name):
        documents(tmp_path)
    write(tmp_path / "book.txt", "words")
    assert documents(tmp_path) == ["words"]
    assert name in capsys.readouterr().err


def nested(depth: int) -> str:
    return '{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


FAULTS = {
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3 has 3 cells, but the header has 2"),
    "cut.csv": ('id,text\n1,a\n2,"b\nc', "line 3 is not quoted.*cut short"),
    "twice.csv": ("text,text\na,b\n", "several fields"),
    "long.csv": ('id,text\n1,"' + "a\n" * 3000 + '"', "line 2 is over 5,000 characters"),
    "cut.json": ('[\n{"text": "a"},\n"b"', "line 3 is not JSON .it is cut short"),
    "comma.json": ('[\n{"text": "a"},\n{"text":\n "b",,}]', "line 4 is not JSON"),
    "number.json": ('[{"text": "a"},\n 7]', "line 2 is not an object with text"),
    "first.json": ('{"data": [{"body": "a"},\n{"text": "b"}]}', "line 1 is not an object with"),
    "inner.json": ('{"data": [{"body": "a"}]}', "'body' within 'data'"),
    "long.json": ('[{"text": "a"},\n"' + "a" * 9000 + '"]', "line 2 is over 5,000 characters"),
    "deep.json": (f"[{nested(100)},\n{nested(101)}]", "line 2 is nested over 100"),
    "deep.jsonl": (f"{nested(100)}\n{nested(101)}", "line 2 is nested over 100"),
    "deeper.json": (f"[{nested(2000)}]", "line 1 is nested over 100"),
    "turns.jsonl": ('{"messages": [{"role": "user", "words": "Hi"}]}', "'words' within"),
    "other.parquet": (parquet([{"id": 1, "body": "a"}]), "no column 'text'.*: 'body'"),
    "number.parquet": (parquet([{"text": 1, "body": "a"}]), "int64 in 'text', not text.*: 'body'"),
    "time.parquet": (parquet([{"text": pyarrow.scalar(1, pyarrow.timestamp("ns"))}]), "timestamp"),
    "image.parquet": (parquet([{"text": b"a"}, {"text": b"\x89PNG"}]), "row 2 has binary data"),
    "tables.csv": ("id,text\n1,a\n\ntext,key\nb,2\n", "two headers, in rows 1 and 4"),
    "long.parquet": (parquet([{"text": "a" * 9000}]), "row 1 is over 5,000"),
    "cut.parquet": (parquet(ROWS)[:-9], "as Parquet.*whole copy"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD", 5000)
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a" * 30_000], "record of .*is over 5,000"),
        (["a", "b" * 900_000, *"c" * 98], "unpacks from"),
        ([[None] * 100_000 + ["a"]], "record of .*is over 5,000"),
    ],
    ids=["one value", "one among many", "run lengths"],
)
def test_parquet_that_expands_hugely_is_refused_unread(tmp_path, monkeypatch, column, message):
    monkeypatch.setattr(records, "MAX_RECORD", 5000)
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path, compression="zstd")
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", None)
    with pytest.raises(UserError, match=message):
        documents(path)


def test_a_value_that_a_dictionary_repeats_is_unpacked_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 90_000] * 64}), path)
    corpus = Corpus(str(path))
    tracemalloc.start()
    length = corpus.length
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 64 * 90_000 and peak < length / 2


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
